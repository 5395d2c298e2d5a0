"""Angles, such as an animal's turns."""

import math
from types import ModuleType
from typing import ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from jaxhmm.core import densities
from jaxhmm.core.parameters import Positive
from jaxhmm.core.records import replace
from jaxhmm.core.types import Numbers
from jaxhmm.emissions import gaussian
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
    Weights,
)
from jaxhmm.emissions.entrywise import NO_WEIGHT, AbstractEntrywise, Entries, in_any_column, ratio
from jaxhmm.emissions.parameters import largest, per_state
from jaxhmm.runtime.precision import exact_namespace, stored
from jaxhmm.runtime.programs import compiled


class VonMises(AbstractEntrywise):
    """Angles in radians, of density ∝ exp(κ cos(y - mean[k])). The cost is O(KD) a step.

    Args:
        mean: shape (K,) or (K, D), for independent columns. It reads back in [-π, π].
        concentration: κ, like `mean`, or one number.

    Raises:
        ValueError: if an entry is not finite, κ is not positive, or a shape does not fit.

    >>> VonMises([0.0, 1.5 * np.pi], 2.0)
    VonMises
      mean: 0  -1.571
      concentration: 2  2
    """

    _mean: Float[Array, "K *event"]
    _concentration: Positive
    stand_in: ClassVar[float] = 1.0

    def __init__(self, mean: Numbers, concentration: Numbers) -> None:
        mean, name = per_state(mean, "mean"), "concentration"
        self._concentration = Positive(per_state(concentration, name, mean.shape), name)
        self._mean = stored(mean, self._condition)

    @property
    def mean(self) -> Float[Array, "K *event"]:
        return _wrap(self._mean, exact_namespace(self))

    @property
    def concentration(self) -> Float[Array, "K *event"]:
        return self._concentration.value

    @property
    def support(self) -> str:
        return "an angle in radians, from -2π to 2π"

    def supports(self, y: Entries) -> Bool[Entries, "..."]:
        # Degrees would otherwise pass for radians and give a meaningless fit.
        return abs(y) < 6.3

    def log_prob(self, y: Array) -> Array:
        return densities.von_mises(y, self._mean, self.concentration)

    @compiled
    def sample(self, key: PRNGKeyArray, states: States, inputs: InputRows = None) -> Array:
        # Rejection from a wrapped Cauchy law (Best and Fisher, 1979), in half-angle tangents.
        kappa = self.concentration[states]
        spread = 1 / (2 * kappa + jnp.sqrt(1 + 4 * kappa**2))

        def propose(carry: tuple[Array, Array]) -> tuple[Array, Array]:
            key, turn = carry
            key, first, second = jax.random.split(key, 3)
            tangent = jnp.sqrt(spread) * jax.random.cauchy(first, kappa.shape)
            c = 2 * kappa * tangent**2 / (1 + tangent**2) + (1 + spread) / 2
            accept = jnp.log(jax.random.uniform(second, kappa.shape)) < jnp.log(c) + 1 - c
            proposal = 2 * jnp.arctan(tangent)
            return key, jnp.where(jnp.isinf(turn) & (accept | jnp.isnan(kappa)), proposal, turn)

        start = key, jnp.full_like(kappa, jnp.inf)
        turn = jax.lax.while_loop(lambda carry: jnp.isinf(carry[1]).any(), propose, start)[1]
        return _wrap(self._mean[states] + turn)

    def cdf(self, y: Block, inputs: Inputs = None) -> tuple[PerColumn, PerColumn]:
        # The probability of the arc from -π to y, by Gauss-Legendre quadrature.
        mean, kappa = self.columns(self.mean), self.columns(self.concentration)

        def from_mean(angle: Array) -> Array:
            turn, reach = _wrap(angle), 9 / jnp.sqrt(kappa)
            half = jnp.clip(turn, -reach, reach) / 2

            def add(total: Array, rule: tuple[Array, Array]) -> tuple[Array, None]:
                density = jnp.exp(densities.von_mises(half * (1 + rule[0]), 0, kappa))
                return total + rule[1] * half * density, None

            nodes, weights = np.polynomial.legendre.leggauss(32)
            rule = jnp.asarray(nodes, half.dtype), jnp.asarray(weights, half.dtype)
            return jax.lax.scan(add, jnp.zeros_like(half), rule)[0] + (angle - turn) / math.tau

        below = jnp.clip(from_mean(_wrap(y[None]) - mean) - from_mean(-math.pi - mean), 0, 1)
        return below, below

    def moments(self, inputs: Inputs = None) -> tuple[PerColumn, PerColumn]:
        raise NotImplementedError(
            "Angles have no ordinary mean or variance; forecast the states, or draw samples."
        )

    def statistics(self, y: Block, weights: Weights, inputs: Inputs = None) -> Sums:
        # sin and 1 - cos of the angle from each state's mean, which stay exact when it is small.
        seen, y = self.observed(y)
        cos, sin = jnp.cos(self.columns(self._mean)), jnp.sin(self.columns(self._mean))
        dx, dy = jnp.cos(y) - cos, jnp.sin(y) - sin
        return self.totals(weights, seen, dy * cos - dx * sin, (dx * dx + dy * dy) / 2)

    def m_step(self, statistics: Sums, frozen: Frozen = frozenset()) -> Self:
        turn, length, variance, _ = self._estimates(statistics, frozen)
        kappa = _concentration_for(length, variance)
        kappa = jnp.where(statistics[0] > NO_WEIGHT, kappa, self.concentration)
        kappa = Positive(kappa, "concentration")
        return replace(self, _mean=self._mean + turn, _concentration=kappa)

    def collapsed(self, statistics: Sums) -> Bool[Array, " K"]:
        low = self._estimates(statistics, frozenset())[3]
        return in_any_column(low & (statistics[0] > NO_WEIGHT))

    def condition(self, y: Rows, inputs: Rows | None) -> float:
        return self._condition

    def embed(self, y: Float[np.ndarray, "N D"]) -> Float[np.ndarray, "N E"]:
        return np.hstack([np.cos(y), np.sin(y)])

    def sort_keys(self) -> Float[np.ndarray, "K D"]:
        return np.reshape(self.mean, (self.num_states, -1))

    @classmethod
    def template(cls, y: HostRows, num_states: int, inputs: HostRows | None) -> Self:
        return cls(np.zeros((num_states, *y.shape[1:])), 1.0)

    @property
    def _condition(self) -> float:
        return math.pi * largest(self._concentration) ** 0.5

    def _estimates(self, statistics: Sums, frozen: Frozen) -> Sums:
        """The mean's turn, the resultant length, the circular variance, and where it collapsed."""
        weight, across, short = statistics
        across, short = ratio(across, weight, 0) * ("mean" not in frozen), ratio(short, weight, 0)
        length = 1 - short if "mean" in frozen else jnp.hypot(across, 1 - short)
        variance = short if "mean" in frozen else (short * (2 - short) - across**2) / (1 + length)
        turn = jnp.arctan2(across, 1 - short)
        return turn, jnp.maximum(length, 1e-8), *gaussian.floored_dispersion(variance, short)


def _wrap(angle: Array, xp: ModuleType = jnp) -> Array:
    return angle - math.tau * xp.round(angle / math.tau)


def _concentration_for(length: Array, variance: Array) -> Array:
    """Solves I₁(κ) / I₀(κ) = length, which is 1 - variance."""

    def refine(_: Array, kappa: Array) -> Array:
        mean = jax.lax.bessel_i1e(kappa) / jax.lax.bessel_i0e(kappa)
        return kappa - (mean - length) / (1 - mean / kappa - mean**2)

    newton = jax.lax.fori_loop(0, 4, refine, length * (2 - length**2) / (variance * (1 + length)))
    # Near 1, the ratio's rounding spoils Newton's method, and the asymptotic series takes over.
    series = 0.5 / variance + 0.25 + 0.375 * variance + 0.9375 * variance**2
    return jnp.where(variance < (1e-2 if variance.dtype == jnp.float32 else 1e-3), series, newton)
