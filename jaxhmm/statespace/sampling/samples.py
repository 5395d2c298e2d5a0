"""What a run of a sampler found, and whether it can be trusted."""

import enum
import warnings
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxhmm.core.arrays import is_traced, namespace
from jaxhmm.statespace.algebra.matrices import Path, later, where_rows
from jaxhmm.statespace.energy.window import Window
from jaxhmm.statespace.sampling import moments
from jaxhmm.statespace.sampling.base import AbstractSampler
from jaxhmm.statespace.sampling.chain import Chain

# With fewer draws than this, there is nothing to diagnose.
FEWEST_DRAWS = 16


class Health(enum.IntEnum):
    MIXED = 0
    UNMIXED = 1
    FROZEN = 2
    DIVERGED = 3


class Tally(NamedTuple):
    """How far the chains have come. `early` draws lie before the split for R-hat."""

    burn_in: Any
    draws: Any = 0
    batches: Any = 0
    early: Any = 0


class Samples(eqx.Module):
    """The result of `sample_paths`. Pass it as `init=` to carry on.

    Attributes:
        mean, std: the posterior's, over all chains: shape (n, d), or `Sequences` for many trials.
        last: the final path, or a tuple with one for each of several chains.
        effective_size, r_hat: for each entry, from batch means and from split chains.
        acceptance: the mean chance that a block accepts, which is 1 for an unadjusted sampler.
        window_error: without exchange, the most that two windows disagree at a seam in `last`.
        draws: what `keep` asked for, with draws first, or chains and then draws. Paths of many
            trials come as a list.
        sampler: with the settings that were chosen, such as `step_size`.
    """

    mean: Any
    std: Any
    last: Any
    effective_size: Any
    r_hat: Any
    acceptance: Float[Array, ""]
    window_error: Float[Array, ""]
    draws: Any
    status: Int[Array, ""]
    sampler: AbstractSampler
    chains: tuple[Chain, ...] = eqx.field(repr=False)
    tally: Tally = eqx.field(static=True, repr=False)

    @property
    def converged(self) -> Any:
        """Whether R-hat is below 1.1 on average and below 1.5 everywhere."""
        return self.status == Health.MIXED.value

    @property
    def reason(self) -> str:
        """The status in words."""
        step = getattr(self.sampler, "step_size", None)
        tuned = "the tuned step size"
        name = tuned if step is None else f"step_size={np.min(np.asarray(step)):.3g}"
        if self.status == Health.UNMIXED and self.tally.draws < FEWEST_DRAWS:
            return f"{self.tally.draws} draws did not mix, or are too few to show it. Run longer"
        return {
            Health.MIXED: "the chains mixed",
            Health.UNMIXED: (
                f"{self.tally.draws} draws with {name} did not mix (see r_hat). Run longer: a result "
                "that is passed as init carries on. Or else the posterior has several modes"
            ),
            Health.FROZEN: (
                f"part of the path hardly moved with {name}. Raise the step size, or use the "
                "default sampler with its default burn_in and init"
            ),
            Health.DIVERGED: (
                f"the chain diverged with {name}. Lower the step size or leave it out, and check "
                "that the model's log-density is finite at init"
            ),
        }[Health(int(self.status))]


def report(samples: Samples) -> None:
    """Raises or warns, at the user's call, if the moments cannot be used."""
    if is_traced(samples.status) or int(samples.status) == Health.MIXED:
        return
    message = f"In sample_paths, {samples.reason}."
    if int(samples.status) == Health.DIVERGED:
        raise ValueError(message)
    warnings.warn(message, RuntimeWarning, stacklevel=3)


def strain(window: Window, x: Path, stiffness: Array) -> Float[Array, ""]:
    """The largest squared gradient in units of the curvature: some tens at a typical path."""
    ratio = window.gradient(x) ** 2 / stiffness
    return jnp.max(where_rows(window.core, jnp.where(jnp.isnan(ratio + 0 * x), jnp.inf, ratio)))


def summarise(window: Window, state: tuple, tally: Tally, index: Array) -> tuple[tuple, dict]:
    """Fills in the results for each entry, and reports what `health` needs."""
    chains, core = state[1], window.core
    count, batches, early = (jnp.asarray(part, chains[0].x.dtype) for part in tally[1:])
    own = [chain.moments for chain in chains]
    mean, squares = moments.pool(own, count)
    std = jnp.sqrt(squares / jnp.maximum(len(chains) * count - 1, 1))
    results, r_hat = {"mean": mean, "std": std}, jnp.full_like(std, jnp.inf)
    if chains[0].batches is not None:
        parts, enough = [chain.batches for chain in chains], count >= FEWEST_DRAWS
        r_hat = jnp.where(enough, moments.split_r_hat(own, parts, count, early), r_hat)
        size = jnp.where(enough, moments.effective_size(own, parts, count, batches), 0)
        results |= {"r_hat": r_hat, "effective_size": size}

    def average(values: Any) -> Array:
        return jnp.sum(where_rows(core, jnp.mean(values, 1)))

    def largest(values: list[Array]) -> Array:
        return jnp.max(where_rows(core, jnp.stack(values, 1)))

    stiffness, zeros = window.stiffness(mean), jnp.zeros_like(std)
    # A posterior variance is at least the reciprocal of the curvature.
    least = jnp.where(count >= FEWEST_DRAWS, jnp.minimum(1e-6 * count, 1e-2) / stiffness, 0)
    totals = {
        "frozen": largest([chain.squares < count * least for chain in own]),
        "r_hat": average(r_hat),
        "worst_r_hat": largest([r_hat]),
        "seam": largest([_disagreement(window, chain) for chain in chains]),
    }
    if chains[0].acceptance is None:
        # Without a Metropolis test, nothing else shows that a step is unstable.
        paths = jnp.stack([mean + std, *(chain.x for chain in chains)])
        totals["strain"] = jax.lax.map(lambda x: strain(window, x, stiffness), paths).max()
        totals["acceptance"] = average(zeros + 1)
    else:
        totals["acceptance"] = sum(average(c.acceptance) for c in chains) / (len(chains) * count)
    return (results, None), jax.tree.map(lambda part: part.astype(std.dtype), totals)


def health(totals: Any, rows: Any, first_strain: Any) -> Int[Any, ""]:
    """The status, from the totals of `summarise` over so many rows."""
    xp, worst = namespace(totals, rows, first_strain), totals.max
    mixed = (totals.sum["r_hat"] < 1.1 * rows) & (worst["worst_r_hat"] < 1.5)
    status = xp.where(worst["frozen"] > 0, Health.FROZEN.value, xp.where(mixed, 0, 1))
    # An unstable step shows long before it overflows, and an overshoot leaves its mark in std.
    stable = xp.isfinite(first_strain) & (worst.get("strain", 0) < 1e4 + 10 * first_strain)
    return xp.where(stable, status, Health.DIVERGED.value)


def _disagreement(window: Window, chain: Chain) -> Path:
    """Zero but at the seams of windows that never exchanged."""
    if chain.beyond is None:
        return jnp.zeros_like(chain.x)
    return where_rows(later(window.linked), jnp.abs(chain.beyond - later(chain.x)))
