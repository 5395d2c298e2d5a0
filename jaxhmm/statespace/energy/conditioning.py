"""Whether float32 can hold a problem: its condition number, as `runtime.precision` defines it."""

import math

import numpy as np
from jaxtyping import Float, PyTree

from jaxhmm.runtime import precision
from jaxhmm.runtime.arrays import is_traced
from jaxhmm.statespace.dynamics.laws import Quadratic
from jaxhmm.statespace.energy.problem import Problem
from jaxhmm.statespace.energy.window import Shared
from jaxhmm.statespace.observations import AbstractLinked, Data

# Elimination multiplies precisions together, so it needs more of float32's range than a density.
_SAFE_SCALE = 1e6


def needs_float64(
    model: PyTree, problem: Problem, limit: float = precision.WELL_CONDITIONED
) -> bool:
    """Whether a call on this problem is plain, and should turn to float64."""
    if is_traced(problem) or not precision.in_float32():
        return False
    return precision.has_float64(model) or not condition(problem) <= limit


def condition(problem: Problem, of_parameters: bool = False) -> float:
    """The larger of that of the observations, and that of the states against their moves.

    That `of_parameters` leaves out the level that only the data and the path have.
    """
    prior, data = problem.shared.prior, problem.rows.data
    if of_parameters and problem.shared.observation.separable:
        data = data._replace(y=np.zeros((1, problem.channels)))
    moves = np.asarray(prior.noise.spread)
    with np.errstate(all="ignore"):
        if isinstance(prior.noise, Quadratic) and prior.noise.precision.ndim == 2:
            moves = np.diagonal(np.asarray(prior.noise.precision)) ** -0.5
        if isinstance(problem.shared.observation, AbstractLinked):
            observed, states = _linked(problem.shared, data)
        else:
            read = (part for part in (data.y, data.inputs) if part is not None)
            observed = max(map(precision.data_condition, read))
            states = precision.magnitudes(data.y).max()
    stationary = np.asarray(prior.stationary_scale)
    states = np.where(
        stationary > 0, np.fmin(states, 10 * stationary), states * (not of_parameters)
    )
    if (mean := getattr(prior.start, "mean", None)) is not None:
        states = np.maximum(states, abs(np.asarray(mean)))
    return max(observed, _ratio(states, moves))


def _linked(shared: Shared, data: Data) -> tuple[float, Float[np.ndarray, " #d"]]:
    """The observations' condition number, and the size of the states that would explain them."""
    observation = shared.observation
    assert isinstance(observation, AbstractLinked)
    tables, y = shared.tables | data.tables, precision.magnitudes(data.y)
    size = precision.magnitudes(tables["offset"]) if "offset" in tables else np.zeros(1)
    if data.inputs is not None:
        size = size + abs(np.asarray(observation.weights)) @ precision.magnitudes(data.inputs)
    if observation.quadratic and "scale" in tables:
        size = size + y
        observed = _ratio(size, np.asarray(tables["scale"]).min(0))
    elif observation.gentle:
        size = size + 1 + np.log1p(y)
        observed = float(np.max(size * np.sqrt(1 + y)))
    else:
        size, observed = size + y, precision.data_condition(data.y)
    if observation.loading is None:
        return observed, size
    loading = abs(np.asarray(observation.loading, np.float64))
    return observed, np.nan_to_num(size @ loading / np.sum(loading**2, 0))


def _ratio(size: np.ndarray, noise: np.ndarray) -> float:
    safe = 1 / _SAFE_SCALE < noise.min() <= noise.max() < _SAFE_SCALE
    return precision.condition_number(size, noise) if safe else math.inf
