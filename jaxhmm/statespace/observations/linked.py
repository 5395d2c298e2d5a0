"""Families with independent channels, each a function of a linear predictor."""

import abc
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from jaxhmm.core.checks import finite_array
from jaxhmm.core.linalg import einsum
from jaxhmm.core.records import replace
from jaxhmm.core.types import Numbers
from jaxhmm.runtime.arrays import AnyArray, known, namespace
from jaxhmm.runtime.precision import condition_number, stored
from jaxhmm.statespace.algebra import matrices
from jaxhmm.statespace.algebra.matrices import Path, Stack
from jaxhmm.statespace.algebra.roots import safe_sqrt
from jaxhmm.statespace.observations.base import AbstractObservation, Data

Entries = Float[Array, "T N"]


# A parabola is at least this curved, so that its vertex stays within reach of the arithmetic.
_FLATTEST = 1e-12
# Averages over a normal predictor take the trapezoidal rule on these standard scores.
_NODES = np.linspace(-8, 8, 161)


class Parabola(NamedTuple):
    """Each entry's energy + slope · e + weight · e² / 2, where e = (loading x)_i - centre."""

    centre: Entries
    energy: Entries
    slope: Entries
    weight: Entries


class AbstractLinked(AbstractObservation):
    """y_ti depends only on η_ti = offset_ti + (loading x_t)_i + (weights inputs_t)_i.

    A family gives its log-density, which must be concave in η, a bound on its curvature, and a
    way to draw. These also receive the parameters named in `entrywise`, in that order.

    Attributes:
        offset: a scalar, (N,), or with time first (n, 1) or (n, N); for one channel also (n,).
            The other entrywise parameters take the same shapes. `None` fixes it at zero.
        loading: (N, d), or (n, N, d) if it varies in time. Without it each channel has a state of
            its own.
        weights: (p,) or (N, p), the coefficients of the covariates given as `inputs=`.
        gentle: a promise that the third derivative in η never exceeds the second in size, as under
            the log and logit links. Newton's method then skips most of its line searches.
        stand_in: a value in the support, which the family sees in place of a missing entry. By
            default it sees another entry of the same column.

    >>> from jaxhmm import observations
    >>> observations.Poisson(loading=[[1, 0], [0, 1], [1, 1]]).state_dim(channels=3)
    2
    """

    # Type checkers take these for the constructor of any family that has none of its own.
    offset: Any = 0.0
    loading: Any = None
    weights: Any = None
    entrywise: ClassVar[tuple[str, ...]] = ()
    gentle: ClassVar[bool] = False
    stand_in: ClassVar[float | None] = None

    def __init__(
        self,
        offset: Numbers | None = 0.0,
        loading: Numbers | None = None,
        weights: Numbers | None = None,
    ) -> None:
        given = (
            _optional(offset, "offset", (0, 1, 2), "(), (N,) or (n, N)"),
            _optional(loading, "loading", (2, 3), "(N, d) or (n, N, d)"),
            _optional(weights, "weights", (1, 2), "(p,) or (N, p)"),
        )
        # A large offset is a level, or cancels against covariates that are far from 0.
        condition = 0 if given[0] is None else condition_number(given[0], self._least_noise)
        self.offset, self.loading, self.weights = (
            x if x is None else stored(x, condition) for x in given
        )

    @abc.abstractmethod
    def log_density(self, eta: Entries, y: Entries, *tables: Array) -> Entries: ...

    @abc.abstractmethod
    def steepest(self, eta: Entries, y: Entries, *tables: Array) -> Float[Array, "#T #N"]:
        """A bound on the second derivative between η and the value that fits y best.

        Args:
            eta, y: the predictors and the observations, of shape (T, N).
            tables: the parameters named in `entrywise`.

        Returns:
            An array that broadcasts to (T, N).
        """

    @abc.abstractmethod
    def draw(self, key: PRNGKeyArray, eta: Entries, *tables: Array) -> Array: ...

    def derivatives(self, eta: Entries, y: Entries, *tables: Array) -> tuple[Entries, Entries]:
        """The first and second derivatives in η of minus the log-density, by default automatic.

        Args:
            eta, y: the predictors and the observations, of shape (T, N).
            tables: the parameters named in `entrywise`.

        Returns:
            Two arrays of shape (T, N).
        """
        slope = jax.grad(lambda eta: -jnp.sum(self.log_density(eta, y, *tables)))
        return jax.jvp(slope, (eta,), (jnp.ones_like(eta),))

    def moments(self, eta: Entries, *tables: Array) -> tuple[Entries, Entries]:
        """The mean and the variance of y, for forecasts.

        Args:
            eta: the predictors, of shape (T, N).
            tables: the parameters named in `entrywise`.

        Returns:
            Two arrays that broadcast to (T, N).
        """
        raise NotImplementedError(f"{type(self).__name__} needs `moments` for forecasts.")

    def chance_below(self, eta: Entries, count: Entries, *tables: Array) -> Entries:
        """P(Y < count) for a family of counts, for residuals.

        Args:
            eta, count: the predictors, and whole numbers of at least 1, of shape (T, N).
            tables: the parameters named in `entrywise`.

        Returns:
            Shape (T, N).
        """
        raise NotImplementedError(f"{type(self).__name__} needs `chance_below` for residuals.")

    @property
    def convex(self) -> bool:
        return True

    @property
    def separable(self) -> bool:
        return self.loading is None

    def state_dim(self, channels: int) -> int:
        return channels if self.loading is None else self.loading.shape[-1]

    def num_channels(self, dim: int | None, steps: int) -> int:
        shapes = [table.shape for table in self.tables.values()]
        widths = [shape[-1] for shape in shapes if shape not in ((), (steps,))]
        return next(iter(self._heights), dim or max(widths, default=1))

    def split(self, steps: int, channels: int, inputs: int) -> tuple[Self, dict[str, AnyArray]]:
        wanted = 0 if self.weights is None else self.weights.shape[-1]
        if inputs != wanted:
            raise ValueError(
                f"inputs has {inputs} columns, but the observations have weights for {wanted}. "
                "Pass covariates as inputs=, and their coefficients as weights=."
            )
        if wrong := self._heights - {channels}:
            raise ValueError(
                f"y has {channels} columns, but the loading or the weights have {max(wrong)} rows: "
                "there must be one for each column."
            )
        rest = replace(self, offset=None, **{f"_{name}": None for name in self.entrywise})
        tables = {name: _table(x, name, steps, channels) for name, x in self.tables.items()}
        if self.loading is None or self.loading.ndim == 2:
            return rest, tables
        if len(self.loading) != steps:
            raise ValueError(f"loading has {len(self.loading)} steps, but y has {steps}.")
        # The typical size stays behind, for what judges units.
        each = known(self.loading)
        typical = namespace(each).abs(each).mean(0)
        return replace(rest, loading=typical), tables | {"loading": each.reshape(steps, -1)}

    def loadings(self, data: Data, dim: int) -> Float[Array, "#T N d"]:
        # The loading of each step, or the one of them all.
        if "loading" in data.tables:
            return jnp.reshape(data.tables["loading"], (-1, *self.loading.shape))
        return (jnp.eye(dim) if self.loading is None else jnp.asarray(self.loading, float))[None]

    @property
    def tables(self) -> dict[str, AnyArray]:
        """The entrywise parameters, as they were given."""
        values = {name: getattr(self, name) for name in ("offset", *self.entrywise)}
        return {name: value for name, value in values.items() if value is not None}

    def curvature_range(self, channels: int) -> tuple[AnyArray, AnyArray]:
        # For each channel, the least and the most second derivative in η, for any data.
        tables = [self.tables[name] for name in self.entrywise]
        tables = [
            table.reshape(-1, 1) if channels == 1 else jnp.atleast_2d(table) for table in tables
        ]
        most = self.steepest(jnp.full((1, 1), jnp.inf), jnp.full((1, 1), jnp.inf), *tables)
        return jnp.min(most, 0) if self.quadratic else jnp.zeros(1), jnp.max(most, 0)

    def loaded(self, x: Path, data: Data) -> Entries:
        # The states' part of the predictors.
        if "loading" in data.tables:
            return jnp.sum(self.loadings(data, x.shape[1]) * x[:, None], 2)
        return self._load(x)

    def predictor(self, x: Path, data: Data) -> Entries:
        eta = self.loaded(x, data) + data.tables.get("offset", 0)
        if self.weights is None or data.inputs is None:
            return eta
        return eta + einsum("tp,ip->ti", data.inputs, jnp.atleast_2d(self.weights))

    def energy(self, x: Path, data: Data) -> Entries:
        return -_observed(data, self.log_density(*self._arguments(x, data)))

    def gradient(self, x: Path, data: Data) -> Path:
        slope = _observed(data, self.derivatives(*self._arguments(x, data))[0])
        return slope if self.loading is None else einsum("ti,ij->tj", slope, self.loading)

    def parabola(self, x: Path, data: Data) -> Parabola:
        # The energy to second order about x. One that is quadratic is best expanded about y.
        eta, y, *tables = self._arguments(x, data)
        about = y if self.quadratic else eta
        slope, weight = self.derivatives(about, y, *tables)
        weight = weight if self.quadratic else jnp.maximum(weight, _FLATTEST)
        centre = y - self.predictor(0 * x, data) if self.quadratic else self.loaded(x, data)
        parts = centre, -self.log_density(about, y, *tables), slope, weight
        return Parabola(*(_observed(data, part) for part in parts))

    def predictive_moments(self, x: Path, spread: Entries, data: Data) -> tuple[Entries, Entries]:
        # Those of y, if each predictor is normal about that of x with the variance `spread`.
        eta, tables = self.predictor(x, data), self._entrywise(data)
        mean = _averaged(lambda at: self.moments(at, *tables)[0], eta, spread)

        def misfit(at: Entries) -> Entries:
            own, variance = self.moments(at, *tables)
            return variance + (own - mean) ** 2

        return mean, _averaged(misfit, eta, spread)

    def normal_scores(
        self, eta: Entries, spread: Entries, data: Data, place: Entries | float
    ) -> Entries:
        # Φ⁻¹ of y's place in its law, for such predictors. A count spans an interval of places.
        y, tables = jnp.nan_to_num(data.y), self._entrywise(data)

        def level(at: Entries) -> Entries:
            below, upto = (self.chance_below(at, count, *tables) for count in (y.clip(1), y + 1))
            return (1 - place) * jnp.where(y > 0, below, 0) + place * upto

        limit = jnp.finfo(y.dtype).eps
        return jax.scipy.special.ndtri(_averaged(level, eta, spread).clip(limit, 1 - limit))

    def channel_curvature(self, x: Path, data: Data) -> Entries:
        # The second derivative of the energy in each η.
        return _observed(data, self.derivatives(*self._arguments(x, data))[1])

    def curvature(self, x: Path, data: Data, dense: bool) -> Stack:
        second = self.channel_curvature(x, data)
        if self.loading is None:
            return matrices.restack(second, dense)
        if not dense:
            return einsum("ti,ij->tj", second, self.loading**2)
        return einsum("ti,ijk->tjk", second, self.loading[:, :, None] * self.loading[:, None])

    def stiffness(self, x: Path, data: Data) -> Float[Array, "#T #d"]:
        bound = self.steepest(*self._arguments(x, data))
        if self.loading is None:
            return bound
        size = jnp.abs(self.loading)
        bound = jnp.broadcast_to(bound, (len(bound), len(size)))
        return einsum("ti,ij->tj", bound, size * jnp.sum(size, 1, keepdims=True))

    def rounding(self, x: Path, data: Data) -> Path:
        eta, y, *tables = self._arguments(x, data)
        slope, second = self.derivatives(eta, y, *tables)
        size = None if self.loading is None else jnp.abs(self.loading)
        from_state = jnp.abs(x) if size is None else einsum("tj,ij->ti", jnp.abs(x), size)
        counted = 0 if self.quadratic else y
        terms = _observed(data, jnp.abs(slope) + counted + second * (jnp.abs(eta) + from_state) / 4)
        return terms if size is None else einsum("ti,ij->tj", terms, size)

    def newton_is_safe(self, step: Path) -> Bool[Array, ""]:
        if self.quadratic or not self.gentle:
            return super().newton_is_safe(step)
        # With |ℓ'''| ≤ ℓ'', the energy falls if no η moves by 1.79.
        return jnp.max(jnp.abs(self._load(step))) < 1.5

    @property
    def _least_noise(self) -> Array | float:
        """The least that an observation's noise is likely to be, on the scale of η."""
        return 0.02

    @property
    def _heights(self) -> set[int]:
        parts = (self.loading, self.weights)
        return {part.shape[-2] for part in parts if part is not None and part.ndim > 1}

    def _load(self, x: Path) -> Entries:
        return x if self.loading is None else einsum("tj,ij->ti", x, self.loading)

    def _entrywise(self, data: Data) -> list:
        return [data.tables[name] for name in self.entrywise]

    def _arguments(self, x: Path, data: Data) -> tuple:
        tables = self._entrywise(data)
        eta = self.predictor(x, data)
        if self.stand_in is not None:
            return eta, jnp.where(jnp.isnan(data.y), self.stand_in, data.y), *tables
        seen = ~jnp.isnan(data.y)
        fill = jax.vmap(matrices.stand_in, 1, 1)
        eta, y, *tables = (
            fill(seen, jnp.broadcast_to(a, seen.shape)) for a in (eta, data.y, *tables)
        )
        return eta, jnp.where(jnp.isnan(y), 1, y), *tables

    def sample(self, key: PRNGKeyArray, x: Path, data: Data) -> Array:
        eta, _, *tables = self._arguments(x, data)
        return self.draw(key, eta, *(jnp.broadcast_to(table, eta.shape) for table in tables))


def _averaged(function: Callable[[Entries], Entries], mean: Entries, variance: Entries) -> Entries:
    """The mean of `function` over normal predictors."""
    weights, std = np.exp(-(_NODES**2) / 2), safe_sqrt(variance)

    def add(total: Entries, node: Float[Array, "2"]) -> tuple[Entries, None]:
        return total + node[1] * function(mean + node[0] * std), None

    nodes = jnp.asarray(np.stack([_NODES, weights / weights.sum()], 1), mean.dtype)
    return jax.lax.scan(add, jnp.zeros_like(mean), nodes)[0]


def _optional(
    value: Numbers | None, name: str, ranks: tuple[int, ...], shapes: str
) -> AnyArray | None:
    if value is None:
        return None
    value = finite_array(value, name)
    if value.ndim not in ranks or 0 in value.shape:
        raise ValueError(f"{name} must have shape {shapes}, but has shape {value.shape}.")
    return value


def _observed(data: Data, values: Array) -> Entries:
    return jnp.where(jnp.isnan(data.y), 0, values)


def _table(value: AnyArray, name: str, steps: int, channels: int) -> AnyArray:
    shape = (-1, 1) if channels == 1 and value.ndim < 2 else (1, -1)
    table = value
    if value.ndim != 2:
        table = namespace(value).asarray(value).reshape(shape)
    if value.ndim > 2 or table.shape[0] not in (1, steps) or table.shape[1] not in (1, channels):
        raise ValueError(
            f"{name} has shape {value.shape}, but y has {steps} steps of {channels} columns. Give "
            f"a scalar, or shape ({channels},), ({steps}, 1) or ({steps}, {channels})."
        )
    return table
