"""Log arithmetic whose values and derivatives stay free of NaN at zero probability."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float


def safe_log(x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """log x, with -inf and a zero derivative at 0."""
    return jnp.where(x == 0, -jnp.inf, jnp.log(jnp.where(x == 0, 1, x)))


def finite_or_zero(x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """x with 0 for -inf, so that subtracting it from -inf gives -inf and not NaN."""
    return jnp.where(x == -jnp.inf, 0, x)


def logsumexp(x: Float[Array, "..."], axis: int, keepdims: bool = False) -> Float[Array, "..."]:
    """log Σ exp x along `axis`, with zero derivatives where every term is -inf."""
    top = finite_or_zero(jax.lax.stop_gradient(jnp.max(x, axis, keepdims=True)))
    total = safe_log(jnp.sum(jnp.exp(x - top), axis, keepdims=True)) + top
    return total if keepdims else jnp.squeeze(total, axis)
