"""A transition given by its diagonals."""

import operator
from collections.abc import Iterable

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float

from jaxhmm.core.containers import as_array
from jaxhmm.core.types import Numbers
from jaxhmm.runtime.arrays import AnyArray, is_traced, namespace


class Banded(eqx.Module):
    """A transition that moves only by a few offsets, at O(K · bands) a step.

    Args:
        weights: shape (K, W). `weights[i, w]` leads from state i to i + `offsets[w]`, and is
            ignored if there is no such state. They are probabilities, or with `log=True` their
            logarithms. They may be traced, so each sequence can have its own under `vmap`.
        offsets: W different whole numbers; by default 0, 1, ..., W − 1.

    Raises:
        ValueError: if there is not one offset for each column of `weights`.

    >>> Banded([[0.9, 0.1], [1.0, 0.0]], offsets=(0, 1)).matrix().tolist()
    [[0.9, 0.1], [0.0, 1.0]]
    """

    weights: Float[AnyArray, "K W"]
    offsets: tuple[int, ...] = eqx.field(static=True)

    def __init__(self, weights: Numbers, offsets: Iterable[int] | None = None) -> None:
        array = as_array(weights, "weights")
        self.weights = jnp.asarray(array, float) if is_traced(array) else np.array(array, float)
        count = array.shape[-1] if array.ndim > 1 else 0
        try:
            self.offsets = tuple(map(operator.index, range(count) if offsets is None else offsets))
        except TypeError:
            raise ValueError(f"offsets is {offsets!r}, but it must hold whole numbers.") from None
        if not 0 < count == len(self.offsets) == len(set(self.offsets)):
            raise ValueError(
                f"weights has shape {array.shape} and offsets is {self.offsets}, but there must be "
                "a row for each state, and a different offset for each column."
            )

    def matrix(self, zero: float = 0.0) -> Float[AnyArray, "K K"]:
        """The whole matrix.

        Args:
            zero: the entry where there is no band. Give -inf for logarithms.

        Returns:
            Shape (K, K).
        """
        xp, size = namespace(self), self.weights.shape[-2]
        weights, matrix = xp.asarray(self.weights), zero
        for band, offset in enumerate(self.offsets):
            matrix = xp.where(np.eye(size, k=offset, dtype=bool), weights[:, band, None], matrix)
        return xp.asarray(matrix)

    @property
    def _inside(self) -> Bool[np.ndarray, "K W"]:
        """Whether each weight leads to a state."""
        size = self.weights.shape[-2]
        targets = np.arange(size)[:, None] + np.array(self.offsets)[None]
        return (targets >= 0) & (targets < size)
