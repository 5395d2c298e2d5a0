"""The likeliest path, on line."""

import numpy as np

from jaxhmm.core.types import Numbers
from jaxhmm.hmm.model import HMM
from jaxhmm.hmm.stream import ViterbiStream
from jaxhmm.runtime.settings import entry_point
from jaxhmm.statespace.model import StateSpaceModel
from jaxhmm.statespace.modes.stream import MapStream


class PathStream:
    """Takes data in chunks, and returns each state of the likeliest path once it has settled.

    A discrete state has settled when all the surviving paths agree on it. A continuous one has when
    no plausible later data could move it by `tol`. The pieces joined are then what `viterbi` or
    `map_path` finds for all the data. Only the unsettled steps are kept, so memory does not grow
    with the length of the stream.

    Args:
        model: an `HMM` or a `StateSpaceModel`, whose parameters do not vary in time.
        tol: for continuous states, as for `map_path`.
        max_lag: the most steps to hold back. Beyond it they are returned unsettled, with a warning.
            By default it is 100,000 for continuous states, and discrete ones have no limit.

    Raises:
        ValueError: unless `tol` and `max_lag` are positive.

    >>> from jaxhmm import emissions
    >>> stream = PathStream(HMM([0.5, 0.5], [[0.9, 0.1], [0.1, 0.9]], emissions.Normal([0, 4], 1)))
    >>> stream.update([0.0, 0.2, 2.1]).tolist(), stream.update([4.0, 4.0]).tolist()
    ([0, 0], [1, 1])
    >>> stream.finish().tolist()
    [1]
    """

    def __init__(
        self, model: HMM | StateSpaceModel, tol: float = 1e-4, max_lag: int | None = None
    ) -> None:
        if not (tol > 0 and (max_lag is None or max_lag >= 1)):
            raise ValueError(f"tol and max_lag must be positive, but are {tol} and {max_lag}.")
        if not isinstance(model, HMM | StateSpaceModel):
            raise ValueError(
                f"model must be an HMM or a StateSpaceModel, not {type(model).__name__}."
            )
        discrete = isinstance(model, HMM)
        self._stream = ViterbiStream(model, max_lag) if discrete else MapStream(model, tol, max_lag)

    @property
    def unsettled(self) -> np.ndarray:
        """The current estimate of the states that have not been returned yet."""
        return self._stream.unsettled

    @entry_point
    def update(
        self, y: Numbers, inputs: Numbers | None = None, *, times: Numbers | None = None
    ) -> np.ndarray:
        """Takes the next steps.

        Args:
            y, inputs: the observations, of shape (k,) or (k, N), and any covariates.
            times: theirs, for an HMM in continuous time.

        Returns:
            The states that have now settled, of shape (settled,), or (settled, d) if they are
            continuous. There may be none.

        Raises:
            ValueError: if the chunk does not fit the model or the earlier chunks, if it is
                impossible, or if Newton's method does not converge on it.
        """
        if isinstance(self._stream, ViterbiStream):
            return self._stream.update(y, inputs, times)
        if times is not None:
            raise ValueError("times is for an HMM only: a StateSpaceModel takes equal steps.")
        return self._stream.update(y, inputs)

    @entry_point
    def finish(self) -> np.ndarray:
        """Ends the sequence. The next update starts another.

        Returns:
            The rest of the path, with a warning if it misses the tolerance.
        """
        return self._stream.finish()
