"""The loop over the steps of one block: in every lane at once, or in turn."""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Int, PyTree

from jaxhmm.trellis.kernels.blocks import Block

State = TypeVar("State")
Step = Callable[[State, PyTree], tuple[State, PyTree]]
"""(state, the inputs of one step) -> (state, its outputs). All arrays have lanes last."""

_NOT_NEGATIVE = {"allow_negative_indices": False}


def sweep(
    step: Step[State],
    state: State,
    inputs: PyTree,
    outputs: PyTree,
    block: Block,
    in_turn: bool,
    reverse: bool,
) -> tuple[State, PyTree]:
    """Like `lax.scan` along the last axis. `outputs` are arrays to fill.

    If `in_turn`, one message passes through all the block's runs, and the state has one lane.
    """
    layout = block.lanes.layout
    if block.lanes.plan.differentiable:
        rows = jax.tree.map(lambda x: jnp.moveaxis(x, -1, 0)[..., None], inputs)
        state, rows = jax.lax.scan(step, state, rows, reverse=reverse)
        return state, jax.tree.map(lambda x: jnp.moveaxis(x[..., 0], 0, -1), rows)
    width, count = 1 if in_turn else layout.lanes, count_steps(block, in_turn)

    # Steps are sliced out of the last axis. A reshape to give them an axis of their own would fuse
    # with the densities, and stop those from vectorising.
    def turn(index: Array, carry: tuple[State, PyTree]) -> tuple[State, PyTree]:
        start = column(block, in_turn, count - 1 - index if reverse else index)

        def read(x: Array) -> Array:
            return jax.lax.dynamic_slice_in_dim(x, start, width, x.ndim - 1, **_NOT_NEGATIVE)

        def write(x: Array, value: Array) -> Array:
            return jax.lax.dynamic_update_slice_in_dim(x, value, start, x.ndim - 1, **_NOT_NEGATIVE)

        state, values = step(carry[0], jax.tree.map(read, inputs))
        return state, jax.tree.map(write, carry[1], values)

    # Given a count that is not an array, `fori_loop` would be a scan with a second counter.
    return jax.lax.fori_loop(0, jnp.asarray(count, jnp.int32), turn, (state, outputs), unroll=None)


def count_steps(block: Block, in_turn: bool) -> Int[ArrayLike, ""]:
    """The turns of a sweep. With one lane it may stop at the first blank step."""
    layout = block.lanes.layout
    if layout.elastic and not layout.windowed:
        return jnp.minimum(block.lanes.steps.size + 1 - block.index * layout.steps, layout.steps)
    return layout.columns if in_turn else layout.steps


def column(block: Block, in_turn: bool, turn: Int[ArrayLike, ""]) -> Int[ArrayLike, ""]:
    """The first column of a sweep's turn."""
    layout = block.lanes.layout
    if layout.lanes == 1:
        return turn
    if not in_turn:
        return turn * layout.lanes
    turn, steps = jnp.int32(turn), jnp.int32(layout.steps)
    return jax.lax.rem(turn, steps) * layout.lanes + jax.lax.div(turn, steps)


def in_order(block: Block, run: Callable[[bool], State]) -> State:
    """`run(in_turn)`, for a block that may learn its order only as the program runs."""
    if isinstance(block.in_turn, bool):
        return run(block.in_turn)
    return jax.lax.cond(block.in_turn, lambda: run(True), lambda: run(False))
