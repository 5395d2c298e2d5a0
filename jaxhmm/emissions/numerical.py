"""The M-step of a family that has no closed form: one safeguarded Newton step (Lange, 1995).

The gradient and the Hessian add over blocks of data, as sufficient statistics do. Baum-Welch
shortens any step that lowers the likelihood.
"""

from collections.abc import Callable
from typing import TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, ArrayLike, Bool, Float, PyTree

from jaxhmm.core.linalg import einsum
from jaxhmm.core.names import as_parameter, covers, leaf_names, parameters

Emission = TypeVar("Emission")
Derivatives = tuple[Float[Array, " P"], Float[Array, "P P"], Float[Array, " P"]]
Names = set[str]
MOST_PARAMETERS = 500
# The curvature that a logarithm gains, and the longest step that a small one takes.
_DAMPING, _LONGEST_STEP = 1e-6, 4


def derivatives(
    emission: Emission, log_density: Callable[[Emission], Array], weights: Float[Array, "K T"]
) -> Derivatives:
    """The gradient and Hessian of Σ weights · log_density, and the weighted squared scores."""
    arrays, rest = eqx.partition(emission, eqx.is_inexact_array)
    flat, unravel = ravel_pytree(arrays)
    if flat.size > MOST_PARAMETERS:
        raise ValueError(
            f"{type(emission).__name__} has {flat.size} parameters, but the numerical M-step takes "
            f"at most {MOST_PARAMETERS}. Use jaxhmm.fit_gradient, or give the family an `m_step`."
        )

    def terms(x: Array) -> Array:
        return jnp.where(weights > 0, log_density(eqx.combine(unravel(x), rest)), 0)

    gradient = jax.grad(lambda x: jnp.sum(weights * terms(x)))

    def along(direction: Array) -> tuple[Array, Array, Array]:
        score = jax.jvp(terms, (flat,), (direction,))[1]
        curvature = jax.jvp(gradient, (flat,), (direction,))[1]
        return jnp.sum(weights * score), curvature, jnp.sum(weights * score**2)

    return jax.lax.map(along, jnp.eye(flat.size, dtype=flat.dtype))


def linear_derivatives(
    terms: Callable[[Array], Float[Array, "K U T"]],
    predictors: Float[Array, "K U M T"],
    weights: Float[Array, "K T"],
    x: Float[Array, "F T"],
) -> Derivatives:
    """The same by the M·F coefficients of `x` in each group of predictors, by the chain rule."""
    scores, curve = jax.linearize(jax.grad(lambda p: jnp.sum(terms(p))), predictors)
    size, weights = predictors.shape[2], weights[:, None, None]
    directions = (
        jnp.eye(size, dtype=x.dtype)[:, None, None, :, None] + jnp.zeros_like(predictors)[None]
    )
    curvature = jnp.where(weights[None] > 0, weights[None] * jax.vmap(curve)(directions), 0)
    scores = jnp.where(weights > 0, scores, 0)
    hessian = einsum("akubt,fgt->kuafbg", curvature, x[:, None] * x[None])
    shape = (*predictors.shape[:2], size * len(x))
    return (
        einsum("kuat,ft->kuaf", weights * scores, x).reshape(shape),
        hessian.reshape(*shape, -1),
        einsum("kuat,ft->kuaf", weights * scores**2, x * x).reshape(shape),
    )


def newton_step(
    emission: Emission, statistics: Derivatives, frozen: frozenset[str], logs: Names | None = None
) -> Emission:
    """`emission` after `newton_change`. The leaves named in `logs` hold logarithms."""
    arrays, rest = eqx.partition(emission, eqx.is_inexact_array)
    flat, unravel = ravel_pytree(arrays)
    names, sizes = leaf_names(arrays), [leaf.size for leaf in jax.tree.leaves(arrays)]
    free = np.repeat([not covers(frozen, name) for name in names], sizes)
    logs = logarithmic(emission) if logs is None else logs
    # On its way to a boundary a logarithm loses its curvature, and a step would have no limit.
    bounded, (gradient, hessian, squares) = np.repeat([n in logs for n in names], sizes), statistics
    damping = jnp.diag(jnp.where(bounded & (squares > 0), _DAMPING, 0).astype(flat.dtype))
    change = newton_change((gradient, hessian - damping, squares), free)
    longest = jnp.where(bounded, jnp.maximum(_LONGEST_STEP, flat), np.inf)
    return eqx.combine(unravel(flat + change.clip(-longest, longest)), rest)


def logarithmic(model: PyTree) -> Names:
    """The parameters that are stored like logarithms."""
    return {name for name, part in parameters(model) if as_parameter(part).logarithmic}


def newton_change(statistics: Derivatives, free: Bool[ArrayLike, " P"]) -> Float[Array, " P"]:
    """An ascent step that is Newton's near a maximum, and means the same in any units."""
    gradient, hessian, squares = statistics
    size = jnp.maximum(squares, jnp.abs(jnp.diagonal(hessian)))
    unit = jnp.where((size > 0) & free, jax.lax.rsqrt(size), 0)
    values, vectors = jnp.linalg.eigh(-hessian * jnp.outer(unit, unit))
    slope = einsum("pq,p->q", vectors, unit * gradient)
    # Far from a maximum the curvature may vanish or change sign, and the scores limit the step.
    floor = jnp.clip(jnp.abs(slope) / 10, 1e-4, 0.25)
    return unit * einsum("pq,q->p", vectors, slope / jnp.maximum(jnp.abs(values), floor))
