"""Lifetimes and speeds, by Weibull's law."""

import math
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PRNGKeyArray, PyTree

from jaxhmm.core.parameters import Positive
from jaxhmm.core.records import replace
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
from jaxhmm.emissions.parameters import LARGEST_LOG, largest, per_state, pooled
from jaxhmm.runtime.programs import compiled

# A state of a larger shape has collapsed onto one value.
_LARGEST_SHAPE = 1e6


class Weibull(AbstractEntrywise):
    """P(Y > y | state k) = exp(-(y / scale[k])^shape[k]), in independent columns, at O(KD) a step.

    Args:
        scale: shape (K,) or (K, D).
        shape: like `scale`, or one number.

    Raises:
        ValueError: if an entry is not positive and finite, or the arrays do not match.

    >>> print(np.ravel(Weibull([1.0, 4.0], shape=0.5).moments()[0]).round(3))
    [2. 8.]
    """

    _scale: Positive
    _shape: Positive

    def __init__(self, scale: Numbers, shape: Numbers) -> None:
        scale = per_state(scale, "scale")
        self._shape = Positive(per_state(shape, "shape", scale.shape), "shape")
        self._scale = Positive(scale, "scale", 10 * largest(self._shape))

    @property
    def scale(self) -> Float[Array, "K *event"]:
        return self._scale.value

    @property
    def shape(self) -> Float[Array, "K *event"]:
        return self._shape.value

    @property
    def support(self) -> str:
        return "positive and finite"

    def supports(self, y: Entries) -> Bool[Entries, "..."]:
        return (y > 0) & (y < np.inf)

    def log_prob(self, y: Array) -> Array:
        z = self.shape * (jnp.log(y) - self._scale.raw)
        # Where the exponential would overflow it goes on as a line, so that gradients stay finite.
        limit = math.log(jnp.finfo(z.dtype).max) / 2
        hazard = jnp.exp(jnp.minimum(z, limit)) * (1 + jnp.maximum(z - limit, 0))
        return self._shape.raw - jnp.log(y) + z - hazard

    @compiled
    def sample(self, key: PRNGKeyArray, states: States, inputs: InputRows = None) -> Array:
        scale = self.scale[states]
        draws = scale * jax.random.exponential(key, scale.shape) ** (1 / self.shape[states])
        return jnp.maximum(draws, jnp.finfo(draws.dtype).tiny)

    def cdf(self, y: Block, inputs: Inputs = None) -> tuple[PerColumn, PerColumn]:
        below = -jnp.expm1(-((y[None] / self.columns(self.scale)) ** self.columns(self.shape)))
        return below, below

    def moments(self, inputs: Inputs = None) -> tuple[PerColumn, PerColumn]:
        first, second = (jax.lax.lgamma(1 + n / self.columns(self.shape)) for n in (1, 2))
        mean = self.columns(self.scale) * jnp.exp(first)
        return mean, mean**2 * jnp.expm1(second - 2 * first)

    def m_step(self, statistics: PyTree, frozen: Frozen = frozenset()) -> Self:
        new = super().m_step(statistics, frozen)
        return replace(new, _shape=new._shape.at_most(_LARGEST_SHAPE))

    def collapsed(self, statistics: PyTree) -> Bool[Array, " K"]:
        return in_any_column(self.shape > _LARGEST_SHAPE / 2)

    def condition(self, y: Rows, inputs: Rows | None) -> float:
        size = float(abs(np.asarray(self._scale.raw)).max())
        return (1 + size) * largest(self._shape) if size < LARGEST_LOG else math.inf

    def embed(self, y: Float[np.ndarray, "N D"]) -> Float[np.ndarray, "N D"]:
        return np.cbrt(y)

    @classmethod
    def template(cls, y: HostRows, num_states: int, inputs: HostRows | None) -> Self:
        # The logarithms follow Gumbel's law.
        mean, spread = pooled(np.log(np.where(y > 0, y, np.nan)), num_states)
        shape = np.pi / 6**0.5 / spread
        return cls(np.exp(mean + np.euler_gamma / shape), shape)
