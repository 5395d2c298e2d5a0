"""The Viterbi process: the start of the MAP path settles as more data arrives."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxhmm.core.iterate import Count, Status
from jaxhmm.core.notices import warn
from jaxhmm.core.types import Numbers
from jaxhmm.runtime import precision
from jaxhmm.runtime.arrays import float_dtype
from jaxhmm.runtime.buckets import bucket, pad_rows
from jaxhmm.runtime.programs import compiled_for
from jaxhmm.statespace.algebra.matrices import Path, later, where_rows
from jaxhmm.statespace.energy.hessian import solve_hessian
from jaxhmm.statespace.energy.problem import Problem, count_states
from jaxhmm.statespace.energy.window import Rows, Shared, WindowEnergy
from jaxhmm.statespace.model import StateSpaceModel
from jaxhmm.statespace.modes.path import default_start
from jaxhmm.statespace.observations import Data
from jaxhmm.statespace.solvers import Newton
from jaxhmm.statespace.solvers.base import window_rule

# Rows are settled against later data that moves the newest state by this many standard deviations.
_SURPRISE = 30
# A long chunk is taken in pieces of about this many entries, which bounds the working memory.
_PIECE_ENTRIES = 2**18
_MAX_LAG = 100_000


class MapStream:
    """`PathStream` for continuous states."""

    def __init__(self, model: StateSpaceModel, tol: float, max_lag: int | None) -> None:
        self.model, self.tol, self.max_lag = model, float(tol), max_lag or _MAX_LAG
        self._clear()

    @property
    def unsettled(self) -> Float[np.ndarray, "lag d"]:
        return self._rounded(self._x[1:])

    def update(self, y: Numbers, inputs: Numbers | None) -> Float[np.ndarray, "settled d"]:
        if (shape := np.asarray(y).shape)[:1] == (0,):
            parts = (self.model.dynamics, self.model.observation)
            dim = self._x.shape[1] or count_states(*parts, int(np.prod(shape[1:])))
            return np.zeros((0, dim), float_dtype())
        # A stream may drift to any level, and its chunks are small.
        with precision.float64():
            problem = self.model.problem(y, inputs)
            problem.shared.require_density("A stream")
            settled = self._take(problem)
        return self._rounded(settled)

    def finish(self) -> Float[np.ndarray, "lag d"]:
        rest = self.unsettled
        if not self._error <= self.tol:
            message = f"The last states have error {self._error:.2g}: map_path can tell why."
            warn(message, RuntimeWarning)
        self._clear()
        return rest

    def _rounded(self, states: np.ndarray) -> np.ndarray:
        return np.array(precision.narrowed(states, self.tol * self._spread / 4))

    def _take(self, chunk: Problem) -> Float[np.ndarray, "settled d"]:
        if chunk.many or chunk.rows.data.tables:
            raise ValueError(
                "A stream takes one sequence, with parameters that do not vary in time: pass a "
                "varying offset as inputs, with a weight of 1."
            )
        if self._rows is not None and chunk.channels != self._rows.y.shape[1]:
            raise ValueError(f"y has {chunk.channels} columns, but had {self._rows.y.shape[1]}.")
        start = default_start(chunk)
        guess = np.broadcast_to(0, (chunk.steps, chunk.dim)) if start is None else start
        size, settled = max(_PIECE_ENTRIES // max(chunk.channels, chunk.dim), 256), []
        for first in range(0, chunk.steps, size):
            self._append(
                *jax.tree.map(
                    lambda part, i=first: np.asarray(part)[i : i + size], (chunk.rows.data, guess)
                )
            )
            settled.append(self._settle(chunk))
        return np.concatenate(settled)

    def _clear(self) -> None:
        # Row 0 is the last state that was returned, held fixed, or padding before there is one.
        self._x, self._started = np.zeros((0, 0), float_dtype()), False
        self._rows: Data | None = None
        self._error, self._spread = 0.0, 0.0

    def _append(self, data: Data, guess: np.ndarray) -> None:
        if self._rows is None:
            self._rows, self._x = jax.tree.map(lambda part: part[:1], (data, guess))
        self._rows, self._x = jax.tree.map(
            lambda *parts: np.concatenate(parts, dtype=float_dtype()),
            (self._rows, self._x),
            (data, guess),
        )

    def _settle(self, chunk: Problem) -> Float[np.ndarray, "settled d"]:
        assert self._rows is not None
        count = len(self._x)
        position = np.arange(count, dtype=np.int32) + self._started
        rows, x = jax.tree.map(
            lambda part: pad_rows(part, bucket(count + 1), part.dtype),
            (Rows(self._rows, position), self._x),
        )
        solve = compiled_for(_solve, len(x) * chunk.row_entries, math.inf)
        results = solve(chunk.shared, rows, x, np.asarray(self.tol, x.dtype))
        x, ready, status, self._error, self._spread = jax.device_get(results)
        if status in (Status.DIVERGED, Status.STEP_LIMIT):
            raise ValueError("The path did not converge on this chunk: map_path can tell why.")
        if count - 1 - ready > self.max_lag:
            ready = count - 1 - self.max_lag
            message = f"States were returned before they settled: raise max_lag={self.max_lag}."
            warn(message, RuntimeWarning)
        self._rows, self._x = jax.tree.map(lambda part: part[ready:count].copy(), (self._rows, x))
        self._started |= bool(ready)
        return x[1 : ready + 1]


def _solve(
    shared: Shared, rows: Rows, x: Path, tol: Array
) -> tuple[Path, Array, Count, Array, Array]:
    """The path, the number of rows that have settled, the status, the error and its least unit."""
    window = WindowEnergy.cut(shared, rows, jnp.arange(len(x)), overlap=0, frozen=True)
    rule = window_rule(tol, Newton.default_max_steps)
    loop = Newton().minimise(window, x, rule)
    x, newest = loop.state[0], window.free & ~later(window.free)

    def influence(force: Array) -> Path:
        """How far each state moves when a force shifts the newest by one standard deviation."""
        push = where_rows(newest, force[None])
        moved, exact = solve_hessian(window, x, push, 1e-6)
        variance = jnp.sum(moved * push, 0 if window.separable else None, keepdims=True)
        return jnp.where(exact, moved**2 / variance, jnp.inf)

    dim = x.shape[1]
    if window.separable or window.dense:
        forces = jnp.ones((1, dim)) if window.separable else jnp.eye(dim)
        squares = jnp.sum(jax.vmap(influence)(forces), 0)
    else:
        forces = jax.random.rademacher(jax.random.key(0), (4, dim), x.dtype)
        squares = dim * jnp.mean(jax.vmap(influence)(forces), 0)
    spread = window.spread(x)
    calm = jnp.all(_SURPRISE * jnp.sqrt(squares) <= tol * spread, 1)
    error = jnp.where(jnp.all(jnp.isfinite(squares)), loop.error, jnp.inf)
    return x, jnp.argmin((calm & window.free)[1:]), rule.status(loop), error, spread.min()
