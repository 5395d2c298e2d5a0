"""Standard errors from the observed information, carried to natural units by the delta method."""

import functools
import warnings
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, PyTree

from jaxhmm.core.names import leaf_names
from jaxhmm.core.parameters import AbstractParameter
from jaxhmm.core.summary import arguments
from jaxhmm.core.transforms import compiled
from jaxhmm.fitting.freedom import free_entries, split

Curvature = Callable[[Any, PyTree], PyTree]
"""(model, direction) -> the Hessian of the log-likelihood times the direction."""

_MOST_PARAMETERS = 5000
# A logarithm with less information than this is on its way to the boundary.
_LEAST_INFORMATION = 0.05
# An eigenvalue of the scaled information below this leaves a direction undetermined.
_FLAT = 1e-7
_DIFFERENCE = 1e-6


def curvature_of(log_likelihood: Callable[[Any, Any], Any], data: PyTree) -> Curvature:
    """The curvature of `log_likelihood(model, data)`, by automatic differentiation."""
    return functools.partial(_hessian_product, log_likelihood, data)


def differenced(score: Callable[[Any], PyTree], model: Any, direction: PyTree) -> PyTree:
    """The curvature by central differences of the gradient, `score(model)`, in float64."""

    def moved(step: float) -> Any:
        def move(leaf: Any, change: Any) -> Any:
            return leaf if change is None else np.float64(leaf) + step * np.float64(change)

        return jax.tree.map(move, model, direction)

    with jax.enable_x64(True):
        above, below = jax.device_get([score(moved(_DIFFERENCE)), score(moved(-_DIFFERENCE))])
    return jax.tree.map(lambda a, b: (a - b) / (2 * _DIFFERENCE), above, below)


def standard_errors(
    model: Any,
    frozen: frozenset[str],
    curvature: Curvature,
    units: PyTree,
    constraint: Callable[[Any], Any] | None,
) -> SimpleNamespace:
    """Each argument's standard error: 0 if fixed, and NaN on a boundary or if undetermined."""
    moving, masks = split(model, frozen)[0], free_entries(model, frozen)
    free = np.flatnonzero(_flatten(masks))
    if len(free) > _MOST_PARAMETERS:
        raise ValueError(
            f"Standard errors are limited to {_MOST_PARAMETERS} parameters, but there are "
            f"{len(free)}. Refit with some of them frozen."
        )
    scale = _flatten(_like(moving, units))

    def directions(rows: Float[np.ndarray, "*batch P"]) -> PyTree:
        """Changes of the free coordinates, as changes of every float leaf of the model."""
        flat = np.zeros((*rows.shape[:-1], len(scale)))
        flat[..., free] = rows * scale[free]
        pieces = dict(zip(leaf_names(moving), _unflatten(flat, masks), strict=True))
        arrays = eqx.filter(model, eqx.is_inexact_array)
        leaves = [
            pieces.get(name, np.zeros(rows.shape[:-1] + leaf.shape)).astype(leaf.dtype)
            for name, leaf in zip(leaf_names(arrays), jax.tree.leaves(arrays), strict=True)
        ]
        return jax.tree.unflatten(jax.tree.structure(arrays), leaves)

    rows = [_flatten(_like(moving, curvature(model, directions(e)))) for e in np.eye(len(free))]
    information = -(np.reshape(rows, (len(free), len(scale))) * scale)[:, free]
    edge = _on_boundary(moving, np.diagonal(information), free)
    sure, unsure = _factors((information + information.T) / 2, ~edge)
    variance, doubt = (_spread(model, directions(x), constraint) for x in (sure, unsure))
    errors = jax.tree.map(lambda v, d: np.sqrt(np.where(d > v, np.nan, v)), variance, doubt)
    marked = np.isin(np.arange(len(scale)), free[edge])
    for name, marks in zip(leaf_names(moving), _unflatten(marked, masks), strict=True):
        _mark(errors, name, marks)
    return _namespace(errors)


@compiled
def _hessian_product(log_likelihood: Callable, data: PyTree, model: Any, direction: Any) -> PyTree:
    score = eqx.filter_grad(lambda model: log_likelihood(model, data))
    return eqx.filter_jvp(score, (model,), (direction,))[1]


def _on_boundary(
    moving: PyTree, information: np.ndarray, free: np.ndarray
) -> Bool[np.ndarray, " P"]:
    parts = jax.tree.leaves(moving, is_leaf=lambda part: isinstance(part, AbstractParameter))
    logarithmic = [
        np.full(part.shape, isinstance(part, AbstractParameter))
        for part in filter(jax.tree.leaves, parts)
    ]
    least = np.where(_flatten(logarithmic)[free], _LEAST_INFORMATION, 0)
    return ~(np.abs(information) > least)


def _factors(information: np.ndarray, inside: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Rows whose outer products sum to the inverse information: the sound part, and the rest."""
    scale = np.where(inside, np.abs(np.diagonal(information)), np.inf) ** -0.5
    scaled = np.where(np.outer(inside, inside), information, 0) * np.outer(scale, scale)
    values, vectors = np.linalg.eigh(scaled + np.diag(~inside))
    if np.any(values < -1e-3):
        warnings.warn(
            "The fit is not at a maximum, so some standard errors are NaN. Fit it further.",
            stacklevel=4,
        )
    rows = vectors.T * scale / np.sqrt(np.maximum(values, _FLAT))[:, None]
    return rows * (values > _FLAT)[:, None], rows * (values <= _FLAT)[:, None]


def _spread(model: Any, directions: PyTree, constraint: Callable | None) -> dict:
    return jax.tree.map(np.array, _squared_changes(model, directions, constraint))


@compiled
def _squared_changes(model: Any, directions: PyTree, constraint: Callable | None) -> dict:
    def estimates(model: Any) -> dict:
        return _estimates(model if constraint is None else constraint(model))

    changes = jax.vmap(lambda one: eqx.filter_jvp(estimates, (model,), (one,))[1])(directions)
    return jax.tree.map(lambda x: jnp.sum(x * x, 0), changes)


def _estimates(part: Any) -> Any:
    if isinstance(part, eqx.Module):
        return {name: _estimates(value) for name, value in arguments(part).items()}
    if isinstance(part, tuple | list):
        return [_estimates(value) for value in part]
    return part if eqx.is_inexact_array(part) else None


def _mark(errors: Any, name: str, marks: Bool[np.ndarray, "..."]) -> None:
    """Puts NaN at the marked entries of the argument `name`, and where they leave no freedom."""
    for step in name.split("."):
        errors = errors[int(step)] if isinstance(errors, list) else (errors or {}).get(step)
    if errors is not None and errors.size == marks.size and marks.size:
        errors = errors.reshape(marks.shape or 1)
        errors[marks.reshape(errors.shape)] = np.nan
        alone = np.isnan(errors).any(-1, keepdims=True) & (
            np.nansum(errors, -1, keepdims=True) == 0
        )
        errors[alone & (errors == 0)] = np.nan


def _namespace(errors: Any) -> Any:
    if isinstance(errors, dict):
        return SimpleNamespace(**{name: _namespace(value) for name, value in errors.items()})
    return tuple(map(_namespace, errors)) if isinstance(errors, list) else errors


def _like(moving: PyTree, whole: PyTree) -> list[np.ndarray]:
    """The leaves of `whole` that `moving` has too."""
    named = dict(zip(leaf_names(whole), jax.tree.leaves(whole), strict=True))
    return [named[name] for name in leaf_names(moving)]


def _flatten(leaves: list) -> np.ndarray:
    return np.concatenate([np.zeros(0), *(np.asarray(leaf).ravel() for leaf in leaves)])


def _unflatten(flat: np.ndarray, like: list[np.ndarray]) -> list[np.ndarray]:
    ends = np.cumsum([leaf.size for leaf in like])
    return [
        flat[..., end - leaf.size : end].reshape(flat.shape[:-1] + leaf.shape)
        for leaf, end in zip(like, ends, strict=True)
    ]
