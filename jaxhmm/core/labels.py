"""Labelled data to integer codes, and back."""

from collections.abc import Hashable, Iterable

import numpy as np

from jaxhmm.core.containers import split_sequences
from jaxhmm.core.sequences import Sequences, read_sequences, require_entries
from jaxhmm.core.types import Series


class Labels:
    """The distinct labels of some data, numbered from 0.

    Data is a list, an array or a pandas object of labels, a string of one-character labels, or a
    list of such sequences (give each string as `list(string)`), or a pandas `groupby`. `None`, NaN,
    pandas' `NA` and masked entries are missing.

    Args:
        data: sequences that hold every label.
        sort: whether to number the labels in sorted order, or else as they first appear. The
            categories of a pandas object always keep their own order.

    Attributes:
        names: the label of each code.

    Raises:
        ValueError: if `data` does not hold sequences of labels, or they cannot be sorted.

    >>> Labels(["wet", "dry", None, "wet"]).names
    ('dry', 'wet')
    """

    names: tuple[Hashable, ...]

    def __init__(self, data: Series, *, sort: bool = True) -> None:
        parts = _parts(data) or [data]
        declared = [name for part in parts for name in _categories(part)]
        seen = dict.fromkeys(name for part in parts for name in _distinct(_entries(part)))
        known = set(declared)
        others = [name for name in seen if name not in known]
        try:
            self.names = tuple(dict.fromkeys(declared + (sorted(others) if sort else others)))
        except TypeError as error:
            raise ValueError(
                f"The labels in data cannot be sorted ({error}). Give them one type, or pass "
                "sort=False."
            ) from None

    def encode(self, data: Series) -> np.ndarray | list[np.ndarray]:
        """Turns labels into codes.

        Args:
            data: one sequence of labels, or many.

        Returns:
            An array in the shape of `data`, or a list of them for many sequences. It holds
            integers, or floats with NaN if a label is missing.

        Raises:
            ValueError: if a label is not among `names`.

        >>> Labels(["wet", "dry"]).encode(["wet", "dry", None]).tolist()
        [1.0, 0.0, nan]
        """
        if parts := _parts(data):
            return [self._encode(part, f"data[{index}]") for index, part in enumerate(parts)]
        return self._encode(data, "data")

    def decode(self, codes: Series) -> np.ndarray | list[np.ndarray]:
        """Turns codes into labels.

        Args:
            codes: one sequence of codes, or many.

        Returns:
            An array of objects, with `None` for NaN, or a list of them for many sequences.

        Raises:
            ValueError: if an entry is neither a code nor missing.

        >>> Labels(["wet", "dry"]).decode([0, 0, 1]).tolist()
        ['dry', 'dry', 'wet']
        """
        batch, many = read_sequences(codes, "codes")
        values = np.asarray(batch.values)
        missing = np.isnan(values)
        valid = missing | np.isin(values, np.arange(len(self)))
        require_entries(valid, batch, "codes", f"a code is a whole number below {len(self)}")
        names = np.fromiter([*self.names, None], object)
        decoded = names[np.where(missing, len(self), values).astype(int)]
        ends = np.cumsum(batch.lengths)
        return np.split(decoded[: ends[-1]], ends[:-1]) if many else decoded

    def __len__(self) -> int:
        return len(self.names)

    def __repr__(self) -> str:
        return f"Labels({list(self.names)}, sort=False)"

    def _encode(self, sequence: object, name: str) -> np.ndarray:
        entries = _entries(sequence)
        code = {label: index for index, label in enumerate(self.names)}
        flat = entries.ravel().tolist()
        for label in _distinct(entries):
            if label not in code:
                raise ValueError(
                    f"{name}[{np.unravel_index(flat.index(label), entries.shape)[0]}] is "
                    f"{label!r}, which is not among the {len(self)} labels. Build Labels from "
                    "all of the data, or mark the entry as missing."
                )
        codes = np.array([code.get(label, -1) for label in flat], np.int32).reshape(entries.shape)
        return np.where(codes < 0, np.nan, codes) if np.any(codes < 0) else codes


def _parts(data: Series) -> list[object]:
    """The sequences of `data`, or none if it is one sequence itself."""
    return list(data) if isinstance(data, Sequences) else split_sequences(data) or []


def _categories(sequence: object) -> Iterable[Hashable]:
    """Those that a column declares. A polars `Categorical` lists other columns' values too."""
    kind = getattr(sequence, "dtype", None)
    return () if type(kind).__name__ == "Categorical" else getattr(kind, "categories", ())


def _entries(sequence: object) -> np.ndarray:
    if isinstance(sequence, str):
        sequence = list(sequence)
    elif isinstance(sequence, np.ma.MaskedArray):
        sequence = sequence.tolist()
    entries = np.asarray(sequence, object)
    if entries.ndim == 0:
        raise ValueError(f"data must hold sequences of labels, but has {sequence!r} for one.")
    return entries


def _distinct(entries: np.ndarray) -> list:
    """The labels in order of appearance. Every kind of NaN fails to equal itself."""
    try:
        labels = dict.fromkeys(entries.ravel().tolist())
    except TypeError as error:
        raise ValueError(f"data must hold labels such as strings or numbers ({error}).") from None
    same = ((label, label == label) for label in labels if label is not None)
    return [label for label, equal in same if equal is True or equal is np.True_]
