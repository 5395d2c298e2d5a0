"""Elimination for the Hessian of a path: tridiagonal, or block tridiagonal.

It costs O(T d) where coordinates separate, and O(T d³) with blocks.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxhmm.statespace.algebra.lanes import (
    accumulate,
    in_lanes,
    invert,
    multiply,
    sandwich,
    scan_rows,
)
from jaxhmm.statespace.algebra.matrices import (
    Path,
    Stack,
    apply_stack,
    earlier,
    later,
    product,
    where_rows,
)
from jaxhmm.statespace.algebra.sizes import KernelPlan


class Curvature(NamedTuple):
    """The block-tridiagonal form Σ v_tᵀ own_t v_t + Σ_linked |v_t - A_t v_{t-1}|²_Q_t.

    It acts on the `free` rows, with v = 0 at the others.
    """

    own: Stack
    transition: Stack
    precision: Stack
    linked: Bool[Array, " T"]
    free: Bool[Array, " T"]
    plan: KernelPlan

    def times(self, v: Path) -> Path:
        """H v."""
        v, _, force = self._innovations(v)
        pulled_back = apply_stack(self.transition.swapaxes(1, -1), force)
        return apply_stack(self.own, v) + force - later(pulled_back)

    def terms(self, v: Path) -> Path:
        """Terms that add up to vᵀHv. Like the energy's, row t's read only rows t - 1 and t."""
        v, w, force = self._innovations(v)
        return v * apply_stack(self.own, v) + w * force

    def _innovations(self, v: Path) -> tuple[Path, Path, Path]:
        """v on the free rows, its innovations w, and Q w."""
        v = where_rows(self.free, v)
        w = where_rows(self.linked, v - apply_stack(self.transition, earlier(v)))
        return v, w, where_rows(self.linked, apply_stack(self.precision, w))


class Factor(NamedTuple):
    """H after elimination from first row to last.

    Attributes:
        inverse: the inverse of each row's pivot, and zero for rows that are not free.
        coupling: Q_t A_t, which is minus the block below the diagonal where `linked`.
        pivots: numbers whose product is det H, all positive if H is positive definite.
    """

    inverse: Stack
    coupling: Stack
    linked: Bool[Array, " T"]
    pivots: Path
    plan: KernelPlan

    def solve(self, rhs: Path) -> Path:
        """H⁻¹ rhs."""
        substitute = functools.partial(_substitute, self.plan)
        if self.inverse.ndim == 3:
            substitute = in_lanes(substitute)
        return substitute(self.inverse, self.coupling, self.linked, rhs)

    def variances(self) -> Path:
        """The diagonal of H⁻¹."""

        def backward(variance: Array, ahead: Array, followed: Array, inverse: Array) -> Array:
            gain = jnp.where(followed, product(inverse, ahead.T), 0)
            return inverse + product(gain, variance, gain.T)

        stacks = (_next(self.coupling), later(self.linked), self.inverse)
        blocks = accumulate(backward, *stacks, plan=self.plan, reverse=True)
        return blocks if blocks.ndim == 2 else jnp.diagonal(blocks, axis1=1, axis2=2)


def factorise(curvature: Curvature, differentiable: bool = False) -> Factor:
    """Eliminates the rows in turn. Ask for `differentiable` to use reverse mode on the result."""
    own, transition, precision, linked, free, plan = curvature
    if own.ndim == 2:
        return factorise_diagonal(curvature)
    coupling = jax.vmap(product)(*jnp.broadcast_arrays(precision, transition))
    ahead = jax.vmap(product)(*jnp.broadcast_arrays(transition.swapaxes(1, -1), coupling))
    eliminate = in_lanes(_eliminate_blocks, differentiable)
    inverse, pivots = eliminate(own, ahead, precision, coupling, linked, free)
    return Factor(inverse, coupling, linked, pivots, plan)


def factorise_diagonal(curvature: Curvature) -> Factor:
    """The information filter, entry by entry over any axes after time.

    It never subtracts: in float32 the textbook recursion loses weak data beside a stiff prior.
    """
    own, transition, precision, linked, free, plan = curvature
    coupling = precision * transition
    ahead = transition * coupling
    limits = jnp.finfo(own.dtype)

    def update(
        known: Array, ahead: Array, precision: Array, linked: Array, free: Array, own: Array
    ) -> Array:
        # No quotient is left to `where` to discard, since its derivative could be NaN.
        idle = ~linked | (known + ahead == 0)
        kept = jnp.where(idle, 1, known) / jnp.where(idle, 1, known + ahead + limits.tiny)
        # A frozen row is one that is known as good as exactly.
        return jnp.where(free, own + jnp.where(linked, precision * kept, 0), limits.max**0.75)

    known = accumulate(update, ahead, precision, linked, free, own, plan=plan)
    pivots = where_rows(free, known + where_rows(later(linked), _next(ahead)), 1)
    # A GPU keeps subnormal numbers, whose reciprocals overflow.
    pivots = jnp.where(jnp.abs(pivots) < limits.tiny, 0, pivots)
    inverse = where_rows(free, jnp.where(pivots == 0, 0, 1 / pivots))
    return Factor(inverse, coupling, linked, pivots, plan)


def _eliminate_blocks(*stacks: Array) -> tuple[Float[Array, "T d d W"], Float[Array, "T d W"]]:
    own, ahead, precision, coupling, linked, free = stacks
    identity = jnp.eye(own.shape[1], dtype=own.dtype)[..., None]

    def eliminate(predicted: Array, *row: Array) -> tuple[Array, tuple[Array, Array]]:
        own, ahead, precision, coupling, followed, free = row
        pivot = free * (own + predicted + followed * ahead) + (1 - free) * identity
        inverse, pivots = invert(pivot)
        inverse *= free
        return followed * (precision - sandwich(coupling, inverse)), (inverse, pivots)

    masks = (mask[:, None, None].astype(own.dtype) for mask in (later(linked), free))
    start = jnp.zeros((*own.shape[1:3], max(stack.shape[-1] for stack in stacks)), own.dtype)
    return scan_rows(eliminate, start, own, *map(_next, (ahead, precision, coupling)), *masks)


def _substitute(
    plan: KernelPlan, inverse: Array, coupling: Array, linked: Array, rhs: Array
) -> Array:
    blocks = inverse.ndim == 4
    times = multiply if blocks else jnp.multiply
    linked = (linked[:, None] if blocks else linked).astype(rhs.dtype)

    def forward(z: Array, inverse: Array, coupling: Array, linked: Array, rhs: Array) -> Array:
        return times(inverse, rhs + linked * times(coupling, z))

    def backward(s: Array, inverse: Array, ahead: Array, followed: Array, z: Array) -> Array:
        return z + times(inverse, followed * times(ahead, s))

    z = accumulate(forward, inverse, coupling, linked, rhs, plan=plan)
    ahead = _next(coupling).swapaxes(1, 2) if blocks else _next(coupling)
    return accumulate(backward, inverse, ahead, later(linked), z, plan=plan, reverse=True)


def _next(stack: Array) -> Array:
    return stack if len(stack) == 1 else later(stack)
