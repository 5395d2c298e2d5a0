"""Counts whose log rates are linear in inputs."""

from typing import Self

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from jaxhmm.core.basis import Basis
from jaxhmm.core.draws import draw_poisson
from jaxhmm.core.parameters import Anchor, Plain, Positive
from jaxhmm.core.records import assemble, replace
from jaxhmm.core.types import Numbers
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
    Units,
    Weights,
)
from jaxhmm.emissions.glm import GLM
from jaxhmm.emissions.parameters import per_state, pooled
from jaxhmm.emissions.poisson import Poisson
from jaxhmm.emissions.regression import largest_effects, read_coefficients, require_inputs
from jaxhmm.runtime.precision import condition_number, magnitudes, stored
from jaxhmm.runtime.programs import compiled


class PoissonRegression(AbstractEmission):
    """y_t ~ Poisson(exp(intercept[k] + coefficients[k] @ inputs_t)), at O(KDF) a step.

    It is a `GLM` of `Poisson` whose intercept is given as a logarithm.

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
        return self._glm.log_density(y, inputs)

    def rules(self, y: Float[np.ndarray, "N D"]) -> Rules:
        return self._glm.rules(y)

    @compiled
    def sample(self, key: PRNGKeyArray, states: States, inputs: InputRows = None) -> Array:
        rates = self.moments(None if inputs is None else inputs.T)[0]
        counts = draw_poisson(key, rates[states, :, jnp.arange(len(states))])
        return counts.reshape(len(states), *self.event_shape)

    def cdf(self, y: Block, inputs: Inputs = None) -> tuple[PerColumn, PerColumn]:
        return self._glm.cdf(y, inputs)

    def moments(self, inputs: Inputs = None) -> tuple[PerColumn, PerColumn]:
        return self._glm.moments(inputs)

    def statistics(self, y: Block, weights: Weights, inputs: Inputs = None) -> PyTree:
        return self._glm.statistics(y, weights, inputs)

    def m_step(self, statistics: PyTree, frozen: Frozen = frozenset()) -> Self:
        new = replace(self._glm, intercept="intercept" not in frozen).m_step(statistics, frozen)
        return replace(self, intercept=new._parts[0].raw, coefficients=new.coefficients)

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

    @property
    def _glm(self) -> GLM:
        base = assemble(Poisson, _rate=assemble(Positive, raw=self.intercept))
        origin = Anchor(np.zeros(self.coefficients.shape[-1], self.coefficients.dtype))
        options = {"columns": None, "exposure": None, "_origin": origin, "intercept": True}
        return assemble(
            GLM, base=base, _coefficients=Plain(self.coefficients), on=("rate",), **options
        )
