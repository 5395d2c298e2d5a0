"""A linear-Gaussian model as the Kalman recursions read it."""

from typing import NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxhmm.statespace.algebra.matrices import full
from jaxhmm.statespace.energy.window import Shared
from jaxhmm.statespace.observations import AbstractLinked

Square = Float[Array, "d d"]


class System(NamedTuple):
    """x_0 = mean + start · w_0 and x_t = transition · x_{t-1} + noise · w_t, for standard normal w.

    The `flat` states have flat entries of w_0, and columns of the identity in `start`.
    """

    transition: Square
    noise: Square
    mean: Float[Array, " d"]
    start: Square
    flat: Bool[np.ndarray, " d"]
    family: AbstractLinked

    @classmethod
    def of(cls, shared: Shared) -> Self:
        prior, family = shared.prior, shared.observation
        assert prior.gaussian_parts is not None and isinstance(family, AbstractLinked)
        transition, noise, start = prior.gaussian_parts
        flat = np.logical_not(prior.proper or [not prior.starts_flat] * prior.dim)
        return cls(
            full(transition),
            full(noise.factor),
            jnp.zeros(prior.dim) if start.mean is None else jnp.asarray(start.mean, float),
            jnp.where(flat[None], jnp.eye(prior.dim), full(start.factor)),
            flat,
            family,
        )


def is_linear(shared: Shared) -> bool:
    """Whether the path is normal, and is seen through linear predictors."""
    return shared.prior.gaussian and isinstance(shared.observation, AbstractLinked)


def require_linear(shared: Shared, what: str) -> None:
    if not is_linear(shared):
        raise ValueError(
            f"{what} needs linear normal dynamics, and a family with a linear predictor, such as "
            "observations.Normal or Poisson."
        )
