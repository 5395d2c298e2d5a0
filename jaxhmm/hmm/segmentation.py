"""A path of states as a table of its runs."""

import numpy as np

from jaxhmm.core.frames import Table, labelled
from jaxhmm.core.sequences import read_sequences, require_entries
from jaxhmm.core.types import Series
from jaxhmm.runtime.arrays import is_traced
from jaxhmm.trellis.results import Decoded, Smoothed


class Segments(np.recarray):
    """The runs of a path, as a record array.

    >>> segments([0, 0, 1]).length.tolist()
    [2, 1]
    """

    def to_frame(self) -> Table:
        """The runs as a pandas table.

        Returns:
            For pandas data, it also has the labels of each run's "first" and "last" rows, and
            "sequence" holds the keys of a `groupby`.
        """
        import pandas as pd

        table = pd.DataFrame({name: np.asarray(self[name]) for name in self.dtype.names or ()})
        if (rows := getattr(self, "_rows", None)) is None:
            return table
        sequence = np.asarray(table.get("sequence", 0 * table["start"]))
        offsets = (np.cumsum(rows.lengths) - rows.lengths)[sequence]
        first, last = (rows.index[offsets + x] for x in (table["start"], table["stop"] - 1))
        if rows.keys is not None:
            table["sequence"] = [rows.keys[index] for index in sequence]
        return table.assign(first=first.to_flat_index(), last=last.to_flat_index())

    def __array_finalize__(self, source: object) -> None:
        # A selection of the runs keeps their labels.
        super().__array_finalize__(source)
        labelled(self, getattr(source, "_rows", None))


def segments(states: Series | Decoded | Smoothed) -> Segments:
    """A row for each run of one state: its `state`, `start`, `stop` (exclusive) and `length`.

    Args:
        states: a path, or many, or the result of `viterbi` or `smooth`, which knows its labels.

    Returns:
        A record array with a `to_frame`. For many sequences a first column gives the `sequence`.

    Raises:
        ValueError: if a state is not a whole number, or under a transformation.

    >>> segments([0, 0, 1, 1, 1, 0]).tolist()
    [(0, 0, 2, 2), (1, 2, 5, 3), (0, 5, 6, 1)]
    """
    if is_traced(states):
        raise ValueError("The number of segments depends on the data: call segments outside jit.")
    result = states if isinstance(states, Decoded | Smoothed) else None
    data, many = read_sequences(states if result is None else result.states, "states")  # pyright: ignore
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
    table = np.rec.fromarrays(list(columns.values()), dtype=[(name, int) for name in columns])
    return labelled(table.view(Segments), getattr(result, "_rows", data.rows))
