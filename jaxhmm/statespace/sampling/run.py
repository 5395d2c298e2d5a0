"""Chains under way: their start, their legs between visits to the host, and their end."""

import dataclasses
import itertools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from jaxhmm.core import devices
from jaxhmm.core.arrays import AnyArray, is_traced, namespace
from jaxhmm.core.checkpoint import Checkpoint
from jaxhmm.core.iterate import known
from jaxhmm.core.progress import progress_bar
from jaxhmm.core.windows import Windows
from jaxhmm.statespace.algebra.matrices import Path
from jaxhmm.statespace.energy.problem import Problem
from jaxhmm.statespace.energy.window import Window
from jaxhmm.statespace.sampling.base import AbstractSampler
from jaxhmm.statespace.sampling.chain import Chain, Leg, Schedule, advance
from jaxhmm.statespace.sampling.draws import Draws
from jaxhmm.statespace.sampling.samples import Tally
from jaxhmm.statespace.windows.decay import choose_overlap
from jaxhmm.statespace.windows.driver import Driver
from jaxhmm.statespace.windows.layout import Layout, plan

# How often in burn-in the windows agree on what they share.
_RETUNINGS = 4
# The entries that one leg updates: about a second's work between looks at the progress.
_LEG_ENTRIES = 2**28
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
        memory = devices.device_memory() / 8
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


class Progress(NamedTuple):
    """All that changes as a run goes on, which is what a checkpoint holds."""

    iteration: Any
    sampler: AbstractSampler
    chains: tuple[Chain, ...]
    draws: PyTree = None


class Run(NamedTuple):
    """Chains with these seeds, at work on one problem."""

    driver: Driver
    seeds: Any
    schedule: Schedule
    keep: Draws | None

    def burn_in(self, state: Progress) -> Progress:
        for stop in self._tuning_stops(state):
            state = self._retuned(state, stop)
        return state

    def finish(self, state: Progress, file: Checkpoint | None, show: bool | None) -> Progress:
        """Takes every step that is left, from Python, which shows the progress and saves it."""
        begun, state = int(state.iteration), (file and file.load(state)) or state
        first, last, tuning = (
            int(self.schedule.first),
            int(self.schedule.last),
            self._tuning_stops(state),
        )
        problem, stride = self.driver.problem, self._stride(state.sampler)
        work = len(self.seeds) * problem.steps * max(problem.dim, problem.channels)
        length = max(_LEG_ENTRIES // (work * state.sampler.copies**2), 1)
        length = length if self.driver.layout.whole else -(-length // stride) * stride
        kept = range(first + self.keep.every, last + 1, self.keep.every) if self.keep else ()
        stops = sorted({*range(begun, last, length), *tuning, *kept, last})
        stops = [last] if self._once else stops
        with progress_bar(last - begun, "Sampling", show) as bar:
            for stop in itertools.filterfalse(int(state.iteration).__ge__, stops):
                state = self._retuned(state, stop) if stop in tuning else self._leg(state, stop)[0]
                if self.keep and stop in kept and not self._once:
                    self._store(state, kept.index(stop))
                jax.block_until_ready(state.chains)
                bar.update(stop - begun - bar.n)
                if file:
                    file.save(state, force=stop == last)
        return self._unpack_draws(state)

    def finish_traced(self, state: Progress) -> Progress:
        """The same steps, in a program whose size does not grow with their number."""
        state, (first, last) = self.burn_in(state), self.schedule[1:3]
        if self.keep and not self._once:

            def take(state: Progress, stop: Array) -> tuple[Progress, PyTree]:
                state = self._leg(state, stop)[0]
                return state, jax.tree.map(lambda *parts: jnp.stack(parts), *self._draws(state))

            stops = np.arange(first + self.keep.every, last + 1, self.keep.every, dtype=np.int32)
            state, draws = jax.lax.scan(take, state._replace(draws=None), jnp.asarray(stops))
            state = state._replace(draws=jax.tree.map(lambda leaf: leaf.swapaxes(0, 1), draws))
        return self._unpack_draws(self._leg(state, last)[0])

    @property
    def _once(self) -> bool:
        """Whether the windows never meet, so that one sweep must do everything."""
        return not self.driver.layout.cut.frozen

    def _stride(self, sampler: AbstractSampler) -> int:
        """The steps that a halo lasts for."""
        layout = self.driver.layout
        return 2**30 if layout.whole or self._once else max(layout.cut.halo // sampler.reach, 1)

    def _tuning_stops(self, state: Progress) -> list[int]:
        burn_in, first = self.schedule[:2]
        if self._once or not state.sampler.adjusted or first > burn_in:
            return []
        return sorted(
            {int(burn_in) * part // _RETUNINGS for part in range(1, _RETUNINGS + 1)} - {0}
        )

    def _leg(self, state: Progress, stop: Any) -> tuple[Progress, list]:
        xp, stride = namespace(state.iteration, stop), self._stride(state.sampler)
        counts = [xp.asarray(count, np.int32) for count in (state.iteration, stop, stride)]
        rounds = None if stride == 2**30 else -((counts[0] - counts[1]) // stride)
        legs = (Leg(state.sampler, self.schedule, seed, *counts) for seed in self.seeds)
        pairs = zip(state.chains, legs, strict=True)
        swept = [self.driver.sweep(advance, chain, leg, rounds=rounds) for chain, leg in pairs]
        chains, totals = zip(*swept, strict=True)
        return state._replace(iteration=counts[1], chains=chains), [part.sum for part in totals]

    def _retuned(self, state: Progress, stop: int) -> Progress:
        state, demands = self._leg(state, stop)
        demand = sum(known(demands)) / (len(demands) * self.driver.problem.steps)
        return state._replace(sampler=state.sampler.retuned(demand))

    def _draws(self, state: Progress) -> list[PyTree]:
        assert self.keep is not None
        paths = (self.driver.collect(chain.x) for chain in state.chains)
        return [self.keep.of(self.driver.problem, path) for path in paths]

    def _store(self, state: Progress, slot: int) -> None:
        for chain, draw in enumerate(self._draws(state)):
            for room, leaf in zip(*map(jax.tree.leaves, (state.draws, draw)), strict=True):
                room[chain, slot] = leaf

    def _unpack_draws(self, state: Progress) -> Progress:
        """Takes the draws out of chains that had to carry them."""
        keep, problem = self.keep, self.driver.problem
        carried = [chain.draws for chain in state.chains if chain.draws is not None]
        if keep is None or not carried:
            return state
        paths = jnp.stack([self.driver.collect(draws) for draws in carried])
        draws = jax.vmap(jax.vmap(lambda path: keep.of(problem, path), 1))(paths)
        return state._replace(draws=draws)


def _survey(window: Window, mode: Path, args: tuple, index: Array) -> tuple[None, PyTree]:
    measure, extra = args
    return None, measure(window, mode, extra)
