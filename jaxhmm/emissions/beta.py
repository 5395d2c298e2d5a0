"""Proportions, by the beta law."""

from typing import ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PRNGKeyArray, PyTree

from jaxhmm.core import densities
from jaxhmm.core.checks import require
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
)
from jaxhmm.emissions.entrywise import AbstractEntrywise, Entries, in_any_column
from jaxhmm.emissions.parameters import Chance, largest, per_state, pooled
from jaxhmm.runtime import mapped
from jaxhmm.runtime.devices import local_parts
from jaxhmm.runtime.programs import compiled

# A state of a larger concentration has collapsed onto one value.
_LARGEST_CONCENTRATION = 1e12


class Beta(AbstractEntrywise):
    """y ~ Beta(μφ, (1 - μ)φ) for μ = mean[k] and φ = concentration[k], in independent columns.

    The variance is μ(1 - μ) / (1 + φ). The cost is O(KD) a step.

    Args:
        mean: shape (K,) or (K, D).
        concentration: like `mean`, or one number.

    Raises:
        ValueError: if a mean is not between 0 and 1, a concentration is not positive and finite, or
            the arrays do not match.

    >>> print(np.ravel(Beta([0.5, 0.1], concentration=9.0).moments()[1]).round(3))
    [0.025 0.009]
    """

    _mean: Chance
    _concentration: Positive
    stand_in: ClassVar[float] = 0.5

    def __init__(self, mean: Numbers, concentration: Numbers) -> None:
        mean = per_state(mean, "mean")
        require((mean > 0) & (mean < 1), mean, "mean", "it must lie between 0 and 1")
        concentration = per_state(concentration, "concentration", mean.shape)
        self._mean, self._concentration = (
            Chance(mean, "mean"),
            Positive(concentration, "concentration"),
        )

    @property
    def mean(self) -> Float[Array, "K *event"]:
        return self._mean.value

    @property
    def concentration(self) -> Float[Array, "K *event"]:
        return self._concentration.value

    @property
    def support(self) -> str:
        return "between 0 and 1, and neither of them"

    def supports(self, y: Entries) -> Bool[Entries, "..."]:
        return (y > 0) & (y < 1)

    def log_prob(self, y: Array) -> Array:
        return densities.beta(y, *self._shapes)

    @compiled
    def sample(self, key: PRNGKeyArray, states: States, inputs: InputRows = None) -> Array:
        first, second = self._shapes
        draws = jax.random.beta(key, first[states], second[states])
        return jnp.clip(draws, jnp.finfo(draws.dtype).tiny, 1 - jnp.finfo(draws.dtype).epsneg)

    def cdf(self, y: Block, inputs: Inputs = None) -> tuple[PerColumn, PerColumn]:
        first, second = map(self.columns, self._shapes)
        below = beta_cdf(first, second, y[None], 1 - y[None])
        return below, below

    def moments(self, inputs: Inputs = None) -> tuple[PerColumn, PerColumn]:
        mean = self.columns(self.mean)
        return mean, mean * (1 - mean) / (1 + self.columns(self.concentration))

    def m_step(self, statistics: PyTree, frozen: Frozen = frozenset()) -> Self:
        new = super().m_step(statistics, frozen)
        return replace(new, _concentration=new._concentration.at_most(_LARGEST_CONCENTRATION))

    def collapsed(self, statistics: PyTree) -> Bool[Array, " K"]:
        return in_any_column(self.concentration > _LARGEST_CONCENTRATION / 2)

    def condition(self, y: Rows, inputs: Rows | None) -> float:
        # A value near 1 has few digits left for its distance from 1.
        blocks = (part[rows] for _, part in local_parts(y) for rows in mapped.blocks(part))
        nearest = 1 - max((float(x.max(initial=0, where=x < 1)) for x in blocks), default=0)
        return max(10 * largest(self._concentration) ** 0.5, 0.1 / nearest)

    @classmethod
    def template(cls, y: HostRows, num_states: int, inputs: HostRows | None) -> Self:
        mean, spread = pooled(np.where((y > 0) & (y < 1), y, np.nan), num_states)
        mean = np.where(mean > 0, mean, 0.5)
        return cls(mean, np.maximum(mean * (1 - mean) / spread**2 - 1, 0.1))

    @property
    def _shapes(self) -> tuple[Array, Array]:
        logit, total = self._mean.raw, self.concentration
        return jax.nn.sigmoid(logit) * total, jax.nn.sigmoid(-logit) * total
