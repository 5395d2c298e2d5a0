"""What `map_path` needs from a solver."""

import abc
from collections.abc import Callable
from types import ModuleType
from typing import ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree

from jaxhmm.core.iterate import Count, Iterate, Scalar, StoppingRule, iterate
from jaxhmm.statespace.algebra.matrices import Path
from jaxhmm.statespace.energy.hessian import solve_hessian
from jaxhmm.statespace.energy.window import WindowEnergy
from jaxhmm.statespace.windows.tiles import run_in_tiles

# A tuple whose first entry is the path.
SolverState = tuple[PyTree, ...]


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

    def prepared(self, condition: Callable[[], Scalar]) -> Self:
        """Settles whatever all windows must agree on. `condition()` estimates μ / λ."""
        return self

    def init(self, window: WindowEnergy, x: Path) -> SolverState:
        return (x, *(jnp.zeros_like(x) for _ in range(self.extra_paths)))

    @abc.abstractmethod
    def step(self, window: WindowEnergy, state: SolverState, count: Count) -> SolverState:
        """The step that follows `count` others."""

    def error(self, window: WindowEnergy, state: SolverState) -> Float[Array, ""]:
        """An estimate of the distance to the window's minimum, in the units of the tolerance."""
        x = state[0]
        return window.size(solve_hessian(window, x, window.gradient(x), 1e-2).value, x)

    def run(
        self, window: WindowEnergy, state: SolverState, first: Count, count: Array
    ) -> SolverState:
        """Takes `count` steps."""

        def plainly(
            window: WindowEnergy, state: SolverState, first: Array, count: Array
        ) -> SolverState:
            return jax.lax.fori_loop(
                first, first + count, lambda index, state: self.step(window, state, index), state
            )

        arguments = (window, state, jnp.asarray(first), count)
        return run_in_tiles(plainly, *arguments) if self.reach_one else plainly(*arguments)

    def minimise(self, window: WindowEnergy, x: Path, rule: StoppingRule) -> Iterate:
        """Takes steps from `x` until a limit is met."""

        def turn(loop: Iterate) -> Iterate:
            if self.steps_per_check == 1:
                count, state = 1, self.step(window, loop.state, loop.steps)
            else:
                count = jnp.maximum(self.steps_per_check, loop.steps // 8)
                left = rule.max_steps - loop.steps
                count = jnp.where(rule.tol > 0, jnp.minimum(count, left), left)
                state = self.run(window, loop.state, loop.steps, count)
            return loop.after(state, count, self.error(window, state))

        return iterate(turn, Iterate.start(self.init(window, x)), rule)


def window_rule(
    tol: Scalar | float, max_steps: Count | int, margin: float = 30, xp: ModuleType = jnp
) -> StoppingRule:
    """Windows aim below the tolerance, so that the proved bound, which is looser, can meet it.

    Where states interact it seldom can, and each step costs more, so a small margin is better.
    """
    dtype = jnp.result_type(float)
    aim = xp.where(tol > 0, xp.maximum(tol / margin, jnp.finfo(dtype).eps), 0)
    return StoppingRule(aim.astype(dtype), xp.asarray(max_steps, jnp.int32), patience=25)


def energy_change(window: WindowEnergy, x: Path, gradient: Path, moved: Path) -> Float[Array, ""]:
    """U(moved) - U(x), accurate even where it is far below the rounding error of U."""
    before = window.terms(x)
    change = jnp.sum(window.terms(moved) - before)
    trapezium = jnp.sum((gradient + window.gradient(moved)) * (moved - x)) / 2
    noise = 100 * jnp.finfo(x.dtype).eps * jnp.sqrt(jnp.sum(before**2 + 1))
    return jnp.where(jnp.abs(change) < noise, trapezium, change)
