"""Chains under way: their legs between visits to the host, and the draws that they keep."""

import bisect
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from jaxhmm.runtime.arrays import known, namespace
from jaxhmm.runtime.checkpoint import Checkpoint
from jaxhmm.runtime.progress import progress_bar
from jaxhmm.statespace.sampling.base import AbstractSampler
from jaxhmm.statespace.sampling.chain import Chain, Leg, Schedule, advance
from jaxhmm.statespace.sampling.draws import Draws
from jaxhmm.statespace.windows.driver import Driver

# How often in burn-in the windows agree on what they share.
_RETUNINGS = 4
# The stride of windows that have no edges to swap.
_FOREVER = 2**30
# The entries that one leg updates: about a second's work between looks at the progress.
_LEG_ENTRIES = 2**28


class State(NamedTuple):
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

    def finish(self, state: State, file: Checkpoint | None, show: bool | None) -> State:
        """Takes every step that is left, from Python, which shows the progress and saves it."""
        begun, state = int(state.iteration), file.load(state) if file else state
        first, last = int(self.schedule.first), int(self.schedule.last)
        tuning = self._tuning_stops(state)
        problem, stride = self.driver.problem, self._stride(state.sampler)
        work = len(self.seeds) * problem.steps * max(problem.dim, problem.channels)
        length = max(_LEG_ENTRIES // (work * state.sampler.copies**2), 1)
        length = length if self.driver.layout.whole else -(-length // stride) * stride
        kept = range(first + self.keep.every, last + 1, self.keep.every) if self.keep else ()
        stops = sorted({*range(begun, last, length), *tuning, *kept, last})
        stops = [last] if self._once else stops
        with progress_bar(last - begun, "Sampling", show) as bar:
            for stop in stops[bisect.bisect(stops, int(state.iteration)) :]:
                state = self._retuned(state, stop) if stop in tuning else self._leg(state, stop)[0]
                if self.keep and stop in kept and not self._once:
                    self._store(state, kept.index(stop))
                jax.block_until_ready(state.chains)
                bar.update(stop - begun - bar.n)
                if file:
                    file.save(state, force=stop == last)
        return self._unpack_draws(state)

    def finish_traced(self, state: State) -> State:
        """The same steps, in a program whose size does not grow with their number."""
        first, last = self.schedule.first, self.schedule.last
        for stop in self._tuning_stops(state):
            state = self._retuned(state, stop)
        if self.keep and not self._once:

            def take(state: State, stop: Array) -> tuple[State, PyTree]:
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
        return _FOREVER if layout.whole or self._once else max(layout.cut.halo // sampler.reach, 1)

    def _tuning_stops(self, state: State) -> list[int]:
        burn_in, first = self.schedule[:2]
        if self._once or not state.sampler.adjusted or first > burn_in:
            return []
        return sorted(
            {int(burn_in) * part // _RETUNINGS for part in range(1, _RETUNINGS + 1)} - {0}
        )

    def _leg(self, state: State, stop: Any) -> tuple[State, list]:
        xp, stride = namespace(state.iteration, stop), self._stride(state.sampler)
        counts = [xp.asarray(count, np.int32) for count in (state.iteration, stop, stride)]
        rounds = None if stride == _FOREVER else -((counts[0] - counts[1]) // stride)
        legs = (Leg(state.sampler, self.schedule, seed, *counts) for seed in self.seeds)
        pairs = zip(state.chains, legs, strict=True)
        swept = [self.driver.sweep(advance, chain, leg, rounds=rounds) for chain, leg in pairs]
        chains, totals = zip(*swept, strict=True)
        return state._replace(iteration=counts[1], chains=chains), [part.sum for part in totals]

    def _retuned(self, state: State, stop: int) -> State:
        state, demands = self._leg(state, stop)
        demand = sum(known(demands)) / (len(demands) * self.driver.problem.steps)
        return state._replace(sampler=state.sampler.retuned(demand))

    def _draws(self, state: State) -> list[PyTree]:
        assert self.keep is not None
        paths = (self.driver.collect(chain.x) for chain in state.chains)
        return [self.keep.of(self.driver.problem, path) for path in paths]

    def _store(self, state: State, slot: int) -> None:
        for chain, draw in enumerate(self._draws(state)):
            for room, leaf in zip(*map(jax.tree.leaves, (state.draws, draw)), strict=True):
                room[chain, slot] = leaf

    def _unpack_draws(self, state: State) -> State:
        """Takes the draws out of chains that had to carry them."""
        keep, problem = self.keep, self.driver.problem
        carried = [chain.draws for chain in state.chains if chain.draws is not None]
        if keep is None or not carried:
            return state
        paths = jnp.stack([self.driver.collect(draws) for draws in carried])
        draws = jax.vmap(jax.vmap(lambda path: keep.of(problem, path), 1))(paths)
        return state._replace(draws=draws)
