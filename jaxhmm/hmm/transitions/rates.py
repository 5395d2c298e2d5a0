"""The parameters of a chain in continuous time: its rates, and the effects of covariates."""

from typing import ClassVar

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxhmm.core.checks import finite_array, require
from jaxhmm.core.parameters import AbstractParameter
from jaxhmm.core.types import Numbers
from jaxhmm.runtime.arrays import AnyArray, is_traced, known, namespace, to_device, to_jax

# Enough for a row of rates typed to three digits.
_ROW_SUM_TOLERANCE = 1e-2


class Rates(AbstractParameter):
    """A matrix whose rows sum to 0, stored as the logarithms off its diagonal.

    Its zeros there are structural, and are marked by `allowed` as those of `Probabilities` are.
    """

    raw: Float[Array, "K K"]
    allowed: Float[Array, "K K"]
    link: ClassVar = "log"

    def __init__(self, value: Numbers, name: str) -> None:
        value = finite_array(value, name)
        if value.ndim != 2 or len(value) != value.shape[1] or len(value) == 0:
            raise ValueError(f"{name} must have shape (K, K), but has shape {value.shape}.")
        xp = namespace(value)
        rates, diagonal = value * (1 - np.eye(len(value))), xp.diagonal(value)
        leaving = rates.sum(1)
        balanced = (abs(leaving + diagonal) <= _ROW_SUM_TOLERANCE * leaving) | ~diagonal.any()
        require(rates >= 0, value, name, "a rate from one state to another cannot be negative")
        rule = "it must be 0: a diagonal entry is minus the sum of the others in its row"
        require(balanced, leaving + diagonal, f"The sum of {name}", rule)
        logs = xp.log(xp.where(rates == 0, 1, rates))
        self.raw = to_device(xp.where(balanced.all(), logs, np.nan))
        self.allowed = to_device(rates != 0)

    @property
    def support(self) -> Bool[AnyArray, "K K"]:
        return known(self.allowed) != 0

    @property
    def log_value(self) -> Float[Array, "K K"]:
        """Off the diagonal."""
        return jnp.where(self.allowed == 0, -np.inf, self.raw)

    @property
    def value(self) -> Float[Array, "K K"]:
        xp, raw = namespace(self), known(self.raw)
        return to_jax(with_diagonal(xp.where(self.support, xp.exp(raw), 0)))

    def coordinates(self, held: Bool[np.ndarray, "..."] | None) -> Bool[AnyArray, "K K"]:
        return self.support if held is None else self.support & ~held

    def for_ties(self, chosen: Bool[np.ndarray, "K K"]) -> Bool[np.ndarray, " KK"]:
        return (chosen & _possible(self.allowed)).ravel()


class Effects(AbstractParameter):
    """The coefficients of log rates. Those of a rate that is not `allowed` are zero."""

    raw: Float[Array, "K K F"]
    allowed: Float[Array, "K K"]
    logarithmic: ClassVar[bool] = False

    def __init__(self, value: Float[AnyArray, "K K F"], allowed: Float[Array, "K K"]) -> None:
        self.raw, self.allowed = to_device(value), allowed

    @property
    def entries(self) -> Float[Array, "K K F"]:
        xp, (raw, allowed) = namespace(self), known((self.raw, self.allowed))
        return xp.where(allowed[..., None] != 0, raw, 0)  # pyright: ignore[reportReturnType]

    @property
    def value(self) -> Float[Array, "K K F"]:
        return to_jax(self.entries)

    def coordinates(self, held: Bool[np.ndarray, "..."] | None) -> Bool[AnyArray, "K K F"]:
        free = (known(self.allowed) != 0)[..., None] & np.ones(self.shape, bool)
        return free if held is None else free & ~held

    def for_ties(self, chosen: Bool[np.ndarray, "K K F"]) -> Bool[np.ndarray, "KK F"]:
        return (chosen & _possible(self.allowed)[..., None]).reshape(-1, chosen.shape[-1])


def _possible(allowed: Float[Array, "K K"]) -> Bool[np.ndarray, "K K"]:
    if is_traced(allowed):
        raise ValueError("To tie rates, build the model outside jit, where its zeros are known.")
    return np.asarray(allowed) != 0


def with_diagonal(rates: Float[AnyArray, "*T K K"]) -> Float[AnyArray, "*T K K"]:
    """Rates with zeros on the diagonal, as a matrix whose rows sum to 0."""
    diagonal = np.broadcast_to(np.eye(rates.shape[-1], dtype=bool), rates.shape)
    return namespace(rates).where(diagonal, 0 - rates.sum(-1, keepdims=True), rates)
