"""The arithmetic of one step of the recursion: message ← moves · (message × weights).

Messages have states first and lanes last. Forward, backward, Viterbi and the way back along a
path are this one step, in different arithmetic.
"""

import abc
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxhmm.core.logspace import finite_or_zero, safe_log
from jaxhmm.trellis import reductions


class Moves(NamedTuple):
    """Transitions by target: `weights[w, j]` leads from state `sources[w, j]` to state j.

    Dense moves have no `sources`, and w is the source. Moves that vary have a further axis.
    """

    weights: Float[Array, "W K *T"]
    sources: Int[np.ndarray, "W K"] | None

    def terms(self, values: Float[Array, "K T"]) -> Float[Array, "W K T"]:
        """Each move's log weight, plus the value of its source."""
        weights = self.weights if self.weights.ndim == 3 else self.weights[..., None]
        return weights + (values[:, None] if self.sources is None else values[self.sources])


def sparse_sources(support: np.ndarray | None) -> Int[np.ndarray, "W K"] | None:
    """Distinct sources for each target that cover `support`, if few enough to repay a gather."""
    if support is None or 4 * (width := max(support.sum(0).max(), 1)) > len(support):
        return None
    return np.argsort(~support, axis=0, kind="stable")[:width]


@dataclass(frozen=True)
class AbstractArithmetic(abc.ABC):
    """Numbers that stand for probabilities. Unless overridden, they are logarithms."""

    one: ClassVar[float] = 0.0

    def from_log(self, x: Array) -> Array:
        return x

    def to_log(self, x: Array) -> Array:
        return x

    def times(self, a: Array, b: Array) -> Array:
        return a + b

    def moves(self, log_matrix: Float[Array, "K K *T"], support: np.ndarray | None) -> Moves:
        sources = sparse_sources(support)
        if sources is None:
            return Moves(log_matrix, None)
        return Moves(log_matrix[sources, np.arange(len(log_matrix))[None]], sources)

    @abc.abstractmethod
    def add(self, x: Float[Array, "K ..."]) -> Float[Array, "..."]:
        """The sum over the first axis."""

    def product(self, x: Float[Array, "K T"], moves: Moves) -> Float[Array, "K T"]:
        return self.add(moves.terms(x))

    def advance(self, x: Float[Array, "K T"], moves: Moves) -> tuple[Array, Float[Array, " T"]]:
        """The next message from x, normalised by the total of x, and that total."""
        x = reductions.stored(x)
        total = self.add(x)
        return self.product(x, moves) - finite_or_zero(total)[None], total


class Logs(AbstractArithmetic):
    """Sums of products, in logarithms: always exact, at an exponential for each move."""

    def add(self, x: Float[Array, "K ..."]) -> Float[Array, "..."]:
        top = offset(x)
        return safe_log(reductions.total(jnp.exp(x - top[None]))) + top

    def probabilities(self, x: Float[Array, "K T"]) -> Float[Array, "K T"]:
        """x, normalised. A step that is impossible in every state has zeros."""
        weights = jnp.exp(x - offset(x)[None])
        total = reductions.total(weights)[None]
        return weights / jnp.where(total == 0, 1, total)


class Scaled(AbstractArithmetic):
    """Sums of products, in plain numbers: a matrix product for each step.

    Underflow takes less than `tiny` from each term. That is below rounding while every sum stays
    above `tiny / eps`, and a sum that does not becomes NaN. So a finite result is exact.
    """

    one: ClassVar[float] = 1.0

    def from_log(self, x: Array) -> Array:
        return jnp.exp(x)

    def to_log(self, x: Array) -> Array:
        return safe_log(x)

    def times(self, a: Array, b: Array) -> Array:
        return a * b

    def moves(self, log_matrix: Float[Array, "K K *T"], support: np.ndarray | None) -> Moves:
        # Stored by row for the product. A last row of ones makes it yield the total too.
        by_target = jnp.exp(jnp.swapaxes(log_matrix, 0, 1))
        return Moves(jnp.concatenate([by_target, jnp.ones_like(by_target[:1])]), None)

    def add(self, x: Float[Array, "K ..."]) -> Float[Array, "..."]:
        return _checked(reductions.total(x))

    def advance(self, x: Float[Array, "K T"], moves: Moves) -> tuple[Array, Float[Array, " T"]]:
        if moves.weights.ndim == 2:
            sums = _checked(reductions.sum_product(moves.weights, x))
        else:
            sums = _checked(jnp.sum(moves.weights * x[None], 1))
        return sums[:-1] / sums[-1:], sums[-1]


class MaxPlus(AbstractArithmetic):
    """Maxima of products, in logarithms: Viterbi's scores, with no back-pointers."""

    def add(self, x: Float[Array, "K ..."]) -> Float[Array, "..."]:
        return reductions.largest(x)

    def product(self, x: Float[Array, "K T"], moves: Moves) -> Float[Array, "K T"]:
        plain = moves.weights.ndim == 2 and moves.sources is None
        return reductions.max_plus(moves.weights, x) if plain else super().product(x, moves)


class Choice(AbstractArithmetic):
    """The way back along a path: take the best state, and pass on the moves that lead to it.

    The "total" of a step is the state that it took.
    """

    def moves(self, log_matrix: Float[Array, "K K *T"], support: np.ndarray | None) -> Moves:
        return Moves(log_matrix, None)

    def add(self, x: Float[Array, "K ..."]) -> Float[Array, "..."]:
        return reductions.best(x)

    def advance(self, x: Float[Array, "K T"], moves: Moves) -> tuple[Array, Float[Array, " T"]]:
        state = self.add(reductions.stored(x))
        if moves.weights.ndim == 2:
            return reductions.rows(moves.weights, state), state
        return jnp.take_along_axis(moves.weights, state.astype(int)[None, None], 0)[0], state


def offset(x: Float[Array, "K ..."]) -> Float[Array, "..."]:
    """What to take from logarithms before they are raised: the largest, as a finite constant."""
    return finite_or_zero(jax.lax.stop_gradient(reductions.largest(x)))


def _checked(sums: Array) -> Array:
    limits = jnp.finfo(sums.dtype)
    return jnp.where(sums < 1024 * limits.tiny / limits.eps, jnp.nan, sums)
