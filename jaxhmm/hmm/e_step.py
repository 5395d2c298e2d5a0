"""The E-step: what EM needs of the posterior, summed over the steps."""

from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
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
        transition, early = counts.floats(), model.varies or model.initial._reads_inputs
        if model.varies:
            inputs = model.transition_inputs(columns)
            transition = model.transition.statistics(counts, inputs)
            if model.initial._stationary:
                transition = model.transition._with_start(transition, first, inputs)
        chain = (first, counts) if early else (None, None)
        newton = self.newton and self.newton.statistics(model, columns, *chain, probs)
        first = first.sum(1)
        return Outputs(Counts(first, first + arrivals, departures, transition, emission, newton))

    def finish(self, lanes: Lanes, sums: Counts) -> Counts:
        """A chain that is the same at every step is differentiated once, for all of its counts."""
        model, newton = cast(Potentials, lanes.potentials), sums.newton
        if model.varies:
            return sums
        if self.newton and not model.initial._reads_inputs:
            columns = lanes.columns | {"y": jnp.zeros((1, 1), lanes.dtype)}
            chain = self.newton.statistics(model, columns, sums.first, sums.transition, None)
            newton = jax.tree.map(jnp.add, newton, chain) if newton and chain else newton or chain
        statistics = model.transition.statistics(sums.transition, None)
        return sums._replace(transition=statistics, newton=newton)
