"""The request to cut time into overlapping windows."""

import numbers
from dataclasses import dataclass


@dataclass(frozen=True)
class Windows:
    """Cut time into windows that run side by side, and check the seams between them.

    Args:
        length: the steps in a window's core. `None` chooses from the sizes and the hardware.
        overlap: the steps that a window reads beyond its core. `None` chooses from the model.
        exchange: whether neighbours swap edges until the result is the unwindowed one. Without
            it the windows run once, independently, and the result reports the error.

    Raises:
        ValueError: if `length` or `overlap` is not a whole number, or is too small.

    >>> Windows(length=1000, overlap=20, exchange=False)
    Windows(length=1000, overlap=20, exchange=False)
    """

    length: int | None = None
    overlap: int | None = None
    exchange: bool = True

    def __post_init__(self) -> None:
        for name, value, least in (("length", self.length, 1), ("overlap", self.overlap, 0)):
            if value is not None and not (isinstance(value, numbers.Integral) and value >= least):
                raise ValueError(
                    f"The {name} of Windows is {value!r}, but it must be a whole number of at "
                    f"least {least}, or None."
                )
