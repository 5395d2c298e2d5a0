"""Inference from plain arrays, for log-likelihoods that come from anywhere."""

from jax.sharding import Mesh
from jaxtyping import Array, Float

from jaxhmm.core.sequences import read_sequences
from jaxhmm.core.types import Numbers, Series
from jaxhmm.runtime.settings import entry_point
from jaxhmm.trellis.banded import Banded
from jaxhmm.trellis.inference import Inference
from jaxhmm.trellis.results import Decoded, Filtered, Smoothed
from jaxhmm.trellis.schedules import Schedule
from jaxhmm.trellis.weights import read_weights


@entry_point
def log_likelihood(
    initial: Numbers,
    transition: Numbers | Banded,
    log_likelihoods: Series,
    *,
    log: bool = False,
    final: Numbers | None = None,
    schedule: Schedule = None,
    mesh: Mesh | None = None,
) -> Float[Array, "*B"]:
    """log Σ_x ρ(x_0) Π_t P(x_{t-1}, x_t) Π_t exp(log_likelihoods[t, x_t]) φ(x_last), in O(TK²).

    Args:
        initial: ρ, shape (K,).
        transition: P, shape (K, K), or a `Banded`. With shape (T, K, K), `transition[t]` leads
            into step t, so `transition[0]` is not used; (T − 1, K, K) leaves it out.
        log_likelihoods: shape (T, K), or many such sequences. A row of NaN is a missing step.
        log: whether ρ, P and φ are given as logarithms, which need not be normalised. Then -inf
            forbids, and NaN is never missing: it makes the result NaN, as +inf does.
        final: φ, shape (K,), a weight for the last state.
        schedule: `Sequential()`, `Associative()` or `Windows()`; by default, the fastest.
        mesh: devices over which to spread the steps.

    Returns:
        One number for each sequence: -inf for one that is impossible, and 0 for one of no steps.

    Raises:
        ValueError: if the shapes disagree. Without `log`, also if a law does not sum to one, or a
            score is +inf or a NaN in a row that has numbers too; traced, those give NaN.

    >>> import numpy as np
    >>> scores = np.log([[0.5, 0.5], [0.2, 0.2]])
    >>> round(float(np.exp(log_likelihood([1, 0], np.eye(2), scores))), 6)
    0.1
    >>> paths = log_likelihood(np.zeros(2), np.zeros((2, 2)), np.zeros((3, 2)), log=True)
    >>> round(float(np.exp(paths)))
    8
    """
    inference = _inference(initial, transition, log_likelihoods, log, final, schedule, mesh)
    return inference.log_likelihood()


@entry_point
def filter(
    initial: Numbers,
    transition: Numbers | Banded,
    log_likelihoods: Series,
    *,
    log: bool = False,
    final: Numbers | None = None,
    previous: Filtered | None = None,
    schedule: Schedule = None,
    mesh: Mesh | None = None,
) -> Filtered:
    """P(x_t | y_0, ..., y_t), in O(TK²).

    Args:
        initial, transition, log_likelihoods, log, final, schedule, mesh: as for `log_likelihood`.
        previous: the result for the steps before these, of the same sequence or sequences.

    Returns:
        A `Filtered`, whose `probs` have shape (T, K).

    Raises:
        ValueError: as for `log_likelihood`.

    >>> import numpy as np
    >>> filter([0.5, 0.5], np.eye(2), np.array([[0, -np.inf], [0, 0]])).probs.tolist()
    [[1.0, 0.0], [1.0, 0.0]]
    """
    inference = _inference(initial, transition, log_likelihoods, log, final, schedule, mesh)
    return inference.filter(previous)


@entry_point
def smooth(
    initial: Numbers,
    transition: Numbers | Banded,
    log_likelihoods: Series,
    *,
    log: bool = False,
    final: Numbers | None = None,
    backward: bool = False,
    pairs: bool = False,
    schedule: Schedule = None,
    mesh: Mesh | None = None,
) -> Smoothed:
    """P(x_t | y), in O(TK²).

    Args:
        initial, transition, log_likelihoods, log, final, schedule, mesh: as for `log_likelihood`.
        backward: whether to give the backward messages too, at the cost of a second pass.
        pairs: whether to give the laws of consecutive states too.

    Returns:
        A `Smoothed`, whose `probs` have shape (T, K).

    Raises:
        ValueError: as for `log_likelihood`.

    >>> import numpy as np
    >>> smooth([0.5, 0.5], np.eye(2), np.array([[0, 0], [0, -np.inf]])).probs.tolist()
    [[1.0, 0.0], [1.0, 0.0]]
    """
    inference = _inference(initial, transition, log_likelihoods, log, final, schedule, mesh)
    return inference.smooth(backward, pairs)


@entry_point
def viterbi(
    initial: Numbers,
    transition: Numbers | Banded,
    log_likelihoods: Series,
    *,
    log: bool = False,
    final: Numbers | None = None,
    schedule: Schedule = None,
    mesh: Mesh | None = None,
) -> Decoded:
    """argmax_x p(x, y), in O(TK²).

    Args:
        initial, transition, log_likelihoods, log, final, schedule, mesh: as for `log_likelihood`.

    Returns:
        A `Decoded`, whose `states` have shape (T,).

    Raises:
        ValueError: as for `log_likelihood`.

    >>> import numpy as np
    >>> viterbi([0.5, 0.5], np.eye(2), np.array([[0, -1], [-3, 0]])).states.tolist()
    [1, 1]
    """
    inference = _inference(initial, transition, log_likelihoods, log, final, schedule, mesh)
    return inference.path()


def _inference(
    initial: Numbers,
    transition: Numbers | Banded,
    log_likelihoods: Series,
    log: bool,
    final: Numbers | None,
    schedule: Schedule,
    mesh: Mesh | None,
) -> Inference:
    scores, many = read_sequences(log_likelihoods, "log_likelihoods")
    chain, data = read_weights(initial, transition, final, scores, bool(log))
    return Inference(chain, data, many, schedule, mesh)
