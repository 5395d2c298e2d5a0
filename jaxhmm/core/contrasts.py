"""The coefficients of logits, which mean something only relative to a reference outcome."""

from typing import Any, ClassVar, Self

import equinox as eqx
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxhmm.core.parameters import AbstractParameter
from jaxhmm.core.records import replace
from jaxhmm.runtime.arrays import AnyArray, is_traced, namespace, to_device, to_jax


class Contrasts(AbstractParameter):
    """Coefficients of logits, of shape (..., V, F). Those of a reference outcome are zero.

    The reference is outcome 0, or with `diagonal` outcome i in row i. It is not stored.
    """

    raw: Float[Array, "*rows V-1 F"]
    diagonal: bool = eqx.field(static=True)
    logarithmic: ClassVar[bool] = False

    def __init__(self, value: Float[AnyArray, "*rows V F"], diagonal: bool = False) -> None:
        self.diagonal, self.raw = diagonal, to_device(_without_reference(value, diagonal, True))

    @property
    def value(self) -> Float[Array, "*rows V F"]:
        return to_jax(self.entries)

    @property
    def entries(self) -> Float[Array, "*rows V F"]:
        return self.laid_out(self.raw if is_traced(self) else np.asarray(self.raw))

    def with_entries(self, entries: Array, held: Bool[AnyArray, "..."] | None = None) -> Self:
        return replace(self, raw=_without_reference(entries, self.diagonal, subtract=True))

    def coordinates(self, held: Bool[np.ndarray, "..."] | None) -> Bool[AnyArray, "..."]:
        if held is None:
            return np.ones(self.shape, bool)
        return ~_without_reference(held, self.diagonal, subtract=False)

    def laid_out(self, flags: Any) -> Any:
        xp, size = namespace(flags), self.shape[-2] + 1
        padded = xp.pad(flags, [(0, 0)] * (flags.ndim - 2) + [(1, 0), (0, 0)])
        if not self.diagonal:
            return padded
        source, target = np.indices((size, size))
        return padded[source, np.where(source == target, 0, target + (target < source))]


def _without_reference(full: Any, diagonal: bool, subtract: bool) -> Any:
    """The entries of `Contrasts` that are stored. With `subtract`, they are less the reference."""
    if not diagonal:
        return full[..., 1:, :] - full[..., :1, :] if subtract else full[..., 1:, :]
    states = np.arange(len(full))
    full = full - full[states, states][:, None] if subtract else full
    return full[states[:, None] != states[None]].reshape(len(full), len(full) - 1, full.shape[-1])
