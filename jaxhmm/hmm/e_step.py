"""The E-step: what EM needs of the posterior, summed over the steps."""

from typing import NamedTuple, cast

from jaxtyping import Array, Float, PyTree

from jaxhmm.core.records import record
from jaxhmm.hmm.generalised import NewtonStep
from jaxhmm.hmm.potentials import Potentials
from jaxhmm.trellis.kernels.blocks import Block, Lanes
from jaxhmm.trellis.kernels.forward_backward import AbstractPosterior
from jaxhmm.trellis.kernels.gradient import first_counts
from jaxhmm.trellis.kernels.seams import Outputs
from jaxhmm.trellis.kernels.structures import AbstractStructure


class Counts(NamedTuple):
    """Each state's expected starts, visits and departures, and each part's own statistics."""

    first: Float[Array, " K"]
    visits: Float[Array, " K"]
    departures: Float[Array, " K"]
    transition: PyTree
    emission: PyTree
    newton: PyTree = None


@record
class EStep(AbstractPosterior):
    """Its sums are `Counts`."""

    newton: NewtonStep | None

    def summarise(
        self, block: Block, probs: Float[Array, "K T"], counts: AbstractStructure | None
    ) -> Outputs:
        model, columns = cast(Potentials, block.lanes.potentials), block.columns
        assert counts is not None
        first, (departures, arrivals) = first_counts(block, probs), counts.margins()
        emission = model.emission.statistics(columns["y"], probs, columns.get("inputs"))
        newton = self.newton and self.newton.statistics(model, columns, first, counts, probs)
        transition, first = counts.floats(), first.sum(1)
        if model.varies:
            transition = model.transition.statistics(counts, model.transition_inputs(columns))
        return Outputs(Counts(first, first + arrivals, departures, transition, emission, newton))

    def finish(self, lanes: Lanes, sums: Counts) -> Counts:
        """A constant transition finds its statistics once, from all of its counts."""
        model = cast(Potentials, lanes.potentials)
        if model.varies:
            return sums
        return sums._replace(transition=model.transition.statistics(sums.transition, None))
