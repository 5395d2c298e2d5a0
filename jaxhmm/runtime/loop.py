"""The one loop on the host: it shows the progress of a long run, and can resume it from a file."""

import os
from collections.abc import Callable
from typing import TypeVar

import jax
import numpy as np
from jaxtyping import PyTree

from jaxhmm.runtime.checkpoint import Checkpoint
from jaxhmm.runtime.progress import progress_bar
from jaxhmm.runtime.tuning import tuning

State = TypeVar("State")
MOST_STEPS_PER_VISIT = 256


def steps_per_visit(work: int) -> int:
    """The steps that take about a second, if each handles `work` numbers.

    It depends on no clock, so that the processes of one run keep in step.
    """
    return min(max(tuning().work_per_visit // max(work, 1), 1), MOST_STEPS_PER_VISIT)


class Loop:
    """Runs the stages of one fit, search or sampler, each by a call of `run`.

    The checkpoint holds the last state of every stage so far, so a resumed run passes through the
    finished ones at once.

    Args:
        progress: whether to show a bar. By default it appears on long work, on a terminal.
        checkpoint: the file, if there is to be one.
        identity: gives a pytree of all that decides the result.
    """

    def __init__(
        self,
        progress: bool | None = None,
        checkpoint: str | os.PathLike | None = None,
        identity: Callable[[], PyTree] = tuple,
    ) -> None:
        self._file = None if checkpoint is None else Checkpoint(checkpoint, identity())
        self._progress, self._finished = progress, []
        self.show: Callable[[int], object] = lambda done: None
        """Moves the bar. A long step may call it as it goes."""

    def run(
        self,
        step: Callable[[State], State],
        state: State,
        running: Callable[[State], object],
        *,
        title: str,
        total: int,
        done: Callable[[State], int],
        in_place: bool = False,
        valid: Callable[[State], object] = lambda state: True,
    ) -> State:
        """Repeats `state = step(state)` while it is `running`.

        Args:
            state: a pytree of arrays. Each step must keep their shapes.
            title, total, done: for the bar, which stands at `done(state)` out of `total`.
            in_place: for the last stage, if its NumPy arrays may be too large to copy. They are
                then filled from the checkpoint where they lie.
            valid: whether a state is worth saving.
        """
        file = self._file
        if file is not None:
            state = file.load(state, len(jax.tree.leaves(self._finished)), in_place)
        with progress_bar(total, title, self._progress) as bar:
            self.show = lambda done: bar.update(int(done) - bar.n)
            going = running(state)
            while going:
                state = step(state)
                going = running(state)
                self.show(done(state))
                if file is not None and valid(state):
                    file.save([*self._finished, state], force=not going)
        if file is not None and not in_place:
            self._finished.append(jax.tree.map(np.array, state))
        return state
