"""Stays whose lengths have any law."""

import bisect
import math
from typing import Self, cast

import equinox as eqx
import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree

from jaxhmm.chain import sample_states, stationary_distribution
from jaxhmm.core.checks import check_whole, require
from jaxhmm.core.logspace import safe_log
from jaxhmm.core.names import within
from jaxhmm.core.parameters import Probabilities, has_zeros
from jaxhmm.core.records import replace
from jaxhmm.core.types import Numbers
from jaxhmm.emissions import AbstractEmission, numerical
from jaxhmm.hmm.transitions.base import AbstractTransition, Inputs, Rows
from jaxhmm.hmm.transitions.constant import laws_from_counts
from jaxhmm.hmm.transitions.stay_laws import REACH, log_hazards, log_tails
from jaxhmm.runtime import precision
from jaxhmm.runtime.arrays import AnyArray, float_dtype, is_traced
from jaxhmm.runtime.buckets import bucket, trim_rows
from jaxhmm.runtime.programs import compiled
from jaxhmm.runtime.settings import entry_point
from jaxhmm.trellis.ages import rounded
from jaxhmm.trellis.kernels.potentials import Columns
from jaxhmm.trellis.kernels.stays import Stays
from jaxhmm.trellis.kernels.structures import AbstractStructure, Dense
from jaxhmm.trellis.model import StayLengths

# A law that allows a count this large is taken to have no end.
_ENDLESS = 2**20


class SemiMarkov(AbstractTransition):
    """A stay in state k lasts 1 + X steps, for X ~ durations[k], and `embedded` picks the next.

    The first stay begins at the first step, unless the HMM's initial law is "stationary": then the
    chain has been running for ever. The last stay may go on after the data ends.

    A step costs O(K(K + D)), where D is the longest stay that could matter. The library finds D,
    and checks it against the data. Under `jit` it prepares for stays of up to 16,384 steps, and
    gives NaN if a longer one could matter.

    Args:
        embedded: shape (K, K), the law of the state that follows a stay. Its diagonal is zero, and
            its zeros stay zero in any fit.
        durations: an emission of one count for K states, the law of a stay less one. It may be
            `Poisson`, `NegativeBinomial`, or `Categorical` for a free shape.

    Raises:
        ValueError: if the shapes disagree, a state may follow itself, or `durations` is no count.

    >>> import jaxhmm as jh
    >>> stays = SemiMarkov([[0, 1], [1, 0]], jh.emissions.Poisson([4.0, 9.0]))
    >>> hmm = jh.HMM([0.5, 0.5], stays, jh.emissions.Normal([0.0, 4.0], 1.0))
    >>> hmm.viterbi([0.1, -0.2, 3.4, 0.3, 0.0, 4.1, 3.9]).states.tolist()
    [0, 0, 0, 0, 0, 1, 1]
    """

    _embedded: Probabilities
    durations: AbstractEmission
    _longest: int | None = eqx.field(static=True)

    def __init__(self, embedded: Numbers, durations: AbstractEmission) -> None:
        if not (isinstance(durations, AbstractEmission) and _is_count(durations)):
            raise ValueError(
                f"durations is {getattr(durations, '__name__', type(durations).__name__)}, but it "
                "must be an emission of one count, such as emissions.Poisson([4.0, 9.0])."
            )
        self._embedded, self.durations = Probabilities(embedded, "embedded"), durations
        if (shape := self._embedded.shape) != (size := durations.num_states,) * 2:
            raise ValueError(
                f"embedded has shape {shape}, but durations has {size} states, so it must be "
                f"({size}, {size})."
            )
        allowed = self._embedded.support
        rule = "a stay ends with a move to another state; durations says how long it lasts"
        require(~(allowed & np.eye(size, dtype=bool)), self.embedded, "embedded", rule)
        if is_traced(allowed):
            raw = jnp.where(jnp.diagonal(allowed).any(), jnp.nan, self._embedded.raw)
            self._embedded = replace(self._embedded, raw=raw)
        self._longest = None
        if not _allows(durations, _ENDLESS):
            self._longest = bisect.bisect(
                range(_ENDLESS), False, key=lambda count: not _allows(durations, count)
            )

    @property
    def embedded(self) -> Float[Array, "K K"]:
        return self._embedded.value

    @property
    def num_states(self) -> int:
        return self._embedded.shape[-1]

    @entry_point
    def mean_stays(self) -> Float[Array, " K"]:
        """The expected length of a stay in each state.

        Returns:
            Shape (K,), in steps.

        >>> from jaxhmm import emissions
        >>> print(SemiMarkov([[0, 1], [1, 0]], emissions.Poisson([4.0, 9.0])).mean_stays().round(3))
        [ 5. 10.]
        """
        return precision.in_float64(compiled(_mean_stays, "least"), self.durations)

    @entry_point
    def stay_probabilities(self, longest: int) -> Float[Array, "K longest"]:
        """The law of the length of a stay.

        Args:
            longest: the last length to give.

        Returns:
            Shape (K, longest). Column d is the probability of d + 1 steps.

        Raises:
            ValueError: unless `longest` is a positive whole number.
        """
        check_whole(longest, "longest", 1)
        return precision.in_float64(_masses, self, int(longest))

    @entry_point
    def stationary_distribution(self) -> Float[Array, " K"]:
        """The share of a long run that is spent in each state.

        Returns:
            Shape (K,). It is NaN if `embedded` has several stationary laws.
        """
        return precision.in_float64(compiled(_shares, "least"), self)

    def log_matrices(self, inputs: Float[Array, "F T"]) -> Float[Array, "K K T"]:
        raise ValueError(
            "A semi-Markov chain has no matrix for a step, since its moves depend on the length of "
            "the stay. See its embedded and stay_probabilities."
        )

    def statistics(self, counts: AbstractStructure, inputs: Inputs) -> tuple[Array, PyTree]:
        counts = cast(Stays, counts)
        ages, weights = counts.hazard.shape[-1], (counts.hazard[:1], counts.survival[:1])

        def hazards(log_masses: Float[Array, "K N"]) -> tuple[Array, Array]:
            return log_hazards(log_masses[None], self._log_tails(log_masses)[None], ages)[:2]

        if self._longest is None:
            # The last stay is censored, so its length may lie anywhere in an endless tail.
            def terms(durations: AbstractEmission) -> Array:
                return jnp.stack(hazards(replace(self, durations=durations)._log_masses(ages)))

            own = numerical.derivatives(self.durations, terms, jnp.stack(weights))
        else:
            # By Fisher's identity, these are the expected numbers of stays of each length.
            (lengths,) = jax.vjp(hazards, self._log_masses(ages))[1](weights)
            x = jnp.arange(self._longest, dtype=lengths.dtype)[None]
            own = self.durations.statistics(x, lengths[:, : self._longest].clip(0))
        return counts.moves.matrix, own

    def m_step(self, statistics: tuple, frozen: frozenset[str] = frozenset()) -> Self:
        (moves, own), frozen = statistics, within(frozen, "durations")
        if self._longest is None:
            durations = numerical.newton_step(self.durations, own, frozen)
        else:
            durations = self.durations.m_step(own, frozen)
        return replace(self, _embedded=laws_from_counts(self._embedded, moves), durations=durations)

    def condition(self, inputs: Rows) -> float:
        return 0.0

    @property
    def _varies(self) -> bool:
        return False

    @property
    def _input_name(self) -> None:
        return None

    @property
    def _has_zeros(self) -> bool:
        forbidden = ~self._embedded.support & ~np.eye(self.num_states, dtype=bool)
        return bool(forbidden.any()) or has_zeros(self.durations)

    def _read(self, columns: Columns, inputs: Inputs) -> Inputs:
        return columns.get("ages")

    def _stay_lengths(self) -> StayLengths:
        if self._longest is not None:
            return StayLengths(self._longest, self._longest)
        if is_traced(self.durations) or type(self.durations).moments is AbstractEmission.moments:
            return StayLengths(None, math.inf)
        with jax.core.eval_context():
            mean, variance = np.asarray(compiled(_moments, "least")(self.durations), float)
        # So far out, the tail of a Poisson or a negative binomial law is near rounding.
        spread = (7 if float_dtype() == np.float32 else 10) * (
            variance**0.5 + variance / (mean + 1)
        )
        return StayLengths(float(np.nan_to_num(mean + spread).max().clip(1, 2**31)), math.inf)

    def _structure(self, inputs: Inputs, stationary: bool = False) -> Stays:
        ages = 1 if inputs is None else inputs.shape[1]
        masses = [self._log_masses(ages)]
        tails = [self._log_tails(masses[0])]
        if stationary:
            # What is left of a stay in progress has the law P(X ≥ x) / (E X + 1).
            masses.append(tails[0][:, :-1] - jnp.log(_mean_stays(self.durations))[:, None])
            tails.append(self._log_tails(masses[1]))
        moves = jnp.where(jnp.isnan(masses[0][:, :1]), jnp.nan, self._embedded.log_value)
        return Stays(Dense(moves), *log_hazards(jnp.stack(masses), jnp.stack(tails), ages))

    def _log_stationary(self, inputs: Inputs) -> Float[Array, "K 1"]:
        return safe_log(_shares(self))[:, None]

    def _sample(
        self, key: PRNGKeyArray, first: AnyArray, steps: int, inputs: Rows | None, stationary: bool
    ) -> Int[Array, " T"]:
        # There are at most as many stays as steps.
        (order_key, length_key), size = jax.random.split(key), bucket(steps)
        order = sample_states(order_key, first, self.embedded, size)
        return trim_rows(_repeated(self, length_key, order, stationary), steps)

    def _laws(self) -> Probabilities:
        return self._embedded

    def _reordered(self, order: Int[np.ndarray, " K"]) -> Self:
        return replace(self, durations=self.durations.reorder(order))

    def _log_masses(self, ages: int) -> Float[Array, "K N"]:
        """log P(X = x), as far as the tails for so many ages need."""
        size = REACH * rounded(ages) if self._longest is None else self._longest
        logs = self.durations.log_density(jnp.arange(size, dtype=float)[None]).astype(float)
        return jnp.pad(logs, [(0, 0), (0, max(ages - size, 0))], constant_values=-np.inf)

    def _log_tails(self, log_masses: Float[Array, "K N"]) -> Float[Array, "K N+1"]:
        return log_tails(log_masses, whole=self._longest is not None)


def _allows(durations: AbstractEmission, value: float) -> bool:
    with jax.core.eval_context():
        return all(valid.all() for valid, _ in durations.rules(np.array([[float(value)]])))


def _is_count(durations: AbstractEmission) -> bool:
    return durations.event_shape == () and _allows(durations, 0) and not _allows(durations, 0.5)


def _moments(durations: AbstractEmission) -> Float[Array, "2 K"]:
    return jnp.stack(durations.moments()).reshape(2, -1)


def _mean_stays(durations: AbstractEmission) -> Float[Array, " K"]:
    return 1 + _moments(durations)[0]


def _shares(transition: SemiMarkov) -> Float[Array, " K"]:
    steps = stationary_distribution(transition.embedded) * _mean_stays(transition.durations)
    return steps / jnp.sum(steps)


@compiled
def _masses(transition: SemiMarkov, longest: int) -> Float[Array, "K longest"]:
    return jnp.exp(transition._log_masses(longest)[:, :longest])


@compiled
def _repeated(
    transition: SemiMarkov, key: PRNGKeyArray, order: Int[Array, " T"], stationary: bool
) -> Int[Array, " T"]:
    """The states of successive stays, each repeated for a length that is drawn."""
    (key, first_key), size = jax.random.split(key), len(order)
    lengths = 1 + transition.durations.sample(key, order).clip(0, size).astype(np.int32)
    if stationary:
        ages = jnp.arange(size, dtype=float)[None]
        lasting = jnp.cumsum(transition._structure(ages, True).survival[1, order[0], 0])
        left = jnp.sum(lasting > -jax.random.exponential(first_key), dtype=np.int32)
        lengths = lengths.at[0].set(1 + left)

    def add(end: Int[Array, ""], length: Int[Array, ""]) -> tuple[Array, Array]:
        # A sum that stops at the last step cannot overflow.
        return (end := jnp.minimum(end + length, size)), end

    ends = jax.lax.scan(add, jnp.int32(0), lengths)[1]
    return order[jnp.cumsum(jnp.zeros_like(order).at[ends].add(1, mode="drop"))]
