"""A path of states as a list of stays."""

import numpy as np
from jaxtyping import Int

# Each stay's state, and its length.
Runs = tuple[Int[np.ndarray, " R"], Int[np.ndarray, " R"]]


def stays_of(path: Int[np.ndarray, " N"], lengths: Int[np.ndarray, " B"]) -> Runs:
    """The stays in paths that lie end to end."""
    begins = np.diff(path, prepend=-1) != 0
    begins[(np.cumsum(lengths) - lengths)[lengths > 0]] = True
    return path[begins], np.diff(np.flatnonzero(begins), append=len(path))
