"""Runs Baum-Welch on one data set: in a compiled loop, or chunk by chunk if it is too long."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Bool, Float, Int

from jaxhmm.core.flat import ravel, unravel
from jaxhmm.core.reader import Data
from jaxhmm.core.types import constant
from jaxhmm.hmm import baum_welch
from jaxhmm.hmm.baum_welch import EMProblem, EMState
from jaxhmm.hmm.e_step import EStep
from jaxhmm.runtime.arrays import float_dtype
from jaxhmm.runtime.devices import flatten_mesh
from jaxhmm.runtime.loop import MOST_STEPS_PER_VISIT
from jaxhmm.runtime.programs import compiled
from jaxhmm.runtime.tuning import tuning
from jaxhmm.trellis import batches, chunks
from jaxhmm.trellis.batches import Batch
from jaxhmm.trellis.execution import execute
from jaxhmm.trellis.schedules import Schedule

# The steps times states from which threads gain more than a visit to the host at each step costs.
_THREADED_WORK = 2**20


class EMLoop:
    """A problem and its data, which is read once for all the runs of EM on it."""

    def __init__(
        self, problem: EMProblem, data: Data, schedule: Schedule, mesh: Mesh | None
    ) -> None:
        self.problem, self.mesh, self.dtype = problem, flatten_mesh(mesh), float_dtype()
        model, steps = problem.template._potentials, len(data["y"].values)
        # Roughly, the numbers that one step handles.
        self.work = steps * model.num_states * (1 + model.num_states // 16)
        self._terms, self._batch = (data, schedule, self.mesh), None
        threaded = chunks.count_threads(model, *self._terms) > 1
        threaded = threaded and steps * model.num_states >= _THREADED_WORK
        if not threaded and steps <= chunks.longest_chunk(model, *self._terms):
            batch = batches.prepare(model, *self._terms, "repeated")
            self._batch = jax.device_put(batch) if mesh is None else batch
            self._fallback = not tuning().cpu or mesh is not None
            self._advance = compiled(advance, batches.effort(model))

    def expect_any_chain(self) -> None:
        """Among many starts some will not forget, so the fallbacks are compiled at once."""
        if self._batch is not None and self._batch.plan.layout.windowed:
            self._fallback = True

    def advance(self, state: EMState, count: int) -> tuple[EMState, Float[np.ndarray, " steps"]]:
        """From one to `count` more steps, and the best value after each."""
        if self._batch is None:
            hmm = _trial_model(state, self.problem)
            solution = execute(EStep(self.problem.newton), hmm._potentials, *self._terms)
            state = jax.device_get(_step(state, self.problem, hmm, solution.total, solution.sums))
            return state, np.reshape(state.value, 1)
        # The fallbacks are compiled only once a step needs them, and are kept from then on.
        batch = self._batch if self._fallback else batches.without_fallback(self._batch)
        most = np.int32(min(count, MOST_STEPS_PER_VISIT))
        results = self._advance(ravel(state, self.dtype, np), self.problem, batch, most)
        flat, values, done = map(np.asarray, results)
        if done < 0:
            self._fallback = True
            return self.advance(state, count)
        return unravel(flat, state), values[:done]


def advance(
    flat: Float[Array, " N"],
    problem: EMProblem,
    batch: Batch,
    count: Int[Array, ""],
    most: int = MOST_STEPS_PER_VISIT,
) -> tuple[Float[Array, " N"], Float[Array, " most"], Int[Array, ""]]:
    """The state after up to `count` steps, the value after each, and their number.

    The state travels as one vector, since each array of its own would cost a kernel. The number of
    steps is -1 if one of them needed a fallback that the plan lacks.
    """
    like = baum_welch.init(jax.tree.map(_zeros_like, problem.template), 0, flat.dtype)

    def going(carry: tuple) -> Bool[Array, ""]:
        state = unravel(carry[0], like)
        return (carry[2] >= 0) & (carry[2] < count) & ~(state.converged | state.failed)

    def turn(carry: tuple) -> tuple:
        state, values, done = unravel(carry[0], like), *carry[1:]
        hmm = baum_welch.trial_model(state, problem)
        solution = batches.trellis(EStep(problem.newton), hmm._potentials, batch)
        state = baum_welch.step(state, problem, hmm, solution.total, solution.sums)
        values = jax.lax.dynamic_update_index_in_dim(values, state.value, done, 0)
        void = False if batch.plan.fallback else jnp.isnan(solution.total)
        if solution.in_turn is not None and not batch.plan.fallback:
            void |= solution.in_turn
        return ravel(state, flat.dtype), values, jnp.where(void, -1, done + 1)

    values = jnp.zeros(most, flat.dtype)
    return jax.lax.while_loop(going, turn, (flat, values, constant(0, np.int32)))


def _zeros_like(leaf: object) -> object:
    return np.zeros(leaf.shape, leaf.dtype) if isinstance(leaf, jax.Array) else leaf


_trial_model, _step = compiled(baum_welch.trial_model), compiled(baum_welch.step)
