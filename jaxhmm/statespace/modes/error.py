"""Kernels for the error of a path, in the units of the tolerance: proved, or by Newton's step."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxhmm.statespace.algebra.matrices import Path, where_rows
from jaxhmm.statespace.energy.hessian import Solution, solve_hessian
from jaxhmm.statespace.energy.window import Rows, Shared, WindowEnergy
from jaxhmm.statespace.modes.certificate import CertificateSums, error_bounds
from jaxhmm.statespace.observations import AbstractObservation

# Newton's step is within a few percent of a small error, and windows may hide a tenth of it.
_MARGIN = 1.25


def proved_error(
    shared: Shared,
    family: AbstractObservation,
    sums: CertificateSums,
    sample: tuple[Rows, Path],
    sizes: Float[Array, "2"],
    tol: Float[Array, ""],
) -> Float[Array, "2"]:
    """The bound on the Euclidean distance, and the root-mean-square error that follows from it.

    Args:
        sample: some rows and their states, which give the unit of the tolerance.
        sizes: the steps in all, and in the longest sequence.
    """
    bound, without_rounding = error_bounds(shared.prior, family, sums, sizes[1])
    spread = WindowEnergy.whole(shared, sample[0]).spread(sample[1])
    unit = spread.min() * jnp.sqrt(sizes[0] * shared.prior.dim)
    only_rounding = (bound > tol * unit) & (without_rounding <= tol * unit)
    return jnp.stack([bound, jnp.where(only_rounding, without_rounding, bound) / unit])


def newton_squares(window: WindowEnergy, x: Path, tied: bool, index: Array) -> tuple[None, Array]:
    """One window's `error_squares`. If `tied`, its frozen edges may hold Newton's step back."""
    solution = solve_hessian(window, x, window.gradient(x), 1e-3)
    if not tied:
        return None, error_squares(window, x, solution)
    # If the core follows a share q of its neighbours' error, the step shows only 1 - q of it.
    scale = window.spread(x)
    _, pull = jax.jvp(
        lambda x: window.gradient(x), (x,), (where_rows(~window.free, scale + 0 * x),)
    )
    followed = jnp.abs(solve_hessian(window, x, pull, 1e-2).value) / scale
    share = jnp.minimum(jnp.max(where_rows(window.core, followed)), 0.999)
    size, rounding = jnp.abs(solution.value), jnp.finfo(x.dtype).eps * jnp.abs(x)
    size += jnp.maximum(size - 2 * rounding, 0) * share / (1 - share)
    return None, error_squares(window, x, Solution(size, solution.exact))


def error_squares(window: WindowEnergy, x: Path, step: Solution) -> Float[Array, ""]:
    """The estimated squares of the error, summed over the core, given Newton's `step` from x."""
    # No path is nearer than its own rounding.
    error = jnp.abs(step.value) + jnp.finfo(x.dtype).eps * jnp.abs(x) / 4
    squares = _MARGIN**2 * window.squares(error, window.spread(x), window.core)
    return jnp.where(step.exact | jnp.isnan(squares), squares, jnp.inf)
