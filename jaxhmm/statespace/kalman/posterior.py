"""Runs the square-root smoother on a problem, and says what went wrong."""

from typing import cast

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxhmm.core.iterate import Count, Scalar, StoppingRule
from jaxhmm.core.notices import warn
from jaxhmm.core.sequences import PerStep
from jaxhmm.runtime import devices, precision
from jaxhmm.runtime.arrays import float_dtype, is_traced
from jaxhmm.runtime.programs import compiled_for
from jaxhmm.statespace.dynamics.laws import Quadratic
from jaxhmm.statespace.energy.problem import Problem, values_of
from jaxhmm.statespace.energy.window import Rows, Shared, WindowEnergy
from jaxhmm.statespace.kalman.smoother import Smoothed, smooth
from jaxhmm.statespace.kalman.system import is_linear, require_linear
from jaxhmm.statespace.observations import AbstractLinked

MOST_STEPS, PATIENCE = 100, 20
_STIFFEST = 1e5
# The most that float32 may round a log-likelihood by.
TOTAL_ROUNDING = 1e-3


def posterior(
    problem: Problem, tol: Scalar | float, max_steps: Count | int = MOST_STEPS
) -> Smoothed:
    """For the padded rows. A plain call raises or warns if there is no mode."""
    require_linear(problem.shared, "A model with components, a zero variance or a varying loading")
    require_room(problem)
    program = compiled_for(_smooth, problem.entries, 1 if problem.shared.quadratic else 8)
    found = program(problem.shared, problem.padded(), jnp.asarray(tol, float), jnp.int32(max_steps))
    if is_traced(found):
        return found
    if not np.isfinite(np.asarray(found.terms)).all():
        raise ValueError(
            "The posterior is not a law: a flat start needs data that fixes every state. Give more "
            "steps, or a finite initial_covariance."
        )
    if tol > 0 and not found.error <= tol:
        warn(
            f"Newton's method stopped after {found.steps} steps with error {found.error:.2g}, "
            f"above tol={tol:g}. Under a flat start, counts that are all zero have no mode.",
            RuntimeWarning,
        )
    return found


def is_stiff(problem: Problem) -> bool:
    """Whether known and coupled states move so little that block elimination would fail.

    That subtracts precisions, and loses as many digits as the largest exceeds the data's.
    """
    shared = problem.shared
    if is_traced(problem) or not (shared.dense and is_linear(shared)):
        return False
    family, noise = cast(AbstractLinked, shared.observation), cast(Quadratic, shared.prior.noise)
    precisions = np.asarray(noise.precision)
    precisions = precisions if precisions.ndim == 1 else np.diagonal(precisions)
    loading = np.eye(problem.dim) if family.loading is None else np.asarray(family.loading)
    scale = np.asarray((shared.tables | problem.rows.data.tables).get("scale", 1.0), float)
    # A state is known no better than the channels show it, or than it varies at all.
    seen = np.sum((loading / np.reshape(scale.mean(0) if scale.ndim else scale, (-1, 1))) ** 2, 0)
    stationary = np.asarray(shared.prior.stationary_scale, float)
    known = seen + np.where(stationary > 0, stationary, np.inf) ** -2.0
    return bool(np.any((precisions > _STIFFEST * known) & (known > 0)))


def require_room(problem: Problem) -> None:
    size = 6 * problem.steps * problem.dim**2 * float_dtype().itemsize
    remedy = "Split the data into shorter sequences, or use fewer states."
    devices.require_memory(size, "Kalman's recursion", remedy)


def rounded_beside(mean: PerStep, std: PerStep) -> tuple:
    """Results from float64, in the working precision unless rounding would rival the spread."""
    spread = np.asarray(values_of(std))
    least = spread[spread > 0].min(initial=np.inf)
    return precision.narrowed(mean, precision.TOLERANCE * least), precision.narrowed(std)


def _smooth(shared: Shared, rows: Rows, tol: Array, max_steps: Array) -> Smoothed:
    return smooth(WindowEnergy.whole(shared, rows), StoppingRule(tol, max_steps, PATIENCE))
