"""Positive amounts, such as step lengths or rainfall."""

import math
from typing import ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from jaxhmm.core import densities
from jaxhmm.core.parameters import Positive
from jaxhmm.core.records import replace
from jaxhmm.core.tails import gamma_cdf
from jaxhmm.core.types import Numbers
from jaxhmm.emissions import gaussian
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
    Weights,
)
from jaxhmm.emissions.entrywise import NO_WEIGHT, AbstractEntrywise, Entries, in_any_column, ratio
from jaxhmm.emissions.parameters import Chance, largest, location_condition, per_state, pooled
from jaxhmm.runtime import mapped
from jaxhmm.runtime.devices import local_parts
from jaxhmm.runtime.programs import compiled

# Amounts this small need float64.
_TINY = 1e-30


class Gamma(AbstractEntrywise):
    """Amounts of density ∝ y^(a - 1) exp(-ay / μ), for μ = mean[k] and a = shape[k].

    The variance is μ² / a. The cost is O(KD) a step.

    Args:
        mean: shape (K,) or (K, D), for independent columns.
        shape: like `mean`, or one number.
        zero_probability: likewise: the chance of an exact 0 instead. Without it, 0 is invalid.
            `jaxhmm.fit` includes it if the data holds a 0.

    Raises:
        ValueError: if `mean` or `shape` is not positive and finite, `zero_probability` is not from
            0 to 1, or the arrays do not match.

    >>> mean, variance = Gamma([1.0, 4.0], shape=2.0).moments()
    >>> print(np.ravel(variance).round(3))
    [0.5 8. ]
    """

    _mean: Positive
    _shape: Positive
    _zero_probability: Chance | None
    stand_in: ClassVar[float] = 1.0

    def __init__(
        self, mean: Numbers, shape: Numbers, zero_probability: Numbers | None = None
    ) -> None:
        mean = per_state(mean, "mean")
        self._shape = Positive(per_state(shape, "shape", mean.shape), "shape")
        self._mean = Positive(mean, "mean", self._condition)
        self._zero_probability, name = None, "zero_probability"
        if zero_probability is not None:
            self._zero_probability = Chance(
                per_state(zero_probability, name, self._mean.shape), name
            )

    @property
    def mean(self) -> Float[Array, "K *event"]:
        return self._mean.value

    @property
    def shape(self) -> Float[Array, "K *event"]:
        return self._shape.value

    @property
    def zero_probability(self) -> Float[Array, "K *event"] | None:
        return None if self._zero_probability is None else self._zero_probability.value

    @property
    def support(self) -> str:
        if self._zero_probability is None:
            return "positive and finite (give Gamma a zero_probability to allow 0)"
        return "finite and not negative"

    def supports(self, y: Entries) -> Bool[Entries, "..."]:
        return (y > 0 if self._zero_probability is None else y >= 0) & (y < np.inf)

    def log_prob(self, y: Array) -> Array:
        amount = densities.gamma(jnp.where(y == 0, 1, y), self.mean, self.shape)
        if self._zero_probability is None:
            return amount
        some, none = self._zero_probability.log_outcomes
        return jnp.where(y == 0, none, some + amount)

    @compiled
    def sample(self, key: PRNGKeyArray, states: States, inputs: InputRows = None) -> Array:
        first, second = jax.random.split(key)
        amount = jax.random.gamma(first, self.shape[states]) * (self.mean / self.shape)[states]
        amount = jnp.maximum(amount, jnp.finfo(amount.dtype).tiny)
        return jnp.where(jax.random.bernoulli(second, self._zero[states], mode="high"), 0, amount)

    def cdf(self, y: Block, inputs: Inputs = None) -> tuple[PerColumn, PerColumn]:
        mean, shape, zero = map(self.columns, (self.mean, self.shape, self._zero))
        upto = zero + (1 - zero) * gamma_cdf(shape, y[None] / mean * shape)
        return jnp.where(y[None] == 0, 0, upto), upto

    def moments(self, inputs: Inputs = None) -> tuple[PerColumn, PerColumn]:
        mean, shape, zero = map(self.columns, (self.mean, self.shape, self._zero))
        return (1 - zero) * mean, (1 - zero) * mean**2 * (1 / shape + zero)

    def statistics(self, y: Block, weights: Weights, inputs: Inputs = None) -> Sums:
        seen, y = self.observed(y)
        zeros = self.totals(weights, seen & (y == 0))
        seen, y, mean = seen & (y > 0), jnp.where(y > 0, y, 1), self.columns(self.mean)
        misfit = densities.deviance(jnp.ones_like(mean), y / mean, jnp.log(y) - jnp.log(mean))
        return *self.totals(weights, seen, y / mean, misfit), *zeros

    def m_step(self, statistics: Sums, frozen: Frozen = frozenset()) -> Self:
        mean, gap, _ = self._estimates(statistics, frozen)
        shape = jnp.where(statistics[0] > NO_WEIGHT, _shape_for(gap), self.shape)
        new = replace(self, _mean=Positive(mean, "mean"), _shape=Positive(shape, "shape"))
        if self._zero_probability is None:
            return new
        chance = self._zero_probability.from_counts(statistics[3], statistics[0])
        return replace(new, _zero_probability=chance)

    def collapsed(self, statistics: Sums) -> Bool[Array, " K"]:
        low = self._estimates(statistics, frozenset())[2]
        return in_any_column(low & (statistics[0] > NO_WEIGHT))

    def condition(self, y: Rows, inputs: Rows | None) -> float:
        # Amounts below float32's range have logarithms that still count, so even one matters.
        for _, part in local_parts(y):
            if any(np.any((part[rows] > 0) & (part[rows] < _TINY)) for rows in mapped.blocks(part)):
                return math.inf
        return max(self._condition, location_condition(np.zeros(()), self._mean))

    def imaginary(self, sample: Imaginary) -> Imaginary:
        inflated = self._zero_probability is not None
        return sample.including(0, sample.y == 0) if inflated else sample

    def embed(self, y: Float[np.ndarray, "N D"]) -> Float[np.ndarray, "N D"]:
        return np.cbrt(y)

    @classmethod
    def template(cls, y: HostRows, num_states: int, inputs: HostRows | None) -> Self:
        mean = pooled(y, num_states)[0]
        return cls(np.where(mean > 0, mean, 1), 1.0, 0.1 if np.any(y == 0) else None)

    @property
    def _condition(self) -> float:
        # The mean is stored as a logarithm, which rounds some ten times as coarsely.
        return 10 * largest(self._shape) ** 0.5

    @property
    def _zero(self) -> Float[Array, "K *event"]:
        return jnp.zeros_like(self.mean) if self.zero_probability is None else self.zero_probability

    def _estimates(self, statistics: Sums, frozen: Frozen) -> Sums:
        """The mean, log(mean) less the mean of log y, and where that has collapsed."""
        weight, total, misfit, _ = statistics
        growth = jnp.ones_like(total) if "mean" in frozen else ratio(total, weight, 1)
        misfit = ratio(misfit, weight, 1)
        gap = misfit - densities.deviance(jnp.ones_like(growth), growth, jnp.log(growth))
        return self.mean * growth, *gaussian.floored_dispersion(gap, misfit)


def _shape_for(gap: Array) -> Array:
    """Solves log a - ψ(a) = gap by Newton's method in 1 / a, where that is nearly linear."""

    def refine(_: Array, shape: Array) -> Array:
        value, slope = densities.digamma_gap(shape)
        return shape / (1 + (value - gap) / (shape * slope))

    return jax.lax.fori_loop(0, 5, refine, 1 / gap)
