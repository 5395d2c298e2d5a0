"""What is settled before a run: the sampler's settings, the windows, the schedule and the room."""

import dataclasses
import math
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, PyTree

from jaxhmm.core.windows import Windows
from jaxhmm.runtime import devices
from jaxhmm.runtime.arrays import AnyArray, float_dtype, is_traced, known
from jaxhmm.runtime.hardware import host_memory
from jaxhmm.runtime.tuning import tuning
from jaxhmm.statespace.algebra.matrices import Path
from jaxhmm.statespace.energy.problem import Problem
from jaxhmm.statespace.energy.window import Window
from jaxhmm.statespace.sampling.base import AbstractSampler
from jaxhmm.statespace.sampling.chain import Schedule
from jaxhmm.statespace.sampling.samples import FEWEST_DRAWS, Tally
from jaxhmm.statespace.windows.decay import choose_overlap
from jaxhmm.statespace.windows.driver import Driver
from jaxhmm.statespace.windows.layout import Layout, plan

# Long enough that swapping edges costs little beside the steps in between.
_LEAST_OVERLAP = 127
# The entries of an automatic window, on the CPU and elsewhere.
_WINDOW_ENTRIES = {True: 2**19, False: 2**24}
_WINDOW_ERROR = 1e-3


def prepare(
    sampler: AbstractSampler, problem: Problem, mode: AnyArray | None, mesh: Any, memory: Any
) -> AbstractSampler:
    """Lets the sampler choose its open settings, from windows as wide as memory allows."""

    def survey(measure: Any, args: Any) -> PyTree:
        assert mode is not None
        layout = plan(problem, Windows(), 128, mesh, memory, traced=is_traced(mode, sampler))
        driver = Driver(problem, layout)
        x = driver.place(mode) if layout.resident else np.asanyarray(mode)
        return known(driver.sweep(_survey, x, (measure, args), cut=layout.widest)[1].max)

    return sampler.prepared(problem, survey)


def lay_out(
    sampler: AbstractSampler,
    problem: Problem,
    windows: Any,
    mesh: Any,
    memory: Any,
    traced: bool,
    files: bool,
) -> Layout:
    """Windows whose halos hold at least one step."""
    overlap, width = max(sampler.reach - 1, _LEAST_OVERLAP), max(problem.dim, problem.channels)
    if isinstance(windows, Windows) and not windows.exchange:
        overlap = choose_overlap(problem, _WINDOW_ERROR)
    elif isinstance(windows, Windows) and windows.overlap is not None:
        windows = dataclasses.replace(windows, overlap=max(windows.overlap, sampler.reach - 1))
    elif windows == Windows() and mesh is None and memory is None:
        # A step is bound by arithmetic and not by memory, so few wide windows do best.
        rows = max(16 * overlap, _WINDOW_ENTRIES[devices.on_cpu()] // (width * sampler.copies))
        windows = Windows(rows) if 4 * rows < problem.steps else None
    if memory is None and not files:
        # Everything is in memory anyway, and is quicker to sweep where it lies.
        memory = tuning().memory / 8
    return plan(problem, windows, overlap, mesh, memory, sampler.copies + 2, traced)


def schedule(before: Tally, num_steps: int, every: int) -> tuple[Schedule, Tally]:
    """The plan for `num_steps` more draws, and the tally after them."""
    first, draws = before.burn_in + before.draws, before.draws + num_steps
    batch = max(math.isqrt(draws), 1)
    # A split that has already been passed stays where it was.
    ahead = round((draws / 2 - before.draws) / batch) * batch
    early = before.draws + ahead if ahead > 0 else before.early
    times = (before.burn_in, first, first + num_steps, batch, before.burn_in + early, every)
    after = Tally(before.burn_in, draws, before.batches - (-num_steps // batch), early)
    return Schedule(*(np.asarray(time, np.int32) for time in times)), after


def require_room(
    problem: Problem, sampler: AbstractSampler, chains: int, num_steps: int, mesh: Any
) -> None:
    diagnosed = num_steps >= FEWEST_DRAWS
    paths = chains * (sampler.copies + 2 + 3 * diagnosed) + 2 + 2 * diagnosed
    size = paths * problem.steps * problem.dim * float_dtype().itemsize
    limit = host_memory() * (1 if mesh is None else jax.process_count())
    remedy = "Pass a folder as out=, so that they live in files."
    devices.require_memory(size, "The chains and their moments", remedy, limit)


def _survey(window: Window, mode: Path, args: tuple, index: Array) -> tuple[None, PyTree]:
    measure, extra = args
    return None, measure(window, mode, extra)
