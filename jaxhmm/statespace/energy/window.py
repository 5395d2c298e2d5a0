"""The energy of a run of steps: all that a solver or a sampler sees."""

from collections.abc import Callable
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxhmm.core.linalg import einsum
from jaxhmm.core.records import record
from jaxhmm.statespace.algebra import matrices
from jaxhmm.statespace.algebra.matrices import (
    Path,
    Stack,
    apply_stack,
    earlier,
    later,
    stand_in,
    where_rows,
)
from jaxhmm.statespace.algebra.sizes import DENSE_LIMIT, KernelPlan
from jaxhmm.statespace.algebra.tridiagonal import Curvature
from jaxhmm.statespace.dynamics.laws import AbstractPotential
from jaxhmm.statespace.dynamics.prior import PathPrior
from jaxhmm.statespace.observations import AbstractObservation, Data

# The posterior's spread is judged from at most so many rows.
_SPREAD_ROWS = 256
_INSTEAD = "Use laplace, filter, or map_path with its defaults."


class Shared(NamedTuple):
    """What is the same at every step."""

    prior: PathPrior
    observation: AbstractObservation
    tables: dict[str, Array | np.ndarray]
    plan: KernelPlan

    @property
    def needs_kalman(self) -> bool:
        """Whether only the square-root recursions serve, and nothing that reads the energy."""
        return self.prior.singular or "loading" in self.tables

    def require_density(self, what: str) -> None:
        if self.prior.singular:
            raise ValueError(
                f"{what} needs the density of a whole path, and a model with components or a zero "
                f"variance has none. {_INSTEAD}"
            )
        if self.needs_kalman:
            raise ValueError(f"{what} needs a loading that is the same at every step. {_INSTEAD}")

    @property
    def separable(self) -> bool:
        """Whether the Hessian is tridiagonal for each coordinate apart."""
        return self.prior.dim == 1 or (self.observation.separable and self.prior.separable)

    @property
    def dense(self) -> bool:
        """Whether the Hessian needs d × d blocks, and d is small enough for them."""
        return not self.separable and self.prior.dim <= DENSE_LIMIT

    @property
    def convex(self) -> bool:
        return self.observation.convex and self.prior.gaussian

    @property
    def quadratic(self) -> bool:
        return self.convex and self.observation.quadratic


class Rows(NamedTuple):
    """What differs from step to step. Trials lie end to end, and a row of zeros is padding.

    Attributes:
        position: each step's place in its own trial, counted from 1.
    """

    data: Data
    position: Int[Array | np.ndarray, " T"]


@record
class WindowEnergy:
    """U for consecutive rows, which may hold parts of several trials, and padding.

    For Newton's method on separate coordinates, a mask may have a column for each.

    Attributes:
        times: the index of each row in the whole data.
        linked: the rows that follow from the row before.
        starts: the rows that follow from nothing, with their laws.
        free: the rows that may move. The rest are padding, or neighbours frozen at the edges.
        core: the free rows whose results are kept.
    """

    shared: Shared
    data: Data
    times: Int[Array, " T"]
    linked: Bool[Array, " T"]
    starts: tuple[tuple[Bool[Array, " T"], AbstractPotential], ...]
    free: Bool[Array, " T"]
    core: Bool[Array, " T"]

    @classmethod
    def whole(cls, shared: Shared, rows: Rows) -> Self:
        """All of the rows, with no edges."""
        real = jnp.asarray(rows.position > 0)
        times = jnp.arange(len(real), dtype=jnp.int32)
        starts = ((jnp.asarray(rows.position == 1), shared.prior.start),)
        data = _read(shared, rows.data, real)
        linked = jnp.asarray(rows.position > 1)
        return cls(shared, data, times, linked, starts, real, real)

    @classmethod
    def cut(cls, shared: Shared, rows: Rows, times: Array, overlap: int, frozen: bool) -> Self:
        """A core with `overlap` rows and then one neighbour on each side.

        The neighbours are either frozen, or dropped: then the left edge takes the prior's marginal
        law, which makes the window the exact posterior given its own data.
        """
        prior, position, index = shared.prior, jnp.asarray(rows.position), jnp.arange(len(times))
        depth = jnp.minimum(index, index[::-1])
        free = (position > 0) & (depth > 0)
        linked, first = (position > 1) & (index > 0), free & (position == 1)
        starts = ((first, prior.start),)
        if not frozen:
            edge = linked & (index == 1)
            linked &= free & ~edge
            starts += ((edge, prior.marginal(jnp.maximum(position[1] - 1, 0))),)
            if prior.starts_stationary:
                starts = ((first | edge, prior.start),)
        data, core = _read(shared, rows.data, free), free & (depth > overlap)
        return cls(shared, data, times, linked, starts, free, core)

    @property
    def prior(self) -> PathPrior:
        return self.shared.prior

    @property
    def observation(self) -> AbstractObservation:
        return self.shared.observation

    @property
    def separable(self) -> bool:
        return self.shared.separable

    @property
    def dense(self) -> bool:
        return self.shared.dense

    @property
    def convex(self) -> bool:
        return self.shared.convex

    def map_rows(self, change: Callable[[Array], Array]) -> "WindowEnergy":
        """The window with `change` applied to each of its arrays that has a row for each step."""
        data = jax.tree.map(lambda part: change(part) if len(part) > 1 else part, self.data)
        starts = tuple((change(mask), law) for mask, law in self.starts)
        times, linked, free, core = map(change, (self.times, self.linked, self.free, self.core))
        return WindowEnergy(self.shared, data, times, linked, starts, free, core)

    def innovations(self, x: Path) -> Path:
        w = x - self.prior.predict(self._sources(x))
        return w if self.prior.gaussian else stand_in(self.linked, w)

    def _sources(self, x: Path) -> Path:
        """The state before each row. The user's transition sees a real one where there is none."""
        if self.prior.gaussian:
            return earlier(x)
        return where_rows(self.linked, earlier(x), stand_in(self.free, x))

    def _real(self, x: Path) -> Path:
        """x, with a real state in place of padding if the user's code is to see it."""
        return x if self.prior.gaussian else stand_in(self.free | later(self.linked), x)

    def terms(self, x: Path) -> Float[Array, "T #d"]:
        """-log p(x_t | x_{t-1}) p(y_t | x_t): by coordinate if they separate, else one column."""
        parts = [
            where_rows(self.linked, self.prior.noise.energy(self.innovations(x))),
            *(where_rows(mask, law.energy(self._real(x))) for mask, law in self.starts),
            self.observation.energy(x, self.data),
        ]
        if not self.separable or self.prior.dim == 1:
            parts = [jnp.sum(part, 1, keepdims=True) for part in parts]
        return sum(parts[1:], parts[0])

    def gradient(self, x: Path) -> Path:
        """∇U, with zeros at the rows that are not free."""
        prior, noise = self.prior, self.prior.noise
        # From innovations: the expanded stencil loses the small ones to rounding in float32.
        behind = where_rows(self.linked, noise.gradient(self.innovations(x)))
        if prior.separable:
            # Computing these again keeps the whole stencil in one pass over memory.
            ahead = where_rows(later(self.linked), noise.gradient(later(x) - prior.predict(x)))
        else:
            ahead = later(behind)
        gradient = (
            behind - prior.pull_back(self._real(x), ahead) + self.observation.gradient(x, self.data)
        )
        for mask, law in self.starts:
            gradient += where_rows(mask, law.gradient(self._real(x)))
        return where_rows(self.free, gradient)

    def curvature(self, x: Path, exact: bool = False) -> Curvature:
        """The Hessian where U is convex, and a positive stand-in (Gauss-Newton's) elsewhere.

        With `exact`, it is the Hessian in either case. Unless the problem is `separable` or
        `dense`, only the diagonal of each block is kept.
        """
        prior, dense, w = self.prior, self.dense, self.innovations(x)

        def second(law: AbstractPotential, at: Path) -> Stack:
            if exact and not prior.gaussian:
                return matrices.row_jacobians(law.gradient, at, dense)
            return law.weight(at, dense)

        own = self.observation.curvature(x, self.data, dense)
        if not (exact or self.observation.convex):
            own = _positive(own)
        for mask, law in self.starts:
            own += where_rows(mask, second(law, self._real(x)))
        if exact and not prior.gaussian:
            force = later(where_rows(self.linked, prior.noise.gradient(w)))
            own -= matrices.row_jacobians(lambda x: prior.pull_back(x, force), self._real(x), dense)
        transition = prior.jacobians(self._sources(x), dense)
        precision = second(prior.noise, w)
        return Curvature(own, transition, precision, self.linked, self.free, self.shared.plan)

    def stiffness(self, x: Path) -> Float[Array, "#T #d"]:
        """A diagonal above the Hessian near x, so that its reciprocal is a safe gradient step.

        Row t reads only rows t - 1 to t + 1. For normal dynamics and bounded observations it is
        the constant μ = μ_y + ‖J‖, with ‖J‖ bounded by Gershgorin's theorem.
        """
        prior, parts = self.prior, self.prior.gaussian_parts
        dense = not prior.separable and (parts is not None or self.dense)
        transition = jnp.abs(prior.jacobians(self._sources(x), dense))
        precision = jnp.abs(prior.noise.weight(self.innovations(x), dense))
        behind = apply_stack(precision, 1 + apply_stack(transition, jnp.ones_like(x[:1])))
        ahead = apply_stack(transition.swapaxes(1, -1), behind)
        start = apply_stack(jnp.abs(prior.start.weight(self._real(x), dense)), jnp.ones_like(x[:1]))
        if parts is None:
            behind = where_rows(self.linked, behind) + where_rows(~self.linked, start)
            # Twice the Gauss-Newton bound, as a margin for the terms that it leaves out.
            bound = 2 * (behind + later(where_rows(self.linked, ahead)))
        elif prior.starts_stationary and prior.separable:
            bound = behind + ahead
        else:
            # A tight start is stiff at one row only, and need not slow the others.
            bound = behind + ahead + where_rows(~self.linked, start)
        return bound + self.observation.stiffness(x, self.data)

    def spread(self, x: Path) -> Float[Array, "1 d"]:
        """The unit of the tolerance: about the posterior's standard deviation, were x its mode."""
        stride = len(x) // _SPREAD_ROWS + 1
        some = self.map_rows(lambda rows: rows[::stride])
        curvature = self.observation.curvature(x[::stride], some.data, dense=False)
        total = jnp.sum(where_rows(some.free, jnp.abs(curvature)), 0)
        information = total / jnp.maximum(jnp.sum(some.free, 0, x.dtype), 1)
        return self.prior.posterior_spread(information, self.separable)[None]

    def squares(self, step: Path, spread: Array, rows: Bool[Array, " T"]) -> Float[Array, ""]:
        """The sum over `rows` of the mean square of `step`, in units of `spread`."""
        return jnp.sum(where_rows(rows, (step / spread) ** 2)) / step.shape[1]

    def size(self, step: Path, x: Path) -> Float[Array, ""]:
        """The root mean square of what `step` has beyond the rounding of x, in its `spread`."""
        real = jnp.maximum(jnp.abs(step) - 2 * jnp.finfo(x.dtype).eps * jnp.abs(x), 0)
        rows = jnp.sum(self.free, dtype=x.dtype) / self.free[0].size
        return jnp.sqrt(self.squares(real, self.spread(x), self.free) / jnp.maximum(rows, 1))


def sum_by_sequence(
    terms: Float[Array, "T #d"], lengths: Int[Array, " B"] | None
) -> Float[Array, "*B"]:
    """The total for each sequence of these `lengths`, or without them for all."""
    if lengths is None:
        return jnp.sum(terms)
    trial = jnp.searchsorted(jnp.cumsum(lengths), jnp.arange(len(terms)), side="right")
    return jax.ops.segment_sum(jnp.sum(terms, 1), trial, len(lengths), indices_are_sorted=True)


def _read(shared: Shared, data: Data, observed: Bool[Array, " T"]) -> Data:
    """Float data in which only the `observed` rows count, and the rest do no harm."""
    y = where_rows(observed, jnp.asarray(data.y, float), jnp.nan)
    inputs = None if data.inputs is None else jnp.asarray(data.inputs, y.dtype)
    varying = {
        name: where_rows(observed, jnp.asarray(part), 1) for name, part in data.tables.items()
    }
    tables = jax.tree.map(lambda part: jnp.asarray(part, y.dtype), shared.tables | varying)
    return Data(y, inputs, tables)


def _positive(stack: Stack) -> Stack:
    """The same eigenvectors, with the absolute values of the eigenvalues."""
    if stack.ndim == 2:
        return jnp.abs(stack)
    values, vectors = jnp.linalg.eigh(stack)
    return einsum("tik,tk,tjk->tij", vectors, jnp.abs(values), vectors)
