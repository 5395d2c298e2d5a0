"""Solving with the Hessian of a window: Newton's step, and implicit derivatives."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool

from jaxhmm.statespace.algebra.matrices import Path
from jaxhmm.statespace.algebra.tridiagonal import factorise
from jaxhmm.statespace.energy.window import Window

_MOST_PRODUCTS = 2000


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
    value, exact = _conjugate_gradients(product, factor.solve, rhs, accuracy)
    return Solution(value, exact & definite)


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
    accuracy: float,
) -> Solution:
    """JAX's own does not stop at negative curvature, which a non-convex energy has."""
    first = precondition(rhs)
    goal = accuracy**2 * jnp.sum(rhs * first)

    def running(search: _Search) -> Array:
        return (search.misfit > goal) & (search.count < _MOST_PRODUCTS) & search.curved_up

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
