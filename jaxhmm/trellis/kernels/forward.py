"""The forward pass: the filter, and with it the log-likelihood."""

import dataclasses
import functools
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PyTree

from jaxhmm.core.batching import anywhere
from jaxhmm.core.records import record
from jaxhmm.core.types import constant
from jaxhmm.runtime import reductions
from jaxhmm.runtime.fusion import select
from jaxhmm.trellis.kernels import recursion, stays
from jaxhmm.trellis.kernels.blocks import Block, Lanes
from jaxhmm.trellis.kernels.recursion import Recursion
from jaxhmm.trellis.kernels.seams import Outputs, Pass, run_lanes
from jaxhmm.trellis.kernels.semirings import LOG, MAX_PLUS, SCALED, AbstractSemiring
from jaxhmm.trellis.kernels.structures import Message
from jaxhmm.trellis.kernels.sweep import count_steps, exact_sweep, scaled_sweep


class Filter(NamedTuple):
    """A block after the forward sweep.

    Attributes:
        leaving: the log filter at the last step of each lane.
        log_totals: log p(y_t | y_0, ..., y_{t-1}), less the step's largest log-likelihood.
        laws: what the algorithm reads from the sweep.
        scaled: whether the sweep was in plain numbers.
        outgrown: for a semi-Markov chain, the steps at which stays beyond its ages may matter.
    """

    leaving: Message
    log_totals: Float[Array, " T"]
    laws: PyTree
    scaled: Bool[Array, ""]
    outgrown: Bool[Array, " T"] | None = None


@record
class Forward:
    """The algorithm that finds the log-likelihood. All others extend it."""

    # The semiring that cannot fail, and what the forward sweep records of each step.
    semiring: ClassVar[AbstractSemiring] = LOG
    records: ClassVar[tuple[str, ...]] = ()
    two_way: ClassVar[bool] = False
    # Whether to stop between the two passes.
    pauses: ClassVar[bool] = False
    may_scale: ClassVar[bool] = True

    def read(self, block: Block, semiring: AbstractSemiring, recorded: dict[str, Array]) -> PyTree:
        """What to take from a sweep. It is compiled for each semiring, so it should be small."""
        return ()

    def report(self, block: Block, filter: Filter) -> Outputs:
        """What a block leaves behind."""
        return Outputs()

    def one_way(self) -> "Forward":
        """The algorithm that stops after this one's forward pass."""
        return self


@record
class BestScore(Forward):
    """The log-probability of the likeliest path."""

    semiring: ClassVar[AbstractSemiring] = MAX_PLUS
    may_scale: ClassVar[bool] = False


def forward_pass(algorithm: Forward, lanes: Lanes, each_step: bool) -> Pass:
    """Its sums are (the log-likelihood, the algorithm's, the outgrown steps).

    Its rows are (the log-likelihood's terms if `each_step`, the algorithm's).
    """

    def visit(block: Block, message: Message) -> tuple[Message, Outputs]:
        filter = filter_block(algorithm, block, message)
        terms = filter.log_totals + block.scores[1]
        if (scale := lanes.potentials.log_scale(block.columns, block.first)) is not None:
            terms += scale
        if algorithm.semiring == MAX_PLUS and reductions.may_drop_nan(block.scores[0]):
            # A sum does not drop it.
            terms += 0 * reductions.total(
                jax.lax.max(block.weights(MAX_PLUS), -terms.dtype.type(1))
            )
        if (weight := block.columns.get("weight")) is not None:
            terms = select(weight[0] == 0, 0, terms) * weight[0]
        terms = select(block.uncounted, 0, terms)
        sums, per_step, kept = algorithm.report(block, filter)
        outgrown = None
        if filter.outgrown is not None:
            outgrown = jnp.sum(filter.outgrown & ~block.uncounted, dtype=terms.dtype)
        return filter.leaving, Outputs(
            (jnp.sum(terms), sums, outgrown), (terms if each_step else None, per_step), kept
        )

    size, dtype = lanes.message_size, lanes.dtype
    level = 0 if algorithm.semiring == MAX_PLUS else -np.log(size)
    guess = np.full((size, lanes.layout.lanes), level, dtype)
    if lanes.plan.repair.exchange:
        # Uneven guesses cannot be right by symmetry, so seams close only if the chain forgets.
        guess -= np.outer(np.arange(size) % 5, 1 + np.arange(lanes.layout.lanes) % 3) / 16
    # A first step ignores its message. XLA would spend a kernel on filling an even one.
    ignored = constant(level - np.arange(size) % 2 / 16, dtype)
    entry = ignored if lanes.steps.entry is None else lanes.steps.entry
    return run_lanes(visit, lanes, constant(guess), entry, finite=algorithm.two_way)


def filter_block(algorithm: Forward, block: Block, message: Message) -> Filter:
    """The filter in plain numbers if they prove exact, and otherwise in logarithms."""
    plan, (scores, top) = block.lanes.plan, block.scores
    block.prepare()
    if plan.ages:
        each_step = "predicted" in algorithm.records and not algorithm.two_way
        leaving, recorded, trace, outgrown = stays.forward(
            block, algorithm.semiring, message, each_step
        )
        laws = (
            trace if algorithm.two_way else algorithm.read(block, LOG, recorded | trace._asdict())
        )
        checked = plan.ages.counts[0] < plan.ages.enough
        return Filter(
            leaving, recorded["total"], laws, constant(False), outgrown if checked else None
        )

    def sweep(semiring: AbstractSemiring, serial: bool) -> Filter:
        initial, records = semiring.from_log(block.log_initial), ("total", *algorithm.records)
        terms = Recursion(semiring, block.weights(semiring), None, initial, reverse=False)
        last, recorded = recursion.run(terms, block, serial, message, records)
        if last.predicted is None:
            leaving = semiring.divide(last.message, last.total[None])
        else:
            # The last likelihoods may have underflowed, and the next block may need them.
            width = len(last.total)
            start = (count_steps(block) - 1) * width
            logs = jax.lax.dynamic_slice_in_dim(scores - top[None], start, width, 1)
            logs = select(block.in_turn, logs[:, -1:], logs) if serial else logs
            leaving = SCALED.to_log(SCALED.divide(last.predicted, last.total[None])) + logs
        laws = algorithm.read(block, semiring, recorded)
        return Filter(
            leaving, semiring.to_log(recorded["total"]), laws, constant(semiring == SCALED)
        )

    def exactly() -> Filter:
        return exact_sweep(block, functools.partial(sweep, algorithm.semiring))

    if not plan.scaled:
        return exactly()
    fast = scaled_sweep(block, functools.partial(sweep, SCALED))
    if not plan.fallback:
        return fast
    failed = anywhere(jnp.isnan(jnp.sum(fast.log_totals)))
    return jax.lax.cond(
        failed if plan.scaled_in_turn else failed | block.in_turn, exactly, lambda: fast
    )


@record
class Filtering(Forward):
    """P(x_t | y_0, ..., y_t) at each step, and the logarithms that a filter resumes from.

    Those are its sum for the last step of all, or with `all_logs` further rows for every step.
    """

    all_logs: bool = dataclasses.field(default=False, metadata={"static": True})
    records: ClassVar[tuple[str, ...]] = ("predicted",)

    def read(self, block: Block, semiring: AbstractSemiring, recorded: dict[str, Array]) -> PyTree:
        ratios = semiring.divide(recorded["predicted"], recorded["total"][None])
        probs = semiring.times(ratios, block.weights(semiring))
        log_filter = semiring.to_log(ratios) + block.weights(LOG)
        if self.all_logs:
            return semiring.to_probability(probs), log_filter
        is_last = (block.times == block.lanes.steps.size - 1) & ~block.uncounted
        index = block.column_of(block.lanes.steps.size - 1)
        last = jax.lax.dynamic_index_in_dim(select(~is_last[None], 0, log_filter), index, 1, False)
        return semiring.to_probability(probs), last

    def report(self, block: Block, filter: Filter) -> Outputs:
        probs, logs = filter.laws
        return Outputs(per_step=(probs, logs)) if self.all_logs else Outputs(logs, (probs,))


@record
class StayFiltering(Forward):
    """The same for a semi-Markov chain. Its further rows are those that `previous=` needs."""

    records: ClassVar[tuple[str, ...]] = ("predicted",)

    def read(self, block: Block, semiring: AbstractSemiring, recorded: dict[str, Array]) -> PyTree:
        growth = recorded["growth"]
        return jnp.exp(recorded["predicted"] + growth), recorded["entering"], growth

    def report(self, block: Block, filter: Filter) -> Outputs:
        return Outputs(per_step=filter.laws)
