"""Newton's method, safeguarded by a line search."""

import abc
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxhmm.core.iterate import Count
from jaxhmm.statespace.algebra.matrices import Path
from jaxhmm.statespace.energy.hessian import solve_hessian
from jaxhmm.statespace.energy.window import WindowEnergy
from jaxhmm.statespace.solvers.base import AbstractSolver, SolverState, energy_change

_SUFFICIENT_DECREASE = 1e-4
_SHORTEST = 2.0**-100


class AbstractNewton(AbstractSolver):
    """Newton's method, but for how it solves with the Hessian."""

    steps_per_check: ClassVar[int] = 1
    default_max_steps: ClassVar[int] = 1000

    def init(self, window: WindowEnergy, x: Path) -> SolverState:
        """The path, the size of the last step, and the size that the next is expected to have."""
        return x, jnp.zeros((), x.dtype), jnp.zeros((), x.dtype)

    @abc.abstractmethod
    def direction(
        self, window: WindowEnergy, state: SolverState, gradient: Path
    ) -> tuple[Path, Array | float]:
        """H⁻¹ gradient, and the share of the error that it may leave if U is quadratic."""

    def step(self, window: WindowEnergy, state: SolverState, count: Count) -> SolverState:
        x, last, _ = state
        gradient = window.gradient(x)
        step, shrinkage = self.direction(window, state, gradient)
        size, moved = window.size(step, x), x - step
        if not window.shared.quadratic:
            length, moved, *_ = _line_search(window, x, gradient, step)
            # Convergence is quadratic; the lower power leaves a margin.
            ratio = jnp.where((length == 1) & (size < last), size / last, 1)
            shrinkage = jnp.maximum(shrinkage, ratio**1.5)
        return moved, size, size * shrinkage

    def error(self, window: WindowEnergy, state: SolverState) -> Float[Array, ""]:
        return state[2]


class Newton(AbstractNewton):
    """x ← x - t ∇²U(x)⁻¹ ∇U(x), with t halved until the energy falls. It is the default solver.

    The linear algebra follows the structure: tridiagonal elimination where the coordinates
    separate, at O(n d) a step; block elimination for up to 32 states, at O(n d³); and otherwise
    conjugate gradients with a tridiagonal preconditioner, in O(n d) memory. On the CPU, coupled
    states first try conjugate gradients with the steady-state Kalman smoother, at O(n d²).

    >>> Newton()
    Newton()
    """

    def direction(
        self, window: WindowEnergy, state: SolverState, gradient: Path
    ) -> tuple[Path, float]:
        # Elimination is exact but for rounding, which the caller's check will find.
        shrinkage = 1e-6 if window.convex and (window.separable or window.dense) else 1.0
        return solve_hessian(window, state[0], gradient, 1e-2).value, shrinkage


def _line_search(window: WindowEnergy, x: Path, gradient: Path, step: Path) -> "_Trial":
    wanted = -_SUFFICIENT_DECREASE * jnp.sum(gradient * step)

    def attempt(trial: _Trial) -> _Trial:
        length, moved, outer_slope, _ = trial
        if window.convex:
            # The slope only rises, so it bounds the change, and is far cheaper than the energy.
            slope = -jnp.sum(window.gradient(moved) * step)
            twice = (slope + outer_slope) / 2 <= wanted
        else:
            slope, twice = energy_change(window, x, gradient, moved) / length, False
        done = twice | (slope <= wanted) | jnp.all(moved == x) | (length < _SHORTEST)
        length = jnp.where(twice, 2 * length, jnp.where(done, length, length / 2))
        return _Trial(length, x - length * step, slope, done)

    safe = window.prior.gaussian & window.observation.newton_is_safe(step)
    start = _Trial(x.dtype.type(1), x - step, x.dtype.type(jnp.inf), safe)
    return jax.lax.while_loop(lambda trial: ~trial.done, attempt, start)


class _Trial(NamedTuple):
    """A step's length and its end, which XLA would otherwise fuse, unvectorised, into ∇U.

    Attributes:
        outer_slope: the slope at twice the length.
    """

    length: Array
    moved: Path
    outer_slope: Array
    done: Array
