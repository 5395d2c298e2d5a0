"""One pass over the windows of a span of rows: cut, map, and stitch."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from jaxhmm.statespace.energy.window import Rows, Shared, WindowEnergy

# (window, state, args, round) -> (new state or None, report). A state is a pytree of arrays with
# time first. A report is a pytree of small arrays.
Advance = Callable[[WindowEnergy, PyTree, PyTree, Array], tuple[PyTree, PyTree]]


class Cut(NamedTuple):
    """Windows with cores of `length` rows, run `lanes` at a time.

    Attributes:
        frozen: whether a window's edges are tied to its neighbours' values, or open.
    """

    length: int
    overlap: int
    lanes: int = 1
    frozen: bool = True

    @property
    def halo(self) -> int:
        """The rows that a window reads on each side: the overlap and one neighbour."""
        return self.overlap + 1


class Totals(NamedTuple):
    """The windows' reports, added up and at their largest. Reports must not be negative."""

    sum: PyTree
    max: PyTree

    def merge(self, other: "Totals") -> "Totals":
        return Totals(
            jax.tree.map(lambda ours, theirs: ours + theirs, self.sum, other.sum),
            jax.tree.map(jnp.maximum, self.max, other.max),
        )


def sweep_span(
    advance: Advance,
    cut: Cut,
    shared: Shared,
    rows: Rows,
    state: PyTree,
    args: PyTree,
    index: Array,
    start: Array | int,
    lead: int,
) -> tuple[PyTree, Totals]:
    """Advances the windows of one span, which starts at time `start` and has `lead` halo rows."""
    size = len(rows.position)
    span, stride = size - 2 * lead, cut.lanes * cut.length
    if size == cut.length:
        values, report = advance(WindowEnergy.whole(shared, rows), state, args, index)
        return values, Totals(report, report)

    def one_window(rows: Rows, state: PyTree, times: Array) -> tuple[PyTree, PyTree]:
        window = WindowEnergy.cut(shared, rows, times, cut.overlap, cut.frozen)
        return advance(window, state, args, index)

    def one_batch(offset: Array) -> tuple[PyTree, Totals]:
        at = offset + jnp.arange(-cut.halo, cut.length + cut.halo, dtype=jnp.int32)
        if cut.lanes > 1:
            # Lanes follow time, so that each step of a recursion in time is one wide operation.
            at = at[:, None] + cut.length * jnp.arange(cut.lanes, dtype=jnp.int32)[None]
        take = functools.partial(jnp.take, indices=at + lead, axis=0, mode="clip")
        if cut.lanes == 1 and (lead == cut.halo or span == stride):
            take = functools.partial(_slice, start=offset, size=len(at), margin=cut.halo - lead)
        part, values = jax.tree.map(take, (rows, state))
        inside = (at + lead >= 0) & (at + lead < size)
        part = part._replace(position=jnp.where(inside, part.position, 0))
        if cut.lanes == 1:
            values, report = one_window(part, values, at + start)
            return jax.tree.map(core, values), Totals(report, report)
        values, reports = jax.vmap(one_window, 1, (1, 0))(part, values, at + start)
        values = jax.tree.map(
            lambda v: core(v).swapaxes(0, 1).reshape(stride, *v.shape[2:]), values
        )
        added = jax.tree.map(lambda report: jnp.sum(report, 0, report.dtype), reports)
        return values, Totals(added, jax.tree.map(lambda report: jnp.max(report, 0), reports))

    def core(values: Array) -> Array:
        return values[cut.halo : -cut.halo]

    if span == stride:
        return one_batch(jnp.int32(0))

    # Jitted, so that finding the shapes and running the loop share one trace.
    body = jax.jit(one_batch)

    def include(batch: Array, carry: tuple[PyTree, Totals]) -> tuple[PyTree, Totals]:
        values, totals = body(batch * stride)
        write = functools.partial(
            jax.lax.dynamic_update_slice_in_dim, start_index=batch * stride, axis=0
        )
        return jax.tree.map(write, carry[0], values), carry[1].merge(totals)

    values, totals = body.eval_shape(jnp.int32(0))
    values = jax.tree.map(lambda part: jnp.zeros((span, *part.shape[1:]), part.dtype), values)
    # Padding comes last, and its batches are skipped.
    real = jnp.sum(rows.position[lead : lead + span] > 0, dtype=jnp.int32)
    return jax.lax.fori_loop(
        jnp.int32(0), -(-real // stride), include, (values, zeros_like(totals))
    )


def _slice(values: Array, start: Array, size: int, margin: int) -> Array:
    """Rows of `values` between margins of zeros. For narrow rows, a gather is far slower."""
    padded = jnp.pad(values, [(margin, margin)] + [(0, 0)] * (values.ndim - 1))
    return padded if len(padded) == size else jax.lax.dynamic_slice_in_dim(padded, start, size)


def zeros_like(shapes: PyTree) -> PyTree:
    return jax.tree.map(lambda part: jnp.zeros(part.shape, part.dtype), shapes)
