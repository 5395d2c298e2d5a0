"""The built-in dynamics, as the user states them."""

import abc
from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxhmm.core.parts import AbstractReplaceable
from jaxhmm.core.summary import describe
from jaxhmm.core.types import Numbers
from jaxhmm.runtime.arrays import is_traced, to_device
from jaxhmm.statespace.algebra import matrices
from jaxhmm.statespace.algebra.roots import safe_sqrt, semidefinite_factor
from jaxhmm.statespace.dynamics.laws import (
    AbstractLaw,
    Quadratic,
    normal_potential,
    vector,
)
from jaxhmm.statespace.dynamics.prior import PathPrior
from jaxhmm.statespace.parameters import FOREVER, Function, Stable, common_dim, square
from jaxhmm.statespace.semidefinite import Semidefinite, Variances, noise_variances


class AbstractDynamics(AbstractReplaceable):
    """The law of the hidden path as the user states it.

    >>> LinearGaussian([0.9, 0.5], 0.1).state_dim
    2
    """

    def __repr__(self) -> str:
        return describe(self)

    @property
    @abc.abstractmethod
    def state_dim(self) -> int | None:
        """d, or `None` if the observations decide it."""

    @property
    def _loading(self) -> np.ndarray | None:
        """The one that observations take if they have none of their own."""
        return None

    @abc.abstractmethod
    def prior(self, dim: int) -> PathPrior:
        """The law in `dim` dimensions, ready to compute with.

        Args:
            dim: d.

        Returns:
            A `PathPrior`, which gives the energy of a path and its derivatives.
        """


class _AbstractLinear(AbstractDynamics):
    _covariance: eqx.AbstractVar[Variances]
    _initial_covariance: eqx.AbstractVar[Variances | None]
    initial_mean: eqx.AbstractVar[Array | None]
    flat: eqx.AbstractVar[bool]

    @property
    def covariance(self) -> Array:
        return self._covariance.value

    @property
    def initial_covariance(self) -> Array | float | None:
        if self._initial_covariance is None:
            return np.inf if self.flat else None
        return self._initial_covariance.value

    def _dim(self, transition: Stable | Array | None) -> int | None:
        return common_dim(
            transition=transition,
            covariance=self._covariance,
            initial_covariance=self._initial_covariance,
            initial_mean=self.initial_mean,
        )

    def _prior(self, transition: Array, dim: int) -> PathPrior:
        transition = transition if transition.ndim else jnp.broadcast_to(transition, (dim,))
        noise = normal_potential(self._covariance, None, dim)
        if transition.ndim == noise.factor.ndim == 1:
            stationary = noise.covariance / ((1 - transition) * (1 + transition))
        else:
            _, stationary = matrices.gram_sum(transition, noise.covariance, FOREVER)
        variance = jax.lax.stop_gradient(matrices.diagonal(stationary))
        settled = (variance > 0) & (variance < FOREVER / 64 * jnp.max(noise.spread) ** 2)
        singular = any(
            isinstance(x, Semidefinite) for x in (self._covariance, self._initial_covariance)
        )
        mean = None if self.initial_mean is None else jnp.broadcast_to(self.initial_mean, (dim,))
        if self._initial_covariance is not None:
            start = normal_potential(self._initial_covariance, mean, dim)
        elif self.flat:
            start = Quadratic.flat(dim)
        elif singular:
            root = safe_sqrt if stationary.ndim == 1 else semidefinite_factor
            start = Quadratic.singular(root(stationary), mean)
        else:
            start = Quadratic.from_covariance(stationary, mean)
        at_rest = self._initial_covariance is None and not self.flat and mean is None
        scale = jnp.sqrt(jnp.where(settled, variance, 0))
        return PathPrior(transition, noise, start, scale, at_rest, self.flat, singular)


class LinearGaussian(_AbstractLinear):
    """x_t = transition x_{t-1} + N(0, covariance).

    Matrices are each a scalar, a (d,) diagonal or (d, d). Diagonal ones cost O(d) a step.

    Args:
        transition: A.
        covariance: that of the noise. A variance may be zero, and then stays so in a fit.
        initial_covariance: that of x_0, or `inf` for a flat start. By default it is the stationary
            covariance, and then the transition stays stable under any optimiser's update.
        initial_mean: the mean of x_0, a scalar or (d,). `None` fixes it at zero.

    Raises:
        ValueError: if the sizes disagree, a covariance is not semi-definite, or a stationary
            start is asked of a transition whose spectral radius is 1 or more.

    >>> print(f"{LinearGaussian(transition=0.95, covariance=0.1).transition:.2f}")
    0.95
    """

    _transition: Stable | Array
    _covariance: Variances
    _initial_covariance: Variances | None
    initial_mean: Array | None
    flat: bool = eqx.field(static=True)

    def __init__(
        self,
        transition: Numbers,
        covariance: Numbers,
        initial_covariance: Numbers | None = None,
        initial_mean: Numbers | None = None,
    ) -> None:
        if initial_covariance is None:
            self._transition = Stable(transition, "transition")
        else:
            self._transition = to_device(square(transition, "transition"))
        self._covariance = noise_variances(covariance, "covariance")
        self._initial_covariance, self.flat = _read_start(initial_covariance)
        self.initial_mean = vector(
            initial_mean, "initial_mean", self._covariance, self._initial_covariance
        )
        self._dim(self._transition)

    @property
    def transition(self) -> Array:
        return self._transition.value if isinstance(self._transition, Stable) else self._transition

    @property
    def state_dim(self) -> int | None:
        return self._dim(self._transition)

    def prior(self, dim: int) -> PathPrior:
        return self._prior(self.transition, dim)


class RandomWalk(_AbstractLinear):
    """x_t = x_{t-1} + N(0, covariance), by default from a flat start.

    It is `LinearGaussian` with a transition of one that fitting leaves alone.

    Args:
        covariance: that of a move: a scalar, a (d,) diagonal or (d, d).
        initial_covariance: that of x_0, in the same forms, or `inf` for a flat start.
        initial_mean: the mean of x_0, a scalar or (d,). `None` fixes it at zero.

    Raises:
        ValueError: if the sizes disagree, or a covariance is not semi-definite.

    >>> RandomWalk(covariance=1469.1).initial_covariance
    inf
    """

    _covariance: Variances
    _initial_covariance: Variances | None
    initial_mean: Array | None
    flat: bool = eqx.field(static=True)

    def __init__(
        self,
        covariance: Numbers,
        initial_covariance: Numbers = np.inf,
        initial_mean: Numbers | None = None,
    ) -> None:
        if initial_covariance is None:
            raise ValueError("A random walk has no stationary start: give initial_covariance.")
        self._covariance = noise_variances(covariance, "covariance")
        self._initial_covariance, self.flat = _read_start(initial_covariance)
        self.initial_mean = vector(
            initial_mean, "initial_mean", self._covariance, self._initial_covariance
        )
        self._dim(None)

    @property
    def state_dim(self) -> int | None:
        return self._dim(None)

    def prior(self, dim: int) -> PathPrior:
        return self._prior(jnp.ones(dim), dim)


class Nonlinear(AbstractDynamics):
    """x_0 ~ initial and x_t = transition(x_{t-1}) + noise, with any smooth parts.

    The energy need not be convex, so `map_path` finds a local minimum and proves no bound.

    Args:
        transition: a function or equinox module from shape (d,) to (d,), or a matrix.
        noise, initial: each a `Gaussian`, a `StudentT` or a `Density`.

    Raises:
        ValueError: if a law is of another kind, or the sizes disagree.

    >>> from jaxhmm.statespace.dynamics import Gaussian, StudentT
    >>> Nonlinear(jnp.tanh, StudentT(df=3, scale=[0.1, 0.2]), initial=Gaussian(1.0)).state_dim
    2
    """

    _transition: Function | Array
    noise: AbstractLaw
    initial: AbstractLaw

    def __init__(
        self, transition: "Callable | Numbers", noise: AbstractLaw, initial: AbstractLaw
    ) -> None:
        if callable(transition):
            self._transition = Function(transition, "transition")
        else:
            self._transition = to_device(square(transition, "transition"))
        self.noise, self.initial = noise, initial
        for name, law in (("noise", noise), ("initial", initial)):
            if not isinstance(law, AbstractLaw):
                raise ValueError(
                    f"{name} must be a dynamics.Gaussian, StudentT or Density, not {law!r}."
                )
        _ = self.state_dim

    @property
    def transition(self) -> Callable | Array:
        return (
            self._transition.value if isinstance(self._transition, Function) else self._transition
        )

    @property
    def state_dim(self) -> int | None:
        dims = {"noise": self.noise.state_dim, "initial": self.initial.state_dim}
        shapes = {name: np.empty(dim) for name, dim in dims.items() if dim}
        return common_dim(transition=self._transition, **shapes)

    def prior(self, dim: int) -> PathPrior:
        transition = self._transition
        if isinstance(transition, Function):
            shape = jax.eval_shape(transition.value, jnp.zeros(dim)).shape
            if shape != (dim,):
                raise ValueError(f"transition must keep the shape ({dim},), but returns {shape}.")
        elif transition.ndim == 0:
            transition = jnp.broadcast_to(transition, (dim,))
        noise, start = self.noise.potential(dim), self.initial.potential(dim)
        return PathPrior(transition, noise, start, jnp.zeros(dim))


def _read_start(covariance: Numbers | None) -> tuple[Variances | None, bool]:
    """The start's covariance where it has one of its own, and whether it is flat."""
    if covariance is None:
        return None, False
    if not is_traced(covariance) and np.all(np.asarray(covariance) == np.inf):
        return None, True
    return noise_variances(covariance, "initial_covariance"), False
