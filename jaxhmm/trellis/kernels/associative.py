"""Sweeps in logarithmic depth, by `lax.associative_scan`."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxhmm.core.logspace import finite_or_zero
from jaxhmm.trellis.kernels.plan import Layout
from jaxhmm.trellis.kernels.semirings import AbstractSemiring


def time_order(layout: Layout, reverse: bool) -> Int[np.ndarray, " T"]:
    """The columns of a block of consecutive runs, in the order that a sweep visits them."""
    order = np.arange(layout.columns).reshape(layout.steps, layout.lanes).T.ravel()
    return order[::-1] if reverse else order


def running_products(
    semiring: AbstractSemiring,
    matrices: Float[Array, "K K T"],
    offsets: Float[Array, "K T"],
    fresh: Bool[Array, " T"],
) -> Float[Array, "K T"]:
    """Row 0 of each running product of log matrices, up to a factor. It restarts where `fresh`.

    Each row has an offset, which is kept apart so that a large one does not swamp the row.
    """

    def top(x: Array, axis: int) -> Array:
        return finite_or_zero(jnp.max(x, axis, keepdims=True))

    def combine(a: tuple[Array, ...], b: tuple[Array, ...]) -> tuple[Array, ...]:
        (a_rows, a_offsets, a_fresh), (b_rows, b_offsets, b_fresh) = a, b
        best = top(a_rows + b_offsets, 1)
        through = jnp.swapaxes(a_rows + (b_offsets - best), 0, 1)
        rows = semiring.add(through[:, :, None] + b_rows[:, None])
        largest = jnp.max(rows, 1, keepdims=True)
        offsets = a_offsets + jnp.swapaxes(best + largest, 0, 1)
        return (
            jnp.where(b_fresh, b_rows, rows - finite_or_zero(largest)),
            jnp.where(b_fresh, b_offsets, offsets - top(offsets, 1)),
            a_fresh | b_fresh,
        )

    elements = matrices, jnp.where(fresh[None], 0, offsets)[None], fresh[None, None]
    return jax.lax.associative_scan(combine, elements, axis=2)[0][0]


def compose_maps(maps: Int[Array, "K T"]) -> Int[Array, "K T"]:
    """Where each state ends up after each step, if step t sends state k to `maps[k, t]`."""
    return jax.lax.associative_scan(lambda a, b: jnp.take_along_axis(b, a, 0), maps, axis=1)
