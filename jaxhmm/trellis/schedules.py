"""The orders in which users may ask for the steps to be taken."""

from dataclasses import dataclass

from jaxhmm.core.windows import Windows


@dataclass(frozen=True)
class Sequential:
    """One step after another: O(TK²) work, and depth T.

    >>> import numpy as np
    >>> from jaxhmm import trellis
    >>> scores = np.array([[0, -1], [-3, 0]])
    >>> trellis.viterbi([0.5, 0.5], np.eye(2), scores, schedule=Sequential()).states.tolist()
    [1, 1]
    """


@dataclass(frozen=True)
class Associative:
    """Products of K×K matrices, by an associative scan: O(TK³) work, and depth log T.

    >>> import numpy as np
    >>> from jaxhmm import trellis
    >>> scores = np.log([[0.5, 0.5], [0.2, 0.2]])
    >>> total = trellis.log_likelihood([1, 0], np.eye(2), scores, schedule=Associative())
    >>> round(float(np.exp(total)), 6)
    0.1
    """


Schedule = Sequential | Associative | Windows | None
