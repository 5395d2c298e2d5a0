"""Normal emissions with independent columns."""

from typing import Any, ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from jaxhmm.core import densities
from jaxhmm.core.parameters import Positive
from jaxhmm.core.records import replace
from jaxhmm.emissions import gaussian
from jaxhmm.emissions.base import Block, Frozen, Inputs, PerColumn, Rows, Weights
from jaxhmm.emissions.entrywise import AbstractEntrywise, per_state, pooled, ratio
from jaxhmm.runtime.precision import condition_number, host_exp, stored
from jaxhmm.runtime.programs import compiled


class Normal(AbstractEntrywise):
    """y ~ N(mean[k], scale[k]²), independently in each column. The cost is O(KD) a step.

    Args:
        mean: shape (K,) or (K, D).
        scale: the standard deviations, shaped like `mean`, or one number for them all.
        tied: whether the states share their scale, which then has shape () or (D,).

    >>> Normal([0.0, 4.0], 1.0).scale.tolist()
    [1.0, 1.0]
    """

    mean: Float[Array, "K *event"]
    _scale: Positive
    tied: bool = eqx.field(static=True)
    stand_in: ClassVar[float] = 1.0

    def __init__(self, mean: Any, scale: Any, tied: bool = False) -> None:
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
    def sample(self, key: PRNGKeyArray, states: Int[Array, " T"], inputs: Any = None) -> Array:
        noise = jax.random.normal(key, (len(states), *self.event_shape), self.mean.dtype)
        return self.mean[states] + self._scales[states] * noise

    def cdf(self, y: Block, inputs: Inputs = None) -> tuple[PerColumn, PerColumn]:
        below = jax.scipy.special.ndtr(self._standardised(y[None]))
        return below, below

    def moments(self, inputs: Inputs = None) -> tuple[PerColumn, PerColumn]:
        return self.columns(self.mean), self.columns(self._scales) ** 2

    def statistics(self, y: Block, weights: Weights, inputs: Inputs = None) -> tuple[Array, ...]:
        """The weighted powers 0, 1 and 2 of y less each state's mean, and room for a floor."""
        seen, y = self.observed(y)
        mean, scale = self.columns(self.mean), self.columns(self._scales)
        centre = gaussian.common_centre(mean, scale)

        def apart() -> tuple[Array, ...]:
            return self.totals(weights, seen, y - mean, (y - mean) ** 2)

        def together() -> tuple[Array, ...]:
            weight, first, second = self.totals(weights, seen, y - centre, (y - centre) ** 2)
            shift = (mean - centre).reshape(self.mean.shape)
            moved = gaussian.less(second, shift * (2 * first - shift * weight))
            return weight, first - shift * weight, moved

        # From one centre the sums are matrix products, but a distant state's would cancel.
        reach = 8 if y.dtype == jnp.float32 else 256
        sums = jax.lax.cond(jnp.all(jnp.abs(mean - centre) < reach * scale), together, apart)
        return *sums, jnp.zeros(y.shape[1])

    def m_step(self, statistics: tuple[Array, ...], frozen: Frozen = frozenset()) -> Self:
        mean, scale, floor = self._estimates(statistics, frozen)
        return replace(self, mean=mean, _scale=Positive(jnp.maximum(scale, floor), "scale"))

    def collapsed(self, statistics: tuple[Array, ...]) -> Bool[Array, " K"]:
        _, scale, floor = self._estimates(statistics, frozenset())
        low = jnp.broadcast_to(scale < 2 * floor, self.mean.shape) & (statistics[0] > 0)
        return low.reshape(self.num_states, -1).any(1)

    def with_floor(self, statistics: tuple[Array, ...], floor: Array) -> tuple[Array, ...]:
        return *statistics[:-1], floor

    def condition(self, y: Rows, inputs: Rows | None) -> float:
        return condition_number(self.mean, host_exp(self._scale.raw))

    def units(self, spread: Any) -> dict[str, Any]:
        """The natural size of a change in each parameter that has units."""
        return {"mean": self._scales}

    def reorder(self, order: Int[np.ndarray, " K"]) -> Self:
        moved = super().reorder(order)
        return replace(moved, _scale=self._scale) if self.tied else moved

    @classmethod
    def template(cls, y: np.ndarray, num_states: int, inputs: Any, tied: bool = False) -> Self:
        mean, scale = pooled(y, num_states)
        return cls(mean, scale[0] if tied else scale, tied)

    @property
    def _scales(self) -> Float[Array, "K *event"]:
        return jnp.broadcast_to(self.scale, self.mean.shape)

    def _standardised(self, y: Array) -> PerColumn:
        return (y - self.columns(self.mean)) / self.columns(self._scales)

    def _estimates(self, statistics: tuple[Array, ...], frozen: Frozen) -> tuple[Array, ...]:
        weight, first, second, floor = statistics
        shift = ratio(first, weight, 0) * ("mean" not in frozen)
        variance = gaussian.less(ratio(second, weight, self._scales**2), shift**2)
        floor = gaussian.scale_floor(floor, self.mean + shift)
        if self.tied:
            variance = ratio(jnp.sum(weight * variance, 0), weight.sum(0), self.scale**2)
            floor = jnp.min(floor, 0)
        return self.mean + shift, jnp.sqrt(variance), floor
