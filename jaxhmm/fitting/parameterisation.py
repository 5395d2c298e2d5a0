"""Which of a model's numbers a fit may move, and how far a natural step in each goes."""

from collections.abc import Callable
from typing import NamedTuple, Self, cast

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Bool, Float, PyTree

from jaxhmm.core.names import (
    as_parameter,
    covers,
    is_fitted,
    leaf_names,
    parameters,
    unconstrained,
)
from jaxhmm.core.restrictions import Restriction
from jaxhmm.runtime.arrays import AnyArray, float_dtype, is_traced, namespace

Model = PyTree


class Parameterisation(eqx.Module):
    """Which parameters a fit moves. Calling it on them gives the model.

    Attributes:
        frozen: the parameters that are held whole.
        build: the user's function from the parameters to a model, unless they are one.
    """

    frozen: frozenset[str] = eqx.field(static=True)
    restriction: Restriction
    build: Callable | None = None

    def __call__(self, params: PyTree) -> Model:
        params = self.restriction(params)
        return params if self.build is None else self.build(params)

    def split(self, params: PyTree) -> tuple[PyTree, PyTree]:
        """The leaves that a fit moves, and the rest. `equinox.combine` joins them."""
        moves = [is_fitted(x) and not covers(self.frozen, name) for name, x in parameters(params)]
        return eqx.partition(params, jax.tree.structure(params).unflatten(moves))

    def free(self, params: PyTree) -> dict[str, Bool[AnyArray, "..."]]:
        """For each leaf that a fit moves, the entries that are coordinates with no redundancy."""
        return {
            name: as_parameter(part).coordinates(self.restriction.held(name))
            for name, part in parameters(params)
            if is_fitted(part) and not covers(self.frozen, name)
        }

    def count(self, params: PyTree) -> int:
        """The degrees of freedom. Their number is traced if the zeros are."""
        count = sum(entries.sum() for entries in self.free(params).values())
        return cast(int, count) if is_traced(count) else int(count)


class Coordinates(NamedTuple):
    """A model's P degrees of freedom, in natural steps from where it stands, on the host.

    They are the `free` ones among the N entries of the leaves that a fit moves, end to end.
    """

    model: Model
    names: list[str]
    free: Bool[np.ndarray, " N"]
    units: Float[np.ndarray, " N"]
    logarithmic: Bool[np.ndarray, " P"]

    @classmethod
    def of(cls, model: PyTree, form: Parameterisation, units: PyTree) -> Self:
        free, parts = form.free(model), dict(parameters(model))
        logs = [np.full(x.shape, as_parameter(parts[n]).logarithmic) for n, x in free.items()]
        names, flags = list(free), flatten(list(free.values())) > 0
        return cls(
            jax.device_get(model), names, flags, _named(units, names), flatten(logs)[flags] > 0
        )

    @property
    def size(self) -> int:
        return len(self.logarithmic)

    @property
    def measured(self) -> Bool[np.ndarray, " P"]:
        """Whether a natural step is known: it is not for a plain number that has no `units`."""
        return self.logarithmic | (self.units[self.free] != 1)

    @property
    def position(self) -> Float[np.ndarray, " P"]:
        """Where the model stands, in natural steps from zero."""
        return (_named(self.model, self.names) / self.units)[self.free]

    def changes(self, steps: Float[np.ndarray, "*batch P"]) -> PyTree:
        """`steps` as changes in every float leaf of the model, in float64."""
        batch, start = steps.shape[:-1], 0
        flat = np.zeros((*batch, len(self.free)))
        flat[..., self.free] = steps * self.units[self.free]
        arrays = eqx.filter(self.model, eqx.is_inexact_array)
        leaves, structure = jax.tree.flatten(arrays)
        return structure.unflatten(
            flat[..., start : (start := start + leaf.size)].reshape(batch + leaf.shape)
            if name in self.names
            else np.zeros(batch + leaf.shape)
            for name, leaf in zip(leaf_names(arrays), leaves, strict=True)
        )

    def moved(self, steps: Float[np.ndarray, " P"]) -> Model:
        """The model after `steps`, in float64."""
        return eqx.apply_updates(self.model, self.changes(steps))

    def slope(self, gradient: PyTree) -> Float[np.ndarray, " P"]:
        """A gradient by the model's leaves, as one by the coordinates."""
        return (_named(gradient, self.names) * self.units)[self.free]


def flatten(leaves: list) -> Float[np.ndarray, " N"]:
    """Arrays end to end, in float64."""
    return np.concatenate([np.zeros(0), *(np.asarray(leaf).ravel() for leaf in leaves)])


def not_finite(tree: PyTree) -> str:
    """The names of the leaves that hold NaN or an infinity."""
    pairs = zip(leaf_names(tree), jax.tree.leaves(tree), strict=True)
    return ", ".join(name for name, x in pairs if eqx.is_array(x) and not np.isfinite(x).all())


def as_arrays(params: PyTree) -> PyTree:
    """The user's own parameters, with Python's floats as arrays in the working precision."""

    def convert(leaf: PyTree) -> PyTree:
        floating = isinstance(leaf, float) or eqx.is_inexact_array(leaf)
        return namespace(leaf).asarray(leaf, float_dtype()) if floating else leaf

    params = jax.tree.map(convert, params)
    if not unconstrained(params):
        raise ValueError("params holds no floats to fit. Write 1.0 in place of 1.")
    return params


def units(model: PyTree, inputs: AnyArray | None = None) -> PyTree:
    """Like `model`, with the size of a natural step in each leaf.

    That is 1 for logarithms and logits. A part with a `units` method names its exceptions, so that
    steps and differences mean the same in any units of the data.
    """
    spread = None
    if inputs is not None:
        spread = namespace(inputs).asarray(inputs[:: len(inputs) // 10_000 + 1], float).std(0)
        spread = namespace(spread).where(spread > 0, spread, 1)

    def has_units(part: PyTree) -> bool:
        return callable(getattr(part, "units", None))

    def measure(part: PyTree) -> PyTree:
        named = part.units(spread) if has_units(part) else {}
        leaves, structure = jax.tree.flatten(part)
        sizes = [
            namespace(named).full(leaf.shape, named.get(name, 1), leaf.dtype)
            if eqx.is_inexact_array(leaf)
            else leaf
            for name, leaf in zip(leaf_names(part), leaves, strict=True)
        ]
        return jax.tree.unflatten(structure, sizes)

    return jax.tree.map(measure, model, is_leaf=has_units)


def _named(tree: PyTree, names: list[str]) -> Float[np.ndarray, " N"]:
    leaves = dict(zip(leaf_names(tree), jax.tree.leaves(tree), strict=True))
    return flatten([leaves[name] for name in names])
