"""Fitting by gradients, with any optax optimiser."""

import dataclasses
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh
from jaxtyping import Array, Float, PRNGKeyArray

from jaxhmm.core.checks import check_whole
from jaxhmm.core.names import holding
from jaxhmm.core.sequences import Sequences
from jaxhmm.emissions.parameters import off_boundary
from jaxhmm.fitting.ascent import LBFGS, Goal, ascend
from jaxhmm.fitting.discrete import Task
from jaxhmm.fitting.restarts import began_far_away, best_of_restarts, can_restart, renumbered
from jaxhmm.fitting.result import Fit
from jaxhmm.fitting.runs import Run, check_limits
from jaxhmm.fitting.statespace import fit_state_space
from jaxhmm.hmm.baum_welch import tie_start
from jaxhmm.hmm.model import HMM
from jaxhmm.hmm.priors import Prior
from jaxhmm.runtime.arrays import AnyArray, float_dtype
from jaxhmm.runtime.buckets import bucket, pad_rows, stays_on_device
from jaxhmm.runtime.programs import compiled
from jaxhmm.runtime.settings import entry_point
from jaxhmm.statespace.model import StateSpaceModel
from jaxhmm.trellis.expectations import log_likelihood
from jaxhmm.trellis.problem import Steps, pad_steps
from jaxhmm.trellis.schedules import Schedule

# The most steps of EM that make a start from the data.
_EM_STEPS = 200


@entry_point
def fit_gradient(
    model: Any,
    y: Any,
    optimizer: optax.GradientTransformation = LBFGS,
    *,
    max_steps: int = 5000,
    tol: float = 1e-4,
    method: str = "auto",
    inputs: Any = None,
    labels: Any = None,
    frozen: Any = None,
    prior: Prior | float | Callable[[Any], Float[Array, ""]] | None = None,
    stationary: bool = False,
    batch_size: int | None = None,
    key: PRNGKeyArray | None = None,
    schedule: Schedule = None,
    mesh: Mesh | None = None,
    progress: bool | None = None,
    checkpoint: str | os.PathLike | None = None,
) -> Fit:
    """Fits `model` to `y` by gradients of the log-likelihood, and returns the best model met.

    The optimiser sees minus the mean log-likelihood of a step, as a function of unconstrained
    parameters: logits, logarithms, and means in units of their scale. Its updates leave the model
    valid and its zeros zero. For an HMM a step costs what one of Baum-Welch does.

    Args:
        model: the start.
        y: the data. It and the arguments not listed here are as for `fit_em`.
        optimizer: any of optax's; L-BFGS by default. Reusing the object reuses the compiled loop.
        tol: stop once less than this is left to gain in log-likelihood. With 0, every step runs.
        method: for a `StateSpaceModel`. "laplace" climbs Laplace's approximation. "sampling" climbs
            the exact likelihood by Fisher's identity, with Adam in place of a line search. "auto"
            does one and then the other, each within `max_steps`, and keeps the first unless the
            second is better by more than a standard error.
        prior: as for `fit_em`, or a function from a model to its log prior.
        batch_size: the sequences in a minibatch. A step is then one pass over the data.
        key: the source of randomness, for the order of minibatches or for samples.

    >>> from jaxhmm import emissions
    >>> start = HMM([1.0], [[1.0]], emissions.Poisson([1.0]))
    >>> round(float(fit_gradient(start, [2, 4, 3]).model.emission.rate[0]), 2)
    3.0
    """
    check_limits(max_steps, tol)
    if not isinstance(optimizer, optax.GradientTransformation):
        raise ValueError(f"optimizer is {optimizer!r}, but it must be one like optax.adam(1e-2).")
    if isinstance(model, StateSpaceModel):
        if stationary or not (labels is None and batch_size is None and schedule is None):
            raise ValueError("labels, stationary, batch_size and schedule are for an HMM only.")
        return fit_state_space(
            model, y, optimizer, method=method, max_steps=max_steps, tol=tol, inputs=inputs,
            frozen=frozen, prior=cast(Any, prior), key=key, mesh=mesh, progress=progress,
            checkpoint=checkpoint,
        )  # fmt: skip
    if method != "auto":
        raise ValueError("method is for a StateSpaceModel only: an HMM's likelihood is exact.")
    if batch_size is not None and mesh is not None:
        raise ValueError("Minibatches run on one device: pass batch_size or mesh, not both.")
    shuffle = None if batch_size is None else jax.random.key(0) if key is None else key
    with Task.read(model, y, inputs, labels, frozen, prior, stationary, schedule, mesh) as task:

        def data() -> Steps:
            if batch_size is None or shuffle is None:
                return pad_steps(task.data, mesh)
            return _minibatches(task.data, batch_size, shuffle)

        def identity() -> tuple:
            code = goal.optimizer_program(task.start)
            return task.identity(em=False), code, shuffle, batch_size, max_steps, tol

        objective = _Likelihood(task.stationary, schedule, mesh)
        goal = Goal(
            objective, data, optimizer, task.steps, task.frozen, task.prior, task.units, shuffle,
            alone=mesh is not None,
        )  # fmt: skip
        task.require_room("A fit by gradients")
        with Run(progress, checkpoint, identity) as run:
            # A line search needs the values' last digits, and would gain little from float32.
            rough = optimizer is not LBFGS and task.suits_float32(task.start)
            ascent = ascend(goal, task.start, max_steps, tol, run, rough=rough)
            if ascent.slope is not None:
                task.refuse(ascent.log_likelihood, ascent.slope)
            far = began_far_away(task, ascent.history)
            if tol > 0 and far and optimizer is LBFGS and can_restart(task):
                other = ascend(goal, _from_data(task, run), max_steps, tol, run)
                ascent = max(ascent, other, key=lambda one: one.standing(one is ascent))
        hmm = compiled(tie_start)(ascent.model) if stationary else ascent.model
        observed = task.steps - _count_missing(task.data["y"].values)
        exact = ascent.log_likelihood if ascent.exact else None
        summary = hmm, exact, ascent.converged, ascent.history, observed
        return task.finish(*summary, obstacle=ascent.obstacle).report(limit=tol > 0)


def _from_data(task: Task, run: Run) -> HMM:
    """A start in the units of the data, with its states ranked like those of the user's."""
    task = dataclasses.replace(task, prior=None)
    runner = best_of_restarts(task, np.random.default_rng(0), _EM_STEPS, 0.01, run)
    hmm = renumbered(task, runner, like=task.start).model(task)
    # A gradient cannot bring back a probability that EM has taken to zero.
    return holding(task.frozen, task.start, off_boundary(hmm, 10))


@dataclass(frozen=True)
class _Likelihood:
    stationary: bool
    schedule: Schedule
    mesh: Mesh | None

    def __call__(self, hmm: HMM, steps: Steps, carry: None) -> tuple[Float[Array, ""], None]:
        hmm = tie_start(hmm) if self.stationary else hmm
        return log_likelihood(hmm.scores, steps, self.schedule, self.mesh).sum(), carry


def _count_missing(y: AnyArray) -> int:
    xp = jnp if stays_on_device(y) else np
    return int(xp.isnan(y).all(-1).sum())


def _minibatches(data: dict[str, Sequences], size: int, key: PRNGKeyArray) -> Steps:
    """A stack of `Steps`, each of at most `size` sequences, and all of about the same length."""
    check_whole(size, "batch_size", 1)
    lengths = np.asarray(data["y"].lengths)
    count = -(-len(lengths) // size)
    # Dealt by length, so that the batches need little padding, and otherwise at random.
    order = np.random.default_rng(np.asarray(jax.random.key_data(key))).permutation(len(lengths))
    order = order[np.argsort(lengths[order], kind="stable")]
    batch = np.empty(len(lengths), int)
    batch[order] = np.arange(len(lengths)) % count
    rows = np.argsort(np.repeat(batch, lengths), kind="stable")
    groups = np.split(rows, np.cumsum(np.bincount(batch, lengths).astype(int))[:-1])
    longest, most = bucket(max(map(len, groups))), -(-len(lengths) // count)

    def stack(parts: list[np.ndarray], rows: int, dtype: np.dtype) -> np.ndarray:
        return np.stack([pad_rows(part, rows, dtype) for part in parts])

    values = {name: np.asarray(part.values) for name, part in data.items()}
    return Steps(
        {name: stack([x[g] for g in groups], longest, float_dtype()) for name, x in values.items()},
        stack([lengths[batch == b] for b in range(count)], most, np.dtype(np.int32)),
    )
