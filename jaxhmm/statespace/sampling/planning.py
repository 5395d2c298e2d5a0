"""What is settled before a run: the sampler's settings, the windows, the schedule and the room."""

import dataclasses
import math

import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, PyTree

from jaxhmm.core.windows import Windows
from jaxhmm.runtime import devices
from jaxhmm.runtime.arrays import AnyArray, float_dtype, is_traced, known
from jaxhmm.runtime.hardware import host_memory
from jaxhmm.runtime.tuning import tuning
from jaxhmm.statespace.algebra.matrices import Path
from jaxhmm.statespace.energy.problem import Problem
from jaxhmm.statespace.energy.window import WindowEnergy
from jaxhmm.statespace.sampling.base import AbstractSampler, Measure, Survey
from jaxhmm.statespace.sampling.chain import DrawSchedule
from jaxhmm.statespace.sampling.diagnostics import FEWEST_DRAWS, DrawCounts
from jaxhmm.statespace.windows.decay import choose_overlap
from jaxhmm.statespace.windows.driver import Driver
from jaxhmm.statespace.windows.plan import AUTOMATIC, WindowPlan, plan_windows

# Long enough that swapping edges costs little beside the steps in between.
_LEAST_OVERLAP = 127
_WINDOW_ERROR = 1e-3


def prepare(
    sampler: AbstractSampler,
    problem: Problem,
    mode: AnyArray | None,
    mesh: Mesh | None,
    memory: float | None,
) -> AbstractSampler:
    """Lets the sampler choose its open settings, from windows as wide as memory allows."""

    traced = is_traced(problem, mode, sampler)

    def largest(measure: Measure, args: PyTree) -> PyTree:
        assert mode is not None
        plan = plan_windows(problem, AUTOMATIC, 128, mesh, memory, traced=traced)
        driver = Driver.of(problem, plan)
        x = driver.place(mode) if plan.resident else np.asanyarray(mode)
        return known(driver.sweep(_survey, x, (measure, args), cut=plan.widest)[1].max)

    survey = Survey(problem.steps, problem.max_length, problem.dim, largest, not traced)
    return sampler.prepared(survey)


def plan_chains(
    sampler: AbstractSampler,
    problem: Problem,
    windows: Windows | None,
    mesh: Mesh | None,
    memory: float | None,
    traced: bool,
    files: bool,
) -> WindowPlan:
    """Windows whose halos hold at least one step."""
    overlap, width = max(sampler.reach - 1, _LEAST_OVERLAP), max(problem.dim, problem.channels)
    if isinstance(windows, Windows) and not windows.exchange:
        overlap = choose_overlap(problem, _WINDOW_ERROR)
    elif isinstance(windows, Windows) and windows.overlap is not None:
        windows = dataclasses.replace(windows, overlap=max(windows.overlap, sampler.reach - 1))
    elif windows == AUTOMATIC and mesh is None and memory is None:
        # A step is bound by arithmetic and not by memory, so few wide windows do best.
        rows = max(16 * overlap, tuning().sampler_window_entries // (width * sampler.copies))
        windows = Windows(rows) if 4 * rows < problem.steps else None
    if memory is None and not files:
        # Everything is in memory anyway, and is quicker to sweep where it lies.
        memory = tuning().memory / 8
    return plan_windows(problem, windows, overlap, mesh, memory, sampler.copies + 2, traced)


def schedule_draws(
    before: DrawCounts, num_steps: int, every: int
) -> tuple[DrawSchedule, DrawCounts]:
    """The plan for `num_steps` more draws, and the counts after them."""
    first, draws = before.burn_in + before.draws, before.draws + num_steps
    batch = max(math.isqrt(draws), 1)
    # A split that has already been passed stays where it was.
    ahead = round((draws / 2 - before.draws) / batch) * batch
    early = before.draws + ahead if ahead > 0 else before.early
    times = (before.burn_in, first, first + num_steps, batch, before.burn_in + early, every)
    after = DrawCounts(before.burn_in, draws, before.batches - (-num_steps // batch), early)
    return DrawSchedule(*(np.asarray(time, np.int32) for time in times)), after


def require_room(
    problem: Problem, sampler: AbstractSampler, chains: int, num_steps: int, mesh: Mesh | None
) -> None:
    diagnosed = num_steps >= FEWEST_DRAWS
    paths = chains * (sampler.copies + 2 + 3 * diagnosed) + 2 + 2 * diagnosed
    size = paths * problem.steps * problem.dim * float_dtype().itemsize
    limit = host_memory() * (1 if mesh is None else jax.process_count())
    remedy = "Pass a folder as out=, so that they live in files."
    devices.require_memory(size, "The chains and their moments", remedy, limit)


def _survey(window: WindowEnergy, mode: Path, args: tuple, index: Array) -> tuple[None, PyTree]:
    measure, extra = args
    return None, measure(window, mode, extra)
