"""Estimates from a sample of the data: how fast a model forgets, and how stiff it is."""

from collections.abc import Callable
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxhmm.core.iterate import Scalar
from jaxhmm.runtime.arrays import AnyArray, is_traced, known, namespace
from jaxhmm.runtime.buckets import bucket, stays_on_device
from jaxhmm.runtime.programs import compiled_for
from jaxhmm.statespace.algebra import matrices
from jaxhmm.statespace.algebra.steady import SteadyFactor
from jaxhmm.statespace.energy.problem import Problem, stored_type
from jaxhmm.statespace.energy.window import Rows, Shared, WindowEnergy

_SAMPLE_ENTRIES = 2**15
# For traced or non-linear models, whose rate is unknown. Exchange mends what it leaves.
_GUESS = 128


class RowSample(NamedTuple):
    """Evenly spaced rows of a problem. Their number depends only on its width."""

    times: Int[np.ndarray, " S"]
    rows: Rows

    @classmethod
    def of(cls, problem: Problem) -> Self:
        count = min(max(_SAMPLE_ENTRIES // max(problem.channels, problem.dim), 32), 256)
        times = np.arange(count) * -(-problem.steps // count)
        inside, times = times < problem.steps, np.minimum(times, problem.steps - 1)
        data, position = jax.tree.map(cls(times, problem.rows).take, problem.rows)
        return cls(times, Rows(data, namespace(position).where(inside, position, 0)))

    @property
    def entries(self) -> int:
        return self.rows.data.y.size

    def take(self, values: AnyArray) -> AnyArray:
        """The same rows of another array."""
        values = values if stays_on_device(values) or is_traced(self.times) else np.asarray(values)
        return values[self.times].astype(stored_type(values))


def choose_overlap(problem: Problem, tol: Scalar | float) -> int:
    """A round number δ with r^δ below `tol`, for the rate r at which an edge's error decays.

    It is an estimate, from the average curvature of the observations.
    """
    if is_traced(problem, tol) or not problem.shared.prior.gaussian:
        return _GUESS
    return _steps_to_decay(problem, float(tol), data_weight=1.0)


def safe_overlap(problem: Problem) -> int:
    """The steps in which the prior alone all but forgets. No gap in the data can lengthen them."""
    if is_traced(problem) or not problem.shared.convex:
        return bucket(problem.steps)
    return _steps_to_decay(problem, 0.1, data_weight=0.0)


def _steps_to_decay(problem: Problem, level: float, data_weight: float) -> int:
    rate = float(_on_sample(_decay_rate, problem, np.float32(data_weight)))
    if not rate < 1 - 1e-6:
        return bucket(problem.steps)
    steps = max(int(np.log(np.clip(level, 1e-12, 0.1)) / np.log(max(rate, 0.1))), 15)
    # Two significant bits, so that similar models share a program.
    grain = 1 << (steps.bit_length() - 2)
    return (steps // grain + 1) * grain


def typical_condition(problem: Problem) -> Scalar:
    """An estimate of μ / λ."""
    return _on_sample(_condition, problem)


def typical_spread(problem: Problem, x: AnyArray) -> Float[AnyArray, " d"]:
    """The unit of the tolerance, for the whole path x."""
    return _on_sample(_spread, problem, RowSample.of(problem).take(x))


def _on_sample(function: Callable, problem: Problem, *args: AnyArray | np.generic) -> AnyArray:
    sample = RowSample.of(problem)
    return known(compiled_for(function, sample.entries)(problem.shared, sample.rows, *args))


def _average(window: WindowEnergy, stack: Array) -> Array:
    rows = jnp.broadcast_to(stack, (len(window.free), *stack.shape[1:]))
    return jnp.sum(matrices.where_rows(window.free, rows), 0) / jnp.sum(window.free)


def _information(window: WindowEnergy) -> Array:
    """The observations' mean curvature. Half is counted on, since it varies along the path."""
    x = jnp.zeros((len(window.free), window.prior.dim))
    curvature = _average(window, window.observation.curvature(x, window.data, window.dense))
    return curvature / 2


def _spread(shared: Shared, rows: Rows, x: Array) -> Float[Array, " d"]:
    return WindowEnergy.whole(shared, rows).spread(x)[0]


def _decay_rate(shared: Shared, rows: Rows, weight: Array) -> Float[Array, ""]:
    window = WindowEnergy.whole(shared, rows)
    parts, information = window.prior.gaussian_parts, weight * _information(window)
    assert parts is not None
    transition, covariance = parts[0], parts[1].covariance
    if not window.dense:
        # Exact for separate coordinates, and otherwise a guide.
        size = jnp.abs(transition) if transition.ndim == 1 else jnp.linalg.norm(transition, axis=1)
        b = 1 + size**2 + matrices.diagonal(covariance) * information
        return jnp.max(2 * size / (b + jnp.sqrt(jnp.maximum(b**2 - 4 * size**2, 0))))

    rounds, size = SteadyFactor.of(information, transition, parts[1].precision).decay(1e-3)
    return jnp.where(size < 1e-3, size ** (0.5**rounds), 1)


def _condition(shared: Shared, rows: Rows) -> Float[Array, ""]:
    window = WindowEnergy.whole(shared, rows)
    prior, information = window.prior, _information(window)
    if information.ndim == 2:
        information = jnp.linalg.eigvalsh(information)[:1]
    elif not window.separable:
        information = jnp.zeros(1)
    # For an AR(1) this is about (1 - a)² / σ².
    scale = prior.stationary_scale
    least = jnp.where(scale > 0, (prior.noise.spread / scale / scale / 2) ** 2, 0)
    most = _average(window, window.stiffness(jnp.zeros((len(window.free), prior.dim))))
    return jnp.maximum(jnp.max(most / (least + jnp.maximum(information, 0))), 1)
