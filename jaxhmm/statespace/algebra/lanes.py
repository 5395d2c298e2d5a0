"""Recursions on small matrices, with many windows side by side along a last axis of lanes.

With lanes innermost, every operation fills the vector units whatever d is. LAPACK, which takes
one matrix at a time, is ten times slower. An array with one lane is shared by all.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree

from jaxhmm.core.linalg import einsum
from jaxhmm.statespace.algebra.matrices import apply, contract
from jaxhmm.statespace.algebra.sizes import DENSE_LIMIT, KernelPlan

Squares = Float[Array, "d d #W"]

# For one matrix of these sizes LAPACK is faster. A larger one would wake OpenBLAS's threads, whose
# spinning beside ours costs far more than the work.
_LAPACK_SIZES = range(13, DENSE_LIMIT)
# Up to this size, a loop or a library call for a block takes longer than its arithmetic.
_TINY = 3


def in_lanes(
    function: Callable[..., PyTree], differentiable: bool = False
) -> Callable[..., PyTree]:
    """Hides the lanes of `function`: a call has one, and `vmap` adds more at the back.

    Reverse mode cannot pass a custom batching rule, so `differentiable` does without it.
    """
    mapped = jax.custom_batching.custom_vmap(function)

    @mapped.def_vmap
    def merge(size: int, batched: list[bool], *arrays: Array) -> tuple[PyTree, PyTree]:
        lanes = max(array.shape[-1] for array in arrays)

        def widen(array: Array, has_batch: bool) -> Array:
            if not has_batch and array.shape[-1] == 1:
                return array
            array = jnp.moveaxis(array, 0, -2) if has_batch else array[..., None, :]
            shape = array.shape[:-2]
            return jnp.broadcast_to(array, (*shape, size, lanes)).reshape(*shape, size * lanes)

        def split(array: Array) -> Array:
            return jnp.moveaxis(array.reshape(*array.shape[:-1], size, lanes), -2, 0)

        results = jax.tree.map(split, mapped(*map(widen, arrays, batched)))
        return results, jax.tree.map(lambda _: True, results)

    def call(*arrays: Array) -> PyTree:
        results = (function if differentiable else mapped)(*(array[..., None] for array in arrays))
        return jax.tree.map(lambda array: array[..., 0], results)

    return call


def multiply(left: Squares, right: Float[Array, "d *columns #W"]) -> Float[Array, "d *columns W"]:
    if left.shape[-1] == 1 and len(left) > _TINY:
        return apply(left[..., 0], right, axis=0)
    return contract(left if right.ndim == 2 else left[:, :, None], right[None], 1)


def sandwich(outer: Squares, inner: Squares) -> Squares:
    """outer inner outerᵀ, for a symmetric `inner`."""
    return multiply(outer, multiply(outer, inner).swapaxes(0, 1))


@jax.custom_jvp
def invert(matrix: Squares) -> tuple[Squares, Float[Array, "d W"]]:
    """The inverse and the pivots, which are all positive if the matrix is definite."""
    if matrix.shape[-1] > 1 or len(matrix) not in _LAPACK_SIZES:
        return _sweep_out(matrix)
    inverse, pivots = (part[..., None] for part in invert_definite(matrix[..., 0]))
    return jax.lax.cond(jnp.all(pivots > 0), lambda: (inverse, pivots), lambda: _sweep_out(matrix))


def invert_definite(matrix: Float[Array, "d d"]) -> tuple[Float[Array, "d d"], Float[Array, " d"]]:
    """The inverse and the pivots by Cholesky's method. They are NaN unless it is definite."""
    factor = jax.lax.linalg.cholesky(matrix, symmetrize_input=False)
    whitener = jax.scipy.linalg.solve_triangular(
        factor, jnp.eye(len(factor), dtype=factor.dtype), lower=True
    )
    return einsum("ki,kj->ij", whitener, whitener), jnp.diagonal(factor) ** 2


def _sweep_out(matrix: Squares) -> tuple[Squares, Float[Array, "d W"]]:
    """Gauss-Jordan elimination, which unlike Cholesky's goes on past a negative pivot."""

    def sweep(matrix: Squares, unit: Array, column: Array, row: Array) -> Squares:
        return matrix * (1 - unit)[:, None] * (1 - unit)[None] - column[:, None] * row[None]

    def next_pivot(state: tuple, place: tuple) -> tuple[tuple, Array]:
        # A sweep waits a turn, so that XLA cannot fuse its division into the d × d update.
        (k, unit), matrix = place, sweep(*state)
        pivot, column = matrix[k, k], matrix[k] * (1 - unit) - unit
        # Rounding may leave a tiny pivot negative.
        size = jnp.abs(pivot)
        row = column * jnp.where(size < jnp.finfo(size.dtype).tiny, 0, 1 / size)[None]
        return (matrix, unit, column, row), pivot

    units, zeros = np.eye(len(matrix), dtype=matrix.dtype)[..., None], jnp.zeros_like(matrix[0])
    state, pivots = (matrix, 0 * units[0], zeros, zeros), []
    if len(matrix) > _TINY:
        state, pivots = jax.lax.scan(next_pivot, state, (np.arange(len(matrix)), units))
    else:
        for place in enumerate(units):
            state, pivot = next_pivot(state, place)
            pivots.append(pivot)
    return -sweep(*state), jnp.asarray(pivots)


@invert.defjvp
def _invert_jvp(primals: tuple[Squares], tangents: tuple[Squares]) -> tuple[tuple, tuple]:
    """Only the product of the pivots is ever used, so each takes an equal share of its change."""
    (inverse, pivots), (change,) = invert(*primals), tangents
    moved = -multiply(inverse, multiply(change.swapaxes(0, 1), inverse)).swapaxes(0, 1)
    growth = jnp.sum(inverse * change, (0, 1)) / len(pivots)
    return (inverse, pivots), (moved, pivots * growth[None])


def scan_rows(
    body: Callable, state: Array, *stacks: Array, reverse: bool = False, unroll: int = 1
) -> PyTree:
    """The outputs of `body(state, *rows) -> (state, output)`. A stack of length one is constant."""
    length = max(map(len, stacks))

    def step(state: Array, varying: list[Array | None]) -> tuple[Array, PyTree]:
        pairs = zip(stacks, varying, strict=True)
        return body(state, *(stack[0] if row is None else row for stack, row in pairs))

    varying = [stack if len(stack) == length else None for stack in stacks]
    return jax.lax.scan(step, state, varying, reverse=reverse, unroll=unroll)[1]


def accumulate(
    update: Callable[..., Array], *stacks: Array, plan: KernelPlan, reverse: bool = False
) -> Array:
    """Every value of `state = update(state, *rows)`, from zeros like a row of the last stack."""

    def body(state: Array, *rows: Array) -> tuple[Array, Array]:
        state = update(state, *rows)
        return state, state

    shape = (*stacks[-1].shape[1:-1], max(stack.shape[-1] for stack in stacks if stack.ndim > 1))
    zeros, unroll = jnp.zeros(shape, stacks[-1].dtype), plan.unroll if len(shape) == 1 else 1
    return scan_rows(body, zeros, *stacks, reverse=reverse, unroll=unroll)
