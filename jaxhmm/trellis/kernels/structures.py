"""How a chain's transitions are stored, and how a message is multiplied by them.

A structure's leaves are its weights. A model gives them as logarithms, and expected counts come
back in a structure of the same form.
"""

import abc
import dataclasses
import functools
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxhmm.core.linalg import einsum
from jaxhmm.core.records import record
from jaxhmm.runtime import reductions
from jaxhmm.trellis.kernels.semirings import SCALED, AbstractSemiring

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

    def log_counts(self, log_weights: Float[Array, "W K"], sources: np.ndarray) -> Array:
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

    def margins(self) -> tuple[Float[Array, " K"], Float[Array, " K"]]:
        """For counts: those out of each state, and those into it."""
        counts = self.dense(0)
        return jnp.sum(counts, (1, 2)), jnp.sum(counts, (0, 2))

    def convert(self, semiring: AbstractSemiring) -> Self:
        return jax.tree.map(semiring.from_log, self)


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
        return Dense(pairs.log_counts(self.matrix, np.arange(len(self.matrix))[:, None]))

    def dense(self, zero: float = -np.inf) -> Float[Array, "K K 1"]:
        return self.matrix[..., None]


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


@dataclasses.dataclass(frozen=True)
class Pattern:
    """Where a matrix may be nonzero. It is known before tracing, and can be hashed."""

    size: int
    zeros: bytes  # packed bits

    @classmethod
    def of(cls, support: Bool[np.ndarray, "K K"]) -> Self:
        return cls(len(support), np.packbits(~support).tobytes())

    @property
    def support(self) -> Bool[np.ndarray, "K K"]:
        bits = np.unpackbits(np.frombuffer(self.zeros, np.uint8), count=self.size**2)
        return bits.reshape(self.size, self.size) == 0

    @functools.lru_cache(16)  # noqa: B019
    def sparse(self) -> bool:
        """Whether each state has few enough sources and targets to repay a gather."""
        support = self.support
        return 4 * max(support.sum(0).max(), support.sum(1).max()) <= self.size

    @functools.lru_cache(16)  # noqa: B019
    def underflows(self) -> bool:
        """Whether some states soon become too unlikely for plain numbers, or they gain nothing."""
        return not np.tril(self.support, -1).any() or self.sparse()

    def structure(self, matrix: Float[Array, "K K"]) -> AbstractStructure:
        """The cheaper form of a matrix with this pattern."""
        if not self.sparse():
            return Dense(matrix)
        return Sparse(matrix[_sources(self.support), np.arange(self.size)[None]], self)


@record
class Sparse(AbstractStructure):
    """`weights[w, j]` leads into j from its w-th source, at O(WK) a step."""

    weights: Float[Array, "W K"]
    pattern: Pattern = dataclasses.field(metadata={"static": True})

    def multiply(self, semiring: AbstractSemiring, x: Message, reverse: bool) -> Message:
        support, weights = self.pattern.support, self.weights
        others = _sources(support.T if reverse else support)
        if reverse:
            # The same weights, arranged by source.
            states = np.arange(len(support))[None]
            place = (np.cumsum(support, 0) - 1)[states, others]
            weights = jnp.where(support[states, others], weights[place, others], semiring.zero)
        return semiring.add(semiring.times(weights[..., None], x[others]))

    def into(self, state: Float[Array, " L"]) -> Message:
        sources, index = jnp.asarray(_sources(self.pattern.support)), state.astype(int)
        chosen = sources[:, None, index] == np.arange(self.pattern.size)[None, :, None]
        return reductions.largest(jnp.where(chosen, self.weights[:, None, index], -jnp.inf))

    def counts(self, pairs: Pairs) -> "Sparse":
        to_log = pairs.semiring.to_log
        pairs = pairs._replace(before=to_log(pairs.before), ratio=to_log(pairs.ratio))
        return Sparse(pairs.log_counts(self.weights, _sources(self.pattern.support)), self.pattern)

    def dense(self, zero: float = -np.inf) -> Float[Array, "K K 1"]:
        size = self.pattern.size
        matrix = jnp.full((size, size), zero, self.weights.dtype)
        places = _sources(self.pattern.support), np.arange(size)[None]
        return matrix.at[places].set(self.weights)[..., None]

    def margins(self) -> tuple[Float[Array, " K"], Float[Array, " K"]]:
        ones = jnp.ones((self.pattern.size, 1), self.weights.dtype)
        return self.multiply(SCALED, ones, reverse=True)[:, 0], jnp.sum(self.weights, 0)


def _sources(support: Bool[np.ndarray, "K K"]) -> Int[np.ndarray, "W K"]:
    """Each target's sources in order, filled up with states that are not."""
    return np.argsort(~support, axis=0, kind="stable")[: max(support.sum(0).max(), 1)]
