"""Counts that vary more than Poisson's."""

from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from jaxhmm.core import densities
from jaxhmm.core.draws import draw_poisson
from jaxhmm.core.parameters import Positive
from jaxhmm.core.records import replace
from jaxhmm.core.tails import beta_cdf
from jaxhmm.core.types import Numbers
from jaxhmm.emissions.base import (
    Block,
    Frozen,
    HostRows,
    InputRows,
    Inputs,
    PerColumn,
    Rows,
    States,
    Sums,
    Units,
    Weights,
)
from jaxhmm.emissions.entrywise import count_cdf, newton_factor, ratio
from jaxhmm.emissions.parameters import NonNegative, per_state, pooled
from jaxhmm.emissions.poisson import AbstractCounts
from jaxhmm.runtime.programs import compiled


class NegativeBinomial(AbstractCounts):
    """Counts with P(y) ∝ Γ(y + r) / y! · (μ / (μ + r))^y, for μ = mean[k] and r = shape[k].

    The variance is μ + μ² / r. The cost is O(KD) a step.

    Args:
        mean: shape (K,) or (K, D), for independent columns.
        shape: like `mean`, or one number. The law tends to Poisson's as it grows.

    Raises:
        ValueError: if an entry is not finite, `mean` is negative, `shape` is not positive, or the
            arrays do not match.

    >>> mean, variance = NegativeBinomial([2.0, 4.0], shape=2.0).moments()
    >>> print(np.ravel(variance).round(3))
    [ 4. 12.]
    """

    _mean: NonNegative
    _shape: Positive

    def __init__(self, mean: Numbers, shape: Numbers) -> None:
        self._mean = NonNegative(per_state(mean, "mean"), "mean")
        self._shape = Positive(per_state(shape, "shape", self._mean.shape), "shape")

    @property
    def mean(self) -> Float[Array, "K *event"]:
        return self._mean.value

    @property
    def shape(self) -> Float[Array, "K *event"]:
        return self._shape.value

    def log_prob(self, y: Array) -> Array:
        return densities.negative_binomial(y, self.mean, self.shape)

    @compiled
    def sample(self, key: PRNGKeyArray, states: States, inputs: InputRows = None) -> Array:
        first, second = jax.random.split(key)
        shape = self.shape[states]
        return draw_poisson(second, self.mean[states] * jax.random.gamma(first, shape) / shape)

    def cdf(self, y: Block, inputs: Inputs = None) -> tuple[PerColumn, PerColumn]:
        mean, shape = self.columns(self.mean), self.columns(self.shape)
        chances = shape / (shape + mean), mean / (shape + mean)
        return count_cdf(lambda count: beta_cdf(shape, count, *chances), y)

    def moments(self, inputs: Inputs = None) -> tuple[PerColumn, PerColumn]:
        return self.columns(self.mean), self.columns(self.mean + self.mean**2 / self.shape)

    def statistics(self, y: Block, weights: Weights, inputs: Inputs = None) -> Sums:
        seen, y = self.observed(y)
        mean, shape = self.columns(self.mean), self.columns(self.shape)
        # The derivatives in log shape, as differences of terms that all vanish as it grows.
        before, after = densities.digamma_gap(shape), densities.digamma_gap(y + shape)
        growth = (y + shape) / (mean + shape)
        misfit = densities.deviance(jnp.ones_like(shape), growth, jnp.log(growth))
        slope = shape * (before[0] - after[0] - misfit)
        curvature = slope + shape**2 * (before[1] - after[1] + (growth - 1) ** 2 / (y + shape))
        return self.totals(weights, seen, y, slope, curvature)

    def m_step(self, statistics: Sums, frozen: Frozen = frozenset()) -> Self:
        # The mean has a closed form whatever the shape, which takes a Newton step in its log.
        weight, total, slope, curvature = statistics
        mean = ratio(total, weight, self.mean)
        shape = self.shape * newton_factor(slope, curvature)
        # Beyond this the variance is Poisson's to eight digits.
        shape = jnp.minimum(shape, jnp.maximum(1e8 * (1 + mean), self.shape))
        return replace(self, _mean=NonNegative(mean, "mean"), _shape=Positive(shape, "shape"))

    def units(self, spread: Float[np.ndarray, " F"]) -> Units:
        return {"mean": self._mean.unit(self.moments()[1].reshape(self._mean.shape) ** 0.5)}

    def condition(self, y: Rows, inputs: Rows | None) -> float:
        return self._mean.condition

    @classmethod
    def template(cls, y: HostRows, num_states: int, inputs: HostRows | None) -> Self:
        mean, spread = pooled(y, num_states)
        return cls(np.maximum(mean, 1e-3), np.clip((mean / spread) ** 2, 0.1, 1e4))
