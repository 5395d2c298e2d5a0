"""Runs a recursion through the blocks of all lanes, and closes the seams between the lanes.

In the first round every lane starts from a guess. In each later round it starts from the message
that left its neighbour, and stops at the first block that it enters as it did before, since all
that follows is then the same. So the overlap is as long as the chain needs in order to forget, and
once every seam agrees the result is the sequential one. If the chain does not forget, a last round
takes the steps in turn.
"""

from collections.abc import Callable
from types import ModuleType
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PyTree

from jaxhmm.core.batching import anywhere
from jaxhmm.core.flat import ravel, unravel
from jaxhmm.trellis.kernels.blocks import Block, Flag, Lanes
from jaxhmm.trellis.kernels.plan import Layout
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


class _Round(NamedTuple):
    number: Int[Array, ""]  # negative during the warm-up
    fresh: Bool[Array, ""]  # whether every block must run
    start: Message
    result: Pass
    again: Bool[Array, ""]


Visit = Callable[[Block, Message], tuple[Message, Outputs]]


def run_lanes(
    visit: Visit,
    lanes: Lanes,
    guess: Message,
    outside: Float[Array, " K"],
    forward: Pass | None = None,
    exchange: bool = False,
    finite: bool = False,
) -> Pass:
    """Calls `visit` until each block has been entered with the right log message.

    Args:
        guess: the message that leaves each lane, as far as is known.
        outside: the message that enters the data.
        forward: for a backward pass, the forward one, whose order it follows.
        exchange: whether to close the seams even if the plan does not.
        finite: whether the lanes give way unless the sums are finite. An impossible step is never
            forgotten, and a backward pass would carry it through one lane in each round.
    """
    layout, repair, reverse = lanes.layout, lanes.plan.repair, forward is not None
    if not layout.windowed and layout.blocks == 1:
        leaving, outputs = visit(block := Block(lanes, 0, True), outside[:, None])
        per_step = jax.tree.map(lambda x: jnp.moveaxis(x, -1, 0), outputs.per_step)
        outputs = Outputs(outputs.sums, per_step, jax.tree.map(lambda x: x[None], outputs.kept))
        return Pass(outputs, outside[None, :, None], leaving, 0.0, block.in_turn)

    def block_at(turn: ArrayLike, in_turn: Flag) -> Block:
        return Block(lanes, jnp.int32(lanes.blocks - 1 - turn if reverse else turn), in_turn)

    # A flag that the plan decides stays out of the loops, so that only its branch is compiled.
    fixed = None if layout.windowed and repair.exchange else not layout.windowed

    @jax.jit  # Traced once, for the shapes and for the loop.
    def visit_at(turn: Array, in_turn: Array, message: Message) -> tuple[Message, Outputs]:
        return visit(block_at(turn, in_turn if fixed is None else fixed), message)

    if lanes.plan.differentiable:
        visit_at = jax.checkpoint(visit_at, prevent_cse=False)

    def advance(turn: Array, message: Message, result: Pass) -> tuple[Message, Pass]:
        block = block_at(turn, result.in_turn if fixed is None else fixed)
        leaving, new = visit_at(turn, result.in_turn, message)
        # All the sums share one array, since each array costs kernels to fill and to add up.
        entered, sums, kept = jax.tree.map(
            lambda whole, part: jax.lax.dynamic_update_index_in_dim(whole, part, block.index, 0),
            (result.entered, result.outputs.sums, result.outputs.kept),
            (message, ravel(new.sums, message.dtype), new.kept),
        )
        per_step = jax.tree.map(block.write, result.outputs.per_step, new.per_step)
        return leaving, result._replace(outputs=Outputs(sums, per_step, kept), entered=entered)

    def gaps(turn: ArrayLike, message: Message, result: Pass) -> Float[Array, " L"]:
        index = block_at(turn, False).index
        return distance(message, jax.lax.dynamic_index_in_dim(result.entered, index, 0, False))

    def one_round(this: _Round) -> _Round:
        def unsettled(inner: tuple[Array, Message, Pass]) -> Bool[Array, ""]:
            return (inner[0] < lanes.blocks) & anywhere(this.fresh | (gaps(*inner) > 0))

        first = jnp.maximum(-repair.warm_up - this.number * lanes.blocks, 0)
        turn, message, result = jax.lax.while_loop(
            unsettled,
            lambda inner: (inner[0] + 1, *advance(*inner)),
            (first, this.start, this.result),
        )
        leaving = jnp.where(turn == lanes.blocks, message, result.leaving)
        start = _pass_on(layout, leaving, outside, result.in_turn, reverse)
        seams = gaps(0, start, result)
        if finite and repair.long and fixed is None:
            seams = jnp.where(jnp.isfinite(result.outputs.sums).all() | result.in_turn, seams, 1)
        error, share = _summarise(layout, seams)
        result = result._replace(leaving=leaving, seam_error=error)
        warming, unclosed = this.number < 0, (error > 0) & (repair.exchange or exchange)
        give_way = False
        if fixed is None and not reverse:
            slow = (this.number > 0) & (share > 0.8) & (not repair.patient)
            give_way = unclosed & (slow | (this.number + 1 >= repair.rounds))
            give_way = anywhere(give_way) & ~result.in_turn
            result = result._replace(in_turn=result.in_turn | give_way)
            start = _pass_on(layout, leaving, outside, result.in_turn, reverse)
        again = anywhere(warming | unclosed)
        return _Round(this.number + 1, warming | give_way, start, result, again)

    in_turn = jnp.asarray(forward.in_turn if forward else bool(fixed))
    start = _pass_on(layout, guess, outside, in_turn, reverse)
    shapes = jax.eval_shape(visit_at, jnp.int32(0), in_turn, start)[1]
    result = _empty(layout, shapes, guess, in_turn)
    if layout.windowed:
        number = jnp.int32(-repair.warm_up // layout.blocks)
        this = _Round(number, jnp.array(True), start, result, jnp.array(True))
        result = jax.lax.while_loop(lambda this: this.again, one_round, this).result
    else:
        leaving, result = jax.lax.fori_loop(
            0, lanes.blocks, lambda turn, inner: advance(jnp.int32(turn), *inner), (start, result)
        )
        result = result._replace(leaving=leaving)
    return result._replace(
        outputs=_gathered(layout, result.outputs, shapes),
        in_turn=result.in_turn if fixed is None else fixed,
    )


def distance(
    a: Float[ArrayLike, "K L"], b: Float[ArrayLike, "K L"], xp: ModuleType = jnp
) -> Float[Array, " L"]:
    """The largest difference of log messages, or 0 where that is only rounding.

    It is at least half of Hilbert's projective metric, which no later step can enlarge.
    """
    same = (a == b) | (xp.isnan(a) & xp.isnan(b))
    gap = xp.abs(xp.where(same, 0, a) - xp.where(same, 0, b))
    rounding = jnp.finfo(gap.dtype).eps * (16 + 2 * xp.minimum(xp.abs(a), xp.abs(b)))
    return xp.max(xp.where(same | (gap <= rounding), 0, xp.where(xp.isnan(gap), xp.inf, gap)), 0)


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
    return jnp.where(in_turn, edge[:, None], jnp.concatenate(parts, 1))


def _summarise(layout: Layout, gaps: Float[Array, " L"]) -> tuple[Array, Array]:
    """The largest gap of all devices, and the share of the seams that are open."""
    gaps = gaps if layout.axis is None else jax.lax.all_gather(gaps, layout.axis)
    return jnp.max(gaps), jnp.mean(gaps > 0, dtype=gaps.dtype)


def _empty(layout: Layout, shapes: Outputs, guess: Message, in_turn: Flag) -> Pass:
    def by_block(x: jax.ShapeDtypeStruct) -> Array:
        return jnp.zeros((layout.blocks, *x.shape), x.dtype)

    def by_run(x: jax.ShapeDtypeStruct) -> Array:
        return jnp.zeros((layout.blocks * layout.lanes, x.size // layout.lanes), x.dtype)

    flat = jax.ShapeDtypeStruct([sum(x.size for x in jax.tree.leaves(shapes.sums))], guess.dtype)
    outputs = Outputs(
        by_block(flat), jax.tree.map(by_run, shapes.per_step), jax.tree.map(by_block, shapes.kept)
    )
    return Pass(outputs, by_block(guess), guess, jnp.zeros((), guess.dtype), in_turn)


def _gathered(layout: Layout, outputs: Outputs, shapes: Outputs) -> Outputs:
    """The sums added up, and the runs as rows."""
    rows = jax.tree.map(
        lambda x, like: x.reshape(layout.size, *like.shape[:-1]), outputs.per_step, shapes.per_step
    )
    return Outputs(unravel(jnp.sum(outputs.sums, 0), shapes.sums), rows, outputs.kept)
