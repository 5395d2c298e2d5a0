"""Paths: Viterbi's best one, and draws from the posterior.

Both go back from the last step, choosing each state given the one after it. So only a
stream needs back-pointers.
"""

import functools
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree

from jaxhmm.core.records import record
from jaxhmm.core.threefry import threefry
from jaxhmm.core.types import constant
from jaxhmm.runtime import reductions
from jaxhmm.runtime.fusion import select, stored
from jaxhmm.trellis.kernels import stays_backward
from jaxhmm.trellis.kernels.associative import compose_maps, in_columns, in_time
from jaxhmm.trellis.kernels.backward import AbstractTwoWay
from jaxhmm.trellis.kernels.blocks import Block, Flag, Lanes
from jaxhmm.trellis.kernels.forward import Filtering
from jaxhmm.trellis.kernels.seams import Outputs
from jaxhmm.trellis.kernels.semirings import MAX_PLUS, AbstractSemiring
from jaxhmm.trellis.kernels.structures import Message
from jaxhmm.trellis.kernels.sweep import Shared, in_order, sweep


@record
class Viterbi(AbstractTwoWay):
    """The likeliest path. The "log-likelihood" of its forward pass is that path's."""

    semiring: ClassVar[AbstractSemiring] = MAX_PLUS
    records: ClassVar[tuple[str, ...]] = ("entering",)
    may_scale: ClassVar[bool] = False
    needs_exchange: ClassVar[bool] = True

    def revisit(
        self, block: Block, laws: PyTree, scaled: Flag, message: Message
    ) -> tuple[Message, Outputs]:
        if block.lanes.plan.ages:
            return stays_backward.trace_back(block, laws, message)
        return _trace_back(block, laws["entering"], message)


@record
class BackPointers(Filtering):
    """For each step and state, the best state before it. A stream has no last step to go back from.

    Its sum is the scores of the last step.
    """

    semiring: ClassVar[AbstractSemiring] = MAX_PLUS
    records: ClassVar[tuple[str, ...]] = ("entering", "predicted")
    may_scale: ClassVar[bool] = False

    def read(self, block: Block, semiring: AbstractSemiring, recorded: dict[str, Array]) -> PyTree:
        before = recorded["entering"]

        def sources(state: Float[Array, "1"]) -> Float[Array, " T"]:
            return reductions.best(before + block.transitions.into(state))

        pointers = jax.lax.map(sources, np.arange(len(before), dtype=before.dtype)[:, None])
        return pointers.astype(np.int32), super().read(block, semiring, recorded)[1]


@record
class PosteriorDraw(AbstractTwoWay):
    """A path drawn from the posterior: forward filtering, then backward sampling."""

    key: PRNGKeyArray
    records: ClassVar[tuple[str, ...]] = ("entering",)
    needs_exchange: ClassVar[bool] = True

    def read(self, block: Block, semiring: AbstractSemiring, recorded: dict[str, Array]) -> PyTree:
        return semiring.to_log(recorded["entering"])

    def revisit(
        self, block: Block, laws: PyTree, scaled: Flag, message: Message
    ) -> tuple[Message, Outputs]:
        noise = functools.partial(self._noise, block.lanes, block.times - 1)
        if block.lanes.plan.ages:
            return stays_backward.trace_back(block, laws, message, noise)
        return _trace_back(block, laws + noise(len(laws)), message)

    def ending(self, lanes: Lanes, log_filter: Float[Array, " K"]) -> Float[Array, " K"]:
        if lanes.layout.windowed or lanes.layout.elastic:
            return log_filter
        return log_filter + self._noise(lanes, (lanes.steps.size - 1)[None], len(log_filter))[:, 0]

    def _noise(self, lanes: Lanes, times: Int[Array, " T"], rows: int) -> Float[Array, "rows T"]:
        """Gumbel noise, which is keyed by the step so that the layout changes no draw."""
        times, offset = times.astype(np.uint32), lanes.steps.offset
        times = times if offset is None else times + offset
        seed, states = jax.random.bits(self.key, (2,), np.uint32), np.arange(rows)
        high, low = threefry(
            (seed[0], seed[1]), (times[None], constant(states[:, None], np.uint32))
        )
        # A rare state wins only where the uniform is tiny, so its small values take all 64 bits.
        uniform = (high.astype(lanes.dtype) + (low.astype(lanes.dtype) + 0.5) * 2.0**-32) * 2.0**-32
        return -jnp.log(-jnp.log1p(-jnp.minimum(uniform, 1 - jnp.finfo(lanes.dtype).epsneg)))


def _trace_back(
    block: Block, before: Float[Array, "K T"], message: Message
) -> tuple[Message, Outputs]:
    """The state of each step, from the scores of the step `before` it.

    Between blocks, a state travels as a message that allows no other.
    """
    fixed, varying = block.split(block.transitions)

    def step(shared: Shared, state: Float[Array, " L"], inputs: tuple) -> tuple[Array, Array]:
        scores, first, varying = inputs
        arrival = select(first[None], 0, (varying or shared[0]).into(state))
        return reductions.best(stored(scores + arrival)), state

    state = reductions.best(message)

    def run(serial: bool) -> tuple[Array, Array]:
        if serial and block.lanes.plan.associative:
            return _all_states(block, before, state)
        # Copying an array takes no kernel, and a single block has its scores at hand.
        single = block.lanes.layout.size == block.lanes.layout.steps
        empty = block.scores[1] if single else jnp.zeros_like(before[0])
        inputs = before, block.first, varying
        return sweep(step, (fixed, ()), state, inputs, empty, block, serial, reverse=True)

    last, states = in_order(block, run)
    others = np.arange(len(before), dtype=last.dtype)[:, None] != last[None]
    leaving = select(others, -np.inf, np.zeros((), last.dtype))
    return leaving, Outputs(per_step=states.astype(np.int32))


def _all_states(block: Block, before: Float[Array, "K T"], state: Array) -> tuple[Array, Array]:
    """The same by an associative scan, over the maps from a step's state to the one before."""
    layout = block.lanes.layout
    arrival = jnp.where(block.first[None, None], 0, block.transitions.dense())
    maps = in_time(jnp.argmax(before[:, None] + arrival, 0), layout, reverse=True)
    path = jnp.append(state[0], compose_maps(maps)[state[0].astype(int)].astype(state.dtype))
    return jnp.full_like(state, path[-1]), in_columns(path[:-1], layout, reverse=True)
