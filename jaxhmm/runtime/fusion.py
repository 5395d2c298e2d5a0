"""Ways to steer XLA's fusion on the CPU. Each returns the values that it would without them."""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Int

from jaxhmm.runtime.tuning import tuning

Tree = TypeVar("Tree")


def stored(x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """x, computed once. XLA repeats a cheap expression in each consumer, but not a division."""
    if x.shape[-1] == 1 or not tuning().cpu:
        return x
    return x / jax.lax.stop_gradient(jnp.where(jnp.isnan(x), x, 1))


def barrier(values: Array, index: Int[Array, ""]) -> Array:
    """`values`, which XLA must write to memory before it reads them.

    It would fuse their computation into the next shift, transpose or repeat, and stop vectorising
    it. Only control flow stops that: here a loop of no turns, since `index` is never negative.
    XLA must not be able to tell so.
    """
    if not tuning().cpu:
        return values
    return jax.lax.fori_loop(index, 0 * index, lambda _, values: values[::-1], values)


def unfused(function: Callable[[Tree], Tree], values: Tree, index: Int[ArrayLike, ""]) -> Tree:
    """`function(values)`, which XLA must compute apart from what comes before and after it.

    It would fuse a transpose into its neighbours, which then stop vectorising. It fuses nothing
    across a conditional: here one on an `index` that is never negative, though it cannot tell so.
    """
    if not tuning().cpu:
        return function(values)
    function = jax.jit(function)
    empty = jax.eval_shape(function, values)
    return jax.lax.cond(index >= 0, function, lambda _: jax.tree.map(jnp.zeros_like, empty), values)
