"""The algorithms: a forward sweep, then perhaps a backward one, on any layout."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, PyTree

from jaxhmm.core.devices import total
from jaxhmm.trellis.arithmetic import AbstractArithmetic, Choice, Logs, Moves, Scaled
from jaxhmm.trellis.block import Block, Filter, Posterior, Sparse
from jaxhmm.trellis.layout import Layout
from jaxhmm.trellis.problem import BLANK, ENTRY, FIRST, LAST, AbstractScores
from jaxhmm.trellis.seams import Repair, Run, Yield, run_lanes
from jaxhmm.trellis.sweep import Recursion, Swept, sweep_associatively, sweep_in_turn

# Beyond this many scores, Viterbi computes each block's again on the way back.
_MOST_SCORES_KEPT = 2**24


@dataclass(frozen=True)
class Plan:
    """One way to run an algorithm."""

    layout: Layout
    arithmetic: AbstractArithmetic
    repair: Repair = Repair()
    associative: bool = False


class Pass(NamedTuple):
    """What an algorithm finds: each step's log-likelihood, sums over steps, and rows for steps.

    `handed_back` is the `exit` message for the data before the `entry` step, if there is one.
    """

    log_increments: Float[Array, " N"]
    sums: PyTree
    per_step: PyTree
    seam_error: Float[Array, ""]
    underflow: Bool[Array, ""]
    handed_back: Float[Array, " K"] | None = None


class Lanes:
    """A model and its data, laid out by a plan."""

    def __init__(
        self, model: AbstractScores, data: dict, entry: Array | None, exit: Array | None, plan: Plan
    ) -> None:
        self.model, self.exit, self.plan, self.resumed = model, exit, plan, entry is not None
        self.data = jax.tree.map(plan.layout.split, data)
        self.restart = plan.arithmetic.from_log(model.log_initial)
        self.entry = self.restart if entry is None else plan.arithmetic.from_log(entry)
        self._constant_moves = functools.cache(self._moves)
        if not model.varies:
            # Prepared here, outside the loops. XLA drops those that go unused.
            for arithmetic, reverse in ((plan.arithmetic, 0), (plan.arithmetic, 1), (Choice(), 1)):
                self._constant_moves(arithmetic, bool(reverse))

    def read(self, index: Int[Array, ""]) -> tuple[Block, dict]:
        data = self.plan.layout.read(self.data, index)
        marks, columns = data["marks"][0], data["rows"]
        missing = jnp.where((marks & BLANK != 0)[None], jnp.nan, columns["y"])
        return Block(self.model, columns | {"y": missing}, marks, self.exit), data

    def forward(self, index: Int[Array, ""], message: Array) -> tuple[Filter, Array]:
        """The filter over one block, and the message that leaves it."""
        block, data = self.read(index)
        arithmetic = self.plan.arithmetic
        weights = arithmetic.from_log(block.log_weights[0])
        moves = self.moves(arithmetic, False, data.get("next_rows"))
        recursion = Recursion(arithmetic, weights, moves, block.marked(LAST), self.restart, False)
        messages, totals, leaving = self.sweep(recursion, message)
        return Filter(block, arithmetic, weights, messages, totals), leaving

    def backward(
        self, arithmetic: AbstractArithmetic, block: Block, weights: Array, message: Array
    ) -> Swept:
        moves = self.moves(arithmetic, True, block.columns)
        ones = jnp.full_like(self.restart, arithmetic.one)
        recursion = Recursion(arithmetic, weights, moves, block.marked(FIRST), ones, True)
        return self.sweep(recursion, message)

    def sweep(self, recursion: Recursion, message: Array) -> Swept:
        return (sweep_associatively if self.plan.associative else sweep_in_turn)(recursion, message)

    def moves(self, arithmetic: AbstractArithmetic, reverse: bool, columns: Any) -> Moves:
        if self.model.varies:
            return self._moves(arithmetic, reverse, columns)
        return self._constant_moves(arithmetic, reverse)

    def run_forward(self, report: Callable[[Filter], Yield]) -> tuple[Run, Float[Array, " N"]]:
        def visit(index: Int[Array, ""], message: Array) -> tuple[Array, Yield]:
            filter, leaving = self.forward(index, message)
            per_block, per_step = report(filter)
            return leaving, Yield(per_block, (filter.log_increments, per_step))

        plan = self.plan
        run = run_lanes(visit, self.entry, plan.layout, plan.repair, plan.arithmetic, False)
        return run._replace(per_step=run.per_step[1]), run.per_step[0]

    def run_backward(self, visit: Callable, arithmetic: AbstractArithmetic, repair: Repair) -> Run:
        ones = jnp.full_like(self.restart, arithmetic.one)
        return run_lanes(visit, ones, self.plan.layout, repair, arithmetic, True)

    def _moves(self, arithmetic: AbstractArithmetic, reverse: bool, columns: Any = None) -> Moves:
        matrix = self.model.log_transition(columns or {})
        support = None if self.plan.associative else self.model.support
        if reverse:
            matrix, support = jnp.swapaxes(matrix, 0, 1), None if support is None else support.T
        return arithmetic.moves(matrix, support)


def filter_pass(lanes: Lanes, report: Callable[[Filter], Yield]) -> Pass:
    """One forward sweep. `report` says what to sum over the blocks, and what to keep of a step."""
    run, increments = lanes.run_forward(report)
    return Pass(
        increments, _sum_blocks(run.per_block), run.per_step, run.seam_error, jnp.array(False)
    )


def posterior_pass(lanes: Lanes, report: Callable[[Posterior], Yield]) -> Pass:
    """Forward, then backward. The filter is computed twice, which is cheaper than storing it."""
    layout, arithmetic = lanes.plan.layout, lanes.plan.arithmetic
    assert isinstance(arithmetic, Scaled | Logs)
    first, increments = lanes.run_forward(lambda filter: Yield(filter.law[:, -layout.lanes :], ()))
    wrapped = layout.pass_on(first.per_block[-1], lanes.entry, reverse=False)
    edges = jnp.concatenate([wrapped[None], first.per_block[:-1]])

    def visit(index: Int[Array, ""], message: Array) -> tuple[Array, Yield]:
        filter = lanes.forward(index, first.entered[index])[0]
        swept = lanes.backward(arithmetic, filter.block, filter.weights, message)
        weights = filter.block.columns.get("weight", jnp.ones((1, 1), message.dtype))[0]
        posterior = Posterior(filter, arithmetic, swept.messages, edges[index], weights)
        sums, per_step = report(posterior)
        back = filter.block.pick(ENTRY, posterior.log_backward) if lanes.resumed else None
        return swept.leaving, Yield(((sums, back), posterior.check), per_step)

    second = lanes.run_backward(visit, arithmetic, lanes.plan.repair)
    (sums, back), checks = _sum_blocks(second.per_block[0]), second.per_block[1]
    error = jnp.maximum(first.seam_error, second.seam_error)
    return Pass(increments, sums, second.per_step, error, jnp.isnan(checks).any(), back)


def path_pass(lanes: Lanes, key: PRNGKeyArray | None) -> Pass:
    """Forward, then back along one path: the best, or with `key` a draw from the posterior."""
    plan, choice = lanes.plan, Choice()
    keep = plan.layout.size * lanes.model.num_states <= _MOST_SCORES_KEPT or plan.layout.blocks == 1
    first, increments = lanes.run_forward(
        lambda filter: Yield(filter.log_probs if keep else (), ())
    )

    def visit(index: Int[Array, ""], message: Array) -> tuple[Array, Yield]:
        if keep:
            scores, block = first.per_block[index], lanes.read(index)[0]
        else:
            filter = lanes.forward(index, first.entered[index])[0]
            scores, block = filter.log_probs, filter.block
        if key is not None:
            within = index * plan.layout.steps + jnp.arange(plan.layout.steps)
            times = within[:, None] + plan.layout.first_steps()[None]
            scores += _gumbel(key, times.ravel(), scores)
        swept = lanes.backward(choice, block, scores, message)
        taken = jnp.where(jnp.arange(len(scores))[:, None] == swept.totals[None], 0, -jnp.inf)
        back = block.pick(ENTRY, taken.astype(scores.dtype)) if lanes.resumed else None
        return swept.leaving, Yield(back, swept.totals.astype(jnp.int32))

    # A splice of two paths is no path, so if no other plan follows, the seams are always mended.
    repair = plan.repair if plan.repair.rounds > 1 else Repair(rounds=2**30, patient=True)
    second = lanes.run_backward(visit, choice, repair)
    error = jnp.maximum(first.seam_error, second.seam_error)
    return Pass(
        increments, (), second.per_step, error, jnp.array(False), _sum_blocks(second.per_block)
    )


def across_devices(found: Pass) -> Pass:
    """One device's findings, with the sums and the flags taken over the whole mesh."""
    underflow = total(found.underflow.astype(jnp.int32)) > 0
    sums, back = total((found.sums, found.handed_back))
    return found._replace(sums=sums, underflow=underflow, handed_back=back)


def _sum_blocks(per_block: PyTree) -> PyTree:
    def is_sparse(node: Any) -> bool:
        return isinstance(node, Sparse)

    sums = jax.tree.map(lambda x: jnp.sum(x, 0), per_block)
    return jax.tree.map(lambda x: x.to_dense() if is_sparse(x) else x, sums, is_leaf=is_sparse)


def _gumbel(key: PRNGKeyArray, time: Int[Array, " T"], like: Float[Array, "K T"]) -> Array:
    """Noise keyed by the step, so that a draw does not depend on the layout."""

    def draw(step: Int[Array, ""]) -> Float[Array, " K"]:
        return jax.random.gumbel(
            jax.random.fold_in(key, step), like.shape[:1], like.dtype, mode="high"
        )

    return jax.vmap(draw, out_axes=1)(time)
