"""The one recursion behind the forward pass, the backward pass and Viterbi's scores.

    predicted = restart at a first step, and otherwise transitions · (message / divisors)
    message   = predicted × weights, normalised

The forward pass has the likelihoods as weights, and no divisors. The backward pass has the filter
as weights and the predicted laws as divisors, so that its message is the smoothed law.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxhmm.core.types import constant
from jaxhmm.runtime.fusion import select
from jaxhmm.trellis.kernels.associative import in_columns, in_time, running_products
from jaxhmm.trellis.kernels.blocks import Block
from jaxhmm.trellis.kernels.semirings import SCALED, AbstractSemiring
from jaxhmm.trellis.kernels.structures import Message
from jaxhmm.trellis.kernels.sweep import Shared, sweep


class Recursion(NamedTuple):
    """The terms of the recursion over one block, in `semiring`."""

    semiring: AbstractSemiring
    weights: Float[Array, "K T"]
    divisors: Float[Array, "K T"] | None
    restart: Float[Array, "K #T"]
    reverse: bool
    # Stochastic matrices keep a message's total, so then it need not be found at each step.
    normalise: bool = True


class State(NamedTuple):
    """The recursion after a step. The message is not yet divided by its total."""

    predicted: Message | None  # only where it is needed to recover what underflows
    message: Message
    total: Float[Array, " L"]


def run(
    recursion: Recursion, block: Block, serial: bool, log_message: Message, record: tuple[str, ...]
) -> tuple[State, dict[str, Array]]:
    """The last state, and for each step those of "entering", "predicted", "total" in `record`."""
    semiring, weights, divisors, restart, reverse, normalise = recursion
    associative = serial and block.lanes.plan.associative
    normalise = normalise or associative
    fixed, varying = block.split(block.transitions.convert(semiring))
    # Only the forward pass can underflow: the backward one multiplies by stochastic matrices.
    checked = (lambda sums: sums) if reverse else semiring.checked

    restarts = (restart, None) if restart.shape[1] == 1 else (None, restart)
    shared, guarded = (fixed, restarts[0]), semiring == SCALED and not reverse

    def normalised(x: Message, state: State) -> Message:
        return semiring.divide(x, state.total[None]) if normalise else x

    def step(shared: Shared, state: State, inputs: tuple) -> tuple[State, dict[str, Array]]:
        (transitions, restart), (weights, divisors, first, varying, own) = shared, inputs
        x = state.message if divisors is None else semiring.divide(state.message, divisors)
        sums = checked((varying or transitions).multiply(semiring, x, reverse))
        predicted = select(first[None], restart if own is None else own, normalised(sums, state))
        message = semiring.times(predicted, weights)
        total = checked(semiring.add(message)) if normalise else state.total
        values = {"predicted": predicted, "total": total}
        if "entering" in record:
            values["entering"] = normalised(state.message, state)
        return State(predicted if guarded else None, message, values["total"]), {
            name: values[name] for name in record
        }

    inputs = weights, divisors, block.first, varying, restarts[1]
    message = semiring.from_log(log_message)
    if associative:
        # With every step's message known, one step from all of them at once gives the rest.
        messages = _all_messages(recursion, block, message[:, :1])
        state, values = step(shared, State(None, messages, semiring.add(messages)), inputs)
        last = np.full(message.shape[1], 0 if reverse else -1)
        return jax.tree.map(lambda x: x[..., last], state), values
    ones = constant(np.full(message.shape[1], semiring.one), message.dtype)
    state = State(message if guarded else None, message, ones)
    # Copying an array takes no kernel, as filling one would.
    outputs = dict.fromkeys(record, weights)
    if "total" in record:
        # An elastic sweep leaves some steps out, whose totals must be harmless.
        even = jnp.full(weights.shape[1], semiring.one, weights.dtype)
        outputs["total"] = even if block.lanes.layout.elastic else block.scores[1]
    return sweep(step, shared, state, inputs, outputs, block, serial, reverse)


def _all_messages(recursion: Recursion, block: Block, message: Float[Array, "K 1"]) -> Array:
    """The log message that enters each step, up to a factor, by an associative scan."""
    semiring, weights, divisors, restart, reverse, _ = recursion
    layout, size = block.lanes.layout, len(weights)
    matrices = block.transitions.dense()
    matrices = jnp.swapaxes(matrices, 0, 1) if reverse else matrices
    matrices = jnp.where(block.first[None, None], restart[None], matrices)

    def delayed(head: Array | float, x: Array) -> Array:
        head = jnp.broadcast_to(head, (*x.shape[:-1], 1)).astype(x.dtype)
        return jnp.concatenate([head, in_time(x, layout, reverse)[..., :-1]], -1)

    # Element t leads to the message that enters step t, before that is weighted.
    weights = delayed(0, weights)
    offsets = jnp.concatenate([jnp.zeros((size, 1), weights.dtype), weights[:, :-1]], -1)
    offsets = offsets if divisors is None else semiring.divide(offsets, delayed(0, divisors))
    elements = delayed(message[None], matrices), offsets, delayed(True, block.first)
    return in_columns(running_products(semiring, *elements) + weights, layout, reverse)
