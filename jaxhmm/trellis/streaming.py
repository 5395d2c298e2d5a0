"""Runs an algorithm over chunks of the data: to bound memory, and to use every core.

A chunk that starts inside a sequence begins with the step before it, left blank. The filter at that
step is handed on to it, and what it learns of that step is handed back. Chunks run side by side
from messages that a short overlap suggests. If the true ones then differ, the chunks run in turn.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import jax
import jax.core
import numpy as np
from jax.sharding import Mesh
from jax.tree_util import Partial

from jaxhmm.core.arrays import float_dtype, is_traced
from jaxhmm.core.buckets import aligned_empty
from jaxhmm.core.devices import count_devices, on_cpu
from jaxhmm.core.progress import progress_bar
from jaxhmm.core.sequences import Sequences
from jaxhmm.core.threads import count_cores, thread_map
from jaxhmm.trellis.driver import Algorithm, Found, run
from jaxhmm.trellis.passes import FORWARD, filter_pass
from jaxhmm.trellis.problem import AbstractScores, Steps, pad_steps
from jaxhmm.trellis.schedules import Associative, Schedule
from jaxhmm.trellis.seams import distance

# The most numbers of the data in one device's chunk.
CHUNK_NUMBERS = {"cpu": 2**22, "accelerator": 2**27}
# The fewest steps, and the fewest steps times states, that repay a thread.
THREAD_STEPS, THREAD_WORK = 2**14, 2**19
OVERLAP = 512


@dataclass(frozen=True)
class Stream:
    """A model, and aligned sequences that may lie in a memory map."""

    model: AbstractScores
    data: dict[str, Sequences]
    schedule: Schedule
    mesh: Mesh | None

    @cached_property
    def size(self) -> int:
        return len(self.data["y"].values)

    @cached_property
    def count(self) -> int:
        """The number of chunks."""
        width = sum(math.prod(part.values.shape[1:]) for part in self.data.values())
        most = CHUNK_NUMBERS["cpu" if on_cpu() else "accelerator"] * count_devices(self.mesh)
        rounds = math.ceil(self.size * max(width, 4) / (most * self.threads))
        return min(self.threads * rounds, self.size)

    @cached_property
    def threads(self) -> int:
        """XLA runs a loop on one core, so the default schedule gives each core a chunk."""
        worth = min(self.size // THREAD_STEPS, self.size * self.model.num_states // THREAD_WORK)
        alone = worth < 2 or self.schedule is not None or self.mesh is not None or not on_cpu()
        return 1 if alone else min(worth, count_cores())

    @property
    def needed(self) -> bool:
        split = self.count > 1 and self.schedule != Associative()
        return split and not is_traced(self.data, self.model)

    def run(self, algorithm: Any, maximise: bool = False) -> Found:
        if not self.needed or is_traced(algorithm):
            return self._whole(algorithm, maximise)
        job = _Job(self, algorithm, maximise)
        # Nothing here is traced, but an enclosing `jit` would stage it all the same.
        with jax.core.eval_context():
            found = job.side_by_side()
            if found is None and self.count > self.threads:
                return job.in_turn()
        return found or self._whole(algorithm, maximise)

    def _whole(self, algorithm: Algorithm, maximise: bool) -> Found:
        steps = pad_steps(self.data, self.mesh)
        return run(algorithm, self.model, steps, self.schedule, self.mesh, maximise)


class _Part(NamedTuple):
    """A chunk's result, less its rows; the sequences that it has part of; and the rows' tree."""

    found: Found
    owners: np.ndarray
    structure: Any


class _Job:
    """One algorithm's way through the chunks. Chunk i has the rows from cut i to cut i + 1."""

    def __init__(self, stream: Stream, algorithm: Partial, maximise: bool) -> None:
        self.stream, self.algorithm, self.maximise = stream, algorithm, maximise
        self.ends = np.cumsum(np.asarray(stream.data["y"].lengths), dtype=np.int64)
        self.neutral = np.zeros(stream.model.num_states, float_dtype())
        self.two_way = algorithm.func is not filter_pass
        self.rows: dict[int, np.ndarray] = {}
        # A cut at the end of a sequence needs no message, so one that is near is preferred.
        even = np.linspace(0, stream.size, stream.count + 1).round().astype(np.int64)[1:]
        near = self.ends[np.searchsorted(self.ends, even).clip(max=len(self.ends) - 1)]
        cuts = np.where((near >= even) & (near - even <= even[0] // 16), near, even)
        self.cuts = [0, *cuts.tolist()]
        self.inside = [False, *(~np.isin(cuts, self.ends))]
        self.chunks = range(stream.count)

    def side_by_side(self) -> Found | None:
        threads, seams = self.stream.threads, np.flatnonzero(self.inside)
        # A schedule asked for by name is run as it stands.
        if len(seams) and self.stream.schedule is not None:
            return None
        entries, exits = [self.neutral] * len(self.cuts), [self.neutral] * len(self.cuts)
        for cut in seams:
            if (guess := self._guess(self.cuts[cut])) is None:
                return None
            entries[cut], exits[cut] = guess

        def chunk(index: int) -> _Part:
            return self._chunk(index, entries[index], exits[index + 1])

        parts = list(_watched(thread_map(chunk, self.chunks, threads), self.chunks))
        for cut in seams:
            if not _agree(parts[cut - 1].found.handed_on, entries[cut]):
                return None
            if self.two_way and not _agree(parts[cut].found.handed_back, exits[cut]):
                return None
        return self._join(parts)

    def in_turn(self) -> Found:
        entries, parts = [self.neutral], []
        chunks, algorithm = (self.chunks[:-1], FORWARD) if self.two_way else (self.chunks, None)
        for index in _watched(chunks, chunks):
            parts.append(self._chunk(index, entries[-1], self.neutral, algorithm))
            entries.append(parts[-1].found.handed_on)
        if not self.two_way:
            return self._join(parts)
        exit, parts = self.neutral, []
        for index in _watched(self.chunks[::-1], self.chunks):
            parts.append(self._chunk(index, entries[index], exit))
            exit = parts[-1].found.handed_back if self.inside[index] else self.neutral
        return self._join(parts[::-1])

    def _guess(self, row: int) -> tuple[Any, Any] | None:
        """The messages at a cut, from the steps around it, if the chain seems to forget."""

        def around(start: int, stop: int, entry: Any) -> Found:
            start, stop = max(start, 0), min(stop, self.stream.size)
            return self._run(self.algorithm, start, stop, entry, self.neutral)[0]

        entry = around(row - OVERLAP + 1, row, self.neutral).handed_on
        if not _agree(entry, around(row - OVERLAP // 2, row, self.neutral).handed_on):
            return None
        return entry, around(row, row + OVERLAP - 1, entry).handed_back if self.two_way else entry

    def _chunk(self, index: int, entry: Any, exit: Any, algorithm: Any = None) -> _Part:
        """Runs a chunk, and stores its rows."""
        start, stop = self.cuts[index : index + 2]
        found, owners = self._run(algorithm or self.algorithm, start, stop, entry, exit)
        parts, structure = jax.tree.flatten(found.per_step)
        for place, part in enumerate(parts):
            # `setdefault` is atomic, so the threads end up with one array.
            shape = (self.stream.size, *part.shape[1:])
            whole = self.rows.setdefault(place, aligned_empty(shape, part.dtype))
            whole[start:stop] = np.asarray(part)[int(start > 0) :][: stop - start]
        return _Part(jax.tree.map(np.asarray, found._replace(per_step=None)), owners, structure)

    def _run(self, algorithm: Partial, start: int, stop: int, entry: Any, exit: Any) -> tuple:
        stream, first = self.stream, max(start - 1, 0)
        if algorithm.keywords.get("key") is not None:
            algorithm = Partial(algorithm.func, **algorithm.keywords, offset=np.uint32(first))
        lengths = np.diff(np.clip(self.ends, first, stop), prepend=first)
        owners = np.flatnonzero(lengths)
        parts = {
            name: Sequences.packed(_sliceable(part.values)[first:stop], lengths[owners])
            for name, part in stream.data.items()
        }
        padded = pad_steps(parts, stream.mesh)
        steps = Steps(padded.rows, padded.lengths, entry, exit, np.bool_(start > 0))
        return run(
            algorithm, stream.model, steps, stream.schedule, stream.mesh, self.maximise
        ), owners

    def _join(self, parts: list[_Part]) -> Found:
        totals = np.zeros(len(self.ends))
        for found, owners, _ in parts:
            totals[owners] += found.log_likelihood[: len(owners)]
        founds, dtype = [part.found for part in parts], float_dtype()
        sums = jax.tree.map(lambda *x: np.sum(x, 0, dtype=x[0].dtype), *(f.sums for f in founds))
        rows = jax.tree.unflatten(
            parts[0].structure, [self.rows[place] for place in sorted(self.rows)]
        )
        error = max(found.seam_error for found in founds)
        last = founds[-1].handed_on
        fields = totals.astype(dtype), totals.sum().astype(dtype), sums, rows, error, last, None
        return Found(*jax.device_put(fields))


def _watched(items: Iterable[Any], chunks: range) -> Iterator[Any]:
    with progress_bar(len(chunks), "Chunks", None if len(chunks) > count_cores() else False) as bar:
        for item in items:
            yield item
            bar.update()


def _agree(a: Any, b: Any) -> bool:
    return not distance(np.asarray(a)[:, None], np.asarray(b)[:, None]).any()


def _sliceable(values: Any) -> Any:
    return np.asarray(values) if on_cpu() else values
