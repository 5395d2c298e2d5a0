"""The loop over the steps of one block: in every lane at once, or one step at a time."""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Int, PyTree

from jaxhmm.core.types import constant
from jaxhmm.runtime.fusion import select
from jaxhmm.trellis.kernels.blocks import Block

State = TypeVar("State")
Step = Callable[[State, PyTree], tuple[State, PyTree]]
"""(state, the inputs of one step) -> (state, its outputs). All arrays have lanes last."""


def sweep(
    step: Step[State],
    state: State,
    inputs: PyTree,
    outputs: PyTree,
    block: Block,
    serial: bool,
    reverse: bool,
) -> tuple[State, PyTree]:
    """Like `lax.scan` along the last axis. `outputs` are arrays to overwrite.

    A `serial` sweep takes one lane's run after another. If the block's runs are consecutive, one
    state passes through them all, and ends up in every lane.
    """
    layout = block.lanes.layout
    if block.lanes.plan.differentiable:
        rows = jax.tree.map(lambda x: jnp.moveaxis(x, -1, 0)[..., None], inputs)
        state, rows = lax.scan(step, state, rows, reverse=reverse)
        return state, jax.tree.map(lambda x: jnp.moveaxis(x[..., 0], 0, -1), rows)
    serial, count = serial and layout.lanes > 1, count_steps(block)
    count = count * layout.lanes if serial else count

    # Steps are sliced out of the last axis. A reshape to give them an axis of their own would fuse
    # with the densities, and stop those from vectorising.
    def turn(carry: tuple[Array, State, PyTree]) -> tuple[Array, State, PyTree]:
        done, state, outputs = carry
        index = count - 1 - done if reverse else done
        if not serial:
            start = index * layout.lanes if layout.lanes > 1 else index
            state, values = step(state, _read(inputs, start, layout.lanes))
            return done + 1, state, _write(outputs, start, values)
        lane = lax.div(index, np.int32(layout.steps))
        start, own = (
            (index - lane * layout.steps) * layout.lanes + lane,
            select(block.in_turn, 0, lane),
        )
        new, values = step(_read(state, own, 1), _read(inputs, start, 1))
        return done + 1, _write(state, own, new), _write(outputs, start, values)

    carry = constant(0, np.int32), state, outputs
    _, state, outputs = lax.while_loop(lambda carry: carry[0] < count, turn, carry)
    if serial:
        state = jax.tree.map(lambda x: select(block.in_turn, x[..., :1], x), state)
    return state, outputs


def count_steps(block: Block) -> Int[Array, ""] | int:
    """The steps to take in each lane. A single lane may stop at its first blank step."""
    layout = block.lanes.layout
    if layout.elastic and not layout.windowed:
        left = block.lanes.steps.size + (1 - block.index * layout.steps)
        return lax.min(left, np.int32(layout.steps))
    return layout.steps


def in_order(block: Block, run: Callable[[bool], State]) -> State:
    """`run(serial)`, for a block that may learn only as the program runs that it is in turn."""
    if isinstance(block.in_turn, bool):
        return run(block.in_turn)
    return lax.cond(block.in_turn, lambda: run(True), lambda: run(False))


def scaled_sweep(block: Block, run: Callable[[bool], State]) -> State:
    """`run(serial)` by the sweeps that the plan compiles for plain numbers."""
    return in_order(block, run) if block.lanes.plan.scaled_in_turn else run(False)


def exact_sweep(block: Block, run: Callable[[bool], State]) -> State:
    """`run(serial)` by the sweeps that the plan compiles for logarithms."""
    plan = block.lanes.plan
    return in_order(block, run) if plan.logs_in_lanes or not plan.scaled else run(True)


def _read(arrays: PyTree, start: Array, width: int) -> PyTree:
    def read(x: Array) -> Array:
        return lax.dynamic_slice_in_dim(x, start, width, x.ndim - 1, allow_negative_indices=False)

    return jax.tree.map(read, arrays)


def _write(arrays: PyTree, start: Array, values: PyTree) -> PyTree:
    def write(x: Array, value: Array) -> Array:
        return lax.dynamic_update_slice_in_dim(
            x, value, start, x.ndim - 1, allow_negative_indices=False
        )

    return jax.tree.map(write, arrays, values)
