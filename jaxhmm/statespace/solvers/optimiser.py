"""Any optax optimiser as a solver."""

from typing import ClassVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxhmm.core.iterate import Count
from jaxhmm.core.types import Optimizer, with_extra_arguments
from jaxhmm.statespace.algebra.matrices import Path, where_rows
from jaxhmm.statespace.energy.window import WindowEnergy
from jaxhmm.statespace.solvers.base import AbstractSolver, SolverState, energy_change


class Optimiser(AbstractSolver):
    """The wrapper that `map_path` puts around an optax optimiser. Each window has its own state."""

    optimiser: Optimizer
    steps_per_check: ClassVar[int] = 25
    default_max_steps: ClassVar[int] = 20_000

    def init(self, window: WindowEnergy, x: Path) -> SolverState:
        return x, self.optimiser.init(x)

    def step(self, window: WindowEnergy, state: SolverState, count: Count) -> SolverState:
        x, memory = state
        gradient = window.gradient(x)

        # A line search sees U relative to x: in float32, U itself would hide every late gain.
        @jax.custom_jvp
        def objective(moved: Path) -> Float[Array, ""]:
            return energy_change(window, x, gradient, moved)

        objective.defjvps(lambda tangent, _, moved: jnp.sum(window.gradient(moved) * tangent))
        updates, memory = with_extra_arguments(self.optimiser).update(
            gradient, memory, x, value=jnp.zeros((), x.dtype), grad=gradient, value_fn=objective
        )
        return x + where_rows(window.free, jnp.asarray(updates, x.dtype)), memory
