"""The result of a sampler, and whether it can be trusted."""

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Bool, PyTree

from jaxhmm.core.frames import Table, to_frame
from jaxhmm.core.iterate import Count, Scalar
from jaxhmm.core.notices import warn
from jaxhmm.core.sequences import PerStep
from jaxhmm.runtime.arrays import AnyArray, float_dtype, is_traced, known, namespace
from jaxhmm.statespace.sampling.base import AbstractSampler
from jaxhmm.statespace.sampling.chain import Chain
from jaxhmm.statespace.sampling.diagnostics import (
    FEWEST_DRAWS,
    DrawCounts,
    SamplerStatus,
    sampler_status,
    summarise,
)
from jaxhmm.statespace.sampling.run import ChainRunner, RunState
from jaxhmm.statespace.sampling.store import Store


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
        status: the outcome, as a number that `jit` can return. `reason` gives the words.

    >>> import jax
    >>> from jaxhmm import StateSpaceModel, dynamics, observations, sample_paths
    >>> model = StateSpaceModel(dynamics.LinearGaussian(0.9, 0.19), observations.Poisson())
    >>> samples = sample_paths(model, [0, 1, 3, 0, 2], jax.random.key(0), num_steps=4000)
    >>> print(f"{np.asarray(samples.mean)[2, 0]:.1f}", samples.converged)
    0.2 True
    """

    mean: PerStep
    std: PerStep
    last: PerStep | tuple[PerStep, ...]
    effective_size: PerStep | None
    r_hat: PerStep | None
    acceptance: Scalar
    window_error: Scalar
    draws: PyTree
    status: Count
    sampler: AbstractSampler
    chains: tuple[Chain, ...] = eqx.field(repr=False)
    counts: DrawCounts = eqx.field(static=True, repr=False)

    def to_frame(self) -> Table:
        """The "mean" and the "std", in a column for each state.

        Returns:
            A pandas table. For pandas data it has that data's rows, in their order.
        """
        return to_frame(self, {"mean": self.mean, "std": self.std})

    @property
    def converged(self) -> Bool[AnyArray, ""]:
        """Whether R-hat is below 1.1 on average and below 1.5 everywhere."""
        return self.status == SamplerStatus.MIXED.value

    @property
    def reason(self) -> str:
        """The status in words."""
        step = getattr(self.sampler, "step_size", None)
        tuned = "the tuned step size"
        name = tuned if step is None else f"step_size={np.min(np.asarray(step)):.3g}"
        if self.status == SamplerStatus.UNMIXED and self.counts.draws < FEWEST_DRAWS:
            return f"{self.counts.draws} draws did not mix, or are too few to show it. Run longer"
        return {
            SamplerStatus.MIXED: "the chains mixed",
            SamplerStatus.UNMIXED: (
                f"{self.counts.draws} draws with {name} did not mix (see r_hat). Run longer: a "
                "result passed as init carries on. Or else the posterior has several modes"
            ),
            SamplerStatus.FROZEN: (
                f"part of the path hardly moved with {name}. Raise the step size, or use the "
                "default sampler with its default burn_in and init"
            ),
            SamplerStatus.ROUNDED: (
                "the path lies so far from zero that rounding is as large as its moves. Centre the "
                "data, or make the call outside jit and vmap"
            ),
            SamplerStatus.DIVERGED: (
                f"the chain diverged with {name}. Lower the step size or leave it out, and check "
                "that the model's log-density is finite at init"
            ),
        }[SamplerStatus(int(self.status))]


def collect_samples(
    runner: ChainRunner, store: Store, state: RunState, counts: DrawCounts, sizes: list[Scalar]
) -> Samples:
    """The moments and diagnostics of finished chains, whose gradients began with these `sizes`."""
    problem, driver, keep = runner.problem, runner.driver, runner.keep
    chains = tuple(chain._replace(draws=None) for chain in state.chains)
    names = ("mean", "std") + ("effective_size", "r_hat") * (chains[0].batches is not None)
    blank = dict.fromkeys(names, jax.ShapeDtypeStruct((1, problem.dim), float_dtype()))
    room, tallies = store.place(driver, "", blank), np.array(counts[1:], float_dtype())
    (results, _), totals = driver.sweep(
        summarise, (room, chains), tallies, cut=driver.plan.narrowest
    )
    results = jax.tree.map(problem.as_given, store.collect(driver, "", results))
    totals, sizes = known((totals, sizes))
    xp = namespace(totals, sizes, problem.lengths)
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
        status=sampler_status(totals, rows, xp.stack(sizes).max(), xp),
        sampler=state.sampler,
        chains=chains,
        counts=counts,
    )


def report(samples: Samples) -> None:
    """Raises or warns, at the user's call, if the moments cannot be used."""
    if is_traced(samples.status) or int(samples.status) == SamplerStatus.MIXED:
        return
    message = f"In sample_paths, {samples.reason}."
    if int(samples.status) == SamplerStatus.DIVERGED:
        raise ValueError(message)
    warn(message, RuntimeWarning)
