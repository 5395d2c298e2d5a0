"""A chain in continuous time, seen at any times."""

import functools
import math
from collections.abc import Callable, Iterable
from typing import ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from jaxhmm.chain import elimination, sample_states
from jaxhmm.core.checks import check_whole, finite_array, require
from jaxhmm.core.covariates import read_columns, read_origin
from jaxhmm.core.logspace import finite_or_zero, safe_log
from jaxhmm.core.parameters import Anchor
from jaxhmm.core.records import replace
from jaxhmm.core.times import as_times, check_unit, in_unit, typical_gap
from jaxhmm.core.types import Numbers
from jaxhmm.emissions.entrywise import under_ones
from jaxhmm.hmm.logits import AbstractLogLinear
from jaxhmm.hmm.transitions import scoring
from jaxhmm.hmm.transitions.base import AbstractTransition, Inputs, Rows
from jaxhmm.hmm.transitions.gap_weights import SEEN, UNWATCHED, log_weights
from jaxhmm.hmm.transitions.rates import Effects, Rates, with_diagonal
from jaxhmm.runtime import precision
from jaxhmm.runtime.arrays import AnyArray, is_traced, known, namespace, to_jax
from jaxhmm.runtime.buckets import bucket, pad_rows, trim_rows
from jaxhmm.runtime.programs import compiled
from jaxhmm.runtime.settings import entry_point
from jaxhmm.trellis.kernels.potentials import Columns
from jaxhmm.trellis.kernels.structures import AbstractStructure
from jaxhmm.trellis.model import Zeros


class ContinuousTime(AbstractLogLinear, AbstractTransition):
    """Jumps from i to j at the rate Q[i, j], so that a gap Δt has the matrix exp(QΔt).

    The HMM's methods then take `times=`. With covariates, the gap into step t has the rates
    Q[i, j] · exp(coefficients[i, j] · (inputs_t - origin)). A step costs O(K²), or with covariates
    O(K³), and as much again for each doubling of a gap beyond 16 mean stays.

    Args:
        rates: Q, of shape (K, K). Its rows sum to 0, or its whole diagonal may be left at 0. Its
            other zeros stay zero in any fit.
        coefficients: shape (K, K, F), or (K, K) for one input: the log hazard ratios.
        exact: the states whose entry is always seen, and to the instant, as a death is. A step that
            enters one counts with its density, so the log-likelihood depends on the unit of time.
        unit: what the rates are per, if the times are dates: "years" of 365.25 days, "months" of a
            twelfth of that, "weeks", "days", "hours", "minutes", "seconds", "milliseconds",
            "microseconds" or "nanoseconds".
        columns, origin: as for `Logistic`.

    Raises:
        ValueError: if the shapes disagree, a rate is negative, or a row does not sum to 0.

    >>> decay = ContinuousTime([[-np.log(2), np.log(2)], [0, 0]])
    >>> [round(p, 3) for p in decay.matrices(3.0)[0].tolist()]
    [0.125, 0.875]
    """

    _rates: Rates
    _coefficients: Effects | None
    exact: tuple[int, ...] = eqx.field(static=True)
    unit: str | None = eqx.field(static=True)
    columns: tuple[int, ...] | None = eqx.field(static=True)
    _origin: Anchor | None
    _final: bool = eqx.field(static=True)  # whether the exact states are known to be absorbing
    _BASELINE: ClassVar[str] = "rates"

    def __init__(
        self,
        rates: Numbers,
        coefficients: Numbers | None = None,
        exact: Iterable[int] | int = (),
        unit: str | None = None,
        columns: Iterable[int] | None = None,
        origin: Numbers | None = None,
    ) -> None:
        check_unit(unit)
        self._rates, self.unit, self.columns = Rates(rates, "rates"), unit, read_columns(columns)
        size, states = len(self._rates.raw), np.ravel(np.array(exact, object)).tolist()
        if not all(isinstance(k, int | np.integer) and 0 <= k < size for k in states):
            raise ValueError(f"exact is {exact!r}, but it must list states from 0 to {size - 1}.")
        self.exact = tuple(sorted(set(map(int, states))))
        self._final = not (is_traced(self._rates) or self._rates.support[list(self.exact)].any())
        self._coefficients = self._origin = None
        if coefficients is not None:
            slopes = finite_array(coefficients, "coefficients")
            slopes = slopes[..., None] if slopes.ndim == 2 else slopes
            if slopes.shape[:-1] != (size, size):
                raise ValueError(
                    f"coefficients has shape {slopes.shape}, but it must be ({size}, {size}, F)."
                )
            self._coefficients = Effects(slopes, self._rates.allowed)
            self._origin = read_origin(origin, slopes)
        elif columns is not None or origin is not None:
            raise ValueError("columns and origin describe covariates, so coefficients is needed.")

    @property
    def rates(self) -> Float[Array, "K K"]:
        return self._rates.value

    @property
    def coefficients(self) -> Float[Array, "K K F"] | None:
        return None if self._coefficients is None else self._coefficients.value

    @property
    def hazard_ratios(self) -> Float[Array, "K K F"]:
        """The factor on each rate for a unit more of each covariate: exp(coefficients)."""
        if self._coefficients is None:
            raise ValueError("The rates depend on no covariates, so they have no hazard ratios.")
        return jnp.exp(self._coefficients.value)

    @entry_point
    def matrices(self, gaps: Numbers, inputs: Numbers | None = None) -> Float[Array, "*T K K"]:  # pyright: ignore[reportIncompatibleMethodOverride]
        """exp(QΔt): the law of the state after each gap, given the state before it.

        Args:
            gaps: one gap, or shape (T,). They may be durations of pandas or NumPy.
            inputs: if the rates depend on covariates, shape (F,) for all the gaps, or (T, F).

        Returns:
            Shape (K, K), or (T, K, K).

        Raises:
            ValueError: if a gap is negative or not finite, or `inputs` are needed and missing.
        """
        gaps = finite_array(in_unit(as_times(gaps, "gaps"), self.unit, "gaps"), "gaps")
        require(gaps >= 0, gaps, "gaps", "it cannot be negative")
        covariates, xp = self._covariates(inputs), namespace(gaps, inputs)
        if gaps.ndim > 1 or (gaps.ndim and covariates.shape[:-1] not in ((), gaps.shape)):
            raise ValueError(
                f"gaps has shape {gaps.shape} and inputs {covariates.shape}, but they must be () "
                "or (T,), and (F,) or (T, F)."
            )
        shape = np.broadcast_shapes(gaps.shape, covariates.shape[:-1])
        parts = gaps[..., None], np.full(1, UNWATCHED), covariates
        rows = xp.concatenate([xp.broadcast_to(x, (*shape, x.shape[-1])) for x in parts], -1)
        matrices = self._matrices_for(rows.size // rows.shape[-1], rows.reshape(-1, rows.shape[-1]))
        return to_jax(known(matrices).reshape(*shape, self.num_states, self.num_states))

    @entry_point
    def rates_at(self, inputs: Numbers | None = None) -> Float[Array, "*T K K"]:
        """Q at some values of the covariates.

        Args:
            inputs: shape (F,) or (T, F).

        Returns:
            Shape (K, K) or (T, K, K).

        Raises:
            ValueError: if `inputs` are needed and missing.
        """
        return precision.in_float64(_rates_at, self, self._covariates(inputs))

    @entry_point
    def mean_stays(self, inputs: Numbers | None = None) -> Float[Array, "*T K"]:
        """The expected length of a stay in each state, -1 / Q[k, k].

        Args:
            inputs: as for `rates_at`.

        Returns:
            Shape (K,) or (T, K), in the unit of the rates. It is infinite for an absorbing state.

        Raises:
            ValueError: if `inputs` are needed and missing.

        >>> ContinuousTime([[-0.5, 0.5], [0, 0]]).mean_stays().tolist()
        [2.0, inf]
        """
        return precision.in_float64(_mean_stays, self, self._covariates(inputs))

    @entry_point
    def stationary_distribution(self, inputs: Numbers | None = None) -> Float[Array, "*T K"]:
        """The law π with πQ = 0: the share of a long time that is spent in each state.

        Args:
            inputs: as for `rates_at`.

        Returns:
            Shape (K,) or (T, K). It is NaN if there are several such laws.

        Raises:
            ValueError: if `inputs` are needed and missing.

        >>> ContinuousTime([[-1, 1], [3, -3]]).stationary_distribution().tolist()
        [0.75, 0.25]
        """
        return precision.in_float64(
            compiled(_by_row), _stationary_laws, self, self._covariates(inputs)
        )

    def stationary_distributions(self, inputs: Numbers) -> Float[Array, "T K"]:
        rows = finite_array(inputs, "inputs")
        return self.stationary_distribution(rows.reshape(len(rows), -1))

    @entry_point
    def sample_jumps(
        self, key: PRNGKeyArray, state: int, num_jumps: int, inputs: Numbers | None = None
    ) -> tuple[Float[Array, " N"], Int[Array, " N"]]:
        """A whole path from time 0, with the instant of every jump, such as a time of death.

        Args:
            key: the source of randomness.
            state: the one at time 0.
            num_jumps: N.
            inputs: if the rates depend on covariates, shape (F,).

        Returns:
            The times of the jumps, and the states that they lead to: each of shape (N,). After an
            absorbing state the times are infinite.

        Raises:
            ValueError: if `state` is not one of the chain's, or `inputs` are needed and missing.
        """
        check_whole(num_jumps, "num_jumps", 0)
        first = np.arange(self.num_states) == state
        require(first.any(), np.asarray(0) + state, "state", f"there are {self.num_states} states")
        rates, keys = self.rates_at(inputs), jax.random.split(key)
        leaving, same = -jnp.diagonal(rates)[:, None], np.eye(self.num_states)
        embedded = jnp.where(leaving > 0, rates * (1 - same) / leaving, same)
        states = sample_states(keys[0], first.astype(float), embedded, num_jumps + 1)
        waits = jax.random.exponential(keys[1], (num_jumps,)) / abs(leaving[states[:-1], 0])
        return jnp.cumsum(waits), states[1:]

    def log_matrices(self, inputs: Float[Array, "F T"]) -> Float[Array, "K K T"]:
        """The weights of the moves into each step. Row 0 of `inputs` is the gap before it.

        Args:
            inputs: shape (2 + F, T). Row 1 is 0 unless exact states are watched, and any covariates
                follow.

        Returns:
            Shape (K, K, T).
        """
        return self._log_weights(self._log_rates(inputs[2:]), inputs)

    def statistics(self, counts: AbstractStructure, inputs: Inputs) -> scoring.Statistics:
        assert inputs is not None
        return scoring.statistics(
            self._log_weights,
            self._log_rates(inputs[2:]),
            under_ones(self._regressors(inputs[2:])),
            counts.dense(0),
            inputs[:2],
        )

    def m_step(self, statistics: scoring.Statistics, frozen: frozenset[str] = frozenset()) -> Self:
        slopes, levels = self._coefficients, self._rates.log_value[..., None]
        names = ["rates"] + ["coefficients"] * (0 if slopes is None else slopes.shape[-1])
        free = self._rates.support[..., None] & np.array([[[x not in frozen for x in names]]])
        change = scoring.step(self._log_weights, levels, statistics, free, SEEN)
        new = replace(self, _rates=replace(self._rates, raw=self._rates.raw + change[..., 0]))
        if slopes is None:
            return new
        return replace(new, _coefficients=replace(slopes, raw=slopes.raw + change[..., 1:]))

    @property
    def _input_name(self) -> str | None:
        return None if self._coefficients is None else "inputs"

    @property
    def _has_zeros(self) -> bool:
        return bool(self.exact) or not self._rates.support[_moving(self.num_states)].all()

    @property
    def _can_start(self) -> bool:
        return True

    @property
    def _timed(self) -> Self:
        return self

    def _zeros(self) -> Zeros:
        # The matrices come as logarithms, and short gaps leave little of them in plain numbers.
        return Zeros(present=True, underflow=True)

    def _read(self, columns: Columns, inputs: Inputs) -> Inputs:
        return columns["gaps"] if inputs is None else jnp.concatenate([columns["gaps"], inputs])

    def _log_stationary(self, inputs: Inputs) -> Float[Array, "K #T"]:
        assert inputs is not None
        return safe_log(_stationary_laws(self._log_rates(inputs[2:])))

    @property
    def _fits_start(self) -> bool:
        return True

    def _with_start(
        self, statistics: scoring.Statistics, first: Float[Array, "K T"], inputs: Inputs
    ) -> scoring.Statistics:
        assert inputs is not None
        x = under_ones(self._regressors(inputs[2:]))
        if self._coefficients is None:
            # One column for each state holds all that the first steps say.
            first, x = jnp.diag(first.sum(1)), jnp.ones((1, len(first)))
        log_rates = jnp.broadcast_to(self._log_rates(inputs[2:]), (len(first), *first.shape))
        sums = scoring.by_step(lambda logs: safe_log(_stationary_laws(logs)), log_rates, x, first)
        gradients, information = map(jnp.add, sums, statistics[:2])
        return statistics._replace(gradients=gradients, information=information)

    def _matrices_for(self, num_steps: int, inputs: Rows | None) -> Float[AnyArray, "T K K"]:
        assert inputs is not None
        size = num_steps if is_traced(self, inputs) else bucket(num_steps, 16)
        padded = pad_rows(inputs, size, inputs.dtype)
        return trim_rows(
            precision.in_float64(AbstractTransition._matrices, self, padded), num_steps
        )

    def _free_rows(self) -> Bool[np.ndarray, " K"]:
        return np.asarray(self._rates.support.any(1))

    def _started(self, stay: float, data: dict[str, np.ndarray]) -> Self:
        gaps, support = data["gaps"][:, 0], self._rates.support
        leaving = -np.log(max(stay, 0.3)) / typical_gap(gaps)
        logs = np.log(leaving / support.sum(1, keepdims=True).clip(1))
        return replace(self, _rates=replace(self._rates, raw=np.where(support, logs, 0)))

    def _reordered(self, order: Int[np.ndarray, " K"]) -> Self:
        return jax.tree.map(
            lambda x: np.asarray(x)[np.ix_(order, order)] if x.ndim > 1 else x, self
        )

    def _covariates(self, inputs: Numbers | None) -> Float[AnyArray, "*T F"]:
        if inputs is None and self._coefficients is not None:
            raise ValueError("The rates depend on covariates, so inputs= is needed.")
        values = finite_array([] if inputs is None else inputs, "inputs")
        if values.ndim > 2:
            raise ValueError(f"inputs has shape {values.shape}, but it must be (F,) or (T, F).")
        return values.reshape(-1) if values.ndim == 0 else values

    def _log_rates(self, inputs: Float[Array, "F T"]) -> Float[Array, "K K #T"]:
        logs = self._rates.log_value[..., None]
        return logs if self._coefficients is None else logs + self._effects(inputs)

    @property
    def _log_weights(self) -> scoring.LogWeights:
        return functools.partial(log_weights, self.exact, self._final)


def _moving(size: int) -> np.ndarray:
    return ~np.eye(size, dtype=bool)


def _by_row(function: Callable, chain: ContinuousTime, inputs: Float[AnyArray, "*T F"]) -> Array:
    """A function of log rates with time last, for each row of the `inputs`."""
    shape = inputs.shape[:-1]
    rows = jnp.asarray(inputs, float).reshape(math.prod(shape), inputs.shape[-1])
    values = jnp.moveaxis(function(chain._log_rates(rows.T)), -1, 0)
    return jnp.broadcast_to(values, (len(rows), *values.shape[1:])).reshape(
        *shape, *values.shape[1:]
    )


@compiled
def _rates_at(chain: ContinuousTime, inputs: Float[AnyArray, "*T F"]) -> Float[Array, "*T K K"]:
    return jnp.asarray(with_diagonal(_by_row(jnp.exp, chain, inputs)))


@compiled
def _mean_stays(chain: ContinuousTime, inputs: Float[AnyArray, "*T F"]) -> Float[Array, "*T K"]:
    leaving = -jnp.diagonal(_rates_at(chain, inputs), axis1=-2, axis2=-1)
    return jnp.where(leaving == 0, np.inf, 1 / jnp.where(leaving == 0, 1, leaving))


def _stationary_laws(log_rates: Float[Array, "K K T"]) -> Float[Array, "K T"]:
    # Elimination reads only the rates off the diagonal, in any unit.
    fastest = jnp.max(jax.lax.stop_gradient(log_rates), (0, 1), keepdims=True)
    rates = jnp.exp(log_rates - finite_or_zero(fastest))
    return jax.vmap(elimination.stationary_distribution, -1, -1)(rates)
