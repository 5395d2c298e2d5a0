"""How time is divided: among devices, into groups that fit in memory, and into windows."""

import math
import numbers
from collections.abc import Callable
from typing import NamedTuple

import jax
from jax.sharding import Mesh

from jaxhmm.core.windows import Windows
from jaxhmm.runtime import devices
from jaxhmm.runtime.arrays import float_dtype, is_traced
from jaxhmm.runtime.buckets import bucket
from jaxhmm.runtime.executor import available_cores
from jaxhmm.runtime.tuning import tuning
from jaxhmm.statespace.energy.problem import Problem, stored_type
from jaxhmm.statespace.windows.sweep import Cut

AUTOMATIC = Windows()
# How many arrays like the path a solver or a sampler has alive at once.
_LIVE_ARRAYS = 12


class WindowPlan(NamedTuple):
    """Where the rows lie, and how they are cut.

    Attributes:
        widest: windows as near to the unwindowed problem as the memory and the mesh allow.
        span: the rows that one device works through in one call: a whole number of windows.
        resident: whether all rows stay on the devices. Otherwise they stay on the host, in
            memory or in files, and visit a device in groups of one span.
        whole: whether one window holds everything.
        traced: whether the work is part of the caller's program.
        row_entries: the work of one row, as `Problem` gives it.
        threads: the groups that may be in work at once.
    """

    cut: Cut
    widest: Cut
    span: int
    mesh: Mesh | None
    resident: bool
    whole: bool
    traced: bool
    row_entries: int
    threads: int = 1

    @property
    def narrowest(self) -> Cut:
        """Windows that see one neighbour on each side, which is all that a gradient needs."""
        return self.cut._replace(overlap=0, frozen=True)


def plan_windows(
    problem: Problem,
    windows: Windows | None,
    wanted_overlap: int | Callable[[], int],
    mesh: Mesh | None = None,
    memory: float | None = None,
    copies: int = 1,
    traced: bool = False,
    singly: bool = False,
) -> WindowPlan:
    """Chooses what `windows` leaves open.

    Args:
        wanted_overlap: what the algorithm would like. A function is called only if needed.
        memory: the budget in bytes for what is on one device at a time.
        copies: the size of the algorithm's state, in paths.
        traced: whether anything besides the problem is traced.
        singly: whether the algorithm fills the CPU's vector units from one long window. Each
            core then takes its own windows, since XLA runs a loop on one core only.
    """
    mesh, steps, costs = devices.flatten_mesh(mesh), problem.steps, _Costs.of(problem, copies)
    machine, count, traced = tuning(), devices.count_devices(mesh), traced or is_traced(problem)
    _check_request(windows, memory, count)
    least_lanes, cache = machine.window_lanes[bool(costs.blocks)], machine.window_cache_entries
    cores = available_cores() if machine.cpu and count == 1 and not traced else 1
    short = steps <= machine.short_path_steps and steps * max(costs.width, costs.blocks) <= cache
    # The groups that are in work at once share the user's budget. It is enough for two.
    share = memory and memory / max(cores / 2, 1)
    length, overlap = steps, 0
    if windows is not None and not (
        short and count == 1 and windows.length is None and windows.overlap is None
    ):
        overlap = wanted_overlap if windows.overlap is None else windows.overlap
        overlap = min(overlap() if callable(overlap) else overlap, bucket(steps))
        if singly:
            length = _single_length(steps, overlap, count * cores, costs, share)
        else:
            length = windows.length or _core_length(steps, overlap, count, least_lanes, costs.width)
    if length >= steps and count == 1:
        _require_room(costs, steps)
        cut = Cut(bucket(steps, cheap=machine.short_path_steps) if singly else bucket(steps), 0)
        return WindowPlan(cut, cut, cut.length, mesh, True, True, traced, problem.row_entries)

    cut = Cut(length, overlap, frozen=windows is None or windows.exchange)
    rows = length + 2 * cut.halo
    _require_room(costs, rows)
    on_host = machine.cpu and count == 1
    budget = memory or (machine.window_group_bytes if on_host else machine.memory / 4)
    load = steps * max(costs.stored / budget, 2 * costs.working / machine.memory)
    fits = load <= count or traced or (mesh is not None and mesh.is_multi_process)
    resident = fits and not (singly and cores > 1)
    if not resident:
        budget = share or min(budget, machine.memory / (2 * cores))
    lanes = 1 if singly else max(int(budget / (rows * costs.working)), 1)
    if machine.cpu:
        lanes = min(lanes, max(cache // (rows * costs.width), least_lanes))
    needed = _round_up(-(-steps // (length * count)))
    # The widest cut works on a whole group.
    group_row = 2 * costs.stored + costs.working
    if not fits:
        needed = min(needed, max(int(budget / group_row / length), 1))
    # A neighbour's span must hold the whole halo.
    least = -(-max(cut.halo, 2) // length)
    needed = max(needed, least)
    batches = -(-needed // lanes)
    if not (machine.cpu and costs.blocks and 2 * needed > lanes):
        lanes = -(-needed // batches)
    span = batches * lanes * length
    widest = Cut(span, 0 if fits and count == 1 else min(max(overlap, span // 4), span - 1))
    if singly and cores > 1:
        # Each call pays anew for its scratch memory, so on a long series it takes several windows.
        span = length * max(min(steps // (8 * cores * length), 4, needed), least)
    # A window may be larger than its share of the budget, and then fewer run at once.
    room = (2 * memory if memory else machine.memory / 2) / (span * group_row)
    threads = count if count > 1 else min(cores, max(int(room), 2))
    cut = cut._replace(lanes=lanes)
    return WindowPlan(
        cut, widest, span, mesh, resident, False, traced, problem.row_entries, threads
    )


class _Costs(NamedTuple):
    """For a row: the entries of its widest array and of a block, and bytes at work and at rest."""

    width: int
    blocks: int
    working: int
    stored: int

    @classmethod
    def of(cls, problem: Problem, copies: int) -> "_Costs":
        dim, size = problem.dim, float_dtype().itemsize
        width, blocks = max(dim * copies, problem.channels), dim**2 if problem.shared.dense else 0
        data = sum(stored_type(part).itemsize * part.size for part in jax.tree.leaves(problem.rows))
        working = size * (_LIVE_ARRAYS * width + 4 * blocks)
        return cls(width, blocks, working, 3 * size * dim * copies + data // problem.steps)


def _check_request(windows: Windows | None, memory: float | None, count: int) -> None:
    if memory is not None and not (isinstance(memory, numbers.Real) and memory > 0):
        raise ValueError(f"memory is {memory!r}, but it must be a positive number of bytes.")
    if windows is None and count > 1:
        raise ValueError("mesh spreads windows over devices, so windows cannot be None.")
    if not isinstance(windows, Windows | None):
        raise ValueError(f"windows must be jaxhmm.Windows(...) or None, not {windows!r}.")


def _core_length(steps: int, overlap: int, count: int, lanes: int, width: int) -> int:
    """Long enough that the overlaps add little work, if that fills `lanes` and suits the cache."""
    cached = _round_up(tuning().window_group_entries // (width * lanes) + 1)
    length = max(min(16 * overlap, cached), 6 * overlap, 256 // lanes)
    batches = max(round(steps / (count * lanes * length)), 1)
    length = min(length, _round_up(-(-steps // (count * lanes * batches))))
    length = max(length, 2 * overlap, 32) if lanes > 1 else length
    return steps if count == 1 and steps <= 2 * length else length


def _single_length(
    steps: int, overlap: int, workers: int, costs: _Costs, memory: float | None
) -> int:
    """Long enough that the overlaps add little work, with the same share for each worker."""
    machine, affordable = tuning(), (memory or math.inf) * costs.width / (4 * costs.working)
    longest = max(int(min(machine.warm_start_entries, affordable)) // costs.width, 8 * overlap, 32)
    shares = workers * -(-steps // (workers * longest))
    shortest = min(machine.window_cache_entries // costs.width, longest)
    return max(_round_up(-(-steps // shares)), 2 * overlap, shortest)


def _round_up(count: int) -> int:
    """To three significant bits, so that many lengths share a program."""
    grain = 1 << max(count.bit_length() - 3, 0)
    return -(-count // grain) * grain


def _require_room(costs: _Costs, rows: int) -> None:
    remedy = "Use windows=jaxhmm.Windows(), or a smaller length and overlap."
    devices.require_memory(costs.working * rows, f"Working on {rows:,} steps at once", remedy)
