"""Successive halving: each start takes some steps of EM, the weaker half is dropped, and so on."""

import jax

from jaxhmm.fitting.em_run import EMRun
from jaxhmm.fitting.task import Task
from jaxhmm.hmm.em_loop import EMLoop
from jaxhmm.hmm.model import HMM
from jaxhmm.runtime.executor import parallel_map
from jaxhmm.runtime.loop import Loop

_FINALISTS = 2
# Steps of less work than this gain nothing from threads.
_BRIEF = 2**11


def successive_halving(
    task: Task, starts: list[HMM], max_steps: int, tol: float, loop: Loop
) -> EMRun:
    """The winner, run to convergence: in float32, if that suits the task and the finalists."""
    if task.suits_float32(starts[0]):
        with jax.enable_x64(False):
            finalists = _finalists(starts, task.em(), max_steps, tol, loop)
        if all(run.suited_float32(task) for run in finalists):
            return finalists[0]
    return _finalists(starts, task.em(), max_steps, tol, loop)[0]


def _finalists(
    starts: list[HMM], em: EMLoop, max_steps: int, tol: float, loop: Loop
) -> list[EMRun]:
    """Best first."""
    sizes = [len(starts)]
    while sizes[-1] > _FINALISTS:
        sizes.append(max(sizes[-1] // 2, _FINALISTS))
    # Where steps are cheap, each start gets longer to show its worth.
    first = 16 if em.work < 2**14 else 6
    goals = [min(round(first * 1.7**index), max_steps) for index in range(len(sizes) - 1)]
    goals.append(max_steps)
    threads = 1 if em.mesh or em.work < _BRIEF else None

    def step(state: tuple[list[EMRun], int]) -> tuple[list[EMRun], int]:
        runs, index = state
        size, goal = sizes[index], goals[index]
        field = parallel_map(lambda run: run.advanced(em, goal), runs[:size], threads)
        if any(run.unfinished(goal) for run in field):
            return field + runs[size:], index
        return sorted(field, key=EMRun.standing, reverse=True) + runs[size:], index + 1

    runs, _ = loop.run(
        step,
        ([EMRun.start(hmm, tol, max_steps, accelerated=True) for hmm in starts], 0),
        lambda state: state[1] < len(sizes),
        title="Fitting",
        total=len(sizes),
        done=lambda state: state[1],
    )
    return runs[:_FINALISTS]
