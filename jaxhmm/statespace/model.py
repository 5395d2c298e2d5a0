"""Hidden Markov models with a continuous state."""

import operator
from collections.abc import Iterable

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from jaxhmm.core.frames import ColumnNames
from jaxhmm.core.models import AbstractModel
from jaxhmm.core.reader import keeps_labels
from jaxhmm.core.sequences import PerStep
from jaxhmm.core.types import Numbers, Series
from jaxhmm.runtime import precision
from jaxhmm.runtime.arrays import AnyArray, float_dtype, is_traced
from jaxhmm.runtime.buckets import bucket, pad_rows, trim_rows
from jaxhmm.runtime.programs import compiled_for
from jaxhmm.runtime.settings import entry_point
from jaxhmm.statespace.dynamics import AbstractDynamics
from jaxhmm.statespace.energy.conditioning import needs_float64
from jaxhmm.statespace.energy.problem import Dataset, Problem, check_entries, with_loading
from jaxhmm.statespace.energy.window import Rows, Shared, WindowEnergy, sum_by_sequence
from jaxhmm.statespace.kalman import prediction
from jaxhmm.statespace.kalman.prediction import FilteredPath, PathForecast
from jaxhmm.statespace.observations import AbstractObservation


class StateSpaceModel(AbstractModel):
    """A hidden path x of shape (n, d) that moves by `dynamics` and is seen through `observation`.

    Its joint law is p(x, y) = p(x_0) Π p(x_t | x_{t-1}) Π p(y_t | x_t).

    Args:
        dynamics: the law of the path, from `jaxhmm.dynamics`.
        observation: the law of y_t given x_t, from `jaxhmm.observations`.
        names: as for `HMM`.

    Raises:
        ValueError: if either part is of another kind.

    >>> from jaxhmm import dynamics, observations
    >>> model = StateSpaceModel(dynamics.LinearGaussian(0.9, 0.19), observations.Normal(1.0))
    >>> print(f"{model.energy([0.0, 0.0], [1.0, -1.0]):.4f}")
    3.8454
    """

    dynamics: AbstractDynamics
    observation: AbstractObservation
    names: ColumnNames | None = eqx.field(static=True)

    def __init__(
        self,
        dynamics: AbstractDynamics,
        observation: AbstractObservation,
        names: Iterable[Iterable[str]] | None = None,
    ) -> None:
        if not isinstance(dynamics, AbstractDynamics):
            raise ValueError(f"dynamics must come from jaxhmm.dynamics, but is {dynamics!r}.")
        if not isinstance(observation, AbstractObservation):
            raise ValueError(
                f"observation must come from jaxhmm.observations, but is {observation!r}."
            )
        self.dynamics, self.observation, self.names = dynamics, observation, ColumnNames.read(names)

    def problem(self, y: Series, inputs: Series | None = None) -> Problem:
        # The model joined with checked data, as the algorithms take it.
        if self.names is not None:
            self.names.check(ColumnNames.of(y, inputs))
        return check_entries(Dataset.read(y, inputs).joined(self.dynamics, self.observation))

    @entry_point
    def energy(self, x: Series, y: Series, inputs: Series | None = None) -> Float[Array, "*B"]:
        """U = -log p(x, y) with all its constants, in O(n) steps.

        Args:
            x: a path of shape (n, d), or one for each sequence of `y`.
            y, inputs: as for `map_path`.

        Returns:
            A scalar, or shape (B,) for many sequences.

        Raises:
            ValueError: if the shapes disagree, an observation is impossible, or a variance is 0.
        """
        problem = self.problem(y, inputs)
        problem.shared.require_density("The energy")
        widened = not is_traced(x) and needs_float64(self, problem)
        with precision.float64(widened):
            problem = problem.joined(self.dynamics, self.observation) if widened else problem
            path = pad_rows(problem.read_path(x, "x"), bucket(problem.steps), float_dtype())
            lengths = problem.lengths if problem.many else None
            program = compiled_for(_energy, problem.entries)
            energy = program(problem.shared, problem.padded(), path, lengths)
        return precision.narrowed(energy) if widened else energy

    @entry_point
    @keeps_labels
    def filter(
        self, y: Series, *, inputs: Series | None = None, previous: FilteredPath | None = None
    ) -> FilteredPath:
        """The law of x_t given y_0, ..., y_t, by Kalman's filter in square roots.

        It is exact for normal observations. For counts it is the Gaussian approximation of on-line
        neural decoding: each step's posterior is replaced by the normal law at its mode, and a flat
        start by one with a standard deviation of 10 in the predictor.

        Args:
            y, inputs: as for `map_path`.
            previous: the result for the steps before these. The log-likelihood then covers both.

        Returns:
            A `FilteredPath`, with `mean` and `std` of shape (n, d).

        Raises:
            ValueError: if the data does not fit the model, or the model is not linear.
        """
        return prediction.filter_path(self, y, inputs, previous)

    @entry_point
    def forecast(
        self,
        y: Series,
        num_steps: int,
        *,
        inputs: Series | None = None,
        future_inputs: Numbers | None = None,
    ) -> PathForecast:
        """The means and standard deviations of the steps after one sequence.

        They are exact for normal observations, and for counts follow from Laplace's approximation.
        A parameter that varies in time must cover the steps ahead too.

        Args:
            y, inputs: as for `map_path`.
            num_steps: H, the steps ahead.
            future_inputs: the covariates of those steps, of shape (H, p).

        Returns:
            A `PathForecast`, whose `mean` and `std` of the observations have shape (H, N).

        Raises:
            ValueError: for many sequences, if the model is not linear, or if `future_inputs` is
                needed and is missing.
        """
        return prediction.forecast(self, y, num_steps, inputs, future_inputs)

    @entry_point
    def residuals(
        self, y: Series, *, inputs: Series | None = None, key: PRNGKeyArray | None = None
    ) -> PerStep:
        """Φ⁻¹(P(Y_t ≤ y_t | y_0, ..., y_{t-1})) in each column, by the filter.

        For normal observations they are the errors of one-step forecasts over their standard
        deviations. Under the model, each column's are independent and standard normal.

        Args:
            y, inputs: as for `map_path`.
            key: for counts, as for `HMM.residuals`.

        Returns:
            Shape (n, N), with NaN where y is missing, or where a flat start gives no forecast.

        Raises:
            ValueError: as for `filter`.
        """
        return prediction.residuals(self, y, inputs, key)

    @entry_point
    def sample(
        self,
        key: PRNGKeyArray,
        num_steps: int,
        inputs: Numbers | None = None,
        dim: int | None = None,
    ) -> tuple[Float[AnyArray, "n d"], AnyArray]:
        """Simulates a path and its observations.

        Args:
            key: the source of randomness.
            num_steps: n.
            inputs: covariates of shape (n,) or (n, p).
            dim: the number of states where the parameters leave it open; the default is 1.

        Returns:
            The path, of shape (n, d), and the observations, of shape (n, N).

        Raises:
            ValueError: if the sizes disagree, the start is flat, or a part has no sampler.

        >>> from jaxhmm import dynamics, observations
        >>> model = StateSpaceModel(dynamics.LinearGaussian(0.9, 0.19), observations.Normal(1.0))
        >>> [part.shape for part in model.sample(jax.random.key(0), 50)]
        [(50, 1), (50, 1)]
        """
        if operator.index(num_steps) < 1:
            raise ValueError(f"num_steps is {num_steps}, but it must be at least 1.")
        family = with_loading(self.dynamics, self.observation)
        channels = family.num_channels(dim or self.dynamics.state_dim, num_steps)
        problem = self.problem(np.broadcast_to(False, (num_steps, channels)), inputs)
        if dim not in (None, problem.dim):
            raise ValueError(f"dim is {dim}, but the model has {problem.dim} states.")
        widened = not is_traced(key) and needs_float64(self, problem)
        with precision.float64(widened):
            problem = problem.joined(self.dynamics, self.observation) if widened else problem
            # Rejection samplers pass over their draws several times.
            x, y = compiled_for(_sample, problem.entries, 8)(problem.shared, problem.padded(), key)
            draws = trim_rows(x, num_steps), trim_rows(y, num_steps)
        return jax.device_get(draws) if widened else draws


def _energy(shared: Shared, rows: Rows, x: Array, lengths: Array | None) -> Array:
    return sum_by_sequence(WindowEnergy.whole(shared, rows).terms(x), lengths)


def _sample(shared: Shared, rows: Rows, key: PRNGKeyArray) -> tuple[Array, Array]:
    window, (path_key, data_key) = WindowEnergy.whole(shared, rows), jax.random.split(key)
    x = jnp.where(window.free[:, None], window.prior.sample(path_key, len(window.free)), 0)
    return x, window.observation.sample(data_key, x, window.data)
