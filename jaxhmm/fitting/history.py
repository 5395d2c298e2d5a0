"""The values that a fit has passed through."""

from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Float

_MOST_STEPS = 10**7


class History(NamedTuple):
    """The values of a fit so far, in an array of fixed size so that a checkpoint can hold them."""

    store: Float[np.ndarray, " most"]
    size: int

    @classmethod
    def empty(cls, max_steps: int) -> Self:
        return cls(np.zeros(min(max_steps, _MOST_STEPS) + 1), 0)

    @property
    def values(self) -> Float[np.ndarray, " size"]:
        return self.store[: self.size].copy()

    @property
    def room(self) -> int:
        return len(self.store) - int(self.size)

    def extended(self, values: Float[np.ndarray, " new"]) -> Self:
        self.store[self.size : self.size + len(values)] = values
        return self._replace(size=self.size + len(values))
