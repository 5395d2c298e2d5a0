"""The schedules, and the plans that each one tries for a problem of a given size."""

import functools
import math
from dataclasses import dataclass
from typing import NamedTuple

from jaxhmm.core.windows import Windows
from jaxhmm.runtime.devices import on_cpu, require_memory
from jaxhmm.runtime.tuning import tuning
from jaxhmm.trellis.arithmetic import AbstractArithmetic, MaxPlus
from jaxhmm.trellis.layout import Layout
from jaxhmm.trellis.passes import Plan
from jaxhmm.trellis.problem import GRAIN
from jaxhmm.trellis.seams import Repair


class _Tuning(NamedTuple):
    """What suits a kind of hardware."""

    block_numbers: int  # in one array of a block
    shortest_lane: int
    rounds: int  # of repair, before a chain counts as one that does not forget
    kept_bytes: int  # of a filter that waits for the way back


# A block takes a quarter of a core's cache, and a lane leaves most chains time to forget.
# Beyond 32 MB, memory comes fresh from the system, and that costs more than a second sweep.
_CPU = _Tuning(2**16, 128, 8, 30_000_000)
# A turn of a loop takes microseconds however little it does, so lanes are many and short.
_ACCELERATOR = _Tuning(2**25, 32, 64, 2**29)


@dataclass(frozen=True)
class Sequential:
    """One step after another, with `lax.scan`: O(TK²) work, and depth T.

    >>> Sequential()
    Sequential()
    """


@dataclass(frozen=True)
class Associative:
    """Products of K×K matrices, with `lax.associative_scan`: O(TK³) work, and depth log T.

    >>> Associative()
    Associative()
    """


Schedule = Sequential | Associative | Windows | None


class Sizes(NamedTuple):
    """The padded steps, the states, the numbers in a step's arrays, their size, and the devices.

    A plan is a program of its own if the call is `plain`, and otherwise part of the caller's.
    """

    steps: int
    states: int
    width: int
    itemsize: int
    devices: int | None
    plain: bool


def plans(
    schedule: Schedule, sizes: Sizes, arithmetics: tuple[AbstractArithmetic, ...]
) -> tuple[Plan, ...]:
    """The plans to try, fastest first. The last arithmetic, and so the last plan, cannot fail."""
    if not isinstance(schedule, Schedule):
        raise ValueError(
            f"schedule is {schedule!r}, but it must be Sequential(), Associative(), Windows() "
            "or None."
        )
    return _plans(schedule, sizes, arithmetics, on_cpu())


@functools.lru_cache(1024)
def _plans(
    schedule: Schedule, sizes: Sizes, arithmetics: tuple[AbstractArithmetic, ...], cpu: bool
) -> tuple[Plan, ...]:
    if isinstance(schedule, Sequential | Associative):
        if sizes.devices is not None:
            raise ValueError(f"{schedule} runs on one device: with a mesh, use Windows() or None.")
        return _unwindowed_plans(schedule, sizes, arithmetics)
    unwindowed = _unwindowed_plans(_best_unwindowed(sizes), sizes, arithmetics)
    if schedule is None and sizes.devices is None and not _windows_pay(sizes):
        return unwindowed
    windows = schedule or Windows()
    layout = _windowed_layout(windows, sizes)
    overlap = windows.overlap
    if overlap is None:
        overlap = 0 if windows.exchange else layout.blocks * layout.steps
    warm_up = math.ceil(min(overlap, sizes.steps) / layout.steps)
    if not windows.exchange:
        return _in_each(arithmetics, sizes, layout, Repair(warm_up))
    repair = Repair(warm_up, _tuning().rounds, patient=not cpu)
    return _in_each(arithmetics, sizes, layout, repair) + unwindowed


def _unwindowed_plans(
    schedule: Sequential | Associative, sizes: Sizes, arithmetics: tuple[AbstractArithmetic, ...]
) -> tuple[Plan, ...]:
    if isinstance(schedule, Associative):
        what = f"An associative scan over {sizes.steps:,} steps of {sizes.states} states"
        require_memory(_associative_bytes(sizes), what, "Use the default schedule.")
        return (Plan(Layout(1, 1, sizes.steps), arithmetics[-1], keep=True, associative=True),)
    blocks = math.ceil(sizes.steps / _block_columns(sizes))
    layout = Layout(1, blocks, math.ceil(sizes.steps / blocks))
    return _in_each(arithmetics, sizes, layout, Repair())


def _in_each(
    arithmetics: tuple[AbstractArithmetic, ...], sizes: Sizes, layout: Layout, repair: Repair
) -> tuple[Plan, ...]:
    def keep(arithmetic: AbstractArithmetic) -> bool:
        # Viterbi's sweep is dearer, and so worth more memory. A shared program has less to spare.
        share = 4 if isinstance(arithmetic, MaxPlus) else 1 if sizes.plain else 0.4
        limit = _tuning().kept_bytes * share
        return layout.blocks == 1 or 2 * layout.size * (sizes.states + 2) * sizes.itemsize <= limit

    small = on_cpu() and sizes.width <= 256
    return tuple(Plan(layout, x, keep(x), repair, one_core=small) for x in arithmetics)


def _tuning() -> _Tuning:
    return _CPU if on_cpu() else _ACCELERATOR


def _best_unwindowed(sizes: Sizes) -> Sequential | Associative:
    """Only a long series on an accelerator repays an associative scan's work and compilation."""
    if on_cpu() or sizes.steps <= 2048 or sizes.states > 32:
        return Sequential()
    return Associative() if _associative_bytes(sizes) < tuning().memory / 8 else Sequential()


def _windows_pay(sizes: Sizes) -> bool:
    # With few states, XLA on the CPU compiles the whole sequential loop into one kernel.
    few = sizes.states <= (8 if sizes.itemsize == 4 else 5)
    return sizes.steps > (2048 if few else 512) if on_cpu() else sizes.steps > 128


def _windowed_layout(windows: Windows, sizes: Sizes) -> Layout:
    size = math.ceil(sizes.steps / (sizes.devices or 1))
    if windows.length is not None:
        length = min(int(windows.length), size)
        lanes = math.ceil(size / length)
        steps = max(divisor for divisor in range(1, 33) if length % divisor == 0)
    else:
        # More lanes share the fixed cost of a step, but each adds an overlap. The balance lies
        # at the square root of the size, and lower as the steps themselves grow dearer.
        balance = max(math.sqrt(size / (1 + sizes.states / 8)), GRAIN) if on_cpu() else size
        most = min(balance, size / _tuning().shortest_lane, _block_columns(sizes) / 8)
        lanes = _round_down(most, GRAIN) if most >= GRAIN else max(2, min(5, int(most)))
        length = math.ceil(size / lanes)
        steps = _round_down(min(_block_columns(sizes) // lanes, 32, length))
    return Layout(lanes, math.ceil(length / steps), steps, spread=sizes.devices is not None)


def _block_columns(sizes: Sizes) -> int:
    """The steps in a block. It keeps K² pair counts, so it must be large beside K."""
    return _round_down(max(_tuning().block_numbers / sizes.width, 2 * sizes.states, 64), GRAIN)


def _associative_bytes(sizes: Sizes) -> int:
    return sizes.steps * sizes.states**2 * (sizes.states + 8) * sizes.itemsize


def _round_down(limit: float, unit: int = 1) -> int:
    """The largest power of two times `unit` that is at most `limit`."""
    return unit << (int(limit / unit).bit_length() - 1)
