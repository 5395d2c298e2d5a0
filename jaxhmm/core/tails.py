"""The distribution functions of the gamma and beta laws, for parameters of any size.

JAX's own lose all accuracy at large parameters. There the signed root of the deviance, corrected
for skew, is standard normal to within O(1 / parameter).
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxhmm.core.densities import deviance
from jaxhmm.core.logspace import safe_log


def gamma_cdf(shape: Array, x: Array, upper: bool = False) -> Float[Array, "..."]:
    """P(X ≤ x), or with `upper` P(X > x), for X ~ Gamma(shape, 1)."""
    large = shape > _large(x)
    root = jnp.sign(x - shape) * jnp.sqrt(2 * deviance(shape, x, safe_log(x)))
    score = root + 1 / (3 * jnp.sqrt(shape))
    regularised = jax.scipy.special.gammaincc if upper else jax.scipy.special.gammainc
    exact = regularised(jnp.where(large, 1, shape), x)
    return jnp.where(large, jax.scipy.special.ndtr(-score if upper else score), exact)


def beta_cdf(a: Array, b: Array, p: Array, q: Array) -> Float[Array, "..."]:
    """P(X ≤ p) for X ~ Beta(a, b). Giving q = 1 - p too keeps its digits where it is small."""
    a, b, p, q = jnp.broadcast_arrays(a, b, p, q)
    total, least, most = a + b, jnp.minimum(a, b), jnp.maximum(a, b)
    both = least > _large(p)
    one = ~both & (most > 30 * _large(p))

    misfit = sum(deviance(n, total * x, safe_log(total * x)) for n, x in ((a, p), (b, q)))
    skew = (b - a) / (3 * jnp.sqrt(a * total) * jnp.sqrt(b))
    normal = jax.scipy.special.ndtr(jnp.sign(b * p - a * q) * jnp.sqrt(2 * misfit) + skew)
    # With only b large, -log(1 - X) is gamma. With only a large, -log X is.
    x = -(most + (least - 1) / 2) * jnp.log1p(-jnp.where(a < b, p, q))
    gamma = jnp.where(a < b, gamma_cdf(least, x), gamma_cdf(least, x, upper=True))
    exact = jax.scipy.special.betainc(jnp.where(both | one, 1, a), jnp.where(both | one, 1, b), p)
    return jnp.where(both, normal, jnp.where(one, gamma, exact))


def _large(like: Array) -> float:
    return 100 if like.dtype == jnp.float32 else 1e4
