"""The forward pass: the filter, and with it the log-likelihood."""

from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PyTree

from jaxhmm.core.batching import anywhere
from jaxhmm.core.logspace import finite_or_zero
from jaxhmm.core.records import record
from jaxhmm.trellis.kernels import recursion
from jaxhmm.trellis.kernels.blocks import Block, Lanes
from jaxhmm.trellis.kernels.recursion import Recursion
from jaxhmm.trellis.kernels.seams import Outputs, Pass, run_lanes
from jaxhmm.trellis.kernels.semirings import LOG, MAX_PLUS, SCALED, AbstractSemiring
from jaxhmm.trellis.kernels.structures import Message
from jaxhmm.trellis.kernels.sweep import column, count_steps, in_order


class Filter(NamedTuple):
    """A block after the forward sweep.

    Attributes:
        leaving: the log filter at the last step of each lane.
        log_totals: log p(y_t | y_0, ..., y_{t-1}), less the step's largest log-likelihood.
        laws: what the algorithm reads from the sweep.
        scaled: whether the sweep was in plain numbers.
    """

    leaving: Message
    log_totals: Float[Array, " T"]
    laws: PyTree
    scaled: Bool[Array, ""]


@record
class Forward:
    """The algorithm that finds the log-likelihood. All others extend it."""

    # The semiring that cannot fail, and what the forward sweep records of each step.
    semiring: ClassVar[AbstractSemiring] = LOG
    records: ClassVar[tuple[str, ...]] = ()
    two_way: ClassVar[bool] = False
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
    """Its sums are (the log-likelihood, the algorithm's), and so are its rows if `each_step`."""

    def visit(block: Block, message: Message) -> tuple[Message, Outputs]:
        filter = filter_block(algorithm, block, message)
        terms = jnp.where(block.counted, filter.log_totals + block.log_likelihoods[1], 0)
        sums, per_step, kept = algorithm.report(block, filter)
        return filter.leaving, Outputs(
            (jnp.sum(terms), sums), (terms if each_step else None, per_step), kept
        )

    size, dtype = len(lanes.log_initial), lanes.log_initial.dtype
    level = 0 if algorithm.semiring == MAX_PLUS else -np.log(size)
    guess = np.full((size, lanes.layout.lanes), level, dtype)
    if lanes.plan.repair.exchange:
        # Uneven guesses cannot be right by symmetry, so seams close only if the chain forgets.
        guess -= np.outer(np.arange(size) % 5, 1 + np.arange(lanes.layout.lanes) % 3) / 16
    entry = np.full(size, level, dtype) if lanes.steps.entry is None else lanes.steps.entry
    return run_lanes(visit, lanes, guess, entry, finite=algorithm.two_way)


def filter_block(algorithm: Forward, block: Block, message: Message) -> Filter:
    """The filter in plain numbers if they prove exact, and otherwise in logarithms."""
    plan, log_likelihoods = block.lanes.plan, block.log_likelihoods[0]
    block.prepare()

    def sweep(semiring: AbstractSemiring, in_turn: bool) -> Filter:
        weights, initial = map(semiring.from_log, (log_likelihoods, block.lanes.log_initial))
        terms = Recursion(semiring, weights, None, initial, reverse=False)
        last, recorded = recursion.run(
            terms, block, in_turn, message, ("total", *algorithm.records)
        )
        if semiring == SCALED:
            # The last likelihoods may have underflowed, and the next block may need them.
            start = column(block, in_turn, count_steps(block, in_turn) - 1)
            logs = jax.lax.dynamic_slice_in_dim(log_likelihoods, start, len(last.total), 1)
            leaving = jnp.log(last.predicted / last.total[None]) + logs
        else:
            leaving = last.message - finite_or_zero(last.total)[None]
        laws = algorithm.read(block, semiring, recorded)
        log_totals, scaled = semiring.to_log(recorded["total"]), jnp.array(semiring == SCALED)
        return Filter(jnp.broadcast_to(leaving, message.shape), log_totals, laws, scaled)

    def exactly() -> Filter:
        return in_order(block, lambda in_turn: sweep(algorithm.semiring, in_turn))

    if not plan.scaled:
        return exactly()
    if plan.scaled_in_turn:
        fast, misordered = in_order(block, lambda in_turn: sweep(SCALED, in_turn)), False
    else:
        fast, misordered = sweep(SCALED, False), block.in_turn
    return jax.lax.cond(anywhere(jnp.isnan(fast.log_totals)) | misordered, exactly, lambda: fast)


@record
class Filtering(Forward):
    """P(x_t | y_0, ..., y_t) at each step. Its sum is the log filter at the last step of all."""

    records: ClassVar[tuple[str, ...]] = ("predicted",)

    def read(self, block: Block, semiring: AbstractSemiring, recorded: dict[str, Array]) -> PyTree:
        ratios = semiring.divide(recorded["predicted"], recorded["total"][None])
        probs = semiring.times(ratios, semiring.from_log(block.log_likelihoods[0]))
        is_last = (block.times == block.lanes.steps.size - 1) & block.counted
        index = jnp.argmax(is_last)
        last = semiring.to_log(ratios[:, index]) + block.log_likelihoods[0][:, index]
        return semiring.to_probability(probs), jnp.where(is_last[index], last, 0)

    def report(self, block: Block, filter: Filter) -> Outputs:
        probs, last = filter.laws
        return Outputs(last, probs)
