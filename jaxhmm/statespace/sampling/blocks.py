"""Blocks of rows between single frozen rows. Given those, the blocks are independent."""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Int, Shaped

from jaxhmm.runtime.fusion import barrier

# 2³² divided by the golden ratio: its multiples put each iteration's cuts far from the last ones.
_GOLDEN = np.uint32(0x9E3779B9)


class Blocks(NamedTuple):
    """`steps` rows as blocks of `length`, the first of which starts `shift` rows early.

    Each block ends with its frozen row. Cut arrays have time first and blocks second, so that a
    recursion in time is one wide operation a step.

    Attributes:
        names: each block's absolute time, the same in every window that holds it.
    """

    steps: int
    length: int
    shift: Int[Array, ""]
    names: Int[Array, " B"]

    @classmethod
    def at(cls, times: Int[Array, " T"], length: int | None, iteration: ArrayLike) -> Self:
        """The blocks of one iteration. A `length` of `None` leaves the rows uncut."""
        steps = len(times)
        if length is None:
            # A zero that XLA cannot foresee, for `stored`.
            zero = jnp.minimum(iteration, 0).astype(times.dtype)
            return cls(steps, steps + 1, zero, jnp.zeros(1, times.dtype))
        phase = (jnp.asarray(iteration).astype(jnp.uint32) * _GOLDEN >> 8) * 2.0**-24
        shift = (times[0] + (phase * length).astype(times.dtype)) % length
        starts = length * jnp.arange(-(-(steps - 1) // length) + 1, dtype=times.dtype)
        return cls(steps, length, shift, times[0] - shift + starts)

    def cut(self, values: Shaped[Array, "T ..."]) -> Shaped[Array, "L B ..."]:
        return _transposed(self._by_block(values))

    def join(self, values: Shaped[Array, "L B ..."]) -> Shaped[Array, "T ..."]:
        rows = self.stored(jax.lax.collapse(_transposed(values), 0, 2))
        return jax.lax.dynamic_slice_in_dim(rows, self.shift, self.steps)

    def total(self, values: Shaped[Array, "T ..."]) -> Shaped[Array, "B ..."]:
        return jnp.sum(self._by_block(values), 1)

    def spread(self, values: Shaped[Array, "B ..."]) -> Shaped[Array, "T ..."]:
        """Each block's value at each of its rows."""
        rows = jnp.repeat(self.stored(values), self.length, 0)
        return jax.lax.dynamic_slice_in_dim(rows, self.shift, self.steps)

    def inner(self) -> Bool[Array, " T"]:
        """False at the frozen rows."""
        return (jnp.arange(1, self.steps + 1, dtype=jnp.int32) + self.shift) % self.length > 0

    def stored(self, values: Array) -> Array:
        """`values`, kept out of the next shift, transpose or repeat. That halves a step's time."""
        return barrier(values, self.shift)

    def _by_block(self, values: Shaped[Array, "T ..."]) -> Shaped[Array, "B L ..."]:
        count, rest = len(self.names), values.shape[1:]
        rows = jnp.zeros((count * self.length, *rest), values.dtype)
        rows = jax.lax.dynamic_update_slice_in_dim(rows, self.stored(values), self.shift, 0)
        return rows.reshape(count, self.length, *rest)


def _transposed(values: Shaped[Array, "A B ..."]) -> Shaped[Array, "B A ..."]:
    """XLA transposes a single column faster without its axis of length one."""
    if values.shape[2:] == (1,):
        return values[..., 0].T[..., None]
    return values.swapaxes(0, 1)
