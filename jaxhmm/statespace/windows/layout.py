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
from jaxhmm.runtime.tuning import tuning
from jaxhmm.statespace.energy.problem import Problem, stored_type
from jaxhmm.statespace.observations.base import DENSE_LIMIT

# The entries of one array of the windows in work, so that a few such arrays fit a core's cache.
_CACHE = 2**16
# The entries of a group that is worth a call from Python.
_GROUP = 2**19
# The entries of a window that runs singly.
_SINGLE = 2**18
# How many such arrays a solver or a sampler has alive at once.
_LIVE_ARRAYS = 12
_HOST_BUDGET = 2**28
# XLA on the CPU vectorises a loop only from about this many turns.
_VECTOR_LANES = 64
_ACCELERATOR_LANES = 1024
# Up to this many steps, cutting costs more than it saves.
_SHORT = 2048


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


class Layout(NamedTuple):
    """Where the rows lie.

    Attributes:
        span: the rows that one device works through in one call: a whole number of windows.
        resident: whether all rows stay on the devices. Otherwise they stay on the host, in
            memory or in files, and visit a device one span at a time.
        whole: whether one window holds everything.
        widest: windows as near to the unwindowed problem as the memory and the mesh allow.
    """

    cut: Cut
    widest: Cut
    span: int
    mesh: Mesh | None
    resident: bool
    whole: bool


def plan(
    problem: Problem,
    windows: Windows | None,
    wanted_overlap: int | Callable[[], int],
    mesh: Mesh | None = None,
    memory: float | None = None,
    copies: int = 1,
    traced: bool = False,
    singly: bool = False,
) -> Layout:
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
    count, on_cpu = devices.count_devices(mesh), devices.on_cpu(mesh)
    _check_request(windows, memory, count)
    least_lanes = (_VECTOR_LANES if costs.blocks else 1) if on_cpu else _ACCELERATOR_LANES
    traced = traced or is_traced(problem)
    threads = len(devices.workers(None)) if singly and count == 1 and not traced else 1
    short = count == 1 and steps <= _SHORT and steps * max(costs.width, costs.blocks) <= _CACHE
    length, overlap = steps, 0
    if windows is not None and not (short and windows.length is None and windows.overlap is None):
        overlap = wanted_overlap if windows.overlap is None else windows.overlap
        overlap = min(overlap() if callable(overlap) else overlap, bucket(steps))
        if singly:
            length = _single_length(steps, overlap, count * threads, costs, memory)
        else:
            length = windows.length or _core_length(steps, overlap, count, least_lanes, costs.width)
    if length >= steps and count == 1:
        _require_room(costs, steps)
        cut = Cut(bucket(steps, cheap=_SHORT) if singly else bucket(steps), 0)
        return Layout(cut, cut, cut.length, mesh, resident=True, whole=True)

    cut = Cut(length, overlap, frozen=windows is None or windows.exchange)
    rows = length + 2 * cut.halo
    _require_room(costs, rows)
    budget = memory or (_HOST_BUDGET if on_cpu and count == 1 else tuning().memory / 4)
    lanes = 1 if singly else max(int(budget / (rows * costs.working)), 1)
    lanes = min(lanes, max(_CACHE // (rows * costs.width), least_lanes)) if on_cpu else lanes
    needed = _round_up(-(-steps // (length * count)))
    load = steps * max(costs.stored / budget, 2 * costs.working / tuning().memory)
    fits = load <= count or traced or (mesh is not None and mesh.is_multi_process)
    if not fits:
        # Several groups are in flight, and the widest cut works on a whole one.
        needed = min(needed, max(int(budget / (2 * costs.stored + costs.working) / length), 1))
    # A neighbour's span must hold the whole halo.
    least = -(-max(cut.halo, 2) // length)
    needed = max(needed, least)
    batches = -(-needed // lanes)
    if not (on_cpu and costs.blocks and 2 * needed > lanes):
        lanes = -(-needed // batches)
    span = batches * lanes * length
    widest = Cut(span, 0 if fits and count == 1 else min(max(overlap, span // 4), span - 1))
    if threads > 1:
        # Each call pays anew for its scratch memory, so on a long series it takes several windows.
        span = length * max(min(steps // (16 * length), 4, needed), least)
    return Layout(cut._replace(lanes=lanes), widest, span, mesh, fits and threads == 1, whole=False)


class _Costs(NamedTuple):
    """For a row: the entries of its widest array and of a block, and bytes at work and at rest."""

    width: int
    blocks: int
    working: int
    stored: int

    @classmethod
    def of(cls, problem: Problem, copies: int) -> "_Costs":
        dim, size = problem.dim, float_dtype().itemsize
        width = max(dim * copies, problem.channels)
        blocks = dim**2 if not problem.separable and dim <= DENSE_LIMIT else 0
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
    cached = _round_up(_GROUP // (width * lanes) + 1)
    length = max(min(16 * overlap, cached), 6 * overlap, 256 // lanes)
    batches = max(round(steps / (count * lanes * length)), 1)
    length = min(length, _round_up(-(-steps // (count * lanes * batches))))
    length = max(length, 2 * overlap, 32) if lanes > 1 else length
    return steps if count == 1 and steps <= 2 * length else length


def _single_length(
    steps: int, overlap: int, workers: int, costs: _Costs, memory: float | None
) -> int:
    """Long enough that the overlaps add little work, with the same share for each worker."""
    entries = min(_SINGLE, (memory or math.inf) * costs.width / (4 * costs.working))
    longest = max(int(entries) // costs.width, 8 * overlap, 32)
    shares = workers * -(-steps // (workers * longest))
    return max(_round_up(-(-steps // shares)), 2 * overlap, min(_CACHE // costs.width, longest))


def _round_up(count: int) -> int:
    """To three significant bits, so that many lengths share a program."""
    grain = 1 << max(count.bit_length() - 3, 0)
    return -(-count // grain) * grain


def _require_room(costs: _Costs, rows: int) -> None:
    remedy = "Use windows=jaxhmm.Windows(), or a smaller length and overlap."
    devices.require_memory(costs.working * rows, f"Working on {rows:,} steps at once", remedy)
