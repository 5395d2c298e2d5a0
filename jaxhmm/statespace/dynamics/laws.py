"""Laws of the start and of the noise in the dynamics."""

import abc
from collections.abc import Callable
from typing import Self, cast

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from jaxhmm.core import densities
from jaxhmm.core.checks import finite_array
from jaxhmm.core.parameters import Covariance, Positive
from jaxhmm.core.parts import AbstractReplaceable
from jaxhmm.core.summary import describe
from jaxhmm.core.types import Numbers
from jaxhmm.runtime.arrays import is_traced, to_device
from jaxhmm.runtime.precision import condition_number, stored
from jaxhmm.statespace.algebra import matrices
from jaxhmm.statespace.algebra.matrices import Matrix, Path, Stack, apply
from jaxhmm.statespace.algebra.roots import safe_sqrt
from jaxhmm.statespace.parameters import Function, common_dim, variances
from jaxhmm.statespace.semidefinite import Semidefinite, Variances


class AbstractLaw(AbstractReplaceable):
    """A law on R^d as the user states it, where d may be left open."""

    def __repr__(self) -> str:
        return describe(self)

    @property
    @abc.abstractmethod
    def state_dim(self) -> int | None: ...

    @abc.abstractmethod
    def potential(self, dim: int) -> "AbstractPotential":
        """The law in `dim` dimensions, ready to compute with."""


class AbstractPotential(eqx.Module):
    """Minus a log-density, applied to each row of an array. `spread` is a typical size."""

    spread: eqx.AbstractVar[Float[Array, " #d"]]

    @abc.abstractmethod
    def energy(self, w: Path) -> Float[Array, "T #d"]:
        """Terms whose sum along a row is minus its log-density."""

    @abc.abstractmethod
    def weight(self, w: Path, dense: bool) -> Stack:
        """A positive semidefinite stand-in for the Hessian."""

    @abc.abstractmethod
    def sample(self, key: PRNGKeyArray, shape: tuple[int, int]) -> Path: ...

    def gradient(self, w: Path) -> Path:
        return jax.grad(lambda w: jnp.sum(self.energy(w)))(w)


class Quadratic(AbstractPotential):
    """A normal law, with covariance `factor factorᵀ`. Zero precision makes it flat."""

    spread: Float[Array, " d"]
    mean: Float[Array, " d"] | None
    factor: Matrix
    whitener: Matrix
    precision: Matrix
    log_normaliser: Float[Array, " d"]

    @classmethod
    def from_factor(cls, factor: Matrix, mean: Array | None = None) -> Self:
        identity = jnp.eye(len(factor), dtype=factor.dtype)
        whitener = (
            1 / factor
            if factor.ndim == 1
            else jax.scipy.linalg.solve_triangular(factor, identity, lower=True)
        )
        log_normaliser = jnp.log(matrices.diagonal(factor)) + densities.HALF_LOG_2PI
        precision = matrices.product(whitener.T, whitener)
        spread = factor if factor.ndim == 1 else jnp.linalg.norm(factor, axis=1)
        return cls(spread, mean, factor, whitener, precision, log_normaliser)

    @classmethod
    def from_covariance(cls, covariance: Matrix, mean: Array | None = None) -> Self:
        root = jnp.sqrt if covariance.ndim == 1 else jnp.linalg.cholesky
        return cls.from_factor(root(covariance), mean)

    @classmethod
    def singular(cls, factor: Matrix, mean: Array | None = None) -> Self:
        """A law that may have no density. Only its factor and its mean have meaning."""
        spread = factor if factor.ndim == 1 else safe_sqrt(jnp.sum(factor**2, 1))
        return cls(spread, mean, factor, 0 * factor, 0 * factor, 0 * spread)

    @classmethod
    def flat(cls, dim: int) -> Self:
        zeros = jnp.zeros(dim)
        return cls(zeros + jnp.inf, None, zeros + jnp.inf, zeros, zeros, zeros)

    @property
    def covariance(self) -> Matrix:
        return matrices.product(self.factor, self.factor.T)

    def energy(self, w: Path) -> Path:
        return apply(self.whitener, self._centred(w)) ** 2 / 2 + self.log_normaliser[None]

    def gradient(self, w: Path) -> Path:
        return apply(self.precision, self._centred(w))

    def weight(self, w: Path, dense: bool) -> Stack:
        return matrices.restack(self.precision[None], dense)

    def sample(self, key: PRNGKeyArray, shape: tuple[int, int]) -> Path:
        draws = apply(self.factor, jax.random.normal(key, shape, self.factor.dtype))
        return draws if self.mean is None else draws + self.mean[None]

    def _centred(self, w: Path) -> Path:
        return w if self.mean is None else w - self.mean[None]


def normal_potential(covariance: Variances, mean: Array | None, dim: int) -> Quadratic:
    mean = None if mean is None else jnp.broadcast_to(mean, (dim,))
    if isinstance(covariance, Semidefinite):
        factor = covariance.factor
        return Quadratic.singular(factor if factor.ndim else jnp.broadcast_to(factor, (dim,)), mean)
    if isinstance(covariance, Covariance):
        return Quadratic.from_factor(covariance.cholesky, mean)
    return Quadratic.from_covariance(jnp.broadcast_to(covariance.value, (dim,)), mean)


def vector(value: Numbers | None, name: str, *variances: Variances | None) -> Array | None:
    """An optional scalar or vector parameter, which is precise beside these `variances`."""
    if value is None:
        return None
    value = finite_array(value, name)
    if value.ndim > 1:
        raise ValueError(f"{name} must be a scalar or have shape (d,), not {value.shape}.")
    if is_traced(value, variances):
        return to_device(value)
    logs = [
        np.diagonal(x.raw) if len(x.shape) == 2 else np.asarray(x.raw) / 2 for x in variances if x
    ]
    least = np.exp(min((float(np.min(x)) for x in logs), default=0))
    return stored(value, condition_number(value, least) if logs else 1)


class Gaussian(AbstractLaw):
    """N(mean, covariance).

    Args:
        covariance: a scalar, a (d,) diagonal or (d, d).
        mean: a scalar or (d,). `None` fixes it at zero.

    Raises:
        ValueError: if the covariance is not positive definite.

    >>> Gaussian([1.0, 4.0]).state_dim
    2
    """

    _covariance: Positive | Covariance
    mean: Float[Array, "*d"] | None

    def __init__(self, covariance: Numbers, mean: Numbers | None = None) -> None:
        self._covariance = variances(covariance, "covariance")
        self.mean = vector(mean, "mean", self._covariance)

    @property
    def covariance(self) -> Array:
        return self._covariance.value

    @property
    def state_dim(self) -> int | None:
        return common_dim(covariance=self._covariance, mean=self.mean)

    def potential(self, dim: int) -> Quadratic:
        return normal_potential(self._covariance, self.mean, dim)


class StudentT(AbstractLaw, AbstractPotential):
    """Independent coordinates with density ∝ (1 + (w / scale)² / df)^(-(df + 1) / 2).

    Its heavy tails let a path jump.

    Args:
        df, scale: each a scalar or of shape (d,).

    Raises:
        ValueError: unless both are positive.

    >>> StudentT(df=3, scale=[0.1, 0.5]).state_dim
    2
    """

    _df: Positive
    _scale: Positive

    def __init__(self, df: Numbers, scale: Numbers) -> None:
        self._df = Positive(cast(Array, vector(df, "df")), "df")
        self._scale = Positive(cast(Array, vector(scale, "scale")), "scale")

    @property
    def df(self) -> Array:
        return self._df.value

    @property
    def scale(self) -> Array:
        return self._scale.value

    @property
    def state_dim(self) -> int | None:
        return common_dim(df=self._df, scale=self._scale)

    @property
    def spread(self) -> Float[Array, " #d"]:
        return self.scale.reshape(-1)

    def potential(self, dim: int) -> Self:
        return self

    def energy(self, w: Path) -> Path:
        df, scale = self._rows()
        return -densities.student_t(w, 0, scale, df)

    def weight(self, w: Path, dense: bool) -> Stack:
        # The weight of iteratively reweighted least squares, whose parabola lies above the energy.
        df, scale = self._rows()
        return matrices.restack((df + 1) / (df * scale**2 + w**2), dense)

    def sample(self, key: PRNGKeyArray, shape: tuple[int, int]) -> Path:
        df, scale = self._rows()
        return scale * jax.random.t(key, jnp.broadcast_to(df, shape), shape, scale.dtype)

    def _rows(self) -> tuple[Array, Array]:
        return self.df.reshape(1, -1), self.scale.reshape(1, -1)


class Density(AbstractLaw, AbstractPotential):
    """Any differentiable law, given by its log-density.

    Args:
        log_density: a function or equinox module from shape (d,) to a scalar, or to terms that
            are summed.
        scale: a typical size, scalar or (d,): the most that `tol` is measured in.
        sampler: `(key, (d,)) -> draw`, needed only to simulate.

    Raises:
        ValueError: unless `log_density` is callable and `scale` is positive.

    >>> laplace = Density(lambda w: -abs(w) - np.log(2), sampler=jax.random.laplace)
    >>> print(f"{laplace.log_density(1.0):.3f}")
    -1.693
    """

    _log_density: Function
    scale: tuple[float, ...] = eqx.field(static=True)
    sampler: Callable | None = eqx.field(static=True)

    def __init__(
        self, log_density: Callable, scale: Numbers = 1.0, sampler: Callable | None = None
    ) -> None:
        self._log_density, self.sampler = Function(log_density, "log_density"), sampler
        Positive(scale, "scale")
        self.scale = tuple(np.asarray(scale).ravel().tolist())

    @property
    def log_density(self) -> Callable:
        return self._log_density.value

    @property
    def state_dim(self) -> int | None:
        return len(self.scale) if len(self.scale) > 1 else None

    @property
    def spread(self) -> Float[Array, " #d"]:
        return jnp.asarray(self.scale, float)

    def potential(self, dim: int) -> Self:
        return self

    def energy(self, w: Path) -> Float[Array, "T 1"]:
        return -jax.vmap(lambda row: jnp.sum(self.log_density(row)))(w)[:, None]

    def weight(self, w: Path, dense: bool) -> Stack:
        # The secant to the origin stays positive in the tails, where the Hessian may not.
        secant = jnp.abs(self.gradient(w) - self.gradient(0 * w)) / (jnp.abs(w) + 1e-20)
        hessian = jnp.abs(matrices.row_jacobians(self.gradient, w, dense=False))
        weight = jnp.maximum(hessian, jnp.where(jnp.abs(w) > self.spread[None] / 100, secant, 0))
        return matrices.restack(weight + 1e-6 / self.spread[None] ** 2, dense)

    def sample(self, key: PRNGKeyArray, shape: tuple[int, int]) -> Path:
        sampler = self.sampler
        if sampler is None:
            raise ValueError("To simulate from a Density, give it a sampler.")
        return jax.vmap(lambda key: sampler(key, shape[1:]))(jax.random.split(key, shape[0]))
