"""Successive halving: each start takes some steps of EM, the weaker half is dropped, and so on."""

import jax

from jaxhmm.fitting.convergence import Runner
from jaxhmm.fitting.discrete import Task
from jaxhmm.fitting.runs import History, Run
from jaxhmm.hmm.baum_welch import begin
from jaxhmm.hmm.climber import Climber
from jaxhmm.hmm.model import HMM
from jaxhmm.runtime.executor import parallel_map

_FINALISTS = 2
# Steps of less work than this gain nothing from threads.
_BRIEF = 2**11


def race(task: Task, starts: list[HMM], max_steps: int, tol: float, run: Run) -> Runner:
    """The winner, run to convergence: in float32, if that suits the task and the finalists."""
    if task.suits_float32(starts[0]):
        with jax.enable_x64(False):
            finalists = _halve(starts, task.climber(), max_steps, tol, run)
        if all(runner.suited_float32(task) for runner in finalists):
            return finalists[0]
    return _halve(starts, task.climber(), max_steps, tol, run)[0]


def _halve(
    starts: list[HMM], climber: Climber, max_steps: int, tol: float, run: Run
) -> list[Runner]:
    """The finalists, best first."""
    sizes = [len(starts)]
    while sizes[-1] > _FINALISTS:
        sizes.append(max(sizes[-1] // 2, _FINALISTS))
    # Where steps are cheap, each start gets longer to show its worth.
    first = 16 if climber.work < 2**14 else 6
    goals = [min(round(first * 1.7**index), max_steps) for index in range(len(sizes) - 1)]
    rounds = list(zip(sizes, [*goals, max_steps], strict=True))

    fresh = [Runner(begin(hmm, tol, boost=True), History.empty(max_steps)) for hmm in starts]
    runners, first_round = run.resume("Fitting", len(rounds), (fresh, 0))
    for index, (size, goal) in list(enumerate(rounds))[int(first_round) :]:
        while any(runner.unfinished(goal) for runner in runners[:size]):
            runners[:size] = _advanced(runners[:size], climber, goal)
            run.reach(index, (runners, index))
        runners[:size] = sorted(runners[:size], key=Runner.standing, reverse=True)
    return runners[:_FINALISTS]


def _advanced(runners: list[Runner], climber: Climber, goal: int) -> list[Runner]:
    """A block of steps for each runner that needs one, on every core."""

    def advance(runner: Runner) -> Runner:
        return runner.advanced(climber, goal) if runner.unfinished(goal) else runner

    return parallel_map(advance, runners, 1 if climber.mesh or climber.work < _BRIEF else None)
