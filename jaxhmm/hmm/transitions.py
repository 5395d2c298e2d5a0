"""Transitions that depend on covariates."""

import abc
from contextlib import nullcontext
from typing import Any, Self

import equinox as eqx
import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxhmm.core.basis import Basis, dot
from jaxhmm.core.checks import finite_array
from jaxhmm.core.linalg import einsum
from jaxhmm.core.logspace import logsumexp
from jaxhmm.core.parameters import Anchor, Probabilities
from jaxhmm.core.records import replace
from jaxhmm.core.summary import describe
from jaxhmm.runtime import precision
from jaxhmm.runtime.arrays import AnyArray, is_traced, namespace, to_device
from jaxhmm.runtime.programs import compiled
from jaxhmm.runtime.settings import entry_point


class AbstractTransition(eqx.Module):
    """A transition matrix for each step. The inputs of step t drive the move into step t."""

    @property
    @abc.abstractmethod
    def num_states(self) -> int:
        """K."""

    @abc.abstractmethod
    def log_matrices(self, inputs: Float[Array, "F T"]) -> Float[Array, "K K T"]:
        """log P(x_t = j | x_{t-1} = i, inputs_t), indexed [i, j, t]. Time comes last."""

    @entry_point
    def matrices(self, inputs: Any) -> Float[Array, "T K K"]:
        """The transition matrix at each row of `inputs`, which has shape (T, F) or (T,)."""
        inputs = finite_array(inputs, "inputs")
        inputs, plain = inputs.reshape(len(inputs), -1), not is_traced(self, inputs)
        with jax.core.eval_context() if plain else nullcontext():
            with precision.float64(plain):
                matrices = _matrices(precision.cast(self), to_device(inputs))
            return precision.narrowed(matrices)

    def condition(self, inputs: Float[AnyArray, "N F"]) -> float:
        """The size of the terms in the logits. Above 1,000, a plain call works in float64."""
        return precision.data_condition(inputs)

    def __repr__(self) -> str:
        return describe(self)


@compiled
def _matrices(moves: AbstractTransition, inputs: Float[Array, "T F"]) -> Float[Array, "T K K"]:
    return jnp.moveaxis(jnp.exp(moves.log_matrices(inputs.T)), -1, 0)


class Logistic(AbstractTransition):
    """P_t(i, j) ∝ baseline[i, j] · exp(coefficients[i, j] · (inputs_t - origin)), at O(K²F) a step.

    Staying is the reference move: `coefficients[i, i]` is subtracted from row i, and reads back
    as zero. A zero of `baseline` is a zero at every step.

    Args:
        baseline: shape (K, K), the transition where the inputs are at `origin`.
        coefficients: shape (K, K, F), or (K, K) for one input.
        columns: the columns of `inputs` to read; by default all.
        origin: shape (F,); by default zero. A fit sets it if the inputs lie so far from zero, as
            years do, that the baseline there would round to zeros and ones.

    >>> moves = Logistic([[0.5, 0.5], [0.5, 0.5]], [[0, np.log(3)], [0, 0]])
    >>> [round(float(p), 2) for p in moves.matrices([1.0])[0, 0]]
    [0.25, 0.75]
    """

    _baseline: Probabilities
    _coefficients: Float[Array, "K K-1 F"]
    columns: tuple[int, ...] | None = eqx.field(static=True)
    _origin: Anchor | None

    def __init__(
        self, baseline: Any, coefficients: Any, columns: Any = None, origin: Any = None
    ) -> None:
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
        self._origin = None
        if origin is not None:
            origin = finite_array(origin, "origin").reshape(-1)
            if origin.shape != slopes.shape[-1:]:
                raise ValueError(
                    f"origin has {len(origin)} entries, but there are coefficients for "
                    f"{slopes.shape[-1]} inputs."
                )
            effects = abs(slopes) * abs(origin)[None, None]
            self._origin = Anchor(precision.stored(origin, precision.condition_number(effects, 1)))

    @property
    def origin(self) -> Float[Array, " F"] | None:
        return None if self._origin is None else self._origin.value

    @property
    def baseline(self) -> Float[Array, "K K"]:
        return self._baseline.value

    @property
    def coefficients(self) -> Float[Array, "K K F"]:
        return self.with_diagonal(jnp)

    @property
    def num_states(self) -> int:
        return self._baseline.shape[0]

    def units(self, spread: np.ndarray) -> dict[str, np.ndarray]:
        """The natural size of a step in each parameter, given the spread of each input."""
        return {"coefficients": 1 / self.select(spread)}

    def condition(self, inputs: Float[AnyArray, "N F"]) -> float:
        sizes = self.select(precision.magnitudes(inputs))
        return precision.condition_number(abs(np.asarray(self._coefficients)) @ sizes, 1)

    def rebased(self, basis: Basis) -> Self:
        # The same law as a function of other covariates, with its baseline at their centre.
        moved = self.about(basis.origin)
        slopes = basis.slopes(self._coefficients)
        return replace(moved, _coefficients=slopes, _origin=Anchor(basis.centre))

    def about(self, origin: Float[AnyArray, " F"] | None) -> Self:
        # The same law, with its baseline at another origin.
        xp = namespace(self, origin)
        old, new = (0 if x is None else xp.asarray(x) for x in (self.origin, origin))
        change = dot(self.with_diagonal(xp), new - old + xp.zeros(self._coefficients.shape[-1]))
        baseline = jax.tree.map(lambda raw: xp.asarray(raw) + change, self._baseline)
        return replace(self, _baseline=baseline, _origin=None if origin is None else Anchor(origin))

    def select(self, inputs: Any) -> Any:
        # The rows of `inputs`, which has its columns first, that the transition reads.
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
        return inputs

    def regressors(self, inputs: Float[Array, "_ T"]) -> Float[Array, "F T"]:
        # What the coefficients multiply.
        inputs = self.select(inputs)
        if self.origin is None:
            return inputs
        return inputs - jax.lax.stop_gradient(self.origin)[:, None]

    def log_matrices(self, inputs: Float[Array, "F T"]) -> Float[Array, "K K T"]:
        effects = einsum("ijf,ft->ijt", self.coefficients, self.regressors(inputs))
        logits = self._baseline.log_value[..., None] + effects
        return logits - logsumexp(logits, 1, keepdims=True)

    def with_diagonal(self, xp: Any) -> Float[Array, "K K F"]:
        # The coefficients, with zeros for staying.
        size = self.num_states
        padded = xp.pad(xp.asarray(self._coefficients), ((0, 0), (0, 1), (0, 0)))
        source, target = np.indices((size, size))
        return padded[source, np.where(source == target, size - 1, target - (target > source))]
