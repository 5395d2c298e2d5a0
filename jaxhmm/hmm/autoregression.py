"""Forecasts of an autoregressive HMM, whose inputs are its own last outputs.

Given the state, the next outputs are linear in the last. So their mean and covariance in each state
follow a closed recursion, and are exact at any horizon.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, cast

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxhmm.core.linalg import einsum
from jaxhmm.core.reader import Data
from jaxhmm.emissions import AbstractEmission, Regression
from jaxhmm.emissions.base import Block, Inputs, PerColumn
from jaxhmm.runtime.arrays import AnyArray, is_traced, known, namespace
from jaxhmm.runtime.programs import compiled

if TYPE_CHECKING:
    from jaxhmm.hmm.model import HMM


class Moments(AbstractEmission):
    """Each state's means and variances at each step ahead. No more is known of its law."""

    means: PerColumn
    variances: PerColumn
    shape: tuple[int, ...] = eqx.field(static=True)

    @property
    def num_states(self) -> int:
        return len(self.means)

    @property
    def event_shape(self) -> tuple[int, ...]:
        return self.shape

    def moments(self, inputs: Inputs = None) -> tuple[PerColumn, PerColumn]:
        return self.means, self.variances

    def log_density(self, y: Block, inputs: Inputs = None) -> Float[Array, "K T"]:
        raise ValueError(
            "An autoregression's forecast has only a mean and a std. For the density of one step, "
            "give its future_inputs; for more, filter the longer series."
        )


def next_lags(hmm: HMM, data: Data) -> Float[AnyArray, " F"]:
    """The inputs of the step after the data, if the model is an autoregression on it."""
    y, inputs = (known(data[name].values) for name in ("y", "inputs"))
    width, fits = y.shape[1], isinstance(hmm.emission, Regression) and hmm._transition._is_matrix
    fits = fits and len(y) > 1 and inputs.shape[1] % width == 0
    if fits and not is_traced(y, inputs):
        # Where `lagged` knew the past, each row of inputs is the one before with a step added.
        seen = np.asarray(~np.isnan(y).any(1))
        both = seen[1:] & seen[:-1]
        expected = np.hstack([y[:-1], inputs[:-1]])[both, : inputs.shape[1]]
        fits = np.allclose(inputs[1:][both], expected, rtol=1e-6, atol=0)
        if fits and not seen[-1]:
            raise ValueError("The last step of y is missing: forecast from the last whole step.")
    if not fits:
        raise ValueError(
            "Give future_inputs too, for the forecast. They can be left out only for a Regression "
            "on emissions.lagged(y), with a constant transition."
        )
    return namespace(y, inputs).concatenate([y[-1], inputs[-1]])[: inputs.shape[1]].astype(float)


@compiled
def look_ahead(
    hmm: HMM, log_filter: Float[Array, " K"], lags: Float[Array, " F"], count: int
) -> tuple[Float[Array, "H K"], Moments]:
    """The laws of the states for so many steps, and the moments of the outputs in each."""
    emission, matrix = cast(Regression, hmm.emission), cast(Array, hmm.transition)
    (size, width, features), dtype = emission._slopes.shape, lags.dtype
    # The companion form moves the whole vector of lags on by a step.
    shift = jnp.broadcast_to(
        jnp.eye(features - width, features, dtype=dtype), (size, features - width, features)
    )
    companion = jnp.concatenate([emission._slopes, shift], 1)
    factor = jnp.pad(emission._cholesky, ((0, 0), (0, features - width), (0, 0)))
    noise = einsum("kfd,kgd->kfg", factor, factor)

    def step(state: tuple, _: None) -> tuple:
        probs, means, covariances = state
        pairs = probs[:, None] * matrix
        probs = pairs.sum(0)
        sources = pairs / jnp.where(probs > 0, probs, 1)[None]
        mixed = einsum("ij,if->jf", sources, means)
        gaps = means[:, None] - mixed[None]
        spread = einsum("ij,ifg->jfg", sources, covariances) + einsum(
            "ij,ijf,ijg->jfg", sources, gaps, gaps
        )
        outputs = jnp.diagonal(emission.centres(mixed.T), axis1=0, axis2=2).T
        means = jnp.concatenate([outputs, mixed[:, : features - width]], 1)
        covariances = einsum("kfg,kgh,keh->kfe", companion, spread, companion) + noise
        variances = jnp.diagonal(covariances, axis1=1, axis2=2)[:, :width]
        return (probs, means, covariances), (probs, outputs, variances)

    start = jax.nn.softmax(log_filter), jnp.tile(lags, (size, 1)), jnp.zeros_like(noise)
    probs, *moments = jax.lax.scan(step, start, length=count)[1]
    means, variances = (jnp.moveaxis(x, 0, -1) for x in moments)
    return probs, Moments(means, variances, emission.event_shape)
