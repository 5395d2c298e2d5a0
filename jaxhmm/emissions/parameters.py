"""The parameters of emissions. Rates and chances may sit on their boundary, as estimates do."""

import math
from typing import ClassVar, Self

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree

from jaxhmm.core import densities
from jaxhmm.core.checks import finite_array, require
from jaxhmm.core.parameters import AbstractParameter, Positive, Probabilities
from jaxhmm.core.records import replace
from jaxhmm.core.types import Numbers
from jaxhmm.runtime.arrays import AnyArray, float_dtype, known, namespace, to_device
from jaxhmm.runtime.precision import condition_number, exact_namespace, host_exp, stored

# Beyond e^±60, amounts come near the ends of float32's range.
LARGEST_LOG = 60

# Stands for infinity, which weight decay would turn into NaN.
FAR = 1e4
# A power of two, so that scaling by it is exact.
_KNEE = 1024.0
_LOG_KNEE = math.log(_KNEE)


class NonNegative(AbstractParameter):
    """Numbers from 0 up, stored like logarithms while small and like themselves when large.

    In float32 a logarithm is too coarse for a Poisson rate of ten million.
    """

    raw: Float[Array, "*shape"]
    link: ClassVar = "log"

    def __init__(self, value: Numbers, name: str) -> None:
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

    @property
    def predictor(self) -> Float[Array, "*shape"]:
        xp = namespace(self)
        raw = xp.asarray(self.raw)
        # Far below the knee, the softplus is an exponential, and may underflow.
        small = raw < -30
        return xp.where(small, raw, xp.log(xp.logaddexp(xp.where(small, 0, raw), 0))) + _LOG_KNEE

    def with_predictor(self, predictor: Array) -> Self:
        xp = namespace(predictor)
        small = predictor < _LOG_KNEE - 30
        x = xp.exp(xp.where(small, 0, predictor - _LOG_KNEE))
        return replace(self, raw=xp.where(small, predictor - _LOG_KNEE, x + xp.log(-xp.expm1(-x))))

    def unit(self, spread: Array) -> Float[AnyArray, "*shape"]:
        """The natural size of a step in `raw`, for counts of this `spread`."""
        return namespace(spread).maximum(known(spread) / _KNEE, 1)

    @property
    def condition(self) -> float:
        """That of counts with these means, whose noise is their root."""
        return (_KNEE * float(np.asarray(self.raw).max(initial=0))) ** 0.5


class Chance(AbstractParameter):
    """Numbers from 0 to 1, stored as logits."""

    raw: Float[Array, "*shape"]
    link: ClassVar = "logit"

    def __init__(self, value: Numbers, name: str) -> None:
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

    @property
    def log_outcomes(self) -> tuple[Float[Array, "*shape"], Float[Array, "*shape"]]:
        """The log-probabilities of failure and of success."""
        logit = self.logit
        return densities.bernoulli_logit(0, logit), densities.bernoulli_logit(1, logit)

    def from_counts(self, successes: Array, failures: Array) -> Self:
        """The share of successes. An entry with no counts is kept."""
        logit = jnp.clip(jnp.log(successes) - jnp.log(failures), -FAR, FAR)
        return jax.tree.map(lambda raw: jnp.where(successes + failures > 0, logit, raw), self)


def off_boundary(model: PyTree, limit: float) -> PyTree:
    """`model` with each rate above e^-limit, and each odds within that factor of even.

    Structural zeros stay zero.
    """

    def clip(part: PyTree) -> PyTree:
        if isinstance(part, Probabilities):
            least = np.max(np.asarray(part.raw), -1, keepdims=True) - limit
        elif isinstance(part, NonNegative | Chance):
            least = -limit - _LOG_KNEE * isinstance(part, NonNegative)
        else:
            return part
        most = limit if isinstance(part, Chance) else np.inf
        return replace(part, raw=np.clip(np.asarray(part.raw), least, most))

    return jax.tree.map(clip, model, is_leaf=lambda part: isinstance(part, AbstractParameter))


def per_state(value: Numbers, name: str, shape: tuple[int, ...] | None = None) -> AnyArray:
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


def location_condition(location: AnyArray, scale: Positive) -> float:
    """The condition number of a location: its size in units of the `scale`."""
    return condition_number(location, host_exp(scale.raw))


def largest(parameter: Positive) -> float:
    """The largest entry, for a condition number: 0 if it is traced, and never an overflow."""
    if isinstance(parameter.raw, jax.core.Tracer):
        return 0.0
    return math.exp(min(float(np.asarray(parameter.raw).max()), 700))
