"""Which of a model's numbers a fit may move, and how far a natural step in each goes."""

from collections.abc import Iterable
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Bool, PyTree

from jaxhmm.core.names import covers, leaf_names
from jaxhmm.core.parameters import AbstractParameter, Covariance, Probabilities
from jaxhmm.emissions.parameters import Anchor


def read_frozen(model: PyTree, frozen: str | Iterable[str] | None) -> frozenset[str]:
    """The names of the parameters to hold, such as "transition" or "emission.scale", checked."""
    given = (
        [frozen] if isinstance(frozen, str) or not isinstance(frozen, Iterable | None) else frozen
    )
    known = [name for name, part in _parameters(model) if _is_fitted(part)]
    names = [str(name).replace("[", ".").replace("]", "") for name in given or ()]
    for name in names:
        if not any(covers([name], other) for other in known):
            raise ValueError(f"frozen names {name!r}, but the parameters are {', '.join(known)}.")
    return frozenset(other for other in known if covers(names, other))


def split(model: PyTree, frozen: frozenset[str]) -> tuple[PyTree, PyTree]:
    """The leaves that a fit moves, and the rest. `equinox.combine` joins them."""
    moves = [_is_fitted(part) and not covers(frozen, name) for name, part in _parameters(model)]
    return eqx.partition(model, jax.tree.unflatten(jax.tree.structure(model), moves))


def free_entries(model: PyTree, frozen: frozenset[str]) -> list[Bool[np.ndarray, "..."]]:
    """For each leaf that a fit moves, the entries that are coordinates with no redundancy."""
    return [
        _coordinates(part) for _, part in _parameters(split(model, frozen)[0]) if _is_fitted(part)
    ]


def units(model: PyTree, inputs: np.ndarray | None = None) -> PyTree:
    """Like `model`, with the size of a natural step in each leaf.

    That is 1 for logarithms and logits. A part with a `units` method names its exceptions, so that
    steps and differences mean the same in any units of the data.
    """
    spread = None
    if inputs is not None:
        spread = np.asarray(inputs[:: len(inputs) // 10_000 + 1], float).std(0)
        spread = np.where(spread > 0, spread, 1)

    def has_units(part: Any) -> bool:
        return callable(getattr(part, "units", None))

    def measure(part: Any) -> Any:
        named = part.units(spread) if has_units(part) else {}
        leaves, structure = jax.tree.flatten(part)
        sizes = [
            np.full(leaf.shape, named.get(name, 1), leaf.dtype)
            if eqx.is_inexact_array(leaf)
            else leaf
            for name, leaf in zip(leaf_names(part), leaves, strict=True)
        ]
        return jax.tree.unflatten(structure, sizes)

    return jax.tree.map(measure, model, is_leaf=has_units)


def _parameters(model: PyTree) -> list[tuple[str, Any]]:
    """Each leaf's name, and the leaf or the constrained parameter that holds it."""
    parts = jax.tree.leaves(model, is_leaf=lambda part: isinstance(part, AbstractParameter))
    return list(zip(leaf_names(model), filter(jax.tree.leaves, parts), strict=True))


def _is_fitted(part: Any) -> bool:
    return not isinstance(part, Anchor) and eqx.is_inexact_array(getattr(part, "raw", part))


def _coordinates(part: Any) -> Bool[np.ndarray, "..."]:
    if isinstance(part, Probabilities):
        # The likeliest entry of each row is the reference for the others.
        largest = np.argmax(np.where(part.support, part.raw, -np.inf), -1)[..., None]
        return part.support & (np.arange(part.shape[-1]) != largest)
    everything = np.ones(part.shape, bool)
    return np.tril(everything) if isinstance(part, Covariance) else everything
