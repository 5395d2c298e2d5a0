"""Keeps padding and missing steps away from a family of the user's own."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from jaxhmm.statespace.algebra.matrices import Path, Stack, stand_in, where_rows
from jaxhmm.statespace.observations.base import AbstractObservation, Data


class Guarded(AbstractObservation):
    """`family`, shown a step that was seen in place of each that was not. Those count for 0."""

    family: AbstractObservation

    def energy(self, x: Path, data: Data) -> Float[Array, "T #N"]:
        return _where_seen(self.family.energy, x, data)

    def gradient(self, x: Path, data: Data) -> Path:
        return _where_seen(self.family.gradient, x, data)

    def curvature(self, x: Path, data: Data, dense: bool) -> Stack:
        return _where_seen(lambda x, data: self.family.curvature(x, data, dense), x, data)

    def stiffness(self, x: Path, data: Data) -> Float[Array, "#T #d"]:
        return _where_seen(self.family.stiffness, x, data)

    def rounding(self, x: Path, data: Data) -> Path:
        return _where_seen(self.family.rounding, x, data)

    def state_dim(self, channels: int) -> int | None:
        return self.family.state_dim(channels)

    def num_channels(self, dim: int | None, steps: int) -> int:
        return self.family.num_channels(dim, steps)

    def sample(self, key: PRNGKeyArray, x: Path, data: Data) -> Array:
        return self.family.sample(key, x, data)

    def check(self, data: Data, dim: int) -> tuple[Bool[np.ndarray, "T N"] | bool, str]:
        return self.family.check(data, dim)

    def newton_is_safe(self, step: Path) -> Bool[Array, ""]:
        return self.family.newton_is_safe(step)

    @property
    def convex(self) -> bool:
        return self.family.convex

    @property
    def quadratic(self) -> bool:
        return self.family.quadratic

    @property
    def separable(self) -> bool:
        return self.family.separable


def seen_steps(x: Path, data: Data) -> tuple[Bool[Array, " T"], Path, Data]:
    """The steps at which something was seen, and the states and data with one in the others."""
    seen = ~jnp.isnan(data.y).all(1)
    x, data = jax.tree.map(lambda a: stand_in(seen, a) if len(a) == len(seen) else a, (x, data))
    return seen, x, data


def _where_seen(method: Callable[[Path, Data], Array], x: Path, data: Data) -> Array:
    seen, x, data = seen_steps(x, data)
    return where_rows(seen, method(x, data))
