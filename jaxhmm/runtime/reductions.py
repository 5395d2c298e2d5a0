"""Reductions over the states, in the forms that XLA vectorises.

On the CPU its own reduction over a short first axis is several times slower than a chain of
elementwise operations, which also fuses with what comes before and after it.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from jaxhmm.runtime.fusion import select, stored
from jaxhmm.runtime.tuning import tuning

# A longer chain gains nothing, and takes longer to compile.
_LONGEST_CHAIN, _LONGEST_PRODUCT = 16, 8
# XLA cuts a reduction of more rows into windows. An array of one step has at most so many numbers.
_LONGEST_WINDOW, _ONE_STEP = 32, 2**14


def total(x: Float[Array, "K ..."]) -> Float[Array, "..."]:
    return functools.reduce(lax.add, _unstacked(x)) if _short(x) else lax.reduce_sum(x, (0,))


def largest(x: Float[Array, "K ..."], least: float | np.floating = -np.inf) -> Float[Array, "..."]:
    """The maximum, or `least` if that is larger."""
    top = functools.reduce(lax.max, _unstacked(x)) if _short(x) else _extreme(lax.max, x)
    top = top if least == -np.inf else lax.max(top, x.dtype.type(least))
    return stored(top) if _short(x) else top


def total_last(x: Float[Array, "... D"]) -> Float[Array, "..."]:
    """The sum over a long last axis."""
    return lax.reduce_sum(_folded(lax.add, x), (x.ndim - 1,))


def largest_last(x: Float[Array, "... D"]) -> Float[Array, "..."]:
    """The maximum over a long last axis, for an array without NaN."""
    return lax.reduce_max(_folded(lambda a, b: lax.select(a > b, a, b), x), (x.ndim - 1,))


def may_drop_nan(x: Float[Array, "K ..."]) -> bool:
    """Whether `largest` is XLA's own reduction, which can overlook a NaN in a large array."""
    return not _short(x)


def best(x: Float[Array, "K ..."]) -> Float[Array, "..."]:
    """The first index of the largest, as a float. XLA does not vectorise `argmax`."""
    if not _short(x):
        states = jax.lax.broadcasted_iota(x.dtype, x.shape, 0)
        return _extreme(lax.min, select(x < _extreme(lax.max, x)[None], len(x), states))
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
    if x.shape[1] == 1 and _LONGEST_PRODUCT < len(x) <= _LONGEST_CHAIN and tuning().cpu:
        # This fuses, and XLA runs a loop of few kernels much faster. With more states it would
        # slow a small batch under `vmap`.
        return lax.reduce_sum(matrix * x, (0,))[:, None]
    if len(x) > _LONGEST_PRODUCT or x.shape[1] == 1 or not tuning().cpu:
        return jnp.matmul(matrix.T, x, precision=jax.lax.Precision.HIGHEST)
    return functools.reduce(jnp.add, [matrix[i, :, None] * x[i, None] for i in range(len(x))])


def max_plus(matrix: Float[Array, "K K"], x: Float[Array, "K T"]) -> Float[Array, "K T"]:
    """max_i (matrix[i, j] + x[i, t]), for arguments without NaN."""
    size = len(matrix)
    if not tuning().cpu:
        return jnp.max(matrix[:, :, None] + x[:, None], 0)
    # The chain runs over slabs of sources. The longer axis goes innermost.
    outer, inner = (matrix, x) if x.shape[1] >= size else (x, matrix)
    terms = [outer[slab, :, None] + inner[slab, None] for slab in _slabs(size)]
    # A select is one instruction; `maximum` takes four, to pass NaN on.
    tops = functools.reduce(lambda a, b: lax.select(a > b, a, b), terms)
    # A chain would fuse with the transpose, and stop vectorising.
    return largest(tops) if inner is x else lax.reduce_max(tops, (0,)).T


def _extreme(choose: Callable[[Array, Array], Array], x: Float[Array, "K ..."]) -> Array:
    """The `lax.max` or `lax.min` of the rows. XLA takes many short rows one number at a time."""
    if len(x) > _LONGEST_WINDOW and x.size <= _ONE_STEP and tuning().cpu:
        x = functools.reduce(choose, [x[slab] for slab in _slabs(len(x))])
    return (lax.reduce_max if choose is lax.max else lax.reduce_min)(x, (0,))


def _folded(combine: Callable[[Array, Array], Array], x: Float[Array, "... D"]) -> Array:
    """A shorter last axis, by a chain over its pieces."""
    if x.shape[-1] % _LONGEST_PRODUCT or not tuning().cpu:
        return x
    return functools.reduce(combine, jnp.split(x, _LONGEST_PRODUCT, -1))


def _slabs(size: int) -> list[slice]:
    """A chain's worth of equal ranges that cover the rows. They may overlap."""
    thickness = -(-size // _LONGEST_CHAIN)
    slabs = [slice(end - thickness, end) for end in range(size, thickness - 1, -thickness)]
    return slabs + [slice(0, thickness)] * (size % thickness > 0)


def _short(x: Array) -> bool:
    return len(x) <= _LONGEST_CHAIN and x.shape[-1] > 1 and tuning().cpu


def _unstacked(x: Array) -> list[Array]:
    return [lax.index_in_dim(x, i, 0, keepdims=False) for i in range(len(x))]
