"""Inference from plain arrays, for log-likelihoods that come from anywhere."""

import dataclasses
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Float

from jaxhmm.core.logspace import safe_log
from jaxhmm.core.parameters import check_probabilities
from jaxhmm.core.records import record
from jaxhmm.core.sequences import read_sequences, require_entries
from jaxhmm.runtime.arrays import AnyArray, is_traced
from jaxhmm.runtime.devices import sample_rows
from jaxhmm.runtime.precision import WELL_CONDITIONED
from jaxhmm.runtime.settings import entry_point
from jaxhmm.trellis.drift import too_sticky
from jaxhmm.trellis.inference import Inference
from jaxhmm.trellis.problem import AbstractScores, Columns, moves_by_step
from jaxhmm.trellis.results import Decoded, Filtered, Smoothed
from jaxhmm.trellis.schedules import Schedule
from jaxhmm.trellis.streaming import Stream


@entry_point
def log_likelihood(
    initial: Any,
    transition: Any,
    log_likelihoods: Any,
    *,
    schedule: Schedule = None,
    mesh: Mesh | None = None,
) -> Float[Array, "*B"]:
    """log Σ_x ρ(x_0) Π_t P(x_{t-1}, x_t) Π_t exp(log_likelihoods[t, x_t]), in O(TK²).

    Args:
        initial: ρ, shape (K,).
        transition: P, shape (K, K). With shape (T, K, K), `transition[t]` drives the move into
            step t, so `transition[0]` is not used; (T − 1, K, K) leaves it out.
        log_likelihoods: shape (T, K), or many such sequences. A row of NaN is a missing step.
        schedule: `Sequential()`, `Associative()` or `Windows()`; by default, the fastest.
        mesh: devices over which to spread the steps.

    >>> scores = np.log([[0.5, 0.5], [0.2, 0.2]])
    >>> round(float(jnp.exp(log_likelihood([1, 0], np.eye(2), scores))), 6)
    0.1
    """
    return _inference(initial, transition, log_likelihoods, schedule, mesh).log_likelihood()


@entry_point
def filter(
    initial: Any,
    transition: Any,
    log_likelihoods: Any,
    *,
    previous: Filtered | None = None,
    schedule: Schedule = None,
    mesh: Mesh | None = None,
) -> Filtered:
    """P(x_t | y_0, ..., y_t), in O(TK²). `previous` is the result for the steps before these.

    The other arguments are those of `log_likelihood`.

    >>> filter([0.5, 0.5], np.eye(2), np.array([[0, -np.inf], [0, 0]])).probs.tolist()
    [[1.0, 0.0], [1.0, 0.0]]
    """
    return _inference(initial, transition, log_likelihoods, schedule, mesh).filter(previous)


@entry_point
def smooth(
    initial: Any,
    transition: Any,
    log_likelihoods: Any,
    *,
    backward: bool = False,
    pairs: bool = False,
    schedule: Schedule = None,
    mesh: Mesh | None = None,
) -> Smoothed:
    """P(x_t | y), in O(TK²), with the `backward` messages and the laws of `pairs` on request.

    The other arguments are those of `log_likelihood`.

    >>> smooth([0.5, 0.5], np.eye(2), np.array([[0, 0], [0, -np.inf]])).probs.tolist()
    [[1.0, 0.0], [1.0, 0.0]]
    """
    return _inference(initial, transition, log_likelihoods, schedule, mesh).smooth(backward, pairs)


@entry_point
def viterbi(
    initial: Any,
    transition: Any,
    log_likelihoods: Any,
    *,
    schedule: Schedule = None,
    mesh: Mesh | None = None,
) -> Decoded:
    """argmax_x p(x, y), in O(TK²). The arguments are those of `log_likelihood`.

    >>> viterbi([0.5, 0.5], np.eye(2), np.array([[0, -1], [-3, 0]])).states.tolist()
    [1, 1]
    """
    return _inference(initial, transition, log_likelihoods, schedule, mesh).path()


@record
class _Given(AbstractScores):
    """Scores that are read from the data. Without `transition`, so are the moves."""

    initial: Float[AnyArray, " K"]
    transition: Float[AnyArray, "K K"] | None
    zeros: bytes | None = dataclasses.field(metadata={"static": True})

    @property
    def log_initial(self) -> Float[Array, " K"]:
        return safe_log(jnp.asarray(self.initial))

    @property
    def num_states(self) -> int:
        return len(self.initial)

    @property
    def varies(self) -> bool:
        return self.transition is None

    @property
    def support(self) -> np.ndarray | None:
        if self.zeros is None:
            return None
        return ~np.frombuffer(self.zeros, bool).reshape(self.num_states, -1)

    def log_transition(self, columns: Columns) -> Float[Array, "K K *T"]:
        if self.transition is None:
            return safe_log(columns["moves"].reshape(self.num_states, self.num_states, -1))
        return safe_log(jnp.asarray(self.transition))

    def log_likelihoods(self, columns: Columns) -> Float[Array, "K T"]:
        scores = columns["y"]
        return jnp.where(jnp.all(jnp.isnan(scores), 0, keepdims=True), 0, scores)


def _inference(
    initial: Any, transition: Any, log_likelihoods: Any, schedule: Schedule, mesh: Mesh | None
) -> Inference:
    initial = check_probabilities(initial, "initial")
    transition = check_probabilities(transition, "transition")
    scores, many = read_sequences(log_likelihoods, "log_likelihoods")
    size = initial.shape[-1]
    if initial.ndim != 1 or transition.ndim > 3 or transition.shape[-2:] != (size, size):
        raise ValueError(
            f"initial has shape {initial.shape} and transition {transition.shape}, but they must "
            "be (K,) and either (K, K) or (T, K, K)."
        )
    if scores.values.shape[1:] != (size,):
        raise ValueError(
            f"log_likelihoods has steps of shape {scores.values.shape[1:]}, but there are {size} "
            f"states: pass one array of shape (T, {size}), or a list of them."
        )

    def diagnose() -> None:
        values = np.asarray(scores.values)
        valid = (values < np.inf) | np.isnan(values).all(1, keepdims=True)
        rule = "it must be finite or -inf; only a whole row of NaN marks a missing step"
        require_entries(valid, scores, "log_likelihoods", rule)

    def needs_float64() -> bool:
        best = np.fmax.reduce(sample_rows(scores.values, 64), 1)
        coarse = scores.values.itemsize > 4 and np.any(abs(best[best > -np.inf]) > WELL_CONDITIONED)
        underflows = any(np.any((laws > 0) & (laws < 1e-37)) for laws in (initial, transition))
        return bool(coarse or underflows or too_sticky(transition, scores.max_length))

    data = {"y": scores}
    if transition.ndim == 3:
        data["moves"] = moves_by_step(transition, scores)
        model = _Given(initial, None, None)
    else:
        sparse = not is_traced(transition) and 4 * np.count_nonzero(transition) <= size**2
        model = _Given(initial, transition, (transition == 0).tobytes() if sparse else None)
    return Inference(Stream(model, data, schedule, mesh), many, diagnose, needs_float64)
