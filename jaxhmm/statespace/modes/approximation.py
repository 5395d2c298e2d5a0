"""Kernels of Laplace's approximation. All of them share one elimination of the Hessian."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxhmm.core.densities import HALF_LOG_2PI
from jaxhmm.core.iterate import StoppingRule
from jaxhmm.statespace.algebra.matrices import Path, where_rows
from jaxhmm.statespace.algebra.tridiagonal import Factor, factorise
from jaxhmm.statespace.energy.hessian import Solution, with_derivatives
from jaxhmm.statespace.energy.window import Rows, Shared, WindowEnergy, sum_by_sequence
from jaxhmm.statespace.kalman.smoother import smooth
from jaxhmm.statespace.modes.error import error_squares
from jaxhmm.statespace.solvers import Newton

_MOST_NEWTON_STEPS, _NEWTON_PATIENCE = 100, 10


class Approximation(NamedTuple):
    """`error_squares` are those of the mode, in the units of the tolerance, or 0 if unverified."""

    mode: Path
    std: Path
    log_likelihood: Float[Array, "*B"]
    error_squares: Float[Array, ""]


def approximate(
    shared: Shared, rows: Rows, x: Path, lengths: Int[Array, " B"] | None, verify: bool
) -> Approximation:
    """The normal law at the mode.

    Args:
        x: the mode, or if it is to be verified and the energy is quadratic, any path.
        lengths: those of the sequences, if each is to have its own log-likelihood.
        verify: whether to measure the error, by Newton's step.
    """
    window = WindowEnergy.whole(shared, rows)
    factor, squares = _factorise_at(window, x), jnp.zeros(())
    if verify:
        # If U is quadratic, one step lands on the mode, and a second measures its rounding.
        moved, step = _newton_steps(window, factor, x, 2 if shared.quadratic else 1)
        x = moved if shared.quadratic else x
        squares = error_squares(window, x, Solution(step, jnp.all(factor.pivots > 0)))
    std = jnp.sqrt(where_rows(window.free, factor.variances(), 1))
    total = sum_by_sequence(_log_likelihood_terms(window, x, factor), lengths)
    return Approximation(x, std, total, squares)


def marginal_likelihood(window: WindowEnergy, start: Path) -> tuple[Float[Array, ""], Path]:
    """The approximation to log p(y), which has a first derivative, and the mode."""
    # To near rounding, since the log-determinant moves with the mode at first order.
    rule = StoppingRule(
        float(jnp.finfo(start.dtype).eps) ** 0.7, _MOST_NEWTON_STEPS, _NEWTON_PATIENCE
    )
    if window.shared.needs_kalman:
        # The smoother takes a last step of its own, which squares the error.
        found = smooth(window, rule._replace(tol=rule.tol**0.5))
        return jnp.sum(found.terms), jax.lax.stop_gradient(found.mode)
    fixed, start = jax.lax.stop_gradient((window, start))
    if window.shared.quadratic:
        # Neither H nor, to first order, U moves with the mode, so that needs no derivative.
        factor = _factorise_at(window, start)
        x = mode = _newton_steps(fixed, jax.lax.stop_gradient(factor), start, 3)[0]
    else:
        mode = Newton().minimise(fixed, start, rule).state[0]
        x = with_derivatives(window, mode)
        factor = _factorise_at(window, x)
    return jnp.sum(_log_likelihood_terms(window, x, factor)), mode


def _newton_steps(window: WindowEnergy, factor: Factor, x: Path, count: int) -> tuple[Path, Path]:
    """The path after so many steps with one factor, and the last step."""

    def newton(_: Array | int, state: tuple[Path, Path]) -> tuple[Path, Path]:
        step = factor.solve(window.gradient(state[0]))
        return state[0] - step, step

    return jax.lax.fori_loop(0, count, newton, (x, x))


def _factorise_at(window: WindowEnergy, mode: Path) -> Factor:
    return factorise(window.curvature(mode, exact=True), differentiable=True)


def _log_likelihood_terms(window: WindowEnergy, mode: Path, factor: Factor) -> Float[Array, "T 1"]:
    """Terms that add up to -U(mode) - ½ log det(H / 2π)."""
    volume = where_rows(window.free, jnp.log(factor.pivots) / 2 - HALF_LOG_2PI)
    # Each step's terms nearly cancel, so they are joined before the long sum.
    return -jnp.sum(window.terms(mode), 1, keepdims=True) - jnp.sum(volume, 1, keepdims=True)
