"""Sweeps in logarithmic depth, by associative scans."""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, Shaped

from jaxhmm.core.logspace import finite_or_zero
from jaxhmm.trellis.kernels.plan import Layout
from jaxhmm.trellis.kernels.semirings import AbstractSemiring

Tree = TypeVar("Tree")
_RADIX = 32


def in_time(x: Shaped[Array, "... T"], layout: Layout, reverse: bool) -> Shaped[Array, "... T"]:
    """The columns of a block of consecutive runs, in the order that a sweep visits them."""
    x = x.reshape(*x.shape[:-1], layout.steps, layout.lanes).swapaxes(-1, -2).reshape(x.shape)
    return x[..., ::-1] if reverse else x


def in_columns(x: Shaped[Array, "... T"], layout: Layout, reverse: bool) -> Shaped[Array, "... T"]:
    """The reverse of `in_time`."""
    x = x[..., ::-1] if reverse else x
    return x.reshape(*x.shape[:-1], layout.lanes, layout.steps).swapaxes(-1, -2).reshape(x.shape)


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
    return _scan(combine, elements)[0][0]


def compose_maps(maps: Int[Array, "K T"]) -> Int[Array, "K T"]:
    """Where each state ends up after each step, if step t sends state k to `maps[k, t]`."""
    return _scan(lambda a, b: jnp.take_along_axis(b, a, 0), maps)


def _scan(combine: Callable[[Tree, Tree], Tree], elements: Tree) -> Tree:
    """The running combinations along the last axis.

    `lax.associative_scan` halves the length at each level, and compiles `combine` twice for each.
    Here a loop takes each group of 32 in turn, so that a million steps need only four levels.
    """
    size, each = jax.tree.leaves(elements)[0].shape[-1], jax.tree.map
    radix = min(size, _RADIX)

    def grouped(x: Array) -> Array:
        x = jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, -size % radix)])
        return jnp.moveaxis(x.reshape(*x.shape[:-1], -1, radix), -1, 0)

    def extend(index: Array, groups: Tree) -> Tree:
        new = combine(each(lambda x: x[index - 1], groups), each(lambda x: x[index], groups))
        return each(lambda x, row: x.at[index].set(row), groups, new)

    groups = jax.lax.fori_loop(1, radix, extend, each(grouped, elements))
    within = each(lambda x: jnp.moveaxis(x, 0, -1).reshape(*x.shape[1:-1], -1)[..., :size], groups)
    if size == radix:
        return within
    totals = _scan(combine, each(lambda x: x[-1], groups))
    earlier = each(lambda x: jnp.repeat(x, radix, -1)[..., : size - radix], totals)
    later = combine(earlier, each(lambda x: x[..., radix:], within))
    return each(lambda x, rest: jnp.concatenate([x[..., :radix], rest], -1), within, later)
