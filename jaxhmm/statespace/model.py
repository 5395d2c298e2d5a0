"""Hidden Markov models with a continuous state."""

import functools
import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from jaxhmm.core.models import AbstractModel
from jaxhmm.runtime import precision
from jaxhmm.runtime.arrays import float_dtype, is_traced
from jaxhmm.runtime.buckets import bucket, pad_rows, trim_rows
from jaxhmm.runtime.settings import entry_point
from jaxhmm.statespace.dynamics import AbstractDynamics
from jaxhmm.statespace.energy.conditioning import needs_float64
from jaxhmm.statespace.energy.problem import Problem, Rows, Shared, check_entries, read_problem
from jaxhmm.statespace.energy.window import Window
from jaxhmm.statespace.observations import AbstractObservation


class StateSpaceModel(AbstractModel):
    """A hidden path x of shape (n, d) that moves by `dynamics` and is seen through `observation`.

    >>> from jaxhmm import dynamics, observations
    >>> model = StateSpaceModel(dynamics.LinearGaussian(0.9, 0.19), observations.Normal(1.0))
    >>> print(f"{model.energy([0.0, 0.0], [1.0, -1.0]):.4f}")
    3.8454
    """

    dynamics: AbstractDynamics
    observation: AbstractObservation

    def __init__(self, dynamics: AbstractDynamics, observation: AbstractObservation) -> None:
        if not isinstance(dynamics, AbstractDynamics):
            raise ValueError(f"dynamics must come from jaxhmm.dynamics, but is {dynamics!r}.")
        if not isinstance(observation, AbstractObservation):
            raise ValueError(
                f"observation must come from jaxhmm.observations, but is {observation!r}."
            )
        self.dynamics, self.observation = dynamics, observation

    def problem(self, y: Any, inputs: Any = None) -> Problem:
        """The model joined with checked data, as the algorithms take it."""
        return check_entries(read_problem(self.dynamics, self.observation, y, inputs))

    @entry_point
    def energy(self, x: Any, y: Any, inputs: Any = None) -> Float[Array, "*B"]:
        """U = -log p(x, y) with all its constants, for each sequence, in O(n) steps."""
        problem = self.problem(y, inputs)
        if not is_traced(x) and needs_float64(self, problem):
            with precision.float64():
                energy = self.energy(x, y, inputs)
            return precision.narrowed(energy)
        size = bucket(problem.steps)
        path = pad_rows(problem.read_path(x, "x"), size, float_dtype())
        return _energy(problem.shared, problem.padded(size), path, problem.lengths, problem.many)

    @entry_point
    def sample(
        self, key: PRNGKeyArray, num_steps: int, inputs: Any = None, dim: int | None = None
    ) -> tuple[Float[Array, "n d"], Array]:
        """Simulates a path and its observations, of shapes (n, d) and (n, N).

        `dim` gives the number of states where the parameters leave it open; the default is 1.
        """
        if operator.index(num_steps) < 1:
            raise ValueError(f"num_steps is {num_steps}, but it must be at least 1.")
        channels = self.observation.num_channels(dim or self.dynamics.state_dim, num_steps)
        problem = self.problem(np.broadcast_to(False, (num_steps, channels)), inputs)
        if dim not in (None, problem.dim):
            raise ValueError(f"dim is {dim}, but the model has {problem.dim} states.")
        if not is_traced(key) and needs_float64(self, problem):
            with precision.float64():
                return jax.device_get(self.sample(key, num_steps, inputs, dim))
        x, y = _sample(problem.shared, problem.padded(bucket(num_steps)), key)
        return trim_rows(x, num_steps), trim_rows(y, num_steps)


@functools.partial(jax.jit, static_argnums=4)
def _energy(shared: Shared, rows: Rows, x: Array, lengths: Array, many: bool) -> Array:
    return sum_by_sequence(Window.whole(shared, rows).terms(x), lengths, many)


def sum_by_sequence(terms: Float[Array, "T #d"], lengths: Array, many: bool) -> Float[Array, "*B"]:
    if not many:
        return jnp.sum(terms)
    trial = jnp.searchsorted(jnp.cumsum(lengths), jnp.arange(len(terms)), side="right")
    return jax.ops.segment_sum(jnp.sum(terms, 1), trial, len(lengths), indices_are_sorted=True)


@jax.jit
def _sample(shared: Shared, rows: Rows, key: PRNGKeyArray) -> tuple[Array, Array]:
    window, (path_key, data_key) = Window.whole(shared, rows), jax.random.split(key)
    x = jnp.where(window.free[:, None], window.prior.sample(path_key, len(window.free)), 0)
    return x, window.observation.sample(data_key, x, window.data)
