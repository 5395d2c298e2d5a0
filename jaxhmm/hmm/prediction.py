"""What a hidden Markov model predicts: forecasts, and the residuals of one-step forecasts."""

from __future__ import annotations

import numbers
from typing import TYPE_CHECKING, ClassVar, cast

import equinox as eqx
import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from jaxhmm.core.containers import as_array
from jaxhmm.core.linalg import einsum
from jaxhmm.core.reader import as_matrix
from jaxhmm.core.records import record, replace
from jaxhmm.core.sequences import PerStep
from jaxhmm.core.types import Numbers, Series
from jaxhmm.emissions import AbstractEmission
from jaxhmm.emissions.base import Block, Inputs
from jaxhmm.hmm.autoregression import look_ahead, next_lags
from jaxhmm.hmm.data import Given, infer, read_inputs, read_instants, require_times
from jaxhmm.hmm.gaps import read_gaps
from jaxhmm.hmm.potentials import Potentials
from jaxhmm.runtime import precision
from jaxhmm.runtime.arrays import AnyArray
from jaxhmm.runtime.programs import compiled
from jaxhmm.runtime.settings import entry_point
from jaxhmm.trellis.kernels import blocks
from jaxhmm.trellis.kernels.forward import Filter, Forward
from jaxhmm.trellis.kernels.seams import Outputs
from jaxhmm.trellis.kernels.semirings import AbstractSemiring
from jaxhmm.trellis.model import AbstractTrellis

if TYPE_CHECKING:
    from jaxhmm.hmm.model import HMM


@record
class Forecast:
    """The next H steps. `probs`, of shape (H, K), are the laws of the states.

    An observation's law is the mixture of the states' emissions with those weights. For an
    autoregression it is a mixture over paths, of which only `mean` and `std` are given.

    >>> import jaxhmm as jh
    >>> hmm = jh.HMM([0.5, 0.5], [[0.9, 0.1], [0.2, 0.8]], jh.emissions.Normal([0.0, 4.0], 1.0))
    >>> round(float(hmm.forecast([-3.0], 2).std[0]), 2)
    1.56
    """

    probs: Float[Array, "H K"]
    emission: AbstractEmission
    inputs: Float[Array, "F H"] | None

    @property
    def mean(self) -> Float[Array, "H *event"]:
        return self._mean_and_std()[0]

    @property
    def std(self) -> Float[Array, "H *event"]:
        return self._mean_and_std()[1]

    @entry_point
    def log_prob(self, y: Numbers) -> Float[Array, " H"]:
        """The log-density of y[h] at each step h, given the data but not the other rows of y.

        Args:
            y: shape (H,) or (H, D).

        Returns:
            Shape (H,).

        Raises:
            ValueError: if y has another shape.
        """
        values = as_array(y, "y")
        shape = (len(self.probs), *self.emission.event_shape)
        if values.shape != shape:
            raise ValueError(f"y has shape {values.shape}, but the forecast's has shape {shape}.")
        # Copied, since JAX may read its arguments after the call has returned.
        return precision.in_float64(Forecast._log_prob, self, as_matrix(values).copy())

    @entry_point
    def _mean_and_std(self) -> tuple[Array, Array]:
        """A forecast is small, so it uses float64. It keeps that if rounding rivals the noise."""

        def tolerance(moments: tuple[Array, Array]) -> float:
            return precision.TOLERANCE * np.asarray(moments[1]).min()

        return precision.in_float64(Forecast._moments, self, tolerance=tolerance)

    @compiled
    def _log_prob(self, y: Float[AnyArray, "H D"]) -> Float[Array, " H"]:
        scores = self.emission.log_density(jnp.asarray(y, float).T, self.inputs)
        return jax.nn.logsumexp(scores.T, 1, b=self.probs)

    @compiled
    def _moments(self) -> tuple[Array, Array]:
        """The mean and the standard deviation."""
        means, variances = self.emission.moments(self.inputs)
        # Their sum must be 1 to more digits than float32 has, or a large level would shift.
        weights = (self.probs / jnp.sum(self.probs, 1, keepdims=True)).T[:, None]
        mean = jnp.sum(weights * means, 0)
        variance = jnp.sum(weights * (variances + (means - mean[None]) ** 2), 0)
        shape = (len(self.probs), *self.emission.event_shape)
        return mean.T.reshape(shape), jnp.sqrt(variance).T.reshape(shape)


def forecast(
    hmm: HMM,
    y: Series,
    num_steps: int | None,
    given: Given,
    future_inputs: Numbers | None,
    future_times: Numbers | None,
) -> Forecast:
    """A forecast is the filter of steps that are missing."""
    inputs, timed = given.inputs, require_times(hmm, given.times)
    if (timed is None) != (future_times is None):
        raise ValueError("Give both times, for y, and future_times, for the forecast; or neither.")
    future = (
        None if future_times is None else read_instants(future_times, num_steps, "future_times")
    )
    num_steps = num_steps if future is None else len(future.values)
    if not isinstance(num_steps, numbers.Integral) or num_steps < 1:
        raise ValueError(f"num_steps is {num_steps!r}, but it must be a positive whole number.")
    if inputs is None and future_inputs is not None:
        raise ValueError(
            "Give both inputs, for y, and future_inputs, for the forecast; or neither."
        )
    if hmm._transition._input_name == "matrices":
        raise ValueError("The transition ends with the data: to forecast, filter y with NaN added.")
    past = infer(hmm, y, given)
    if past.many:
        raise ValueError("forecast takes one sequence; call it for each of many.")
    if inputs is not None and future_inputs is None:
        lags = next_lags(hmm, past.data)
        probs, moments = precision.in_float64(
            look_ahead, hmm, past.filter().log_last, lags, int(num_steps), tolerance=_tolerance
        )
        return Forecast(probs, moments, None)
    if future_inputs is not None:
        future_inputs = read_inputs(future_inputs, num_steps, "future_inputs")
    previous = past.filter() if len(past.y.values) else None
    chain = replace(hmm, emission=_Unseen(hmm.num_states), names=None)
    unseen = np.full(num_steps, np.nan)
    if timed and future is not None:
        # Read here first, so that an error has the argument's name.
        read_gaps(
            timed, future, {"y": future.with_values(unseen[:, None])}, past.clock, "future_times"
        )
    ahead = Given(future_inputs, None, future and future.values)
    probs = infer(chain, unseen, ahead, clock=past.clock).filter(previous).probs
    columns = None if future_inputs is None else cast(Array, future_inputs).T.copy()
    return Forecast(probs, hmm.emission, columns)


def _tolerance(result: tuple) -> float:
    return precision.TOLERANCE * float(np.asarray(result[1].variances).min()) ** 0.5


class _Unseen(AbstractEmission):
    """Steps that say nothing of the state. The user's family need not have heard of NaN."""

    size: int = eqx.field(static=True)

    @property
    def num_states(self) -> int:
        return self.size

    @property
    def event_shape(self) -> tuple[int, ...]:
        return ()

    @property
    def reads_inputs(self) -> bool:
        return False

    def log_density(self, y: Block, inputs: Inputs = None) -> Float[Array, "K T"]:
        return jnp.zeros((self.size, y.shape[1]), y.dtype)


def residuals(hmm: HMM, y: Series, given: Given, key: PRNGKeyArray | None) -> PerStep:
    if (timed := hmm._transition._timed) and timed.exact:
        raise ValueError(
            "The time of an exact entry is an outcome too, so a step has no forecast to compare "
            "with. Check the model with jaxhmm.plot.prevalence."
        )
    inference = infer(hmm, y, given)

    def normal_scores(model: AbstractTrellis, key: PRNGKeyArray | None) -> Float[Array, "T *event"]:
        solution = (exact := replace(inference, model=model)).run(_PredictiveCDF())
        exact.per_sequence(solution)
        return _normal_scores(*solution.per_step, key, hmm.emission.event_shape)

    # In float32, a probability near 1 has no digits left for the upper tail.
    if inference.traced:
        return inference.per_step(normal_scores(inference.model, key))
    return inference.per_step(precision.in_float64(normal_scores, inference.model, key))


@record
class _PredictiveCDF(Forward):
    """P(Y_t < y_t) and P(Y_t ≤ y_t) in each column, given the steps before."""

    records: ClassVar[tuple[str, ...]] = ("predicted",)

    def read(self, block: blocks.Block, semiring: AbstractSemiring, recorded: dict) -> Array:
        return semiring.to_probability(recorded["predicted"])

    def report(self, block: blocks.Block, filter: Filter) -> Outputs:
        y, model = block.columns["y"], cast(Potentials, block.lanes.potentials)
        bounds = model.emission.cdf(y, block.columns.get("inputs"))
        mixed = [einsum("kt,kdt->dt", filter.laws, bound) for bound in bounds]
        return Outputs(per_step=[jnp.where(jnp.isnan(y), jnp.nan, bound) for bound in mixed])


@compiled
def _normal_scores(
    below: Float[Array, "T D"],
    upto: Float[Array, "T D"],
    key: PRNGKeyArray | None,
    event_shape: tuple[int, ...],
) -> Float[Array, "T *event"]:
    place = 0.5 if key is None else jax.random.uniform(key, below.shape, below.dtype)
    # Near 1 the probability has no digits left, so both tails stop at the same finite score.
    limit = jnp.finfo(below.dtype).eps
    level = jnp.clip(below + place * (upto - below), limit, 1 - limit)
    return jax.scipy.special.ndtri(level).reshape(len(below), *event_shape)
