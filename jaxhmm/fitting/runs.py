"""What every long fit shares: its limits, its progress bar and its checkpoint."""

import math
import numbers
from typing import Any, NamedTuple, Self, TypeVar

import jax
import numpy as np
from jaxtyping import Float, PyTree

from jaxhmm.core.checkpoint import Checkpoint
from jaxhmm.core.devices import on_cpu
from jaxhmm.core.progress import progress_bar

State = TypeVar("State")
# The most steps that run between two visits of the host.
BLOCK = 256
_MOST_STEPS = 10**7


def check_limits(max_steps: int, tol: float) -> None:
    check_whole(max_steps, "max_steps", 0)
    if not (isinstance(tol, numbers.Real) and 0 <= float(tol) < math.inf):
        raise ValueError(f"tol is {tol!r}, but it must be a number of at least 0.")


def check_whole(value: Any, name: str, least: int) -> None:
    if not (isinstance(value, numbers.Integral) and int(value) >= least):
        raise ValueError(f"{name} is {value!r}, but it must be a whole number of at least {least}.")


def block_size(work: int) -> int:
    """The steps that take about a second, if each handles `work` numbers.

    It depends on no clock, so that the processes of one fit keep in step.
    """
    return min(max((2**26 if on_cpu() else 2**30) // max(work, 1), 1), BLOCK)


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


class Run:
    """Shows the progress of a fit and, given a `checkpoint` file, keeps its state there.

    `identity` is a pytree of all that decides the result.
    """

    def __init__(
        self, title: str, total: int, progress: bool | None, checkpoint: Any, identity: PyTree
    ) -> None:
        self._file = None if checkpoint is None else Checkpoint(checkpoint, identity)
        self._bar = progress_bar(total, title, progress)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: Any) -> None:
        self._bar.close()

    def resume(self, fresh: State) -> State:
        """The saved state, or `fresh` if there is none."""
        saved = self._file and self._file.load(jax.tree.map(np.array, fresh))
        return saved or fresh

    def reach(self, done: int, state: PyTree) -> None:
        """Records that `done` of the steps have led to `state`."""
        self._bar.update(int(done) - self._bar.n)
        if self._file is not None:
            self._file.save(state)
