"""What inference returns. For many sequences, each per-step field is a `Sequences`."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Shaped

from jaxhmm.core.frames import Table, to_frame
from jaxhmm.core.records import record
from jaxhmm.core.sequences import PerStep, Sequences
from jaxhmm.runtime.arrays import AnyArray


class Clock(NamedTuple):
    """Where each sequence stands in continuous time.

    Attributes:
        time: that of its last step.
        started: whether it has had a step.
        unseen: whether an exact state may have been entered since the last step that was seen.
    """

    time: Shaped[AnyArray, " B"]
    started: Bool[AnyArray, " B"]
    unseen: Bool[AnyArray, " B"]


@record
class Filtered:
    """The result of `filter`.

    Attributes:
        probs: (T, K), P(x_t = k | y_0, ..., y_t).
        log_likelihood: log p(y), one number for each sequence.
        log_last: (K,) or (B, K), the log filter at each sequence's last step, where `previous=`
            resumes. It is all ones until there has been a step. A semi-Markov chain's has further
            axes, for the law and the age of the stay.
        seam_error: the largest mismatch of log messages between windows; 0 with `exchange`.
        clock: in continuous time, the time of each sequence's last step.

    >>> import numpy as np
    >>> from jaxhmm import trellis
    >>> scores = np.array([[0, 0], [0, -np.inf]])
    >>> trellis.filter([0.5, 0.5], np.eye(2), scores).probs.tolist()
    [[0.5, 0.5], [1.0, 0.0]]
    """

    probs: PerStep
    log_likelihood: Float[Array, "*B"]
    log_last: Float[Array, "*B K"]
    seam_error: Float[Array, ""]
    clock: Clock | None = None

    def to_frame(self) -> Table:
        """The probabilities, in the columns p0, p1, ...

        Returns:
            A pandas table. For pandas data it has that data's rows, in their order.
        """
        return to_frame(self, {"p": self.probs})


def is_unstarted(log_last: Float[AnyArray, "*B K"]) -> Bool[AnyArray, "*B"]:
    """Whether a filter has seen no step. No logarithm of a probability is 1."""
    return log_last[..., 0] == 1


@record
class Smoothed:
    """The result of `smooth`.

    Attributes:
        probs: (T, K), P(x_t = k | y).
        log_likelihood: log p(y), one number for each sequence.
        log_backward: on request, (T, K), scaled so that smoothed = filtered · exp(log_backward).
        pair_probs: on request, (T − 1, K, K), P(x_t = i, x_{t+1} = j | y).
        seam_error: the largest mismatch of log messages between windows; 0 with `exchange`.

    >>> import numpy as np
    >>> from jaxhmm import trellis
    >>> scores = np.array([[0, 0], [0, -np.inf]])
    >>> trellis.smooth([0.5, 0.5], np.eye(2), scores).probs.tolist()
    [[1.0, 0.0], [1.0, 0.0]]
    """

    probs: PerStep
    log_likelihood: Float[Array, "*B"]
    log_backward: PerStep | None
    pair_probs: PerStep | None
    seam_error: Float[Array, ""]

    @property
    def states(self) -> PerStep:
        """The likeliest state at each step, or -1 if none is possible. It need not be a path."""
        many = isinstance(self.probs, Sequences)
        probs = self.probs.values if many else self.probs
        states = jnp.where(jnp.max(probs, -1) > 0, jnp.argmax(probs, -1), -1)
        return self.probs.with_values(states) if many else states

    def to_frame(self) -> Table:
        """The likeliest "state" at each step, and the probabilities p0, p1, ...

        Returns:
            A pandas table. For pandas data it has that data's rows, in their order.
        """
        return to_frame(self, {"state": self.states, "p": self.probs})


@record
class Decoded:
    """The result of `viterbi`.

    Attributes:
        states: (T,), a likeliest path. It is -1 throughout if no path exists.
        log_prob: log p(states, y), one number for each sequence.
        seam_error: the largest mismatch of scores between windows; 0 with `exchange`.

    >>> import numpy as np
    >>> from jaxhmm import trellis
    >>> scores = np.array([[0, 0], [0, -np.inf]])
    >>> trellis.viterbi([0.5, 0.5], np.eye(2), scores).states.tolist()
    [0, 0]
    """

    states: PerStep
    log_prob: Float[Array, "*B"]
    seam_error: Float[Array, ""]

    def to_frame(self) -> Table:
        """The path, in the column "state".

        Returns:
            A pandas table. For pandas data it has that data's rows, in their order.
        """
        return to_frame(self, {"state": self.states})
