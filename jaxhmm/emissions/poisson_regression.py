"""Counts whose log rates are linear in inputs."""

from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from jaxhmm.core import densities
from jaxhmm.core.basis import Basis
from jaxhmm.core.draws import draw_poisson
from jaxhmm.core.linalg import einsum
from jaxhmm.core.records import replace
from jaxhmm.core.types import Numbers
from jaxhmm.emissions import numerical
from jaxhmm.emissions.base import (
    AbstractEmission,
    Block,
    Frozen,
    HostRows,
    InputRows,
    Inputs,
    PerColumn,
    Rows,
    Rules,
    States,
    Sums,
    Units,
    Weights,
)
from jaxhmm.emissions.entrywise import multiply, sum_columns, under_ones
from jaxhmm.emissions.parameters import per_state, pooled
from jaxhmm.emissions.poisson import COUNT, poisson_cdf
from jaxhmm.emissions.regression import largest_effects, read_coefficients, require_inputs
from jaxhmm.runtime.precision import condition_number, magnitudes, stored
from jaxhmm.runtime.programs import compiled


class PoissonRegression(AbstractEmission):
    """y_t ~ Poisson(exp(intercept[k] + coefficients[k] @ inputs_t)), at O(KDF) a step.

    Args:
        intercept: shape (K,) or (K, D), for independent columns.
        coefficients: shape (K, F) or (K, D, F).

    Raises:
        ValueError: if an entry is not finite, or a shape does not fit.

    >>> counts = PoissonRegression([0.0, np.log(10)], [[np.log(2)], [0.0]])
    >>> print(np.round(counts.moments(np.array([[0.0, 1.0]]))[0][:, 0], 3))
    [[ 1.  2.]
     [10. 10.]]
    """

    intercept: Float[Array, "K *event"]
    coefficients: Float[Array, "K *event F"]

    def __init__(self, intercept: Numbers, coefficients: Numbers) -> None:
        intercept = per_state(intercept, "intercept")
        # An intercept that is no plausible log rate cancels against covariates that are far from 0.
        condition = 50 * condition_number(intercept, 1)
        self.intercept = stored(intercept, condition)
        self.coefficients = stored(read_coefficients(coefficients, intercept.shape), condition)

    @property
    def num_states(self) -> int:
        return self.intercept.shape[0]

    @property
    def event_shape(self) -> tuple[int, ...]:
        return self.intercept.shape[1:]

    def log_density(self, y: Block, inputs: Inputs = None) -> Float[Array, "K T"]:
        seen, y = ~jnp.isnan(y[None]), jnp.nan_to_num(y[None], posinf=-1)
        # Where y is missing the inputs may be anything, even enough to overflow.
        terms = densities.poisson_log(y, jnp.where(seen, self._log_rates(inputs), 0))
        return sum_columns(jnp.where(seen, terms, 0) + jnp.where(densities.is_count(y), 0, jnp.nan))

    def rules(self, y: Float[np.ndarray, "N D"]) -> Rules:
        valid = np.asarray(densities.is_count(y.astype(np.float64)))
        return [(valid, f"it must be {COUNT}; mark a missing entry with NaN")]

    @compiled
    def sample(self, key: PRNGKeyArray, states: States, inputs: InputRows = None) -> Array:
        rates = self.moments(None if inputs is None else inputs.T)[0]
        counts = draw_poisson(key, rates[states, :, jnp.arange(len(states))])
        return counts.reshape(len(states), *self.event_shape)

    def cdf(self, y: Block, inputs: Inputs = None) -> tuple[PerColumn, PerColumn]:
        return poisson_cdf(y, self.moments(inputs)[0])

    def moments(self, inputs: Inputs = None) -> tuple[PerColumn, PerColumn]:
        rates = jnp.exp(self._log_rates(inputs))
        return rates, rates

    def statistics(self, y: Block, weights: Weights, inputs: Inputs = None) -> Sums:
        # The derivatives that `numerical.newton_change` takes, for each state and column.
        x, weights = under_ones(require_inputs(inputs, self.coefficients)), weights[:, None]
        counted = ~jnp.isnan(y[None]) & (weights > 0)
        rates = jnp.where(counted, self.moments(inputs)[0], 0)
        gaps = jnp.where(counted, y[None] - rates, 0)
        return (
            einsum("kdt,ft->kdf", weights * gaps, x),
            -einsum("kdt,fgt->kdfg", weights * rates, x[:, None] * x[None]),
            einsum("kdt,ft->kdf", weights * gaps * gaps, x * x),
        )

    def m_step(self, statistics: Sums, frozen: Frozen = frozenset()) -> Self:
        names = ["intercept"] + ["coefficients"] * self.coefficients.shape[-1]
        free = np.array([name not in frozen for name in names])
        change = jax.vmap(jax.vmap(lambda one: numerical.newton_change(one, free)))(statistics)
        change = change.reshape(*self.intercept.shape, -1)
        intercept = self.intercept + change[..., 0]
        coefficients = self.coefficients + change[..., 1:]
        return replace(self, intercept=intercept, coefficients=coefficients)

    def condition(self, y: Rows, inputs: Rows | None) -> float:
        size = abs(np.asarray(self.intercept)) + largest_effects(self.coefficients, inputs)
        return condition_number(size, 1) * float(magnitudes(y).max(initial=1)) ** 0.5

    def rebased(self, basis: Basis) -> Self:
        intercept = self.intercept + basis.shift(self.coefficients)
        return replace(self, intercept=intercept, coefficients=basis.slopes(self.coefficients))

    def embed(self, y: Float[np.ndarray, "N D"]) -> Float[np.ndarray, "N D"]:
        return np.sqrt(y)

    def units(self, spread: Float[np.ndarray, " F"]) -> Units:
        return {"coefficients": 1 / spread}

    @classmethod
    def template(cls, y: HostRows, num_states: int, inputs: HostRows | None) -> Self:
        intercept = np.log(np.maximum(pooled(y, num_states)[0], 1e-3))
        return cls(intercept, np.zeros((*intercept.shape, require_inputs(inputs)[0].size)))

    def _log_rates(self, inputs: Inputs) -> PerColumn:
        slopes = self.coefficients.reshape(self.num_states, -1, self.coefficients.shape[-1])
        effects = multiply(slopes, require_inputs(inputs, self.coefficients)[None])
        return self.intercept.reshape(self.num_states, -1, 1) + effects
