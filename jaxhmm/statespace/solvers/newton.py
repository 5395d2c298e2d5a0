"""Newton's method, safeguarded by a line search."""

from typing import ClassVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxhmm.statespace.algebra.matrices import Path
from jaxhmm.statespace.energy.hessian import solve_hessian
from jaxhmm.statespace.energy.window import Window
from jaxhmm.statespace.solvers.base import AbstractSolver, State, energy_change

_SUFFICIENT_DECREASE = 1e-4
_SHORTEST = 2.0**-100


class Newton(AbstractSolver):
    """x ← x - t ∇²U(x)⁻¹ ∇U(x), with t halved until the energy falls. It is the default solver.

    The linear algebra follows the structure: tridiagonal elimination where the coordinates
    separate, at O(n d) a step; block elimination for up to 32 states, at O(n d³); and otherwise
    conjugate gradients with a tridiagonal preconditioner, in O(n d) memory.

    >>> Newton()
    Newton()
    """

    steps_per_check: ClassVar[int] = 1
    default_max_steps: ClassVar[int] = 1000

    def init(self, window: Window, x: Path) -> State:
        """The path, the size of the last step, and the size that the next is expected to have."""
        return x, jnp.zeros((), x.dtype), jnp.zeros((), x.dtype)

    def step(self, window: Window, state: State, count: Int[Array, ""]) -> State:
        x, last, _ = state
        gradient = window.gradient(x)
        step = solve_hessian(window, x, gradient, 1e-2).value
        size, length = window.size(step, x), _line_search(window, x, gradient, step)
        if not (window.convex and (window.separable or window.dense)):
            shrinkage = 1
        elif window.observation.quadratic:
            # One step is exact but for rounding, which the caller's check will find.
            shrinkage = 1e-6
        else:
            # Convergence is quadratic; the lower power leaves a margin.
            shrinkage = jnp.where((length == 1) & (size < last), size / last, 1) ** 1.5
        return x - length * step, size, size * shrinkage

    def error(self, window: Window, state: State) -> Float[Array, ""]:
        return state[2]


def _line_search(window: Window, x: Path, gradient: Path, step: Path) -> Float[Array, ""]:
    def slope(length: Array) -> Array:
        return -jnp.sum(window.gradient(x - length * step) * step)

    def halve(search: tuple[Array, Array]) -> tuple[Array, Array]:
        length = search[0] / 2
        if window.convex:
            # The slope only rises, so this is above the change, and far cheaper than the energy.
            change = length * (slope(length / 2) + slope(length)) / 2
        else:
            change = energy_change(window, x, gradient, x - length * step)
        wanted = -_SUFFICIENT_DECREASE * length * jnp.sum(gradient * step)
        unmoved = jnp.all(x - length * step == x)
        return length, (change <= wanted) | unmoved | (length < _SHORTEST)

    safe = window.prior.gaussian & window.observation.newton_is_safe(step)
    length, _ = jax.lax.while_loop(lambda search: ~search[1], halve, (x.dtype.type(2), safe))
    return jnp.minimum(length, 1)
