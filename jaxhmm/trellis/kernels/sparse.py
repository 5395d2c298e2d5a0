"""A transition matrix that is mostly zeros. Their places are data, so they compile nothing."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxhmm.core.records import record, replace
from jaxhmm.runtime import reductions
from jaxhmm.trellis.kernels.semirings import AbstractSemiring
from jaxhmm.trellis.kernels.structures import AbstractStructure, Dense, Message, Pairs

# With fewer states, a gather gains too little.
_LEAST_STATES = 32


@record
class Sparse(AbstractStructure):
    """`weights[w, j]` leads from `sources[w, j]` into j, at O(WK) a step.

    `targets[w, i]` are the states that i leads to. Both lists are filled up with K.
    """

    weights: Float[Array, "W K"]
    sources: Int[Array, "W K"]
    targets: Int[Array, "W K"]
    # The same weights arranged like `targets`, which a sweep stores.
    by_source: Float[Array, "W K"] | None = None

    def convert(self, semiring: AbstractSemiring) -> "Sparse":
        chosen = _take(self.sources.T, self.targets) == np.arange(self._size)[None, :, None]
        chosen &= self.targets[..., None] < self._size
        weights = jnp.sum(jnp.where(chosen, _take(self.weights.T, self.targets), 0), -1)
        by_source = semiring.from_log(jnp.where(chosen.any(-1), weights, -jnp.inf))
        return replace(self, weights=semiring.from_log(self.weights), by_source=by_source)

    def multiply(self, semiring: AbstractSemiring, x: Message, reverse: bool) -> Message:
        weights, others = (
            (self.by_source, self.targets) if reverse else (self.weights, self.sources)
        )
        assert weights is not None
        return semiring.add(semiring.times(weights[..., None], _take(x, others)))

    def into(self, state: Float[Array, " L"]) -> Message:
        index = state.astype(int)
        chosen = self.sources[:, None, index] == np.arange(self._size)[None, :, None]
        return reductions.largest(jnp.where(chosen, self.weights[:, None, index], -jnp.inf))

    def counts(self, pairs: Pairs) -> "Sparse":
        sources = jnp.minimum(self.sources, self._size - 1)
        return replace(self, weights=pairs.in_logs().log_counts(self.weights, sources))

    def dense(self, zero: float = -np.inf) -> Float[Array, "K K 1"]:
        matrix = jnp.full((self._size, self._size), zero, self.weights.dtype)
        places = self.sources, np.arange(self._size)[None]
        return matrix.at[places].set(self.weights, mode="drop")[..., None]

    def margins(self) -> tuple[Float[Array, " K"], Float[Array, " K"]]:
        leaving = jnp.zeros_like(self.weights[0]).at[self.sources].add(self.weights, mode="drop")
        return leaving, jnp.sum(self.weights, 0)

    @property
    def _size(self) -> int:
        return self.weights.shape[1]


def sparse_width(size: int, most: int) -> int | None:
    """The W that suits states with at `most` so many sources or targets, or `None` if none does.

    It is rounded up, so that similar matrices share a program.
    """
    width = 3 if most <= 3 else 1 << (int(most) - 1).bit_length()
    return width if size >= _LEAST_STATES and 4 * most <= size else None


def width_of(support: Bool[np.ndarray, "K K"]) -> int | None:
    """`sparse_width` for a matrix that is nonzero on `support`."""
    if len(support) < _LEAST_STATES or 4 * np.count_nonzero(support) > support.size:
        return None
    return sparse_width(len(support), max(support.sum(0).max(), support.sum(1).max()))


def structure(
    matrix: Float[Array, "K K"], support: Bool[Array, "K K"], width: int | None, zero: float
) -> AbstractStructure:
    """`matrix`, in its sparse form if it has a `width`."""
    if width is None:
        return Dense(matrix)
    sources = _first_rows(support, width)
    weights = matrix.at[sources, np.arange(len(matrix))[None]].get(mode="fill", fill_value=zero)
    return Sparse(weights, sources, _first_rows(support.T, width))


def _first_rows(support: Bool[Array, "K K"], count: int) -> Int[Array, "W K"]:
    """The first rows at which each column is true, and then K. A sort would take far longer."""
    size = len(support)
    rows = jnp.where(support, np.arange(size, dtype=np.int32)[:, None], np.int32(size))

    def following(previous: Int[Array, " K"], _: None) -> tuple[Array, Array]:
        found = jnp.min(jnp.where(rows > previous[None], rows, np.int32(size)), 0)
        return found, found

    return jax.lax.scan(following, jnp.full(size, -1, np.int32), length=count)[1]


def _take(rows: Array, index: Int[Array, "W K"]) -> Array:
    return rows.at[index].get(mode="clip", wrap_negative_indices=False)
