"""Poisson counts."""

import math
from typing import ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from jaxhmm.core import densities
from jaxhmm.core.draws import draw_poisson
from jaxhmm.core.logspace import safe_log
from jaxhmm.core.parameters import Positive
from jaxhmm.core.records import replace
from jaxhmm.core.tails import gamma_cdf
from jaxhmm.core.types import Numbers
from jaxhmm.emissions.base import (
    Block,
    Frozen,
    HostRows,
    Imaginary,
    InputRows,
    Inputs,
    PerColumn,
    Rows,
    States,
    Sums,
    Units,
    Weights,
)
from jaxhmm.emissions.entrywise import (
    SMALL_BLOCK,
    AbstractEntrywise,
    Entries,
    count_cdf,
    multiply,
    over_time,
    ratio,
)
from jaxhmm.emissions.parameters import NonNegative, per_state, pooled
from jaxhmm.runtime.programs import compiled

COUNT = "a whole number of at least 0"
# Stands for log 0 in a product, where 0 times -inf would be NaN.
_LOG_ZERO = -1e30


class AbstractCounts(AbstractEntrywise):
    """A family on 0, 1, 2, ..."""

    stand_in: ClassVar[float] = 1.0

    @property
    def support(self) -> str:
        return COUNT

    def supports(self, y: Entries) -> Bool[Entries, "..."]:
        return densities.is_count(y)

    def imaginary(self, sample: Imaginary) -> Imaginary:
        return sample.including(1, sample.y > 0)

    def embed(self, y: Float[np.ndarray, "N D"]) -> Float[np.ndarray, "N D"]:
        return np.sqrt(y)


class Poisson(AbstractCounts):
    """P(y | state k) = λ^y e^-λ / y! for λ = rate[k], in independent columns, at O(KD) a step.

    Args:
        rate: shape (K,) or (K, D). A rate of 0 allows only the count 0.

    Raises:
        ValueError: if a rate is negative or not finite, or `rate` has another shape.

    >>> Poisson([[2.0, 0.0], [10.0, 0.5]])
    Poisson
      rate: 2   0
            10  0.5
    """

    _rate: NonNegative

    def __init__(self, rate: Numbers) -> None:
        self._rate = NonNegative(per_state(rate, "rate"), "rate")

    @property
    def rate(self) -> Float[Array, "K *event"]:
        return self._rate.value

    def log_prob(self, y: Array) -> Array:
        # A GLM gives its rates as logarithms, which cannot underflow.
        if isinstance(self._rate, Positive):
            return densities.poisson_log(y, self._rate.raw)
        return densities.poisson(y, self.rate)

    def log_density(self, y: Block, inputs: Inputs = None) -> Float[Array, "K T"]:
        if self.num_states * y.size <= SMALL_BLOCK:
            return super().log_density(y)
        # While the counts are small nothing cancels, and the textbook formula is one product.
        largest = 64 if y.dtype == jnp.float32 else 4096
        seen = ~jnp.isnan(y)
        counts = jnp.where(seen, y, 0)
        table = jnp.asarray(np.array([math.lgamma(n + 1) for n in range(largest + 1)], y.dtype))
        factorials = table.at[counts.astype(jnp.int32)].get(mode="clip")
        factorials = jnp.where(self.supports(counts) & (counts <= largest), factorials, jnp.nan)
        factorials = multiply(jnp.ones((1, 1, len(y))), factorials[None])[0]

        def textbook() -> Array:
            rate = self.columns(self.rate).mT
            first = multiply(jnp.maximum(safe_log(rate), _LOG_ZERO), counts[None])[:, 0]
            rest = multiply(rate, seen[None].astype(y.dtype))[:, 0] + factorials
            return jnp.where(first < _LOG_ZERO / 2, -jnp.inf, first) - rest

        by_deviance = jax.checkpoint(lambda: AbstractCounts.log_density(self, y))
        return jax.lax.cond(jnp.isnan(over_time(factorials)[0]), by_deviance, textbook)

    @compiled
    def sample(self, key: PRNGKeyArray, states: States, inputs: InputRows = None) -> Array:
        return draw_poisson(key, self.rate[states])

    def cdf(self, y: Block, inputs: Inputs = None) -> tuple[PerColumn, PerColumn]:
        return poisson_cdf(y, self.columns(self.rate))

    def moments(self, inputs: Inputs = None) -> tuple[PerColumn, PerColumn]:
        return self.columns(self.rate), self.columns(self.rate)

    def statistics(self, y: Block, weights: Weights, inputs: Inputs = None) -> Sums:
        seen, y = self.observed(y)
        return self.totals(weights, seen, y - self._origin[None, :, None])

    def m_step(self, statistics: Sums, frozen: Frozen = frozenset()) -> Self:
        weight, total = statistics
        origin = self._origin.reshape(1, *self.event_shape)
        rate = jnp.maximum(origin + ratio(total, weight, self.rate - origin), 0)
        return replace(self, _rate=NonNegative(rate, "rate"))

    def units(self, spread: Float[np.ndarray, " F"]) -> Units:
        return {"rate": self._rate.unit(self.rate**0.5)}

    def condition(self, y: Rows, inputs: Rows | None) -> float:
        return self._rate.condition

    @classmethod
    def template(cls, y: HostRows, num_states: int, inputs: HostRows | None) -> Self:
        return cls(np.maximum(pooled(y, num_states)[0], 1e-3))

    @property
    def _origin(self) -> Float[Array, " D"]:
        """Where sums start from: near the rates if all are large, and otherwise exactly 0."""
        least = jnp.min(self.columns(self.rate), (0, 2))
        return jnp.where(least > 1e3, least, 0)


def poisson_cdf(y: Block, rate: PerColumn) -> tuple[PerColumn, PerColumn]:
    """P(Y < y) and P(Y ≤ y)."""
    return count_cdf(lambda count: gamma_cdf(count, rate, upper=True), y)
