"""How far a path is from the MAP path: by the certificate, or failing that by Newton's step."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxhmm.core.iterate import when
from jaxhmm.runtime.arrays import float_dtype, known, namespace
from jaxhmm.statespace.algebra.matrices import Path, where_rows
from jaxhmm.statespace.energy.hessian import solve_hessian
from jaxhmm.statespace.energy.window import Window
from jaxhmm.statespace.modes.certificate import error_bounds, gather_evidence
from jaxhmm.statespace.observations import AbstractObservation
from jaxhmm.statespace.windows.decay import safe_overlap, typical_spread
from jaxhmm.statespace.windows.driver import Driver

# Newton's step is within a few percent of a small error, and windows may hide a tenth of it.
_ESTIMATE_MARGIN = 1.25


def measure_error(
    driver: Driver, observation: AbstractObservation, x: Any, tol: Any, wanted: Any
) -> tuple[Any, Any]:
    """The proved bound, and the error in the units of the tolerance: proved, or estimated.

    Both are infinite unless `wanted`. The `observation` is the model's, with its tables.
    """
    problem, unknown = driver.problem, np.asarray(np.inf, float_dtype())
    prior = problem.shared.prior

    def prove() -> Any:
        cut = driver.layout.cut._replace(overlap=1, frozen=True)
        _, evidence = driver.sweep(gather_evidence, x, cut=cut)
        longest = np.asarray(problem.max_length, float_dtype())
        return error_bounds(prior, observation, evidence.sum, longest)

    # From a flat start, only normal observations bound the curvature from below.
    provable = problem.convex and (observation.quadratic or not prior.starts_flat)
    bounds = when(provable and wanted, prove, np.stack([unknown, unknown]))
    bound, likely = known(bounds)
    scale = known(
        when(
            provable and wanted,
            lambda: typical_spread(problem, x),
            np.ones(problem.dim, float_dtype()),
        )
    ).min()
    xp = namespace(bound, scale, problem.lengths, tol)
    count = xp.asarray(problem.lengths).sum().astype(float_dtype())
    unit = scale * xp.sqrt(count * problem.dim)
    error = xp.where((bound > tol * unit) & (likely <= tol * unit), likely, bound) / unit
    estimated = when(wanted & ~(error <= tol), lambda: _estimate(driver, x, count), unknown)
    return bound, xp.minimum(error, estimated)


def _estimate(driver: Driver, x: Any, count: Any) -> Any:
    """The size of Newton's step, from windows that are wide whatever the solver's are."""
    layout, problem = driver.layout, driver.problem
    cut, alone = layout.widest, layout.widest.length >= problem.steps
    overlap = problem.steps if layout.whole else safe_overlap(problem)
    forgets = overlap < min(2 * layout.cut.length, layout.span, problem.steps)
    if forgets:
        cut = layout.cut._replace(overlap=overlap, frozen=True)
    _, totals = driver.sweep(_newton_squares, x, not (alone or forgets), cut=cut)
    squares = known(totals.sum)
    return _ESTIMATE_MARGIN * namespace(squares, count).sqrt(squares / count)


def _newton_squares(window: Window, x: Path, tied: bool, index: Array) -> tuple[None, Array]:
    """The squares of Newton's step in the core. If `tied`, the edges may hold it back."""
    step, exact = solve_hessian(window, x, window.gradient(x), 1e-3)
    rounding, scale = jnp.finfo(x.dtype).eps * jnp.abs(x), window.spread(x)
    # No path is nearer than its own rounding.
    error = jnp.abs(step) + rounding / 4
    if tied:
        # If the core follows a share q of its neighbours' error, the step shows only 1 - q of it.
        _, pull = jax.jvp(
            lambda x: window.gradient(x), (x,), (where_rows(~window.free, scale + 0 * x),)
        )
        followed = jnp.abs(solve_hessian(window, x, pull, 1e-2).value) / scale
        share = jnp.minimum(jnp.max(where_rows(window.core, followed)), 0.999)
        error += jnp.maximum(jnp.abs(step) - 2 * rounding, 0) * share / (1 - share)
    squares = window.squares(error, scale, window.core)
    return None, jnp.where(exact | jnp.isnan(squares), squares, jnp.inf)
