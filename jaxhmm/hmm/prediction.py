"""What a hidden Markov model predicts: forecasts, and the residuals of one-step forecasts."""

import numbers
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Array, Float, PRNGKeyArray

from jaxhmm.core.arrays import AnyArray, einsum, to_device
from jaxhmm.core.buckets import trim_rows
from jaxhmm.core.sequences import as_array
from jaxhmm.core.transforms import compiled, record
from jaxhmm.emissions import AbstractEmission
from jaxhmm.hmm.scores import infer
from jaxhmm.hmm.simulation import read_inputs
from jaxhmm.trellis.block import Filter
from jaxhmm.trellis.inference import Inference
from jaxhmm.trellis.passes import filter_pass
from jaxhmm.trellis.problem import as_matrix


@record
class Forecast:
    """The next H steps. `probs`, of shape (H, K), are the laws of the states.

    An observation's law is the mixture of the states' emissions with those weights.
    """

    probs: Float[Array, "H K"]
    emission: AbstractEmission
    inputs: Float[Array, "F H"] | None

    @property
    def mean(self) -> Float[Array, "H *event"]:
        return self._moments()[0]

    @property
    def std(self) -> Float[Array, "H *event"]:
        return self._moments()[1]

    def log_prob(self, y: Any) -> Float[Array, " H"]:
        """The log-density of y[h] at each step h, given the data but not the other rows of y."""
        values = as_array(y, "y")
        shape = (len(self.probs), *self.emission.event_shape)
        if values.shape != shape:
            raise ValueError(f"y has shape {values.shape}, but the forecast's has shape {shape}.")
        return self._log_prob(as_matrix(values))

    @compiled
    def _log_prob(self, y: Float[AnyArray, "H D"]) -> Float[Array, " H"]:
        scores = self.emission.log_density(jnp.asarray(y, float).T, self.inputs)
        return jax.nn.logsumexp(scores.T, 1, b=self.probs)

    @compiled
    def _moments(self) -> tuple[Array, Array]:
        """The mean and the standard deviation."""
        means, variances = self.emission.moments(self.inputs)
        weights = self.probs.T[:, None]
        mean = jnp.sum(weights * means, 0)
        variance = jnp.sum(weights * (variances + (means - mean[None]) ** 2), 0)
        shape = (len(self.probs), *self.emission.event_shape)
        return mean.T.reshape(shape), jnp.sqrt(variance).T.reshape(shape)


def forecast(hmm: Any, y: Any, num_steps: int, inputs: Any, future_inputs: Any) -> Forecast:
    """A forecast is the filter of steps that are missing."""
    if not isinstance(num_steps, numbers.Integral) or num_steps < 1:
        raise ValueError(f"num_steps is {num_steps!r}, but it must be a positive whole number.")
    if (inputs is None) != (future_inputs is None):
        raise ValueError(
            "Give both inputs, for y, and future_inputs, for the forecast; or neither. In an "
            "autoregression the last values of y are the inputs of one step, and later steps "
            "need emission.simulate."
        )
    if hmm.scores.transition is None:
        raise ValueError("The transition ends with the data: to forecast, filter y with NaN added.")
    past = infer(hmm, y, inputs)
    if past.many:
        raise ValueError("forecast takes one sequence; call it for each of many.")
    if future_inputs is not None:
        future_inputs = read_inputs(future_inputs, num_steps, "future_inputs")
    unseen = np.full((num_steps, *hmm.emission.event_shape), np.nan)
    previous = past.filter() if len(past.y.values) else None
    probs = infer(hmm, unseen, future_inputs).filter(previous).probs
    columns = None if future_inputs is None else to_device(future_inputs.T)
    return Forecast(probs, hmm.emission, columns)


def residuals(hmm: Any, inference: Inference, key: PRNGKeyArray | None) -> Any:
    found = inference.stream.run(Partial(filter_pass, report=_predictive_cdf))
    inference.per_sequence(found)
    y = inference.y
    below, upto = found.per_step
    scores = trim_rows(_normal_scores(below, upto, key, hmm.emission.event_shape), len(y.values))
    return y.with_values(scores) if inference.many else scores


def _predictive_cdf(filter: Filter) -> list[Float[Array, "D T"]]:
    y, inputs = filter.block.columns["y"], filter.block.columns.get("inputs")
    bounds = filter.block.model.emission.cdf(y, inputs)  # pyright: ignore[reportAttributeAccessIssue]
    mixed = [einsum("kt,kdt->dt", filter.predicted, bound) for bound in bounds]
    return [jnp.where(jnp.isnan(y), jnp.nan, bound) for bound in mixed]


@compiled
def _normal_scores(
    below: Float[Array, "T D"], upto: Float[Array, "T D"], key: Any, event_shape: tuple[int, ...]
) -> Float[Array, "T *event"]:
    place = 0.5 if key is None else jax.random.uniform(key, below.shape, below.dtype)
    # Near 1 the probability has no digits left, so both tails stop at the same finite score.
    limit = jnp.finfo(below.dtype).eps
    level = jnp.clip(below + place * (upto - below), limit, 1 - limit)
    return jax.scipy.special.ndtri(level).reshape(len(below), *event_shape)
