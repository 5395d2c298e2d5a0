"""Successes out of a known number of trials."""

from collections.abc import Iterable
from typing import ClassVar, Self, cast

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from jaxhmm.core import densities
from jaxhmm.core.checks import finite_array, require
from jaxhmm.core.covariates import read_columns, select_inputs
from jaxhmm.core.draws import draw_binomial
from jaxhmm.core.records import replace
from jaxhmm.core.tails import beta_cdf
from jaxhmm.core.types import Numbers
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
from jaxhmm.emissions.entrywise import AbstractEntrywise, Entries, count_cdf
from jaxhmm.emissions.parameters import Chance, per_state
from jaxhmm.runtime.arrays import AnyArray, namespace
from jaxhmm.runtime.precision import magnitudes


class AbstractTrials(AbstractEntrywise):
    """What the Bernoulli and binomial families share."""

    _probs: eqx.AbstractVar[Chance]
    trials: eqx.AbstractVar[int | tuple[int, ...] | None]
    stand_in: ClassVar[float] = 1.0

    @property
    def probs(self) -> Float[Array, "K *event"]:
        return self._probs.value

    @property
    def support(self) -> str:
        return f"a whole number from 0 to {self.trials or 'the number of trials'}"

    def supports(self, y: Entries) -> Bool[Entries, "..."]:
        return densities.is_count(y) & (
            y <= (np.inf if self.trials is None else self._trials(None))
        )

    def sample(self, key: PRNGKeyArray, states: States, inputs: InputRows = None) -> Array:
        probs = self.columns(self.probs)[states]
        trials = self._trials(None if inputs is None else inputs.T).transpose(2, 1, 0)
        return draw_binomial(key, trials, probs).reshape(-1, *self.event_shape)

    def cdf(self, y: Block, inputs: Inputs = None) -> tuple[PerColumn, PerColumn]:
        trials = self._trials(inputs)

        def below(count: Array) -> PerColumn:
            logit = self.columns(self._probs.raw)
            chances = jax.nn.sigmoid(-logit), jax.nn.sigmoid(logit)
            inside = beta_cdf(1 - count + trials, count, *chances)
            return jnp.where(count > trials, 1, inside)

        return count_cdf(below, y)

    def moments(self, inputs: Inputs = None) -> tuple[PerColumn, PerColumn]:
        probs = self.columns(self.probs)
        mean = probs * self._trials(inputs)
        return mean, mean * (1 - probs)

    def statistics(self, y: Block, weights: Weights, inputs: Inputs = None) -> Sums:
        # Failures are counted too, because 1 - p would round a rare failure away.
        seen, y = self.observed(y)
        return self.totals(weights, seen, y, self._trials(inputs) - y)[1:]

    def m_step(self, statistics: Sums, frozen: Frozen = frozenset()) -> Self:
        return replace(self, _probs=self._probs.from_counts(*statistics))

    def condition(self, y: Rows, inputs: Rows | None) -> float:
        if self.trials is None:
            return float(magnitudes(y).max(initial=1)) ** 0.5
        return (self.trials if isinstance(self.trials, int) else max(self.trials)) ** 0.5

    def imaginary(self, sample: Imaginary) -> Imaginary:
        # One trial's worth of failure and one of success.
        most = np.broadcast_to(np.reshape(cast(tuple, self.trials), (-1, 1)), (len(sample.y), 1))
        return sample.showing(most * np.array([[0.0, 1.0]]), np.full(2, 1 / most.max()))

    def _trials(self, inputs: Inputs) -> Float[AnyArray, "1 #D #T"]:
        """Fixed ones are in NumPy, so that checks on the host compile nothing."""
        return np.reshape(cast(tuple, self.trials), (1, -1, 1)).astype(self._probs.raw.dtype)


class Bernoulli(AbstractTrials):
    """P(y = 1 | state k) = probs[k], independently in each column. The cost is O(KD) a step.

    Args:
        probs: shape (K,) or (K, D).

    Raises:
        ValueError: if an entry is not from 0 to 1, or `probs` has another shape.

    >>> mean, variance = Bernoulli([0.5, 1.0]).moments()
    >>> print(np.ravel(mean), np.ravel(variance))
    [0.5 1. ] [0.25 0.  ]
    """

    _probs: Chance

    def __init__(self, probs: Numbers) -> None:
        self._probs = Chance(per_state(probs, "probs"), "probs")

    @property
    def trials(self) -> int:  # pyright: ignore[reportIncompatibleVariableOverride]
        return 1

    def log_prob(self, y: Array) -> Array:
        # Both outcomes are worked out once for each state, and the data only chooses.
        failure, success = self._probs.log_outcomes
        return jnp.where(y == 0, failure, success)

    def cdf(self, y: Block, inputs: Inputs = None) -> tuple[PerColumn, PerColumn]:
        failure = jax.nn.sigmoid(-self.columns(self._probs.raw))
        return count_cdf(lambda count: jnp.where(count > 1, 1, failure * count), y)

    @classmethod
    def template(cls, y: HostRows, num_states: int, inputs: HostRows | None) -> Self:
        return cls(np.full((num_states, *y.shape[1:]), 0.5))


class Binomial(AbstractTrials):
    """y ~ Binomial(trials, probs[k]), independently in each column. The cost is O(KD) a step.

    Args:
        probs: shape (K,) or (K, D).
        trials: a whole number, or one for each column. It is never fitted.
        trials_from: for trials that vary, in place of `trials`: the column of `inputs` that holds
            them, or one for each column of y.

    Raises:
        ValueError: if a probability is not from 0 to 1, `trials` is not 1, 2, 3, ..., or a shape
            does not fit.

    >>> mean, variance = Binomial([0.5, 1.0], trials=8).moments()
    >>> print(np.ravel(mean), np.ravel(variance))
    [4. 8.] [2. 0.]
    """

    _probs: Chance
    trials: int | tuple[int, ...] | None = eqx.field(static=True)
    trials_from: tuple[int, ...] | None = eqx.field(static=True)

    def __init__(
        self,
        probs: Numbers,
        trials: Numbers | None = None,
        trials_from: int | Iterable[int] | None = None,
    ) -> None:
        self._probs = Chance(per_state(probs, "probs"), "probs")
        self.trials, self.trials_from = None, read_columns(trials_from, "trials_from")
        if (trials is None) == (trials_from is None):
            raise ValueError(
                "Give the number of trials, as in Binomial.family(trials=10), or else the column "
                "of inputs that holds it, as trials_from=0."
            )
        if self.trials_from and len(self.trials_from) not in (1, *self.event_shape):
            raise ValueError("trials_from must be one column of inputs, or one for each of y's.")
        if trials is None:
            return
        trials = np.asarray(finite_array(trials, "trials"))
        if trials.shape not in ((), self.event_shape):
            raise ValueError(
                f"trials must be one number, or one for each column, but has shape {trials.shape}."
            )
        require((trials >= 1) & (trials % 1 == 0), trials, "trials", "it must be 1, 2, 3, ...")
        self.trials = tuple(map(int, trials)) if trials.ndim else int(trials)

    @property
    def reads_inputs(self) -> bool:
        return self.trials is None

    def log_prob(self, y: Array) -> Array:
        return densities.binomial_logit(y, self._trials(None), self._probs.logit)

    def imaginary(self, sample: Imaginary) -> Imaginary:
        if self.trials_from is None:
            return super().imaginary(sample)
        sample = sample.showing(np.tile([0.0, 1.0], (len(sample.y), 1)), np.ones(2))
        assert sample.inputs is not None
        counted = np.isin(
            np.arange(len(sample.inputs)), np.mod(self.trials_from, len(sample.inputs))
        )
        return sample._replace(
            inputs=namespace(sample.inputs).where(counted[:, None], 1, sample.inputs)
        )

    @classmethod
    def template(
        cls,
        y: HostRows,
        num_states: int,
        inputs: HostRows | None,
        trials: Numbers | None = None,
        trials_from: int | Iterable[int] | None = None,
    ) -> Self:
        return cls(np.full((num_states, *y.shape[1:]), 0.5), trials, trials_from)

    def _terms(self, broadcast: Self, y: Block, inputs: Inputs) -> PerColumn:
        if self.trials is not None:
            return super()._terms(broadcast, y, inputs)
        seen, trials = ~jnp.isnan(y[None]), self._trials(inputs)
        # More successes than trials are impossible, and a gap is a step of no trials.
        valid = densities.is_count(y[None]) & densities.is_count(trials)
        possible = seen & valid & (y[None] <= trials)
        successes, trials = (jnp.where(possible, x, 0) for x in (y[None], trials))
        terms = densities.binomial_logit(successes, trials, broadcast._probs.logit)
        return jnp.where(
            possible | ~seen, terms, jnp.where(densities.is_count(y[None]), -jnp.inf, jnp.nan)
        )

    def _trials(self, inputs: Inputs) -> Float[AnyArray, "1 #D #T"]:
        if self.trials is not None:
            return super()._trials(inputs)
        return select_inputs(inputs, self.trials_from, None, Binomial)[None]
