"""Runs a recursion through the blocks of all lanes, and closes the seams between the lanes.

In the first round every lane starts from a guess. In each later round it starts from the message
that left its neighbour. All stop at the first block that they enter as they did before, since all
that follows is then the same. So the overlap is as long as the chain needs in order to forget, and
once every seam agrees the result is the sequential one. If the chain does not forget, a last round
takes the steps in turn.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PyTree

from jaxhmm.core.batching import anywhere
from jaxhmm.core.flat import ravel, unravel
from jaxhmm.core.types import constant
from jaxhmm.runtime.fusion import select
from jaxhmm.trellis.kernels.blocks import Block, Flag, Lanes
from jaxhmm.trellis.kernels.plan import Layout, Plan
from jaxhmm.trellis.kernels.structures import Message


class Outputs(NamedTuple):
    """What a block leaves behind: terms of sums, columns for its steps, and arrays to keep."""

    sums: PyTree = ()
    per_step: PyTree = ()
    kept: PyTree = ()


class Pass(NamedTuple):
    """The result of one direction.

    Attributes:
        outputs: the sums over all blocks, a row for each step, and each block's kept arrays.
        entered: the log message that entered each block.
        leaving: the log message that left each lane.
        seam_error: the largest open seam.
        in_turn: whether the steps were taken in turn.
    """

    outputs: Outputs
    entered: Float[Array, "blocks K L"]
    leaving: Message
    seam_error: Float[ArrayLike, ""]
    in_turn: Flag


class _Loop(NamedTuple):
    turn: Int[Array, ""]  # counts the blocks of all rounds, from below 0 if there is a warm-up
    message: Message
    result: Pass
    again: Bool[Array, ""]


Visit = Callable[[Block, Message], tuple[Message, Outputs]]


def run_lanes(
    visit: Visit,
    lanes: Lanes,
    guess: Message,
    outside: Float[Array, " K"],
    forward_in_turn: Flag | None = None,
    exchange: bool = False,
    finite: bool = False,
) -> Pass:
    """Calls `visit` until each block has been entered with the right log message.

    Args:
        guess: the message that leaves each lane, as far as is known.
        outside: the message that enters the data.
        forward_in_turn: for a backward pass, the order of the forward one, which it follows.
        exchange: whether to close the seams even if the plan does not.
        finite: whether the lanes give way unless the sums are finite. An impossible step is never
            forgotten, and a backward pass would carry it through one lane in each round.
    """
    layout, repair, reverse = lanes.layout, lanes.plan.repair, forward_in_turn is not None
    if not layout.windowed and layout.blocks == 1:
        leaving, outputs = visit(block := Block(lanes, 0, True), outside[:, None])
        per_step = jax.tree.map(lambda x: jnp.moveaxis(x, -1, 0), outputs.per_step)
        outputs = Outputs(outputs.sums, per_step, jax.tree.map(lambda x: x[None], outputs.kept))
        return Pass(outputs, outside[None, :, None], leaving, 0.0, block.in_turn)

    # A flag that the plan decides stays out of the loop, so that only its branch is compiled.
    may_give_way = layout.windowed and repair.exchange and repair.rounds is not None
    fixed = None if may_give_way and lanes.plan.fallback else not layout.windowed
    blocks = jnp.int32(lanes.blocks)

    def block_at(turn: Array, in_turn: Flag) -> Block:
        index = jax.lax.rem(turn, blocks) if repair.warm_up == 0 else turn % blocks
        index = blocks - 1 - index if reverse else index
        return Block(lanes, index, in_turn if fixed is None else fixed)

    def visit_turn(turn: Array, in_turn: Flag, message: Message) -> tuple[Message, Outputs]:
        return visit(block_at(turn, in_turn), message)

    # Jitted, so that it is traced once for the shapes and for the loop.
    visit_at: Callable = jax.jit(visit_turn)
    if lanes.plan.differentiable:
        visit_at = jax.checkpoint(visit_at, prevent_cse=False)

    def advance(turn: Array, message: Message, result: Pass) -> Pass:
        block = block_at(turn, result.in_turn)
        leaving, new = visit_at(turn, result.in_turn, message)
        # All the sums share one array, since each array costs kernels to fill and to add up.
        entered, sums, kept = jax.tree.map(
            lambda whole, part: jax.lax.dynamic_update_index_in_dim(whole, part, block.index, 0),
            (result.entered, result.outputs.sums, result.outputs.kept),
            (message, ravel(new.sums, message.dtype), new.kept),
        )
        per_step = jax.tree.map(block.write, result.outputs.per_step, new.per_step)
        return result._replace(
            outputs=Outputs(sums, per_step, kept), entered=entered, leaving=leaving
        )

    def one_block(loop: _Loop) -> _Loop:
        result, turn = advance(loop.turn, loop.message, loop.result), loop.turn + 1
        # Inside a round each lane goes on from its own message, and then from its neighbour's.
        inside, in_turn = jax.lax.rem(turn, blocks) != 0, result.in_turn
        passed = _pass_on(layout, result.leaving, outside, block_at(turn, in_turn).in_turn, reverse)
        message = select(inside, result.leaving, passed)
        before = jax.lax.dynamic_index_in_dim(result.entered, block_at(turn, False).index, 0, False)
        error, share = _compare(lanes.plan, message, before)
        result = result._replace(leaving=select(inside, loop.result.leaving, result.leaving))
        # The lanes give way if a whole round of repair has closed few seams, or after many rounds.
        if may_give_way and not reverse and repair.rounds is not None:
            if finite and repair.long:
                share = select(~(_all_finite(layout, result.outputs.sums) | in_turn), 1, share)
            slow = (turn > blocks) & (share > (1 if repair.patient else 0.8))
            hopeless = ~inside & (share > 0) & (slow | (turn >= repair.rounds * blocks))
            give_way = anywhere(hopeless) & ~in_turn
            result, turn = result._replace(in_turn=in_turn | give_way), select(give_way, 0, turn)
        unclosed = anywhere(share > 0) if repair.exchange or exchange else False
        again = (turn < blocks) | unclosed
        again = again if lanes.plan.fallback else again & ~result.in_turn
        return _Loop(turn, message, result._replace(seam_error=error), again)

    in_turn = forward_in_turn if may_give_way else None
    in_turn = constant(not layout.windowed) if in_turn is None else in_turn
    start = _pass_on(layout, guess, outside, in_turn if fixed is None else fixed, reverse)
    first = constant(-repair.warm_up, np.int32)
    shapes = jax.eval_shape(visit_at, first, in_turn, start)[1]
    result = _empty(layout, shapes, start, in_turn)
    if layout.windowed:
        loop = _Loop(first, start, result, constant(True))
        result = jax.lax.while_loop(lambda loop: loop.again, one_block, loop).result
    else:
        result = jax.lax.fori_loop(
            0, lanes.blocks, lambda turn, old: advance(jnp.int32(turn), old.leaving, old), result
        )
    return result._replace(
        outputs=_gathered(layout, result.outputs, shapes),
        in_turn=result.in_turn if may_give_way else not layout.windowed,
    )


def differ(a: Message, b: Message, slack: float = 1) -> Bool[Array, "K L"]:
    """Whether log messages differ by more than `slack` roundings. It serves NumPy's arrays too.

    Their largest difference is at least half of Hilbert's projective metric, which no later step
    can enlarge.
    """
    rounding = slack * jnp.finfo(a.dtype).eps * (16 + abs(a + b))
    return ((a != b) & ~(abs(a - b) < rounding)) & ((a == a) | (b == b))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _open_seams(slack: float, a: Message, b: Message) -> Bool[Array, "K L"]:
    return differ(a, b, slack)


@_open_seams.defjvp
def _open_seams_jvp(
    slack: float, primals: tuple[Message, Message], tangents: tuple[Message, Message]
) -> tuple:
    """In forward mode a seam closes only once the derivatives of its messages agree too.

    Messages can agree by chance, as they do at once if the data says nothing. Their derivatives
    are judged against those of all lanes, since one that dies away is never exactly zero.
    """
    (a, b), (da, db) = primals, tangents
    possible = a > -jnp.inf
    sizes = jnp.nan_to_num(select(~possible, 0, jnp.exp(a) * abs(da)))
    rounding = 64 * slack * jnp.finfo(a.dtype).eps * (jnp.sum(sizes) / a.shape[1] + abs(da))
    flags = differ(a, b, slack) | (possible & (abs(da - db) > rounding))
    return flags, np.zeros(flags.shape, jax.dtypes.float0)


def _pass_on(
    layout: Layout, leaving: Message, outside: Float[Array, " K"], in_turn: Flag, reverse: bool
) -> Message:
    """Gives each lane the message that left its neighbour. In turn, all lanes hold one message."""
    edge = outside
    if layout.axis is not None:
        count, shift = jax.lax.axis_size(layout.axis), -1 if reverse else 1
        pairs = [(source, source + shift) for source in range(count) if 0 <= source + shift < count]
        received = jax.lax.ppermute(leaving[:, 0 if reverse else -1], layout.axis, pairs)
        at_end = jax.lax.axis_index(layout.axis) == (count - 1 if reverse else 0)
        edge = jnp.where(at_end, outside, received)
    parts = [leaving[:, 1:], edge[:, None]] if reverse else [edge[:, None], leaving[:, :-1]]
    passed = jnp.concatenate(parts, 1)
    return passed if in_turn is False else select(in_turn, edge[:, None], passed)


def _compare(plan: Plan, a: Message, b: Message) -> tuple[ArrayLike, Array]:
    """The largest gap on any device, if the seams stay open; and the share of unequal entries."""
    layout, flags, error = plan.layout, _open_seams(plan.slack, a, b), np.zeros((), a.dtype)
    share = jnp.sum(flags, dtype=a.dtype) * (1 / flags.size)
    if not plan.repair.exchange:
        gaps = jnp.where(flags, jnp.nan_to_num(abs(a - b), nan=jnp.inf, posinf=jnp.inf), 0)
        error = jnp.max(gaps if layout.axis is None else jax.lax.all_gather(gaps, layout.axis))
    return error, share if layout.axis is None else jax.lax.pmean(share, layout.axis)


def _all_finite(layout: Layout, sums: Array) -> Bool[Array, ""]:
    total = jnp.sum(sums)
    return jnp.isfinite(total if layout.axis is None else jax.lax.psum(total, layout.axis))


def _empty(layout: Layout, shapes: Outputs, guess: Message, in_turn: Flag) -> Pass:
    def by_block(x: jax.ShapeDtypeStruct | Array) -> Array:
        return jnp.zeros((layout.blocks, *x.shape), x.dtype)

    def by_run(x: jax.ShapeDtypeStruct) -> Array:
        return jnp.zeros((layout.blocks * layout.lanes, x.size // layout.lanes), x.dtype)

    flat = jax.ShapeDtypeStruct([sum(x.size for x in jax.tree.leaves(shapes.sums))], guess.dtype)
    outputs = Outputs(
        by_block(flat), jax.tree.map(by_run, shapes.per_step), jax.tree.map(by_block, shapes.kept)
    )
    return Pass(outputs, by_block(guess), guess, np.zeros((), guess.dtype), in_turn)


def _gathered(layout: Layout, outputs: Outputs, shapes: Outputs) -> Outputs:
    """The sums added up, and the runs as rows."""
    rows = jax.tree.map(
        lambda x, like: x.reshape(layout.size, *like.shape[:-1]), outputs.per_step, shapes.per_step
    )
    return Outputs(unravel(jnp.sum(outputs.sums, 0), shapes.sums), rows, outputs.kept)
