"""Angles, such as an animal's turns."""

import math
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import i0e, i1e
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from jaxhmm.core import densities
from jaxhmm.core.parameters import Positive
from jaxhmm.core.records import replace
from jaxhmm.emissions import gaussian
from jaxhmm.emissions.base import Block, Frozen, Inputs, PerColumn, Rows, Weights
from jaxhmm.emissions.entrywise import NO_WEIGHT, AbstractEntrywise, per_state, ratio
from jaxhmm.runtime.precision import condition_number, exact_namespace, host_exp, stored
from jaxhmm.runtime.programs import compiled

_NODES, _WEIGHTS = np.polynomial.legendre.leggauss(32)


class VonMises(AbstractEntrywise):
    """Angles in radians, of density ∝ exp(κ cos(y - mean[k])). The cost is O(KD) a step.

    Args:
        mean: shape (K,) or (K, D), for independent columns. It reads back in [-π, π].
        concentration: κ, like `mean`, or one number.

    >>> VonMises([0.0, 3.0], 2.0).num_states
    2
    """

    _mean: Float[Array, "K *event"]
    _concentration: Positive
    stand_in: ClassVar[float] = 1.0

    def __init__(self, mean: Any, concentration: Any) -> None:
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

    def supports(self, y: Any) -> Bool[Array, "..."]:
        # Degrees would otherwise pass for radians and give a meaningless fit.
        return abs(y) < 6.3

    def log_prob(self, y: Array) -> Array:
        return densities.von_mises(y, self._mean, self.concentration)

    @compiled
    def sample(self, key: PRNGKeyArray, states: Int[Array, " T"], inputs: Any = None) -> Array:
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
        """The probability of the arc from -π to y."""
        mean, kappa = self.columns(self.mean), self.columns(self.concentration)

        def from_mean(angle: Array) -> Array:
            turn, reach = _wrap(angle), 9 / jnp.sqrt(kappa)
            half = jnp.clip(turn, -reach, reach) / 2

            def add(total: Array, rule: tuple[Array, Array]) -> tuple[Array, None]:
                density = jnp.exp(densities.von_mises(half * (1 + rule[0]), 0, kappa))
                return total + rule[1] * half * density, None

            rule = jnp.asarray(_NODES, half.dtype), jnp.asarray(_WEIGHTS, half.dtype)
            return jax.lax.scan(add, jnp.zeros_like(half), rule)[0] + (angle - turn) / math.tau

        below = jnp.clip(from_mean(_wrap(y[None]) - mean) - from_mean(-math.pi - mean), 0, 1)
        return below, below

    def moments(self, inputs: Inputs = None) -> tuple[PerColumn, PerColumn]:
        raise NotImplementedError(
            "Angles have no ordinary mean or variance; forecast the states, or draw samples."
        )

    def statistics(self, y: Block, weights: Weights, inputs: Inputs = None) -> tuple[Array, ...]:
        # sin and 1 - cos of the angle from each state's mean, which stay exact when it is small.
        seen, y = self.observed(y)
        cos, sin = jnp.cos(self.columns(self._mean)), jnp.sin(self.columns(self._mean))
        dx, dy = jnp.cos(y) - cos, jnp.sin(y) - sin
        return self.totals(weights, seen, dy * cos - dx * sin, (dx * dx + dy * dy) / 2)

    def m_step(self, statistics: tuple[Array, ...], frozen: Frozen = frozenset()) -> Self:
        turn, length, slack = self._estimates(statistics, frozen)
        kappa = _concentration_for(length, slack)
        kappa = jnp.where(statistics[0] > NO_WEIGHT, kappa, self.concentration)
        kappa = Positive(kappa, "concentration")
        return replace(self, _mean=self._mean + turn, _concentration=kappa)

    def collapsed(self, statistics: tuple[Array, ...]) -> Bool[Array, " K"]:
        slack = self._estimates(statistics, frozenset())[2]
        low = slack < gaussian.least_relative_variance(slack)
        return jnp.any(self.columns(low & (statistics[0] > NO_WEIGHT)), (1, 2))

    def condition(self, y: Rows, inputs: Rows | None) -> float:
        return self._condition

    def embed(self, y: Float[np.ndarray, "N D"]) -> Float[np.ndarray, "N E"]:
        return np.hstack([np.cos(y), np.sin(y)])

    def sort_keys(self) -> Float[np.ndarray, "K D"]:
        return np.reshape(self.mean, (self.num_states, -1))

    @classmethod
    def template(cls, y: np.ndarray, num_states: int, inputs: Any) -> Self:
        return cls(np.zeros((num_states, *y.shape[1:])), 1.0)

    @property
    def _condition(self) -> float:
        return math.pi * condition_number(host_exp(self._concentration.raw), 1) ** 0.5

    def _estimates(self, statistics: tuple[Array, ...], frozen: Frozen) -> tuple[Array, ...]:
        """The turn of the mean, the length of the mean vector, and 1 less that length."""
        weight, across, short = statistics
        across, short = ratio(across, weight, 0) * ("mean" not in frozen), ratio(short, weight, 0)
        length = 1 - short if "mean" in frozen else jnp.hypot(across, 1 - short)
        slack = short if "mean" in frozen else (short * (2 - short) - across**2) / (1 + length)
        rounding = 16 * jnp.finfo(slack.dtype).eps * short
        slack = jnp.maximum(
            slack, jnp.maximum(rounding, gaussian.least_relative_variance(slack) / 2)
        )
        return jnp.arctan2(across, 1 - short), jnp.maximum(length, 1e-8), slack


def _wrap(angle: Array, xp: Any = jnp) -> Array:
    return angle - math.tau * xp.round(angle / math.tau)


def _concentration_for(length: Array, slack: Array) -> Array:
    """Solves I₁(κ) / I₀(κ) = length, which is 1 - slack."""

    def refine(_: Any, kappa: Array) -> Array:
        mean = i1e(kappa) / i0e(kappa)
        return kappa - (mean - length) / (1 - mean / kappa - mean**2)

    newton = jax.lax.fori_loop(0, 4, refine, length * (2 - length**2) / (slack * (1 + length)))
    # Near 1, the ratio's rounding spoils Newton's method, and the asymptotic series takes over.
    series = 0.5 / slack + 0.25 + 0.375 * slack + 0.9375 * slack**2
    return jnp.where(slack < (1e-2 if slack.dtype == jnp.float32 else 1e-3), series, newton)
