"""The algorithms: a forward sweep, then perhaps a backward one, on any layout."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.tree_util import Partial
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, PyTree

from jaxhmm.core.batching import anywhere
from jaxhmm.core.threefry import threefry
from jaxhmm.runtime.devices import total
from jaxhmm.trellis.arithmetic import AbstractArithmetic, Choice, Logs, Moves, Scaled
from jaxhmm.trellis.block import Block, Filter, Posterior, Sparse
from jaxhmm.trellis.layout import Fetch, Layout
from jaxhmm.trellis.problem import BLANK, END, ENTRY, FIRST, LAST, AbstractScores, Columns
from jaxhmm.trellis.seams import Repair, Run, Yield, run_lanes
from jaxhmm.trellis.sweep import Recursion, Swept, sweep_associatively, sweep_in_turn


@dataclass(frozen=True)
class Plan:
    """One way to run an algorithm.

    Without `keep`, the way back computes the filter again. With `one_core`, a block is too small
    for XLA's threads to share.
    """

    layout: Layout
    arithmetic: AbstractArithmetic
    keep: bool
    repair: Repair = field(default_factory=Repair)
    associative: bool = False
    one_core: bool = False


class Pass(NamedTuple):
    """What an algorithm finds: the log-likelihood or its terms, sums over steps, and their rows.

    A chunk hands on the next one's `entry`, and hands back the previous one's `exit`.
    """

    log_likelihood: Float[Array, ""] | None
    log_increments: Float[Array, " N"] | None
    sums: PyTree
    per_step: PyTree
    seam_error: Float[Array, ""]
    underflow: Bool[Array, ""]
    handed_on: Float[Array, " K"] | None
    handed_back: Float[Array, " K"] | None


class Lanes:
    """A model, and a way to `fetch` each block of its data.

    `edges` are those of a chunk's `Steps`. Only `many` sequences need each step's log-likelihood.
    A real row, `stand_in`, takes the place of padding, so that the model sees nothing but data.
    """

    def __init__(
        self,
        model: AbstractScores,
        fetch: Fetch,
        stand_in: Columns,
        edges: tuple,
        plan: Plan,
        many: bool,
    ) -> None:
        entry, self.exit, resumed = edges
        self.model, self.plan, self.chunk = model, plan, entry is not None
        self.fetch, self.stand_in, self.many = fetch, stand_in, many
        self.restart = self.entry = plan.arithmetic.from_log(model.log_initial)
        if self.chunk:
            self.entry = jnp.where(resumed, plan.arithmetic.from_log(entry), self.restart)
        self._constant_moves = functools.cache(self._moves)
        if not model.varies:
            # Prepared here, outside the loops. XLA drops those that go unused.
            for arithmetic, reverse in ((plan.arithmetic, 0), (plan.arithmetic, 1), (Choice(), 1)):
                self._constant_moves(arithmetic, bool(reverse))

    def read(self, index: Int[Array, ""]) -> tuple[Block, Columns | None]:
        """A block, and for a transition that varies, the columns of the steps that follow it."""
        data = self.fetch(index)
        marks = data["marks"][0]

        def filled(columns: Columns, bit: int) -> Columns:
            unused = (marks & bit != 0)[None]
            return {name: jnp.where(unused, self.stand_in[name], x) for name, x in columns.items()}

        following = filled(data["next_rows"], LAST) if self.model.varies else None
        return Block(self.model, filled(data["rows"], BLANK), marks), following

    def forward(self, index: Int[Array, ""], message: Array) -> tuple[Filter, Array]:
        """The filter over one block, and the message that leaves it."""
        block, following = self.read(index)
        arithmetic = self.plan.arithmetic
        weights = arithmetic.from_log(block.log_weights[0])
        moves = self.moves(arithmetic, False, following)
        recursion = Recursion(arithmetic, weights, moves, block.marked(LAST), self.restart, False)
        messages, totals, leaving = self.sweep(recursion, message)
        return Filter(block, arithmetic, weights, messages, totals), leaving

    def backward(
        self, arithmetic: AbstractArithmetic, block: Block, weights: Array, message: Array
    ) -> Swept:
        def with_exit(x: Array) -> Array:
            if self.exit is None:
                return x
            exit = arithmetic.from_log(self.exit)[:, None]
            return jnp.where(block.marked(END)[None], arithmetic.times(x, exit), x)

        moves = self.moves(arithmetic, True, block.columns)
        ones = jnp.full_like(self.restart, arithmetic.one)
        recursion = Recursion(
            arithmetic, with_exit(weights), moves, block.marked(FIRST), ones, True
        )
        swept = self.sweep(recursion, message)
        return swept._replace(messages=with_exit(swept.messages))

    def sweep(self, recursion: Recursion, message: Array) -> Swept:
        return (sweep_associatively if self.plan.associative else sweep_in_turn)(recursion, message)

    def moves(self, arithmetic: AbstractArithmetic, reverse: bool, columns: Any) -> Moves:
        if self.model.varies:
            return self._moves(arithmetic, reverse, columns)
        return self._constant_moves(arithmetic, reverse)

    def run_forward(
        self, report: Callable[[Filter], Yield], last: bool = False
    ) -> tuple[Run, Pass]:
        """The forward sweep, with its yields by block, and as a `Pass` that holds no yield yet."""

        def visit(index: Int[Array, ""], message: Array) -> tuple[Array, Yield]:
            filter, leaving = self.forward(index, message)
            per_block, per_step = report(filter)
            handed_on = filter.handed_on if last or self.chunk else None
            terms = filter.log_increments
            whole, each = (None, terms) if self.many else (jnp.sum(terms), None)
            return leaving, Yield((per_block, (whole, handed_on)), (per_step, each))

        plan = self.plan
        run = run_lanes(visit, self.entry, plan.layout, plan.repair, plan.arithmetic, False)
        (per_block, sums), (per_step, each) = run.per_block, run.per_step
        whole, handed_on = _sum_blocks(sums)
        bare = Pass(whole, each, (), (), run.seam_error, jnp.array(False), handed_on, None)
        return run._replace(per_block=per_block, per_step=per_step), bare

    def run_backward(
        self, forward: Run, visit: Callable, arithmetic: AbstractArithmetic, repair: Repair
    ) -> Run:
        ones = jnp.full_like(self.restart, arithmetic.one)
        failed = anywhere(forward.seam_error > 0) & (self.plan.repair.rounds > 1)
        return run_lanes(visit, ones, self.plan.layout, repair, arithmetic, True, ~failed)

    def _moves(self, arithmetic: AbstractArithmetic, reverse: bool, columns: Any = None) -> Moves:
        matrix = self.model.log_transition(columns or {})
        support = None if self.plan.associative else self.model.support
        if reverse:
            matrix, support = jnp.swapaxes(matrix, 0, 1), None if support is None else support.T
        return arithmetic.moves(matrix, support)


def filter_pass(lanes: Lanes, report: Callable[[Filter], PyTree], last: bool = False) -> Pass:
    """One forward sweep. It keeps `report` for each step, and on request the `last` filter."""
    run, found = lanes.run_forward(lambda filter: Yield((), report(filter)), last)
    return found._replace(per_step=run.per_step)


FORWARD = Partial(filter_pass, report=lambda filter: ())
"""The algorithm that finds the log-likelihood alone."""


def posterior_pass(lanes: Lanes, report: Callable[[Posterior], Yield]) -> Pass:
    """Forward, then backward. Each block's `Posterior` is shown to `report`."""
    layout, arithmetic = lanes.plan.layout, lanes.plan.arithmetic
    assert isinstance(arithmetic, Scaled | Logs)
    keep = lanes.plan.keep

    def remember(filter: Filter) -> Yield:
        kept = (filter.weights, filter.messages, filter.totals) if keep else None
        return Yield((filter.law[:, -layout.lanes :], kept), ())

    first, found = lanes.run_forward(remember)
    lasts, kept = first.per_block
    wrapped = layout.pass_on(lasts[-1], lanes.entry, reverse=False)
    edges = jnp.concatenate([wrapped[None], lasts[:-1]])

    def visit(index: Int[Array, ""], message: Array) -> tuple[Array, Yield]:
        if keep:
            filter = Filter(lanes.read(index)[0], arithmetic, *(x[index] for x in kept))
        else:
            filter = lanes.forward(index, first.entered[index])[0]
        swept = lanes.backward(arithmetic, filter.block, filter.weights, message)
        weights = filter.block.columns.get("weight", jnp.ones((1, 1), message.dtype))[0]
        posterior = Posterior(filter, arithmetic, swept.messages, edges[index], weights)
        sums, per_step = report(posterior)
        back = posterior.handed_back if lanes.chunk else None
        return swept.leaving, Yield(((sums, back), posterior.check), per_step)

    second = lanes.run_backward(first, visit, arithmetic, lanes.plan.repair)
    (sums, back), checks = _sum_blocks(second.per_block[0]), second.per_block[1]
    return _after(found, second, back)._replace(sums=sums, underflow=jnp.isnan(checks).any())


def path_pass(lanes: Lanes, key: PRNGKeyArray | None, offset: Any = 0) -> Pass:
    """Forward, then back along one path: the best, or with `key` a draw from the posterior.

    `offset` is the place of row 0 in the whole data, so that no cut changes a draw.
    """
    plan, choice = lanes.plan, Choice()
    keep = plan.keep
    first, found = lanes.run_forward(lambda filter: Yield(filter.log_probs if keep else (), ()))

    def visit(index: Int[Array, ""], message: Array) -> tuple[Array, Yield]:
        if keep:
            scores, block = first.per_block[index], lanes.read(index)[0]
        else:
            filter = lanes.forward(index, first.entered[index])[0]
            scores, block = filter.log_probs, filter.block
        if key is not None:
            within = index * plan.layout.steps + jnp.arange(plan.layout.steps)
            times = within[:, None] + plan.layout.first_steps()[None]
            scores += _gumbel(key, times.ravel().astype(jnp.uint32) + offset, scores)
        swept = lanes.backward(choice, block, scores, message)
        back = None
        if lanes.chunk:
            state, here = block.pick(ENTRY, swept.totals)
            back = jnp.where(here & (jnp.arange(len(scores)) != state), -jnp.inf, 0 * state)
        return swept.leaving, Yield(back, swept.totals.astype(jnp.int32))

    # A splice of two paths is no path, so if no other plan follows, the seams are always mended.
    repair = plan.repair if plan.repair.rounds > 1 else Repair(rounds=2**30, patient=True)
    second = lanes.run_backward(first, visit, choice, repair)
    return _after(found, second, _sum_blocks(second.per_block))


def across_devices(found: Pass) -> Pass:
    """One device's findings, with the sums and the flags taken over the whole mesh."""
    underflow = total(found.underflow.astype(jnp.int32)) > 0
    added = "log_likelihood", "sums", "handed_on", "handed_back"
    return found._replace(underflow=underflow, **total({x: getattr(found, x) for x in added}))


def _after(forward: Pass, backward: Run, handed_back: Array | None) -> Pass:
    error = jnp.maximum(forward.seam_error, backward.seam_error)
    return forward._replace(per_step=backward.per_step, seam_error=error, handed_back=handed_back)


def _sum_blocks(per_block: PyTree) -> PyTree:
    def is_sparse(node: Any) -> bool:
        return isinstance(node, Sparse)

    sums = jax.tree.map(lambda x: jnp.sum(x, 0), per_block)
    return jax.tree.map(lambda x: x.to_dense() if is_sparse(x) else x, sums, is_leaf=is_sparse)


def _gumbel(key: PRNGKeyArray, time: Int[Array, " T"], like: Float[Array, "K T"]) -> Array:
    """Noise keyed by the step, so that a draw does not depend on the layout."""
    seed, states = jax.random.bits(key, (2,), jnp.uint32), jnp.arange(len(like), dtype=jnp.uint32)
    high, low = threefry((seed[0], seed[1]), (time[None], states[:, None]))
    # A rare state wins only where the uniform is tiny, so its small values take all 64 bits.
    uniform = (high.astype(like.dtype) + (low.astype(like.dtype) + 0.5) * 2.0**-32) * 2.0**-32
    return -jnp.log(-jnp.log1p(-jnp.minimum(uniform, 1 - jnp.finfo(like.dtype).epsneg)))
