"""Square roots of matrices that may be singular."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxhmm.core.linalg import einsum


def is_rounding(value: Array, terms: Array) -> Array:
    """Whether `value`, a sum of `terms` of so much in size, would be zero in exact arithmetic."""
    # Its terms carry the errors of earlier sums, so a quarter of the digits are not trusted.
    return abs(value) <= 8 * jnp.finfo(value.dtype).eps ** 0.75 * terms


def safe_sqrt(x: Array) -> Array:
    """With a zero derivative at 0."""
    return jnp.where(x == 0, 0, jnp.sqrt(jnp.where(x == 0, 1, x)))


def semidefinite_factor(matrix: Float[Array, "d d"]) -> Float[Array, "d d"]:
    """Cholesky's factor, with a column of zeros for each variable that the earlier ones fix."""

    def eliminate(rest: Array, k: Array) -> tuple[Array, Array]:
        fixed = is_rounding(rest[k, k], matrix[k, k])
        column = jnp.where(fixed | (jnp.arange(len(rest)) < k), 0, rest[k])
        column /= jnp.sqrt(jnp.where(fixed, 1, rest[k, k]))
        return rest - jnp.outer(column, column), column

    return jax.lax.scan(eliminate, matrix, jnp.arange(len(matrix)))[1].T


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def triangular(rows: Float[Array, "m n"], solved: int) -> Float[Array, "n n"]:
    """An upper triangular R with RᵀR = rowsᵀ rows, for m ≥ n.

    QR has no derivative where columns are dependent. So only the first `solved` columns, which
    must not be, stay triangular as they move. The rest keep just the product right.
    """
    return jnp.linalg.qr(rows, mode="r")


@triangular.defjvp
def _triangular_jvp(solved: int, primals: tuple[Array], tangents: tuple[Array]) -> tuple:
    # This rule is right only to first order. JAX has no derivative of the raw form, so it refuses
    # a second one.
    reflectors, scales = jnp.linalg.qr(*primals, mode="raw")
    basis = jax.lax.linalg.householder_product(reflectors.T, scales)
    upper = jnp.triu(reflectors.T[: len(reflectors)])
    change = einsum("mi,mj->ij", basis, *tangents)
    if solved:
        inverse = invert_upper(upper[:solved, :solved])
        turn = jnp.tril(einsum("ik,kj->ij", change[:, :solved], inverse), -1)
        turn = jnp.pad(turn, ((0, 0), (0, len(upper) - solved)))
        change -= einsum("ik,kj->ij", turn - turn.T, upper)
    return upper, change


def invert_upper(upper: Float[Array, "d d"]) -> Float[Array, "d d"]:
    return jax.scipy.linalg.solve_triangular(upper, np.eye(len(upper), dtype=upper.dtype))
