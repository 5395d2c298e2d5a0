"""The mode and Laplace's approximation, in terms of the path's noises.

A backward pass carries the square root of the information that later data has on the state, and
finds each step's noise as a function of the state before. A forward pass then applies those. The
noise's covariance is never inverted, so it may be tiny or singular, and a flat start is only a
first noise without a prior.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxhmm.core.densities import HALF_LOG_2PI
from jaxhmm.core.iterate import Count, Iterate, Scalar, StoppingRule, iterate
from jaxhmm.core.linalg import einsum
from jaxhmm.statespace.algebra.matrices import Path, where_rows
from jaxhmm.statespace.algebra.roots import invert_upper, is_rounding, safe_sqrt, triangular
from jaxhmm.statespace.energy.window import WindowEnergy
from jaxhmm.statespace.kalman.system import System

# Where Newton's step gains less than this, its parabola holds and the energy is mostly rounding.
_SAFE_GAIN = 1e-3
_MOST_HALVINGS = 60


class Point(NamedTuple):
    """A path, and the noises that make it. A flat start has none."""

    x: Path
    noises: Path


class Smoothed(NamedTuple):
    """The normal law at the mode.

    Attributes:
        terms: each step's part of the log-likelihood. It is NaN if a flat start is left open.
        error: the size of the last Newton step, in standard deviations and in the predictors.
    """

    mode: Path
    covariances: Float[Array, "T d d"]
    terms: Float[Array, " T"]
    error: Scalar
    steps: Count


def smooth(window: WindowEnergy, rule: StoppingRule) -> Smoothed:
    """Exact for normal observations. Its results have first derivatives."""
    x = jnp.zeros((len(window.free), window.prior.dim))
    error, steps = jnp.zeros(()), jnp.int32(1)
    if not window.shared.quadratic:
        loop = _newton(jax.lax.stop_gradient(window), rule)
        x, error, steps = loop.state.x, loop.error, loop.steps
    # A step from the mode stays there, and has the mode's derivative.
    point, covariances, volumes = _solve(window, x)
    if not window.shared.quadratic:
        _, covariances, volumes = _solve(window, point.x)
    terms = where_rows(window.free, volumes - _energies(window, point))
    return Smoothed(point.x, covariances, terms, error, steps)


def _energies(window: WindowEnergy, point: Point) -> Float[Array, " T"]:
    misfit = jnp.sum(window.observation.energy(point.x, window.data), 1)
    return where_rows(window.free, misfit + jnp.sum(point.noises**2, 1) / 2)


def _newton(window: WindowEnergy, rule: StoppingRule) -> Iterate:
    """From the prior's mean. Any blend of two paths is a path, so a step may be shortened."""
    system = System.of(window.shared)

    def advance(x: Array, linked: Array) -> tuple[Array, Array]:
        return (x := jnp.where(linked, einsum("ij,j->i", system.transition, x), system.mean)), x

    def turn(loop: Iterate) -> Iterate:
        point, goal = loop.state, _solve(window, loop.state.x)[0]
        change, before = jax.tree.map(jnp.subtract, goal, point), _energies(window, point)
        weight = system.family.parabola(point.x, window.data).weight
        moves = system.family.loaded(change.x, window.data)
        decrement = jnp.sum(weight * moves**2) + jnp.sum(change.noises**2)

        def moved(halvings: Array) -> Point:
            return jax.tree.map(lambda a, b: a + b * 0.5**halvings, point, change)

        def too_far(halvings: Array) -> Array:
            gain = jnp.sum(before - _energies(window, moved(halvings)))
            enough = gain >= 0.1 * decrement * 0.5**halvings
            return ~enough & (decrement > _SAFE_GAIN) & (halvings < _MOST_HALVINGS)

        halvings = jax.lax.while_loop(too_far, lambda count: count + 1, jnp.zeros(()))
        # Without a mode the predictors keep moving, though the energy has nothing left to lose.
        squares = decrement + jnp.sum(jnp.where(weight > 0, moves, 0) ** 2) / moves.shape[1]
        error = jnp.sqrt(squares / jnp.sum(window.free))
        return loop.after(moved(halvings), 1, error)

    x = jax.lax.scan(advance, system.mean, window.linked)[1]
    return iterate(turn, Iterate.start(Point(x, jnp.zeros_like(x))), rule)


def _solve(
    window: WindowEnergy, x: Path
) -> tuple[Point, Float[Array, "T d d"], Float[Array, " T"]]:
    """The posterior with the likelihoods' parabolas at x, and each step's log volume."""
    system, dim = System.of(window.shared), window.prior.dim
    centre, _, slope, weight = system.family.parabola(x, window.data)
    root = safe_sqrt(weight)
    targets = root * centre - slope / jnp.where(weight > 0, root, 1)
    flat = (window.free & ~window.linked)[:, None] & system.flat[None]
    loaded = root[..., None] * system.family.loadings(window.data, dim)

    def move(linked: Array) -> Float[Array, "d 2d+1"]:
        """The state in terms of its noise, the state before, and 1."""
        first = jnp.hstack([system.start, 0 * system.transition, system.mean[:, None]])
        later = jnp.hstack([system.noise, system.transition, 0 * system.mean[:, None]])
        return jnp.where(linked, later, first)

    def backward(known: Float[Array, "d+1 d+1"], row: tuple) -> tuple[Array, tuple]:
        # Each row of `known` times (x, 1) is a standard normal error.
        loaded, target, linked, flat = row
        seen = jnp.vstack([known, jnp.hstack([loaded, -target[:, None]])])
        errors = einsum("ni,ij->nj", seen[:, :dim], move(linked)).at[:, -1].add(seen[:, dim])
        upper = triangular(jnp.vstack([jnp.eye(dim, 2 * dim + 1) * ~flat[:, None], errors]), dim)
        pivots = abs(jnp.diagonal(upper)[:dim])
        sizes = jnp.linalg.norm(jax.lax.stop_gradient(errors[:, :dim]), axis=0)
        pivots = jnp.where(flat & is_rounding(pivots, sizes), jnp.nan, pivots)
        volume = jnp.sum(HALF_LOG_2PI * flat - jnp.log(pivots))
        return jnp.where(linked, upper[dim:, dim:], 0), (upper[:dim], volume)

    def forward(state: tuple[Array, Array], row: tuple) -> tuple[tuple, tuple]:
        (upper, linked, flat), (x, covariance) = row, state
        x, covariance = jnp.where(linked, x, 0), jnp.where(linked, covariance, 0)
        spread, matrix, given = invert_upper(upper[:, :dim]), move(linked), jnp.append(x, 1)
        feedback = -einsum("ik,kj->ij", spread, upper[:, dim:])
        noise = einsum("ij,j->i", feedback, given)
        x = einsum("ij,j->i", matrix, jnp.concatenate([noise, given]))
        closed = matrix[:, dim:-1] + einsum("ik,kj->ij", matrix[:, :dim], feedback[:, :dim])
        own = einsum("ik,kj->ij", matrix[:, :dim], spread)
        covariance = einsum("ik,kl,jl->ij", closed, covariance, closed) + einsum(
            "ik,jk->ij", own, own
        )
        return (x, covariance), (Point(x, jnp.where(flat, 0, noise)), covariance)

    rows, nothing = (loaded, targets, window.linked, flat), jnp.zeros((dim + 1, dim + 1))
    uppers, volumes = jax.lax.scan(backward, nothing, rows, reverse=True)[1]
    start = nothing[0, 1:], nothing[1:, 1:]
    return *jax.lax.scan(forward, start, (uppers, window.linked, flat))[1], volumes
