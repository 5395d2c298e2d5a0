"""The types of what users pass in, and of constants."""

from collections.abc import Callable, Iterable, Sequence
from typing import Protocol, TypeAlias, cast, runtime_checkable

import numpy as np
from jaxtyping import Array, ArrayLike, DTypeLike


class SupportsArray(Protocol):
    """What NumPy can convert, such as a table of pandas or polars."""

    def __array__(self) -> np.ndarray: ...


@runtime_checkable
class Optimizer(Protocol):
    """An `optax.GradientTransformation`. optax is slow to import, so only its callers do."""

    @property
    def init(self) -> Callable: ...

    @property
    def update(self) -> Callable: ...


Numbers: TypeAlias = ArrayLike | SupportsArray | Sequence["Numbers"]
"""A number, an array, or nested lists of them."""

Series: TypeAlias = Numbers | Iterable[object]
"""One sequence with time first, or many: a list, `Sequences`, or a pandas `groupby`."""


def constant(values: ArrayLike, dtype: DTypeLike | None = None) -> Array:
    """A NumPy array for a place where a program will see a JAX one. It adds no operation."""
    return cast(Array, np.asarray(values, dtype))


def with_extra_arguments(optimizer: Optimizer) -> Optimizer:
    """The same optimiser, whose `update` accepts what a line search needs."""
    import optax

    return optax.with_extra_args_support(cast(optax.GradientTransformation, optimizer))
