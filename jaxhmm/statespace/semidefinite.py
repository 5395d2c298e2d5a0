"""Covariances with variances of exactly zero, in some states or in some blends of them."""

from typing import ClassVar

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxhmm.core.checks import require
from jaxhmm.core.parameters import AbstractParameter, Covariance, Positive
from jaxhmm.core.types import Numbers
from jaxhmm.runtime.arrays import AnyArray, is_traced, namespace, to_device
from jaxhmm.statespace.algebra.matrices import product
from jaxhmm.statespace.parameters import square, variances

# A correlation's eigenvalue within this of zero is zero, as it would be but for float64's rounding.
_ROUNDING = 1e-13
# One this far below zero may still be rounding, in a matrix that was once in float32.
_MOST_NEGATIVE = 1e-5


class Semidefinite(AbstractParameter):
    """A scalar, diagonal or full covariance whose rank and whose zero variances never change.

    It is stored as `Positive` or `Covariance` would be. `free` marks the entries that count: a
    state that the earlier ones fix has no column in the factor, and one of no variance no row.
    """

    raw: Array
    free: tuple[bool, ...] = eqx.field(static=True)
    link: ClassVar = "variances"

    @property
    def factor(self) -> Float[Array, "*shape"]:
        free = self.coordinates(None)
        if self.raw.ndim < 2:
            return jnp.where(free, jnp.exp(self.raw / 2), 0)
        unit = jnp.where(np.eye(len(free), dtype=bool), 1, self.raw)
        return jnp.where(free, jnp.exp(jnp.diagonal(self.raw))[:, None] * unit, 0)

    @property
    def value(self) -> Float[Array, "*shape"]:
        factor = self.factor
        return factor**2 if factor.ndim < 2 else product(factor, factor.T)

    def coordinates(self, held: Bool[np.ndarray, "..."] | None) -> Bool[np.ndarray, "..."]:
        free = np.reshape(self.free, self.shape)
        return free if held is None else free & ~held


Variances = Positive | Covariance | Semidefinite


def noise_variances(value: Numbers, name: str) -> Variances:
    """Like `variances`, but zeros are allowed. Among traced entries, a list must show them."""
    array = square(value, name)
    if is_traced(array) and array.ndim == 1 and isinstance(value, list | tuple):
        return _diagonal(array, np.array([is_traced(x) or bool(x != 0) for x in value]), name)
    if is_traced(array):
        return variances(array, name)
    array = np.asarray(array)
    own = np.diagonal(array) if array.ndim == 2 else array
    require(
        own >= 0,
        own,
        f"The diagonal of {name}" if array.ndim == 2 else name,
        "a variance cannot be negative",
    )
    return _full(array, name) if array.ndim == 2 else _diagonal(array, own > 0, name)


def _diagonal(value: AnyArray, free: np.ndarray, name: str) -> Positive | Semidefinite:
    if free.all():
        return Positive(value, name)
    xp = namespace(value)
    return Semidefinite(to_device(xp.log(xp.where(free, value, 1))), tuple(free.ravel().tolist()))


def _full(value: Float[np.ndarray, "d d"], name: str) -> Covariance | Semidefinite:
    moving = np.diagonal(value) > 0
    scales = np.sqrt(np.where(moving, np.diagonal(value), 1))
    rest = value / np.outer(scales, scales)
    require(abs(rest - rest.T) < 1e-4, value, name, "a covariance must be symmetric")
    require(
        np.outer(moving, moving) | (value == 0),
        value,
        name,
        "a state of no variance has no covariance",
    )
    least = np.linalg.eigvalsh(rest)[0]
    if least > _ROUNDING:
        return Covariance(value, name)
    what = f"The smallest eigenvalue of the correlations in {name}"
    require(least > -_MOST_NEGATIVE, least, what, "a covariance must be positive semi-definite")
    factor, noise = np.zeros_like(rest), 10 * max(_ROUNDING, -least)
    for k in range(len(rest)):
        if rest[k, k] > noise:
            factor[k:, k] = rest[k:, k] / np.sqrt(rest[k, k])
            rest = rest - np.outer(factor[:, k], factor[:, k])
    pivots = np.diagonal(factor) > 0
    diagonal = np.where(pivots, np.diagonal(factor), 1)
    raw = np.tril(factor, -1) / diagonal[:, None] + np.diag(np.log(diagonal * scales))
    return Semidefinite(to_device(raw), tuple(np.tril(np.outer(moving, pivots)).ravel().tolist()))
