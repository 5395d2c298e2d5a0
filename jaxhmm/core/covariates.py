"""What the parts that read covariates share: choosing columns, and an origin among the data."""

import operator
from collections.abc import Iterable

import numpy as np
from jaxtyping import Float, Shaped

from jaxhmm.core.checks import finite_array
from jaxhmm.core.parameters import Anchor
from jaxhmm.core.types import Numbers
from jaxhmm.runtime import precision
from jaxhmm.runtime.arrays import AnyArray

Columns = tuple[int, ...] | None


def read_columns(columns: Iterable[int] | int | None, name: str = "columns") -> Columns:
    if columns is None:
        return None
    try:
        return tuple(map(operator.index, columns if isinstance(columns, Iterable) else [columns]))
    except TypeError:
        raise ValueError(
            f"{name} is {columns!r}, but it must hold the positions of columns of inputs."
        ) from None


def read_origin(origin: Numbers | None, slopes: Float[AnyArray, "... F"]) -> Anchor | None:
    if origin is None:
        return None
    origin = finite_array(origin, "origin").reshape(-1)
    if origin.shape != slopes.shape[-1:]:
        raise ValueError(
            f"origin has {len(origin)} entries, but there are coefficients for "
            f"{slopes.shape[-1]} inputs."
        )
    effects = abs(slopes).reshape(-1, len(origin)) * abs(origin)[None]
    return Anchor(precision.stored(origin, precision.condition_number(effects, 1)))


def select_inputs(
    inputs: Shaped[AnyArray, "_ ..."] | None, columns: Columns, width: int | None, reader: type
) -> Shaped[AnyArray, "F ..."]:
    """The rows of `inputs`, which has its columns first, for a `reader` that needs so many."""
    if inputs is None:
        raise ValueError(f"{reader.__name__} needs inputs=, of shape (steps, features).")
    if columns is not None:
        if not all(-len(inputs) <= column < len(inputs) for column in columns):
            raise ValueError(f"columns is {columns}, but inputs has {len(inputs)} columns.")
        inputs = inputs[np.array(columns, int)]
    if width not in (None, len(inputs)):
        raise ValueError(
            f"{reader.__name__} reads {len(inputs)} columns of inputs, but has coefficients for "
            f"{width}. Choose some with columns=."
        )
    return inputs
