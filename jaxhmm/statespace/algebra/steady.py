"""Elimination for a Hessian whose blocks never change: the steady state of Kalman's smoother.

No block is held for each step, and no loop runs along time. Paths here have time last, where
XLA on the CPU multiplies by a small matrix five times faster.
"""

from collections.abc import Callable
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxhmm.core.linalg import einsum
from jaxhmm.statespace.algebra.lanes import invert, invert_definite
from jaxhmm.statespace.algebra.matrices import Matrix, apply, full, product
from jaxhmm.statespace.algebra.sizes import DENSE_LIMIT

Block = Float[Array, "d d"]
Columns = Float[Array, "d T"]

_MOST_DOUBLINGS = 20
# The rows over which the first row's own law is allowed for.
_HEAD = 256


class SteadyFactor(NamedTuple):
    """H after elimination, far from the first row.

    Attributes:
        inverse, last_inverse: the inverse of a row's pivot, and of the pivot of a run's last row.
        gain: G, the share of one row's right-hand side that elimination adds to the next row's.
        predicted: the precision that the rows before lend to a row.
    """

    inverse: Block
    last_inverse: Block
    gain: Block
    predicted: Block

    @classmethod
    def of(cls, own: Matrix, transition: Matrix, precision: Matrix) -> Self:
        """By cyclic reduction, whose round k has eliminated the 2^k rows before."""
        own, transition, precision = map(full, (own, transition, precision))
        coupling = product(precision, transition)
        ahead = product(transition.T, coupling)
        block = own + precision + ahead
        unit = jnp.sqrt(jnp.diagonal(block))
        negligible = 1e-6 * jnp.outer(unit, unit)

        def unsettled(state: tuple) -> Array:
            rounds, _, _, reach = state
            return (rounds < _MOST_DOUBLINGS) & jnp.any(jnp.abs(reach) > negligible)

        def halve(state: tuple) -> tuple:
            rounds, pivot, middle, reach = state
            inverse = _inverse(middle)
            down, up = product(inverse, reach), product(inverse, reach.T)
            behind = product(reach, up)
            middle -= behind + product(reach.T, down)
            return rounds + 1, pivot - behind, middle, product(reach, down)

        pivot = jax.lax.while_loop(unsettled, halve, (0, block, block, coupling))[1]
        inverse, last_inverse = _inverse(pivot), _inverse(pivot - ahead)
        return cls(inverse, last_inverse, product(coupling, inverse), pivot - ahead - own)

    def decay(self, level: float | Array) -> tuple[Int[Array, ""], Float[Array, ""]]:
        """The least k for which G^(2^k) is below `level`, and its size."""
        # In the units of the pivots, so that those of the states do not matter.
        unit = jnp.sqrt(jnp.diagonal(self.inverse))
        rounds, power = jax.lax.while_loop(
            lambda state: (state[0] < _MOST_DOUBLINGS) & ~(jnp.linalg.norm(state[1]) < level),
            lambda state: (state[0] + 1, product(state[1], state[1])),
            (jnp.int32(0), self.gain * unit[:, None] / unit[None]),
        )
        return rounds, jnp.linalg.norm(power)

    def solver(
        self, linked: Bool[Array, " T"], first: Array, initial: Block, accuracy: float | Array
    ) -> Callable[[Columns], Columns]:
        """A symmetric map near H⁻¹, for rows from `first` on. That row's prior has the precision
        `initial`, and any later run starts as if it had a past."""
        index = jnp.arange(len(linked), dtype=jnp.int32)
        linked &= index > first
        behind = index - jax.lax.cummax(jnp.where(linked, 0, index))
        ends = jnp.where(jnp.roll(linked, -1), len(index), index)
        ahead = jax.lax.cummin(ends, reverse=True) - index
        rounds, _ = self.decay(accuracy)

        def solve(rhs: Columns, behind: Array, ahead: Array) -> Columns:
            z = _sum_lags(self.gain, rhs, behind, rounds, 1)
            z = jnp.where(
                ahead[None] > 0, apply(self.inverse, z, 0), apply(self.last_inverse, z, 0)
            )
            return _sum_lags(self.gain.T, z, ahead, rounds, -1)

        # Woodbury's identity swaps the first row's prior, from the response to a push there.
        size, identity = min(_HEAD, len(index)), jnp.eye(len(initial), dtype=initial.dtype)
        start = jnp.minimum(first, len(index) - size)

        def head(values: Array) -> Array:
            return jax.lax.dynamic_slice_in_dim(values, start, size, values.ndim - 1)

        pushes = identity[..., None] * (head(index) == first)[None, None]
        within = jnp.minimum(head(ahead), jnp.arange(size, dtype=jnp.int32)[::-1])
        response = jax.vmap(solve, (0, None, None))(pushes, head(behind), within)
        known = _inverse(response[..., first - start])
        swap = known - product(known, _inverse(known + initial - self.predicted), known)
        swap = jnp.where(1 << rounds <= 2 * size, swap, 0)

        def corrected(rhs: Columns) -> Columns:
            value = solve(rhs, behind, ahead)
            shift = einsum("ij,j->i", swap, value[:, first])
            mended = head(value) - einsum("i,ijt->jt", shift, response)
            return jax.lax.dynamic_update_slice_in_dim(value, mended, start, 1)

        return corrected


def _inverse(block: Block) -> Block:
    block = (block + block.T) / 2
    # A call to LAPACK compiles at once, but a large one would wake OpenBLAS's threads.
    if len(block) < DENSE_LIMIT:
        return invert_definite(block)[0]
    return invert(block[..., None])[0][..., 0]


def _sum_lags(gain: Block, z: Columns, room: Array, rounds: Array, direction: int) -> Columns:
    """Σ_j G^j z_(t ∓ j) over j ≤ room_t, by doubling the lags that each row has summed."""

    def double(k: Array, state: tuple[Block, Columns]) -> tuple[Block, Columns]:
        (power, z), lag = state, 1 << k
        moved = jnp.roll(product(power, z), direction * lag, 1)
        return product(power, power), z + jnp.where(room[None] >= lag, moved, 0)

    return jax.lax.fori_loop(0, rounds, double, (gain, z))[1]
