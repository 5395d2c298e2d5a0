"""Emissions from a finite alphabet."""

from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from jaxhmm.core.densities import is_count
from jaxhmm.core.linalg import einsum
from jaxhmm.core.parameters import Probabilities
from jaxhmm.core.records import replace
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
from jaxhmm.emissions.entrywise import SMALL_BLOCK, Entries

# Comparing with every symbol vectorises, and beats gathers and scatters up to these sizes.
_FEW_TO_SELECT, _FEW_TO_COUNT = 16, 4
_MOST_SYMBOLS = 10**6


class Categorical(AbstractEmission):
    """P(y = v | state k) = probs[k, v], for symbols v = 0, ..., V - 1. The cost is O(K) a step.

    Args:
        probs: shape (K, V). Its zeros stay zero under any fitting.

    Raises:
        ValueError: if `probs` is not a matrix whose rows are probabilities that sum to 1.

    >>> Categorical([[0.5, 0.5], [0.0, 1.0]])
    Categorical
      probs: 0.5  0.5
             0    1
    """

    _probs: Probabilities

    def __init__(self, probs: Numbers) -> None:
        self._probs = Probabilities(probs, "probs")
        if len(self._probs.shape) != 2:
            raise ValueError(f"probs must have shape (K, V), but has shape {self._probs.shape}.")

    @property
    def probs(self) -> Float[Array, "K V"]:
        return self._probs.value

    @property
    def num_states(self) -> int:
        return self._probs.shape[0]

    @property
    def num_symbols(self) -> int:
        return self._probs.shape[1]

    @property
    def event_shape(self) -> tuple[int, ...]:
        return ()

    @property
    def reads_inputs(self) -> bool:
        return False

    def log_density(self, y: Block, inputs: Inputs = None) -> Float[Array, "K T"]:
        table, otherwise = self._probs.log_value, jnp.where(jnp.isnan(y), 0, jnp.nan * y)
        if self.num_symbols > _FEW_TO_SELECT:
            chosen = table.at[:, self._codes(y)].get(mode="promise_in_bounds")
            return jnp.where(self._supports(y), chosen, otherwise)
        for symbol in range(self.num_symbols):
            otherwise = jnp.where(y == symbol, table[:, symbol, None], otherwise)
        return otherwise

    def rules(self, y: Float[np.ndarray, "N D"]) -> Rules:
        rule = f"it must be a whole number from 0 to {self.num_symbols - 1}, or NaN if missing"
        return [(np.asarray(self._supports(y.astype(np.float64))), rule)]

    def sample(self, key: PRNGKeyArray, states: States, inputs: InputRows = None) -> Array:
        return jax.lax.map(
            lambda x: jax.random.categorical(x[0], self._probs.log_value[x[1]], mode="high"),
            (jax.random.split(key, len(states)), states),
            batch_size=max(2**20 // self.num_symbols, 1),
        )

    def cdf(self, y: Block, inputs: Inputs = None) -> tuple[PerColumn, PerColumn]:
        upto = jnp.pad(jnp.cumsum(self.probs, 1), ((0, 0), (1, 0)))
        return upto[:, None, self._codes(y)], upto[:, None, self._codes(y) + 1]

    def moments(self, inputs: Inputs = None) -> tuple[PerColumn, PerColumn]:
        symbols, probs = jnp.arange(self.num_symbols)[None, None], self.probs[:, None]
        mean = jnp.sum(probs * symbols, -1, keepdims=True)
        return mean, jnp.sum(probs * (symbols - mean) ** 2, -1, keepdims=True)

    def statistics(self, y: Block, weights: Weights, inputs: Inputs = None) -> Float[Array, "K V"]:
        if self.num_symbols <= _FEW_TO_COUNT or self.num_symbols * y.size <= SMALL_BLOCK:
            symbols = jnp.arange(self.num_symbols, dtype=y.dtype)[:, None]
            return einsum("kt,vt->kv", weights, (y == symbols).astype(weights.dtype))
        # A missing step goes to a symbol beyond the alphabet, and is dropped.
        codes = jnp.where(self._supports(y), y, self.num_symbols)[0].astype(jnp.int32)
        return jax.ops.segment_sum(weights.T, codes, self.num_symbols).T

    def m_step(self, statistics: Float[Array, "K V"], frozen: Frozen = frozenset()) -> Self:
        return replace(self, _probs=self._probs.from_counts(statistics))

    def condition(self, y: Rows, inputs: Rows | None) -> float:
        return 1.0

    def imaginary(self, sample: Imaginary) -> Imaginary:
        symbols = np.arange(self.num_symbols, dtype=float)
        return sample.showing(symbols[None], np.ones(len(symbols)))

    def embed(self, y: Float[np.ndarray, "N D"]) -> Float[np.ndarray, "N E"]:
        # Random directions keep a large alphabet's symbols about equally far apart.
        size = self.num_symbols
        points = np.eye(size) if size <= 16 else np.random.default_rng(0).normal(size=(size, 16))
        return np.where(np.isnan(y), np.nan, points[np.nan_to_num(y[:, 0]).astype(int)])

    def sort_keys(self) -> Float[np.ndarray, "K 1"]:
        return np.asarray(self.probs) @ np.arange(self.num_symbols)[:, None]

    @classmethod
    def template(
        cls, y: HostRows, num_states: int, inputs: HostRows | None, num_symbols: int | None = None
    ) -> Self:
        size = num_symbols or np.fmax.reduce(y, None, initial=0, where=y < np.inf).item() // 1 + 1
        if size > _MOST_SYMBOLS:
            raise ValueError(
                f"The symbols run up to {size - 1:.0f}, but an alphabet holds {_MOST_SYMBOLS} at "
                "most. Turn them into codes with jaxhmm.Labels."
            )
        return cls(np.full((num_states, int(size)), 1 / size))

    def _supports(self, y: Entries) -> Bool[Entries, "..."]:
        return is_count(y) & (y < self.num_symbols)

    def _codes(self, y: Block) -> Int[Array, " T"]:
        return jnp.where(self._supports(y), y, 0)[0].astype(jnp.int32)
