"""Counts of several outcomes."""

from typing import Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from jaxhmm.core import densities
from jaxhmm.core.checks import check_whole
from jaxhmm.core.draws import draw_binomial
from jaxhmm.core.linalg import einsum
from jaxhmm.core.logspace import finite_or_zero, safe_log
from jaxhmm.core.parameters import Probabilities
from jaxhmm.core.records import replace
from jaxhmm.core.tails import beta_cdf
from jaxhmm.core.types import Numbers
from jaxhmm.emissions.base import (
    AbstractEmission,
    Block,
    Frozen,
    HostRows,
    Imaginary,
    InputRows,
    Inputs,
    PerColumn,
    Rows,
    Rules,
    States,
    Weights,
)
from jaxhmm.emissions.entrywise import count_cdf, sum_columns
from jaxhmm.emissions.poisson import COUNT
from jaxhmm.runtime.precision import magnitudes
from jaxhmm.runtime.programs import compiled


class Multinomial(AbstractEmission):
    """V counts ~ Multinomial(their total, probs[k]). The total may vary. A step costs O(KV).

    Where some counts are missing, the others are taken given their own total.

    Args:
        probs: shape (K, V). Its zeros stay zero under any fitting.
        trials: the total, which only simulation and forecasts need.

    Raises:
        ValueError: if the rows of `probs` are not probabilities that sum to 1.

    >>> print(np.exp(Multinomial([[0.5, 0.5], [0.0, 1.0]]).log_density(np.ones((2, 1)))).round(3))
    [[0.5]
     [0. ]]
    """

    _probs: Probabilities
    trials: int | None = eqx.field(static=True)

    def __init__(self, probs: Numbers, trials: int | None = None) -> None:
        self._probs, self.trials = Probabilities(probs, "probs"), trials
        if len(self._probs.shape) != 2:
            raise ValueError(f"probs must have shape (K, V), but has shape {self._probs.shape}.")
        if trials is not None:
            check_whole(trials, "trials", 1)

    @property
    def probs(self) -> Float[Array, "K V"]:
        return self._probs.value

    @property
    def num_states(self) -> int:
        return self._probs.shape[0]

    @property
    def event_shape(self) -> tuple[int, ...]:
        return self._probs.shape[1:]

    @property
    def reads_inputs(self) -> bool:
        return False

    def log_density(self, y: Block, inputs: Inputs = None) -> Float[Array, "K T"]:
        # Independent Poisson counts, given their total.
        counts, total, shares = self._observed(y)
        log_means = shares + safe_log(total)[None]
        some = log_means > -jnp.inf
        terms = densities.poisson_log(counts[None], jnp.where(some, log_means, 0))
        terms = jnp.where(some, terms, jnp.where(counts[None] == 0, 0, -jnp.inf))
        valid = jnp.all(densities.is_count(y) | jnp.isnan(y), 0, keepdims=True)
        return jnp.where(valid, sum_columns(terms) - densities.poisson(total, total), jnp.nan)

    def rules(self, y: Float[np.ndarray, "N D"]) -> Rules:
        valid = np.asarray(densities.is_count(y.astype(np.float64)))
        return [(valid, f"it must be {COUNT}; mark a missing entry with NaN")]

    @compiled
    def sample(self, key: PRNGKeyArray, states: States, inputs: InputRows = None) -> Array:
        # Each outcome takes a binomial share of the trials that the earlier ones left.
        later = jnp.cumsum(self.probs[:, ::-1], 1)[:, ::-1]
        shares = self.probs / jnp.where(later > 0, later, 1)

        def draw(left: Array, outcome: tuple[Array, Array]) -> tuple[Array, Array]:
            count = draw_binomial(outcome[0], left, outcome[1][states]).astype(left.dtype)
            return left - count, count

        keys = jax.random.split(key, shares.shape[1])
        trials = jnp.full(len(states), self._total(), float)
        return jax.lax.scan(draw, trials, (keys, shares.T))[1].T

    def cdf(self, y: Block, inputs: Inputs = None) -> tuple[PerColumn, PerColumn]:
        _, total, shares = self._observed(y)

        def below(count: Array) -> PerColumn:
            inside = beta_cdf(1 - count + total[None], count, -jnp.expm1(shares), jnp.exp(shares))
            return jnp.where(count > total[None], 1, inside)

        return count_cdf(below, y)

    def moments(self, inputs: Inputs = None) -> tuple[PerColumn, PerColumn]:
        probs = self.probs[..., None]
        return self._total() * probs, self._total() * probs * (1 - probs)

    def statistics(self, y: Block, weights: Weights, inputs: Inputs = None) -> Float[Array, "K V"]:
        # A missing count is filled in with its mean, given the total of the others.
        gaps, counts = jnp.isnan(y).astype(y.dtype), jnp.nan_to_num(y)
        chance = einsum("kv,vt->kt", self.probs, 1 - gaps)
        scaled = weights * jnp.sum(counts, 0, keepdims=True) / jnp.where(chance > 0, chance, 1)
        return einsum("kt,vt->kv", weights, counts) + self.probs * einsum("kt,vt->kv", scaled, gaps)

    def m_step(self, statistics: Float[Array, "K V"], frozen: Frozen = frozenset()) -> Self:
        return replace(self, _probs=self._probs.from_counts(statistics))

    def condition(self, y: Rows, inputs: Rows | None) -> float:
        return 10 * float(magnitudes(y).max(initial=1)) ** 0.5

    def imaginary(self, sample: Imaginary) -> Imaginary:
        return sample.showing(np.eye(len(sample.y)), np.ones(len(sample.y)))

    def embed(self, y: Float[np.ndarray, "N D"]) -> Float[np.ndarray, "N D"]:
        totals = np.nansum(y, 1, keepdims=True)
        return np.sqrt(y / np.where(totals > 0, totals, np.nan))

    def sort_keys(self) -> Float[np.ndarray, "K 1"]:
        return np.asarray(self.probs) @ np.arange(self._probs.shape[1])[:, None]

    @classmethod
    def template(cls, y: HostRows, num_states: int, inputs: HostRows | None) -> Self:
        if y.ndim != 2:
            raise ValueError("Multinomial needs a column of counts for each outcome.")
        totals = np.unique(y[:: len(y) // 20_000 + 1].sum(1))
        totals = totals[~np.isnan(totals)]
        fixed = len(totals) == 1 and 1 <= totals[0] < np.inf
        return cls(
            np.full((num_states, y.shape[1]), 1 / y.shape[1]), int(totals[0]) if fixed else None
        )

    def _observed(self, y: Block) -> tuple[Block, Float[Array, "1 T"], Float[Array, "K V T"]]:
        """The counts with 0 for a gap, their totals, and the log-probabilities among the seen."""
        seen = densities.is_count(y)
        counts, logs = jnp.where(seen, y, 0), self._probs.log_value
        chance = einsum("kv,vt->kt", jnp.exp(logs), seen.astype(y.dtype))
        shares = logs[..., None] - finite_or_zero(safe_log(chance))[:, None]
        return counts, jnp.sum(counts, 0, keepdims=True), jnp.where(seen[None], shares, -jnp.inf)

    def _total(self) -> int:
        if self.trials is None:
            raise ValueError("To simulate or forecast, give the total: Multinomial(probs, trials).")
        return self.trials
