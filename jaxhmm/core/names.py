"""Dotted names for the leaves of a model, such as "emission.scale", and choosing leaves by them."""

from collections.abc import Callable, Container, Iterable, Mapping

import equinox as eqx
import jax
from jaxtyping import Array, ArrayLike, PyTree

from jaxhmm.core.parameters import AbstractParameter, Anchor, Plain
from jaxhmm.core.records import replace


def leaf_names(model: PyTree) -> list[str]:
    """For each leaf, the attributes that a user follows to read it."""
    return [dotted(path) for path, _ in jax.tree.leaves_with_path(model)]


def map_parameters(function: Callable, model: PyTree, names: Container[str]) -> PyTree:
    """`model` with `function(name, parameter)` in place of the named parameters."""

    def visit(path: tuple, part: PyTree) -> PyTree:
        if (name := dotted(path)) not in names:
            return part
        new = function(name, as_parameter(part))
        return new if isinstance(part, AbstractParameter) else new.raw

    return jax.tree.map_with_path(visit, model, is_leaf=lambda x: isinstance(x, AbstractParameter))


def as_parameter(part: PyTree) -> AbstractParameter:
    return part if isinstance(part, AbstractParameter) else Plain(part)


def parameters(model: PyTree) -> list[tuple[str, PyTree]]:
    """Each leaf's name, and the leaf or the constrained parameter that holds it."""
    holders = []
    for part in jax.tree.leaves(model, is_leaf=lambda part: isinstance(part, AbstractParameter)):
        # The leaves of a parameter besides `raw` mark its zeros.
        raw = getattr(part, "raw", part)
        holders += [part if leaf is raw else Anchor(leaf) for leaf in jax.tree.leaves(part)]
    return list(zip(leaf_names(model), holders, strict=True))


def is_fitted(part: PyTree) -> bool:
    """Whether what `parameters` gives for a leaf is a degree of freedom."""
    return not isinstance(part, Anchor) and eqx.is_inexact_array(getattr(part, "raw", part))


def unconstrained(model: PyTree) -> dict[str, Array]:
    """The arrays that an optimiser moves, by the names that `frozen=` and `mask` take.

    Laws and chances are logits, positive numbers are logarithms, and means are themselves. A
    gradient has the form of its model, and is by these arrays, so this is how to read one.

    Args:
        model: a model, a part, a gradient, or any pytree that holds some.

    Returns:
        Each array by its dotted name.

    >>> import jaxhmm as jh
    >>> hmm = jh.HMM([1.0], [[1.0]], jh.emissions.Normal([0.0], 1.0))
    >>> gradient = jax.grad(lambda hmm: hmm.log_likelihood([2.0]))(hmm)
    >>> {name: slope.item() for name, slope in unconstrained(gradient).items()}
    {'initial': 0.0, 'transition': 0.0, 'emission.mean': 2.0, 'emission.scale': 3.0}
    """
    return {name: getattr(x, "raw", x) for name, x in parameters(model) if is_fitted(x)}


def with_unconstrained(model: PyTree, arrays: Mapping[str, ArrayLike]) -> PyTree:
    """`model` with other values for some of its `unconstrained` arrays."""
    return map_parameters(lambda name, part: replace(part, raw=arrays[name]), model, arrays)


def mask(model: PyTree, *names: str) -> PyTree:
    """Marks some parameters, for optax's `masked`, `partition` and weight decay.

    Args:
        model: a model, a part, or any pytree that holds some.
        *names: as `unconstrained` gives them. A part's name covers all that lies inside it.

    Returns:
        A pytree like `model`, with True at the named leaves and False at the others.

    Raises:
        ValueError: if a name covers no parameter.

    >>> import jaxhmm as jh
    >>> mask(jh.emissions.Normal([0.0], 1.0), "mean").mean
    True
    """
    chosen = named_parameters(model, names, "mask")
    return jax.tree.structure(model).unflatten(name in chosen for name in leaf_names(model))


def named_parameters(model: PyTree, names: Iterable[object], argument: str) -> frozenset[str]:
    """The parameters that the user's `names` cover, each of which must cover some."""
    known = list(unconstrained(model))
    given = [str(name).replace("[", ".").replace("]", "") for name in names]
    for name in given:
        if not any(covers([name], other) for other in known):
            raise ValueError(
                f"{argument} names {name!r}, but the parameters are {', '.join(known)}."
            )
    return frozenset(other for other in known if covers(given, other))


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


def dotted(path: tuple) -> str:
    parts = jax.tree_util.keystr(path, simple=True, separator=".").split(".")
    return ".".join(part.lstrip("_") for part in parts if part != "raw")
