"""The gradient of the log-likelihood. By Fisher's identity it is an expectation over the path."""

import dataclasses
from typing import ClassVar

import equinox as eqx
import jax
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
    """Its sums are the gradient by some of the potentials, and its rows that by some of the data.

    Attributes:
        leaves: whether each leaf of the potentials is among them.
        rows: the names of that data.
    """

    leaves: tuple[bool, ...] = dataclasses.field(metadata={"static": True})
    rows: tuple[str, ...] = dataclasses.field(metadata={"static": True})

    def counted(self, block: Block) -> AbstractStructure:
        return block.lanes.potentials.differentiated(block.columns)[1]

    def summarise(
        self, block: Block, probs: Float[Array, "K T"], counts: AbstractStructure | None
    ) -> Outputs:
        assert counts is not None
        whole = block.lanes.potentials
        wanted, rest = eqx.partition(whole, jax.tree.structure(whole).unflatten(self.leaves))

        def terms(wanted: AbstractPotentials, moved: Columns) -> tuple:
            potentials, columns = eqx.combine(wanted, rest), block.columns | moved
            weights = potentials.differentiated(columns)[0].floats()
            return potentials.log_initial(columns), weights, potentials.log_likelihoods(columns)

        _, pull_back = jax.vjp(terms, wanted, {name: block.columns[name] for name in self.rows})
        return Outputs(*pull_back((first_counts(block, probs), counts.floats(), probs)))


@record
class FirstHalf(Gradient):
    """The forward pass of a gradient, whose backward pass must wait for the sequences' weights."""

    pauses: ClassVar[bool] = True


def first_counts(block: Block, probs: Float[Array, "K T"]) -> Float[Array, "K #T"]:
    """The laws of the sequences' first states, added up unless the initial law varies."""
    first = block.first.astype(probs.dtype)
    if block.lanes.potentials.initial_varies:
        return probs * first[None]
    return einsum("kt,t->k", probs, first)[:, None]
