"""The gradient of the log-likelihood. By Fisher's identity it is an expectation over the path."""

import dataclasses

import equinox as eqx
from jaxtyping import Array, Float

from jaxhmm.core.linalg import einsum
from jaxhmm.core.records import record
from jaxhmm.trellis.kernels.blocks import Block
from jaxhmm.trellis.kernels.forward_backward import AbstractPosterior
from jaxhmm.trellis.kernels.potentials import AbstractPotentials, Columns
from jaxhmm.trellis.kernels.seams import Outputs
from jaxhmm.trellis.kernels.structures import AbstractStructure


@record
class Gradient(AbstractPosterior):
    """Its sums are the gradient by the potentials, and its rows those by the `wanted` data."""

    wanted: tuple[str, ...] = dataclasses.field(default=(), metadata={"static": True})

    def counted(self, block: Block) -> AbstractStructure:
        return block.lanes.potentials.differentiated(block.columns)[1]

    def summarise(
        self, block: Block, probs: Float[Array, "K T"], counts: AbstractStructure | None
    ) -> Outputs:
        def terms(potentials: AbstractPotentials, moved: Columns) -> tuple:
            columns = block.columns | moved
            weights = potentials.differentiated(columns)[0]
            return potentials.log_initial(), weights, potentials.log_likelihoods(columns)

        moved = {name: block.columns[name] for name in self.wanted}
        _, pull_back = eqx.filter_vjp(terms, block.lanes.potentials, moved)
        return Outputs(*pull_back((first_counts(block, probs), counts, probs)))


def first_counts(block: Block, probs: Float[Array, "K T"]) -> Float[Array, " K"]:
    """The sum of the laws of the sequences' first states."""
    return einsum("kt,t->k", probs, block.first.astype(probs.dtype))
