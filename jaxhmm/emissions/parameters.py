"""Constrained parameters that may sit on their boundary, as estimates from sparse data do."""

from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree

from jaxhmm.core.checks import finite_array, require
from jaxhmm.core.parameters import AbstractParameter, Probabilities
from jaxhmm.runtime.arrays import float_dtype, namespace, to_device
from jaxhmm.runtime.precision import condition_number, exact_namespace, stored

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
        raw = xp.where(zero, -FAR, x + xp.log(-xp.expm1(-x)))
        self.raw = stored(raw, condition_number(xp.sqrt(value), 1))

    @property
    def value(self) -> Float[Array, "*shape"]:
        return _KNEE * exact_namespace(self).logaddexp(self.raw, 0)

    def unit(self, spread: Array) -> Float[np.ndarray, "*shape"]:
        """The natural size of a step in `raw`, for counts of this `spread`."""
        return np.maximum(np.asarray(spread) / _KNEE, 1)

    @property
    def condition(self) -> float:
        """That of counts with these means, whose noise is their root."""
        return (_KNEE * condition_number(np.maximum(np.asarray(self.raw), 0), 1)) ** 0.5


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


def off_boundary(model: PyTree, limit: float) -> PyTree:
    """`model` with each rate above e^-limit, and each odds within that factor of even.

    Structural zeros stay zero.
    """

    def move(part: Any) -> Any:
        if isinstance(part, Probabilities):
            least = np.max(np.asarray(part.raw), -1, keepdims=True) - limit
        elif isinstance(part, NonNegative | Chance):
            least = -limit - np.log(_KNEE) * isinstance(part, NonNegative)
        else:
            return part
        most = limit if isinstance(part, Chance) else np.inf
        return jax.tree.map(lambda raw: np.clip(np.asarray(raw), least, most), part)

    return jax.tree.map(move, model, is_leaf=lambda part: isinstance(part, AbstractParameter))


def select_rows(laws: Probabilities, rows: np.ndarray) -> Probabilities:
    """Some of `laws`. Their structural zeros go with them, and no other zero becomes one."""
    support, raw = laws.support[rows], jax.device_put(np.asarray(laws.raw)[rows])
    return jax.tree.map(
        lambda _: raw, Probabilities(support / support.sum(1, keepdims=True), "laws")
    )
