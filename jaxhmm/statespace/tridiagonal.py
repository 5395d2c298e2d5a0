"""Elimination for the Hessian of a path: tridiagonal, or block tridiagonal.

It costs O(T d) where coordinates separate, and O(T d³) with blocks.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxhmm.core import devices
from jaxhmm.core.arrays import einsum
from jaxhmm.statespace.inverse import invert
from jaxhmm.statespace.matrices import Path, Stack, later, where_rows
from jaxhmm.statespace.window import Curvature


class Factor(NamedTuple):
    """H after elimination from first row to last.

    Attributes:
        inverse: the inverse of each row's pivot, and zero for rows that are not free.
        coupling: Q_t A_t, which is minus the block below the diagonal where `linked`.
        log_pivots: terms that add up to log det H, finite if H is positive definite.
    """

    inverse: Stack
    coupling: Stack
    linked: Array
    log_pivots: Float[Array, "T #d"]

    def solve(self, rhs: Path) -> Path:
        """H⁻¹ rhs."""
        inverse, ahead = self.inverse, _transposed(_next(self.coupling))
        if inverse.ndim == 2:
            # Products in bulk leave the recursions one multiply-add a step.
            z = recur(where_rows(self.linked, inverse * self.coupling), inverse * rhs)
            return recur(where_rows(later(self.linked), inverse * ahead), z, reverse=True)

        def forward(z: Array, inverse: Array, coupling: Array, linked: Array, rhs: Array) -> Array:
            return _times(inverse, rhs + linked * _product(coupling, z))

        def backward(s: Array, inverse: Array, ahead: Array, linked: Array, z: Array) -> Array:
            return z + _times(inverse, linked * _product(ahead, s))

        z = _accumulate(forward, inverse, self.coupling, self.linked, rhs)
        return _accumulate(backward, inverse, ahead, later(self.linked), z, reverse=True)

    def variances(self) -> Path:
        """The diagonal of H⁻¹."""

        def backward(variance: Array, ahead: Array, linked: Array, inverse: Array) -> Array:
            gain = linked * _product(inverse, ahead)
            return inverse + _product(_product(gain, variance), gain.T)

        ahead = _transposed(_next(self.coupling))
        blocks = _accumulate(backward, ahead, later(self.linked), self.inverse, reverse=True)
        return blocks if blocks.ndim == 2 else jnp.diagonal(blocks, axis1=1, axis2=2)


def factorise(curvature: Curvature) -> Factor:
    own, transition, precision, linked, free = curvature
    coupling = jax.vmap(_product)(*jnp.broadcast_arrays(precision, transition))
    ahead = jax.vmap(_product)(*jnp.broadcast_arrays(_transposed(transition), coupling))
    followed, ahead, precision = later(linked), _next(ahead), _next(precision)
    if own.ndim == 2:
        ahead = where_rows(followed, ahead)
        # The information filter, which never subtracts: in float32 the textbook recursion loses
        # weak data beside a stiff prior. A frozen row is one that is known almost exactly.
        own = where_rows(free, own, jnp.finfo(own.dtype).max / 16)
        precision = where_rows(followed, precision)

        def filter_row(predicted: Array, own: Array, ahead: Array, precision: Array) -> tuple:
            known = predicted + own
            total = known + ahead
            return precision * jnp.where(
                total == 0, 1, known / jnp.where(total == 0, 1, total)
            ), total

        pivots = _scan(filter_row, jnp.zeros_like(own[0]), own, ahead, precision)
        pivots = where_rows(free, pivots, 1)
        inverse = where_rows(free, jnp.where(pivots == 0, 0, 1 / pivots))
        return Factor(inverse, coupling, linked, jnp.log(pivots))

    def eliminate(predicted: Array, *row: Array) -> tuple:
        own, ahead, precision, coupling, followed, free = row
        identity = jnp.eye(len(own), dtype=own.dtype)
        inverse, log_pivot = invert(jnp.where(free, own + predicted + followed * ahead, identity))
        inverse = free * inverse
        explained = einsum("ij,kj->ik", einsum("jk,ik->ji", inverse, coupling).T, coupling)
        return followed * (precision - explained), (inverse, log_pivot[None])

    rows = (own, ahead, precision, _next(coupling), followed, free)
    inverse, log_pivots = _scan(eliminate, jnp.zeros_like(own[0]), *rows)
    return Factor(inverse, coupling, linked, log_pivots)


def recur(gain: Stack, drive: Path, linked: Array | None = None, reverse: bool = False) -> Path:
    """v_t = drive_t + linked_t gain_t v_{t-1}, from zero. With `reverse`, time runs backwards."""

    def update(v: Array, gain: Array, linked: Array, drive: Array) -> Array:
        return drive + jnp.where(linked, _product(gain, v), 0)

    linked = jnp.ones(1, bool) if linked is None else linked
    return _accumulate(update, gain, linked, drive, reverse=reverse)


def _accumulate(update: Callable[..., Array], *rows: Array, reverse: bool = False) -> Array:
    """Every value of a recursion whose state is shaped like one row of the last array."""

    def body(state: Array, *row: Array) -> tuple[Array, Array]:
        state = update(state, *row)
        return state, state

    return _scan(body, jnp.zeros_like(rows[-1][0]), *rows, reverse=reverse)


def _scan(body: Callable, state: Array, *rows: Array, reverse: bool = False) -> Any:
    """`lax.scan` in which a stack of length one is a constant."""
    length = max(map(len, rows))

    def step(state: Array, varying: list[Array | None]) -> tuple[Array, Any]:
        pairs = zip(rows, varying, strict=True)
        return body(state, *(stack[0] if row is None else row for stack, row in pairs))

    varying = [stack if len(stack) == length else None for stack in rows]
    # An accelerator pays for each turn of a loop with a kernel launch.
    unroll = 1 if devices.on_cpu() or max(stack.ndim for stack in rows) == 3 else 16
    return jax.lax.scan(step, state, varying, reverse=reverse, unroll=unroll)[1]


def _next(stack: Stack) -> Stack:
    return stack if len(stack) == 1 else later(stack)


def _transposed(stack: Stack) -> Stack:
    return stack.swapaxes(1, -1)


def _product(matrix: Array, other: Array) -> Array:
    return matrix * other if matrix.ndim == 1 else einsum("ij,j...->i...", matrix, other)


def _times(matrix: Array, vector: Array) -> Array:
    """A product for a matrix that differs in every lane, where a matmul routine gains nothing."""
    return jnp.sum(matrix * vector[:, None], 0)
