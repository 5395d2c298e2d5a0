"""A pytree's arrays end to end in one vector, and back."""

import math
from types import ModuleType
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, DTypeLike, Float, PyTree

Tree = TypeVar("Tree")


def ravel(tree: PyTree, dtype: DTypeLike, xp: ModuleType = jnp) -> Float[Array, " N"]:
    """With NumPy as `xp`, this compiles nothing."""
    leaves = [xp.asarray(leaf, dtype).ravel() for leaf in jax.tree.leaves(tree)]
    return xp.concatenate(leaves or [np.zeros(0, dtype)])


def unravel(flat: Float[Array | np.ndarray, " N"], like: Tree) -> Tree:
    """Arrays with the shapes of those in `like`. Its integers and flags keep their types."""
    leaves, structure = jax.tree.flatten(like)
    start = 0
    for index, leaf in enumerate(leaves):
        part = flat[start : (start := start + math.prod(leaf.shape))].reshape(leaf.shape)
        leaves[index] = part if leaf.dtype.kind == "f" else part.astype(leaf.dtype)
    return structure.unflatten(leaves)
