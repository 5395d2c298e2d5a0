"""Constrained parameters that may sit on their boundary, as estimates from sparse data do."""

from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxhmm.core.arrays import finite_array, float_dtype, namespace, require, to_device
from jaxhmm.core.parameters import AbstractParameter, Probabilities

# Stands for infinity, which weight decay would turn into NaN.
FAR = 1e4
# A power of two, so that scaling by it is exact.
_KNEE = 1024.0


class NonNegative(AbstractParameter):
    """Numbers from 0 up, stored like logarithms while small and like themselves when large.

    In float32 a logarithm is too coarse for a Poisson rate of ten million.
    """

    raw: Float[Array, "*shape"]

    def __init__(self, value: Any, name: str) -> None:
        value = finite_array(value, name)
        require(value >= 0, value, name, "it cannot be negative")
        xp = namespace(value)
        zero = value / _KNEE < np.finfo(float_dtype()).tiny
        x = xp.where(zero, 1, value / _KNEE)
        self.raw = to_device(xp.where(zero, -FAR, x + xp.log(-xp.expm1(-x))))

    @property
    def value(self) -> Float[Array, "*shape"]:
        return _KNEE * jax.nn.softplus(self.raw)


class Chance(AbstractParameter):
    """Numbers from 0 to 1, stored as logits."""

    raw: Float[Array, "*shape"]

    def __init__(self, value: Any, name: str) -> None:
        value = finite_array(value, name)
        require((value >= 0) & (value <= 1), value, name, "it must be from 0 to 1")
        xp = namespace(value)
        inside = (value > 0) & (value < 1)
        p = xp.where(inside, value, 0.5)
        self.raw = to_device(xp.where(inside, xp.log(p) - xp.log1p(-p), FAR * (2 * value - 1)))

    @property
    def logit(self) -> Float[Array, "*shape"]:
        """Infinite at 0 and 1."""
        far = jnp.where(self.raw > 0, np.inf, -np.inf)
        return jnp.where(jnp.abs(self.raw) < FAR / 2, self.raw, far)

    @property
    def value(self) -> Float[Array, "*shape"]:
        return jax.nn.sigmoid(self.raw)

    def from_counts(self, successes: Array, failures: Array) -> Self:
        """The share of successes. An entry with no counts is kept."""
        logit = jnp.clip(jnp.log(successes) - jnp.log(failures), -FAR, FAR)
        return jax.tree.map(lambda raw: jnp.where(successes + failures > 0, logit, raw), self)


class Anchor(AbstractParameter):
    """An origin that other parameters are measured from. It adds no freedom to the model."""

    raw: Float[Array, "*shape"]

    @property
    def value(self) -> Float[Array, "*shape"]:
        return self.raw


def select_rows(laws: Probabilities, rows: np.ndarray) -> Probabilities:
    """Some of `laws`. Their structural zeros go with them, and no other zero becomes one."""
    support, raw = laws.support[rows], jax.device_put(np.asarray(laws.raw)[rows])
    return jax.tree.map(
        lambda _: raw, Probabilities(support / support.sum(1, keepdims=True), "laws")
    )
