"""Estimates from a sample of the data: how fast a model forgets, and how stiff it is."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxhmm.runtime import devices
from jaxhmm.runtime.arrays import AnyArray, is_traced
from jaxhmm.runtime.buckets import bucket, pad_rows
from jaxhmm.statespace.algebra import matrices
from jaxhmm.statespace.algebra.steady import SteadyFactor
from jaxhmm.statespace.energy.problem import Problem, Rows, Shared, stored_type
from jaxhmm.statespace.energy.window import Window

_SAMPLE_ENTRIES = 2**15
# For traced or non-linear models, whose rate is unknown. Exchange mends what it leaves.
_GUESS = 128


def choose_overlap(problem: Problem, tol: float) -> int:
    """A round number δ with r^δ below `tol`, for the rate r at which an edge's error decays.

    It is an estimate, from the average curvature of the observations.
    """
    if is_traced(problem, tol) or not problem.shared.prior.gaussian:
        return _GUESS
    return _steps_to_decay(problem, float(tol), data_weight=1.0)


def safe_overlap(problem: Problem) -> int:
    """The steps in which the prior alone all but forgets. No gap in the data can lengthen them."""
    if is_traced(problem) or not problem.convex:
        return bucket(problem.steps)
    return _steps_to_decay(problem, 0.1, data_weight=0.0)


def _steps_to_decay(problem: Problem, level: float, data_weight: float) -> int:
    rate = float(_decay_rate(problem.shared, _sample(problem), data_weight))
    if not rate < 1 - 1e-6:
        return bucket(problem.steps)
    steps = max(int(np.log(np.clip(level, 1e-12, 0.1)) / np.log(max(rate, 0.1))), 15)
    # Two significant bits, so that similar models share a program.
    grain = 1 << (steps.bit_length() - 2)
    return (steps // grain + 1) * grain


def typical_condition(problem: Problem) -> Float[Array, ""]:
    """An estimate of μ / λ."""
    return _condition(problem.shared, _sample(problem))


def typical_spread(problem: Problem, x: AnyArray) -> Float[Array, " d"]:
    """The unit of the tolerance, for the whole path x."""
    return _spread(problem.shared, _sample(problem), _sample(problem, x))


def _sample(problem: Problem, rows: Any = None) -> Any:
    """Evenly spaced rows of the problem, or of other arrays with a row for each step."""
    count = max(_SAMPLE_ENTRIES // max(problem.channels, problem.dim), 32)
    count, stride = min(count, 256), -(-problem.steps // min(count, 256))

    def thin(part: AnyArray) -> AnyArray:
        on_host = not is_traced(part) and not devices.spans_processes(part) and devices.on_cpu()
        return pad_rows(
            (np.asarray(part) if on_host else part)[: problem.steps : stride],
            count,
            stored_type(part),
        )

    return jax.tree.map(thin, problem.rows if rows is None else rows)


def _average(window: Window, stack: Array) -> Array:
    rows = jnp.broadcast_to(stack, (len(window.free), *stack.shape[1:]))
    return jnp.sum(matrices.where_rows(window.free, rows), 0) / jnp.sum(window.free)


def _information(window: Window) -> Array:
    """The observations' mean curvature. Half is counted on, since it varies along the path."""
    x = jnp.zeros((len(window.free), window.prior.dim))
    curvature = _average(window, window.observation.curvature(x, window.data, window.dense))
    return curvature / 2


@jax.jit
def _spread(shared: Shared, rows: Rows, x: Array) -> Float[Array, " d"]:
    return Window.whole(shared, rows).spread(x)[0]


@jax.jit
def _decay_rate(shared: Shared, rows: Rows, weight: float) -> Float[Array, ""]:
    window = Window.whole(shared, rows)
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


@jax.jit
def _condition(shared: Shared, rows: Rows) -> Float[Array, ""]:
    window = Window.whole(shared, rows)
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
