"""Inference from plain arrays, for log-likelihoods that come from anywhere."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Float

from jaxhmm.core.logspace import safe_log
from jaxhmm.core.parameters import check_probabilities
from jaxhmm.core.reader import Data
from jaxhmm.core.records import record
from jaxhmm.core.sequences import read_sequences, require_entries
from jaxhmm.core.types import Numbers, Series
from jaxhmm.runtime.arrays import AnyArray, is_traced
from jaxhmm.runtime.devices import sample_rows
from jaxhmm.runtime.precision import WELL_CONDITIONED
from jaxhmm.runtime.settings import entry_point
from jaxhmm.trellis.drift import too_sticky
from jaxhmm.trellis.inference import Inference
from jaxhmm.trellis.kernels.potentials import Columns
from jaxhmm.trellis.kernels.structures import AbstractStructure, Dense, Pattern, Varying
from jaxhmm.trellis.model import AbstractTrellis, doeblin, matrices_by_step
from jaxhmm.trellis.results import Decoded, Filtered, Smoothed
from jaxhmm.trellis.schedules import Schedule


@entry_point
def log_likelihood(
    initial: Numbers,
    transition: Numbers,
    log_likelihoods: Series,
    *,
    schedule: Schedule = None,
    mesh: Mesh | None = None,
) -> Float[Array, "*B"]:
    """log Σ_x ρ(x_0) Π_t P(x_{t-1}, x_t) Π_t exp(log_likelihoods[t, x_t]), in O(TK²).

    Args:
        initial: ρ, shape (K,).
        transition: P, shape (K, K). With shape (T, K, K), `transition[t]` leads into
            step t, so `transition[0]` is not used; (T − 1, K, K) leaves it out.
        log_likelihoods: shape (T, K), or many such sequences. A row of NaN is a missing step.
        schedule: `Sequential()`, `Associative()` or `Windows()`; by default, the fastest.
        mesh: devices over which to spread the steps.

    Returns:
        One number for each sequence, and -inf for one that is impossible.

    Raises:
        ValueError: if the shapes disagree, a law does not sum to one, or a score is +inf or a NaN
            in a row that has numbers too.

    >>> scores = np.log([[0.5, 0.5], [0.2, 0.2]])
    >>> round(float(jnp.exp(log_likelihood([1, 0], np.eye(2), scores))), 6)
    0.1
    """
    return _inference(initial, transition, log_likelihoods, schedule, mesh).log_likelihood()


@entry_point
def filter(
    initial: Numbers,
    transition: Numbers,
    log_likelihoods: Series,
    *,
    previous: Filtered | None = None,
    schedule: Schedule = None,
    mesh: Mesh | None = None,
) -> Filtered:
    """P(x_t | y_0, ..., y_t), in O(TK²).

    Args:
        initial, transition, log_likelihoods, schedule, mesh: as for `log_likelihood`.
        previous: the result for the steps before these.

    Returns:
        A `Filtered`, whose `probs` have shape (T, K).

    Raises:
        ValueError: as for `log_likelihood`.

    >>> filter([0.5, 0.5], np.eye(2), np.array([[0, -np.inf], [0, 0]])).probs.tolist()
    [[1.0, 0.0], [1.0, 0.0]]
    """
    return _inference(initial, transition, log_likelihoods, schedule, mesh).filter(previous)


@entry_point
def smooth(
    initial: Numbers,
    transition: Numbers,
    log_likelihoods: Series,
    *,
    backward: bool = False,
    pairs: bool = False,
    schedule: Schedule = None,
    mesh: Mesh | None = None,
) -> Smoothed:
    """P(x_t | y), in O(TK²).

    Args:
        initial, transition, log_likelihoods, schedule, mesh: as for `log_likelihood`.
        backward: whether to give the backward messages too, at the cost of a second pass.
        pairs: whether to give the laws of consecutive states too.

    Returns:
        A `Smoothed`, whose `probs` have shape (T, K).

    Raises:
        ValueError: as for `log_likelihood`.

    >>> smooth([0.5, 0.5], np.eye(2), np.array([[0, 0], [0, -np.inf]])).probs.tolist()
    [[1.0, 0.0], [1.0, 0.0]]
    """
    return _inference(initial, transition, log_likelihoods, schedule, mesh).smooth(backward, pairs)


@entry_point
def viterbi(
    initial: Numbers,
    transition: Numbers,
    log_likelihoods: Series,
    *,
    schedule: Schedule = None,
    mesh: Mesh | None = None,
) -> Decoded:
    """argmax_x p(x, y), in O(TK²).

    Args:
        initial, transition, log_likelihoods, schedule, mesh: as for `log_likelihood`.

    Returns:
        A `Decoded`, whose `states` have shape (T,).

    Raises:
        ValueError: as for `log_likelihood`.

    >>> viterbi([0.5, 0.5], np.eye(2), np.array([[0, -1], [-3, 0]])).states.tolist()
    [1, 1]
    """
    return _inference(initial, transition, log_likelihoods, schedule, mesh).path()


@record
class _Arrays(AbstractTrellis):
    """A chain whose scores are its data. Without `transition`, so are its matrices."""

    initial: Float[AnyArray, " K"]
    transition: Float[AnyArray, "K K"] | None
    zeros: Pattern | None = dataclasses.field(metadata={"static": True})

    @property
    def num_states(self) -> int:
        return len(self.initial)

    @property
    def varies(self) -> bool:
        return self.transition is None

    @property
    def pattern(self) -> Pattern | None:
        return self.zeros

    def log_initial(self) -> Float[Array, " K"]:
        return safe_log(jnp.asarray(self.initial))

    def log_transition(self, columns: Columns) -> AbstractStructure:
        return jax.tree.map(safe_log, self._probabilities(columns))

    def differentiated(self, columns: Columns) -> tuple[AbstractStructure, AbstractStructure]:
        # By way of its logarithm, the gradient of a tiny probability would underflow.
        probs = self._probabilities(columns)
        return probs, jax.tree.map(lambda p: jnp.where(p > 0, 0 * p, -jnp.inf), probs)

    def log_likelihoods(self, columns: Columns) -> Float[Array, "K T"]:
        scores = columns["y"]
        return jnp.where(jnp.all(jnp.isnan(scores), 0, keepdims=True), 0, scores)

    def mixing_rate(self) -> float:
        return 0.0 if self.transition is None else doeblin(np.asarray(self.transition))

    def needs_float64(self, data: Data) -> bool:
        scores, size = data["y"], self.num_states
        matrices = data["matrices"].values if self.transition is None else self.transition
        matrices = np.reshape(matrices, (-1, size, size))
        best = np.fmax.reduce(sample_rows(scores.values, 64), 1)
        coarse = scores.values.itemsize > 4 and np.any(abs(best[best > -np.inf]) > WELL_CONDITIONED)
        underflows = any(np.any((laws > 0) & (laws < 1e-37)) for laws in (self.initial, matrices))
        return bool(coarse or underflows or too_sticky(matrices, scores.max_length))

    def check(self, data: Data) -> None:
        values = np.asarray(data["y"].values)
        valid = (values < np.inf) | np.isnan(values).all(1, keepdims=True)
        rule = "it must be finite or -inf; only a whole row of NaN marks a missing step"
        require_entries(valid, data["y"], "log_likelihoods", rule)

    def _probabilities(self, columns: Columns) -> AbstractStructure:
        if self.transition is None:
            return Varying(columns["matrices"].reshape(self.num_states, self.num_states, -1))
        matrix = jnp.asarray(self.transition)
        return Dense(matrix) if self.zeros is None else self.zeros.structure(matrix)


def _inference(
    initial: Numbers,
    transition: Numbers,
    log_likelihoods: Series,
    schedule: Schedule,
    mesh: Mesh | None,
) -> Inference:
    start = check_probabilities(initial, "initial")
    matrix = check_probabilities(transition, "transition")
    scores, many = read_sequences(log_likelihoods, "log_likelihoods")
    size = start.shape[-1]
    if start.ndim != 1 or matrix.ndim > 3 or matrix.shape[-2:] != (size, size):
        raise ValueError(
            f"initial has shape {start.shape} and transition {matrix.shape}, but they must "
            "be (K,) and either (K, K) or (T, K, K)."
        )
    if scores.values.shape[1:] != (size,):
        raise ValueError(
            f"log_likelihoods has steps of shape {scores.values.shape[1:]}, but there are {size} "
            f"states: pass one array of shape (T, {size}), or a list of them."
        )
    data = {"y": scores}
    if matrix.ndim == 3:
        data["matrices"] = matrices_by_step(matrix, scores)
        return Inference(_Arrays(start, None, None), data, many, schedule, mesh)
    sparse = not is_traced(matrix) and 4 * np.count_nonzero(matrix) <= size**2
    pattern = Pattern.of(np.asarray(matrix) > 0) if sparse else None
    return Inference(_Arrays(start, matrix, pattern), data, many, schedule, mesh)
