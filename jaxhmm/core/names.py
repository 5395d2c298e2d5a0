"""Dotted names for the leaves of a model, such as "emission.scale", and choosing leaves by them."""

from collections.abc import Iterable

import jax
from jaxtyping import PyTree


def leaf_names(model: PyTree) -> list[str]:
    """For each leaf, the attributes that a user follows to read it."""
    paths = (path for path, _ in jax.tree.leaves_with_path(model))
    names = (jax.tree_util.keystr(path, simple=True, separator=".").split(".") for path in paths)
    return [".".join(part.lstrip("_") for part in name if part != "raw") for name in names]


def covers(names: Iterable[str], name: str) -> bool:
    """Whether `name` is one of `names`, or lies inside one."""
    return any(f"{name}.".startswith(f"{other}.") for other in names)


def holding(names: Iterable[str], old: PyTree, new: PyTree) -> PyTree:
    """`new`, but with the leaves of `old` that `names` covers."""
    pairs = zip(leaf_names(old), jax.tree.leaves(old), jax.tree.leaves(new), strict=True)
    return jax.tree.structure(old).unflatten(a if covers(names, n) else b for n, a, b in pairs)


def within(names: Iterable[str], part: str) -> frozenset[str]:
    """The names inside `part`, as that part sees them."""
    return frozenset(n.removeprefix(f"{part}.") for n in names if n.startswith(f"{part}."))
