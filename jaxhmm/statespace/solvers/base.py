"""What `map_path` needs from a solver."""

import abc
from typing import Any, ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxhmm.core.iterate import Iterate, Limits, iterate
from jaxhmm.statespace.algebra.matrices import Path
from jaxhmm.statespace.energy.hessian import solve_hessian
from jaxhmm.statespace.energy.problem import Problem
from jaxhmm.statespace.energy.window import Window
from jaxhmm.statespace.windows.tiles import run_in_tiles

# A tuple whose first entry is the path.
State = tuple[Any, ...]


class AbstractSolver(eqx.Module):
    """An iteration that lowers U. It must leave the rows that are not `window.free` alone.

    Attributes:
        reach_one: whether a step at time t reads only times t - 1 to t + 1, of a state made of
            paths that start at `x` or at zero. Windows then reproduce the unwindowed iterates.
        steps_per_check: how many steps are worth taking between measurements of the error.
    """

    reach_one: ClassVar[bool] = False
    extra_paths: ClassVar[int] = 0
    steps_per_check: ClassVar[int] = 100
    default_max_steps: ClassVar[int] = 100_000

    def prepare(self, problem: Problem) -> Self:
        """Settles whatever all windows must agree on."""
        return self

    def init(self, window: Window, x: Path) -> State:
        return (x, *(jnp.zeros_like(x) for _ in range(self.extra_paths)))

    @abc.abstractmethod
    def step(self, window: Window, state: State, count: Int[Array, ""]) -> State:
        """The step that follows `count` others."""

    def error(self, window: Window, state: State) -> Float[Array, ""]:
        """An estimate of the distance to the window's minimum, in the units of the tolerance."""
        x = state[0]
        return window.size(solve_hessian(window, x, window.gradient(x), 1e-2).value, x)

    def run(self, window: Window, state: State, first: Array, count: Array) -> State:
        """Takes `count` steps."""

        def plainly(window: Window, state: State, first: Array, count: Array) -> State:
            return jax.lax.fori_loop(
                first, first + count, lambda index, state: self.step(window, state, index), state
            )

        arguments = (window, state, first, count)
        return run_in_tiles(plainly, *arguments) if self.reach_one else plainly(*arguments)

    def minimise(self, window: Window, x: Path, limits: Limits) -> Iterate:
        """Takes steps from `x` until a limit is met."""

        def turn(loop: Iterate) -> Iterate:
            if self.steps_per_check == 1:
                count, state = 1, self.step(window, loop.state, loop.steps)
            else:
                count = jnp.maximum(self.steps_per_check, loop.steps // 8)
                left = limits.max_steps - loop.steps
                count = jnp.where(limits.tol > 0, jnp.minimum(count, left), left)
                state = self.run(window, loop.state, loop.steps, count)
            return loop.after(state, count, self.error(window, state))

        return iterate(turn, Iterate.start(self.init(window, x)), limits)


def energy_change(window: Window, x: Path, gradient: Path, moved: Path) -> Float[Array, ""]:
    """U(moved) - U(x), accurate even where it is far below the rounding error of U."""
    before = window.terms(x)
    change = jnp.sum(window.terms(moved) - before)
    trapezium = jnp.sum((gradient + window.gradient(moved)) * (moved - x)) / 2
    noise = 100 * jnp.finfo(x.dtype).eps * jnp.sqrt(jnp.sum(before**2 + 1))
    return jnp.where(jnp.abs(change) < noise, trapezium, change)
