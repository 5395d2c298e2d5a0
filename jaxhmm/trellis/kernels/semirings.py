"""The three kinds of arithmetic in which the one recursion runs."""

import abc
import functools
from dataclasses import dataclass
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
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

    @abc.abstractmethod
    def add_all(self, terms: list[Array]) -> Array:
        """The sum of a few arrays."""

    def product(self, matrix: Float[Array, "K J"], x: Float[Array, "K L"]) -> Float[Array, "J L"]:
        """Σ_i matrix[i, j] · x[i], in each lane."""
        return self.add(self.times(matrix[:, :, None], x[:, None]))


class Log(AbstractSemiring):
    """Sums of products, in logarithms: always exact, at an exponential for each transition."""

    def add(self, x: Float[Array, "K ..."]) -> Float[Array, "..."]:
        top = finite_maximum(x)
        return _log(reductions.total(jnp.exp(x - top[None]))) + top

    def add_all(self, terms: list[Array]) -> Array:
        top = jax.lax.stop_gradient(functools.reduce(jax.lax.max, terms))
        top = jax.lax.max(top, jnp.finfo(top.dtype).min)
        return _log(SCALED.add_all([jnp.exp(x - top) for x in terms])) + top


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
        return _log(x)

    def to_probability(self, x: Array) -> Array:
        return x

    def times(self, a: Array, b: Array) -> Array:
        return a * b

    def divide(self, a: Array, b: Array) -> Array:
        return _quotient(a, jax.lax.max(b, jnp.finfo(b.dtype).tiny))

    def checked(self, sums: Array) -> Array:
        limits = jnp.finfo(sums.dtype)
        return select(sums < 1024 * limits.tiny / limits.eps, jnp.nan, sums)

    def add(self, x: Float[Array, "K ..."]) -> Float[Array, "..."]:
        return reductions.total(x)

    def add_all(self, terms: list[Array]) -> Array:
        return functools.reduce(jax.lax.add, terms)

    def product(self, matrix: Float[Array, "K J"], x: Float[Array, "K L"]) -> Float[Array, "J L"]:
        return reductions.sum_product(matrix, x)


class MaxPlus(AbstractSemiring):
    """Maxima of products, in logarithms: Viterbi's scores."""

    def add(self, x: Float[Array, "K ..."]) -> Float[Array, "..."]:
        return reductions.largest(x)

    def add_all(self, terms: list[Array]) -> Array:
        return functools.reduce(jax.lax.max, terms)

    def product(self, matrix: Float[Array, "K J"], x: Float[Array, "K L"]) -> Float[Array, "J L"]:
        return reductions.max_plus(matrix, x)


LOG, SCALED, MAX_PLUS = Log(), Scaled(), MaxPlus()


def finite_maximum(x: Float[Array, "K ..."]) -> Float[Array, "..."]:
    """What to take from logarithms before they are raised: the largest, as a finite constant."""
    return reductions.largest(jax.lax.stop_gradient(x), jnp.finfo(x.dtype).min)


@jax.custom_jvp
def _log(x: Array) -> Array:
    return jnp.log(x)


@_log.defjvp
def _log_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    """It is zero at 0."""
    (x,), (dx,) = primals, tangents
    return _log(x), dx / select(x == 0, np.inf, x)


@jax.custom_jvp
def _quotient(a: Array, b: Array) -> Array:
    return a / b


@_quotient.defjvp
def _quotient_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple:
    """JAX's own rule squares b, which would underflow."""
    quotient = _quotient(*primals)
    return quotient, (tangents[0] - quotient * tangents[1]) / primals[1]
