"""Baum-Welch from a given start."""

import os
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from jaxhmm.fitting.discrete import Task
from jaxhmm.fitting.race import NEVER, Runner
from jaxhmm.fitting.result import Fit
from jaxhmm.fitting.runs import History, Run, check_limits
from jaxhmm.hmm.baum_welch import Climb, Rules, begin
from jaxhmm.hmm.climber import Climber
from jaxhmm.hmm.model import HMM
from jaxhmm.hmm.priors import ImaginaryData, Prior
from jaxhmm.trellis.schedules import Schedule


def fit_em(
    hmm: HMM,
    y: Any,
    max_steps: int = 1000,
    tol: float = 1e-8,
    *,
    inputs: Any = None,
    labels: Any = None,
    frozen: Any = None,
    prior: Prior | float | None = None,
    stationary: bool = False,
    schedule: Schedule = None,
    mesh: Mesh | None = None,
    progress: bool | None = None,
    checkpoint: str | os.PathLike | None = None,
) -> Fit:
    """Fits `hmm` to `y` by Baum-Welch. A step costs O(TK²), and keeps no array of T·K² numbers.

    Args:
        hmm: the start. Its zeros stay zero.
        y: one sequence or many, as for `HMM.smooth`; so too `inputs`, `labels`, `schedule` and
            `mesh`. A memory map is read a chunk at a time.
        max_steps: the most M-steps. Reaching it is not convergence, and warns unless `tol` is 0.
        tol: stop once a step gains less than tol · max(|log-likelihood|, observations). With 0,
            every step runs.
        frozen: names of parameters to hold, such as "transition" or ["emission.scale"].
        prior: a `Prior`, or one pseudo-count for everything.
        stationary: whether to tie the initial law to the transition's stationary law.
        progress: whether to show a bar. By default it appears on long work, on a terminal.
        checkpoint: a file that keeps the state of the fit. The same call resumes from it.

    >>> from jaxhmm import emissions
    >>> start = HMM([0.5, 0.5], [[0.9, 0.1], [0.1, 0.9]], emissions.Poisson([1.0, 5.0]))
    >>> fit = fit_em(start, [1, 0, 2, 1, 30, 32, 28, 0, 2])
    >>> [round(float(rate)) for rate in fit.model.emission.rate]
    [1, 30]
    """
    check_limits(max_steps, tol)
    task = Task.read(hmm, y, inputs, labels, frozen, prior, stationary, schedule, mesh)
    climber = climber_for(task)
    identity = task.start, task.data, task.prior, sorted(task.frozen), tol, stationary
    with Run("Baum-Welch", max_steps + 1, progress, checkpoint, identity) as run:
        runner = run.resume(Runner(begin(task.start, tol), History.empty(max_steps)))
        while runner.unfinished(max_steps):
            runner = runner.advanced(climber, max_steps)
            run.reach(runner.history.size, runner)
    return conclude(task, climber, runner.climb, runner.history.values).report(limit=tol > 0)


def climber_for(task: Task) -> Climber:
    if not isinstance(task.prior, ImaginaryData | None):
        raise ValueError(
            "EM takes a jaxhmm.Prior or a number as prior; a function needs fit_gradient."
        )
    rules = Rules(task.start, task.prior, task.frozen, task.stationary)
    return Climber(rules, task.data, task.schedule, task.mesh)


def conclude(task: Task, climber: Climber, climb: Climb, history: np.ndarray) -> Fit:
    """The `Fit` at the end of a climb."""
    if climb.failed:
        task.refuse(float(climb.log_likelihood))
    hmm = climber.rules.model(climb.best)
    hmm = jax.tree.map(lambda x: jax.device_put(x) if isinstance(x, np.ndarray) else x, hmm)
    empty = climb.visits < NEVER
    unknown = (climb.departures < NEVER) & ~empty & ("transition" not in task.frozen)
    troubles = {
        "explain none of the data, so their parameters are not estimates. Try fewer states, or "
        "another start": empty,
        "are never left in the data, so their rows of the transition are not estimates": unknown
        & (hmm.num_states > 1),
        "have collapsed onto repeated values or a degenerate direction, where the likelihood is "
        "unbounded, and their spread is held at a floor. Mark stuck readings as NaN, drop "
        "duplicated columns, use fewer states, or pass prior=": climb.collapsed & ~empty,
    }
    notes = tuple(
        f"The states {np.flatnonzero(states).tolist()} {trouble}."
        for trouble, states in troubles.items()
        if states.any()
    )
    results = float(climb.log_likelihood), bool(climb.converged), history, int(climb.observed)
    return task.finish(hmm, *results, notes, bool(np.any(climb.collapsed & ~empty)))
