"""What a run of a sampler found, and whether it can be trusted."""

import enum
from typing import Any, NamedTuple

import equinox as eqx
import numpy as np
from jaxtyping import Array, Float, Int

from jaxhmm.core.notices import warn
from jaxhmm.runtime.arrays import is_traced
from jaxhmm.statespace.sampling.base import AbstractSampler
from jaxhmm.statespace.sampling.chain import Chain

# With fewer draws than this, there is nothing to diagnose.
FEWEST_DRAWS = 16


class Health(enum.IntEnum):
    MIXED = 0
    UNMIXED = 1
    FROZEN = 2
    DIVERGED = 3
    ROUNDED = 4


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
                f"{self.tally.draws} draws with {name} did not mix (see r_hat). Run longer: a "
                "result passed as init carries on. Or else the posterior has several modes"
            ),
            Health.FROZEN: (
                f"part of the path hardly moved with {name}. Raise the step size, or use the "
                "default sampler with its default burn_in and init"
            ),
            Health.ROUNDED: (
                "the path lies so far from zero that rounding is as large as its moves. Centre the "
                "data, or make the call outside jit and vmap"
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
    warn(message, RuntimeWarning)
