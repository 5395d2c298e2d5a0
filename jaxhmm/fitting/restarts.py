"""The best fit that starts from the data can find, judged on all of the data."""

import dataclasses
import itertools

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Float, Int

from jaxhmm.core.parameters import has_zeros
from jaxhmm.core.records import replace
from jaxhmm.core.sequences import Sequences
from jaxhmm.emissions import AbstractEmission, numerical
from jaxhmm.emissions.parameters import off_boundary
from jaxhmm.fitting.em_run import NEGLIGIBLE, EMRun, converge
from jaxhmm.fitting.halving import successive_halving
from jaxhmm.fitting.task import Task
from jaxhmm.hmm import rare
from jaxhmm.hmm.model import HMM
from jaxhmm.hmm.starts import SAMPLE, Estimator, in_order, off_zero, starts
from jaxhmm.runtime.arrays import float_dtype
from jaxhmm.runtime.devices import take_rows
from jaxhmm.runtime.executor import in_background
from jaxhmm.runtime.loop import Loop

# On longer data the starts compete on this many pieces of it, each of this many steps.
_PIECES, _PIECE = 64, 2048
# A start is in the wrong units if fitting gains more nats than this for each entry of the data.
_FAR_AWAY = 1


def best_of_restarts(
    task: Task,
    rng: np.random.Generator,
    max_steps: int,
    tol: float,
    loop: Loop,
    num_starts: int | None = None,
    with_start: bool = False,
) -> EMRun:
    """Compares starts on a sample, runs the winner on all the data, and looks for a missed state.

    The task's own start joins them on request.
    """

    sample, _ = _sample(task, [])
    estimate = _estimator(task, sample, rng)
    # A run of no steps compiles EM while the starts compile their own program.
    with jax.enable_x64(jax.enable_x64.value and not sample.suits_float32(task.start)):
        em, idle = sample.em(), EMRun.start(task.start, 0, 0).state
        em.expect_any_chain()
        ready = in_background(lambda: sample.mesh is None and em.advance(idle, 0))
    candidates = starts(task.start, np.asarray(sample.data["y"].lengths), estimate)
    count = num_starts or _default_starts(sample.steps, task.start.num_states)
    field = [task.start] * with_start + list(itertools.islice(candidates, count - with_start))
    ready()
    leader = _best(task, sample, field, max_steps, tol, loop)

    # The starts saw only some of the rows, and a rare state may lie in the others.
    for _ in range(task.start.num_states - 1 if task.steps > SAMPLE else 0):
        if leader.state.failed:
            break
        hmm = leader.model(task)
        stretches = rare.unusual_stretches(hmm.emission, task.data, estimate.data)
        if not stretches:
            break
        wider, places = _sample(task, stretches)
        field = rare.reseeded(_revived(task, hmm), places, _estimator(task, wider, rng))
        challenger = _best(task, wider, field, max_steps, tol, loop)
        if challenger.standing() <= leader.standing(1):
            break
        leader = challenger
    return leader


def best_of(task: Task, field: list[HMM], max_steps: int, tol: float, loop: Loop) -> EMRun:
    """The same for the given starts alone."""
    return _best(task, _sample(task, [])[0], field, max_steps, tol, loop)


def began_far_away(task: Task, history: Float[np.ndarray, " steps"]) -> bool:
    """Whether the start was so poor that it says nothing of which maximum the user meant."""
    return bool(history.max() - history[0] > _FAR_AWAY * task.data["y"].values.size)


def can_restart(task: Task) -> bool:
    """Whether starts can be made from the data, and could find another maximum."""
    hmm = task.start
    size = sum(leaf.size for leaf in jax.tree.leaves(eqx.filter(hmm.emission, eqx.is_array)))
    numerically = type(hmm.emission).m_step is AbstractEmission.m_step
    too_large = numerically and size > numerical.MOST_PARAMETERS
    known = hmm._transition._can_start
    return 1 < hmm.num_states <= task.steps and known and not (too_large or task.form.build)


def renumbered(task: Task, run: EMRun, like: HMM | None = None) -> EMRun:
    """With the states in order, as for `in_order`, unless something else numbers them."""
    hmm, old = run.model(task), run.state
    if old.failed or has_zeros(hmm) or task.numbered or "labels" in task.data:
        return run
    new = task.em().advance(EMRun.start(in_order(hmm, like), 0, 0).state, 1)[0]
    # A user's family may not reorder as the default assumes, and then keeps its order.
    if not abs(new.value - old.value) <= 1e-5 * max(abs(old.value), task.observed):
        return run
    return run._replace(state=new._replace(converged=old.converged))


def _best(
    task: Task, sample: Task, field: list[HMM], max_steps: int, tol: float, loop: Loop
) -> EMRun:
    winner = successive_halving(sample, list(map(task.obeying, field)), max_steps, tol, loop)
    if winner.state.failed:
        return winner
    revived = _revived(task, winner.model(task))
    revival = converge(task, revived, max_steps, tol, loop, accelerated=True)
    # A revival that gains nothing worth having leaves the winner its history.
    exact = sample is task and winner.state.value.dtype == float_dtype()
    return winner if exact and winner.standing(NEGLIGIBLE) > revival.standing() else revival


def _revived(task: Task, hmm: HMM) -> HMM:
    """EM is slow to bring back what it gave up too early, or what a sample never showed."""
    hmm = replace(off_zero(hmm, 0.1, 1e-5), emission=off_boundary(hmm.emission, 20))
    return task.obeying(hmm)


def _default_starts(steps: int, states: int) -> int:
    if states == 1:
        return 2
    return 64 if steps <= 2048 else 32 if steps <= 8192 or states > 4 else 16


def _estimator(task: Task, sample: Task, rng: np.random.Generator) -> Estimator:
    """For the rows of `sample`, once they have been checked."""
    rows = {n: take_rows(part.values, np.arange(sample.steps)) for n, part in sample.data.items()}
    try:
        task.start._potentials.check({n: sample.data[n].with_values(x) for n, x in rows.items()})
    except ValueError:
        # Only the whole data can say where the fault lies.
        task.start._potentials.check(task.data)
        raise
    return Estimator(rows, task.frozen, np.asarray(task.problem.floor), rng)


def _sample(task: Task, stretches: list[range]) -> tuple[Task, list[Int[np.ndarray, " rows"]]]:
    """The task on pieces from all over long data, and the rows of that which `stretches` have."""
    if task.steps <= 2 * _PIECES * _PIECE:
        return task, [np.array(stretch) for stretch in stretches]
    first, places = np.linspace(0, task.steps - _PIECE, _PIECES, dtype=np.int64), []
    for index, stretch in enumerate(stretches):
        first[index] = np.clip(stretch.start - _PIECE // 4, 0, task.steps - _PIECE)
        inside = np.arange(stretch.start, min(stretch.stop, first[index] + _PIECE))
        places.append(inside - first[index] + index * _PIECE)
    rows = (first[:, None] + np.arange(_PIECE)).ravel()
    # The pieces are cut also where the data's sequences end.
    ends = np.cumsum(np.asarray(task.data["y"].lengths), dtype=np.int64)
    cuts = np.flatnonzero(np.isin(rows, ends) | (np.arange(len(rows)) % _PIECE == 0))
    lengths = np.diff(cuts, append=len(rows))
    data = {n: Sequences.packed(take_rows(x.values, rows), lengths) for n, x in task.data.items()}
    return dataclasses.replace(task, data=data, mesh=None), places
