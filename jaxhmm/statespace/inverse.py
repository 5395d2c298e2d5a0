"""Inverses of many small positive definite matrices at once."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxhmm.core.arrays import einsum

Square = Float[Array, "d d"]


@jax.custom_jvp
def invert(matrix: Square) -> tuple[Square, Float[Array, ""]]:
    """The inverse and the log-determinant, which is not finite unless the matrix is definite."""
    return _eliminate(matrix)


@invert.defjvp
def _invert_jvp(primals: tuple[Square], tangents: tuple[Square]) -> tuple[tuple, tuple]:
    (inverse, log_determinant), (change,) = invert(*primals), tangents
    moved = -einsum("ij,jk,kl->il", inverse, change, inverse), jnp.sum(inverse * change)
    return (inverse, log_determinant), moved


@jax.custom_batching.custom_vmap
def _eliminate(matrix: Float[Array, "d d *lanes"]) -> tuple[Array, Array]:
    """Gauss-Jordan elimination, which needs no pivoting here. LAPACK is slow on small matrices."""
    place = jnp.arange(len(matrix)).reshape(-1, *(1,) * (matrix.ndim - 2))

    def clear(matrix: Array, k: Array) -> tuple[Array, Array]:
        # The symmetric form of the sweep, which leaves minus the inverse.
        row, here = matrix[k], place == k
        pivot = row[k]
        # Rounding may leave a tiny pivot negative.
        scaled = jnp.where(here, -1, row) * jnp.where(pivot == 0, 0, 1 / jnp.abs(pivot))[None]
        rest = jnp.where(here[:, None] | here[None], 0, matrix)
        return rest - jnp.where(here, -1, row)[:, None] * scaled[None], pivot

    swept, pivots = jax.lax.scan(clear, matrix, jnp.arange(len(matrix)))
    return -swept, jnp.sum(jnp.log(pivots), 0)


@_eliminate.def_vmap
def _lanes_last(size: int, batched: list[bool], matrices: Array) -> tuple[tuple, tuple]:
    """With the batch innermost, every operation fills the vector units whatever d is."""
    inverses, log_determinants = _eliminate(jnp.moveaxis(matrices, 0, -1))
    return (jnp.moveaxis(inverses, -1, 0), jnp.moveaxis(log_determinants, -1, 0)), (True, True)
