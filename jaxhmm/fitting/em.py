"""Baum-Welch from a given start."""

import os

import equinox as eqx
import jax
import numpy as np
from jax.sharding import Mesh

from jaxhmm.core.names import within
from jaxhmm.core.restrictions import Names
from jaxhmm.core.types import Numbers, Series
from jaxhmm.fitting import traced
from jaxhmm.fitting.em_run import NEGLIGIBLE, converge
from jaxhmm.fitting.problem import Options
from jaxhmm.fitting.restarts import began_far_away, best_of_restarts, can_restart, renumbered
from jaxhmm.fitting.result import Fit
from jaxhmm.fitting.runs import check_limits
from jaxhmm.fitting.task import Task
from jaxhmm.hmm.data import Given
from jaxhmm.hmm.model import HMM
from jaxhmm.hmm.priors import Prior
from jaxhmm.runtime.arrays import is_traced
from jaxhmm.runtime.loop import Loop
from jaxhmm.runtime.settings import entry_point
from jaxhmm.trellis.schedules import Schedule


@entry_point
def fit_em(
    hmm: HMM,
    y: Series,
    max_steps: int = 1000,
    tol: float = 1e-4,
    *,
    inputs: Series | None = None,
    times: Series | None = None,
    labels: Series | None = None,
    weights: Numbers | None = None,
    frozen: Names = None,
    tied: Names = None,
    prior: Prior | float | None = None,
    stationary: bool = False,
    schedule: Schedule = None,
    mesh: Mesh | None = None,
    progress: bool | None = None,
    checkpoint: str | os.PathLike | None = None,
) -> Fit:
    """Fits `hmm` to `y` by Baum-Welch. A step costs O(TK²), and keeps no array of T·K² numbers.

    Unless `tol` is 0, steps after the fiftieth use momentum; and a start that is far from the data,
    as in the wrong units, is joined by starts from the data, of which the best fit is returned.

    Under `jit` or `vmap` it runs from its start alone, in JAX's precision, and each member stops on
    its own. It can then neither warn nor raise, so read `converged` and `collapsed`.

    Args:
        hmm: the start. Its zeros stay zero.
        y, inputs, times, labels, schedule, mesh: as for `HMM`. A memory map is read in chunks.
        max_steps: the most M-steps. Reaching it is not convergence, and warns unless `tol` is 0.
        tol: stop once less than this is left to gain in log-likelihood. With 0, every step runs.
        weights: one for each sequence, which counts as if it had been seen so many times.
        frozen: parameters or entries to hold, such as "emission.scale" or ["transition[0, 1]"].
        tied: those that the states share, such as "emission.mean" or "emission.coefficients[:, 0]".
        prior: a `Prior`, or one pseudo-count for everything.
        stationary: whether to tie the initial law to the transition's stationary law: if that
            varies, to that of its matrix at the first step.
        progress: whether to show a bar. By default it appears on long work, on a terminal.
        checkpoint: a file that keeps the state of the fit. The same call resumes from it.

    Returns:
        A `Fit`.

    Raises:
        ValueError: if the data is invalid, all missing or impossible under the start, or if
            the checkpoint is another run's.

    >>> from jaxhmm import emissions
    >>> start = HMM([0.5, 0.5], [[0.9, 0.1], [0.1, 0.9]], emissions.Poisson([1.0, 5.0]))
    >>> fit = fit_em(start, [1, 0, 2, 1, 30, 32, 28, 0, 2])
    >>> [round(float(rate)) for rate in fit.model.emission.rate]
    [1, 30]
    """
    check_limits(max_steps, tol)
    options = Options(
        Given(inputs, labels, times), weights, frozen, tied, prior, stationary, schedule, mesh
    )
    if is_traced(hmm, y, inputs, times, labels, weights):
        return traced.by_em(traced.read(hmm, y, options, checkpoint), max_steps, tol)
    with Task.read(hmm, y, options) as task:
        loop = Loop(progress, checkpoint, lambda: (task.identity(em=True), max_steps, tol))
        run = converge(task, task.start, max_steps, tol, loop)
        far = not run.state.failed and began_far_away(task, run.history.values)
        if tol > 0 and far and can_restart(task):
            other = best_of_restarts(task, np.random.default_rng(0), max_steps, tol, loop)
            if other.standing() > run.standing(NEGLIGIBLE):
                run = renumbered(task, other, like=task.start)
        twins = _twins(task, task.start) & _twins(task, run.model(task)) if tol > 0 else set()
        notes = [
            f"The states {list(pair)} start with the same emission, and nothing tells them apart. "
            "Start them at different values, or use jaxhmm.fit."
            for pair in sorted(twins)[:1]
        ]
        return run.to_fit(task, notes).report(limit=tol > 0)


def _twins(task: Task, hmm: HMM) -> set[tuple[int, int]]:
    """The pairs of states whose emissions were to be fitted, and are the same."""
    keys, pairs = np.asarray(hmm.emission.sort_keys()), set()
    if "labels" in task.data or within(
        task.frozen | task.form.restriction.rules.keys(), "emission"
    ):
        return pairs
    order = np.lexsort(keys.T)
    for pair in zip(order[:-1].tolist(), order[1:].tolist(), strict=True):
        if np.allclose(keys[pair[0]], keys[pair[1]], rtol=1e-12, atol=0):
            swap = np.arange(len(keys))
            swap[list(pair)] = pair[::-1]
            both = eqx.filter((hmm.emission, hmm.emission.reorder(swap)), eqx.is_inexact_array)
            leaves = map(jax.tree.leaves, both)
            if all(np.allclose(a, b, rtol=1e-12, atol=0) for a, b in zip(*leaves, strict=True)):
                pairs.add(tuple(sorted(pair)))
    return pairs
