"""The M-step of a chain in continuous time: one step of Fisher's scoring on its log rates.

The closed-form M-step, from expected jumps and times in each state, crawls when most jumps go
unseen. Here the gradient is exact, so the fixed points are the maxima. The information need not be,
and in full it would cost a derivative of every step's matrix by every rate.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxhmm.core.linalg import einsum
from jaxhmm.emissions import numerical
from jaxhmm.hmm.transitions.exponential import rough_exponential

LogWeights = Callable[..., Float[Array, "K K T"]]
"""(log rates, the gaps above their kinds, how to find exp(Qt)) -> the log weights of the moves."""

# Gaps are grouped by the nearest of these powers of two, in units of the fastest rate's mean wait.
_OCTAVES = np.arange(-10, 38)
# A step moves a typical log rate by at most so much.
_LONGEST_STEP = 2
_DIFFERENCE = 2.0**-7


class Statistics(NamedTuple):
    """Sums over the steps, for P rates with F parameters each.

    Attributes:
        gradients: each rate's slope at each step, times the products of two covariates.
        information: that of the steps that are not in the `groups`.
        groups: the expected pairs of states at each octave.
        moments: the covariates' squares and fourth powers.
    """

    gradients: Float[Array, "P F F"]
    information: Float[Array, "PF PF"]
    groups: Float[Array, "K K B"] | None
    moments: Float[Array, "2 F"]


def statistics(
    log_weights: LogWeights,
    log_rates: Float[Array, "K K #T"],
    x: Float[Array, "F T"],
    pairs: Float[Array, "K K T"],
    gaps: Float[Array, "2 T"],
) -> Statistics:
    """For expected `pairs` of states, and covariates `x` below a row of ones."""
    moving = ~np.eye(len(pairs), dtype=bool)
    if (count := moving.sum() * len(x)) > numerical.MOST_PARAMETERS:
        raise ValueError(
            f"The rates have {count} parameters, but their M-step takes at most "
            f"{numerical.MOST_PARAMETERS}. Use jaxhmm.fit_gradient."
        )
    moments = einsum("t,nft->nf", jnp.sum(pairs, (0, 1)), jnp.stack([x**2, x**4]))
    if len(x) > 1:
        sums = by_step(lambda logs: log_weights(logs, gaps), log_rates, x, pairs)
        return Statistics(*sums, None, moments)
    # The rates are the same at every step, so one gap can stand for all of about its length.
    (slopes,) = jax.vjp(lambda logs: log_weights(logs, gaps), log_rates)[1](pairs)
    octaves = ((jnp.log(gaps[0]) + jnp.max(log_rates)) / np.log(2)).clip(*_OCTAVES[[0, -1]])
    nearest = (jnp.round(octaves)[None] == _OCTAVES[:, None]).astype(pairs.dtype)
    groups, nothing = einsum("ijt,bt->ijb", pairs, nearest), jnp.zeros((count, count), pairs.dtype)
    return Statistics(slopes[moving][..., None], nothing, groups, moments)


def by_step(
    logs_of: Callable[[Array], Array],
    log_rates: Float[Array, "K K T"],
    x: Float[Array, "F T"],
    counts: Float[Array, "... T"],
) -> tuple[Float[Array, "P F F"], Float[Array, "PF PF"]]:
    """The gradients and the information of Σ counts · logs_of(log_rates)."""
    # With random signs, one pull-back's square is on average the sum of all the terms' squares.
    signs = np.random.default_rng(0).choice(np.array([-1, 1], counts.dtype), counts.shape)
    (both,) = jax.vmap(jax.vjp(logs_of, log_rates)[1])(jnp.stack([counts, signs * counts**0.5]))
    slopes, roots = both[:, ~np.eye(len(log_rates), dtype=bool)]
    roots = (roots[:, None] * x[None]).reshape(-1, x.shape[1])
    return einsum("pt,fgt->pfg", slopes, x[:, None] * x[None]), einsum("pt,qt->pq", roots, roots)


def step(
    log_weights: LogWeights,
    log_rates: Float[Array, "K K 1"],
    statistics: Statistics,
    free: Bool[Array | np.ndarray, "K K F"],
    kind: int,
) -> Float[Array, "K K F"]:
    """The change in each rate's logarithm and coefficients. Gaps count as being of one `kind`."""
    (gradients, information, groups, moments), moving = statistics, ~np.eye(len(free), dtype=bool)
    if groups is not None:
        information += _from_groups(log_weights, log_rates, groups, kind)
    # A rate is the exponential of its parameters, which adds its gradient to the curvature.
    own = np.eye(len(gradients), dtype=moments.dtype)[:, None, :, None] * gradients[:, :, None]
    hessian = jnp.reshape(own, information.shape) - information
    derivatives = gradients[:, 0].ravel(), hessian, jnp.diagonal(information)
    change = numerical.newton_change(derivatives, free[moving].ravel()).reshape(-1, free.shape[-1])
    # This is 1 for an indicator, however rare.
    reach = jnp.sqrt(moments[1] / jnp.maximum(moments[0], jnp.finfo(moments.dtype).tiny))
    change /= jnp.max(jnp.sum(abs(change) * reach[None], 1) / _LONGEST_STEP, initial=1)
    return jnp.zeros(free.shape, change.dtype).at[moving].set(change)


def _from_groups(
    log_weights: LogWeights,
    log_rates: Float[Array, "K K 1"],
    pairs: Float[Array, "K K B"],
    kind: int,
) -> Float[Array, "P P"]:
    """The information of so many `pairs` at each octave."""
    size, dtype = len(pairs), pairs.dtype
    relative = log_rates - jnp.max(log_rates).clip(jnp.finfo(dtype).min)
    gaps = np.array([2.0**_OCTAVES, np.full(len(_OCTAVES), kind)], dtype)
    # Differences are exact enough, and compile in half the time of derivatives.
    changes = np.eye(size**2 + 1, size**2, -1, dtype)[np.append(True, ~np.eye(size, dtype=bool))]
    moved = relative[None] + _DIFFERENCE * changes.reshape(-1, size, size, 1)
    logs = jax.vmap(lambda logs: log_weights(logs, gaps, rough_exponential))(moved)
    slopes = jnp.nan_to_num((logs[1:] - logs[:1]) / _DIFFERENCE, posinf=0, neginf=0)
    return einsum("pijb,qijb->pq", slopes, slopes * pairs[None])
