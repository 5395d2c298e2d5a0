"""The labels of pandas data: the names of its columns, and its rows' index. pandas is optional."""

import math
from collections.abc import Hashable, Iterable, Mapping
from typing import Any, NamedTuple, Self, TypeVar

import equinox as eqx
import numpy as np

# pandas' and polars' objects are known only by their attributes.
Table = Any
Result = TypeVar("Result")


class ColumnNames(NamedTuple):
    """The names of the columns of y and of the inputs, as far as they have any."""

    y: tuple[str, ...]
    inputs: tuple[str, ...]

    @classmethod
    def of(cls, y: Table, inputs: Table) -> Self | None:
        names = cls(_column_names(y), _column_names(inputs))
        return names if any(names) else None

    @classmethod
    def read(cls, names: Iterable[Iterable[str]] | None) -> Self | None:
        if names is None:
            return None
        parts = list(names)
        if len(parts) != 2 or any(isinstance(x, str) or not isinstance(x, Iterable) for x in parts):
            raise ValueError(
                f"names is {names!r}, but it must be two lists: for y, and for inputs."
            )
        return cls(*(tuple(map(str, part)) for part in parts))

    def check(self, given: "ColumnNames | None") -> None:
        """Refuses data that has one of these columns in another place."""
        for what, ours, theirs in zip(self._fields, self, given or ((), ()), strict=True):
            if any(name in ours and ours[i : i + 1] != (name,) for i, name in enumerate(theirs)):
                raise ValueError(
                    f"{what} has the columns {list(theirs)}, but the model was fitted to "
                    f"{list(ours)}, and reads them by position. Select them in that order."
                )

    def __str__(self) -> str:
        return ", ".join(f"{what} ({', '.join(x)})" for what, x in self._asdict().items() if x)


class RowLabels(NamedTuple):
    """Where the steps of some sequences came from.

    Attributes:
        indexes: pandas indexes, which end to end label the steps.
        lengths: those of the sequences.
        keys, places: for a `groupby`, each group's key, and each step's row in the caller's frame.
    """

    indexes: list[Table]
    lengths: np.ndarray
    keys: Table = None
    places: np.ndarray | None = None

    @classmethod
    def of(cls, parts: list) -> Self | None:
        if not all(hasattr(getattr(part, "index", None), "equals") for part in parts):
            return None
        return cls([part.index for part in parts], np.fromiter(map(len, parts), np.int32))

    @property
    def index(self) -> Table:
        """The labels of the steps, end to end."""
        return self.indexes[0].append(self.indexes[1:])

    def order(self) -> np.ndarray | slice:
        """The steps in the order of the caller's rows."""
        return slice(None) if self.places is None else np.argsort(self.places)


def joined_groups(data: Table) -> tuple[Table, RowLabels]:
    """The groups of a pandas `groupby`, end to end. Taking them one by one is far slower."""
    sizes, numbers = data.size(), np.asarray(data.ngroup(), float)
    if hasattr(sizes, "columns"):  # under as_index=False
        sizes = sizes.set_index(list(sizes.columns[:-1])).iloc[:, 0]
    # A row without a key is in no group, and `head` leaves it out.
    keyed = np.flatnonzero(~np.isnan(numbers))
    order = np.argsort(numbers[keyed], kind="stable")
    table = without_keys(data.head(len(numbers)), data.keys).take(order)
    return table, RowLabels([table.index], np.asarray(sizes, np.int32), sizes.index, keyed[order])


def labelled(result: Result, rows: RowLabels | None) -> Result:
    """`result`, which now knows its rows. They are no part of the pytree, so `jit` ignores them."""
    if rows is not None:
        object.__setattr__(result, "_rows", rows)
    return result


def to_frame(result: object, columns: Mapping[str, Table]) -> Table:
    """A table of per-step arrays or `Sequences`. One with several columns has them numbered."""
    import pandas as pd

    table, rows, lengths = {}, getattr(result, "_rows", None), None
    for name, part in columns.items():
        lengths = getattr(part, "lengths", None)
        values = np.asarray(part if lengths is None else part.values)
        values = values.reshape(len(values), math.prod(values.shape[1:]))
        numbered = values.shape[1] > 1 or name == "p"
        table |= {f"{name}{i}" if numbered else name: x for i, x in enumerate(values.T)}
    if rows is not None:
        return pd.DataFrame(table, rows.index).iloc[rows.order()]
    if lengths is None:
        return pd.DataFrame(table)
    sequence = np.repeat(np.arange(len(lengths)), lengths)
    step = np.arange(len(sequence)) - (np.cumsum(lengths) - lengths)[sequence]
    return pd.DataFrame(
        table, pd.MultiIndex.from_arrays([sequence, step], names=["sequence", "step"])
    )


def axis_names(model: object) -> dict[str, tuple[str, ...]]:
    """By dotted name: the columns that a part reads, or those of a parameter's last axis."""
    names, found = getattr(model, "names", None), {}

    def visit(part: object, path: str, y: tuple[str, ...]) -> None:
        if not isinstance(part, eqx.Module) or not isinstance(names, ColumnNames):
            return
        if hasattr(part, "_columns"):
            for index, (inner, own) in enumerate(getattr(part, "_columns")()):  # noqa: B009
                found[f"{path}parts.{index}"] = y[own]
                visit(inner, f"{path}parts.{index}.", y[own])
            return
        inputs = np.array(names.inputs, object)
        for field, value in vars(part).items():
            name, shape = (
                path + field.lstrip("_"),
                getattr(getattr(value, "raw", value), "shape", ()),
            )
            shape = shape if isinstance(shape, tuple) else ()
            if name.endswith(("coefficients", "observation.weights")) and len(inputs):
                read = getattr(part, "_select", lambda x: x)(inputs)
                found[name] = tuple(read) if shape[-1:] == read.shape else ()
            elif shape[1:] == (len(y),) == getattr(part, "event_shape", None):
                found[name] = y
            visit(value, f"{name}.", y)

    visit(model, "", names.y if isinstance(names, ColumnNames) else ())
    return {name: labels for name, labels in found.items() if labels}


def _column_names(data: Table) -> tuple[str, ...]:
    """Those of a frame, a `groupby` or a list of frames, if they are all text."""
    if isinstance(data, list | tuple):
        return _column_names(data[0]) if data and hasattr(data[0], "shape") else ()
    if hasattr(data, "ngroups"):
        return _column_names(without_keys(data.head(0), data.keys))
    one_column = len(getattr(data, "shape", ())) == 1
    names = [getattr(data, "name", None)] if one_column else list(getattr(data, "columns", ()))
    return tuple(map(str, names)) if all(isinstance(name, str) for name in names) else ()


def without_keys(group: Table, keys: Table) -> Table:
    """A group of a whole frame still holds the columns that it was grouped by."""
    keys = keys if isinstance(keys, list) else [keys]
    names = [key.key if hasattr(key, "freq") and hasattr(key, "key") else key for key in keys]
    names = [name for name in names if isinstance(name, Hashable)]
    return group.drop(columns=names, errors="ignore") if hasattr(group, "columns") else group
