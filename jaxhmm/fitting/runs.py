"""The checks that every fit makes of its arguments."""

import math
import numbers
from collections.abc import Callable
from typing import Any, Self, TypeVar

import jax
import numpy as np
from jaxtyping import PyTree

from jaxhmm.core.checks import check_whole
from jaxhmm.runtime.arrays import is_traced
from jaxhmm.runtime.checkpoint import Checkpoint
from jaxhmm.runtime.identity import fingerprint
from jaxhmm.runtime.progress import progress_bar

State = TypeVar("State")
# The most bytes of data that a fit copies, for its standard errors.
_MOST_COPIED = 2**28


def check_limits(max_steps: int, tol: float) -> None:
    check_whole(max_steps, "max_steps", 0)
    if not (isinstance(tol, numbers.Real) and 0 <= float(tol) < math.inf):
        raise ValueError(f"tol is {tol!r}, but it must be a number of at least 0.")


def require_known(*trees: PyTree) -> None:
    """Refuses to fit inside a transformation."""
    if is_traced(trees):
        raise ValueError(
            "A fit compiles itself, and cannot run under jit, vmap or grad. Call it in a Python "
            "loop, or write your own over jax.grad of the model's log-likelihood."
        )


def retained(data: PyTree) -> Callable[[], PyTree]:
    """Gives `data` as it is now, whatever the caller later does to its arrays.

    Data too large to copy is checked instead.
    """
    arrays = [leaf for leaf in jax.tree.leaves(data) if isinstance(leaf, np.ndarray)]
    if sum(array.nbytes for array in arrays) <= _MOST_COPIED:
        kept = jax.tree.map(lambda x: np.array(x) if isinstance(x, np.ndarray) else x, data)
        return lambda: kept
    before = fingerprint(arrays)

    def checked() -> PyTree:
        if fingerprint(arrays) != before:
            raise ValueError(
                "The data has changed since the fit, which was too large to copy it. Ask for the "
                "standard errors before you change the data."
            )
        return data

    return checked


class Run:
    """Shows the progress of a fit and, given a `checkpoint` file, keeps its state there.

    A fit is a series of stages, each of which begins with `resume`. The file holds the last state
    of every stage so far, so a resumed fit passes through the finished ones at once.

    Args:
        identity: gives a pytree of all that decides the result.
    """

    def __init__(self, progress: bool | None, checkpoint: Any, identity: Callable) -> None:
        self._file = None if checkpoint is None else Checkpoint(checkpoint, identity())
        self._saved = [np.array(leaf) for leaf in self._file.arrays()] if self._file else []
        self._states, self._progress, self._bar = [], progress, progress_bar(0, "", False)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: Any) -> None:
        self._bar.close()

    def resume(self, title: str, total: int, fresh: State) -> State:
        """Begins a stage of `total` steps, from its saved state, or `fresh` if there is none."""
        self._bar.close()
        self._bar = progress_bar(total, title, self._progress)
        leaves, structure = jax.tree.flatten(fresh)
        saved, self._saved = self._saved[: len(leaves)], self._saved[len(leaves) :]
        self._states.append(structure.unflatten(saved or leaves) if self._file else None)
        return self._states[-1] if saved else fresh

    def reach(self, done: int, state: PyTree) -> None:
        """Records that `done` of the stage's steps have led to `state`."""
        self._bar.update(int(done) - self._bar.n)
        if self._file is not None:
            self._states[-1] = jax.tree.map(np.array, state)
            self._file.save(self._states)
