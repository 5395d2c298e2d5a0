"""Standard errors from the observed information, carried to natural units by the delta method."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NamedTuple

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Bool, Float, PyTree

from jaxhmm.core.notices import warn
from jaxhmm.core.summary import arguments
from jaxhmm.emissions.parameters import off_boundary
from jaxhmm.fitting.parameterisation import Coordinates
from jaxhmm.runtime.executor import in_background, parallel_map
from jaxhmm.runtime.programs import compiled_for

_MOST_PARAMETERS = 5000
# A logarithm with less information than this is on its way to the boundary.
_LEAST_INFORMATION = 0.05
# Another parameter with less, in natural steps, is not determined.
_NO_INFORMATION = 1e-3
# An eigenvalue of the scaled information below this leaves a direction undetermined.
_FLAT = 1e-7
# A difference is this many natural steps, and must come to between these many standard errors.
_DIFFERENCE, _SHORTEST, _LONGEST = 1e-5, 1e-9, 0.1
# A logit beyond this is on the boundary, and float64 can still see its derivative.
_FARTHEST = 30


class Information(NamedTuple):
    """Minus the Hessian of the log posterior, and its Monte Carlo error as a quadratic form."""

    matrix: Float[np.ndarray, "P P"]
    noise: Float[np.ndarray, "P P"]


def differenced(
    score: Callable[[PyTree], PyTree], coordinates: Coordinates, alone: bool
) -> Information:
    """The information by central differences of the gradient, `score(model)`, in float64."""
    size, least = coordinates.size, 1e-12 * abs(coordinates.position)

    def row(index: int) -> Float[np.ndarray, " P"]:
        length = max(_DIFFERENCE, least[index])
        # A parameter of the user's own may be in any units, which only its curvature can tell.
        for _ in range(6):
            step = length * (np.arange(size) == index)
            below, above = (coordinates.slope(score(coordinates.moved(x))) for x in (-step, step))
            found = (below - above) / (2 * length)
            errors = length * abs(found[index]) ** 0.5
            if not errors <= _LONGEST and length > least[index]:
                length = max(length / 1e4, least[index])
            elif errors < _SHORTEST and length < 1e4 and not coordinates.measured[index]:
                length *= 1e4
            else:
                break
        return found  # pyright: ignore[reportPossiblyUnbound]

    with jax.enable_x64(True):
        # The first row compiles the program that the others share.
        rows = [row(0), *parallel_map(row, range(1, size), 1 if alone else None)]
    return Information((np.array(rows) + np.transpose(rows)) / 2, np.zeros((size, size)))


def standard_errors(
    model: Any,
    frozen: frozenset[str],
    units: Callable[[PyTree], PyTree],
    measure: Callable[[Coordinates], Information],
    constraint: Callable[[PyTree], PyTree] | None = None,
) -> SimpleNamespace:
    """Each argument's standard error: 0 if fixed, and NaN on a boundary or if undetermined.

    `units` maps a model to the natural size of a step in each leaf, and `constraint` to the same
    model with its tied parameters filled in.
    """
    coordinates = Coordinates.of(model, frozen, units(model))
    if coordinates.size > _MOST_PARAMETERS:
        raise ValueError(
            f"Standard errors are limited to {_MOST_PARAMETERS} parameters, but there are "
            f"{coordinates.size}. Refit with some of them frozen."
        )
    exact = coordinates.moved(np.zeros(coordinates.size))
    # On the boundary itself every derivative is 0, and an estimate would pass for a fixed one.
    near = off_boundary(exact, _FARTHEST)
    jacobian = in_background(lambda: _jacobian(near, coordinates, constraint))
    information = measure(coordinates) if coordinates.size else Information(*np.zeros((2, 0, 0)))
    # Nothing can be said of a plain number whose part does not give its units.
    least = np.where(
        coordinates.logarithmic, _LEAST_INFORMATION, coordinates.measured * _NO_INFORMATION
    )
    inside = np.abs(np.diagonal(information.matrix)) > least
    far = coordinates.slope(jax.tree.map(np.not_equal, exact, near)) != 0
    sure, unsure = (rows * ~far for rows in _factors(information, inside))

    def error(slopes: Float[np.ndarray, "P *shape"]) -> Float[np.ndarray, "*shape"]:
        variance, doubt = (np.sum(np.tensordot(x, slopes, 1) ** 2, 0) for x in (sure, unsure))
        doubt += np.sum(slopes[~inside | far] ** 2, 0) / _LEAST_INFORMATION
        return np.sqrt(np.where(doubt > variance, np.nan, variance))

    return _namespace(jax.tree.map(error, jacobian()))


def _factors(
    information: Information, inside: Bool[np.ndarray, " P"]
) -> tuple[np.ndarray, np.ndarray]:
    """Rows whose outer products sum to the inverse information: the sound part, and the rest."""
    scale = np.where(inside, np.abs(np.diagonal(information.matrix)), np.inf) ** -0.5
    scaled, noise = (
        np.where(np.outer(inside, inside), x, 0) * np.outer(scale, scale) for x in information
    )
    values, vectors = np.linalg.eigh(scaled + np.diag(~inside))
    # Twice the Monte Carlo error of each eigenvalue.
    flat = _FLAT + 2 * np.sum(vectors * (noise @ vectors), 0)
    if np.any(values < -1e-3 - 2 * flat):
        warn("The fit is not at a maximum, so some standard errors are NaN. Fit it further.")
    sound = values > flat
    rows = vectors.T * scale / np.sqrt(np.maximum(values, flat))[:, None]
    return rows[sound], rows[~sound]


def _jacobian(model: PyTree, coordinates: Coordinates, constraint: Callable | None) -> dict:
    """For each argument of the model, its derivatives by the coordinates, which come first."""
    with jax.enable_x64(True):
        program = compiled_for(_changes, coordinates.size, coordinates.size)
        directions = coordinates.changes(np.eye(coordinates.size))
        return jax.device_get(program(model, directions, constraint))


def _changes(model: PyTree, directions: PyTree, constraint: Callable | None) -> dict:
    def estimates(model: PyTree) -> dict:
        return _estimates(model if constraint is None else constraint(model))

    return jax.vmap(lambda one: eqx.filter_jvp(estimates, (model,), (one,))[1])(directions)


def _estimates(part: PyTree) -> PyTree:
    if isinstance(part, eqx.Module):
        return {name: _estimates(value) for name, value in arguments(part).items()}
    if isinstance(part, tuple | list):
        return [_estimates(value) for value in part]
    return part if eqx.is_inexact_array(part) else None


def _namespace(errors: PyTree) -> PyTree:
    if isinstance(errors, dict):
        return SimpleNamespace(**{name: _namespace(value) for name, value in errors.items()})
    return tuple(map(_namespace, errors)) if isinstance(errors, list) else errors
