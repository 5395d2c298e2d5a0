"""A path of states as a table of its runs."""

import numpy as np

from jaxhmm.core.sequences import read_sequences, require_entries
from jaxhmm.core.types import Series
from jaxhmm.runtime.arrays import is_traced


def segments(states: Series) -> np.recarray:
    """A row for each run of one state: its `state`, `start`, `stop` (exclusive) and `length`.

    Args:
        states: a path, or many.

    Returns:
        A record array, which `pandas.DataFrame` accepts. For many sequences a first column gives
        the `sequence`.

    Raises:
        ValueError: if a state is not a whole number, or under a transformation.

    >>> segments([0, 0, 1, 1, 1, 0]).tolist()
    [(0, 0, 2, 2), (1, 2, 5, 3), (0, 5, 6, 1)]
    """
    if is_traced(states):
        raise ValueError("The number of segments depends on the data: call segments outside jit.")
    data, many = read_sequences(states, "states")
    values, lengths = np.asarray(data.values), np.asarray(data.lengths, np.int64)
    if values.ndim != 1:
        raise ValueError(
            f"states has steps of shape {values.shape[1:]}, but a state is one number."
        )
    if values.dtype.kind == "f":
        whole = (values == values.round()) & (abs(values) < 2**31)
        require_entries(whole, data, "states", "it must be a whole number")
    ends = np.cumsum(lengths)
    changes = np.flatnonzero(values[1 : lengths.sum()] != values[: max(lengths.sum() - 1, 0)]) + 1
    cuts = np.union1d(changes, np.append(ends, 0))
    sequence = np.searchsorted(ends, cuts[:-1], side="right")
    start, length = cuts[:-1] - (ends - lengths)[sequence], np.diff(cuts)
    columns = {"sequence": sequence} if many else {}
    columns |= {"state": values[cuts[:-1]].astype(np.int64), "start": start}
    columns |= {"stop": start + length, "length": length}
    return np.rec.fromarrays(list(columns.values()), dtype=[(name, int) for name in columns])
