"""From the observed information to the errors of any function of a model, by the delta method."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PyTree

from jaxhmm.core.names import as_parameter, is_fitted, parameters
from jaxhmm.core.notices import warn
from jaxhmm.core.parameters import Probabilities
from jaxhmm.core.summary import arguments
from jaxhmm.emissions.parameters import off_boundary
from jaxhmm.fitting.information import Information
from jaxhmm.fitting.parameterisation import Coordinates, Parameterisation
from jaxhmm.runtime.executor import in_background
from jaxhmm.runtime.programs import compiled, compiled_for

_MOST_PARAMETERS, _MOST_RANKED = 5000, 500
# A logarithm with less information than this is on its way to the boundary.
_LEAST_INFORMATION = 0.05
# Another parameter with less, in natural steps, is not determined.
_NO_INFORMATION = 1e-3
# An eigenvalue of the scaled information below this leaves a direction undetermined.
_FLAT = 1e-7
# A logit beyond this is on the boundary, and float64 can still see its derivative.
_FARTHEST = 30
# Each entry of a function is tried at its own two points, up to so many entries.
_MOST_FOLLOWED = 4096


@dataclass(frozen=True)
class Uncertainty:
    """The normal law of a fit's coordinates, and what it implies for any function of them.

    Attributes:
        near: the fitted parameters, kept just off any boundary. There every derivative would be 0,
            and an estimate would pass for a fixed one.
        sure, unsure: rows whose outer products sum to the covariance: its sound part, and the rest.
        open: the coordinates of which the data says nothing.
        to_model: the map from the parameters to the model, as the user has it.
        of_model: the model's arguments with their derivatives.
    """

    near: PyTree
    coordinates: Coordinates
    sure: Float[np.ndarray, "_ P"]
    unsure: Float[np.ndarray, "_ P"]
    open: Bool[np.ndarray, " P"]
    form: Parameterisation
    to_model: Callable
    of_model: tuple[PyTree, PyTree]

    @classmethod
    def of(
        cls,
        params: PyTree,
        form: Parameterisation,
        units: PyTree,
        measure: Callable[[Coordinates], Information],
        to_model: Callable,
    ) -> Self:
        coordinates = Coordinates.of(params, form, units)
        if coordinates.size > _MOST_PARAMETERS:
            raise ValueError(
                f"Standard errors are limited to {_MOST_PARAMETERS} parameters, but there are "
                f"{coordinates.size}. Refit with some of them frozen."
            )
        exact = coordinates.moved(np.zeros(coordinates.size))
        near = off_boundary(exact, _FARTHEST)
        of_model = in_background(lambda: linearise(near, coordinates, to_model, estimates))
        information = (
            measure(coordinates) if coordinates.size else Information(*np.zeros((2, 0, 0)))
        )
        # Nothing can be said of a plain number whose part does not give its units.
        least = np.where(
            coordinates.logarithmic, _LEAST_INFORMATION, coordinates.measured * _NO_INFORMATION
        )
        inside = np.abs(np.diagonal(information.matrix)) > least
        far = coordinates.slope(jax.tree.map(np.not_equal, exact, near)) != 0
        sure, unsure = (rows * ~far for rows in _factors(information, inside))
        return cls(near, coordinates, sure, unsure, ~inside | far, form, to_model, of_model())

    def error(self, slopes: Float[np.ndarray, "P *shape"]) -> Float[np.ndarray, "*shape"]:
        """By the delta method: 0 if fixed, and NaN on a boundary or if undetermined."""
        variance, doubt = (
            np.sum(np.tensordot(x, slopes, 1) ** 2, 0) for x in (self.sure, self.unsure)
        )
        doubt += np.sum(slopes[self.open] ** 2, 0) / _LEAST_INFORMATION
        return np.sqrt(np.where(doubt > variance, np.nan, variance))

    def covariance(self, slopes: Float[np.ndarray, "P N"]) -> Float[np.ndarray, "N N"]:
        factor = self.sure @ slopes + 0 * self.error(slopes)[None]
        return factor.T @ factor

    def estimate(self, function: Callable, quantile: float) -> tuple[np.ndarray, ...]:
        """The value of `function(model)`, its standard error, and the ends of its interval.

        An end is the function's value where its linear approximation is so many errors away. So it
        stays in the function's range, and any monotone function of it has the matching interval.
        """
        value, slopes = linearise(self.near, self.coordinates, self.to_model, _Array(function))
        error = self.error(slopes)
        ends = np.stack([value - quantile * error, value + quantile * error])
        if 0 < value.size <= _MOST_FOLLOWED:
            pulls = self.sure @ slopes.reshape(len(slopes), value.size)
            steps = (
                quantile * (pulls / np.where(error > 0, error, np.inf).reshape(1, -1)).T @ self.sure
            )
            changes = self.coordinates.changes(np.stack([-steps, steps], 1))
            with jax.enable_x64(True):
                found = compiled(_own_values, "light")(
                    self.near, changes, self.to_model, _Array(function)
                )
            ends = np.asarray(found).T.reshape(ends.shape) + 0 * error[None]
        return value, error, np.minimum(ends.min(0), value), np.maximum(ends.max(0), value)


def linearise(
    params: PyTree, coordinates: Coordinates, to_model: Callable, function: Callable
) -> tuple[PyTree, PyTree]:
    """`function` of the model, and its derivatives by the coordinates, which come first."""
    with jax.enable_x64(True):
        program = compiled_for(_changes, coordinates.size, coordinates.size)
        directions = coordinates.changes(np.eye(coordinates.size))
        return jax.device_get(program(params, directions, to_model, function))


def rank(coordinates: Coordinates, to_model: Callable) -> int:
    """The coordinates that move the model, less any that only repeat others, as a softmax's do."""
    near = coordinates.moved(np.zeros(coordinates.size))
    if not 0 < coordinates.size <= _MOST_RANKED:
        return coordinates.size
    leaves = jax.tree.leaves(linearise(near, coordinates, to_model, _links)[1])
    slopes = np.nan_to_num(np.hstack([x.reshape(coordinates.size, -1) for x in leaves]))
    # Neither the parameters' units nor the model's may hide a direction.
    for axis in (1, 0):
        slopes = slopes / np.where((sizes := abs(slopes).max(axis, keepdims=True)) > 0, sizes, 1)
    return int(np.linalg.matrix_rank(slopes, rtol=1e-10))


def estimates(part: PyTree) -> PyTree:
    """The arguments of a model and of its parts, as nested dictionaries of arrays."""
    if isinstance(part, eqx.Module):
        part = arguments(part)
    if isinstance(part, dict):
        return {name: estimates(value) for name, value in part.items()}
    if hasattr(part, "_asdict"):
        return estimates(part._asdict())
    if isinstance(part, tuple | list):
        return [estimates(value) for value in part]
    return part if eqx.is_inexact_array(part) else None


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


@dataclass(frozen=True)
class _Array:
    """The user's `function`, whose result is read as one array."""

    function: Callable

    def __call__(self, model: PyTree) -> Array:
        return jnp.asarray(self.function(model), float)


def _links(model: PyTree) -> list[Array]:
    """Each parameter on a scale that has no boundary. Laws are taken relative to their mean."""

    def link(part: PyTree) -> Array:
        if not isinstance(part, Probabilities):
            return as_parameter(part).raw
        # Rounding then leaves alike the entries of a row that is nearly certain.
        logs, allowed = jnp.where(part.allowed != 0, part.raw, 0), part.allowed != 0
        return allowed * (logs - logs.sum(-1, keepdims=True) / allowed.sum(-1, keepdims=True))

    return [link(part) for _, part in parameters(model) if is_fitted(part)]


def _changes(params: PyTree, directions: PyTree, to_model: Callable, function: Callable) -> tuple:
    moving, rest = eqx.partition(params, eqx.is_inexact_array)

    def along(direction: PyTree) -> tuple:
        return jax.jvp(lambda x: function(to_model(eqx.combine(x, rest))), (moving,), (direction,))

    return jax.vmap(along, out_axes=(None, 0))(directions)


def _own_values(params: PyTree, changes: PyTree, to_model: Callable, function: Callable) -> Array:
    """Entry i of the function, after each of the changes in row i."""

    def one(index: Array, change: PyTree) -> Array:
        return function(to_model(eqx.apply_updates(params, change))).ravel()[index]

    indices = jnp.arange(len(jax.tree.leaves(changes)[0]))
    return jax.lax.map(lambda row: jax.vmap(one, (None, 0))(*row), (indices, changes))
