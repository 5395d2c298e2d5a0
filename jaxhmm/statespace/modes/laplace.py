"""Laplace's approximation: the normal law that matches the posterior at its mode."""

import functools
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxhmm.core.densities import HALF_LOG_2PI
from jaxhmm.runtime import devices, precision
from jaxhmm.runtime.arrays import float_dtype, is_traced, namespace
from jaxhmm.runtime.buckets import bucket, pad_rows, trim_rows
from jaxhmm.runtime.settings import entry_point
from jaxhmm.statespace.algebra.tridiagonal import factorise
from jaxhmm.statespace.energy.problem import Problem, Rows, Shared
from jaxhmm.statespace.energy.window import Window
from jaxhmm.statespace.model import StateSpaceModel, sum_by_sequence
from jaxhmm.statespace.modes.path import map_path
from jaxhmm.statespace.observations.base import DENSE_LIMIT

# The most that float32 may round a log-likelihood by, and the share of a variance that may be lost.
_TOTAL_ROUNDING, _MOST_LOSS = 1e-3, 1e-3


class Laplace(eqx.Module):
    """The result of `laplace`.

    Attributes:
        mean, std: the MAP path and the marginal standard deviations, each shaped like a path.
        log_likelihood: the approximation to log p(y), for each sequence.
        converged: whether the MAP path met the tolerance, and the precision sufficed for `std`.
    """

    mean: Any
    std: Any
    log_likelihood: Float[Array, "*B"]
    converged: Bool[Array, ""]


@entry_point
def laplace(
    model: StateSpaceModel, y: Any, tol: float = 1e-4, *, inputs: Any = None, init: Any = None
) -> Laplace:
    """N(ξ, H⁻¹) for the Hessian H at the MAP path ξ, and log p(y) ≈ -U(ξ) - ½ log det(H / 2π).

    With normal dynamics and observations it is exact: it is the Kalman smoother. A flat start
    counts as a density of one. It costs O(n d) for separate coordinates and otherwise O(n d³), for
    up to 32 states, and all its results are differentiable. The arguments are as for `map_path`.

    >>> from jaxhmm import dynamics, observations
    >>> model = StateSpaceModel(dynamics.LinearGaussian(0.0, 1.0), observations.Normal(1.0))
    >>> fit = laplace(model, [2.0])
    >>> print(f"{fit.mean[0, 0]:.3f} {fit.std[0, 0]:.3f} {fit.log_likelihood:.3f}")
    1.000 0.707 -2.266
    """
    problem = model.problem(y, inputs)
    if is_traced(problem, tol, init) or not precision.in_float32():
        return _laplace(model, problem, y, tol, inputs, init)
    # Covariances lose digits with the square of the condition number, and the total adds them up.
    with precision.float64():
        found = _laplace(model, model.problem(y, inputs), y, tol, inputs, init)
    least = np.asarray(found.std.values if problem.many else found.std).min()
    mean = precision.narrowed(found.mean, precision.TOLERANCE * least)
    total = precision.narrowed(found.log_likelihood, _TOTAL_ROUNDING)
    return Laplace(mean, precision.narrowed(found.std), total, found.converged)


def _laplace(
    model: StateSpaceModel, problem: Problem, y: Any, tol: float, inputs: Any, init: Any
) -> Laplace:
    if not problem.separable and problem.dim > DENSE_LIMIT:
        raise ValueError(
            f"laplace takes at most {DENSE_LIMIT} states that interact, but model has "
            f"{problem.dim}. Use sample_paths for the posterior's spread."
        )
    size = bucket(problem.steps)
    entries = size * problem.dim ** (1 if problem.separable else 2)
    remedy = "Split the data into shorter sequences, or use sample_paths."
    devices.require_memory(8 * entries * float_dtype().itemsize, "Laplace's method", remedy)
    found = map_path(model, y, tol, inputs=inputs, init=init)
    mode = pad_rows(found.path.values if problem.many else found.path, size, float_dtype())
    arguments = (problem.shared, problem.padded(size), mode, problem.lengths, problem.many)
    std, log_likelihood = approximate(*arguments)
    if not is_traced(log_likelihood) and not np.all(np.isfinite(log_likelihood)):
        raise ValueError(
            "The energy is not curved upwards at the path found, so there is no normal "
            "approximation. A flat start needs data for every state; or try another init."
        )
    std, converged = trim_rows(std, problem.steps), found.converged
    if not problem.separable:
        # Block elimination subtracts, and loses as many digits as the moves are stiff.
        xp = namespace(std)
        stiffness = xp.max(
            (xp.asarray(std) / xp.asarray(problem.shared.prior.noise.spread)[None]) ** 2
        )
        converged = converged & (stiffness * np.finfo(float_dtype()).eps < _MOST_LOSS)
    return Laplace(found.path, problem.as_given(std), log_likelihood, converged)


@functools.partial(jax.jit, static_argnums=4)
def approximate(
    shared: Shared, rows: Rows, mode: Array, lengths: Array, many: bool
) -> tuple[Array, Array]:
    window = Window.whole(shared, rows)
    factor = factorise(window.curvature(mode, exact=True), differentiable=True)
    free = window.free[:, None]
    # Each step's terms nearly cancel, so they are joined before the long sum.
    volume = jnp.where(free, jnp.log(factor.pivots) / 2 - HALF_LOG_2PI, 0)
    terms = jnp.sum(window.terms(mode), 1, keepdims=True) + jnp.sum(volume, 1, keepdims=True)
    std = jnp.sqrt(jnp.where(free, factor.variances(), 1))
    return std, -sum_by_sequence(terms, lengths, many)
