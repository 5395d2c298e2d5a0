"""Reductions over the states, in the forms that XLA vectorises.

On the CPU its own reduction over a short first axis is several times slower than a chain of
elementwise operations, which also fuses with what comes before and after it.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxhmm.core.arrays import einsum
from jaxhmm.core.devices import on_cpu
from jaxhmm.core.logspace import finite_or_zero, safe_log

# A longer chain gains nothing, and takes longer to compile.
_LONGEST_CHAIN = 16
_LONGEST_PRODUCT = 8


def stored(x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """x, computed once. XLA repeats a cheap expression in each consumer, but not a division."""
    if x.shape[-1] == 1 or not on_cpu():
        return x
    return x / jax.lax.stop_gradient(jnp.where(jnp.isnan(x), x, 1))


def total(x: Float[Array, "K ..."]) -> Float[Array, "..."]:
    return _reduce(x, jnp.add, jnp.sum)


def largest(x: Float[Array, "K ..."]) -> Float[Array, "..."]:
    return _reduce(x, jnp.maximum, jnp.max)


def smallest(x: Float[Array, "K ..."]) -> Float[Array, "..."]:
    return _reduce(x, jnp.minimum, jnp.min)


def log_total(x: Float[Array, "K ..."]) -> Float[Array, "..."]:
    """log Σ exp x, with zero derivatives where every term is -inf."""
    top = finite_or_zero(jax.lax.stop_gradient(largest(x)))
    return safe_log(total(jnp.exp(x - top[None]))) + top


def sum_product(matrix: Float[Array, "J K"], x: Float[Array, "K T"]) -> Float[Array, "J T"]:
    """matrix @ x. For few states, calling a library takes longer than the sum."""
    if len(x) > _LONGEST_PRODUCT or x.shape[1] == 1 or not on_cpu():
        return einsum("ji,it->jt", matrix, x)
    x = stored(x)
    return stored(
        functools.reduce(jnp.add, [matrix[:, i, None] * x[i, None] for i in range(len(x))])
    )


def max_plus(matrix: Float[Array, "K K"], x: Float[Array, "K T"]) -> Float[Array, "K T"]:
    """max_i (matrix[i, j] + x[i, t]), for arguments without NaN."""
    size = len(matrix)
    if not on_cpu():
        return jnp.max(matrix[:, :, None] + x[:, None], 0)
    # The chain runs over slabs of sources, which may overlap. The longer axis goes innermost.
    thickness = -(-size // _LONGEST_CHAIN)
    slabs = [slice(max(end - thickness, 0), end) for end in range(size, thickness - 1, -thickness)]
    slabs += [slice(0, thickness)] * (size % thickness > 0)
    outer, inner = (matrix, x) if x.shape[1] >= size else (x, matrix)
    terms = [outer[slab, :, None] + inner[slab, None] for slab in slabs]
    # A select is one instruction; `maximum` takes four, to pass NaN on.
    best = largest(functools.reduce(lambda a, b: jnp.where(a > b, a, b), terms))
    return best if inner is x else best.T


def _reduce(x: Array, pair: Callable, whole: Callable) -> Array:
    short = len(x) <= _LONGEST_CHAIN and x.shape[-1] > 1 and on_cpu()
    if not short:
        return whole(x, 0)
    return stored(functools.reduce(pair, [x[i] for i in range(len(x))]))
