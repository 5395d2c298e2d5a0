"""Models as plain data, and back. Saved models and configs share this form.

A built-in part is `{"type": "emissions.Poisson", "rate": ...}`: its public name and the arguments
of its constructor, in natural units. So a file outlives changes to how parameters are stored,
and what is read passes every check that a typed model would.
"""

import functools
import inspect
import re
from collections.abc import Callable, Mapping
from typing import TypeAlias

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import ArrayLike, PyTree

from jaxhmm import emissions
from jaxhmm.chain import MarkovChain
from jaxhmm.core.parameters import Probabilities
from jaxhmm.core.records import replace
from jaxhmm.core.summary import arguments
from jaxhmm.hmm import HMM, transitions
from jaxhmm.hmm.initial import AbstractInitial
from jaxhmm.statespace import StateSpaceModel, dynamics, observations
from jaxhmm.statespace.dynamics.laws import AbstractLaw

Arrays = dict[str, np.ndarray]
Description: TypeAlias = "dict[str, Description] | list[Description] | str | float | None"
_PARTS = (
    emissions.AbstractEmission,
    transitions.AbstractTransition,
    AbstractInitial,
    dynamics.AbstractDynamics,
    observations.AbstractObservation,
    AbstractLaw,
)


@functools.cache
def built_in() -> dict[str, type]:
    """The classes that a description may name: no file can make the library import anything."""
    classes: dict[str, type] = {cls.__name__: cls for cls in (MarkovChain, HMM, StateSpaceModel)}
    for home in (emissions, transitions, dynamics, observations):
        for name, cls in inspect.getmembers(home, inspect.isclass):
            if issubclass(cls, _PARTS) and not name.lstrip("_").startswith("Abstract"):
                classes[f"{home.__name__.rpartition('.')[2]}.{name}"] = cls
    return classes


def describe(part: PyTree, place: str, arrays: Arrays) -> Description:
    """`part` as data for JSON. Its arrays go into `arrays`, named after their places."""
    if part is None or isinstance(part, bool | int | str):
        return part
    if isinstance(part, float | np.generic | np.ndarray | jax.Array):
        arrays[place] = np.asarray(part)
        return {"array": place}
    if isinstance(part, list | tuple):
        return [describe(item, f"{place}.{index}", arrays) for index, item in enumerate(part)]
    names = {cls: name for name, cls in built_in().items()}
    if type(part) in names:
        given = arguments(part).items()
        described = {name: describe(value, f"{place}.{name}", arrays) for name, value in given}
        return {"type": names[type(part)], **described}
    leaves = _leaves(part, place)
    arrays |= {name: np.asarray(leaf) for name, leaf in leaves.items()}
    return {"own": getattr(part, "__name__", type(part).__name__), "arrays": list(leaves)}


def build(description: Description, place: str, arrays: Arrays, like: PyTree = None) -> PyTree:
    """The part that `description` stands for. The user's own parts take their form from `like`."""
    match description:
        case {"array": str(name)} if name in arrays:
            return arrays[name]
        case {"own": str(kind), "arrays": list(names)} if set(map(str, names)) <= set(arrays):
            return _fill(like, kind, place, {name: arrays[name] for name in map(str, names)})
        case {"type": kind, **given}:
            values = {
                name: build(value, f"{place}.{name}", arrays, getattr(like, name, None))
                for name, value in given.items()
            }
            return construct(built_in(), kind, values, place)
        case dict():
            raise ValueError(f"{place} needs a type, one of: {', '.join(built_in())}.")
        case list():
            likes = dict(enumerate(like)) if isinstance(like, list | tuple) else {}
            return [
                build(item, f"{place}.{index}", arrays, likes.get(index))
                for index, item in enumerate(description)
            ]
    return description


def construct(choices: Mapping[str, Callable], kind: object, values: dict, place: str) -> PyTree:
    """`choices[kind](**values)`, with errors that name the place and the argument."""
    if not isinstance(kind, str) or kind not in choices:
        raise ValueError(f"{place}.type is {kind!r}, but it must be one of: {', '.join(choices)}.")
    parameters = inspect.signature(choices[kind].__init__).parameters
    known = [name for name in parameters if name != "self"]
    for name in (name for name in values if name not in known):
        raise ValueError(f"{place}.{name} is not a key of {kind}, which takes: {', '.join(known)}.")
    try:
        return choices[kind](**values)
    except (ValueError, TypeError, AttributeError, LookupError, ArithmeticError) as error:
        raise ValueError(f"{place} is not a valid {kind}: {error}") from None


def _leaves(part: PyTree, place: str) -> dict[str, ArrayLike]:
    """Structural zeros belong to the form of a part, and are left out."""

    def without_zeros(part: PyTree) -> PyTree:
        return replace(part, allowed=None) if isinstance(part, Probabilities) else part

    part = jax.tree.map(without_zeros, part, is_leaf=lambda x: isinstance(x, Probabilities))
    return {
        _key(place, path): leaf
        for path, leaf in jax.tree.leaves_with_path(part)
        if eqx.is_array_like(leaf)
    }


def _key(place: str, path: tuple) -> str:
    """A leaf's name. Whether it lies inside a wrapper's `raw` is no part of that."""
    return re.sub(r"(\.raw)+$", "", place + jax.tree_util.keystr(path))


def _fill(like: PyTree, kind: str, place: str, saved: Arrays) -> PyTree:
    found = getattr(like, "__name__", type(like).__name__)
    if found != kind:
        raise ValueError(
            f"{place} is your own {kind}, and a file holds no code. Pass like=, a model of the "
            f"same form{'' if like is None else f', which has a {found} there'}."
        )
    saved = {_key(name, ()): array for name, array in saved.items()}
    ours, theirs = (
        {(name, np.shape(leaf)) for name, leaf in leaves.items()}
        for leaves in (saved, _leaves(like, place))
    )
    if ours != theirs:
        raise ValueError(
            f"like does not match: the file has {sorted(ours - theirs)[:3]} where like has "
            f"{sorted(theirs - ours)[:3]}."
        )

    def fill(path: tuple, leaf: PyTree) -> PyTree:
        if (value := saved.get(_key(place, path))) is None:
            return leaf
        if isinstance(leaf, jax.Array):
            return jnp.asarray(value, leaf.dtype)
        return value.astype(leaf.dtype) if eqx.is_array(leaf) else value.item()

    return jax.tree.map_with_path(fill, like)
