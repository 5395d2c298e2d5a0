"""Runs a recursion through the blocks of all lanes, and repairs the seams between the lanes.

In the first round every lane starts from a guess. In each later round it starts from the message
that left its neighbour, and stops at the first block that it enters as it did before, since all
that follows is then the same. So the overlap is as long as the chain needs in order to forget, and
once every seam agrees the result is the sequential one.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PyTree

from jaxhmm.core.batching import anywhere
from jaxhmm.runtime.arrays import AnyArray, namespace
from jaxhmm.runtime.devices import largest, total
from jaxhmm.trellis.arithmetic import AbstractArithmetic, Scaled
from jaxhmm.trellis.layout import Layout


@dataclass(frozen=True)
class Repair:
    """How hard to work at the seams.

    Attributes:
        warm_up: the blocks that a lane runs before its own.
        rounds: the most rounds, after the warm-up.
        patient: whether to go on when a whole round of repair has mended few seams.
    """

    warm_up: int = 0
    rounds: int = 1
    patient: bool = False


class Yield(NamedTuple):
    """What a block leaves behind: arrays kept as they are, and arrays with a column a step."""

    per_block: PyTree
    per_step: PyTree


class Run(NamedTuple):
    """The message that entered each block, the blocks' yields, and the largest open seam.

    That is NaN if the run was given up.
    """

    entered: Float[Array, "blocks K L"]
    per_block: PyTree
    per_step: PyTree
    seam_error: Float[Array, ""]


Visit = Callable[[Int[Array, ""], Float[Array, "K L"]], tuple[Float[Array, "K L"], Yield]]


def run_lanes(
    visit: Visit,
    entry: Float[Array, " K"],
    layout: Layout,
    repair: Repair,
    arithmetic: AbstractArithmetic,
    reverse: bool,
    worthwhile: Bool[Array, ""] | bool = True,
) -> Run:
    """Calls `visit(block, message)` until each block has been entered with the right message.

    Windows that are not `worthwhile`, because their plan has already failed, do not run.
    """
    count = layout.blocks
    # Traced once, for the shapes and the loop both. Reverse mode recomputes each block.
    visit = jax.jit(jax.checkpoint(visit, prevent_cse=False))
    guess = jnp.full((len(entry), layout.lanes), arithmetic.one, entry.dtype)
    start = layout.pass_on(guess, entry, reverse)
    shapes = jax.eval_shape(visit, jnp.int32(0), start)[1]

    def block_at(turn: Array | int) -> Array:
        return jnp.int32(count - 1 - turn if reverse else turn)

    def advance(turn: Array, message: Array, run: Run) -> tuple[Array, Run]:
        block = block_at(turn)
        leaving, found = visit(block, message)
        entered, per_block = jax.tree.map(
            lambda whole, piece: jax.lax.dynamic_update_index_in_dim(whole, piece, block, 0),
            (run.entered, run.per_block),
            (message, found.per_block),
        )
        per_step = layout.write(run.per_step, block, found.per_step)
        return leaving, Run(entered, per_block, per_step, run.seam_error)

    def gaps(message: Array, run: Run, turn: Array | int) -> Float[Array, " L"]:
        before = jax.lax.dynamic_index_in_dim(run.entered, block_at(turn), 0, False)
        return distance(arithmetic.to_log(message), arithmetic.to_log(before))

    def lost(message: Array) -> Bool[Array, ""]:
        return anywhere(jnp.isnan(message))

    def one_round(state: tuple[Array, Array, Array, Run, Array]) -> tuple:
        number, start, ends, run, _ = state

        def unsettled(inner: tuple[Array, Array, Run]) -> Bool[Array, ""]:
            turn, message, run = inner
            return (turn < count) & ((number <= 0) | anywhere(gaps(message, run, turn) > 0))

        first = jnp.maximum(0, -repair.warm_up - number * count)
        turn, message, run = jax.lax.while_loop(
            unsettled, lambda inner: (inner[0] + 1, *advance(*inner)), (first, start, run)
        )
        ends = jnp.where(turn == count, message, ends)
        start = layout.pass_on(ends, entry, reverse)
        gap = gaps(start, run, 0)
        error, share = jnp.max(gap), jnp.mean(gap > 0, dtype=gap.dtype)
        if layout.spread:
            error, share = largest(error), total(share) / total(1)
        hopeful = (number < 1) | (share < 0.8) | repair.patient
        again = (number < 0) | ((error > 0) & hopeful & (number + 1 < repair.rounds))
        return number + 1, start, ends, run._replace(seam_error=error), anywhere(again)

    run = Run(
        jnp.zeros((count, *start.shape), start.dtype),
        jax.tree.map(lambda x: jnp.zeros((count, *x.shape), x.dtype), shapes.per_block),
        jax.tree.map(
            lambda x: jnp.zeros((layout.lanes, count, x.size // layout.lanes), x.dtype),
            shapes.per_step,
        ),
        jnp.zeros((), start.dtype),
    )
    if not layout.windowed and isinstance(arithmetic, Scaled) and count > 1:
        # Once a message has underflowed the plan has failed, so the other blocks need not run.
        _, message, run = jax.lax.while_loop(
            lambda inner: (inner[0] < count) & ~lost(inner[1]),
            lambda inner: (inner[0] + 1, *advance(*inner)),
            (jnp.int32(0), start, run),
        )
        run = run._replace(seam_error=jnp.where(lost(message), jnp.nan, run.seam_error))
    elif not layout.windowed:
        _, run = jax.lax.fori_loop(0, count, lambda i, carry: advance(i, *carry), (start, run))
    else:
        state = (jnp.int32(-repair.warm_up // count), start, guess, run, jnp.asarray(worthwhile))
        run = jax.lax.while_loop(lambda state: state[-1], one_round, state)[3]
    rows = jax.tree.map(
        lambda x, like: x.reshape(layout.size, *like.shape[:-1]), run.per_step, shapes.per_step
    )
    return run._replace(per_step=rows)


def distance(a: Float[AnyArray, "K L"], b: Float[AnyArray, "K L"]) -> Float[Array, " L"]:
    """The largest difference of log messages, or 0 where that is only rounding.

    It is at least half of Hilbert's projective metric, which no later step can enlarge.
    """
    xp = namespace(a, b)
    same = (a == b) | (xp.isnan(a) & xp.isnan(b))
    gap = xp.abs(xp.where(same, 0, a) - xp.where(same, 0, b))
    rounding = jnp.finfo(a.dtype).eps * (16 + 2 * xp.minimum(xp.abs(a), xp.abs(b)))
    return xp.max(xp.where(same | (gap <= rounding), 0, xp.where(xp.isnan(gap), xp.inf, gap)), 0)
