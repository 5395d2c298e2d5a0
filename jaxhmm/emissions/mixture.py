"""A mixture of any family within each state."""

from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, PyTree

from jaxhmm.core.basis import Basis
from jaxhmm.core.logspace import finite_or_zero, safe_log
from jaxhmm.core.names import within
from jaxhmm.core.parameters import Probabilities
from jaxhmm.core.records import replace
from jaxhmm.core.types import Numbers
from jaxhmm.emissions.base import (
    AbstractEmission,
    Block,
    Family,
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
    make_template,
)
from jaxhmm.emissions.entrywise import NO_WEIGHT, count_seen, over_time, sum_columns
from jaxhmm.emissions.normal import Normal


class Mixture(AbstractEmission):
    """p(y | state k) = Σ_m weights[k, m] · p(y | component kM + m). It costs what KM states do.

    Args:
        weights: shape (K, M).
        components: any emission with KM states: those of state 0, then those of state 1, ...

    Raises:
        ValueError: if the rows of `weights` are not probabilities that sum to 1, or `components`
            is not one emission with KM states.

    >>> mean, variance = Mixture([[0.5, 0.5], [0, 1]], Normal([-1, 1, 5, 9], 1.0)).moments()
    >>> print(np.ravel(mean), np.ravel(variance))
    [0. 9.] [2. 1.]
    """

    _weights: Probabilities
    components: AbstractEmission

    def __init__(self, weights: Numbers, components: AbstractEmission) -> None:
        self._weights, self.components = Probabilities(weights, "weights"), components
        shape = self._weights.shape
        if not isinstance(components, AbstractEmission):
            raise ValueError(f"components must be one emission, not {type(components).__name__}.")
        if len(shape) != 2 or shape[0] * shape[1] != components.num_states:
            raise ValueError(
                f"weights must have shape (K, M), where KM is the {components.num_states} states "
                f"of components, but has shape {shape}."
            )

    @property
    def weights(self) -> Float[Array, "K M"]:
        return self._weights.value

    @property
    def num_states(self) -> int:
        return self._weights.shape[0]

    @property
    def event_shape(self) -> tuple[int, ...]:
        return self.components.event_shape

    @property
    def reads_inputs(self) -> bool:
        return self.components.reads_inputs

    def log_density(self, y: Block, inputs: Inputs = None) -> Float[Array, "K T"]:
        top, shares = self._shares(y, inputs)
        return top + safe_log(sum_columns(shares))

    def rules(self, y: Float[np.ndarray, "N D"]) -> Rules:
        return self.components.rules(y)

    def sample(self, key: PRNGKeyArray, states: States, inputs: InputRows = None) -> Array:
        first, second = jax.random.split(key)
        chosen = jax.random.categorical(first, self._weights.log_value[states], mode="high")
        return self.components.sample(second, states * self._weights.shape[1] + chosen, inputs)

    def cdf(self, y: Block, inputs: Inputs = None) -> tuple[PerColumn, PerColumn]:
        below, upto = self.components.cdf(y, inputs)
        return self._average(below), self._average(upto)

    def moments(self, inputs: Inputs = None) -> tuple[PerColumn, PerColumn]:
        means, variances = self.components.moments(inputs)
        mean = self._average(means)
        gaps = means - jnp.repeat(mean, self._weights.shape[1], 0)
        return mean, self._average(variances + gaps**2)

    def statistics(self, y: Block, weights: Weights, inputs: Inputs = None) -> PyTree:
        shares = self._shares(y, inputs)[1]
        total = sum_columns(shares)
        seen = (total > 0) & (count_seen(~jnp.isnan(y)) > 0)
        flat = (shares * jnp.where(seen, weights / total, 0)[:, None]).reshape(-1, y.shape[1])
        return over_time(flat).reshape(self._weights.shape), self.components.statistics(
            y, flat, inputs
        )

    def m_step(self, statistics: PyTree, frozen: Frozen = frozenset()) -> Self:
        components = self.components.m_step(statistics[1], within(frozen, "components"))
        weights = self._weights.from_counts(statistics[0])
        return replace(self, _weights=weights, components=components)

    def collapsed(self, statistics: PyTree) -> Bool[Array, " K"]:
        return self.components.collapsed(statistics[1]).reshape(self._weights.shape).any(1)

    def with_floor(self, statistics: PyTree, floor: Float[Array, " D"]) -> PyTree:
        return statistics[0], self.components.with_floor(statistics[1], floor)

    def condition(self, y: Rows, inputs: Rows | None) -> float:
        return self.components.condition(y, inputs)

    def rebased(self, basis: Basis) -> Self | None:
        components = self.components.rebased(basis)
        return None if components is None else replace(self, components=components)

    def whitened(self, basis: Basis) -> Self | None:
        components = self.components.whitened(basis)
        return None if components is None else replace(self, components=components)

    def pinned(self, frozen: Frozen) -> Self:
        return replace(self, components=self.components.pinned(within(frozen, "components")))

    def seeded(self, key: PRNGKeyArray, y: Block, weights: Weights, inputs: Inputs) -> PyTree:
        # Equal components would stay equal, so each state's data is cut along a random direction.
        first, second = jax.random.split(key)
        size = self._weights.shape[1]
        spread = jnp.nanstd(y, 1, keepdims=True)
        direction = jax.random.normal(first, (len(y), 1), y.dtype)
        order = jnp.argsort(jnp.nansum(direction * y / jnp.where(spread > 0, spread, 1), 0))
        rank = jnp.cumsum(weights[:, order], 1)[:, jnp.argsort(order)]
        rank = size * rank / jnp.maximum(weights.sum(1, keepdims=True), NO_WEIGHT)
        nearness = jax.nn.softmax(
            -4 * jnp.abs(rank[:, None] - np.arange(size)[None, :, None] - 0.5), 1
        )
        shares = weights[:, None] * nearness
        flat = shares.reshape(-1, y.shape[1])
        return shares.sum(-1), self.components.seeded(second, y, flat, inputs)

    def imaginary(self, sample: Imaginary) -> Imaginary:
        return self.components.imaginary(sample)

    def embed(self, y: Float[np.ndarray, "N D"]) -> Float[np.ndarray, "N E"]:
        return self.components.embed(y)

    def sort_keys(self) -> Float[np.ndarray, "K N"]:
        keys = self.components.sort_keys().reshape(*self._weights.shape, -1)
        return np.sum(np.asarray(self.weights)[..., None] * keys, 1)

    def reorder(self, order: Int[np.ndarray, " K"]) -> Self:
        components = np.arange(self.components.num_states).reshape(self._weights.shape)[order]
        weights = jax.tree.map(lambda x: jax.device_put(np.asarray(x)[order]), self._weights)
        return replace(
            self, _weights=weights, components=self.components.reorder(components.ravel())
        )

    @classmethod
    def template(
        cls,
        y: HostRows,
        num_states: int,
        inputs: HostRows | None,
        of: Family = Normal,
        num_components: int = 2,
    ) -> Self:
        components = make_template(of, y, num_states * num_components, inputs)
        return cls(np.full((num_states, num_components), 1 / num_components), components)

    def _shares(self, y: Block, inputs: Inputs) -> tuple[Array, Float[Array, "K M T"]]:
        """Each state's largest term in logs, and all its terms relative to that."""
        terms = self.components.log_density(y, inputs).reshape(*self._weights.shape, -1)
        terms += self._weights.log_value[..., None]
        top = terms[:, 0]
        for m in range(1, terms.shape[1]):
            top = jnp.maximum(top, terms[:, m])
        top = finite_or_zero(jax.lax.stop_gradient(top))
        return top, jnp.exp(terms - top[:, None])

    def _average(self, values: Float[Array, "KM D T"]) -> PerColumn:
        values = values.reshape(*self._weights.shape, *values.shape[1:])
        return jnp.sum(self.weights[..., None, None] * values, 1)
