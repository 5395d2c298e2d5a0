"""One run of Baum-Welch, from its start to its `Fit`."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import jax
import numpy as np

from jaxhmm.fitting.history import History
from jaxhmm.fitting.notes import NEVER, troubled_states
from jaxhmm.fitting.result import Fit
from jaxhmm.fitting.task import Task
from jaxhmm.hmm import baum_welch
from jaxhmm.hmm.baum_welch import EMState
from jaxhmm.hmm.em_loop import EMLoop
from jaxhmm.hmm.model import HMM
from jaxhmm.runtime.arrays import float_dtype
from jaxhmm.runtime.loop import Loop, steps_per_visit

# A lead in log-likelihood that does not make one fit better than another.
NEGLIGIBLE = 1e-3


class EMRun(NamedTuple):
    """The state of EM from one start, and its values so far."""

    state: EMState
    history: History

    @classmethod
    def start(cls, hmm: HMM, tol: float, max_steps: int, accelerated: bool = False) -> Self:
        return cls(baum_welch.init(hmm, tol, float_dtype(), accelerated), History.empty(max_steps))

    def model(self, task: Task) -> HMM:
        return task.problem.model(np.asarray(self.state.best, float_dtype()))

    def unfinished(self, goal: int) -> bool:
        """Whether it has taken fewer than `goal` steps, and can take more."""
        stopped = self.state.converged or self.state.failed or not self.history.room
        return bool(self.history.size <= goal and not stopped)

    def advanced(self, em: EMLoop, goal: int) -> Self:
        """After about a second's steps toward `goal`."""
        if not self.unfinished(goal):
            return self
        count = min(steps_per_visit(em.work), goal + 1 - self.history.size, self.history.room)
        state, values = em.advance(self.state, count)
        return self._replace(state=state, history=self.history.extended(values))

    def standing(self, bonus: float = 0) -> tuple[bool, int, bool, float]:
        """Higher is better. A collapsed state has a high likelihood, and no meaning."""
        state = self.state
        used = bool(state.visits.min() > NEVER)
        return not state.failed, -int(state.collapsed.sum()), used, float(state.value) + bonus

    def suited_float32(self, task: Task) -> bool:
        """Whether it ended where float32 can be trusted to have led it."""
        sound = not (self.state.failed or self.state.collapsed.any())
        return sound and task.suits_float32(self.model(task))

    def to_fit(self, task: Task, notes: Sequence[str] = ()) -> Fit:
        state = self.state
        if state.failed:
            task.refuse(float(state.log_likelihood), task.problem.model(state.update))
        return task.finish(
            self.model(task),
            float(state.log_likelihood) if state.value.dtype == float_dtype() else None,
            bool(state.converged),
            self.history.values,
            (*troubled_states(state, task.start, task.frozen), *notes),
            collapsed=bool(np.any(state.collapsed & (state.visits >= NEVER))),
        )


def converge(
    task: Task, start: HMM, max_steps: int, tol: float, loop: Loop, accelerated: bool = False
) -> EMRun:
    """EM from `start`. A large fit runs in float32 until its gains are lost in the rounding."""

    def stage(run: EMRun) -> EMRun:
        return loop.run(
            lambda run: run.advanced(task.em(), max_steps),
            run,
            lambda run: run.unfinished(max_steps),
            title="Baum-Welch",
            total=max_steps + 1,
            done=lambda run: run.history.size,
        )

    if task.suits_float32(start):
        with jax.enable_x64(False):
            rough = stage(EMRun.start(start, tol, max_steps, accelerated))
        if rough.suited_float32(task):
            if not rough.state.converged:
                return rough
            # The last model is evaluated again, so its entry in the history is too.
            history = rough.history._replace(size=rough.history.size - 1)
            return stage(EMRun.start(rough.model(task), tol, 0, True)._replace(history=history))
    return stage(EMRun.start(start, tol, max_steps, accelerated))
