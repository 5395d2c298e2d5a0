"""The one driver that runs any solver or sampler over windows, wherever the rows lie."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from typing import Self, cast

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, PyTree

from jaxhmm.core.iterate import Count
from jaxhmm.core.records import record
from jaxhmm.runtime import devices, mapped
from jaxhmm.runtime.arrays import AnyArray, float_dtype, namespace
from jaxhmm.runtime.buckets import pad_rows
from jaxhmm.runtime.executor import parallel_map
from jaxhmm.runtime.hardware import host_memory
from jaxhmm.runtime.programs import compiled_for
from jaxhmm.runtime.tuning import tuning
from jaxhmm.statespace.energy.problem import Problem, stored_type
from jaxhmm.statespace.energy.window import Rows, Shared
from jaxhmm.statespace.windows.plan import WindowPlan
from jaxhmm.statespace.windows.sweep import Advance, Cut, Totals, sweep_span, zeros_like

# Up to this size, the calls that handle an array take longer than copying it.
_SMALL_BYTES = 2**15


@record
class Driver:
    """Holds a problem's rows where `plan` wants them, and sweeps a state over their windows.

    A state is a pytree of arrays with time first, each made by `place` and read by `collect`.
    A sweep may overwrite the state that it is given.

    Attributes:
        steps: the rows that are not padding. It is an array, so that lengths share a program.
        show: is told how many rows of a sweep in groups are done.
    """

    shared: Shared
    rows: Rows
    steps: np.int64
    plan: WindowPlan = dataclasses.field(metadata={"static": True})
    show: Callable[[int], object] | None = dataclasses.field(
        default=None, metadata={"static": True}
    )

    @classmethod
    def of(cls, problem: Problem, plan: WindowPlan) -> Self:
        def place(part: AnyArray) -> AnyArray:
            return _spread(part, stored_type(part), plan) if plan.resident else np.asanyarray(part)

        return cls(problem.shared, jax.tree.map(place, problem.rows), np.int64(problem.steps), plan)

    def place(self, values: AnyArray | tuple[int, ...], out: np.ndarray | None = None) -> AnyArray:
        """A float array of the state: `values` for each step, or zeros of this shape for one step.

        If the rows stay on the host and `out` is given, the array lives there.
        """
        plan, dtype = self.plan, float_dtype()
        if isinstance(values, tuple):
            if plan.resident and (plan.traced or not tuning().cpu):
                return devices.zero_rows((len(self.rows.position), *values), dtype, plan.mesh)
            # Padding an empty array makes zeros without compiling anything.
            values = np.empty((0, *values), dtype)
        if plan.resident:
            return _spread(values, dtype, plan)
        if out is None:
            require_room_on_host((int(self.steps), *values.shape[1:]))
            return pad_rows(np.asarray(values), int(self.steps), dtype)
        mapped.copy_into(out, np.asanyarray(values) if len(values) else 0)
        return out

    def collect(self, values: AnyArray, out: np.ndarray | None = None) -> AnyArray:
        """An array of the state without its padding, in `out` if that is given."""
        if self.plan.resident:
            values = devices.first_rows(cast(Array, values), int(self.steps), self.plan.mesh)
        if out is None:
            # On the CPU this shares the memory.
            return jax.device_put(values) if tuning().cpu and not self.plan.resident else values
        if out is not values:
            mapped.copy_into(out, np.asarray(values))
        return out

    def sweep(
        self,
        advance: Advance,
        state: PyTree,
        args: PyTree = None,
        *,
        cut: Cut | None = None,
        rounds: Count | None = None,
        passes: float = 1,
    ) -> tuple[PyTree, Totals]:
        """Calls `advance(window, state, args, round)` on every window, and keeps the cores.

        Args:
            advance: a module-level function, since it is compiled once for each identity. If it
                returns `None` for the state, the state is left as it was.
            args: the same for all windows. Its arrays are traced, and its other leaves static.
            cut: other windows than the plan's. Unless widest, they must divide its span.
            rounds: the sweeps to make, with edges swapped between them: in one program if the rows
                are resident. `None` is one. The totals are those of the last.
            passes: about how often `advance` reads its window, which tells how far to optimise it.
        """
        plan, cut = self.plan, cut or self.plan.cut
        span = max(plan.span, cut.length)
        if plan.resident:
            rounds = None if rounds is None else namespace(rounds).asarray(rounds, np.int32)
            program = compiled_for(_sweep_resident, span * plan.row_entries, passes)
            new, totals = program(
                advance, cut, plan.mesh, self.shared, self.rows, state, args, rounds
            )
            return state if new is None else new, totals
        program = compiled_for(sweep_span, span * plan.row_entries, passes)
        program = functools.partial(program, advance, cut, self.shared, args=args, lead=cut.halo)
        indices = np.arange(1 if rounds is None else int(rounds), dtype=np.int32)
        sweeps = (functools.partial(program, index=index) for index in indices)
        return state, [self._sweep_groups(one, state, span, cut.halo) for one in sweeps][-1]

    def _sweep_groups(self, program: Callable, state: PyTree, span: int, halo: int) -> Totals:
        """Threads send the groups to the devices, or on the CPU to its cores."""
        steps, mesh = int(self.steps), self.plan.mesh
        starts = range(0, steps, span)

        def read(tree: PyTree, start: int, stop: int) -> PyTree:
            return jax.tree.map(lambda x: mapped.read_rows(x, start, stop, stored_type(x)), tree)

        def with_edges() -> Iterator[tuple[int, PyTree, PyTree]]:
            """A group is overwritten once it is handed out, so its neighbours' edges come first."""
            before = read(state, -halo, 0)
            for start in starts:
                end = start + span
                last, after = read(state, end - halo, end), read(state, end, end + halo)
                if self.show:
                    self.show(start)
                yield start, before, after
                before = last

        def work(group: tuple[int, PyTree, PyTree]) -> Totals:
            start, before, after = group
            rows, values = read((self.rows, state), start - halo, start + span + halo)
            for part, *edges in zip(*map(jax.tree.leaves, (values, before, after)), strict=True):
                part[:halo], part[-halo:] = edges
            if mesh is not None:
                rows = jax.device_put(rows, mesh.devices[start // span % mesh.size])
            values, totals = jax.device_get(program(rows, values, start=np.int32(start)))
            for target, part in zip(jax.tree.leaves(state), jax.tree.leaves(values), strict=False):
                target[start : start + span] = part[: steps - start]
                mapped.release(target)
            return totals

        # In the order of time, so that the rounding of the sums does not depend on the threads.
        reports = parallel_map(work, with_edges(), min(self.plan.threads, len(starts)))
        added = jax.tree.map(lambda *parts: np.sum(parts, 0), *(part.sum for part in reports))
        largest = jax.tree.map(lambda *parts: np.max(parts, 0), *(part.max for part in reports))
        return Totals(added, largest)


def require_room_on_host(shape: tuple[int, ...]) -> None:
    size, remedy = math.prod(shape) * float_dtype().itemsize, "Pass a NumPy memory map as out=."
    # Reading the system's limits takes longer than a short search.
    if size > _SMALL_BYTES:
        devices.require_memory(size, f"A result of shape {shape}", remedy, host_memory())


def _spread(values: AnyArray, dtype: np.dtype, plan: WindowPlan) -> AnyArray:
    rows = plan.span * devices.count_devices(plan.mesh)
    small = rows * math.prod(values.shape[1:]) * dtype.itemsize <= _SMALL_BYTES
    if small and plan.mesh is None and tuning().cpu:
        # A program takes it from the host in less time than `device_put` does.
        return pad_rows(values, rows, dtype)
    return devices.spread_rows(values, rows, dtype, plan.mesh)


def _sweep_resident(
    advance: Advance,
    cut: Cut,
    mesh: Mesh | None,
    shared: Shared,
    rows: Rows,
    state: PyTree,
    args: PyTree,
    rounds: Array | None,
) -> tuple[PyTree, Totals]:
    """Sweeps rows that are all on the devices: once, or for `rounds` rounds."""
    arrays, static = eqx.partition(args, eqx.is_array)

    def on_device(common: tuple, local: tuple) -> tuple[Totals, PyTree]:
        (shared, arrays, rounds), (rows, state) = common, local
        args, span = eqx.combine(arrays, static), len(rows.position)
        lead, start = (0, 0) if mesh is None else (cut.halo, devices.device_index() * span)
        rows = _with_halos(rows, lead)

        def once(state: PyTree, index: Array) -> tuple[PyTree, Totals]:
            wider = _with_halos(state, lead)
            return sweep_span(advance, cut, shared, rows, wider, args, index, start, lead)

        if rounds is None:
            state, totals = once(state, jnp.int32(0))
        else:
            # Jitted, so that finding the shapes and running the loop share one trace.
            body = jax.jit(once)
            carry = state, zeros_like(body.eval_shape(state, rounds)[1])
            state, totals = jax.lax.fori_loop(
                jnp.int32(0), rounds, lambda index, carry: body(carry[0], index), carry
            )
        if mesh is not None:
            totals = Totals(devices.total(totals.sum), devices.largest(totals.max))
        return totals, state

    run = on_device if mesh is None else devices.shard(on_device, mesh)
    totals, state = run((shared, arrays, rounds), (rows, state))
    return state, totals


def _with_halos(values: PyTree, halo: int) -> PyTree:
    """A device's rows between the edges of its two neighbours."""
    if halo == 0:
        return values
    before = devices.shift(jax.tree.map(lambda part: part[-halo:], values), 1)
    after = devices.shift(jax.tree.map(lambda part: part[:halo], values), -1)
    return jax.tree.map(lambda *parts: jnp.concatenate(parts), before, values, after)
