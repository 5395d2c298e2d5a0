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
from jaxhmm.runtime.fusion import select, stored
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
    sources = LOG.divide(ending[:, None] + stays.dense(), entering[None])
    sources = jnp.exp(select(first[None, None], -np.inf, sources))
    by_age = isinstance(counted, Stays)

    def step(probs: ByAge, inputs: tuple) -> tuple:
        shares, (sources, last, first) = inputs
        born = probs[0, :, :, 0]
        ended = select(first[None], last, SCALED.add(jnp.swapaxes(sources * born[None], 0, 1)))
        younger = jnp.pad(probs[..., 1:], [(0, 0)] * 3 + [(0, 1)])
        younger = younger * (~first)[None, None, :, None] + shares * ended[None, :, :, None]
        return younger, jnp.stack([SCALED.add_all(list(reductions.total_last(probs))), born, ended])

    def run(messages: tuple[Message, Message], rows: PyTree) -> tuple:
        trace, weight, rest = rows
        shares = _replayed(stays, messages[0], trace, rest[2], jnp.exp)
        entering = jnp.exp(unpacked(messages[1], stays)[0])
        leaving, rows = jax.lax.scan(step, entering, (shares, rest), reverse=True)
        ends = entering, leaving, shares, rows[:, 2]
        sums = _counts_by_age(*ends, weight, rest[2]) if by_age else None
        # Rounding has moved the total a little.
        leaving = SCALED.divide(leaving, jnp.sum(leaving, (0, 1, 3), keepdims=True))
        return SCALED.to_log(stored(packed(leaving, jnp.zeros_like(leaving[..., 0])))), rows, sums

    rows = replay.trace, weight, (sources, jnp.exp(ending), first)
    leaving, (probs, born, _), sums = by_step(block, run, (replay.entered, message), rows)
    totals, weight, counts = SCALED.add(probs), select(first, 0, weight), None
    totals = select(totals == 0, 1, totals)
    if by_age:
        moves = Dense(einsum("ijt,jt->ij", sources, born * weight[None]))
        counts = Stays(
            moves, sums[0, :, :, None], sums[1, :, :, None], jnp.zeros_like(stays.beyond)
        )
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

    def run(messages: tuple[Message, Message], rows: PyTree) -> tuple:
        trace, first, gumbel = rows
        shares = _replayed(stays, messages[0], trace, first, lambda x: x)
        best = jnp.argmax(messages[1][: laws * size * count], 0)
        place = best // count % size, best // (size * count) * count + best % count
        place = place[0].astype(message.dtype), place[1].astype(message.dtype)
        inputs = shares, (trace.ending, first, gumbel)
        (state, slot), states = jax.lax.scan(step, place, inputs, reverse=True)
        # Between blocks, a state and its age travel as a message that allows no other.
        best = (slot // count * size + state) * count + slot % count
        others = np.arange(len(message), dtype=best.dtype)[:, None] != best[None]
        return select(others, -np.inf, np.zeros((), best.dtype)), states, None

    rows = replay.trace, block.first, gumbel
    leaving, states, _ = by_step(block, run, (replay.entered, message), rows)
    return leaving, Outputs(per_step=states.astype(np.int32))


def _counts_by_age(
    entering: ByAge,
    leaving: ByAge,
    shares: Float[Array, "steps C K L D"],
    ended: Float[Array, "steps K L"],
    weight: Float[Array, "steps L"],
    first: Bool[Array, "steps L"],
) -> Float[Array, "2 C K D"]:
    """The expected stays that end at each age, and those that go on from it.

    A stay that reached an age has gone on from all before it. So it is enough to count those that
    end, with their sequence or within it, and those that cross the edges of the block.
    """
    factors = jnp.stack([select(first, 0, weight), jnp.concatenate([weight[:1], weight[:-1]])])
    laws, size = shares.shape[1:3]
    own = np.eye(laws * size, dtype=shares.dtype).reshape(1, laws, size, 1, laws, size, 1)
    # A product of two plain matrices is far faster than one for each state.
    factors = own * stored(factors[:, :, None] * ended[None])[:, None, None, :, None]
    rows = shares.reshape(-1, shares.shape[-1])
    hazard, reached = einsum("xn,nd->xd", factors.reshape(-1, len(rows)), rows).reshape(
        2, laws, size, -1
    )
    reached += einsum("ckld,l->ckd", entering, weight[-1]) - einsum(
        "ckld,l->ckd", leaving, weight[0]
    )
    older = jnp.pad(reached[..., 1:], [(0, 0), (0, 0), (0, 1)])
    return jnp.stack([hazard, jax.lax.cumsum(older, 2, reverse=True)])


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
