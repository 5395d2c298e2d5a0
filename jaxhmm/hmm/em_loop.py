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
from jaxhmm.trellis.ages import doubled, first_ages
from jaxhmm.trellis.batches import Batch
from jaxhmm.trellis.execution import execute
from jaxhmm.trellis.kernels.plan import Ages
from jaxhmm.trellis.schedules import Schedule

# The steps times states from which threads gain more than a visit to the host at each step costs.
_THREADED_WORK = 2**20
# Why a compiled loop could not go on: its plan lacks a fallback, or the stays have outgrown it.
_NO_FALLBACK, _OUTGROWN = -1, -2


class EMLoop:
    """A problem and its data, which is read once for all the runs of EM on it."""

    def __init__(
        self, problem: EMProblem, data: Data, schedule: Schedule, mesh: Mesh | None
    ) -> None:
        self.problem, self.mesh, self.dtype = problem, flatten_mesh(mesh), float_dtype()
        self._terms, self._fallback = (data, schedule, self.mesh), not tuning().cpu or bool(mesh)
        self._advance = compiled(advance, batches.effort(problem.template._potentials))
        self._prepare(first_ages(problem.template._potentials, data["y"].max_length))

    def expect_any_chain(self) -> None:
        """Among many starts some will not forget, so the fallbacks are compiled at once."""
        if self._batch is not None and self._batch.plan.layout.windowed:
            self._fallback = True

    def advance(self, state: EMState, count: int) -> tuple[EMState, Float[np.ndarray, " steps"]]:
        """From one to `count` more steps, and the best value after each."""
        if (batch := self._batch) is None:
            hmm = _trial_model(state, self.problem)
            solution = execute(EStep(self.problem.newton), hmm._potentials, *self._terms)
            state = jax.device_get(_step(state, self.problem, hmm, solution.total, solution.sums))
            return state, np.reshape(state.value, 1)
        # The fallbacks are compiled only once a step needs them, and are kept from then on.
        batch = batch if self._fallback else batches.without_fallback(batch)
        most = np.int32(min(count, MOST_STEPS_PER_VISIT))
        results = self._advance(ravel(state, self.dtype, np), self.problem, batch, most)
        flat, values, done = map(np.asarray, results)
        if done >= 0:
            return unravel(flat, state), values[:done]
        if done == _OUTGROWN and batch.plan.ages:
            self._prepare(doubled(batch.plan.ages))
        else:
            self._fallback = True
        return self.advance(state, count)

    def _prepare(self, ages: Ages | None) -> None:
        model, steps = self.problem.template._potentials, len(self._terms[0]["y"].values)
        size = ages.message_size(model.num_states) if ages else model.num_states
        # Roughly, the numbers that one step handles.
        self.work = steps * (size + model.num_states * (model.num_states // 16))
        threaded = chunks.count_threads(model, *self._terms, ages) > 1
        batch = None
        if steps <= chunks.longest_chunk(model, *self._terms, ages) and not (
            threaded and steps * size >= _THREADED_WORK
        ):
            batch = batches.prepare(model, *self._terms, "repeated", ages=ages)
            batch = batch if self.mesh else jax.device_put(batch)
        self._batch = batch


def advance(
    flat: Float[Array, " N"],
    problem: EMProblem,
    batch: Batch,
    count: Int[Array, ""],
    most: int = MOST_STEPS_PER_VISIT,
) -> tuple[Float[Array, " N"], Float[Array, " most"], Int[Array, ""]]:
    """The state after up to `count` steps, the value after each, and their number.

    The state travels as one vector, since each array of its own would cost a kernel. The number of
    steps is negative if one of them needed more than the plan has.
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
        done, plan = done + 1, batch.plan
        if solution.outgrown is not None:
            done = jnp.where(solution.outgrown, _OUTGROWN, done)
        if not plan.fallback:
            void = jnp.isnan(solution.total) & (plan.ages is None)
            void = void if solution.in_turn is None else void | solution.in_turn
            done = jnp.where(void, _NO_FALLBACK, done)
        return ravel(state, flat.dtype), values, done

    values = jnp.zeros(most, flat.dtype)
    return jax.lax.while_loop(going, turn, (flat, values, constant(0, np.int32)))


def _zeros_like(leaf: object) -> object:
    return np.zeros(leaf.shape, leaf.dtype) if isinstance(leaf, jax.Array) else leaf


_trial_model, _step = compiled(baum_welch.trial_model), compiled(baum_welch.step)
