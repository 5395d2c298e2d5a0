"""Families whose columns are independent given the state."""

import abc
import math
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxhmm.core.checks import finite_array
from jaxhmm.core.linalg import einsum
from jaxhmm.emissions.base import AbstractEmission, Block, Inputs, PerColumn, Weights
from jaxhmm.runtime.arrays import AnyArray, namespace

# Products this short, and sums twice as long, are written out so that they fuse into one loop.
_UNROLLED = 8
# A state with no more weight than this keeps its parameters.
NO_WEIGHT = 1e-20


class AbstractEntrywise(AbstractEmission):
    """A family given by the density of one entry. It handles columns and missing entries.

    Each parameter has shape (K,) or (K, D). `log_prob` sees a copy of the family whose parameters
    broadcast against `y`, so it is written as if for one state and one number. A parameter that is
    one number is shared by the states.

    Attributes:
        stand_in: a value in the support, which `log_prob` sees in place of a missing entry. By
            default it sees another entry of the same column.
    """

    stand_in: ClassVar[float | None] = None

    @abc.abstractmethod
    def log_prob(self, y: Array) -> Array:
        """The log-density of each entry."""

    def supports(self, y: Any) -> Bool[Array, "..."]:
        """Whether each entry is a possible value. It must serve NumPy and JAX arrays."""
        return abs(y) < math.inf

    @property
    def support(self) -> str:
        """The possible values, in the words of an error message."""
        return f"a finite value in the support of {type(self).__name__}"

    @property
    def num_states(self) -> int:
        return self._shape_by_state[0]

    @property
    def event_shape(self) -> tuple[int, ...]:
        return self._shape_by_state[1:]

    @property
    def reads_inputs(self) -> bool:
        return False

    def log_density(self, y: Block, inputs: Inputs = None) -> Float[Array, "K T"]:
        spread = jax.tree.map(lambda x: self.columns(x) if eqx.is_array(x) else x, self)
        seen, y = self.observed(y)
        terms = jnp.where(seen, spread.log_prob(y), 0)
        return sum_columns(terms + jnp.where(seen & ~self.supports(y), jnp.nan, 0))

    def rules(self, y: Float[np.ndarray, "N D"]) -> list[tuple[Bool[np.ndarray, "N D"], str]]:
        valid = np.asarray(self.supports(y.T[None].astype(np.float64)))[0].T
        return [(valid, f"it must be {self.support}; mark a missing entry with NaN")]

    def columns(self, parameter: Array) -> Float[Array, "K D 1"]:
        """A parameter, shaped to broadcast against a block."""
        if np.ndim(parameter) == 0:
            return jnp.reshape(parameter, (1, 1, 1))
        return parameter.reshape(-1, math.prod(self.event_shape), 1)

    def observed(self, y: Block) -> tuple[Bool[Array, "1 D T"], Float[Array, "1 D T"]]:
        """Which entries are seen, and y with `stand_in` in the others, for finite gradients."""
        seen, stand_in = ~jnp.isnan(y[None]), self.stand_in
        if stand_in is None:
            first = jnp.take_along_axis(y[None], jnp.argmax(seen, 2, keepdims=True), 2)
            stand_in = jax.lax.stop_gradient(jnp.where(jnp.isnan(first), 0.5, first))
        return seen, jnp.where(seen, y[None], stand_in)

    def totals(self, weights: Weights, seen: Array, *terms: Array) -> tuple[Array, ...]:
        """The seen entries' weight, then their weighted sum of each term: each (K, *event)."""
        sums = [
            weighted_sum(weights, jnp.where(seen, term, 0)) for term in (seen.astype(float), *terms)
        ]
        return tuple(total.reshape(-1, *self.event_shape) for total in sums)

    @property
    def _shape_by_state(self) -> tuple[int, ...]:
        for leaf in jax.tree.leaves(self):
            if getattr(leaf, "shape", ()):
                return leaf.shape
        raise ValueError(
            f"{type(self).__name__} needs an array of shape (K,) or (K, D) among its parameters, "
            "to give the number of states."
        )


def sum_columns(terms: Float[Array, "K D T"], axis: int = 1) -> Float[Array, "K T"]:
    """The sum over columns, which are the given `axis`."""
    size = terms.shape[axis]
    if size > 2 * _UNROLLED:
        return terms.sum(axis)
    first, *rest = (jax.lax.index_in_dim(terms, d, axis, keepdims=False) for d in range(size))
    return sum(rest, first)


def count_seen(seen: Bool[Array, "D T"]) -> Float[Array, "1 T"]:
    """The entries that are seen at each step. XLA's `any` over columns is several times slower."""
    return multiply(jnp.ones((1, 1, len(seen))), seen[None].astype(float))[0]


def over_time(weights: Weights) -> Float[Array, " K"]:
    """Each state's total, as a product, which XLA vectorises."""
    return einsum("kt,t->k", weights, jnp.ones_like(weights[0]))


def multiply(matrices: Float[Array, "K D E"], x: Float[Array, "#K E T"]) -> PerColumn:
    """Each state's matrix times its vectors."""
    if 0 < x.shape[1] <= _UNROLLED:
        terms = [matrices[:, :, e, None] * x[:, None, e] for e in range(x.shape[1])]
        return sum(terms[1:], terms[0])
    if len(x) == 1:
        return einsum("kde,et->kdt", matrices, x[0])
    return einsum("kde,ket->kdt", matrices, x)


def under_ones(x: Float[Array, "F T"]) -> Float[Array, "F+1 T"]:
    """`x` below a row of ones, so that a product with it has a constant term."""
    return jnp.pad(x, ((1, 0), (0, 0)), constant_values=1)


def weighted_sum(weights: Weights, terms: Float[Array, "#K D T"]) -> Float[Array, "K D"]:
    """The sum over time, with each state's weights."""
    if len(terms) == 1:
        return einsum("kt,dt->kd", weights, terms[0])
    return einsum("kt,kdt->kd", weights, terms)


def ratio(total: Array | float, weight: Array, otherwise: Any) -> Array:
    """total / weight, or `otherwise` where there is no weight to speak of."""
    some = weight > NO_WEIGHT
    return jnp.where(some, total / jnp.where(some, weight, 1), otherwise)


def per_state(value: Any, name: str, shape: tuple[int, ...] | None = None) -> AnyArray:
    """A parameter of shape (K,) or (K, D). One number may stand for a whole known `shape`."""
    value = finite_array(value, name)
    if shape is None and (value.ndim not in (1, 2) or value.size == 0):
        raise ValueError(f"{name} must have shape (K,) or (K, D), but has shape {value.shape}.")
    if shape is not None and value.shape not in ((), shape):
        raise ValueError(f"{name} must have shape {shape}, but has shape {value.shape}.")
    return value if shape is None else namespace(value).broadcast_to(value, shape)


def pooled(y: np.ndarray, num_states: int) -> tuple[np.ndarray, np.ndarray]:
    """A rough mean and a positive spread of each column, repeated for each state."""
    sample = np.ma.masked_invalid(y[:: len(y) // 20_000 + 1].astype(np.float64))
    mean, spread = np.ma.filled(sample.mean(0), 0), np.ma.filled(sample.std(0), 0)
    shape = (num_states, *y.shape[1:])
    return np.broadcast_to(mean, shape), np.broadcast_to(np.where(spread > 0, spread, 1), shape)
