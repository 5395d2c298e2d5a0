"""From the law of a count to the hazards of a stay, with full relative accuracy in the far tail."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxhmm.core.logspace import logsumexp
from jaxhmm.trellis.kernels.semirings import LOG

# Masses are summed this many times as far as the ages go. What lies beyond is then too small to
# matter, or large enough to be found by subtracting from 1.
REACH = 4


def log_tails(log_masses: Float[Array, "K N"], whole: bool) -> Float[Array, "K N+1"]:
    """log P(X ≥ n) for n = 0, ..., N. Unless the masses are the `whole` law, more lie beyond."""

    def add(tail: Float[Array, " K"], mass: Float[Array, " K"]) -> tuple[Array, Array]:
        return LOG.add_all([tail, mass]), tail

    rest = jnp.full(len(log_masses), -np.inf, log_masses.dtype) if whole else _rest(log_masses)
    tails = jax.lax.scan(add, rest, log_masses.T, reverse=True)[1]
    return jnp.pad(tails.T, [(0, 0), (1, 0)])


def log_hazards(
    log_masses: Float[Array, "C K N"], tails: Float[Array, "C K N+1"], ages: int
) -> tuple[Float[Array, "C K 1 D"], Float[Array, "C K 1 D"], Float[Array, "C K 1"]]:
    """The `hazard`, `survival` and `beyond` of `Stays`."""
    hazard, survival = (LOG.divide(x, tails[..., :-1]) for x in (log_masses, tails[..., 1:]))
    beyond = jnp.max(jax.lax.stop_gradient(survival[..., ages - 1 :]), -1, keepdims=True)
    return hazard[:, :, None, :ages], survival[:, :, None, :ages], beyond


def _rest(log_masses: Float[Array, "K N"]) -> Float[Array, " K"]:
    """The log mass beyond: by a geometric series if subtraction would leave only rounding."""
    eps, last = jnp.finfo(log_masses.dtype).eps, log_masses[:, -1]
    ratio = LOG.divide(last, log_masses[:, -2])
    falling = ratio < 0
    ratio = jnp.where(falling, ratio, -1).clip(-1e4)
    series = last + ratio - jnp.log(-jnp.expm1(ratio))
    left = -jnp.expm1(logsumexp(log_masses, 1))
    tiny = falling & (series < np.log(eps)) & (left < eps**0.5)
    return jnp.where(tiny, series, jnp.log(jnp.maximum(left, eps)))
