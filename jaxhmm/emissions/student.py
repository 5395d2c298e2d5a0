"""Heavy tails, as in the returns of a market."""

from typing import ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from jaxhmm.core import densities
from jaxhmm.core.parameters import Positive
from jaxhmm.core.records import replace
from jaxhmm.core.tails import beta_cdf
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
from jaxhmm.emissions.entrywise import (
    NO_WEIGHT,
    AbstractEntrywise,
    in_any_column,
    newton_factor,
    ratio,
)
from jaxhmm.emissions.parameters import location_condition, per_state, pooled
from jaxhmm.runtime.precision import condition_number, stored
from jaxhmm.runtime.programs import compiled

# As df nears 0 the likelihood of any data is unbounded. At the other end the law is normal.
_LEAST_DF, _MOST_DF = 0.1, 1e8


class StudentT(AbstractEntrywise):
    """y = location[k] + scale[k] · t, for Student's t with df[k]. The cost is O(KD) a step.

    Args:
        location: shape (K,) or (K, D), for independent columns.
        scale: like `location`, or one number. The variance is scale² · df / (df - 2).
        df: the degrees of freedom, likewise. The law tends to the normal one as they grow.

    Raises:
        ValueError: if an entry is not finite, `scale` or `df` is not positive, or a shape does not
            fit.

    >>> mean, variance = StudentT([0.0, 0.0], 1.0, df=[4.0, 1.0]).moments()
    >>> print(np.ravel(variance).round(3))
    [ 2. inf]
    """

    location: Float[Array, "K *event"]
    _scale: Positive
    _df: Positive
    stand_in: ClassVar[float] = 1.0

    def __init__(self, location: Numbers, scale: Numbers, df: Numbers) -> None:
        location = per_state(location, "location")
        scale = per_state(scale, "scale", location.shape)
        self._scale = Positive(scale, "scale")
        self._df = Positive(per_state(df, "df", location.shape), "df")
        self.location = stored(location, condition_number(location, scale))

    @property
    def scale(self) -> Float[Array, "K *event"]:
        return self._scale.value

    @property
    def df(self) -> Float[Array, "K *event"]:
        return self._df.value

    def log_prob(self, y: Array) -> Array:
        return densities.student_t(y, self.location, self.scale, self.df)

    @compiled
    def sample(self, key: PRNGKeyArray, states: States, inputs: InputRows = None) -> Array:
        df = self.df[states]
        return self.location[states] + self.scale[states] * jax.random.t(key, df, df.shape)

    def cdf(self, y: Block, inputs: Inputs = None) -> tuple[PerColumn, PerColumn]:
        z, df = self._standardised(y[None]), self.columns(self.df)
        # Each form loses its digits where its argument nears 1.
        near = z * z < 1
        halves = jnp.where(near, 0.5, df / 2), jnp.where(near, df / 2, 0.5)
        shares = (jnp.where(side, z * z, df) / (df + z * z) for side in (near, ~near))
        mass = beta_cdf(*halves, *shares)
        tail = jnp.where(near, 1 - mass, mass) / 2
        below = jnp.where(z < 0, tail, 1 - tail)
        return below, below

    def moments(self, inputs: Inputs = None) -> tuple[PerColumn, PerColumn]:
        variance = jnp.where(self.df > 2, self.scale**2 * self.df / (self.df - 2), jnp.inf)
        return self.columns(self.location), self.columns(variance)

    def statistics(self, y: Block, weights: Weights, inputs: Inputs = None) -> Floored:
        seen, values = self.observed(y)
        z, df = self._standardised(values), self.columns(self.df)
        # An entry is normal with a hidden precision, and this is its expectation.
        precision = (df + 1) / (df + z * z)
        before, after = densities.digamma_gap(df / 2), densities.digamma_gap((df + 1) / 2)
        misfit = densities.deviance(jnp.ones_like(df), precision, jnp.log(precision))
        # The derivatives in log df.
        slope = df / 2 * (before[0] - after[0] - misfit)
        bend = (before[1] - after[1]) / 2 + (precision - 1) ** 2 / (df + 1)
        terms = precision, precision * z, precision * z * z, slope, slope + df**2 / 2 * bend
        return Floored.of(y, *self.totals(weights, seen, *terms))

    def m_step(self, statistics: Floored, frozen: Frozen = frozenset()) -> Self:
        location, scale, floor = self._estimates(statistics, frozen)
        df = self.df * newton_factor(*statistics.sums[4:])
        df = jnp.clip(df, jnp.minimum(self.df, _LEAST_DF), jnp.maximum(self.df, _MOST_DF))
        scale = Positive(jnp.maximum(scale, floor), "scale")
        return replace(self, location=location, _scale=scale, _df=Positive(df, "df"))

    def collapsed(self, statistics: Floored) -> Bool[Array, " K"]:
        _, scale, floor = self._estimates(statistics, frozenset())
        return in_any_column((scale < 2 * floor) & (statistics.sums[0] > NO_WEIGHT))

    def condition(self, y: Rows, inputs: Rows | None) -> float:
        return location_condition(self.location, self._scale)

    def units(self, spread: Float[np.ndarray, " F"]) -> Units:
        return {"location": self.scale}

    @classmethod
    def template(cls, y: HostRows, num_states: int, inputs: HostRows | None) -> Self:
        return cls(*pooled(y, num_states), df=8.0)

    def _standardised(self, y: Array) -> PerColumn:
        return (y - self.columns(self.location)) / self.columns(self.scale)

    def _estimates(self, statistics: Floored, frozen: Frozen) -> Sums:
        precision, first, second = statistics.sums[1:4]
        shift = ratio(first, precision, 0) * ("location" not in frozen)
        # Dividing by the precisions has the same fixed point as by the weights, and is faster.
        variance = self.scale**2 * gaussian.less(ratio(second, precision, 1), shift**2)
        location = self.location + shift * self.scale
        return location, jnp.sqrt(variance), gaussian.scale_floor(statistics.floor, location)
