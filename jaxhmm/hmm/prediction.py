"""What a hidden Markov model predicts: forecasts, and the residuals of one-step forecasts."""

import numbers
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import equinox as eqx
import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Array, Float, PRNGKeyArray

from jaxhmm.core.linalg import einsum
from jaxhmm.core.records import record, replace
from jaxhmm.core.sequences import as_array
from jaxhmm.emissions import AbstractEmission
from jaxhmm.emissions.base import Block, Inputs
from jaxhmm.hmm.scores import infer
from jaxhmm.hmm.simulation import read_inputs
from jaxhmm.runtime import precision
from jaxhmm.runtime.arrays import AnyArray, is_traced
from jaxhmm.runtime.buckets import trim_rows
from jaxhmm.runtime.programs import compiled
from jaxhmm.runtime.settings import entry_point
from jaxhmm.trellis.block import Filter
from jaxhmm.trellis.passes import filter_pass
from jaxhmm.trellis.problem import as_matrix


@record
class Forecast:
    """The next H steps. `probs`, of shape (H, K), are the laws of the states.

    An observation's law is the mixture of the states' emissions with those weights.
    """

    probs: Float[Array, "H K"]
    emission: AbstractEmission
    inputs: Any  # shape (F, H), or None

    @property
    def mean(self) -> Float[Array, "H *event"]:
        return self._mean_and_std()[0]

    @property
    def std(self) -> Float[Array, "H *event"]:
        return self._mean_and_std()[1]

    def log_prob(self, y: Any) -> Float[Array, " H"]:
        """The log-density of y[h] at each step h, given the data but not the other rows of y."""
        values = as_array(y, "y")
        shape = (len(self.probs), *self.emission.event_shape)
        if values.shape != shape:
            raise ValueError(f"y has shape {values.shape}, but the forecast's has shape {shape}.")
        # Copied, since JAX may read its arguments after the call has returned.
        return self._evaluate(Forecast._log_prob, as_matrix(values).copy())

    def _mean_and_std(self) -> tuple[Array, Array]:
        return self._evaluate(Forecast._moments, noise=lambda moments: moments[1])

    @entry_point
    def _evaluate(self, method: Callable, *arguments: AnyArray, noise: Any = None) -> Any:
        """A forecast is small, so it uses float64. It keeps that if rounding rivals the `noise`."""
        if is_traced(self, arguments):
            return method(self, *arguments)
        with jax.core.eval_context():
            with precision.float64():
                found = method(*precision.cast((self, *arguments)))
            tolerance = noise and precision.TOLERANCE * np.asarray(noise(found)).min()
            return precision.narrowed(found, tolerance)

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
    previous = past.filter() if len(past.y.values) else None
    chain = replace(hmm, emission=_Unseen(hmm.num_states))
    probs = infer(chain, np.zeros(num_steps), future_inputs).filter(previous).probs
    columns = None if future_inputs is None else future_inputs.T.copy()
    return Forecast(probs, hmm.emission, columns)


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


def residuals(hmm: Any, y: Any, inputs: Any, key: PRNGKeyArray | None) -> Any:
    inference = infer(hmm, y, inputs)
    plain = not (inference.stream.traced or is_traced(key))
    with jax.core.eval_context() if plain else nullcontext():
        # In float32, a probability near 1 has no digits left for the upper tail.
        with precision.float64(plain):
            inference = infer(hmm, y, inputs) if plain else inference
            found = inference.run(Partial(filter_pass, report=_predictive_cdf))
            inference.per_sequence(found)
            below, upto = found.per_step
            scores = _normal_scores(below, upto, key, hmm.emission.event_shape)
        scores = trim_rows(precision.narrowed(scores), len(inference.y.values))
    return inference.y.with_values(scores) if inference.many else scores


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
