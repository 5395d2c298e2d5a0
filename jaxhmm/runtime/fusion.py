"""Ways to steer XLA's fusion on the CPU. Each returns the values that it would without them."""

from typing import TypeVar

import jax
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Float, Int

from jaxhmm.runtime.tuning import tuning

Tree = TypeVar("Tree")


def select(flags: ArrayLike, chosen: ArrayLike, otherwise: Array | np.ndarray) -> Array:
    """`jnp.where` for arrays of one rank, at a fifth of the time to trace and to lower."""
    shape = np.broadcast_shapes(*map(np.shape, (flags, chosen, otherwise)))

    def spread(x: ArrayLike, dtype: np.dtype) -> ArrayLike:
        x = x if isinstance(x, jax.Array) else np.asarray(x, dtype)
        return x if x.shape == shape else lax.broadcast_in_dim(x, shape, range(x.ndim))

    dtype = otherwise.dtype
    return lax.select(
        spread(flags, np.dtype(bool)), spread(chosen, dtype), spread(otherwise, dtype)
    )


def stored(x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """x, computed once. XLA repeats a cheap expression in each consumer, but not a division."""
    if x.shape[-1] == 1 or not tuning().cpu:
        return x
    return lax.div(x, lax.stop_gradient(select(lax.eq(x, x), 1, x)))


def barrier(values: Array, index: Int[Array, ""]) -> Array:
    """`values`, which XLA must write to memory before it reads them.

    It would fuse their computation into the next shift, transpose or repeat, and stop vectorising
    it. Only control flow stops that: here a loop of no turns, since `index` is never negative.
    XLA must not be able to tell so.
    """
    if not tuning().cpu:
        return values
    return jax.lax.fori_loop(index, 0 * index, lambda _, values: values[::-1], values)


def transposed(values: Tree, split: tuple[int, int, int], index: Int[Array, ""] | int) -> Tree:
    """Each array in the shape `split`, with its axes reversed, and flat but for the first axis.

    XLA would fuse a transpose into its neighbours, which then stop vectorising. It fuses nothing
    across a conditional: here one on an `index` that is never negative, though it cannot tell so.
    """

    def apply(axes: tuple[int, ...]) -> Tree:
        def one(x: Array) -> Array:
            x = x.reshape(split)
            return lax.transpose(x, axes).reshape(x.shape[-1], -1)

        return jax.tree.map(one, values)

    if not (tuning().cpu and jax.tree.leaves(values)):
        return apply((2, 1, 0))
    return lax.cond(index >= 0, lambda: apply((2, 1, 0)), lambda: apply((0, 1, 2)))
