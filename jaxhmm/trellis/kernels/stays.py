"""The forward recursion of a semi-Markov chain, whose message has an entry for each state and age.

The age of a stay is the steps that it has had before this one. At each step a stay either ends, by
its hazard, or grows older. So a step costs O(KD) for D ages, and O(K²) for the moves between stays.

    ending(k)      = Σ_a message(k, a) · hazard(k, a)
    message(j, 0)  = Σ_k ending(k) · moves(k, j) · likelihood(j)
    message(k, a+1) = message(k, a) · survival(k, a) · likelihood(k)

Older stays are left out, but a bound on their weight is carried along. While that stays below
rounding in both sums of every step, no later data can make them matter. If it does not, the pass
reports that the stays have outgrown its ages.

The weights of the ages span hundreds of orders of magnitude, so all are logarithms.
"""

from collections.abc import Callable
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PyTree

from jaxhmm.core.batching import anywhere
from jaxhmm.core.records import record
from jaxhmm.runtime import reductions
from jaxhmm.runtime.fusion import select
from jaxhmm.trellis.kernels.associative import in_columns, in_time
from jaxhmm.trellis.kernels.blocks import Block
from jaxhmm.trellis.kernels.semirings import LOG, MAX_PLUS, SCALED, AbstractSemiring
from jaxhmm.trellis.kernels.structures import AbstractStructure, Dense, Message, Pairs
from jaxhmm.trellis.kernels.sweep import in_order

# C counts the laws of a stay's length: a second one serves a sequence's first stay. Ages come
# last, where XLA vectorises over them even in a single lane.
ByAge = Float[Array, "C K #L D"]


@record
class Stays(AbstractStructure):
    """The transitions of a semi-Markov chain. As a structure it is the moves between stays.

    Attributes:
        hazard, survival: the chances that a stay of each age ends, and that it goes on.
        beyond: the largest chance of going on at any greater age.
    """

    moves: Dense
    hazard: ByAge
    survival: ByAge
    beyond: Float[Array, "C K 1"]

    def multiply(self, semiring: AbstractSemiring, x: Message, reverse: bool) -> Message:
        return self.moves.multiply(semiring, x, reverse)

    def into(self, state: Float[Array, " L"]) -> Message:
        return self.moves.into(state)

    def counts(self, pairs: Pairs) -> "Stays":
        return self.pseudo_counts(0, self.moves.counts(pairs))

    def dense(self, zero: float = -np.inf) -> Float[Array, "K K 1"]:
        return self.moves.dense(zero)

    def margins(self) -> tuple[Float[Array, " K"], Float[Array, " K"]]:
        departures, arrivals = self.moves.margins()
        return departures, arrivals + jnp.sum(self.survival, (0, 2, 3))

    def pseudo_counts(self, count: Array | float, moves: Dense | None = None) -> "Stays":
        nothing = jax.tree.map(jnp.zeros_like, (self.hazard, self.survival, self.beyond))
        return Stays(self.moves.pseudo_counts(count) if moves is None else moves, *nothing)


class Trace(NamedTuple):
    """What a forward sweep leaves of each step. The messages of all ages follow from it.

    Attributes:
        ending: the weight of a stay ending just before the step. At a first step all stays end.
        entering: that of a stay beginning with the step.
        growth: the step's likelihoods, over the total of its message.
    """

    ending: Float[Array, "K T"]
    entering: Float[Array, "K T"]
    growth: Float[Array, "K T"]


def forward(
    block: Block, semiring: AbstractSemiring, message: Message, each_step: bool
) -> tuple[Message, dict[str, Array], Trace, Bool[Array, " T"]]:
    """The leaving message, each step's "predicted" law and "total", the trace, and the outgrown.

    Unless the laws of `each_step` are wanted, only the product of a sequence's totals is exact.
    """
    stays, earlier = cast(Stays, block.transitions), block.lanes.potentials.log_ongoing
    weights, rounding = block.weights(semiring), float(np.log(jnp.finfo(message.dtype).eps))
    resumes = None if earlier is None else block.columns["resumes"][0]
    earlier = None if earlier is None else _fitted(earlier, stays, semiring)

    def step(state: tuple[ByAge, Array], inputs: tuple) -> tuple:
        (ages, older), (weights, first, initial, resumes, last) = state, inputs
        if earlier is not None:
            resumed, index = first & (resumes >= 0), resumes.astype(int).clip(0)
            ages = select(resumed[None, None, :, None], earlier[0][:, :, index], ages)
            older = select(resumed[None, None], earlier[1][:, :, index], older)
            first &= ~resumed
        ending = _sum_ages(semiring, ages + select(first[None, None, :, None], 0, stays.hazard))
        entering = select(first[None], initial, stays.multiply(semiring, ending, reverse=False))
        if each_step or semiring == MAX_PLUS:
            staying = _sum_ages(semiring, ages + stays.survival)
        else:
            # Any total serves until a sequence or the block ends, and a maximum is far cheaper.
            staying = jax.lax.cond(
                anywhere(last),
                lambda: _sum_ages(LOG, ages + stays.survival),
                lambda: _sum_ages(MAX_PLUS, jax.lax.stop_gradient(ages + stays.survival)),
            )
        predicted = semiring.add_all([entering, select(first[None], -np.inf, staying)])
        total = semiring.add(predicted + weights)
        growth = semiring.divide(weights, total[None])

        bound = semiring.add_all([older + stays.beyond, ages[..., -1] + stays.survival[..., -1]])
        bound = jax.lax.stop_gradient(select(first[None, None], -np.inf, bound))
        outgrown = (older > ending[None] + rounding) | (bound > predicted[None] + rounding)
        outgrown = SCALED.add_all(list((outgrown & ~first[None, None]).astype(total.dtype)))
        state = grown(stays, ages, first, entering, growth), bound + growth[None]
        return state, (jnp.stack([predicted, outgrown, ending, entering, growth]), total)

    inputs = weights, block.first, jnp.broadcast_to(block.log_initial, weights.shape), resumes

    def run(message: Message, inputs: PyTree) -> tuple:
        last = jnp.append(jnp.any(inputs[1][1:], 1), True)
        state, outputs = jax.lax.scan(step, unpacked(message, stays), (*inputs, last))
        return packed(*state), outputs, None

    leaving, ((predicted, outgrown, *trace), total), _ = by_step(block, run, message, inputs)
    return (
        leaving,
        {"predicted": predicted, "total": total},
        Trace(*trace),
        SCALED.add(outgrown) > 0,
    )


def grown(
    stays: Stays, ages: ByAge, first: Bool[Array, " L"], entering: Message, growth: Message
) -> ByAge:
    """The message of a step, from that of the step before."""
    if len(ages) == 1:
        born = entering[None]
    else:
        born = select(jnp.stack([first, ~first])[:, None], -np.inf, entering[None])
    # A padded slice fuses with all the rest, where a concatenation would not.
    kept = jnp.pad((ages + stays.survival)[..., :-1], [(0, 0)] * 3 + [(1, 0)])
    kept = kept + select(first[None], -np.inf, growth)[None, :, :, None]
    newest = np.arange(ages.shape[-1])[None, None, None] == 0
    return select(newest, (born + growth[None])[..., None], kept)


def by_step(
    block: Block,
    run: Callable[[PyTree, PyTree], tuple[Message, PyTree, PyTree]],
    messages: PyTree,
    columns: PyTree,
) -> tuple[Message, PyTree, PyTree]:
    """`run(messages, rows)` gives a message, rows and sums. Here the rows are a block's columns.

    Rows have steps first and lanes last. A block that is in turn runs as one long lane.
    """
    layout = block.lanes.layout

    def arranged(serial: bool) -> tuple[Message, PyTree, PyTree]:
        serial = serial and layout.lanes > 1
        lanes = 1 if serial else layout.lanes

        def as_rows(x: Array) -> Array:
            x = in_time(x, layout, reverse=False) if serial else x
            return jnp.moveaxis(x.reshape(*x.shape[:-1], -1, lanes), -2, 0)

        def as_columns(x: Array) -> Array:
            x = jnp.moveaxis(x, 0, -2).reshape(*x.shape[1:-1], -1)
            return in_columns(x, layout, reverse=False) if serial else x

        own = jax.tree.map(lambda x: x[..., :lanes], messages)
        leaving, rows, sums = run(own, jax.tree.map(as_rows, columns))
        leaving = jnp.broadcast_to(leaving, (len(leaving), layout.lanes))
        return leaving, jax.tree.map(as_columns, rows), sums

    return in_order(block, arranged)


def unpacked(message: Message, stays: Stays) -> tuple[ByAge, Float[Array, "C K L"]]:
    """The ages, and the bound on older ones, which fills the last rows of a message."""
    laws, states, _, count = stays.hazard.shape
    ages, older = message[: -laws * states], message[-laws * states :]
    return ages.reshape(laws, states, count, -1).swapaxes(2, 3), older.reshape(laws, states, -1)


def packed(ages: ByAge, older: Float[Array, "C K L"]) -> Message:
    lanes = ages.shape[2]
    return jnp.concatenate([ages.swapaxes(2, 3).reshape(-1, lanes), older.reshape(-1, lanes)])


def _sum_ages(semiring: AbstractSemiring, x: ByAge) -> Message:
    if semiring == MAX_PLUS:
        return semiring.add_all(list(reductions.largest_last(x)))
    top = MAX_PLUS.add_all(list(reductions.largest_last(jax.lax.stop_gradient(x))))
    top = jax.lax.max(top, jnp.finfo(x.dtype).min)
    sums = reductions.total_last(jnp.exp(x - top[None, :, :, None]))
    return SCALED.to_log(SCALED.add_all(list(sums))) + top


def _fitted(
    log_filters: Float[Array, "B C K A"], stays: Stays, semiring: AbstractSemiring
) -> tuple[ByAge, Float[Array, "C K B"]]:
    """Filters over any number of ages, as this pass holds them, with sequences for lanes."""
    count, filters = stays.hazard.shape[-1], jnp.moveaxis(log_filters, 0, 2)
    widths = [(0, 0)] * 3 + [(0, max(count + 1 - filters.shape[-1], 0))]
    filters = jnp.pad(filters, widths, constant_values=-np.inf)
    return filters[..., :count], LOG.add(jnp.moveaxis(filters[..., count:], -1, 0))
