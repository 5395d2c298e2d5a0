"""Solving with the Hessian of a window: Newton's step, and implicit derivatives."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool

from jaxhmm.statespace.algebra import matrices
from jaxhmm.statespace.algebra.matrices import Path, apply
from jaxhmm.statespace.algebra.steady import Columns, SteadyFactor
from jaxhmm.statespace.algebra.tridiagonal import factorise
from jaxhmm.statespace.energy.window import WindowEnergy
from jaxhmm.statespace.observations import AbstractLinked

_MOST_PRODUCTS = 2000
# So many products with the steady factor take as long as one exact elimination.
_MOST_STEADY_PRODUCTS = 30


class Solution(NamedTuple):
    """H⁻¹ rhs if `exact`. Otherwise, for a gradient, still a direction of descent."""

    value: Path
    exact: Bool[Array, ""]


def solve_hessian(window: WindowEnergy, x: Path, rhs: Path, accuracy: float) -> Solution:
    """Solves ∇²U(x) s = rhs: by elimination where that is exact, and otherwise by conjugate
    gradients to this relative `accuracy`, with elimination as the preconditioner."""
    factor = factorise(window.curvature(x))
    definite = jnp.all(factor.pivots > 0)
    if window.convex and (window.separable or window.dense):
        return Solution(factor.solve(rhs), definite)
    _, product = jax.linearize(window.gradient, x)
    value, exact = _conjugate_gradients(product, factor.solve, rhs, accuracy, _MOST_PRODUCTS)
    return Solution(value, exact & definite)


def solve_steadily(window: WindowEnergy, x: Path, rhs: Path, accuracy: Array) -> Solution:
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

    times = functools.partial(apply, axis=0)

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
    first, initial = jnp.argmax(window.free), matrices.full(precision)
    for mask, start in starts:
        initial = jnp.where(mask[first], start, initial)
    # Unless the curvature is constant, the far lags are not worth their time.
    solve = factor.solver(window.linked, first, initial, accuracy if observation.quadratic else 0.1)

    def precondition(residual: Columns) -> Columns:
        return jnp.where(window.free[None], solve(residual), 0)

    solution = _conjugate_gradients(product, precondition, rhs.T, accuracy, _MOST_STEADY_PRODUCTS)
    return Solution(solution.value.T, solution.exact)


def with_derivatives(window: WindowEnergy, mode: Path) -> Path:
    """`mode`, which moves with the window's parameters and data so that ∇U stays zero."""
    fixed, mode = jax.lax.stop_gradient((window, mode))
    accuracy = 10 * float(jnp.finfo(mode.dtype).eps)

    def solve(_: Callable, rhs: Path) -> Path:
        return solve_hessian(fixed, mode, jnp.where(fixed.free[:, None], rhs, 0), accuracy).value

    def tangent_solve(product: Callable, rhs: Path) -> Path:
        return jax.lax.custom_linear_solve(product, rhs, solve, symmetric=True)

    return jax.lax.custom_root(lambda x: window.gradient(x), mode, lambda _, x: x, tangent_solve)


class _ConjugateState(NamedTuple):
    """`misfit` is rᵀM⁻¹r for the latest residual r that was measured, and `goal` its target."""

    solution: Path
    residual: Path
    direction: Path
    misfit: Array
    goal: Array
    count: Array
    curved_up: Array


def _conjugate_gradients(
    product: Callable[[Path], Path],
    precondition: Callable[[Path], Path],
    rhs: Path,
    accuracy: float | Array,
    most_products: int,
) -> Solution:
    """JAX's own does not stop at negative curvature, which a non-convex energy has.

    A turn begins with the preconditioner, so that it is compiled once.
    """

    def unfinished(state: _ConjugateState) -> Array:
        return (state.misfit > state.goal) & (state.count <= most_products) & state.curved_up

    def turn(state: _ConjugateState) -> _ConjugateState:
        smoothed, first = precondition(state.residual), state.count == 0
        misfit = jnp.sum(state.residual * smoothed)
        state = state._replace(
            direction=smoothed + misfit / state.misfit * state.direction,
            misfit=misfit,
            goal=jnp.where(first, accuracy**2 * misfit, state.goal),
            count=state.count + 1,
        )
        return jax.lax.cond(unfinished(state), descend, lambda state: state, state)

    def descend(state: _ConjugateState) -> _ConjugateState:
        image = product(state.direction)
        curvature = jnp.sum(state.direction * image)
        up = curvature > 0
        # Where the energy curves down, the preconditioner's step is as good a guess as any.
        length = jnp.where(up, state.misfit / curvature, state.count == 1)
        solution = state.solution + length * state.direction
        residual = state.residual - length * image
        return state._replace(solution=solution, residual=residual, curved_up=up)

    zeros, zero = jnp.zeros_like(rhs), jnp.zeros((), rhs.dtype)
    start = _ConjugateState(0 * rhs, rhs, zeros, zero + 1, zero, jnp.int32(0), jnp.bool_(True))
    state = jax.lax.while_loop(unfinished, turn, start)
    return Solution(state.solution, state.curved_up & (state.misfit <= state.goal))
