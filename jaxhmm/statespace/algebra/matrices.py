"""Small matrices that act on every row of a path, held as their diagonals where that suffices.

One matrix has shape (d,) or (d, d). A stack, with one for each step, has shape (T, d) or
(T, d, d), where T may be 1 for a matrix that never changes.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxhmm.core.linalg import einsum

Path = Float[Array, "T d"]
Matrix = Float[Array, " d"] | Float[Array, "d d"]
Stack = Float[Array, "#T d"] | Float[Array, "#T d d"]


def apply(matrix: Matrix, x: Array, axis: int = -1) -> Array:
    """The product of one `matrix` with each vector along the first or the last `axis` of x."""
    if matrix.ndim == 1:
        return x * matrix.reshape([-1 if k == axis % x.ndim else 1 for k in range(x.ndim)])
    return einsum("ij,j...->i..." if axis == 0 else "ij,...j->...i", matrix, x)


def apply_stack(stack: Stack, x: Float[Array, "#T d"]) -> Path:
    """The product of each row's matrix with that row."""
    if stack.ndim == 2:
        return stack * x
    return apply(stack[0], x) if len(stack) == 1 else contract(stack, x[:, None], 2)


def contract(first: Array, second: Array, axis: int) -> Array:
    """The sum of products along a short `axis`. XLA vectorises it only as a sum of slices."""
    part = functools.partial(jax.lax.index_in_dim, axis=axis, keepdims=False)
    terms = (part(first, k) * part(second, k) for k in range(first.shape[axis]))
    return functools.reduce(jnp.add, terms)


def full(matrix: Matrix) -> Float[Array, "d d"]:
    return jnp.diag(matrix) if matrix.ndim == 1 else matrix


def diagonal(matrix: Matrix) -> Float[Array, " d"]:
    return matrix if matrix.ndim == 1 else jnp.diagonal(matrix)


def product(first: Matrix, *others: Matrix) -> Matrix:
    for other in others:
        separate = first.ndim == other.ndim == 1
        first = first * other if separate else einsum("ij,jk->ik", full(first), full(other))
    return first


def restack(stack: Stack, dense: bool) -> Stack:
    """Whole matrices if `dense`, and otherwise only their diagonals."""
    if dense == (stack.ndim == 3):
        return stack
    return jax.vmap(full if dense else diagonal)(stack)


def where_rows(mask: Array, values: Array, otherwise: Array | float = 0) -> Array:
    """`values` in the rows that `mask` selects."""
    return jnp.where(mask.reshape(mask.shape + (1,) * (values.ndim - mask.ndim)), values, otherwise)


def stand_in(real: Array, values: Array) -> Array:
    """`values`, with a copy of a `real` row in each other row, for the user's code to see."""
    return where_rows(real, values, jax.lax.stop_gradient(values[jnp.argmax(real)][None]))


def earlier(values: Array) -> Array:
    """Row t holds `values[t - 1]`, and the first row zeros."""
    return jnp.pad(values[:-1], [(1, 0)] + [(0, 0)] * (values.ndim - 1))


def later(values: Array) -> Array:
    """Row t holds `values[t + 1]`, and the last row zeros."""
    return jnp.pad(values[1:], [(0, 1)] + [(0, 0)] * (values.ndim - 1))


def row_jacobians(function: Callable[[Path], Path], x: Path, dense: bool) -> Stack:
    """The Jacobian in each row of a function that treats rows separately.

    Unless `dense`, an estimate of its diagonal from one product, exact if it is diagonal.
    """
    _, derivative = jax.linearize(function, x)

    def along(direction: Array) -> Path:
        return derivative(jnp.broadcast_to(direction[None], x.shape))

    if dense:
        return jax.vmap(along, out_axes=2)(jnp.eye(x.shape[1], dtype=x.dtype))
    signs = jnp.asarray(np.random.default_rng(0).choice([-1, 1], x.shape[1]), x.dtype)
    return along(signs) * signs[None]


def gram_sum(transition: Matrix, covariance: Matrix, count: Array | int) -> tuple[Matrix, Matrix]:
    """A^count and the sum of A^j Σ A^jᵀ over j < count, by doubling."""
    if transition.ndim != covariance.ndim:
        transition, covariance = full(transition), full(covariance)

    def join(first: tuple[Array, Array], second: tuple[Array, Array]) -> tuple[Array, Array]:
        return product(first[0], second[0]), first[1] + product(first[0], second[1], first[0].T)

    def include_bit(index: Array, pair: tuple[Array, Array]) -> tuple[Array, Array]:
        doubled = join(pair, pair)
        longer = join((transition, covariance), doubled)
        bit = (count >> (30 - index)) & 1
        return jnp.where(bit, longer[0], doubled[0]), jnp.where(bit, longer[1], doubled[1])

    ones = jnp.ones(len(transition), transition.dtype)
    identity = ones if transition.ndim == 1 else jnp.diag(ones)
    return jax.lax.fori_loop(0, 31, include_bit, (identity, jnp.zeros_like(covariance)))
