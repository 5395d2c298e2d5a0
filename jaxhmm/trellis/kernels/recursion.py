"""The one recursion behind the forward pass, the backward pass and Viterbi's scores.

    predicted = restart at a first step, and otherwise transitions · (message / divisors)
    message   = predicted × weights, normalised

The forward pass has the likelihoods as weights, and no divisors. The backward pass has the filter
as weights and the predicted laws as divisors, so that its message is the smoothed law.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxhmm.trellis.kernels.associative import running_products, time_order
from jaxhmm.trellis.kernels.blocks import Block
from jaxhmm.trellis.kernels.semirings import SCALED, AbstractSemiring
from jaxhmm.trellis.kernels.structures import Message
from jaxhmm.trellis.kernels.sweep import sweep


class Recursion(NamedTuple):
    """The terms of the recursion over one block, in `semiring`."""

    semiring: AbstractSemiring
    weights: Float[Array, "K T"]
    divisors: Float[Array, "K T"] | None
    restart: Float[Array, " K"]
    reverse: bool


class State(NamedTuple):
    """The recursion after a step. The message is not yet divided by its total."""

    predicted: Message
    message: Message
    total: Float[Array, " L"]


def run(
    recursion: Recursion, block: Block, in_turn: bool, log_message: Message, record: tuple[str, ...]
) -> tuple[State, dict[str, Array]]:
    """The last state, and for each step those of "entering", "predicted", "total" in `record`."""
    semiring, weights, divisors, restart, reverse = recursion
    transitions = block.transitions.convert(semiring)
    varying = transitions if block.lanes.potentials.varies else None
    # Only the forward pass can underflow: the backward one multiplies by stochastic matrices.
    checked = (lambda sums: sums) if reverse else semiring.checked

    def step(state: State, inputs: tuple) -> tuple[State, dict[str, Array]]:
        weights, divisors, first, varying = inputs
        x = state.message if divisors is None else semiring.divide(state.message, divisors)
        sums = checked((varying or transitions).multiply(semiring, x, reverse))
        predicted = semiring.divide(sums, state.total[None])
        predicted = jnp.where(first[None], restart[:, None], predicted)
        message = semiring.times(predicted, weights)
        values = {"predicted": predicted, "total": checked(semiring.add(message))}
        if "entering" in record:
            values["entering"] = semiring.divide(state.message, state.total[None])
        return State(predicted, message, values["total"]), {name: values[name] for name in record}

    inputs = weights, divisors, block.first, varying
    message = semiring.from_log(log_message[:, :1] if in_turn else log_message)
    if in_turn and block.lanes.plan.associative and semiring != SCALED:
        # With every step's message known, one step from all of them at once gives the rest.
        messages = _all_messages(recursion, block, message)
        state, values = step(State(messages, messages, semiring.add(messages)), inputs)
        last = slice(0, 1) if reverse else slice(-1, None)
        return jax.tree.map(lambda x: x[..., last], state), values
    state = State(message, message, jnp.full(message.shape[1], semiring.one, message.dtype))
    outputs = {
        name: jnp.full(weights.shape[name == "total" :], semiring.one, weights.dtype)
        for name in record
    }
    return sweep(step, state, inputs, outputs, block, in_turn, reverse)


def _all_messages(recursion: Recursion, block: Block, message: Float[Array, "K 1"]) -> Array:
    """The log message that enters each step, up to a factor, by an associative scan."""
    semiring, weights, divisors, restart, reverse = recursion
    order, size = time_order(block.lanes.layout, reverse), len(weights)
    matrices = block.transitions.dense()
    matrices = jnp.swapaxes(matrices, 0, 1) if reverse else matrices
    matrices = jnp.where(block.first[None, None], restart[None, :, None], matrices)

    def delayed(head: Array | float, x: Array) -> Array:
        head = jnp.broadcast_to(head, (*x.shape[:-1], 1)).astype(x.dtype)
        return jnp.concatenate([head, x[..., order[:-1]]], -1)

    # Element t leads to the message that enters step t, before that is weighted.
    weights = delayed(0, weights)
    offsets = jnp.concatenate([jnp.zeros((size, 1), weights.dtype), weights[:, :-1]], -1)
    offsets = offsets if divisors is None else semiring.divide(offsets, delayed(0, divisors))
    elements = delayed(message[None], matrices), offsets, delayed(True, block.first)
    return (running_products(semiring, *elements) + weights)[:, order.argsort()]
