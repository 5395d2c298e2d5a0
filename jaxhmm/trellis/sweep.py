"""The recursion over one block of steps, in turn or as an associative scan."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxhmm.core.logspace import finite_or_zero
from jaxhmm.trellis.arithmetic import AbstractArithmetic, Choice, Moves

_NOT_NEGATIVE = {"allow_negative_indices": False}


class Recursion(NamedTuple):
    """S steps in L lanes: message ← `restart` at a boundary, else moves · (message × weights).

    The arrays hold step s of lane l in column s·L + l.
    """

    arithmetic: AbstractArithmetic
    weights: Float[Array, "K T"]
    moves: Moves
    boundary: Bool[Array, " T"]
    restart: Float[Array, " K"]
    reverse: bool


class Swept(NamedTuple):
    """The message that reaches each step, each step's total, and the message that leaves."""

    messages: Float[Array, "K T"]
    totals: Float[Array, " T"]
    leaving: Float[Array, "K L"]


def sweep_in_turn(recursion: Recursion, message: Float[Array, "K L"]) -> Swept:
    arithmetic, weights, moves, boundary, restart, reverse = recursion
    lanes = message.shape[1]
    count = len(boundary) // lanes

    # Steps are sliced out of the last axis. A reshape to give them an axis of their own would fuse
    # with the densities, and stop those from vectorising.
    def step(turn: Array, swept: Swept) -> Swept:
        start = lanes * (count - 1 - turn if reverse else turn)

        def read(x: Array) -> Array:
            return jax.lax.dynamic_slice_in_dim(x, start, lanes, x.ndim - 1, **_NOT_NEGATIVE)

        def write(x: Array, value: Array) -> Array:
            return jax.lax.dynamic_update_slice_in_dim(x, value, start, x.ndim - 1, **_NOT_NEGATIVE)

        now = moves._replace(weights=read(moves.weights)) if moves.weights.ndim == 3 else moves
        following, total = arithmetic.advance(arithmetic.times(swept.leaving, read(weights)), now)
        following = jnp.where(read(boundary)[None], restart[:, None], following)
        return Swept(write(swept.messages, swept.leaving), write(swept.totals, total), following)

    empty = Swept(jnp.zeros_like(weights), jnp.zeros_like(weights[0]), message)
    return jax.lax.fori_loop(0, count, step, empty)


def sweep_associatively(recursion: Recursion, message: Float[Array, "K 1"]) -> Swept:
    """One lane in logarithmic depth. The arithmetic must be in logarithms, and the moves dense."""
    arithmetic, weights, moves, boundary, restart, reverse = recursion
    size, count = weights.shape
    order = slice(None, None, -1 if reverse else 1)
    matrices = moves.weights if moves.weights.ndim == 3 else moves.weights[..., None]
    matrices = jnp.broadcast_to(matrices, (size, size, count))[..., order]
    weights, boundary = weights[:, order], boundary[order]
    # Element t takes the message of step t - 1 to that of step t. The first one restarts.
    matrices = jnp.where(boundary[None, None], restart[None, :, None], matrices)
    entering = jnp.broadcast_to(message[None], (size, size, 1))
    rows = jnp.concatenate([entering, matrices[..., :-1]], -1)
    fresh = jnp.concatenate([jnp.ones(1, bool), boundary[:-1]])

    if isinstance(arithmetic, Choice):
        states = _compose_choices(arithmetic, rows, weights)
        rough = jnp.where(jnp.arange(size)[:, None] == states[None], 0, -jnp.inf)
    else:
        offsets = jnp.where(fresh[None], 0, jnp.roll(weights, 1, -1))
        rough = _multiply_matrices(arithmetic, rows, offsets, fresh)
    # The scan finds each message up to a factor. One step from all of them at once restores it.
    following, _ = arithmetic.advance(rough + weights, Moves(matrices, None))
    following = jnp.where(boundary[None], restart[:, None], following)
    messages = jnp.concatenate([message, following[:, :-1]], -1)
    totals = arithmetic.add(messages + weights)
    return Swept(messages[:, order], totals[order], following[:, -1:])


def _multiply_matrices(
    arithmetic: AbstractArithmetic,
    rows: Float[Array, "K K T"],
    offsets: Float[Array, "K T"],
    fresh: Bool[Array, " T"],
) -> Float[Array, "K T"]:
    """Row 0 of each running product. A row's offset is kept apart, lest it swamp the row."""

    def top(x: Array, axis: int) -> Array:
        return finite_or_zero(jnp.max(x, axis, keepdims=True))

    def combine(a: tuple[Array, ...], b: tuple[Array, ...]) -> tuple[Array, ...]:
        (a_rows, a_offsets, a_fresh), (b_rows, b_offsets, b_fresh) = a, b
        best = top(a_rows + b_offsets, 1)
        through = jnp.swapaxes(a_rows + (b_offsets - best), 0, 1)
        rows = arithmetic.add(through[:, :, None] + b_rows[:, None])
        largest = jnp.max(rows, 1, keepdims=True)
        offsets = a_offsets + jnp.swapaxes(best + largest, 0, 1)
        return (
            jnp.where(b_fresh, b_rows, rows - finite_or_zero(largest)),
            jnp.where(b_fresh, b_offsets, offsets - top(offsets, 1)),
            a_fresh | b_fresh,
        )

    elements = rows, offsets[None], fresh[None, None]
    return jax.lax.associative_scan(combine, elements, axis=2)[0][0]


def _compose_choices(
    choice: Choice, rows: Float[Array, "K K T"], weights: Float[Array, "K T"]
) -> Array:
    """Each step's state, by composing the maps from one step's state to the next one's."""
    maps = choice.add(jnp.swapaxes(rows + weights[None], 0, 1)).astype(int)
    return jax.lax.associative_scan(lambda a, b: jnp.take_along_axis(b, a, 0), maps, axis=1)[0]
