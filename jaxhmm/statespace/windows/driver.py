"""The one driver that runs any solver or sampler over windows, wherever the rows lie."""

import threading
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jaxtyping import PyTree

from jaxhmm.runtime import devices, mapped
from jaxhmm.runtime.arrays import AnyArray, float_dtype, is_traced
from jaxhmm.runtime.buckets import pad_rows
from jaxhmm.runtime.executor import parallel_map
from jaxhmm.runtime.hardware import host_memory
from jaxhmm.runtime.programs import compiled
from jaxhmm.statespace.energy.problem import Problem, stored_type
from jaxhmm.statespace.windows.layout import Cut, Layout
from jaxhmm.statespace.windows.sweep import Advance, Totals, sweep_resident, sweep_span

_sweep_group = compiled(sweep_span)


class Driver:
    """Holds a problem's rows where `layout` wants them, and sweeps a state over their windows.

    A state is a pytree of arrays with time first, each made by `place` and read by `collect`.
    A sweep may overwrite the state that it is given.
    """

    def __init__(self, problem: Problem, layout: Layout) -> None:
        self.problem, self.layout = problem, layout
        self.size = layout.span * devices.count_devices(layout.mesh)
        self.on_rows: Callable[[int], Any] = lambda rows: None
        if layout.resident:
            self.rows = jax.tree.map(
                lambda part: self._spread(part, stored_type(part)), problem.rows
            )
        else:
            self.rows = jax.tree.map(np.asanyarray, problem.rows)

    def place(self, values: AnyArray | tuple[int, ...], out: np.ndarray | None = None) -> AnyArray:
        """A float array of the state: `values` for each step, or zeros of this shape for one step.

        If the rows stay on the host and `out` is given, the array lives there.
        """
        if self.layout.resident:
            if isinstance(values, tuple):
                return devices.zero_rows((self.size, *values), float_dtype(), self.layout.mesh)
            return self._spread(values, float_dtype())
        zero = isinstance(values, tuple)
        shape = (self.problem.steps, *(values if zero else values.shape[1:]))
        if out is None:
            require_room_on_host(shape)
            source = np.empty((0, *shape[1:])) if zero else np.asarray(values)
            return pad_rows(source, shape[0], float_dtype())
        mapped.copy_into(out, 0 if zero else np.asanyarray(values))
        return out

    def collect(self, values: AnyArray, out: np.ndarray | None = None) -> AnyArray:
        """An array of the state without its padding, in `out` if that is given."""
        if isinstance(values, jax.Array):
            values = devices.first_rows(values, self.problem.steps, self.layout.mesh)
        if out is None:
            # On the CPU this shares the memory.
            return (
                jax.device_put(values) if devices.on_cpu() and not self.layout.resident else values
            )
        if out is not values:
            mapped.copy_into(out, np.asarray(values))
        return out

    def sweep(
        self,
        advance: Advance,
        state: PyTree,
        args: PyTree = None,
        first: Any = 0,
        rounds: Any = None,
        cut: Cut | None = None,
    ) -> tuple[PyTree, Totals]:
        """Calls `advance(window, state, args, round)` on every window, and keeps the cores.

        Args:
            advance: a module-level function, since it is compiled once for each identity. If it
                returns `None` for the state, the state is left as it was.
            args: the same for all windows. Its arrays are traced, and its other leaves static.
            first, rounds: runs rounds `first`, `first + 1`, ..., swapping edges between them, in
                one program if the rows are resident. `None` is one round. The totals are the last.
            cut: other windows than the layout's. Unless widest, they must divide its span.
        """
        cut, shared = cut or self.layout.cut, self.problem.shared
        if self.layout.resident:
            counts = (_index(first), None if rounds is None else _index(rounds))
            arguments = (self.layout.mesh, shared, self.rows, state, args, *counts)
            new, totals = sweep_resident(advance, cut, *arguments)
            return state if new is None else new, totals
        indices = range(int(first), int(first) + int(rounds or 1))
        return state, [self._sweep_groups(advance, cut, state, args, i) for i in indices][-1]

    def _sweep_groups(
        self, advance: Advance, cut: Cut, state: Any, args: Any, index: int
    ) -> Totals:
        """Threads send the groups to the devices, or on the CPU to its cores."""
        span, steps = max(self.layout.span, cut.length), self.problem.steps
        starts, targets = range(0, steps, span), devices.workers(self.layout.mesh)

        def read(tree: PyTree, start: int) -> PyTree:
            ends = (start - cut.halo, start + span + cut.halo)
            return jax.tree.map(lambda part: mapped.read_rows(part, *ends, stored_type(part)), tree)

        def read_ahead() -> Iterator[tuple[int, PyTree]]:
            """A span is handed out, to be overwritten, only once the next has read its edge."""
            values = read(state, 0)
            for start in starts:
                following = read(state, start + span) if start + span < steps else None
                yield start, values
                values = following

        groups, lock = read_ahead(), threading.Lock()

        def work(_: int) -> tuple[int, Totals]:
            with lock:
                start, values = next(groups)
            rows, device = read(self.rows, start), targets[start // span % len(targets)]
            rows = rows if device is None else jax.device_put(rows, device)
            place = (_index(index), _index(start), cut.halo)
            values, totals = jax.device_get(
                _sweep_group(advance, cut, self.problem.shared, rows, values, args, *place)
            )
            for target, part in zip(jax.tree.leaves(state), jax.tree.leaves(values), strict=False):
                target[start : start + span] = part[: steps - start]
                mapped.release(target)
            return start, totals

        by_start = {}
        for start, totals in parallel_map(work, starts, len(targets)):
            by_start[start] = totals
            self.on_rows(min(len(by_start) * span, steps))
        # In the order of time, so that the rounding of the sums does not depend on the threads.
        reports = [by_start[start] for start in starts]
        added = jax.tree.map(lambda *parts: np.sum(parts, 0), *(part.sum for part in reports))
        largest = jax.tree.map(lambda *parts: np.max(parts, 0), *(part.max for part in reports))
        return Totals(added, largest)

    def _spread(self, values: AnyArray, dtype: np.dtype) -> AnyArray:
        return devices.spread_rows(values, self.size, dtype, self.layout.mesh)


def require_room_on_host(shape: tuple[int, ...]) -> None:
    size = np.prod(shape, dtype=float) * float_dtype().itemsize
    remedy = "Pass a NumPy memory map as out=."
    devices.require_memory(size, f"A result of shape {shape}", remedy, host_memory())


def _index(value: Any) -> Any:
    return value.astype(np.int32) if is_traced(value) else np.asarray(value, np.int32)
