"""Known data in chunks, which bound the memory and occupy every core.

A chunk is a group of lanes. Chunks run side by side by sharing a few lanes with each neighbour,
and their messages are compared where they meet, as those of lanes are. If the chain does not
forget, or the caller has chosen the schedule, they run in turn.
"""

import math
import threading

import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Float, PyTree

from jaxhmm.core.reader import Data
from jaxhmm.core.records import replace
from jaxhmm.core.types import constant
from jaxhmm.core.windows import Windows
from jaxhmm.runtime.arrays import AnyArray, float_dtype
from jaxhmm.runtime.buckets import aligned_empty
from jaxhmm.runtime.devices import count_devices
from jaxhmm.runtime.executor import available_cores, parallel_map
from jaxhmm.runtime.progress import progress_bar
from jaxhmm.runtime.tuning import tuning
from jaxhmm.trellis import batches
from jaxhmm.trellis.batches import Batch
from jaxhmm.trellis.kernels.forward import Forward
from jaxhmm.trellis.kernels.plan import Ages
from jaxhmm.trellis.kernels.seams import differ
from jaxhmm.trellis.kernels.solve import Solution
from jaxhmm.trellis.model import AbstractTrellis
from jaxhmm.trellis.planning import choose_plan
from jaxhmm.trellis.schedules import Associative, Schedule

# The rounds in which chunks with an open seam run again, before all of them run in turn.
_ROUNDS = 3


def count_threads(
    model: AbstractTrellis, data: Data, schedule: Schedule, mesh: Mesh | None, ages: Ages | None
) -> int:
    """XLA runs a loop on one core, so the default schedule gives each core its own chunks."""
    size, constants = len(data["y"].values), tuning()
    if size < 2 * constants.thread_steps or not constants.cpu or schedule or mesh:
        return 1
    worth = min(
        size // constants.thread_steps, size * _message_size(model, ages) // constants.thread_work
    )
    return max(1, min(worth, available_cores()))


def longest_chunk(
    model: AbstractTrellis, data: Data, schedule: Schedule, mesh: Mesh | None, ages: Ages | None
) -> int:
    """The most steps that one program takes at once."""
    if isinstance(schedule, Associative):
        return len(data["y"].values)
    width = max(sum(part.values.shape[1] for part in data.values()), model.num_states, 4)
    # A message is kept for each block.
    width = max(width, _message_size(model, ages) // 64)
    steps = max(tuning().chunk_numbers // width, tuning().thread_steps)
    return count_devices(mesh) << (steps.bit_length() - 1)


def _message_size(model: AbstractTrellis, ages: Ages | None) -> int:
    return ages.message_size(model.num_states) if ages else model.num_states


class Chunks:
    """One algorithm's way through the data, from an `entry` if it resumes a sequence."""

    def __init__(
        self,
        algorithm: Forward,
        model: AbstractTrellis,
        data: Data,
        schedule: Schedule,
        mesh: Mesh | None,
        ages: Ages | None,
        entry: Float[AnyArray, " K"] | None,
    ) -> None:
        self.algorithm, self.model, self.data, self.mesh = algorithm, model, data, mesh
        self.size, self.threads = (
            len(data["y"].values),
            count_threads(model, data, schedule, mesh, ages),
        )
        most = longest_chunk(model, data, schedule, mesh, ages)
        self.count = self.threads * max(math.ceil(self.size / (self.threads * most)), 1)
        self.overlap = max(tuning().chunk_overlap, 4 * ages.counts[0] if ages else 0)
        shared = 4 * self.overlap * (self.threads > 1)
        steps = min(math.ceil(self.size / self.count) + shared, most)
        # Only lanes can be shared with a neighbour.
        schedule = Windows() if self.threads > 1 else schedule
        self.plan = choose_plan(
            schedule, batches.describe(model, data, mesh, "once", steps, ages), tuning()
        )
        self.starts = batches.find_starts(data, resumed=entry is not None)
        size = _message_size(model, ages)
        self.unknown = np.full(size, -math.log(size), float_dtype())
        self.entry = self.unknown if entry is None else np.asarray(entry, float_dtype())
        self.rows: dict[int, np.ndarray] = {}
        self.lock = threading.Lock()

    def run(self) -> Solution:
        """The solution on the host. For many sequences, its terms are the sum of each."""
        solutions = self._side_by_side() if self.threads > 1 else None
        return self._join(solutions or self._in_turn())

    def _side_by_side(self) -> list[Solution] | None:
        """The chunks' solutions, or `None` if their seams do not close."""
        layout, slack = self.plan.layout, self.plan.slack
        blocks, halo = self._fit_lanes()
        length, own = blocks * layout.steps, layout.lanes - 2 * halo
        if halo == 0:
            return None
        starts = range(0, max(self.size + 1 - 2 * halo * length, 1), own * length)
        edges = [[self.unknown, self.unknown] for _ in starts]
        edges[0][0], solutions, due = self.entry, {}, set(range(len(starts)))

        def run(index: int) -> None:
            last = index == len(starts) - 1
            counted = halo * length * (index > 0), (layout.lanes - halo * (not last)) * length
            solutions[index] = self._chunk(
                self.algorithm, starts[index], blocks, counted, *edges[index]
            )
            bar.update()

        for _ in range(_ROUNDS):
            with progress_bar(len(due), "Chunks") as bar:
                parallel_map(run, sorted(due), self.threads)
            if len(starts) > 1 and any(one.in_turn for one in solutions.values()):
                return None
            due = set()
            for index in range(1, len(starts)):
                left, right = solutions[index - 1].messages, solutions[index].messages
                if disagree(left[0][:, own + halo - 1], right[0][:, halo - 1], slack):
                    edges[index][0] = left[0][:, own - 1]
                    due.add(index)
                if len(left) > 1 and disagree(left[1][:, own + halo], right[1][:, halo], slack):
                    edges[index - 1][1] = right[1][:, 2 * halo]
                    due.add(index - 1)
            if not due:
                return [solutions[index] for index in range(len(starts))]
        return None

    def _fit_lanes(self) -> tuple[int, int]:
        """The fewest blocks with which the chunks cover the data, and the lanes of an overlap."""
        layout, blocks = self.plan.layout, 1
        while True:
            length = blocks * layout.steps
            halo = min(math.ceil(self.overlap / length), layout.lanes // 4)
            covered = (self.count * (layout.lanes - 2 * halo) + 2 * halo) * length
            if covered > self.size or blocks == layout.blocks:
                return blocks, halo
            blocks += 1

    def _in_turn(self) -> list[Solution]:
        layout, two_way = self.plan.layout, self.algorithm.two_way
        span = layout.size * count_devices(self.mesh)
        starts, entries, solutions = range(0, self.size + 1, span), [self.entry], []

        def run(algorithm: Forward, index: int, exit: np.ndarray) -> Solution:
            whole = layout.elastic and layout.blocks > 1 and index + 1 < len(starts)
            blocks = layout.blocks if whole else None
            bar.update()
            return self._chunk(algorithm, starts[index], blocks, (0, span), entries[index], exit)

        with progress_bar(len(starts) * (1 + two_way) - two_way, "Chunks") as bar:
            for index in range(len(starts) - two_way):
                solutions.append(run(self.algorithm.one_way(), index, self.unknown))
                entries.append(solutions[-1].messages[0][:, -1])
            exit, solutions = self.unknown, [] if two_way else solutions
            for index in reversed(range(len(starts) * two_way)):
                solutions.insert(0, run(self.algorithm, index, exit))
                exit = solutions[0].messages[1][:, 0]
        return solutions

    def _chunk(
        self,
        algorithm: Forward,
        start: int,
        blocks: int | None,
        counted: tuple[int, int],
        entry: np.ndarray,
        exit: np.ndarray,
    ) -> Solution:
        """Runs a chunk and stores its rows. What is left is small, whatever the chunk's length."""
        steps = batches.cut(self.data, self.starts, start, self.plan, self.mesh, blocks)
        low, high = counted[0], min(counted[1], self.size - start)
        bounds, offset = np.array([low, high], np.int32), np.uint32(start % 2**32)
        steps = replace(steps, entry=entry, exit=exit, counted=bounds, offset=offset)
        batch = Batch(steps, None, self.plan, self.mesh, len(self.data["y"]) != 1)
        solution = jax.tree.map(np.asarray, batches.run_known(algorithm, self.model, batch))
        parts, structure = jax.tree.flatten(solution.per_step)
        for place, part in enumerate(parts):
            with self.lock:
                if place not in self.rows:
                    self.rows[place] = aligned_empty((self.size, *part.shape[1:]), part.dtype)
            self.rows[place][start + low : start + high] = part[low:high]
        terms = solution.terms
        if terms is not None:
            terms = sum_by_sequence(terms[low:high], self.starts, start + low)
        return solution._replace(terms=terms, per_step=structure)

    def _join(self, solutions: list[Solution]) -> Solution:
        def add(*parts: np.ndarray) -> np.ndarray:
            return np.sum(parts, 0, np.float64).astype(parts[0].dtype)

        total, sums = jax.tree.map(add, *((one.total, one.sums) for one in solutions))
        parts = [one.terms for one in solutions]
        terms = None if parts[0] is None else join_sums(parts, self.data)
        rows = jax.tree.unflatten(solutions[0].per_step, [x for _, x in sorted(self.rows.items())])
        seams = solutions[0].seam_error, solutions[0].in_turn
        for one in solutions[1:]:
            seams = jax.tree.map(np.maximum, seams, (one.seam_error, one.in_turn))
        outgrown = constant(any(one.outgrown for one in solutions))
        return Solution(total, terms, sums, rows, seams[0], seams[1], (), None, outgrown)


def sum_by_sequence(
    terms: Float[np.ndarray, " N"], starts: np.ndarray, row: int = 0
) -> tuple[int, Float[np.ndarray, " B"]]:
    """For terms that begin at `row`: the first sequence that they touch, and each one's sum."""
    if len(terms) == 0:
        return 0, np.zeros(0)
    low, high = starts.searchsorted((row, row + len(terms) - 1), side="right")
    cuts = np.maximum(starts[low - 1 : high] - row, 0)
    return low - 1, np.add.reduceat(terms, cuts, dtype=np.float64)


def join_sums(parts: list[PyTree], data: Data) -> Float[Array, " B"]:
    """Each sequence's log-likelihood, from the results of `sum_by_sequence`."""
    nonempty = np.flatnonzero(np.asarray(data["y"].lengths))
    totals = np.zeros(len(data["y"]))
    for first, sums in parts:
        totals[nonempty[first : first + len(sums)]] += sums
    return constant(totals, float_dtype())


def disagree(a: Float[AnyArray, " K"], b: Float[AnyArray, " K"], slack: float = 1) -> bool:
    with np.errstate(invalid="ignore"):
        return bool(differ(constant(a), constant(b), slack).any())
