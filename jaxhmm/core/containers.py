"""Whatever users keep their data in, taken apart into arrays: lists, frames and groups."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxhmm.core.frames import Table, joined_groups, without_keys
from jaxhmm.core.types import Series
from jaxhmm.runtime.arrays import AnyArray, is_traced
from jaxhmm.runtime.devices import without_explicit_axes

_NUMBERS_ONLY = "Leave out dates and names, or turn labels into codes with jaxhmm.Labels."


def as_array(data: Table, name: str) -> AnyArray:
    """One array of real numbers, with NaN for masked entries, `None` and pandas' `NA`."""
    if is_plain(data):
        return data
    if isinstance(data, jax.Array):
        return without_explicit_axes(data)
    if is_traced(data):
        return jnp.asarray(data)
    # A polars frame would turn its dates into numbers of days.
    for label, kind in getattr(data, "schema", {}).items():
        if kind.is_temporal():
            raise ValueError(f"The column {label!r} of {name} has type {kind}. {_NUMBERS_ONLY}")
    try:
        if np.ma.isMaskedArray(data):
            return np.ma.filled(data.astype(np.float64), np.nan)
        array = np.asarray(data)
        if array.dtype.kind in "biuf":
            return array
        if array.dtype.kind != "O":
            raise TypeError(f"its entries have type {array.dtype}")
        if find_missing := getattr(data, "isna", None):
            array = np.where(np.asarray(find_missing()), np.nan, array)
        return array.astype(np.float64)
    except (TypeError, ValueError) as error:
        columns: Table = getattr(data, "items", tuple) if hasattr(data, "columns") else tuple
        for label, column in columns():  # of pandas' DataFrame
            as_array(column, f"The column {label!r} of {name}")
        raise ValueError(
            f"{name} must be a rectangular array of real numbers ({error}). {_NUMBERS_ONLY}"
        ) from None


def require_same_order(y: Series, other: Series, name: str) -> None:
    """Refuses pandas objects whose rows have the same labels in different orders."""
    for ours, theirs in zip(_indexes(y), _indexes(other), strict=False):
        shuffled = len(ours) == len(theirs) and not ours.equals(theirs)
        if shuffled and ours.isin(theirs).all() and theirs.isin(ours).all():
            raise ValueError(
                f"The indexes of y and {name} hold the same labels in different orders, but rows "
                f"are paired by position. Pass {name}.loc[y.index], or plain arrays."
            )


def split_sequences(data: Table) -> list | None:
    """The sequences of `data`, or `None` if it is one sequence itself."""
    if hasattr(data, "ngroups"):  # pandas' groupby
        return [without_keys(group, data.keys) for _, group in data]
    # A column of a table, or an object array, may hold a sequence in each entry.
    column = len(getattr(data, "shape", ())) == 1 and not isinstance(data, jax.Array)
    if column and getattr(data.dtype, "kind", "O") == "O":
        return list(data) if len(data) and _is_sequence(next(iter(data))) else None
    listed = isinstance(data, list | tuple) and len(data) and _is_sequence(data[0])
    return list(data) if listed else None


def require_same_columns(parts: list, name: str) -> None:
    """Refuses frames that have the same columns in different orders."""
    first = list(getattr(parts[0], "columns", ()))
    for index, part in enumerate(parts if first else ()):
        if (own := list(getattr(part, "columns", first))) != first and set(own) == set(first):
            raise ValueError(f"{name}[{index}] has the columns {own}, but {name}[0] has {first}.")


def _indexes(data: Table) -> list:
    """The pandas index of `data`, and those of its sequences."""
    if hasattr(data, "ngroups"):
        return joined_groups(data)[1].indexes
    parts = [data, *(split_sequences(data) or ())]
    return [part.index for part in parts if hasattr(getattr(part, "index", None), "equals")]


def is_plain(data: object) -> bool:
    return type(data) is np.ndarray and data.dtype.kind in "biuf"


def _is_sequence(item: Table) -> bool:
    return isinstance(item, list | tuple) or np.ndim(item) > 0
