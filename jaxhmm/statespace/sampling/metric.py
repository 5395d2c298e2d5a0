"""The Cholesky factor of a Hessian, H = LLᵀ, block by block: the samplers' preconditioner."""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxhmm.statespace.algebra import matrices
from jaxhmm.statespace.algebra.matrices import Path, contract, earlier, later, where_rows
from jaxhmm.statespace.algebra.tridiagonal import Curvature, factorise, factorise_diagonal
from jaxhmm.statespace.energy.window import WindowEnergy
from jaxhmm.statespace.sampling.blocks import Blocks

White = Float[Array, "L B d"]


class Metric(NamedTuple):
    """L⁻¹ = rootᵀ (I - gain)⁻¹, with `gain` one step below the diagonal.

    Both are diagonals of shape (L, B, d), or else matrices of shape (L, d, d, B): small matrices
    fill the vector units only with the blocks innermost. Whitened arrays stay cut into blocks.
    """

    blocks: Blocks
    root: Array
    gain: Array

    @classmethod
    def of(cls, curvature: Curvature, blocks: Blocks) -> Self:
        inner = blocks.inner()
        # A block's first row is tied to the frozen row that ends the block before.
        tied = where_rows(curvature.linked & ~earlier(inner), curvature.precision)
        curvature = curvature._replace(own=curvature.own + tied, free=curvature.free & inner)
        parts = jax.tree.map(lambda part: part if len(part) == 1 else blocks.cut(part), curvature)
        if curvature.own.ndim == 2:
            # Without `vmap`, which would transpose the blocks back and forth.
            parts = jax.tree.map(lambda x: x[:, None] if len(x) == 1 else jnp.atleast_3d(x), parts)
            inverse, coupling, linked, *_ = factorise_diagonal(parts)
            return cls(blocks, jnp.sqrt(inverse), coupling * earlier(inverse) * linked)
        axes = jax.tree.map(lambda part: None if len(part) == 1 else 1, curvature)
        factor = jax.vmap(factorise, (axes,), 1)(parts)
        inverse, coupling = (jnp.moveaxis(part, 1, -1) for part in factor[:2])
        gain = contract(coupling[:, :, :, None], earlier(inverse)[:, None], 2)
        return cls(blocks, _cholesky(inverse), gain * factor.linked[:, None, None])

    def whiten(self, gradient: Path) -> White:
        """L⁻¹ gradient, with zeros at the frozen rows."""
        drive = self.blocks.cut(gradient)
        if self.root.ndim == 3:
            return self.root * _recur(self.gain, drive)
        return contract(self.root, _recur(self.gain, drive.mT)[:, :, None], 1).mT

    def colour(self, white: White) -> Path:
        """L⁻ᵀ white, which has the law N(0, H⁻¹) for standard normal `white`."""
        if self.root.ndim == 3:
            return self.blocks.join(_recur(later(self.gain), self.root * white, reverse=True))
        drive = contract(self.root, white.mT[:, None], 2)
        return self.blocks.join(_recur(later(self.gain).swapaxes(1, 2), drive, reverse=True).mT)


def correlation_length(window: WindowEnergy, curvature: Curvature) -> Float[Array, ""]:
    """The most steps over which N(0, H⁻¹) remembers a row of the core, roughly.

    At a decay rate r, a row's variance is 1 / (1 - r²) times its variance given the next row.
    """
    factor = factorise(curvature)
    ratio = factor.variances() / matrices.restack(factor.inverse, dense=False)
    return 2 * jnp.max(where_rows(window.core, jnp.where(ratio >= 0, ratio, jnp.inf), 1))


def _recur(gain: Array, drive: Array, reverse: bool = False) -> Array:
    def body(last: Array, row: tuple[Array, Array]) -> tuple[Array, Array]:
        gain, drive = row
        value = drive + (gain * last if gain.ndim == 2 else contract(gain, last[None], 1))
        return value, value

    return jax.lax.scan(body, jnp.zeros_like(drive[0]), (gain, drive), reverse=reverse)[1]


def _cholesky(stack: Float[Array, "L d d B"]) -> Float[Array, "L d d B"]:
    """Lower factors, and zeros for zeros. LAPACK would take the matrices one at a time."""

    def eliminate(state: tuple[Array, Array], k: Array) -> tuple[tuple, Array]:
        # A column is taken out a turn late, or XLA would repeat its root for each of d² entries.
        rest = state[0] - state[1][:, :, None] * state[1][:, None]
        pivot = rest[:, k, k]
        column = rest[:, k] / jnp.where(pivot > 0, jnp.sqrt(pivot), jnp.inf)[:, None]
        return (rest, column), column

    start = stack, jnp.zeros_like(stack[:, 0])
    return jnp.moveaxis(jax.lax.scan(eliminate, start, jnp.arange(stack.shape[1]))[1], 0, 2)
