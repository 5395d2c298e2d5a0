"""Runs an algorithm over chunks of the data, and joins their results.

A chunk that starts inside a sequence begins with the step before it, left blank. The filter at that
step is handed on to it, and what it learns of that step is handed back. Chunks run in turn, or side
by side from messages that an overlap suggests, which are then checked against the true ones.
"""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh
from jax.tree_util import Partial

from jaxhmm.core.sequences import Sequences
from jaxhmm.runtime.arrays import float_dtype
from jaxhmm.runtime.buckets import aligned_empty
from jaxhmm.runtime.devices import on_cpu
from jaxhmm.runtime.executor import available_cores, parallel_map
from jaxhmm.runtime.progress import progress_bar
from jaxhmm.trellis.driver import Found, first_sound
from jaxhmm.trellis.passes import FORWARD, filter_pass
from jaxhmm.trellis.problem import AbstractScores, Steps, pad_steps
from jaxhmm.trellis.schedules import Schedule, Sequential
from jaxhmm.trellis.seams import distance


class _Part(NamedTuple):
    """A chunk's result, less its rows; the sequences that it has part of; and the rows' tree."""

    found: Found
    owners: np.ndarray
    structure: Any


class Chunks:
    """One algorithm's way through `count` chunks. Chunk i has the rows from cut i to cut i + 1."""

    def __init__(
        self,
        algorithm: Any,
        model: AbstractScores,
        data: dict[str, Sequences],
        mesh: Mesh | None,
        maximise: bool,
        entry: Any,
        count: int,
    ) -> None:
        self.algorithm, self.model, self.data = algorithm, model, data
        self.mesh, self.maximise, self.entry = mesh, maximise, entry
        self.size, self.chunks = len(data["y"].values), range(count)
        self.ends = np.cumsum(np.asarray(data["y"].lengths), dtype=np.int64)
        self.neutral = np.zeros(model.num_states, float_dtype())
        self.first_entry = self.neutral if entry is None else entry
        self.two_way = algorithm.func is not filter_pass
        self.rows: dict[int, np.ndarray] = {}
        # A cut at the end of a sequence needs no message, so one that is near is preferred.
        even = np.arange(1, count + 1) * self.size // count
        near = self.ends[np.searchsorted(self.ends, even)]
        cuts = np.where(near - even <= even[0] // 16, near, even)
        self.cuts, self.inside = [0, *cuts.tolist()], [False, *(cuts != near)]

    def side_by_side(self, schedule: Schedule, threads: int, overlap: int) -> Found | None:
        """The result, or None if a guess at a cut proves wrong."""
        seams = np.flatnonzero(self.inside)
        # A schedule asked for by name is run as it stands.
        if len(seams) and schedule is not None:
            return None
        entries: list[Any] = [self.first_entry] + [self.neutral] * len(self.chunks)
        exits: list[Any] = [self.neutral] * len(self.cuts)
        for cut in seams:
            row = self.cuts[cut]
            entries[cut] = self._glance(row - overlap + 1, row, self.neutral).handed_on
            if self.two_way:
                exits[cut] = self._glance(row, row + overlap - 1, entries[cut]).handed_back

        def chunk(index: int) -> _Part:
            return self._chunk(self.algorithm, schedule, index, entries[index], exits[index + 1])

        parts = list(_watched(parallel_map(chunk, self.chunks, threads), self.chunks))
        for cut in seams:
            if not _agree(parts[cut - 1].found.handed_on, entries[cut]):
                return None
            if self.two_way and not _agree(parts[cut].found.handed_back, exits[cut]):
                return None
        return self._join(parts)

    def in_turn(self, schedule: Schedule) -> Found:
        entries, parts = [self.first_entry], []
        chunks = self.chunks[:-1] if self.two_way else self.chunks
        forward = FORWARD if self.two_way else self.algorithm
        for index in _watched(chunks, chunks):
            parts.append(self._chunk(forward, schedule, index, entries[-1], self.neutral))
            entries.append(parts[-1].found.handed_on)
        if not self.two_way:
            return self._join(parts)
        exit, parts = self.neutral, []
        for index in _watched(self.chunks[::-1], self.chunks):
            parts.append(self._chunk(self.algorithm, schedule, index, entries[index], exit))
            exit = parts[-1].found.handed_back if self.inside[index] else self.neutral
        return self._join(parts[::-1])

    def forgets(self, row: int, span: int) -> bool:
        """Whether the filter at `row` is the same from `span` steps back as from half as many."""
        starts = row - span + 1, row - span // 2
        return _agree(*(self._glance(x, row, self.neutral, FORWARD).handed_on for x in starts))

    def _glance(self, start: int, stop: int, entry: Any, algorithm: Any = None) -> Found:
        """A few steps, run only for the messages that leave them."""
        rows = max(start, 0), min(stop, self.size)
        schedule = Sequential() if on_cpu() and self.mesh is None else None
        return self._run(algorithm or self.algorithm, schedule, *rows, entry, self.neutral)[0]

    def _chunk(
        self, algorithm: Partial, schedule: Schedule, index: int, entry: Any, exit: Any
    ) -> _Part:
        """Runs a chunk, and stores its rows."""
        start, stop = self.cuts[index : index + 2]
        found, owners = self._run(algorithm, schedule, start, stop, entry, exit)
        parts, structure = jax.tree.flatten(found.per_step)
        for place, part in enumerate(parts):
            if place not in self.rows:
                # `setdefault` is atomic, so the threads end up with one array.
                self.rows.setdefault(place, aligned_empty((self.size, *part.shape[1:]), part.dtype))
            self.rows[place][start:stop] = np.asarray(part)[int(start > 0) :][: stop - start]
        return _Part(jax.tree.map(np.asarray, found._replace(per_step=None)), owners, structure)

    def _run(
        self, algorithm: Partial, schedule: Schedule, start: int, stop: int, entry: Any, exit: Any
    ) -> tuple[Found, np.ndarray]:
        first = max(start - 1, 0)
        if algorithm.keywords.get("key") is not None:
            algorithm = Partial(algorithm.func, **algorithm.keywords, offset=np.uint32(first))
        lengths = np.diff(np.clip(self.ends, first, stop), prepend=first)
        owners = np.flatnonzero(lengths)
        parts = {
            name: Sequences.packed(_sliceable(part.values)[first:stop], lengths[owners])
            for name, part in self.data.items()
        }
        padded = pad_steps(parts, self.mesh)
        resumed = np.bool_(start > 0 or self.entry is not None)
        steps = Steps(padded.rows, padded.lengths, entry, exit, resumed)
        found = first_sound(algorithm, self.model, steps, schedule, self.mesh, self.maximise)
        return found, owners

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
        edges = founds[-1].handed_on, None, np.all([found.windowed for found in founds])
        fields = totals.astype(dtype), totals.sum().astype(dtype), sums, rows, error, *edges
        return Found(*jax.device_put(fields))


def _watched(items: Iterable[Any], chunks: range) -> Iterator[Any]:
    if len(chunks) <= available_cores():
        yield from items
        return
    with progress_bar(len(chunks), "Chunks", None) as bar:
        for item in items:
            yield item
            bar.update()


def _agree(a: Any, b: Any) -> bool:
    return not distance(np.asarray(a)[:, None], np.asarray(b)[:, None]).any()


def _sliceable(values: Any) -> Any:
    return np.asarray(values) if on_cpu() else values
