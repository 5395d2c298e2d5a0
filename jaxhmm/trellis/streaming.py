"""Runs an algorithm over data too long to hold at once, a chunk at a time.

Each chunk but the first begins with the previous chunk's last step, left blank. The filter at that
step passes forward to it, and what it learns of that step passes back.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh
from jax.tree_util import Partial
from jaxtyping import Array, PyTree

from jaxhmm.core.arrays import float_dtype, is_traced
from jaxhmm.core.buckets import aligned_empty
from jaxhmm.core.devices import count_devices, host_memory, on_cpu, require_memory
from jaxhmm.core.progress import progress_bar
from jaxhmm.core.sequences import Sequences
from jaxhmm.trellis.block import Filter
from jaxhmm.trellis.driver import Algorithm, Found, run
from jaxhmm.trellis.passes import filter_pass
from jaxhmm.trellis.problem import GRAIN, AbstractScores, Steps, pad_steps
from jaxhmm.trellis.schedules import Associative, Schedule
from jaxhmm.trellis.seams import Yield

# The numbers of the data in one device's chunk.
CHUNK_NUMBERS = {"cpu": 2**22, "accelerator": 2**27}


@dataclass(frozen=True)
class Stream:
    """A model, and aligned sequences that may lie in a memory map."""

    model: AbstractScores
    data: dict[str, Sequences]
    schedule: Schedule
    mesh: Mesh | None

    @property
    def chunk(self) -> int:
        width = sum(math.prod(part.values.shape[1:]) for part in self.data.values())
        steps = CHUNK_NUMBERS["cpu" if on_cpu() else "accelerator"] // max(width, 4)
        return GRAIN * count_devices(self.mesh) << max(steps.bit_length() - 5, 0)

    @property
    def needed(self) -> bool:
        long = len(self.data["y"].values) > 2 * self.chunk
        return long and not (is_traced(self.data, self.model) or self.schedule == Associative())

    def forward(self, algorithm: Algorithm, maximise: bool = False) -> Found:
        """A `filter_pass` whose sum is the last log filter. `sums` lists that of each chunk."""
        totals, edges, rows, error = np.zeros(len(self.data["y"])), [], None, 0
        for start in self._progress(self._starts(), "Filtering"):
            steps, owners = self._steps(start, edges[-1] if edges else None, None)
            found = run(algorithm, self.model, steps, self.schedule, self.mesh, maximise)
            totals[owners] += np.asarray(found.log_likelihood)[: len(owners)]
            edges.append(found.sums)
            rows = self._keep(rows, start, found.per_step)
            error = max(error, float(found.seam_error))
        return self._found(totals, edges, rows, error)

    def both_ways(self, algorithm: Any, maximise: bool = False) -> Found:
        """A `posterior_pass` or a `path_pass`."""
        first = self.forward(Partial(filter_pass, report=last_filter), maximise)
        chunks = list(zip(self._starts(), [None, *first.sums], strict=False))
        exit = np.zeros(self.model.num_states, float_dtype())
        sums, rows, error = None, None, float(first.seam_error)
        for start, entry in self._progress(chunks[::-1], "Smoothing"):
            steps, _ = self._steps(start, entry, exit)
            local = _with_own_key(algorithm, start // (self.chunk - 1))
            found = run(local, self.model, steps, self.schedule, self.mesh, maximise)
            part = jax.tree.map(lambda x: np.asarray(x, np.float64), found.sums)
            sums = part if sums is None else jax.tree.map(np.add, sums, part)
            rows = self._keep(rows, start, found.per_step)
            exit, error = found.handed_back, max(error, float(found.seam_error))
        return self._found(first.log_likelihood, jax.device_put(sums), rows, error)

    def _starts(self) -> range:
        return range(0, len(self.data["y"].values) - 1, self.chunk - 1)

    def _steps(self, start: int, entry: Any, exit: Any) -> tuple[Steps, np.ndarray]:
        """The chunk that begins at row `start`, and the sequences that it has part of."""
        ends = np.cumsum(np.asarray(self.data["y"].lengths), dtype=np.int64)
        inside = np.diff(np.clip(ends, start, start + self.chunk), prepend=start)
        owners = np.flatnonzero(inside)
        parts = {
            name: Sequences.packed(_rows(part.values, start, self.chunk), inside[owners])
            for name, part in self.data.items()
        }
        padded = pad_steps(parts, self.mesh)
        return Steps(padded.rows, padded.lengths, entry, exit), owners

    def _keep(self, rows: PyTree, start: int, per_step: PyTree) -> PyTree:
        size = len(self.data["y"].values)
        if rows is None:
            total = sum(x.nbytes / len(x) * size for x in jax.tree.leaves(per_step))
            remedy = "Ask for less, or filter it in parts with previous=."
            require_memory(total, f"A result for {size:,} steps", remedy, host_memory())
            rows = jax.tree.map(lambda x: aligned_empty((size, *x.shape[1:]), x.dtype), per_step)
        blank, stop = int(start > 0), min(start + self.chunk, size)
        for whole, part in zip(jax.tree.leaves(rows), jax.tree.leaves(per_step), strict=True):
            whole[start + blank : stop] = np.asarray(part)[blank : stop - start]
        return rows

    def _found(self, totals: Any, sums: PyTree, rows: PyTree, error: float) -> Found:
        totals, error = jax.device_put([np.asarray(x, float_dtype()) for x in (totals, error)])
        return Found(totals, sums, jax.device_put(rows), error, None, totals.sum())

    def _progress(self, chunks: Any, description: str) -> Iterator[Any]:
        with progress_bar(len(chunks), description) as bar:
            for chunk in chunks:
                yield chunk
                bar.update()


def last_filter(filter: Filter) -> Yield:
    return Yield(filter.log_last, ())


def _rows(values: Any, start: int, count: int) -> Array:
    return (np.asarray(values) if on_cpu() else values)[start : start + count]


def _with_own_key(algorithm: Partial, index: int) -> Partial:
    """Chunks that draw at random must not share their noise."""
    key = algorithm.keywords.get("key")
    return algorithm if key is None else Partial(algorithm.func, key=jax.random.fold_in(key, index))
