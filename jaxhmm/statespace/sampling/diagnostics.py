"""Kernels that take finished chains to their moments, their diagnostics and their status."""

import enum
from types import ModuleType
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxhmm.core.iterate import Count, Scalar
from jaxhmm.statespace.algebra.matrices import Path, later, where_rows
from jaxhmm.statespace.energy.window import WindowEnergy
from jaxhmm.statespace.sampling import moments
from jaxhmm.statespace.sampling.chain import Chain
from jaxhmm.statespace.windows.sweep import Totals

# With fewer draws than this, there is nothing to diagnose.
FEWEST_DRAWS = 16
# The share of an entry's least spread that rounding may take, before the draws are biased.
_MOST_ROUNDING = 0.1


class SamplerStatus(enum.IntEnum):
    MIXED = 0
    UNMIXED = 1
    FROZEN = 2
    DIVERGED = 3
    ROUNDED = 4


class DrawCounts(NamedTuple):
    """How far the chains have come. `early` draws lie before the split for R-hat."""

    burn_in: int
    draws: int = 0
    batches: int = 0
    early: int = 0


def gradient_size(window: WindowEnergy, x: Path, stiffness: Array) -> Float[Array, ""]:
    """The largest squared gradient in units of the curvature: some tens at a typical path."""
    ratio = window.gradient(x) ** 2 / stiffness
    return jnp.max(where_rows(window.core, jnp.where(jnp.isnan(ratio + 0 * x), jnp.inf, ratio)))


def summarise(
    window: WindowEnergy, state: tuple, counts: Array, index: Array
) -> tuple[tuple, dict]:
    """Fills in the results for each entry, and reports what `sampler_status` needs.

    `counts` holds those of `DrawCounts`, but for the burn-in.
    """
    chains, core = state[1], window.core
    count, batches, early = counts
    own = [chain.moments for chain in chains]
    mean, squares = moments.pool(own, count)
    std = jnp.sqrt(squares / jnp.maximum(len(chains) * count - 1, 1))
    results, r_hat = {"mean": mean, "std": std}, jnp.full_like(std, jnp.inf)
    if chains[0].batches is not None:
        parts, enough = [chain.batches for chain in chains], count >= FEWEST_DRAWS
        r_hat = jnp.where(enough, moments.split_r_hat(own, parts, count, early), r_hat)
        size = jnp.where(enough, moments.effective_size(own, parts, count, batches), 0)
        results |= {"r_hat": r_hat, "effective_size": size}

    def average(values: Array) -> Array:
        return jnp.sum(where_rows(core, jnp.mean(values, 1)))

    def largest(values: list[Array]) -> Array:
        return jnp.max(where_rows(core, jnp.stack(values, 1)))

    stiffness, zeros = window.stiffness(mean), jnp.zeros_like(std)
    # A posterior variance is at least the reciprocal of the curvature.
    least = jnp.where(count >= FEWEST_DRAWS, jnp.minimum(1e-6 * count, 1e-2) / stiffness, 0)
    totals = {
        "frozen": largest([chain.squares < count * least for chain in own]),
        "rounding": largest([jnp.finfo(mean.dtype).eps * jnp.abs(mean) * jnp.sqrt(stiffness)]),
        "r_hat": average(r_hat),
        "worst_r_hat": largest([r_hat]),
        "seam": largest([_disagreement(window, chain) for chain in chains]),
    }
    if chains[0].acceptance is None:
        # Without a Metropolis test, nothing else shows that a step is unstable.
        paths = jnp.stack([mean + std, *(chain.x for chain in chains)])
        totals["gradient"] = jax.lax.map(lambda x: gradient_size(window, x, stiffness), paths).max()
        totals["acceptance"] = average(zeros + 1)
    else:
        totals["acceptance"] = sum(average(c.acceptance) for c in chains) / (len(chains) * count)
    return (results, None), jax.tree.map(lambda part: part.astype(std.dtype), totals)


def sampler_status(totals: Totals, rows: Count, first_size: Scalar, xp: ModuleType) -> Count:
    """The status, from the totals of `summarise` over so many rows, and the first gradient."""
    worst = totals.max
    mixed = (totals.sum["r_hat"] < 1.1 * rows) & (worst["worst_r_hat"] < 1.5)
    status = xp.where(worst["frozen"] > 0, SamplerStatus.FROZEN.value, xp.where(mixed, 0, 1))
    status = xp.where(worst["rounding"] > _MOST_ROUNDING, SamplerStatus.ROUNDED.value, status)
    # An unstable step shows long before it overflows, and an overshoot leaves its mark in std.
    stable = xp.isfinite(first_size) & (worst.get("gradient", 0) < 1e4 + 10 * first_size)
    return xp.where(stable, status, SamplerStatus.DIVERGED.value)


def _disagreement(window: WindowEnergy, chain: Chain) -> Path:
    """Zero but at the seams of windows that never exchanged."""
    if chain.beyond is None:
        return jnp.zeros_like(chain.x)
    return where_rows(later(window.linked), jnp.abs(chain.beyond - later(chain.x)))
