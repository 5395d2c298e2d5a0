"""The loop over the steps of one block: in every lane at once, or one step at a time."""

import functools
from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Int, PyTree

from jaxhmm.core.types import constant
from jaxhmm.runtime.fusion import select
from jaxhmm.trellis.kernels.blocks import Block, Lanes

# With more states, a column of a block is too far spread in memory.
_FEW_STATES = 16
# Fewer members do not fill a vector.
_FEW_MEMBERS = 16
State = TypeVar("State")
Shared = tuple[PyTree, PyTree]
"""What every step reads: any constant transitions, and arrays with lanes last."""
Step = Callable[[Shared, State, PyTree], tuple[State, PyTree]]
"""(shared, state, the inputs of one step) -> (state, its outputs). All arrays have lanes last."""


def sweep(
    step: Step[State],
    shared: Shared,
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
    layout, terms = block.lanes.layout, (shared, state, inputs)
    if block.lanes.plan.differentiable:
        return _scan(step, reverse, *terms)
    if layout.lanes == 1 and not layout.elastic:
        return _one_lane(step, reverse, block.lanes)(*terms, outputs)
    serial, count = serial and layout.lanes > 1, count_steps(block)
    if not serial:
        return _across(step, reverse, count, layout.lanes, *terms, outputs)

    def turn(index: Array, state: State, outputs: PyTree) -> tuple[State, PyTree]:
        lane = lax.div(index, np.int32(layout.steps))
        start = (index - lane * layout.steps) * layout.lanes + lane
        own = select(block.in_turn, 0, lane)
        new, values = step(shared, _read(state, own, 1), _read(inputs, start, 1))
        return _write(state, own, new), _write(outputs, start, values)

    state, outputs = _loop(turn, count * layout.lanes, reverse, state, outputs)
    return jax.tree.map(lambda x: select(block.in_turn, x[..., :1], x), state), outputs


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


def _across(
    step: Step[State],
    reverse: bool,
    count: Int[Array, ""] | int,
    lanes: int,
    shared: Shared,
    state: State,
    inputs: PyTree,
    outputs: PyTree,
) -> tuple[State, PyTree]:
    # Steps are sliced out of the last axis. A reshape to give them an axis of their own would fuse
    # with the densities, and stop those from vectorising.
    def turn(index: Array, state: State, outputs: PyTree) -> tuple[State, PyTree]:
        start = index * lanes if lanes > 1 else index
        state, values = step(shared, state, _read(inputs, start, lanes))
        return state, _write(outputs, start, values)

    return _loop(turn, count, reverse, state, outputs)


def _one_lane(step: Step[State], reverse: bool, lanes: Lanes) -> Callable:
    """A sweep of one lane. Under `vmap` the members become its lanes, which XLA can vectorise."""
    states = lanes.states

    def alone(shared: Shared, state: State, inputs: PyTree, outputs: PyTree) -> tuple:
        if lanes.layout.steps == 1:
            return step(shared, state, inputs)
        if states > _FEW_STATES:
            return _scan(step, reverse, shared, state, inputs)
        count = jax.tree.leaves(inputs)[0].shape[-1]
        return _across(step, reverse, count, 1, shared, state, inputs, outputs)

    def together(size: int, mapped: list, *terms: PyTree) -> tuple:
        def in_front(x: Array, is_mapped: bool) -> Array:
            return x if is_mapped else jnp.broadcast_to(x, (size, *x.shape))

        (stack, arrays), state, inputs = all_mapped = jax.tree.map(
            in_front, terms[:3], tuple(mapped[:3])
        )
        own = any(jax.tree.leaves(mapped[0][0]))
        transitions = stack.by_lane() if own else terms[0][0]
        if size < min(states, _FEW_MEMBERS) or (own and transitions is None):
            results = jax.vmap(functools.partial(_scan, step, reverse))(*all_mapped)
        else:
            arrays, state = jax.tree.map(lambda x: jnp.moveaxis(x[..., 0], 0, -1), (arrays, state))
            rows = jax.tree.map(lambda x: jnp.swapaxes(x, 0, -1), inputs)
            one = functools.partial(step, (transitions, arrays))
            state, rows = lax.scan(one, state, rows, reverse=reverse)
            state = jax.tree.map(lambda x: jnp.moveaxis(x, -1, 0)[..., None], state)
            results = state, jax.tree.map(lambda x: jnp.swapaxes(x, 0, -1), rows)
        return results, jax.tree.map(lambda _: True, results)

    mappable = jax.custom_batching.custom_vmap(alone)
    mappable.def_vmap(together)
    return mappable if lanes.plan.members_as_lanes else alone


def _scan(
    step: Step[State], reverse: bool, shared: Shared, state: State, inputs: PyTree
) -> tuple[State, PyTree]:
    """One lane with time first, so that the numbers of a step lie together."""
    rows = jax.tree.map(lambda x: jnp.moveaxis(x, -1, 0)[..., None], inputs)
    state, rows = lax.scan(functools.partial(step, shared), state, rows, reverse=reverse)
    return state, jax.tree.map(lambda x: jnp.moveaxis(x[..., 0], 0, -1), rows)


def _loop(
    turn: Callable, count: Int[Array, ""] | int, reverse: bool, state: State, outputs: PyTree
) -> tuple[State, PyTree]:
    def body(carry: tuple) -> tuple:
        done, *rest = carry
        return done + 1, *turn(count - 1 - done if reverse else done, *rest)

    carry = constant(0, np.int32), state, outputs
    return lax.while_loop(lambda carry: carry[0] < count, body, carry)[1:]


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
