"""One chain on one window: its steps, and what is recorded along the way."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree, UInt32

from jaxhmm.core.iterate import Count
from jaxhmm.statespace.algebra.matrices import Path, later, where_rows
from jaxhmm.statespace.energy.window import WindowEnergy
from jaxhmm.statespace.sampling.base import AbstractSampler
from jaxhmm.statespace.sampling.moments import Batches, Moments
from jaxhmm.statespace.sampling.noise import Noise


class Chain(NamedTuple):
    """All that a chain has for each row. Parts that a run does not need are `None`.

    Attributes:
        acceptance: the sum of the chances of acceptance after burn-in.
        beyond: the window's own view of the next row, for windows that never exchange.
        draws: every kept draw, for those same windows, which cannot stop to hand one over.
    """

    x: Path
    adaptation: PyTree
    moments: Moments
    batches: Batches | None = None
    acceptance: Float[Array, "T #d"] | None = None
    beyond: Path | None = None
    draws: Float[Array, "T draws d"] | None = None


class DrawSchedule(NamedTuple):
    """When things happen, in iterations since the chain began.

    Attributes:
        first, last: where this call's draws begin and end.
        batch: the length of a batch of draws, counted from `first`.
        halfway: the end of the batch that splits the draws for R-hat.
        every: the iterations from one kept draw to the next.
    """

    burn_in: Count
    first: Count
    last: Count
    batch: Count
    halfway: Count
    every: Count


class Segment(NamedTuple):
    """Iterations `start` to `stop` of one chain, taken `stride` at a time between exchanges."""

    sampler: AbstractSampler
    schedule: DrawSchedule
    seed: UInt32[Array | np.ndarray, "2"]
    start: Count
    stop: Count
    stride: Count


def advance(
    window: WindowEnergy, chain: Chain, segment: Segment, index: Array
) -> tuple[Chain, Array]:
    """Round `index` of a segment. It reports the sampler's demand."""
    sampler, schedule = segment.sampler, segment.schedule
    begin = segment.start + index * segment.stride
    end = jnp.minimum(begin + segment.stride, segment.stop)

    def to_next_record(carry: tuple[Count, Chain]) -> tuple[Count, Chain]:
        """Steps up to the next iteration at which more than the moments must be recorded."""
        now, chain = carry
        opened = now - (now - schedule.first) % schedule.batch
        until = jnp.minimum(opened + schedule.batch, end)
        if chain.draws is not None:
            until = jnp.minimum(
                until, now + schedule.every - (now - schedule.first) % schedule.every
            )

        def step(iteration: Array, state: tuple) -> tuple:
            x, adaptation, moments, acceptance = state
            burning = iteration < schedule.burn_in
            # Recent draws weigh most, so that the start is forgotten.
            rate = jnp.where(burning, 2 / (iteration + 10), 0).astype(x.dtype)
            noise = Noise(segment.seed, iteration, window.times)
            x, adaptation, chance = sampler.step(window, x, adaptation, noise, rate)
            if chance is not None:
                acceptance += jnp.where(burning, 0, chance)
            return x, adaptation, moments.add(x, iteration + 1 - now), acceptance

        fresh = Moments(chain.x, jnp.zeros_like(chain.x))
        state = (chain.x, chain.adaptation, fresh, chain.acceptance)
        x, adaptation, fresh, acceptance = jax.lax.fori_loop(now, until, step, state)
        moments = chain.moments.merge(fresh, now - schedule.burn_in, until - schedule.burn_in)
        chain = chain._replace(x=x, adaptation=adaptation, moments=moments, acceptance=acceptance)
        return until, _record(chain, schedule, opened, until)

    _, chain = jax.lax.while_loop(lambda carry: carry[0] < end, to_next_record, (begin, chain))
    if chain.beyond is not None:
        guess = window.prior.predict(chain.x)
        chain = chain._replace(beyond=where_rows(later(window.free), later(chain.x), guess))
    return chain, sampler.demand(window, chain.adaptation)


def _record(chain: Chain, schedule: DrawSchedule, opened: Count, now: Count) -> Chain:
    """Closes the batch that began at `opened` if it ends now, and keeps the draw if it is due."""
    batches, draws, elapsed = chain.batches, chain.draws, now - schedule.first
    if batches is not None:
        ends = (elapsed > 0) & ((now == opened + schedule.batch) | (now == schedule.last))
        counts = opened - schedule.burn_in, now - schedule.burn_in
        closed = batches.close(chain.moments.mean, *counts, now == schedule.halfway)
        batches = jax.tree.map(lambda new, old: jnp.where(ends, new, old), closed, batches)
    if draws is not None:
        # A slot is written until its draw is due, and not again after that.
        slot = jnp.maximum(elapsed - 1, 0) // schedule.every
        draws = draws.at[:, slot].set(chain.x, mode="drop")
    return chain._replace(batches=batches, draws=draws)
