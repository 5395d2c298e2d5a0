"""Products at full precision."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike


def einsum(subscripts: str, *operands: ArrayLike) -> Array:
    """`jnp.einsum` at full precision. By default, accelerators round its factors to 10 bits."""
    return jnp.einsum(subscripts, *operands, precision=jax.lax.Precision.HIGHEST)
