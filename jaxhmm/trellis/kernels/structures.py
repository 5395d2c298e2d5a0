"""How a chain's transitions are stored, and how a message is multiplied by them.

A structure's floats are its weights. A model gives them as logarithms, and expected counts come
back in a structure of the same form.
"""

import abc
from collections.abc import Callable
from typing import NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxhmm.core.linalg import einsum
from jaxhmm.core.records import record
from jaxhmm.runtime import reductions
from jaxhmm.trellis.kernels.semirings import LOG, SCALED, AbstractSemiring

Message = Float[Array, "K L"]
# Up to so many states, the pairs of a whole block fit in the cache.
_FEW_STATES = 8


class Pairs(NamedTuple):
    """P(x_{t-1} = i, x_t = j | y) = before[i, t] · transition[i, j] · ratio[j, t], in `semiring`.

    `before` is the filter of the step before, and `ratio` the smoothed law over the predicted one.
    Each step counts for its `weight`.
    """

    semiring: AbstractSemiring
    before: Float[Array, "K T"]
    ratio: Float[Array, "K T"]
    weight: Float[Array, " T"]

    def probs(self, log_matrices: Float[Array, "K K #T"]) -> Float[Array, "K K T"]:
        semiring = self.semiring
        leaving = semiring.times(self.before[:, None], semiring.from_log(log_matrices))
        pairs = semiring.to_probability(semiring.times(leaving, self.ratio[None]))
        return pairs * self.weight[None, None]

    def in_logs(self) -> "Pairs":
        to_log = self.semiring.to_log
        return Pairs(LOG, to_log(self.before), to_log(self.ratio), self.weight)

    def log_counts(self, log_weights: Float[Array, "W K"], sources: Int[Array, "W #K"]) -> Array:
        """The counts of the transitions from `sources[w, j]` to j, for pairs in logarithms."""

        def count(row: tuple[Array, Array]) -> Float[Array, " K"]:
            terms = self.before[row[1]] + row[0][:, None] + self.ratio
            return jnp.sum(jnp.exp(terms) * self.weight[None], 1)

        return jax.lax.map(count, (log_weights, sources))


class AbstractStructure(abc.ABC):
    """The transitions of one step. If they vary, each leaf has a last axis for time."""

    @abc.abstractmethod
    def multiply(self, semiring: AbstractSemiring, x: Message, reverse: bool) -> Message:
        """Σ_i x[i] · P[i, j], or in `reverse` Σ_j P[i, j] · x[j]."""

    @abc.abstractmethod
    def into(self, state: Float[Array, " L"]) -> Message:
        """log P[i, state], for each lane's state."""

    @abc.abstractmethod
    def counts(self, pairs: Pairs) -> Self:
        """The expected number of times that each weight is used."""

    @abc.abstractmethod
    def dense(self, zero: float = -np.inf) -> Float[Array, "K K #T"]:
        """The matrices, with `zero` where there is no weight."""

    def by_lane(self) -> "AbstractStructure | None":
        """For a stack of structures: one that gives each lane of a sweep its own, if any can."""
        return None

    def margins(self) -> tuple[Float[Array, " K"], Float[Array, " K"]]:
        """For counts: those out of each state, and those into it."""
        counts = self.dense(0)
        return jnp.sum(counts, (1, 2)), jnp.sum(counts, (0, 2))

    def pseudo_counts(self, count: Array | float) -> Self:
        """The counts of a prior. What the model forbids, it leaves forbidden."""
        return jax.tree.map(
            lambda x: jnp.where(x > -jnp.inf, count, x.dtype.type(0)), self.floats()
        )

    def convert(self, semiring: AbstractSemiring) -> Self:
        """The form that a sweep multiplies by."""
        return self.map(semiring.from_log)

    def map(self, function: Callable[[Array], Array]) -> Self:
        """With `function` applied to the weights."""
        return eqx.combine(jax.tree.map(function, self.floats()), self)

    def floats(self) -> Self:
        """Without any indices, so that it can be added up and differentiated."""
        return eqx.filter(self, eqx.is_inexact_array)


@record
class Dense(AbstractStructure):
    """One K×K matrix, at O(K²) a step."""

    matrix: Float[Array, "K K"]
    # XLA's fast product cannot read a transpose, so a sweep in plain numbers stores one.
    by_target: Float[Array, "K K"] | None = None

    def convert(self, semiring: AbstractSemiring) -> "Dense":
        matrix = semiring.from_log(self.matrix)
        return Dense(matrix, matrix.T if semiring == SCALED else None)

    def multiply(self, semiring: AbstractSemiring, x: Message, reverse: bool) -> Message:
        matrix = self.matrix if self.by_target is None else self.by_target.T
        return semiring.product(self.matrix.T if reverse else matrix, x)

    def into(self, state: Float[Array, " L"]) -> Message:
        return reductions.rows(self.matrix.T, state)

    def counts(self, pairs: Pairs) -> "Dense":
        if pairs.semiring == SCALED:
            sums = einsum("it,jt->ij", pairs.before, pairs.ratio * pairs.weight[None])
            return Dense(jnp.exp(self.matrix) * sums)
        if len(self.matrix) <= _FEW_STATES:
            return Dense(jnp.sum(pairs.probs(self.dense()), -1))
        return Dense(pairs.log_counts(self.matrix, jnp.arange(len(self.matrix))[:, None]))

    def dense(self, zero: float = -np.inf) -> Float[Array, "K K 1"]:
        return self.matrix[..., None]

    def by_lane(self) -> "Varying":
        return Varying(jnp.moveaxis(self.matrix, 0, -1))


@record
class Varying(AbstractStructure):
    """A K×K matrix for each step."""

    matrices: Float[Array, "K K T"]

    def multiply(self, semiring: AbstractSemiring, x: Message, reverse: bool) -> Message:
        matrices = jnp.swapaxes(self.matrices, 0, 1) if reverse else self.matrices
        return semiring.add(semiring.times(matrices, x[:, None]))

    def into(self, state: Float[Array, " L"]) -> Message:
        return jnp.take_along_axis(self.matrices, state.astype(int)[None, None], 1)[:, 0]

    def counts(self, pairs: Pairs) -> "Varying":
        return Varying(pairs.probs(self.matrices))

    def dense(self, zero: float = -np.inf) -> Float[Array, "K K T"]:
        return self.matrices
