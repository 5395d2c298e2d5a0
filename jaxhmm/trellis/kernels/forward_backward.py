"""Smoothing, by the backward recursion of Rauch, Tung and Striebel.

    P(x_{t-1} = i | y) = filter_{t-1}(i) · Σ_j P(i, j) · P(x_t = j | y) / predicted_t(j)

Its messages are probabilities, so it is exact in plain numbers wherever the forward pass was.
"""

import abc
import dataclasses
import functools
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree

from jaxhmm.core.records import record
from jaxhmm.core.types import constant
from jaxhmm.runtime.fusion import select
from jaxhmm.trellis.kernels import recursion, stays_backward
from jaxhmm.trellis.kernels.backward import AbstractTwoWay
from jaxhmm.trellis.kernels.blocks import Block, Flag, Lanes
from jaxhmm.trellis.kernels.recursion import Recursion
from jaxhmm.trellis.kernels.seams import Outputs
from jaxhmm.trellis.kernels.semirings import LOG, SCALED, AbstractSemiring
from jaxhmm.trellis.kernels.structures import AbstractStructure, Message, Pairs, Varying
from jaxhmm.trellis.kernels.sweep import exact_sweep, in_order, scaled_sweep


class AbstractPosterior(AbstractTwoWay):
    """An algorithm that reads the smoothed laws of the states, and perhaps of their pairs."""

    records: ClassVar[tuple[str, ...]] = ("entering", "predicted")
    # Whether it adds up the steps, which then need their weights.
    sums: ClassVar[bool] = True

    def counted(self, block: Block) -> AbstractStructure | None:
        """The transitions whose expected counts are wanted, if any."""
        return block.transitions

    @abc.abstractmethod
    def summarise(
        self, block: Block, probs: Float[Array, "K T"], counts: AbstractStructure | None
    ) -> Outputs:
        """What a block leaves behind. Both are weighted, and zero at steps that do not count."""

    def revisit(
        self, block: Block, laws: PyTree, scaled: Flag, message: Message
    ) -> tuple[Message, Outputs]:
        weight = (~block.uncounted).astype(message.dtype)
        for name in sorted({"weight", "factor"} & block.columns.keys()):
            weight = select(block.uncounted, 0, weight * block.columns[name][0])
        if block.lanes.plan.ages:
            found = stays_backward.smooth(block, laws, message, weight, self.counted(block))
        else:
            found = _smooth(block, laws, scaled, message, weight, self.counted(block))
        leaving, probs, counts = found
        return leaving, self.summarise(block, probs * weight[None] if self.sums else probs, counts)


def _smooth(
    block: Block,
    laws: dict[str, Array],
    scaled: Flag,
    message: Message,
    weight: Float[Array, " T"],
    counted: AbstractStructure | None,
) -> tuple[Message, Float[Array, "K T"], AbstractStructure | None]:
    """The leaving log message, the smoothed laws, and the expected counts in the form `counted`."""
    plan, before, predicted = block.lanes.plan, laws["entering"], laws["predicted"]

    def sweep(semiring: AbstractSemiring, serial: bool) -> tuple:
        ones = constant(np.full((len(before), 1), semiring.one), before.dtype)
        terms = Recursion(semiring, before, predicted, ones, True, normalise=False)
        last, recorded = recursion.run(terms, block, serial, message, ("entering",))
        # Rounding has moved the totals a little, and it is cheaper to restore them all at once.
        probs, counts = semiring.to_probability(recorded["entering"]), None
        totals = SCALED.add(probs)
        totals = select(totals == 0, 1, totals)
        if counted is not None:
            ratio = semiring.divide(recorded["entering"], predicted)
            ratio = select(block.first[None], semiring.zero, ratio)
            counts = counted.counts(Pairs(semiring, before, ratio, weight / totals))
        leaving = semiring.divide(last.message, semiring.add(last.message)[None])
        return semiring.to_log(leaving), probs / totals[None], counts

    def exactly() -> tuple:
        return exact_sweep(block, functools.partial(sweep, LOG))

    def fast() -> tuple:
        return scaled_sweep(block, functools.partial(sweep, SCALED))

    if plan.scaled and plan.fallback:
        return jax.lax.cond(scaled, fast, exactly)
    return fast() if plan.scaled else exactly()


@record
class Smoothing(AbstractPosterior):
    """P(x_t = k | y) at each step, and with `pairs` P(x_{t-1} = i, x_t = j | y) too."""

    pairs: bool = dataclasses.field(metadata={"static": True})
    sums: ClassVar[bool] = False

    def counted(self, block: Block) -> AbstractStructure | None:
        return Varying(block.transitions.dense()) if self.pairs else None

    def summarise(
        self, block: Block, probs: Float[Array, "K T"], counts: AbstractStructure | None
    ) -> Outputs:
        return Outputs(per_step=(probs, counts and counts.dense()))


@record
class BackwardMessages(AbstractTwoWay):
    """log p(y_{t+1}, ... | x_t = k) − log p(y_{t+1}, ... | y_0, ..., y_t), by Rabiner's recursion.

    Smoothing cannot give these for a state that the filter rules out.
    """

    records: ClassVar[tuple[str, ...]] = ("predicted",)
    may_scale: ClassVar[bool] = False

    def read(self, block: Block, semiring: AbstractSemiring, recorded: dict[str, Array]) -> PyTree:
        return LOG.divide(recorded["predicted"] + block.weights(LOG), recorded["total"][None])

    def ending(self, lanes: Lanes, log_filter: Float[Array, " K"]) -> Float[Array, " K"]:
        return jnp.zeros_like(log_filter)

    def revisit(
        self, block: Block, laws: PyTree, scaled: Flag, message: Message
    ) -> tuple[Message, Outputs]:
        zeros, divisors = jnp.zeros_like(laws), -block.weights(LOG)
        terms = Recursion(LOG, zeros, divisors, zeros[:, :1], reverse=True)

        def sweep(serial: bool) -> tuple[Message, Float[Array, "K T"]]:
            last, recorded = recursion.run(terms, block, serial, message, ("entering",))
            return LOG.divide(last.message, last.total[None]), recorded["entering"]

        leaving, backward = in_order(block, sweep)
        return leaving, Outputs(per_step=LOG.divide(backward, LOG.add(laws + backward)[None]))
