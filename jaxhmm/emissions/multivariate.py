"""Normal emissions with correlated columns."""

import abc
from typing import Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from jaxhmm.core.basis import Basis
from jaxhmm.core.checks import finite_array
from jaxhmm.core.linalg import einsum
from jaxhmm.core.parameters import Covariance
from jaxhmm.core.records import replace
from jaxhmm.core.types import Numbers
from jaxhmm.emissions import gaussian
from jaxhmm.emissions.base import (
    AbstractEmission,
    Block,
    Floored,
    Frozen,
    HostRows,
    InputRows,
    Inputs,
    PerColumn,
    Rows,
    States,
    Units,
    Weights,
)
from jaxhmm.emissions.entrywise import NO_WEIGHT, ratio
from jaxhmm.emissions.parameters import pooled
from jaxhmm.runtime.arrays import AnyArray, is_traced
from jaxhmm.runtime.precision import condition_number, host_exp, stored
from jaxhmm.runtime.programs import compiled


class AbstractGaussian(AbstractEmission):
    """Normal vectors about means that a subclass supplies."""

    _covariance: eqx.AbstractVar[Covariance]

    @abc.abstractmethod
    def centres(self, inputs: Inputs) -> PerColumn:
        """The mean of each state at each step."""

    def log_density(self, y: Block, inputs: Inputs = None) -> Float[Array, "K T"]:
        return gaussian.log_density(y, self.centres(inputs), self._cholesky)

    @compiled
    def sample(
        self, key: PRNGKeyArray, states: States, inputs: InputRows = None
    ) -> Float[Array, "T *event"]:
        centres = self.centres(None if inputs is None else inputs.T)
        mean = centres[states, :, jnp.arange(len(states)) % centres.shape[2]]
        noise = jax.random.normal(key, mean.shape, mean.dtype)
        y = mean + jnp.sum(self._cholesky[states] * noise[:, None], -1)
        return y.reshape(len(states), *self.event_shape)

    def cdf(self, y: Block, inputs: Inputs = None) -> tuple[PerColumn, PerColumn]:
        mean, variance = self.moments(inputs)
        below = jax.scipy.special.ndtr((y[None] - mean) / jnp.sqrt(variance))
        return below, below

    def moments(self, inputs: Inputs = None) -> tuple[PerColumn, PerColumn]:
        return self.centres(inputs), jnp.sum(self._cholesky**2, -1, keepdims=True)

    def reorder(self, order: Int[np.ndarray, " K"]) -> Self:
        permuted = super().reorder(order)
        return replace(permuted, _covariance=self._covariance) if self.tied else permuted

    @property
    def tied(self) -> bool:
        """Whether the states share one covariance."""
        return len(self._covariance.shape) == 2

    @property
    def _cholesky(self) -> gaussian.Matrices:
        factor = self._covariance.cholesky
        return jnp.broadcast_to(factor, (self.num_states, *factor.shape[-2:]))

    def _condition(self, size: AnyArray) -> float:
        """The condition number, if the terms of the means have this `size`."""
        if is_traced(size, self._covariance.raw):
            return 0.0
        raw = np.asarray(self._covariance.raw, np.float64)
        # Each column's noise given those before it, and how far those amplify its rounding.
        columns = np.arange(raw.shape[-1])
        noise = host_exp(raw.diagonal(0, -2, -1))
        gain = 1 + abs(raw).max(initial=0, where=columns[:, None] > columns)
        return max(condition_number(size.reshape(-1, len(columns)), noise), gain**2 / 10)

    def _noise(
        self, weight: Array, floor: Array, square: Array, explained: Array
    ) -> tuple[Covariance, Bool[Array, " K"]]:
        """The M-step's covariance, square - explained, and the states that it floors."""
        some = weight > NO_WEIGHT
        old = einsum("kde,kfe->kdf", self._cholesky, self._cholesky)
        covariance = jnp.where(some[:, None, None], square - explained, old)
        diagonal = jnp.eye(floor.shape[1], dtype=bool)[None] & some[:, None, None]
        covariance = jnp.where(diagonal, gaussian.less(square, explained), covariance)
        if self.tied:
            share = ratio(weight, weight.sum(), 1 / len(weight))
            covariance = einsum("k,kde->de", share, covariance)[None]
            floor = jnp.min(floor, 0, keepdims=True)
        covariance, low = gaussian.floored(covariance, floor)
        return Covariance(covariance.reshape(self._covariance.shape), "covariance"), low & some


class MultivariateNormal(AbstractGaussian):
    """y ~ N(mean[k], covariance[k]). A step costs O(KD²), or O(KD³) where some entries are missing.

    Args:
        mean: shape (K, D).
        covariance: shape (K, D, D), or (D, D) for one that the states share.

    Raises:
        ValueError: if an entry is not finite, a covariance is not symmetric and positive definite,
            or a shape does not fit.

    >>> MultivariateNormal([[0, 0], [3, 3]], [[1, 0.5], [0.5, 1]])
    MultivariateNormal
      mean: 0  0
            3  3
      covariance: 1    0.5
                  0.5  1
    """

    mean: Float[Array, "K D"]
    _covariance: Covariance

    def __init__(self, mean: Numbers, covariance: Numbers) -> None:
        mean = finite_array(mean, "mean")
        if mean.ndim != 2 or mean.size == 0:
            raise ValueError(f"mean must have shape (K, D), but has shape {mean.shape}.")
        self._covariance = Covariance(covariance, "covariance")
        full = (*mean.shape, mean.shape[1])
        if self._covariance.shape not in (full, full[1:]):
            raise ValueError(
                f"covariance must have shape {full}, or {full[1:]} if tied, to match mean, but has "
                f"shape {self._covariance.shape}."
            )
        self.mean = stored(mean, self._condition(mean))

    @property
    def covariance(self) -> Float[Array, "... D D"]:
        return self._covariance.value

    @property
    def num_states(self) -> int:
        return self.mean.shape[0]

    @property
    def event_shape(self) -> tuple[int, ...]:
        return self.mean.shape[1:]

    @property
    def reads_inputs(self) -> bool:
        return False

    def centres(self, inputs: Inputs) -> PerColumn:
        return self.mean[..., None]

    def statistics(self, y: Block, weights: Weights, inputs: Inputs = None) -> Floored:
        return Floored.of(y, *gaussian.sums(y, self.centres(None), self._cholesky, weights))

    def m_step(self, statistics: Floored, frozen: Frozen = frozenset()) -> Self:
        mean, covariance, _ = self._estimates(statistics, frozen)
        return replace(self, mean=mean, _covariance=covariance)

    def collapsed(self, statistics: Floored) -> Bool[Array, " K"]:
        return self._estimates(statistics, frozenset())[2]

    def condition(self, y: Rows, inputs: Rows | None) -> float:
        return self._condition(np.asarray(self.mean))

    def whitened(self, basis: Basis) -> Self:
        covariance = self._covariance.mapped(basis.inverse)
        return replace(self, mean=basis.apply(self.mean), _covariance=covariance)

    def units(self, spread: Float[np.ndarray, " F"]) -> Units:
        return {"mean": jnp.linalg.norm(self._cholesky, axis=-1)}

    @classmethod
    def template(
        cls, y: HostRows, num_states: int, inputs: HostRows | None, tied: bool = False
    ) -> Self:
        mean, scale = pooled(y.reshape(len(y), -1), num_states)
        covariance = scale[:, None] ** 2 * np.eye(mean.shape[1])
        return cls(mean, covariance[0] if tied else covariance)

    def _estimates(self, statistics: Floored, frozen: Frozen) -> tuple[Array, Covariance, Array]:
        (weight, first, second), floor = statistics
        shift = ratio(first, weight[:, None], 0) * ("mean" not in frozen)
        square = ratio(second, weight[:, None, None], 0)
        mean = self.mean + shift
        floor = gaussian.scale_floor(floor, mean)
        return mean, *self._noise(weight, floor, square, shift[:, :, None] * shift[:, None])
