"""Reductions over the states, in the forms that XLA vectorises.

On the CPU its own reduction over a short first axis is several times slower than a chain of
elementwise operations, which also fuses with what comes before and after it.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from jaxhmm.runtime.fusion import select, stored
from jaxhmm.runtime.tuning import tuning

# A longer chain gains nothing, and takes longer to compile.
_LONGEST_CHAIN, _LONGEST_PRODUCT = 16, 8


def total(x: Float[Array, "K ..."]) -> Float[Array, "..."]:
    return functools.reduce(lax.add, _unstacked(x)) if _short(x) else lax.reduce_sum(x, (0,))


def largest(x: Float[Array, "K ..."], least: float | np.floating = -np.inf) -> Float[Array, "..."]:
    """The maximum, or `least` if that is larger."""
    top = functools.reduce(lax.max, _unstacked(x)) if _short(x) else lax.reduce_max(x, (0,))
    top = top if least == -np.inf else lax.max(top, x.dtype.type(least))
    return stored(top) if _short(x) else top


def best(x: Float[Array, "K ..."]) -> Float[Array, "..."]:
    """The first index of the largest, as a float. XLA does not vectorise `argmax`."""
    if not _short(x):
        states = jax.lax.broadcasted_iota(x.dtype, x.shape, 0)
        return jnp.min(select(x < jnp.max(x, 0)[None], len(x), states), 0)
    top, *others = _unstacked(x)
    index = jnp.zeros_like(top)
    for state, scores in enumerate(others, 1):
        higher = scores > top
        top, index = select(higher, scores, top), select(higher, state, index)
    return stored(index)


def rows(matrix: Float[Array, "K J"], index: Float[Array, " T"]) -> Float[Array, "J T"]:
    """The row of `matrix` for each index, as a column. Few are faster to select than to gather."""
    if len(matrix) > _LONGEST_CHAIN or len(index) == 1 or not tuning().cpu:
        return matrix.at[index.astype(int)].get(mode="promise_in_bounds").T
    picked = jnp.broadcast_to(matrix[0, :, None], (matrix.shape[1], len(index)))
    for state in range(1, len(matrix)):
        picked = select(index[None] == state, matrix[state, :, None], picked)
    return picked


def sum_product(matrix: Float[Array, "K J"], x: Float[Array, "K T"]) -> Float[Array, "J T"]:
    """matrix.T @ x. For few states, calling a library takes longer than the sum."""
    if len(x) > _LONGEST_PRODUCT or x.shape[1] == 1 or not tuning().cpu:
        return jnp.matmul(matrix.T, x, precision=jax.lax.Precision.HIGHEST)
    return functools.reduce(jnp.add, [matrix[i, :, None] * x[i, None] for i in range(len(x))])


def max_plus(matrix: Float[Array, "K K"], x: Float[Array, "K T"]) -> Float[Array, "K T"]:
    """max_i (matrix[i, j] + x[i, t]), for arguments without NaN."""
    size = len(matrix)
    if not tuning().cpu:
        return jnp.max(matrix[:, :, None] + x[:, None], 0)
    # The chain runs over slabs of sources, which may overlap. The longer axis goes innermost.
    thickness = -(-size // _LONGEST_CHAIN)
    slabs = [slice(max(end - thickness, 0), end) for end in range(size, thickness - 1, -thickness)]
    slabs += [slice(0, thickness)] * (size % thickness > 0)
    outer, inner = (matrix, x) if x.shape[1] >= size else (x, matrix)
    terms = [outer[slab, :, None] + inner[slab, None] for slab in slabs]
    # A select is one instruction; `maximum` takes four, to pass NaN on.
    tops = functools.reduce(lambda a, b: lax.select(a > b, a, b), terms)
    # A chain would fuse with the transpose, and stop vectorising.
    return largest(tops) if inner is x else lax.reduce_max(tops, (0,)).T


def _short(x: Array) -> bool:
    return len(x) <= _LONGEST_CHAIN and x.shape[-1] > 1 and tuning().cpu


def _unstacked(x: Array) -> list[Array]:
    return [lax.index_in_dim(x, i, 0, keepdims=False) for i in range(len(x))]
