"""Solving with the Hessian of a window: Newton's step, and implicit derivatives."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool

from jaxhmm.statespace.algebra import matrices
from jaxhmm.statespace.algebra.matrices import Path
from jaxhmm.statespace.algebra.steady import Columns, SteadyFactor, times
from jaxhmm.statespace.algebra.tridiagonal import factorise
from jaxhmm.statespace.energy.window import Window
from jaxhmm.statespace.observations import AbstractLinked

_MOST_PRODUCTS = 2000
# So many products with the steady factor take as long as one exact elimination.
_MOST_STEADY_PRODUCTS = 30


class Solution(NamedTuple):
    """H⁻¹ rhs if `exact`. Otherwise, for a gradient, still a direction of descent."""

    value: Path
    exact: Bool[Array, ""]


def solve_hessian(window: Window, x: Path, rhs: Path, accuracy: float) -> Solution:
    """Solves ∇²U(x) s = rhs: by elimination where that is exact, and otherwise by conjugate
    gradients to this relative `accuracy`, with elimination as the preconditioner."""
    factor = factorise(window.curvature(x))
    definite = jnp.all(factor.pivots > 0)
    if window.convex and (window.separable or window.dense):
        return Solution(factor.solve(rhs), definite)
    _, product = jax.linearize(window.gradient, x)
    value, exact = _conjugate_gradients(product, factor.solve, rhs, accuracy, _MOST_PRODUCTS)
    return Solution(value, exact & definite)


def solve_steadily(window: Window, x: Path, rhs: Path, accuracy: Array) -> Solution:
    """`solve_hessian` for normal dynamics and linked observations, at O(T d²) a product.

    The preconditioner is the Hessian with the observations' curvature averaged over time.
    """
    observation, parts = window.observation, window.prior.gaussian_parts
    assert isinstance(observation, AbstractLinked) and parts is not None
    transition, precision = parts[0], parts[1].precision
    starts = [(mask, law.weight(x, dense=True)[0]) for mask, law in window.starts]
    weights = observation.channel_curvature(x, window.data).T
    loading = jnp.ones_like(x[0]) if observation.loading is None else observation.loading
    # Outside the loop, or XLA folds the transposes into slower products.
    pull_back, unload = transition.T, loading.T

    def product(v: Columns) -> Columns:
        innovations = v - jnp.pad(times(transition, v)[:, :-1], ((0, 0), (1, 0)))
        force = jnp.where(window.linked[None], times(precision, innovations), 0)
        image = force - jnp.pad(times(pull_back, force)[:, 1:], ((0, 0), (0, 1)))
        image += times(unload, weights * times(loading, v))
        for mask, start in starts:
            image += jnp.where(mask[None], times(start, v), 0)
        return jnp.where(window.free[None], image, 0)

    mean = jnp.sum(weights, 1) / jnp.maximum(jnp.sum(window.free), 1)
    factor = SteadyFactor.of(matrices.product(unload, mean, loading), transition, precision)
    first, opening = jnp.argmax(window.free), matrices.full(precision)
    for mask, start in starts:
        opening = jnp.where(mask[first], start, opening)
    # Unless the curvature is constant, the far lags are not worth their time.
    solve = factor.solver(window.linked, first, opening, accuracy if observation.quadratic else 0.1)

    def precondition(residual: Columns) -> Columns:
        return jnp.where(window.free[None], solve(residual), 0)

    solution = _conjugate_gradients(product, precondition, rhs.T, accuracy, _MOST_STEADY_PRODUCTS)
    return Solution(solution.value.T, solution.exact)


@jax.jit
def with_derivatives(window: Window, mode: Path) -> Path:
    """`mode`, which moves with the window's parameters and data so that ∇U stays zero."""
    fixed, mode = jax.lax.stop_gradient((window, mode))
    accuracy = 10 * float(jnp.finfo(mode.dtype).eps)

    def solve(_: Callable, rhs: Path) -> Path:
        return solve_hessian(fixed, mode, jnp.where(fixed.free[:, None], rhs, 0), accuracy).value

    def tangent_solve(product: Callable, rhs: Path) -> Path:
        return jax.lax.custom_linear_solve(product, rhs, solve, symmetric=True)

    return jax.lax.custom_root(lambda x: window.gradient(x), mode, lambda _, x: x, tangent_solve)


class _Search(NamedTuple):
    solution: Path
    residual: Path
    direction: Path
    misfit: Array
    count: Array
    curved_up: Array


def _conjugate_gradients(
    product: Callable[[Path], Path],
    precondition: Callable[[Path], Path],
    rhs: Path,
    accuracy: float | Array,
    most_products: int,
) -> Solution:
    """JAX's own does not stop at negative curvature, which a non-convex energy has."""
    first = precondition(rhs)
    goal = accuracy**2 * jnp.sum(rhs * first)

    def running(search: _Search) -> Array:
        return (search.misfit > goal) & (search.count < most_products) & search.curved_up

    def improve(search: _Search) -> _Search:
        image = product(search.direction)
        curvature = jnp.sum(search.direction * image)
        up = curvature > 0
        # Where the energy curves down, the preconditioner's step is as good a guess as any.
        length = jnp.where(up, search.misfit / curvature, search.count == 0)
        residual = search.residual - length * image
        smoothed = precondition(residual)
        misfit = jnp.sum(residual * smoothed)
        direction = smoothed + misfit / search.misfit * search.direction
        solution = search.solution + length * search.direction
        return _Search(solution, residual, direction, misfit, search.count + 1, up)

    start = _Search(0 * rhs, rhs, first, jnp.sum(rhs * first), jnp.int32(0), jnp.bool_(True))
    search = jax.lax.while_loop(running, improve, start)
    return Solution(search.solution, search.curved_up & (search.misfit <= goal))
