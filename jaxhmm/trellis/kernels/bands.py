"""A transition matrix that is zero off a few diagonals."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxhmm.core.records import record
from jaxhmm.runtime.fusion import select
from jaxhmm.trellis.kernels.semirings import AbstractSemiring
from jaxhmm.trellis.kernels.structures import AbstractStructure, Message, Pairs


@record
class Bands(AbstractStructure):
    """`weights[w, i]` leads from i to i + `offsets[w]`, at O(WK) a step."""

    weights: Float[Array, "W K #L"]
    offsets: tuple[int, ...] = dataclasses.field(metadata={"static": True})
    # The same weights arranged by target, which a sweep stores.
    by_target: Float[Array, "W K #L"] | None = None

    def convert(self, semiring: AbstractSemiring) -> "Bands":
        by_target = jnp.stack([_read(w, [-offset], -np.inf)[0] for w, offset in self._bands])
        return Bands(self.weights, self.offsets, by_target).map(semiring.from_log)

    def multiply(self, semiring: AbstractSemiring, x: Message, reverse: bool) -> Message:
        moves = [offset if reverse else -offset for offset in self.offsets]
        weights = self.weights if reverse else self.by_target
        assert weights is not None
        pairs = zip(weights, _read(x, moves, semiring.zero), strict=True)
        return semiring.add_all([semiring.times(*pair) for pair in pairs])

    def into(self, state: Float[Array, " L"]) -> Message:
        states = np.arange(self.weights.shape[1], dtype=state.dtype)[:, None]
        result = np.array(-np.inf, state.dtype)
        for weights, offset in self._bands:
            result = select(states + offset == state[None], weights, result)
        return jnp.asarray(result)

    def counts(self, pairs: Pairs) -> "Bands":
        _, before, ratio, weight = pairs.in_logs()
        bands = zip(self.weights, _read(ratio, self.offsets, -np.inf), strict=True)
        sums = [jnp.sum(jnp.exp(before + w + x) * weight[None], 1, keepdims=True) for w, x in bands]
        return Bands(jnp.stack(sums), self.offsets)

    def dense(self, zero: float = -np.inf) -> Float[Array, "K K 1"]:
        size = self.weights.shape[1]
        matrix = jnp.full((size, size), zero, self.weights.dtype)
        for weights, offset in self._bands:
            matrix = jnp.where(np.eye(size, k=offset, dtype=bool), weights, matrix)
        return matrix[..., None]

    def by_lane(self) -> "Bands":
        return jax.tree.map(lambda x: jnp.moveaxis(x[..., 0], 0, -1), self)

    @property
    def _bands(self) -> list[tuple[Float[Array, "K #L"], int]]:
        return [(self.weights[w], offset) for w, offset in enumerate(self.offsets)]


def _read(x: Float[Array, "K L"], offsets: Sequence[int], zero: float) -> list[Float[Array, "K L"]]:
    """For each offset, row i + offset in place of row i, or `zero` if there is none."""
    offsets = [min(max(offset, -len(x)), len(x)) for offset in offsets]
    above, below = -min(*offsets, 0), max(*offsets, 0)
    # XLA vectorises the slices of one long array better than several padded ones.
    margins = (jnp.full((rows, x.shape[1]), zero, x.dtype) for rows in (above, below))
    whole = jnp.concatenate([next(margins), x, next(margins)])
    return [whole[above + offset : above + offset + len(x)] for offset in offsets]
