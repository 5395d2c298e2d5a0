"""The M-step of a transition that depends on covariates."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxhmm.core.linalg import einsum
from jaxhmm.emissions import numerical
from jaxhmm.emissions.entrywise import sum_columns, under_ones
from jaxhmm.hmm.transitions import Logistic

# The curvature gains this many observations. Where the covariates separate the moves, the
# coefficients then stop growing once there is no likelihood left to gain.
_DAMPING = 1e-4


def move_statistics(scores: Any, inputs: Any, pairs: Float[Array, "K K T"]) -> Any:
    """What `move_step` needs of a block. The statistics of several blocks add."""
    moves = scores.transition
    if moves is None:
        return None
    if not isinstance(moves, Logistic):
        return numerical.derivatives(moves, lambda m: m.log_matrices(inputs), pairs)
    # Each row is a logistic regression, whose derivatives are far cheaper written out.
    probs, size = jnp.exp(moves.log_matrices(inputs)), moves.num_states
    x = under_ones(moves.regressors(inputs))
    visits = sum_columns(pairs)[:, None]
    expected, same = visits * probs, jnp.eye(size, dtype=x.dtype)[None, :, :, None]
    terms = [
        (pairs - expected)[:, :, None],
        (pairs * (1 - probs) ** 2 + (visits - pairs) * probs**2)[:, :, None],
        expected[:, :, None] * (same - probs[:, None]),
    ]
    products = x[:, None] * x[None]
    sums = einsum("ijkt,fgt->ijfkg", jnp.concatenate(terms, 2), products)
    return sums, einsum("it,ft->if", visits[:, 0], x * x)


def move_step(moves: Any, statistics: Any, frozen: frozenset[str]) -> Any:
    """A transition after one safeguarded Newton step."""
    if not isinstance(moves, Logistic):
        return numerical.newton_step(moves, statistics, frozen)
    sums, power = statistics
    size, width = power.shape
    moving = ~np.eye(size, dtype=bool)
    free = np.empty((size, size, width), bool)
    free[..., 0] = moves._baseline.support & ("baseline" not in frozen)
    free[..., 1:] = (moving & ("coefficients" not in frozen))[..., None]

    def row(sums: Float[Array, "K F K+2 F"], power: Array, free: Array) -> Float[Array, "K F"]:
        damping = jnp.tile(_DAMPING * power / jnp.maximum(power[0], 1e-20), size)
        hessian = -sums[:, :, 2:].reshape(free.size, free.size) - jnp.diag(damping)
        squares = jnp.diagonal(sums[:, :, 1], axis1=1, axis2=2)
        derivatives = sums[:, :, 0, 0].ravel(), hessian, squares.ravel()
        return numerical.newton_change(derivatives, free.ravel()).reshape(free.shape)

    change = jax.vmap(row)(sums, power, jnp.asarray(free))
    slopes = change[..., 1:][moving].reshape(moves._coefficients.shape)
    new = moves._baseline.raw + change[..., 0], moves._coefficients + slopes
    return eqx.tree_at(lambda m: (m._baseline.raw, m._coefficients), moves, new)
