"""The types of what users pass in."""

from collections.abc import Iterable, Sequence
from typing import Protocol, TypeAlias

import numpy as np
from jaxtyping import ArrayLike


class SupportsArray(Protocol):
    """What NumPy can convert, such as a table of pandas or polars."""

    def __array__(self) -> np.ndarray: ...


Numbers: TypeAlias = ArrayLike | SupportsArray | Sequence["Numbers"]
"""A number, an array, or nested lists of them."""

Series: TypeAlias = Numbers | Iterable[object]
"""One sequence with time first, or many: a list, `Sequences`, or a pandas `groupby`."""
