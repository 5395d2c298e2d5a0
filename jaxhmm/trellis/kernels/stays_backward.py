"""The backward passes of a semi-Markov chain: smoothing, and the choice of a path.

Both replay a block's messages from its trace, which takes only additions. Going back, a stay that
began at a step hands its weight to those that ended just before, and any other grows younger.
"""

from collections.abc import Callable
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PyTree

from jaxhmm.core.linalg import einsum
from jaxhmm.runtime import reductions
from jaxhmm.runtime.fusion import select
from jaxhmm.trellis.kernels.blocks import Block
from jaxhmm.trellis.kernels.seams import Outputs
from jaxhmm.trellis.kernels.semirings import LOG, SCALED
from jaxhmm.trellis.kernels.stays import ByAge, Stays, Trace, by_step, grown, packed, unpacked
from jaxhmm.trellis.kernels.structures import AbstractStructure, Dense, Message, Varying


class Replay(NamedTuple):
    """A block's trace, and the log message that entered it."""

    trace: Trace
    entered: Message


def smooth(
    block: Block,
    replay: Replay,
    message: Message,
    weight: Float[Array, " T"],
    counted: AbstractStructure | None,
) -> tuple[Message, Float[Array, "K T"], AbstractStructure | None]:
    """The leaving log message, the smoothed laws, and the expected counts in the form `counted`."""
    stays, (ending, entering, _), first = cast(Stays, block.transitions), replay.trace, block.first
    # The law of the stay before, given that one of state j begins at the step.
    sources = jnp.exp(LOG.divide(ending[:, None] + stays.dense(), entering[None]))
    by_age, weight = isinstance(counted, Stays), select(first, 0, weight)

    def step(state: tuple[ByAge, PyTree], inputs: tuple) -> tuple:
        (probs, sums), (shares, (sources, last, first, weight)) = state, inputs
        born = probs[0, :, :, 0]
        ended = select(first[None], last, SCALED.add(jnp.swapaxes(sources * born[None], 0, 1)))
        younger = jnp.pad(probs[..., 1:], [(0, 0)] * 3 + [(0, 1)])
        younger = select(first[None, None, :, None], 0, younger)
        ends = shares * ended[None, :, :, None]
        if by_age:
            factor = weight[None, None, :, None]
            sums = sums[0] + factor * ends, sums[1] + factor * younger
        return (younger + ends, sums), (SCALED.add_all(list(reductions.total_last(probs))), born)

    def run(messages: tuple[Message, Message], rows: PyTree) -> tuple[PyTree, PyTree]:
        (trace, first), rest = rows
        shares = _replayed(stays, messages[0], trace, first, jnp.exp)
        probs = jnp.exp(unpacked(messages[1], stays)[0])
        state = probs, (jnp.zeros_like(probs),) * 2 * by_age
        (probs, sums), rows = jax.lax.scan(step, state, (shares, rest), reverse=True)
        # Rounding has moved the total a little.
        total = jnp.sum(probs, (0, 1, 3), keepdims=True)
        leaving = packed(SCALED.to_log(SCALED.divide(probs, total)))
        return (leaving, tuple(jnp.sum(x, 2)[..., None] for x in sums)), rows

    rows = (replay.trace, first), (sources, jnp.exp(ending), first, weight)
    (leaving, sums), (probs, born) = by_step(block, run, (replay.entered, message), rows)
    totals = SCALED.add(probs)
    totals = select(totals == 0, 1, totals)
    counts = None
    if by_age:
        moves = Dense(einsum("ijt,jt->ij", sources, born * weight[None]))
        hazard, survival = (x[:, :, None, :, 0] for x in sums)
        counts = Stays(moves, hazard, survival, jnp.zeros_like(stays.beyond))
    elif counted is not None:
        kept = jnp.eye(len(probs), dtype=probs.dtype)[:, :, None] * (probs - born).clip(0)[None]
        counts = Varying((sources * born[None] + kept) * (weight / totals)[None, None])
    return leaving, probs / totals[None], counts


def trace_back(
    block: Block,
    replay: Replay,
    message: Message,
    noise: Callable[[int], Float[Array, "rows T"]] | None = None,
) -> tuple[Message, Outputs]:
    """The state of each step. With `noise` on the scores of each choice, the path is a draw."""
    stays = cast(Stays, block.transitions)
    laws, size, _, count = stays.hazard.shape
    gumbel = noise and noise(size + laws * count)

    def step(place: tuple[Array, Array], inputs: tuple) -> tuple:
        (state, slot), (shares, (ending, first, gumbel)) = place, inputs
        scores = ending + select(first[None], 0, stays.into(state))
        before = reductions.best(scores if gumbel is None else scores + gumbel[:size])
        chosen = jnp.take_along_axis(shares, before.astype(int)[None, None, :, None], 1)[:, 0]
        chosen = chosen.swapaxes(1, 2).reshape(laws * count, -1)
        oldest = reductions.best(chosen if gumbel is None else chosen + gumbel[size:])
        began = first | (slot % count == 0)
        return (select(began, before, state), select(began, oldest, slot - 1)), state

    def run(messages: tuple[Message, Message], rows: PyTree) -> tuple[Message, Array]:
        trace, first, gumbel = rows
        shares = _replayed(stays, messages[0], trace, first, lambda x: x)
        best = jnp.argmax(messages[1][: laws * size * count], 0)
        place = best // count % size, best // (size * count) * count + best % count
        place = tuple(x.astype(message.dtype) for x in place)
        inputs = shares, (trace.ending, first, gumbel)
        (state, slot), states = jax.lax.scan(step, place, inputs, reverse=True)
        # Between blocks, a state and its age travel as a message that allows no other.
        best = (slot // count * size + state) * count + slot % count
        others = np.arange(len(message), dtype=best.dtype)[:, None] != best[None]
        return select(others, -np.inf, np.zeros((), best.dtype)), states

    rows = replay.trace, block.first, gumbel
    leaving, states = by_step(block, run, (replay.entered, message), rows)
    return leaving, Outputs(per_step=states.astype(np.int32))


def _replayed(
    stays: Stays,
    entered: Message,
    trace: Trace,
    first: Bool[Array, "steps L"],
    convert: Callable[[Array], Array],
) -> Float[Array, "steps C K L D"]:
    """For each step, the log law of the age at which a stay ends just before it, converted."""

    def step(ages: ByAge, inputs: tuple[Trace, Array]) -> tuple[ByAge, ByAge]:
        (ending, entering, growth), first = inputs
        ends = ages + select(first[None, None, :, None], 0, stays.hazard)
        shares = convert(LOG.divide(ends, ending[None, :, :, None]))
        return grown(stays, ages, first, entering, growth), shares

    return jax.lax.scan(step, unpacked(entered, stays)[0], (trace, first))[1]
