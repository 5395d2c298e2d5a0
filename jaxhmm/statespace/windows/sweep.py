"""One pass over the windows on the devices: cut, map, stitch, and swap edges."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jaxtyping import Array, PyTree

from jaxhmm.runtime import devices
from jaxhmm.runtime.programs import compiled
from jaxhmm.statespace.energy.problem import Rows, Shared
from jaxhmm.statespace.energy.window import Window
from jaxhmm.statespace.windows.layout import Cut

# (window, state, args, round) -> (new state or None, report). A state is a pytree of arrays with
# time first. A report is a pytree of small arrays.
Advance = Callable[[Window, Any, Any, Array], tuple[Any, Any]]


class Totals(NamedTuple):
    """The windows' reports, added up and at their largest. Reports must not be negative."""

    sum: Any
    max: Any

    def merge(self, other: "Totals") -> "Totals":
        return Totals(
            jax.tree.map(lambda ours, theirs: ours + theirs, self.sum, other.sum),
            jax.tree.map(jnp.maximum, self.max, other.max),
        )


@compiled
def sweep_resident(
    advance: Advance,
    cut: Cut,
    mesh: Mesh | None,
    shared: Shared,
    rows: Rows,
    state: PyTree,
    args: PyTree,
    first: Array,
    rounds: Array | None,
) -> tuple[PyTree, Totals]:
    """Sweeps rows that are all on the devices: once, or for `rounds` rounds."""
    arrays, static = eqx.partition(args, eqx.is_array)

    def on_device(common: Any, local: Any) -> tuple[Totals, PyTree]:
        (shared, arrays, first, rounds), (rows, state) = common, local
        args, span = eqx.combine(arrays, static), len(rows.position)
        lead, start = (0, 0) if mesh is None else (cut.halo, devices.device_index() * span)
        rows = _with_halos(rows, lead)

        @jax.jit
        def once(state: PyTree, index: Array) -> tuple[PyTree, Totals]:
            wider = _with_halos(state, lead)
            return sweep_span(advance, cut, shared, rows, wider, args, index, start, lead)

        if rounds is None:
            state, totals = once(state, first)
        else:
            carry = state, _zeros(jax.eval_shape(once, state, first)[1])
            state, totals = jax.lax.fori_loop(
                first, first + rounds, lambda index, carry: once(carry[0], index), carry
            )
        if mesh is not None:
            totals = Totals(devices.total(totals.sum), devices.largest(totals.max))
        return totals, state

    run = on_device if mesh is None else devices.shard(on_device, mesh)
    totals, state = run((shared, arrays, first, rounds), (rows, state))
    return state, totals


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

    def one_window(rows: Rows, state: PyTree, times: Array) -> tuple[PyTree, PyTree]:
        window = Window.cut(shared, rows, times, cut.overlap, cut.frozen)
        return advance(window, state, args, index)

    @jax.jit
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

    def include(batch: Array, carry: tuple[PyTree, Totals]) -> tuple[PyTree, Totals]:
        values, totals = one_batch(batch * stride)
        write = functools.partial(
            jax.lax.dynamic_update_slice_in_dim, start_index=batch * stride, axis=0
        )
        return jax.tree.map(write, carry[0], values), carry[1].merge(totals)

    values, totals = jax.eval_shape(one_batch, jnp.int32(0))
    values = jax.tree.map(lambda part: jnp.zeros((span, *part.shape[1:]), part.dtype), values)
    # Padding comes last, and its batches are skipped.
    real = jnp.sum(rows.position[lead : lead + span] > 0, dtype=jnp.int32)
    return jax.lax.fori_loop(jnp.int32(0), -(-real // stride), include, (values, _zeros(totals)))


def _slice(values: Array, start: Array, size: int, margin: int) -> Array:
    """Rows of `values` between margins of zeros. For narrow rows, a gather is far slower."""
    padded = jnp.pad(values, [(margin, margin)] + [(0, 0)] * (values.ndim - 1))
    return padded if len(padded) == size else jax.lax.dynamic_slice_in_dim(padded, start, size)


def _with_halos(values: PyTree, halo: int) -> PyTree:
    """A device's rows between the edges of its two neighbours."""
    if halo == 0:
        return values
    before = devices.shift(jax.tree.map(lambda part: part[-halo:], values), 1)
    after = devices.shift(jax.tree.map(lambda part: part[:halo], values), -1)
    return jax.tree.map(lambda *parts: jnp.concatenate(parts), before, values, after)


def _zeros(shapes: PyTree) -> PyTree:
    return jax.tree.map(lambda part: jnp.zeros(part.shape, part.dtype), shapes)
