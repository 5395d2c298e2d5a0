"""Families whose columns are independent given the state."""

import abc
import math
from collections.abc import Callable
from typing import ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float

from jaxhmm.core.linalg import einsum
from jaxhmm.emissions.base import AbstractEmission, Block, Inputs, PerColumn, Rules, Sums, Weights

Entries = Array | np.ndarray
# Products this short, and sums twice as long, are written out so that they fuse into one loop.
_UNROLLED = 8
# Up to this many terms, K · D · T, a fast path would save microseconds and take 0.1 s to compile.
SMALL_BLOCK = 2**13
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

    >>> class Exponential(AbstractEntrywise):
    ...     log_rate: jax.Array
    ...
    ...     def log_prob(self, y):
    ...         return self.log_rate - jnp.exp(self.log_rate) * y
    >>> Exponential(np.zeros(2)).log_density(np.array([[3.0, np.nan]])).tolist()
    [[-3.0, 0.0], [-3.0, 0.0]]
    """

    stand_in: ClassVar[float | None] = None

    @abc.abstractmethod
    def log_prob(self, y: Array) -> Array:
        """The log-density of each entry in each state.

        Args:
            y: shape (1, D, T), with no NaN. The parameters have shape (K, D, 1) here.

        Returns:
            Shape (K, D, T).
        """

    def supports(self, y: Entries) -> Bool[Entries, "..."]:
        """Tests entries for being possible values: by default, finite ones.

        Args:
            y: a NumPy or JAX array, of shape (1, D, T).

        Returns:
            Booleans of the same shape.
        """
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
        return sum_columns(self._terms(self._broadcast(), y, inputs))

    def rules(self, y: Float[np.ndarray, "N D"]) -> Rules:
        valid = np.asarray(self.supports(y.T[None].astype(np.float64)))[0].T
        return [(valid, f"it must be {self.support}; mark a missing entry with NaN")]

    def columns(self, parameter: Array) -> Float[Array, "K D 1"]:
        """Shapes a parameter to broadcast against a block.

        Args:
            parameter: shape (K,), (K, D) or ().

        Returns:
            Shape (K, D, 1), or (1, 1, 1) for one number.

        >>> from jaxhmm.emissions import Normal
        >>> Normal([0.0, 4.0], 1.0).columns(np.ones(2)).shape
        (2, 1, 1)
        """
        if np.ndim(parameter) == 0:
            return jnp.reshape(parameter, (1, 1, 1))
        return parameter.reshape(-1, math.prod(self.event_shape), 1)

    def observed(self, y: Block) -> tuple[Bool[Array, "1 D T"], Float[Array, "1 D T"]]:
        """Fills the gaps of a block, so that gradients stay finite.

        Args:
            y: a block of data, of shape (D, T).

        Returns:
            Which entries are seen, and y with `stand_in` in the others: each of shape (1, D, T).

        >>> from jaxhmm.emissions import Normal
        >>> seen, y = Normal([0.0, 4.0], 1.0).observed(np.array([[3.0, np.nan]]))
        >>> seen.tolist(), y.tolist()
        ([[[True, False]]], [[[3.0, 1.0]]])
        """
        y, stand_in = jax.lax.expand_dims(y, [0]), self.stand_in
        seen = y == y
        if stand_in is None:
            first = jnp.take_along_axis(y, jnp.argmax(seen, 2, keepdims=True), 2)
            stand_in = jax.lax.stop_gradient(jnp.where(jnp.isnan(first), 0.5, first))
        return seen, jnp.where(seen, y, stand_in)

    def totals(self, weights: Weights, seen: Array, *terms: ArrayLike) -> Sums:
        """Weighted sums over the seen entries, for `statistics`.

        Args:
            weights: each state's weight at each step, of shape (K, T).
            seen: as `observed` gives it.
            *terms: arrays of shape (1, D, T) or (K, D, T).

        Returns:
            The total weight, and then the sum of each term: each of shape (K, *event_shape).
        """
        masked = [seen.astype(float), *(jnp.where(seen, term, 0) for term in terms)]
        if len(weights) * seen.shape[1] * seen.shape[2] > SMALL_BLOCK:
            sums = [weighted_sum(weights, term) for term in masked]
        else:
            # One reduction of several arrays is one kernel, where each product takes two or three.
            column = jax.lax.expand_dims(weights, [1])
            products = [column * term for term in masked]
            zeros = [np.zeros((), product.dtype) for product in products]
            sums = jax.lax.reduce(products, zeros, lambda a, b: list(map(jax.lax.add, a, b)), [2])
        return tuple(total.reshape(-1, *self.event_shape) for total in sums)

    def _broadcast(self) -> Self:
        return jax.tree.map(lambda x: self.columns(x) if eqx.is_array(x) else x, self)

    def _terms(self, broadcast: Self, y: Block, inputs: Inputs) -> PerColumn:
        """Each entry's log-density under a `broadcast` copy, whose parameters may vary in time."""
        seen, y = self.observed(y)
        return jnp.where(seen, jnp.where(self.supports(y), broadcast.log_prob(y), jnp.nan), 0)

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


def ratio(total: Array | float, weight: Array, otherwise: ArrayLike) -> Array:
    """total / weight, or `otherwise` where there is no weight to speak of."""
    some = weight > NO_WEIGHT
    return jnp.where(some, total / jnp.where(some, weight, 1), otherwise)


def in_any_column(flags: Bool[Array, "K *event"]) -> Bool[Array, " K"]:
    return flags if flags.ndim == 1 else flags.any(1)


def newton_factor(slope: Array, curvature: Array) -> Array:
    """Newton's step in a parameter's logarithm, as a factor. It stays between 1 / e and e."""
    return jnp.exp(ratio(slope, jnp.maximum(-curvature, jnp.abs(slope)), 0))


def count_cdf(below: Callable[[Array], PerColumn], y: Block) -> tuple[PerColumn, PerColumn]:
    """P(Y < y) and P(Y ≤ y) for counts, given P(Y < n) for n ≥ 1, which is compiled once."""
    before, upto = jax.vmap(below)(jnp.stack([y, y + 1])[:, None])
    return jnp.where(y[None] == 0, 0, before), upto
