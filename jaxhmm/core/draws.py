"""Draws of counts that are right at any size, from any kind of key.

JAX's rejection tests lose their digits once the variance is large. There the Cornish-Fisher
expansion is closer to the law than any sample can tell.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

_LARGE_VARIANCE = 2e3
# Beyond so many trials, a binomial law of small variance is Poisson's to within 0.2%.
_MANY_TRIALS = 1e6


def draw_poisson(key: PRNGKeyArray, rate: Array) -> Float[Array, "..."]:
    """Poisson(rate), as floats."""
    small, large = jax.random.split(key)
    # JAX draws Poisson variates from one kind of key only.
    small = jax.random.wrap_key_data(jax.random.bits(small, (2,), "uint32"), impl="threefry2x32")
    exact = jax.random.poisson(small, jnp.minimum(rate, _LARGE_VARIANCE))
    return jnp.where(rate < _LARGE_VARIANCE, exact, _expansion(large, rate, rate, 1, 1))


def draw_binomial(key: PRNGKeyArray, trials: ArrayLike, probs: Array) -> Float[Array, "..."]:
    """Binomial(trials, probs), as floats."""
    # Trials that are known to be few need only the exact method, and only that is compiled.
    known_few = isinstance(trials, int | np.ndarray) and np.max(trials) <= _MANY_TRIALS
    trials, probs = jnp.broadcast_arrays(jnp.asarray(trials, probs.dtype), probs)
    exact = jax.random.binomial(key, jnp.minimum(trials, _MANY_TRIALS), probs, dtype=probs.dtype)
    if known_few:
        return exact
    rare, mean = jnp.minimum(probs, 1 - probs), trials * probs
    variance = mean * (1 - probs)
    few = draw_poisson(key, trials * rare)
    few = jnp.where(probs <= 0.5, few, trials - few)
    many = _expansion(key, mean, variance, 1 - 2 * probs, 1 - 6 * probs * (1 - probs))
    return jnp.where(
        trials <= _MANY_TRIALS, exact, jnp.where(variance < _LARGE_VARIANCE, few, many)
    )


def _expansion(
    key: PRNGKeyArray, mean: Array, variance: Array, third: ArrayLike, fourth: ArrayLike
) -> Array:
    """Counts whose third and fourth cumulants are these multiples of the variance."""
    z, root = jax.random.normal(key, mean.shape, mean.dtype), jnp.sqrt(variance)
    bend = 3 * fourth * (z * z - 3) - 2 * third * third * (2 * z * z - 5)
    return jnp.round(mean + root * z + third * (z * z - 1) / 6 + z * bend / (72 * root))
