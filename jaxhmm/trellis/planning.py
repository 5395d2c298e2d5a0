"""Chooses the plan for a problem, from its sizes and the hardware's constants."""

import functools
import math
from typing import Literal, NamedTuple

from jaxhmm.core.windows import Windows
from jaxhmm.runtime.buckets import bucket
from jaxhmm.runtime.devices import AXIS, require_memory
from jaxhmm.runtime.tuning import Tuning
from jaxhmm.trellis.kernels.plan import Ages, Layout, Plan, Repair
from jaxhmm.trellis.schedules import Associative, Schedule, Sequential

Use = Literal["once", "repeated", "traced"]
"""A plain call, the loop of a fit, or a part of the caller's own program."""

# Lanes come in multiples of this. With a power of two, the rows of a block fall in the same few
# sets of the cache, and a transpose takes three times as long.
_GRAIN = 15
_FEW_STATES, _FEWEST_STATES = 8, 4
# The most states for which an associative scan is chosen.
_ASSOCIATIVE = 32
# A sequence of up to so many steps spans few lanes.
SHORT, _FEW_LANES = 4096, 4
# A panel is many sequences of up to so many steps.
BRIEF = 128
# With so many numbers in a step of all its members, `vmap` fills the vectors by itself.
_WIDE = 256
# Below so many transitions in all, plain numbers would not repay the time to compile them.
_FEW_TRANSITIONS = 2**10
# Plain calls of up to so many numbers share one program, and those of up to so many steps a few.
_SMALL, _MEDIUM = 2**14, 2**17

# A block of a semi-Markov chain has so many steps, to repay the copies of its long messages.
_STAY_STEPS = 32


class Problem(NamedTuple):
    """What decides a plan.

    Attributes:
        steps: the rows that each device must hold.
        width: the most numbers in one step of any array.
        devices: those of the mesh, if there is one.
        zeros: whether to expect forbidden transitions.
        may_scale: whether plain numbers are worth trying.
        longest: the steps of the longest sequence. A plain call rounds it up, to share programs.
        remembers: whether it is one sequence, of a chain that is known not to forget.
        members: the problems that `vmap` runs side by side.
        ages: for a semi-Markov chain.
    """

    steps: int
    states: int
    width: int
    itemsize: int = 4
    devices: int | None = None
    zeros: bool = False
    may_scale: bool = False
    longest: float = math.inf
    use: Use = "traced"
    remembers: bool = False
    members: int = 1
    ages: Ages | None = None


def choose_plan(schedule: Schedule, problem: Problem, tuning: Tuning) -> Plan:
    """A plan with room for the steps. Unless traced, it serves a range of sizes."""
    if not isinstance(schedule, Schedule):
        raise ValueError(
            f"schedule is {schedule!r}, but it must be Sequential(), Associative(), Windows() "
            "or None."
        )
    return _choose_plan(schedule, problem, tuning)


@functools.lru_cache(4096)
def _choose_plan(schedule: Schedule, problem: Problem, tuning: Tuning) -> Plan:
    if isinstance(schedule, Sequential | Associative) and problem.devices is not None:
        raise ValueError(f"{schedule} runs on one device: with a mesh, use Windows() or None.")
    if schedule is None and problem.devices is None and not _windows_pay(problem, tuning):
        schedule = Sequential()
    # Only our own layouts on one device can leave blocks out.
    elastic = problem.use != "traced" and problem.devices is None
    elastic = elastic and schedule in (None, Sequential(), Windows())
    steps = problem.steps if problem.use == "traced" else _rounded(problem, elastic)
    # Lanes need a blank step to end the data, but one lane can simply stop.
    blank = problem.use != "traced" or schedule != Sequential() or steps == 0
    return _plan(schedule, problem._replace(steps=steps + blank), elastic, tuning)


def simple_plan(problem: Problem, tuning: Tuning, differentiable: bool) -> Plan:
    """One step after another in logarithms. Seams are checked for values, not for derivatives."""
    layout = _one_lane(problem._replace(steps=problem.steps + 1), tuning, elastic=False)
    return Plan(layout, kept_arrays=2, differentiable=differentiable, ages=problem.ages)


def _plan(schedule: Schedule, problem: Problem, elastic: bool, tuning: Tuning) -> Plan:
    plan = _markov_plan(schedule, problem, elastic, tuning)
    if problem.ages is None:
        return plan
    if isinstance(schedule, Associative):
        raise ValueError("A semi-Markov chain has no associative scan: use the default schedule.")
    # Each block holds a message for each of its steps, and leaves one behind for each pass.
    layout, size = plan.layout, problem.ages.message_size(problem.states) * problem.itemsize
    what = f"Following stays of up to {problem.ages.counts[0]:,} steps"
    remedy = "Cut the data into shorter sequences, or bound the stays by a Categorical law."
    require_memory(size * layout.lanes * (layout.steps + 2 * layout.blocks), what, remedy)
    return Plan(layout, plan.repair, kept_arrays=2, ages=problem.ages)


def _markov_plan(schedule: Schedule, problem: Problem, elastic: bool, tuning: Tuning) -> Plan:
    if isinstance(schedule, Associative):
        what = f"An associative scan over {problem.steps:,} steps of {problem.states} states"
        require_memory(
            _associative_bytes(problem.steps, problem), what, "Use the default schedule."
        )
        return Plan(Layout(1, 1, problem.steps), kept_arrays=2, associative=True)
    if isinstance(schedule, Sequential):
        layout = _one_lane(problem, tuning, elastic)
        transitions = problem.members * problem.steps * problem.states**2
        # For one step, raising the transitions to plain numbers is as dear as the step itself.
        brief = transitions < _FEW_TRANSITIONS or problem.members * problem.steps == 1
        brief = brief and problem.use == "traced"
        scaled = problem.may_scale and not brief
        return Plan(
            layout, Repair(), scaled, scaled, kept_arrays=_kept_arrays(layout, problem, tuning)
        )
    windows = schedule or Windows()
    layout = _windowed(windows, problem, tuning, elastic)
    overlap = windows.overlap
    if overlap is None:
        overlap = 0 if windows.exchange else layout.blocks * layout.steps
    warm_up = math.ceil(min(overlap, problem.steps) / layout.steps)
    # Sequences that span few lanes close every seam in as few rounds, whatever the chain.
    closes = problem.longest <= _FEW_LANES * layout.blocks * layout.steps
    closes = closes and (problem.use == "traced" or problem.longest <= BRIEF)
    rounds, long = None if closes else tuning.repair_rounds, problem.longest > SHORT
    repair = Repair(windows.exchange, warm_up, rounds, not tuning.cpu, long)
    # Only a long series on an accelerator repays an associative scan's work and compilation.
    associative = not tuning.cpu and problem.steps > 2048 and problem.states <= _ASSOCIATIVE
    associative = associative and _associative_bytes(layout.columns, problem) < tuning.memory / 8
    # A traced call compiles every sweep in advance, so with few states it does without this one.
    scaled_in_turn = problem.use != "traced" or problem.states > _FEW_STATES
    scaled_in_turn = scaled_in_turn and problem.may_scale and not associative
    kept = _kept_arrays(layout, problem, tuning)
    logs_in_lanes = problem.zeros or closes or not tuning.cpu
    return Plan(layout, repair, problem.may_scale, scaled_in_turn, logs_in_lanes, kept, associative)


def _rounded(problem: Problem, elastic: bool) -> int:
    """The size of the program that serves this one. Blocks that are left out cost little."""
    if not elastic:
        return bucket(problem.steps)
    power = (max(problem.steps, 128) - 1).bit_length()
    if problem.use == "once" and problem.width <= 32 and problem.steps <= _MEDIUM:
        least = min((_SMALL // problem.width).bit_length() - 2, 11)
        return 1 << (max(power, least) | 1)
    return 1 << power


def _windows_pay(problem: Problem, tuning: Tuning) -> bool:
    if problem.ages:
        return problem.members == 1 and _lanes_of_stays(problem, problem.ages, tuning) > 2
    if not tuning.cpu:
        return problem.steps > 128 and not (problem.remembers and problem.states > _ASSOCIATIVE)
    if problem.remembers or (problem.members > 1 and problem.members * problem.states >= _WIDE):
        return False
    if problem.longest <= BRIEF and problem.width >= problem.states**2 and not problem.may_scale:
        # A step in logarithms is too many kernels for XLA to join, so lanes pay at once.
        return problem.steps > 512
    # With few states, XLA compiles the whole sequential loop into one kernel.
    few = problem.states <= (_FEW_STATES if problem.itemsize == 4 else 5)
    if few and problem.states <= _FEWEST_STATES and problem.members == 1:
        # Among the many starts of a fit, some would not forget.
        return problem.steps > (16384 if problem.use == "repeated" else 8192)
    return problem.steps > (2048 if few else 512)


def _one_lane(problem: Problem, tuning: Tuning, elastic: bool) -> Layout:
    # The blank step does not get a block to itself.
    blocks = max(math.ceil((problem.steps - 1) / _block_columns(problem, tuning)), 1)
    steps = math.ceil(problem.steps / blocks)
    # XLA vectorises an exponential only over whole vectors.
    return Layout(1, blocks, -(-steps // 16) * 16 if elastic else steps, elastic=elastic)


def _windowed(windows: Windows, problem: Problem, tuning: Tuning, elastic: bool) -> Layout:
    size, columns = problem.steps, _block_columns(problem, tuning)
    if windows.length is not None:
        length = min(int(windows.length), size)
        lanes = math.ceil(size / length)
        steps = max(divisor for divisor in range(1, 33) if length % divisor == 0)
    elif problem.ages:
        lanes = max(_lanes_of_stays(problem, problem.ages, tuning), 2)
        length = math.ceil(size / lanes)
        steps = _round_down(max(min(columns // lanes, length), 1))
    else:
        # More lanes share the fixed cost of a step, but each adds an overlap. The balance lies
        # at the square root of the size, and lower as the steps themselves grow dearer.
        balance = max(math.sqrt(size / (1 + problem.states / 8)), _GRAIN) if tuning.cpu else size
        most = min(balance, size / tuning.shortest_lane, columns / 8)
        lanes = _round_down(most, _GRAIN) if most >= _GRAIN else max(2, min(5, int(most)))
        length = math.ceil(size / lanes)
        steps = _round_down(min(columns // lanes, 32, length))
    axis = None if problem.devices is None else AXIS
    return Layout(lanes, math.ceil(length / steps), steps, axis, elastic)


def _lanes_of_stays(problem: Problem, ages: Ages, tuning: Tuning) -> int:
    """The ages fill the vectors, so lanes only share the fixed cost of a step."""
    # Such a chain takes a few stays to forget.
    shortest = 4 * min(ages.counts[0], problem.longest) + tuning.shortest_lane
    most = min(problem.steps / shortest, _block_columns(problem, tuning) / _STAY_STEPS)
    return _round_down(max(most, 1))


def _kept_arrays(layout: Layout, problem: Problem, tuning: Tuning) -> int:
    """A program that is part of the caller's has less memory to spare."""
    room = tuning.kept_bytes * (0.5 if problem.use == "traced" else 1)
    count = room // (layout.size * problem.states * problem.itemsize)
    return 2 if layout.blocks == 1 else min(int(count), 2)


def _block_columns(problem: Problem, tuning: Tuning) -> int:
    """The steps in a block. It keeps K² pair counts, so it must be large beside K."""
    if problem.ages:
        width = max(problem.ages.message_size(problem.states), problem.states**2, problem.width)
        # The root balances the messages within a block against those kept between blocks.
        return _round_down(max(4 * tuning.block_numbers / width, math.isqrt(problem.steps) / 2, 64))
    return _round_down(max(tuning.block_numbers / problem.width, 2 * problem.states, 64), _GRAIN)


def _associative_bytes(steps: int, problem: Problem) -> int:
    return steps * problem.states**2 * (problem.states + 8) * problem.itemsize


def _round_down(limit: float, unit: int = 1) -> int:
    """The largest power of two times `unit` that is at most `limit`."""
    return unit << (int(limit / unit).bit_length() - 1)
