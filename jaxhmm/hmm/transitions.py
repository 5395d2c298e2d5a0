"""Transitions that depend on covariates."""

import abc
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxhmm.core.arrays import einsum, finite_array, to_device
from jaxhmm.core.logspace import logsumexp
from jaxhmm.core.parameters import Probabilities
from jaxhmm.core.summary import describe


class AbstractTransition(eqx.Module):
    """A transition matrix for each step. The inputs of step t drive the move into step t."""

    @property
    @abc.abstractmethod
    def num_states(self) -> int:
        """K."""

    @abc.abstractmethod
    def log_matrices(self, inputs: Float[Array, "F T"]) -> Float[Array, "K K T"]:
        """log P(x_t = j | x_{t-1} = i, inputs_t), indexed [i, j, t]. Time comes last."""

    def matrices(self, inputs: Any) -> Float[Array, "T K K"]:
        """The transition matrix at each row of `inputs`, which has shape (T, F) or (T,)."""
        inputs = to_device(finite_array(inputs, "inputs"))
        return jnp.moveaxis(jnp.exp(self.log_matrices(inputs.reshape(len(inputs), -1).T)), -1, 0)

    def __repr__(self) -> str:
        return describe(self)


class Logistic(AbstractTransition):
    """P_t(i, j) ∝ baseline[i, j] · exp(coefficients[i, j] · inputs_t), at O(K²F) a step.

    Staying is the reference move: `coefficients[i, i]` is subtracted from row i, and reads back
    as zero. A zero of `baseline` is a zero at every step.

    Args:
        baseline: shape (K, K), the transition where the inputs are zero.
        coefficients: shape (K, K, F), or (K, K) for one input.
        columns: the columns of `inputs` to read; by default all.

    >>> moves = Logistic([[0.5, 0.5], [0.5, 0.5]], [[0, np.log(3)], [0, 0]])
    >>> [round(float(p), 2) for p in moves.matrices([1.0])[0, 0]]
    [0.25, 0.75]
    """

    _baseline: Probabilities
    _coefficients: Float[Array, "K K-1 F"]
    columns: tuple[int, ...] | None = eqx.field(static=True)

    def __init__(self, baseline: Any, coefficients: Any, columns: Any = None) -> None:
        self._baseline = Probabilities(baseline, "baseline")
        self.columns = None if columns is None else tuple(int(column) for column in columns)
        slopes = finite_array(coefficients, "coefficients")
        slopes = slopes[..., None] if slopes.ndim == 2 else slopes
        size = self._baseline.shape[-1]
        if self._baseline.shape != (size, size) or slopes.shape[:-1] != (size, size):
            raise ValueError(
                f"baseline has shape {self._baseline.shape} and coefficients {slopes.shape}, but "
                "they must be (K, K) and (K, K, F)."
            )
        slopes = slopes - slopes[np.arange(size), np.arange(size)][:, None]
        moving = slopes[~np.eye(size, dtype=bool)]
        self._coefficients = to_device(moving.reshape(size, size - 1, slopes.shape[-1]))

    @property
    def baseline(self) -> Float[Array, "K K"]:
        return self._baseline.value

    @property
    def coefficients(self) -> Float[Array, "K K F"]:
        size, _, count = self._coefficients.shape
        slopes = jnp.zeros((size, size, count), self._coefficients.dtype)
        return slopes.at[~np.eye(size, dtype=bool)].set(self._coefficients.reshape(-1, count))

    @property
    def num_states(self) -> int:
        return self._baseline.shape[0]

    def units(self, spread: np.ndarray) -> dict[str, np.ndarray]:
        """The natural size of a step in each parameter, given the spread of each input."""
        return {
            "coefficients": 1 / (spread if self.columns is None else spread[list(self.columns)])
        }

    def log_matrices(self, inputs: Float[Array, "F T"]) -> Float[Array, "K K T"]:
        if self.columns is not None:
            if not all(-len(inputs) <= column < len(inputs) for column in self.columns):
                raise ValueError(
                    f"columns is {self.columns}, but inputs has {len(inputs)} columns."
                )
            inputs = inputs[np.array(self.columns)]
        if len(inputs) != self._coefficients.shape[-1]:
            raise ValueError(
                f"The transition reads {len(inputs)} columns of inputs, but has coefficients for "
                f"{self._coefficients.shape[-1]}. Choose some with columns=."
            )
        effects = einsum("ijf,ft->ijt", self.coefficients, inputs)
        logits = self._baseline.log_value[..., None] + effects
        return logits - logsumexp(logits, 1, keepdims=True)
