"""Constrained parameters, stored so that any optimiser's update leaves them valid.

Each holds an unconstrained float array, `raw`, and reads back as `value`.
"""

import abc
from typing import Any, ClassVar, Literal, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PyTree

from jaxhmm.core.checks import finite_array, require
from jaxhmm.core.linalg import einsum
from jaxhmm.core.logspace import finite_or_zero, logsumexp, safe_log
from jaxhmm.core.records import replace
from jaxhmm.core.types import Numbers
from jaxhmm.runtime.arrays import AnyArray, is_traced, namespace, to_device, to_jax
from jaxhmm.runtime.buckets import stays_on_device
from jaxhmm.runtime.fusion import select
from jaxhmm.runtime.precision import condition_number, exact_namespace, stored

# Stands for log 0, which weight decay would turn into NaN. Its exponential is 0 in float64 too.
_LOG_ZERO = -1e4
# Enough for a row of several probabilities typed to three decimals.
_ROW_SUM_TOLERANCE = 5e-3


class AbstractParameter(eqx.Module):
    """An unconstrained array and the map from it to valid values."""

    raw: eqx.AbstractVar[Array]
    # The scale on which its intervals are symmetric.
    link: ClassVar[Literal["identity", "log", "logit", "variances"]] = "identity"
    # Whether it is stored like a logarithm, so that a step of 1 means the same in any units.
    logarithmic: ClassVar[bool] = True
    # Equinox's own is slow, since it makes a pytree of each bound method.
    __getattribute__ = object.__getattribute__

    @property
    @abc.abstractmethod
    def value(self) -> Array:
        """The parameter in its natural units."""

    @property
    def shape(self) -> tuple[int, ...]:
        return self.raw.shape

    @property
    def entries(self) -> Array:
        """An array laid out like `value`, in which equal entries stand for equal values."""
        return self.raw

    def with_entries(self, entries: Array, held: Bool[AnyArray, "..."]) -> Self:
        """With these `entries`. Where they must be adjusted, those that are `held` are not."""
        return replace(self, raw=entries)

    def coordinates(self, held: Bool[np.ndarray, "..."] | None) -> Bool[AnyArray, "..."]:
        """The degrees of freedom among `raw`, when some of the `entries` are `held`."""
        return np.ones(self.shape, bool) if held is None else ~held

    def for_ties(self, chosen: Bool[np.ndarray, "..."]) -> Bool[np.ndarray, "..."]:
        """The `chosen` entries, shaped so that those along the first axis share a value."""
        return chosen

    def laid_out(self, flags: Bool[np.ndarray, "..."]) -> Bool[np.ndarray, "..."]:
        """`flags` for `raw`, as flags for the `entries`."""
        return flags

    @property
    def predictor(self) -> Array:
        """The value on its link scale."""
        return self.raw

    def with_predictor(self, predictor: Array) -> Self:
        return replace(self, raw=predictor)


class Plain(AbstractParameter):
    """A bare array, for code that treats all parameters alike."""

    raw: Any
    logarithmic: ClassVar[bool] = False

    @property
    def value(self) -> Array:
        return self.raw


class Positive(AbstractParameter):
    """Positive numbers, stored as logarithms."""

    raw: Float[Array, "*shape"]
    link: ClassVar = "log"

    def __init__(self, value: Numbers, name: str, condition: float = 1.0) -> None:
        value = finite_array(value, name)
        require(value > 0, value, name, "it must be positive")
        self.raw = stored(namespace(value).log(value), condition)

    @property
    def value(self) -> Float[Array, "*shape"]:
        if stays_on_device(self.raw):
            return jnp.exp(self.raw)
        with np.errstate(over="ignore"):
            return to_jax(np.asarray(np.exp(np.asarray(self.raw))))

    def at_most(self, limit: float) -> Self:
        return replace(self, raw=jnp.minimum(self.raw, np.log(limit)))


class Probabilities(AbstractParameter):
    """Laws along the last axis, stored as logits.

    The zeros that it is built with are structural, and `allowed` is 0 there. It is an array so that
    models with different zeros can be stacked, and of floats so that `jax.grad` accepts it. It has
    no gradient, and weight decay moves no entry to or from 0.
    """

    raw: Float[Array, "*rows V"]
    allowed: Float[Array, "*rows V"]
    link: ClassVar = "logit"

    def __init__(self, value: Numbers, name: str) -> None:
        value = check_probabilities(value, name)
        self.raw, self.allowed = to_device(_logits(value)), to_device(value != 0)

    @property
    def support(self) -> Bool[AnyArray, "*rows V"]:
        """False at the structural zeros."""
        return (self.allowed if is_traced(self.allowed) else np.asarray(self.allowed)) != 0

    @property
    def _has_zeros(self) -> bool:
        return not self.support.all()

    @property
    def log_value(self) -> Float[Array, "*rows V"]:
        logits = select(self.allowed == 0, self.raw + _LOG_ZERO, self.raw)
        top = jnp.max(jax.lax.stop_gradient(logits), -1, keepdims=True)
        log_total = jnp.log(jnp.sum(jnp.exp(logits - top), -1, keepdims=True))
        # A NaN logit makes its whole row NaN.
        return select(logits <= top + _LOG_ZERO / 2, -np.inf, logits - top) - log_total

    @property
    def value(self) -> Float[Array, "*rows V"]:
        if stays_on_device(self.raw) or is_traced(self.allowed):
            return jnp.exp(self.log_value)
        return to_jax(self.exact.astype(jax.dtypes.canonicalize_dtype(self.raw.dtype)))

    @property
    def exact(self) -> Float[np.ndarray, "*rows V"]:
        """A known `value`, in NumPy's float64. That compiles nothing."""
        weights = np.asarray(self.raw).astype(np.float64)
        weights += _LOG_ZERO * (np.asarray(self.allowed) == 0)
        with np.errstate(invalid="ignore"):
            weights -= weights.max(-1, keepdims=True)
        np.exp(weights, out=weights)
        weights /= weights.sum(-1, keepdims=True)
        return weights

    @property
    def entries(self) -> Float[Array, "*rows V"]:
        return self.log_value

    def with_entries(self, entries: Array, held: Bool[AnyArray, "..."]) -> Self:
        # The others keep their proportions, and share what is left.
        left = 1 - jnp.sum(jnp.where(held, jnp.exp(entries), 0), -1, keepdims=True)
        others = jnp.where(held, -jnp.inf, entries)
        total = finite_or_zero(logsumexp(others, -1, keepdims=True))
        others += jnp.log(jnp.maximum(left, jnp.finfo(left.dtype).eps)) - total
        return replace(self, raw=jnp.maximum(jnp.where(held, entries, others), _LOG_ZERO))

    def coordinates(self, held: Bool[np.ndarray, "..."] | None) -> Bool[AnyArray, "..."]:
        # The likeliest entry of each row is the reference for the others.
        xp, free = namespace(self), self.support if held is None else self.support & ~held
        largest = xp.argmax(xp.where(free, self.raw, -np.inf), -1, keepdims=True)
        return free & (np.indices(self.shape)[-1] != largest)

    def from_counts(self, counts: Float[Array, "*rows V"]) -> Self:
        """Laws in proportion to `counts`, with the same zeros. A row of no counts is kept."""
        total = jnp.sum(counts, -1, keepdims=True)
        logits = _logits(counts / jnp.where(total > 0, total, 1))
        return replace(self, raw=jnp.where(total > 0, logits, self.raw))


class Covariance(AbstractParameter):
    """Positive definite matrices, stored as Cholesky factors.

    The diagonal is stored as logarithms and each row relative to its diagonal entry, so that an
    optimiser's step means the same in any units.
    """

    raw: Float[Array, "*batch D D"]
    link: ClassVar = "variances"

    def __init__(self, value: Numbers, name: str) -> None:
        value = finite_array(value, name)
        if value.ndim < 2 or value.shape[-1] != value.shape[-2]:
            raise ValueError(f"{name} must hold square matrices, but has shape {value.shape}.")
        if not is_traced(value):
            _check_positive_definite(np.asarray(value), name)
        raw = _packed(namespace(value).linalg.cholesky(value))
        # A column that the others nearly determine has large entries, whose squares must cancel.
        self.raw = stored(raw, condition_number(namespace(raw).tril(raw, -1) ** 2, 1))

    def coordinates(self, held: Bool[np.ndarray, "..."] | None) -> Bool[AnyArray, "..."]:
        return np.tril(super().coordinates(held))

    def mapped(self, lower: Float[np.ndarray, "D D"]) -> Self:
        """The covariance after multiplying by a `lower` triangular matrix of positive diagonal."""
        return jax.tree.map(
            lambda _: _packed(einsum("ij,...jk->...ik", lower, self.cholesky)), self
        )

    @property
    def cholesky(self) -> Float[Array, "*batch D D"]:
        xp = exact_namespace(self)
        identity = xp.broadcast_to(xp.eye(self.shape[-1], dtype=self.raw.dtype), self.shape)
        diagonal = xp.exp(xp.diagonal(self.raw, axis1=-2, axis2=-1))
        return diagonal[..., None] * (xp.tril(self.raw, -1) + identity)

    @property
    def value(self) -> Float[Array, "*batch D D"]:
        factor = self.cholesky
        if isinstance(factor, np.ndarray):
            return factor @ factor.mT
        return einsum("...ik,...jk->...ij", factor, factor)


class Anchor(AbstractParameter):
    """An origin that other parameters are measured from. It adds no freedom to the model."""

    raw: Any

    @property
    def value(self) -> Float[Array, "*shape"]:
        return self.raw


def has_zeros(model: PyTree) -> bool:
    """Whether `model` has structural zeros that tell its states apart."""
    parts = jax.tree.leaves(model, is_leaf=lambda part: hasattr(type(part), "_has_zeros"))
    return any(getattr(part, "_has_zeros", False) for part in parts)


def check_probabilities(value: Numbers, name: str) -> AnyArray:
    """`value` as laws along the last axis. A bad law raises, or if traced makes all of them NaN."""
    value = finite_array(value, name)
    if value.ndim == 0 or value.shape[-1] == 0:
        raise ValueError(f"{name} must hold probabilities, but has shape {value.shape}.")
    total = value.sum(-1)
    close = abs(total - 1) <= _ROW_SUM_TOLERANCE
    if is_traced(value):
        # The sums only correct rounding, so each entry keeps its own derivative.
        total = jnp.where(close.all() & (value >= 0).all(), total, jnp.nan)
        return value / jax.lax.stop_gradient(total)[..., None]
    require(value >= 0, value, name, "a probability cannot be negative")
    require(close, total, f"The sum of {name}", "it must be 1; divide the row by its sum")
    return value / total[..., None]


def _packed(factor: Any) -> Any:
    """Cholesky factors as `Covariance` stores them."""
    xp = namespace(factor)
    diagonal = xp.diagonal(factor := xp.asarray(factor), axis1=-2, axis2=-1)[..., None]
    on_diagonal = np.broadcast_to(np.eye(factor.shape[-1], dtype=bool), factor.shape)
    return xp.where(on_diagonal, xp.log(diagonal), factor / diagonal)


def _logits(probs: AnyArray) -> AnyArray:
    if is_traced(probs):
        return jnp.maximum(safe_log(jnp.asarray(probs)), _LOG_ZERO)
    with np.errstate(divide="ignore"):
        return np.maximum(np.log(probs), _LOG_ZERO)


def _check_positive_definite(value: np.ndarray, name: str) -> None:
    variances = np.diagonal(value, axis1=-2, axis2=-1)
    require(variances > 0, variances, f"The diagonal of {name}", "a variance must be positive")
    correlation = value / np.sqrt(variances[..., :, None] * variances[..., None, :])
    asymmetry = np.abs(correlation - np.swapaxes(correlation, -1, -2))
    require(asymmetry < 1e-4, value, name, "a covariance must be symmetric")
    smallest = np.linalg.eigvalsh(correlation)[..., 0]
    what = f"The smallest eigenvalue of the correlations in {name}"
    require(smallest > 1e-15, smallest, what, "a covariance must be positive definite")
