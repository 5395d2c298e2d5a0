"""Users' observations, and whatever comes with each of their steps, as aligned rows."""

import functools
import math
from collections.abc import Callable
from typing import ParamSpec, TypeVar, cast

import numpy as np

from jaxhmm.core.containers import require_same_order
from jaxhmm.core.frames import labelled
from jaxhmm.core.sequences import Sequences, read_sequences, row_labels
from jaxhmm.core.types import Series
from jaxhmm.runtime.arrays import AnyArray, is_traced
from jaxhmm.runtime.devices import spans_processes

P = ParamSpec("P")
R = TypeVar("R")
Data = dict[str, Sequences]
"""Sequences of the same lengths, by name. The observations are "y"."""


def read_aligned(y: Series, **others: Series | None) -> tuple[Data, bool]:
    """`y` and those of the `others` that are given, and whether they are many sequences."""
    observed, many = read_sequences(y)
    data = {"y": observed}
    for name, given in others.items():
        if given is not None:
            require_same_order(y, given, name)
            data[name] = aligned(read_sequences(given, name)[0], observed, name)
    return data, many


def as_rows(data: Data) -> Data:
    """With a row for each step."""
    return {name: part.with_values(as_matrix(part.values)) for name, part in data.items()}


def as_matrix(values: AnyArray) -> AnyArray:
    """A row for each step. Known values pass through NumPy, since JAX would compile a reshape."""
    if values.ndim == 2:
        return values
    values = values if is_traced(values) or spans_processes(values) else np.asarray(values)
    return values.reshape(len(values), math.prod(values.shape[1:]))


def aligned(data: Sequences, y: Sequences, name: str) -> Sequences:
    if len(data) != len(y):
        raise ValueError(f"{name} has {len(data)} sequences, but y has {len(y)}.")
    if not is_traced(data.lengths, y.lengths):
        differs = np.flatnonzero(np.asarray(data.lengths) != np.asarray(y.lengths))
        if len(differs):
            index = differs[0]
            raise ValueError(
                f"{name} has {data.lengths[index]} steps in sequence {index}, but y has "
                f"{y.lengths[index]}."
            )
    elif len(data.values) != len(y.values) and data.max_length == y.max_length:
        # Only one of the two has spare rows.
        rows = np.arange(len(y.values))
        return y.with_values(data.values[np.where(rows < len(data.values), rows, 0)])
    if len(data.values) != len(y.values):
        raise ValueError(f"{name} holds {len(data.values)} steps, but y holds {len(y.values)}.")
    return data


def keeps_labels(function: Callable[P, R]) -> Callable[P, R]:
    """Gives the result of a function of (model, y, ...) the labels of y's rows."""

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        y = cast(Series, args[1] if len(args) > 1 else kwargs.get("y"))
        return labelled(function(*args, **kwargs), row_labels(y))

    return call
