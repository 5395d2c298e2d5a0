"""Chains under way: their segments between visits to the host, and the draws that they keep."""

import bisect
import math
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree, UInt32

from jaxhmm.core.iterate import Count
from jaxhmm.runtime.arrays import AnyArray, known, namespace
from jaxhmm.runtime.loop import Loop
from jaxhmm.runtime.tuning import tuning
from jaxhmm.statespace.energy.problem import Problem
from jaxhmm.statespace.sampling.base import AbstractSampler
from jaxhmm.statespace.sampling.chain import Chain, DrawSchedule, Segment, advance
from jaxhmm.statespace.sampling.draws import Draws
from jaxhmm.statespace.windows.driver import Driver

# How often in burn-in the windows agree on what they share.
_RETUNINGS = 4
# The stride of windows that have no edges to swap.
_FOREVER = 2**30


class RunState(NamedTuple):
    """All that changes as a run goes on, which is what a checkpoint holds."""

    iteration: Count | np.int32
    sampler: AbstractSampler
    chains: tuple[Chain, ...]
    draws: PyTree = None


class ChainRunner(NamedTuple):
    """Chains with these seeds, at work on one problem."""

    problem: Problem
    driver: Driver
    seeds: UInt32[AnyArray, "chains 2"]
    schedule: DrawSchedule
    keep: Draws | None

    def finish(self, state: RunState, host: Loop) -> RunState:
        """Takes every step that is left, from the `host`, which shows the progress and saves it."""
        begun, first, last = int(state.iteration), int(self.schedule.first), int(self.schedule.last)
        problem, stride = self.problem, self._stride(state.sampler)
        work = len(self.seeds) * problem.steps * max(problem.dim, problem.channels)
        length = max(4 * tuning().work_per_visit // (work * state.sampler.copies**2), 1)
        length = length if self.driver.plan.whole else -(-length // stride) * stride
        kept = range(first + self.keep.every, last + 1, self.keep.every) if self.keep else range(0)
        retunings = self._retunings(state)
        stops = sorted({*range(begun, last, length), *retunings, *kept, last})
        stops = [last] if self._once else stops

        def to_next_stop(state: RunState) -> RunState:
            stop = stops[bisect.bisect(stops, int(state.iteration))]
            state = self._advance(state, stop, retune=stop in retunings)
            if stop in kept and not self._once:
                self._store(state, kept.index(stop))
            jax.block_until_ready(state.chains)
            return state

        state = host.run(
            to_next_stop,
            state,
            lambda state: state.iteration < last,
            title="Sampling",
            total=last - begun,
            done=lambda state: int(state.iteration) - begun,
            in_place=True,
        )
        return self._unpack_draws(state)

    def finish_traced(self, state: RunState) -> RunState:
        """The same steps in one loop, so that the program holds the sampler's step once."""
        first, last = int(self.schedule.first), int(self.schedule.last)
        retunings = self._retunings(state)
        keep = None if self._once else self.keep
        kept = range(first + keep.every, last + 1, keep.every) if keep else range(0)
        stops = np.array(sorted({*retunings, *kept, last}), np.int32)

        arrays, static = eqx.partition(state._replace(draws=None), eqx.is_array)

        def to_stop(arrays: RunState, stop: tuple[Array, Array]) -> tuple[RunState, PyTree]:
            state = self._advance(eqx.combine(arrays, static), *stop)
            draws = keep and jax.tree.map(lambda *parts: jnp.stack(parts), *self._draws(state))
            return eqx.filter(state, eqx.is_array), draws

        plan = jnp.asarray(stops), jnp.asarray(np.isin(stops, retunings))
        arrays, draws = jax.lax.scan(to_stop, arrays, plan)
        # The stops for retuning come first, and the draws follow.
        due = np.s_[len(retunings) : len(retunings) + len(kept)]
        draws = jax.tree.map(lambda leaf: leaf[due].swapaxes(0, 1), draws)
        return self._unpack_draws(eqx.combine(arrays, static)._replace(draws=draws))

    @property
    def _once(self) -> bool:
        """Whether the windows never meet, so that one sweep must do everything."""
        return not self.driver.plan.cut.frozen

    def _stride(self, sampler: AbstractSampler) -> int:
        """The steps that a halo lasts for."""
        plan = self.driver.plan
        return _FOREVER if plan.whole or self._once else max(plan.cut.halo // sampler.reach, 1)

    def _retunings(self, state: RunState) -> list[int]:
        burn_in, first = self.schedule[:2]
        if self._once or not state.sampler.adjusted or first > burn_in:
            return []
        return sorted(
            {int(burn_in) * part // _RETUNINGS for part in range(1, _RETUNINGS + 1)} - {0}
        )

    def _advance(self, state: RunState, stop: Array | int, retune: Array | bool) -> RunState:
        """Runs each chain up to `stop`, and then perhaps sets what all of their rows share."""
        xp, stride = namespace(state.iteration, stop), self._stride(state.sampler)
        start, end, stride_ = (xp.asarray(n, np.int32) for n in (state.iteration, stop, stride))
        rounds = None if stride == _FOREVER else -((start - end) // stride)
        chains, demands, sampler = [], [], state.sampler
        for chain, seed in zip(state.chains, self.seeds, strict=True):
            segment = Segment(sampler, self.schedule, seed, start, end, stride_)
            chain, totals = self.driver.sweep(
                advance, chain, segment, rounds=rounds, passes=math.inf
            )
            chains.append(chain)
            demands.append(totals.sum)
        if retune is not False:
            demand = xp.asarray(known(demands)).sum() / (len(demands) * self.problem.steps)
            retuned = sampler.retuned(demand)
            sampler = jax.tree.map(
                lambda new, old: old if new is old else xp.where(retune, new, old), retuned, sampler
            )
        return RunState(end, sampler, tuple(chains), state.draws)

    def _draws(self, state: RunState) -> list[PyTree]:
        assert self.keep is not None
        return [self.keep.of(self.problem, self.driver.collect(chain.x)) for chain in state.chains]

    def _store(self, state: RunState, slot: int) -> None:
        for chain, draw in enumerate(self._draws(state)):
            for room, leaf in zip(*map(jax.tree.leaves, (state.draws, draw)), strict=True):
                room[chain, slot] = leaf

    def _unpack_draws(self, state: RunState) -> RunState:
        """Takes the draws out of chains that had to carry them."""
        keep, problem = self.keep, self.problem
        carried = [chain.draws for chain in state.chains if chain.draws is not None]
        if keep is None or not carried:
            return state
        paths = namespace(carried).stack([self.driver.collect(draws) for draws in carried])
        if keep.function is None:
            return state._replace(draws=paths.swapaxes(1, 2))
        return state._replace(draws=jax.vmap(jax.vmap(lambda x: keep.of(problem, x), 1))(paths))
