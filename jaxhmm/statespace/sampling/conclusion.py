"""From finished chains to their moments, their diagnostics and their status."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from jaxhmm.runtime.arrays import float_dtype, known, namespace
from jaxhmm.statespace.algebra.matrices import Path, later, where_rows
from jaxhmm.statespace.energy.window import Window
from jaxhmm.statespace.sampling import moments
from jaxhmm.statespace.sampling.chain import Chain
from jaxhmm.statespace.sampling.draws import Draws
from jaxhmm.statespace.sampling.run import State
from jaxhmm.statespace.sampling.samples import FEWEST_DRAWS, Health, Samples, Tally
from jaxhmm.statespace.sampling.start import narrowest, strain
from jaxhmm.statespace.sampling.store import Store
from jaxhmm.statespace.windows.driver import Driver

# The share of an entry's least spread that rounding may take, before the draws are biased.
_MOST_ROUNDING = 0.1


def conclude(
    driver: Driver, store: Store, state: State, tally: Tally, strains: tuple, keep: Draws | None
) -> Samples:
    """The moments and diagnostics of finished chains, which began with these `strains`."""
    problem, chains = driver.problem, tuple(chain._replace(draws=None) for chain in state.chains)
    names = ("mean", "std") + ("effective_size", "r_hat") * (chains[0].batches is not None)
    blank = dict.fromkeys(names, jax.ShapeDtypeStruct((1, problem.dim), float_dtype()))
    counts = Tally(*(np.asarray(count, np.int32) for count in tally))
    (results, _), totals = driver.sweep(
        _summarise, (store.place(driver, "", blank), chains), counts, cut=narrowest(driver)
    )
    results = jax.tree.map(problem.as_given, store.collect(driver, "", results))
    totals, strains = known((totals, strains))
    xp = namespace(totals, strains, problem.lengths)
    rows = xp.asarray(problem.lengths).sum()
    chains = tuple(
        store.collect(driver, f"chain{index}", chain._replace(beyond=None))
        for index, chain in enumerate(chains)
    )
    last = tuple(problem.as_given(chain.x) for chain in chains)
    return Samples(
        mean=results["mean"],
        std=results["std"],
        last=last[0] if len(last) == 1 else last,
        effective_size=results.get("effective_size"),
        r_hat=results.get("r_hat"),
        acceptance=(totals.sum["acceptance"] / rows).astype(float_dtype()),
        window_error=totals.max["seam"],
        draws=keep and keep.as_given(problem, state.draws, len(chains)),
        status=_health(totals, rows, xp.stack(strains).max()),
        sampler=state.sampler,
        chains=chains,
        tally=tally,
    )


def _summarise(window: Window, state: tuple, tally: Tally, index: Array) -> tuple[tuple, dict]:
    """Fills in the results for each entry, and reports what `_health` needs."""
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
        "rounding": largest([jnp.finfo(mean.dtype).eps * jnp.abs(mean) * jnp.sqrt(stiffness)]),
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


def _health(totals: Any, rows: Any, first_strain: Any) -> Int[Any, ""]:
    """The status, from the totals of `_summarise` over so many rows."""
    xp, worst = namespace(totals, rows, first_strain), totals.max
    mixed = (totals.sum["r_hat"] < 1.1 * rows) & (worst["worst_r_hat"] < 1.5)
    status = xp.where(worst["frozen"] > 0, Health.FROZEN.value, xp.where(mixed, 0, 1))
    status = xp.where(worst["rounding"] > _MOST_ROUNDING, Health.ROUNDED.value, status)
    # An unstable step shows long before it overflows, and an overshoot leaves its mark in std.
    stable = xp.isfinite(first_strain) & (worst.get("strain", 0) < 1e4 + 10 * first_strain)
    return xp.where(stable, status, Health.DIVERGED.value)


def _disagreement(window: Window, chain: Chain) -> Path:
    """Zero but at the seams of windows that never exchanged."""
    if chain.beyond is None:
        return jnp.zeros_like(chain.x)
    return where_rows(later(window.linked), jnp.abs(chain.beyond - later(chain.x)))
