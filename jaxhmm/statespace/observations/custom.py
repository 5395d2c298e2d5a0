"""Observations given by any differentiable log-density."""

from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from jaxhmm.statespace.algebra.matrices import Path
from jaxhmm.statespace.observations.base import AbstractObservation, Data
from jaxhmm.statespace.observations.guarded import seen_steps
from jaxhmm.statespace.parameters import Function


class Custom(AbstractObservation):
    """The user's own log p(y_t | x_t).

    Args:
        log_density: a function or equinox module of one step, `(x, y)` or `(x, y, inputs)`. If it
            returns one term for each channel, single entries may be missing; if it returns a
            scalar, only whole steps.
        dim: the number of states, unless the dynamics fix it or each channel has its own.
        concave: a promise that it is concave in x, which lets `map_path` bound its error.
        sampler: `(key, x)` or `(key, x, inputs)` to one observation, needed only to simulate.

    Raises:
        ValueError: unless `log_density` is callable.

    >>> quartic = Custom(lambda x, y: -((y - x) ** 4), concave=True)
    >>> quartic.log_density(1.0, 3.0)
    -16.0
    """

    _log_density: Function
    dim: int | None = eqx.field(static=True)
    concave: bool = eqx.field(static=True)
    sampler: Callable | None = eqx.field(static=True)

    def __init__(
        self,
        log_density: Callable,
        dim: int | None = None,
        concave: bool = False,
        sampler: Callable | None = None,
    ) -> None:
        self._log_density = Function(log_density, "log_density")
        self.dim, self.concave, self.sampler = dim, concave, sampler

    @property
    def log_density(self) -> Callable:
        return self._log_density.value

    @property
    def convex(self) -> bool:
        return self.concave

    def state_dim(self, channels: int) -> int | None:
        return self.dim

    def num_channels(self, dim: int | None, steps: int) -> int:
        return dim or self.dim or 1

    def energy(self, x: Path, data: Data) -> Float[Array, "T #N"]:
        missing = jnp.isnan(data.y)
        # Values that were seen stand in for the missing ones, which keeps NaN out of derivatives.
        _, x, data = seen_steps(x, data)
        least = jnp.nanmin(data.y, 0, keepdims=True)
        least = jnp.where(jnp.isnan(least), jnp.nan_to_num(jnp.nanmin(least), nan=1), least)
        y = jnp.where(jnp.isnan(data.y), jax.lax.stop_gradient(least), data.y)
        terms = -jax.vmap(self.log_density)(x, y, *_covariates(data)).reshape(len(x), -1)
        if terms.shape != y.shape:
            terms, missing = jnp.sum(terms, 1, keepdims=True), jnp.any(missing, 1, keepdims=True)
        return jnp.where(missing, 0, terms)

    def check(self, data: Data, dim: int) -> tuple[Bool[np.ndarray, "T N"] | bool, str]:
        missing = np.isnan(data.y)
        partly = missing & ~np.all(missing, 1, keepdims=True)
        if np.any(partly):
            x = jnp.zeros((len(data.y), dim))
            if jax.eval_shape(self.energy, x, data).shape != data.y.shape:
                return ~partly, "log_density must return a term for each channel to allow that"
        return super().check(data, dim)

    def sample(self, key: PRNGKeyArray, x: Path, data: Data) -> Array:
        if self.sampler is None:
            raise ValueError("To simulate Custom observations, give them a sampler.")
        keys = jax.random.split(key, len(x))
        return jax.vmap(self.sampler)(keys, x, *_covariates(data)).reshape(len(x), -1)


def _covariates(data: Data) -> tuple:
    return () if data.inputs is None else (data.inputs,)
