"""Normal emissions with independent columns."""

from typing import ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from jaxhmm.core import densities
from jaxhmm.core.parameters import Positive
from jaxhmm.core.records import replace
from jaxhmm.core.types import Numbers
from jaxhmm.emissions import gaussian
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
    Sums,
    Units,
    Weights,
)
from jaxhmm.emissions.entrywise import SMALL_BLOCK, AbstractEntrywise, in_any_column, ratio
from jaxhmm.emissions.parameters import location_condition, per_state, pooled
from jaxhmm.runtime.precision import condition_number, stored
from jaxhmm.runtime.programs import compiled


class Normal(AbstractEntrywise):
    """y ~ N(mean[k], scale[k]²), independently in each column. The cost is O(KD) a step.

    Args:
        mean: shape (K,) or (K, D).
        scale: the standard deviations, shaped like `mean`, or one number for them all.
        tied: whether the states share their scale, which then has shape () or (D,).

    Raises:
        ValueError: if an entry is not finite, a scale is not positive, or a shape does not fit.

    >>> Normal([0.0, 4.0], 1.5, tied=True)
    Normal
      mean: 0  4
      scale: 1.5
      tied: True
    """

    mean: Float[Array, "K *event"]
    _scale: Positive
    tied: bool = eqx.field(static=True)
    stand_in: ClassVar[float] = 1.0

    def __init__(self, mean: Numbers, scale: Numbers, tied: bool = False) -> None:
        mean, self.tied = per_state(mean, "mean"), bool(tied)
        scale = per_state(scale, "scale", mean.shape[1:] if tied else mean.shape)
        self._scale = Positive(scale, "scale")
        self.mean = stored(mean, condition_number(mean, scale))

    @property
    def scale(self) -> Float[Array, "..."]:
        return self._scale.value

    @property
    def support(self) -> str:
        return "finite"

    def log_prob(self, y: Array) -> Array:
        return densities.normal(y, self.mean, self.scale)

    @compiled
    def sample(self, key: PRNGKeyArray, states: States, inputs: InputRows = None) -> Array:
        noise = jax.random.normal(key, (len(states), *self.event_shape), self.mean.dtype)
        return self.mean[states] + self._scales[states] * noise

    def cdf(self, y: Block, inputs: Inputs = None) -> tuple[PerColumn, PerColumn]:
        below = jax.scipy.special.ndtr(
            (y[None] - self.columns(self.mean)) / self.columns(self._scales)
        )
        return below, below

    def moments(self, inputs: Inputs = None) -> tuple[PerColumn, PerColumn]:
        return self.columns(self.mean), self.columns(self._scales) ** 2

    def statistics(self, y: Block, weights: Weights, inputs: Inputs = None) -> Floored:
        # The weighted powers 0, 1 and 2 of y less each state's mean.
        seen, values = self.observed(y)
        mean = self.columns(self.mean)

        def about_each_mean() -> Sums:
            gap = values - mean
            return self.totals(weights, seen, gap, gap * gap)

        if mean.size * y.shape[1] <= SMALL_BLOCK:
            return Floored.of(y, *about_each_mean())
        scale = self.columns(self._scales)
        centre = gaussian.common_centre(mean, scale)

        def about_centre() -> Sums:
            gap = values - centre
            weight, first, second = self.totals(weights, seen, gap, gap * gap)
            shift = (mean - centre).reshape(self.mean.shape)
            second = gaussian.less(second, shift * (2 * first - shift * weight))
            return weight, first - shift * weight, second

        # From one centre the sums are matrix products, but a distant state's would cancel.
        near = jnp.abs(mean - centre) < (8 if y.dtype == jnp.float32 else 256) * scale
        return Floored.of(y, *jax.lax.cond(near.all(), about_centre, about_each_mean))

    def m_step(self, statistics: Floored, frozen: Frozen = frozenset()) -> Self:
        mean, scale, floor = self._estimates(statistics, frozen)
        return replace(self, mean=mean, _scale=Positive(jnp.maximum(scale, floor), "scale"))

    def collapsed(self, statistics: Floored) -> Bool[Array, " K"]:
        _, scale, floor = self._estimates(statistics, frozenset())
        low = jnp.broadcast_to(scale < 2 * floor, self.mean.shape)
        return in_any_column(low & (statistics.sums[0] > 0))

    def condition(self, y: Rows, inputs: Rows | None) -> float:
        return location_condition(self.mean, self._scale)

    def units(self, spread: Float[np.ndarray, " F"]) -> Units:
        return {"mean": self._scales}

    def reorder(self, order: Int[np.ndarray, " K"]) -> Self:
        permuted = super().reorder(order)
        return replace(permuted, _scale=self._scale) if self.tied else permuted

    @classmethod
    def template(
        cls, y: HostRows, num_states: int, inputs: HostRows | None, tied: bool = False
    ) -> Self:
        mean, scale = pooled(y, num_states)
        return cls(mean, scale[0] if tied else scale, tied)

    @property
    def _scales(self) -> Float[Array, "K *event"]:
        return jnp.broadcast_to(self.scale, self.mean.shape)

    def _estimates(self, statistics: Floored, frozen: Frozen) -> Sums:
        (weight, first, second), floor = statistics
        shift = ratio(first, weight, 0) * ("mean" not in frozen)
        variance = gaussian.less(ratio(second, weight, self._scales**2), shift**2)
        floor = gaussian.scale_floor(floor, self.mean + shift)
        if self.tied:
            variance = ratio(jnp.sum(weight * variance, 0), weight.sum(0), self.scale**2)
            floor = jnp.min(floor, 0)
        return self.mean + shift, jnp.sqrt(variance), floor
