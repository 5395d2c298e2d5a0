"""Positive amounts whose logarithms are normal."""

import math
from typing import ClassVar, Self

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PRNGKeyArray, PyTree

from jaxhmm.core import densities
from jaxhmm.core.parameters import Positive
from jaxhmm.core.records import assemble, replace
from jaxhmm.core.types import Numbers
from jaxhmm.emissions.base import (
    Block,
    Floored,
    Frozen,
    HostRows,
    InputRows,
    Inputs,
    PerColumn,
    Rows,
    States,
    Units,
    Weights,
)
from jaxhmm.emissions.entrywise import AbstractEntrywise, Entries
from jaxhmm.emissions.normal import Normal
from jaxhmm.emissions.parameters import LARGEST_LOG, per_state, pooled
from jaxhmm.runtime.precision import condition_number, host_exp

# The least spread of a state's logarithms.
_LEAST_SCALE = 1e-11


class LogNormal(AbstractEntrywise):
    """log y ~ N(location[k], scale[k]²), in independent columns. The cost is O(KD) a step.

    Args:
        location: shape (K,) or (K, D).
        scale: like `location`, or one number.

    Raises:
        ValueError: if an entry is not finite, a scale is not positive, or a shape does not fit.

    >>> print(np.ravel(LogNormal([0.0, 1.0], 2**0.5).moments()[0]).round(3))
    [2.718 7.389]
    """

    location: Float[Array, "K *event"]
    _scale: Positive
    stand_in: ClassVar[float] = 1.0

    def __init__(self, location: Numbers, scale: Numbers) -> None:
        logs = Normal(per_state(location, "location"), scale)
        self.location, self._scale = logs.mean, logs._scale

    @property
    def scale(self) -> Float[Array, "K *event"]:
        return self._scale.value

    @property
    def support(self) -> str:
        return "positive and finite"

    def supports(self, y: Entries) -> Bool[Entries, "..."]:
        return (y > 0) & (y < np.inf)

    def log_prob(self, y: Array) -> Array:
        return densities.normal(jnp.log(y), self.location, self.scale) - jnp.log(y)

    def sample(self, key: PRNGKeyArray, states: States, inputs: InputRows = None) -> Array:
        return jnp.exp(self._logs.sample(key, states))

    def cdf(self, y: Block, inputs: Inputs = None) -> tuple[PerColumn, PerColumn]:
        return self._logs.cdf(jnp.log(y))

    def moments(self, inputs: Inputs = None) -> tuple[PerColumn, PerColumn]:
        location, variance = self._logs.moments()
        mean = jnp.exp(location + variance / 2)
        return mean, mean**2 * jnp.expm1(variance)

    def statistics(self, y: Block, weights: Weights, inputs: Inputs = None) -> Floored:
        return self._logs.statistics(jnp.log(y), weights)

    def m_step(self, statistics: Floored, frozen: Frozen = frozenset()) -> Self:
        logs = self._logs.m_step(statistics, frozenset({"mean"} if "location" in frozen else ()))
        return replace(self, location=logs.mean, _scale=logs._scale)

    def collapsed(self, statistics: Floored) -> Bool[Array, " K"]:
        return self._logs.collapsed(statistics)

    def with_floor(self, statistics: PyTree, floor: Float[Array, " D"]) -> PyTree:
        return super().with_floor(statistics, jnp.full_like(floor, _LEAST_SCALE))

    def condition(self, y: Rows, inputs: Rows | None) -> float:
        size, scale = abs(np.asarray(self.location)), host_exp(self._scale.raw)
        return condition_number(1 + size, scale) if size.max() < LARGEST_LOG else math.inf

    def embed(self, y: Float[np.ndarray, "N D"]) -> Float[np.ndarray, "N D"]:
        return np.log(y)

    def units(self, spread: Float[np.ndarray, " F"]) -> Units:
        return {"location": self.scale}

    @classmethod
    def template(cls, y: HostRows, num_states: int, inputs: HostRows | None) -> Self:
        return cls(*pooled(np.log(np.where(y > 0, y, np.nan)), num_states))

    @property
    def _logs(self) -> Normal:
        return assemble(Normal, mean=self.location, _scale=self._scale, tied=False)
