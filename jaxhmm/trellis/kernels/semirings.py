"""The three kinds of arithmetic in which the one recursion runs."""

import abc
from dataclasses import dataclass
from typing import ClassVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxhmm.runtime import reductions
from jaxhmm.runtime.fusion import select


@dataclass(frozen=True)
class AbstractSemiring(abc.ABC):
    """Numbers that stand for probabilities. Unless overridden, they are logarithms."""

    zero: ClassVar[float] = -jnp.inf
    one: ClassVar[float] = 0.0

    def from_log(self, x: Array) -> Array:
        return x

    def to_log(self, x: Array) -> Array:
        return x

    def to_probability(self, x: Array) -> Array:
        return jnp.exp(x)

    def times(self, a: Array, b: Array) -> Array:
        return a + b

    def divide(self, a: Array, b: Array) -> Array:
        """a / b, where b is zero only if a is. That gives zero."""
        return a - jax.lax.max(b, jnp.finfo(b.dtype).min)

    def checked(self, sums: Array) -> Array:
        """`sums`, with NaN where underflow may have spoilt them."""
        return sums

    @abc.abstractmethod
    def add(self, x: Float[Array, "K ..."]) -> Float[Array, "..."]:
        """The sum over the first axis."""

    def product(self, matrix: Float[Array, "K J"], x: Float[Array, "K L"]) -> Float[Array, "J L"]:
        """Σ_i matrix[i, j] · x[i], in each lane."""
        return self.add(self.times(matrix[:, :, None], x[:, None]))


class Log(AbstractSemiring):
    """Sums of products, in logarithms: always exact, at an exponential for each transition."""

    def add(self, x: Float[Array, "K ..."]) -> Float[Array, "..."]:
        top = finite_maximum(x)
        return _log_of_sum(reductions.total(jnp.exp(x - top[None]))) + top


class Scaled(AbstractSemiring):
    """Sums of products, in plain numbers: a matrix product for each step.

    Underflow takes less than `tiny` from each term. That is below rounding while every sum stays
    above `tiny / eps`, and a sum that does not becomes NaN. So a finite result is exact.
    """

    zero: ClassVar[float] = 0.0
    one: ClassVar[float] = 1.0

    def from_log(self, x: Array) -> Array:
        return jnp.exp(x)

    def to_log(self, x: Array) -> Array:
        return jnp.log(x)

    def to_probability(self, x: Array) -> Array:
        return x

    def times(self, a: Array, b: Array) -> Array:
        return a * b

    def divide(self, a: Array, b: Array) -> Array:
        return a / jax.lax.max(b, jnp.finfo(b.dtype).tiny)

    def checked(self, sums: Array) -> Array:
        limits = jnp.finfo(sums.dtype)
        return select(sums < 1024 * limits.tiny / limits.eps, jnp.nan, sums)

    def add(self, x: Float[Array, "K ..."]) -> Float[Array, "..."]:
        return reductions.total(x)

    def product(self, matrix: Float[Array, "K J"], x: Float[Array, "K L"]) -> Float[Array, "J L"]:
        return reductions.sum_product(matrix, x)


class MaxPlus(AbstractSemiring):
    """Maxima of products, in logarithms: Viterbi's scores."""

    def add(self, x: Float[Array, "K ..."]) -> Float[Array, "..."]:
        return reductions.largest(x)

    def product(self, matrix: Float[Array, "K J"], x: Float[Array, "K L"]) -> Float[Array, "J L"]:
        return reductions.max_plus(matrix, x)


LOG, SCALED, MAX_PLUS = Log(), Scaled(), MaxPlus()


def finite_maximum(x: Float[Array, "K ..."]) -> Float[Array, "..."]:
    """What to take from logarithms before they are raised: the largest, as a finite constant."""
    return reductions.largest(jax.lax.stop_gradient(x), jnp.finfo(x.dtype).min)


def _log_of_sum(sums: Array) -> Array:
    """The logarithm of sums that are 0 or at least 1, with a zero derivative at 0."""
    return select(sums == 0, -jnp.inf, jnp.log(jax.lax.max(sums, sums.dtype.type(0.5))))
