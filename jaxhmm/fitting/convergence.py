"""One run of Baum-Welch, from its start to its `Fit`."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import jax
import numpy as np

from jaxhmm.fitting.discrete import Task
from jaxhmm.fitting.notes import NEVER, troubled_states
from jaxhmm.fitting.result import Fit
from jaxhmm.fitting.runs import History, Run, block_size
from jaxhmm.hmm.baum_welch import Climb, begin
from jaxhmm.hmm.climber import Climber
from jaxhmm.hmm.model import HMM
from jaxhmm.runtime.arrays import float_dtype

# A lead in log-likelihood that does not make one fit better than another.
NEGLIGIBLE = 1e-3


class Runner(NamedTuple):
    """One start's climb, and its values so far."""

    climb: Climb
    history: History

    def model(self, task: Task) -> HMM:
        return task.rules.model(np.asarray(self.climb.best, float_dtype()))  # pyright: ignore

    def unfinished(self, goal: int) -> bool:
        """Whether it has taken fewer than `goal` steps, and can take more."""
        stopped = self.climb.converged or self.climb.failed or not self.history.room
        return bool(self.history.size <= goal and not stopped)

    def advanced(self, climber: Climber, goal: int) -> Self:
        """After one more block of steps toward `goal`."""
        count = min(block_size(climber.work), goal + 1 - self.history.size, self.history.room)
        climb, values = climber.advance(self.climb, count)
        return self._replace(climb=climb, history=self.history.extended(values))

    def standing(self, bonus: float = 0) -> tuple[bool, int, bool, float]:
        """Higher is better. A collapsed state has a high likelihood, and no meaning."""
        climb = self.climb
        used = bool(climb.visits.min() > NEVER)
        return not climb.failed, -int(climb.collapsed.sum()), used, float(climb.value) + bonus

    def suited_float32(self, task: Task) -> bool:
        """Whether it ended where float32 can be trusted to have led it."""
        sound = not (self.climb.failed or self.climb.collapsed.any())
        return sound and task.suits_float32(self.model(task))


def converge(
    task: Task, start: HMM, max_steps: int, tol: float, run: Run, boost: bool = False
) -> Runner:
    """EM from `start`. A large fit runs in float32 until its gains are lost in the rounding."""

    def stage(hmm: HMM, history: History, boost: bool) -> Runner:
        climber, fresh = task.climber(), Runner(begin(hmm, tol, boost), history)
        runner = run.resume("Baum-Welch", max_steps + 1, fresh)
        while runner.unfinished(max_steps):
            runner = runner.advanced(climber, max_steps)
            run.reach(runner.history.size, runner)
        return runner

    if task.suits_float32(start):
        with jax.enable_x64(False):
            rough = stage(start, History.empty(max_steps), boost)
        if rough.suited_float32(task):
            if not rough.climb.converged:
                return rough
            # The last model is evaluated again, so its entry in the history is too.
            history = rough.history._replace(size=rough.history.size - 1)
            return stage(rough.model(task), history, boost=True)
    return stage(start, History.empty(max_steps), boost)


def conclude(task: Task, runner: Runner, notes: Sequence[str] = ()) -> Fit:
    """The `Fit` at the end of a run."""
    climb, hmm = runner.climb, runner.model(task)
    if climb.failed:
        task.refuse(float(climb.log_likelihood), task.rules.model(climb.image))
    exact = float(climb.log_likelihood) if climb.value.dtype == float_dtype() else None
    results = exact, bool(climb.converged), runner.history.values, int(climb.observed)
    collapsed = bool(np.any(climb.collapsed & (climb.visits >= NEVER)))
    return task.finish(hmm, *results, (*troubled_states(climb, task.frozen), *notes), collapsed)
