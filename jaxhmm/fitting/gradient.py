"""Fitting by gradients, with any optax optimiser."""

import dataclasses
import os
from collections.abc import Callable
from typing import Any, cast

import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from jaxhmm.core.restrictions import Names
from jaxhmm.core.types import Numbers, Optimizer, Series
from jaxhmm.emissions.parameters import off_boundary
from jaxhmm.fitting import traced
from jaxhmm.fitting.ascent import Ascent, Goal, ascend, lbfgs
from jaxhmm.fitting.minibatches import minibatches
from jaxhmm.fitting.parameterisation import as_arrays
from jaxhmm.fitting.problem import Options
from jaxhmm.fitting.restarts import began_far_away, best_of_restarts, can_restart, renumbered
from jaxhmm.fitting.result import Fit
from jaxhmm.fitting.runs import check_limits
from jaxhmm.fitting.statespace import fit_state_space
from jaxhmm.fitting.task import Likelihood, Task
from jaxhmm.hmm.baum_welch import tie_start
from jaxhmm.hmm.data import Given
from jaxhmm.hmm.model import HMM
from jaxhmm.hmm.priors import Prior
from jaxhmm.runtime.arrays import is_traced
from jaxhmm.runtime.loop import Loop
from jaxhmm.runtime.programs import compiled
from jaxhmm.runtime.settings import entry_point
from jaxhmm.statespace.model import StateSpaceModel
from jaxhmm.trellis.batches import Batch, effort
from jaxhmm.trellis.kernels.plan import Ages
from jaxhmm.trellis.schedules import Schedule

# The most steps of EM that make a start from the data.
_EM_STEPS = 200


@entry_point
def fit_gradient(
    model: HMM | StateSpaceModel | PyTree,
    y: Series,
    optimizer: Optimizer | None = None,
    *,
    build: Callable[[PyTree], HMM | StateSpaceModel] | None = None,
    max_steps: int = 5000,
    tol: float = 1e-4,
    method: str = "auto",
    inputs: Series | None = None,
    times: Series | None = None,
    labels: Series | None = None,
    weights: Numbers | None = None,
    frozen: Names = None,
    tied: Names = None,
    prior: Prior | float | Callable[..., Float[Array, ""]] | None = None,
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
    valid and its zeros zero. For an HMM a step costs what one of Baum-Welch does, and the
    fit can run under `jit` or `vmap`, as `fit_em` can.

    Args:
        model: the start: a model, or with `build` any pytree of unconstrained floats.
        build: a function from that pytree to a model, which JAX can trace. `frozen` and `tied` then
            name the pytree's leaves, and the result's `params` has their fitted values.
        y, inputs, times, labels, weights, frozen, tied, stationary, max_steps: as for `fit_em`.
        schedule, mesh, progress, checkpoint: likewise.
        optimizer: any of optax's; L-BFGS by default. Reusing the object reuses the compiled loop.
        tol: stop once less than this is left to gain in log-likelihood. With 0, every step runs.
        method: for a `StateSpaceModel`. "laplace" maximises Laplace's approximation. "sampling"
            maximises the exact likelihood by Fisher's identity, with Adam in place of a line
            search. "auto" does one and then the other, each within `max_steps`, and keeps the
            first unless the second is better by more than a standard error.
        prior: as for `fit_em`, or a function from a model to its log prior.
        batch_size: the sequences in a minibatch. A step is then one pass over the data.
        key: the source of randomness, for the order of minibatches or for samples.

    Returns:
        A `Fit`.

    Raises:
        ValueError: as for `fit_em`, or if the optimiser diverges.

    >>> from jaxhmm import emissions
    >>> start = HMM([1.0], [[1.0]], emissions.Poisson([1.0]))
    >>> round(float(fit_gradient(start, [2, 4, 3]).model.emission.rate[0]), 2)
    3.0
    """
    check_limits(max_steps, tol)
    optimizer = lbfgs() if optimizer is None else optimizer
    if not isinstance(optimizer, Optimizer):
        raise ValueError(f"optimizer is {optimizer!r}, but it must be one like optax.adam(1e-2).")
    if isinstance(model if build is None else build(as_arrays(model)), StateSpaceModel):
        if stationary or any(x is not None for x in (times, labels, weights, batch_size, schedule)):
            raise ValueError(
                "times, labels, weights, stationary, batch_size and schedule are for an HMM only."
            )
        return fit_state_space(
            model, y, optimizer, method=method, max_steps=max_steps, tol=tol, inputs=inputs,
            frozen=frozen, tied=tied, build=build, prior=cast(Any, prior), key=key, mesh=mesh,
            progress=progress, checkpoint=checkpoint,
        )  # fmt: skip
    if method != "auto":
        raise ValueError("method is for a StateSpaceModel only: an HMM's likelihood is exact.")
    if batch_size is not None and mesh is not None:
        raise ValueError("Minibatches run on one device: pass batch_size or mesh, not both.")
    shuffle = None if batch_size is None else jax.random.key(0) if key is None else key
    options = Options(
        Given(inputs, labels, times),
        weights,
        frozen,
        tied,
        prior,
        stationary,
        schedule,
        mesh,
        build,
    )
    if is_traced(model, y, inputs, times, labels, weights, shuffle):
        if batch_size is not None:
            raise ValueError("A fit under jit or vmap takes all its data at once: omit batch_size.")
        return traced.by_gradient(
            traced.read(model, y, options, checkpoint), optimizer, max_steps, tol
        )
    with Task.read(model, y, options) as task:

        def goal(ages: Ages | None) -> Goal:
            def data() -> Batch:
                if batch_size is None or shuffle is None:
                    return task.batch("A fit by gradients", ages)
                return minibatches(task, batch_size, shuffle, ages)

            return Goal(
                Likelihood(task.stationary), data, optimizer, task.steps, task.form, task.prior,
                task.units, shuffle, alone=mesh is not None, effort=effort(task.start._potentials),
            )  # fmt: skip

        def run(params: PyTree, rough: bool = False) -> Ascent:
            ages = task.ages_for(params)
            while True:
                ascent = ascend(goal(ages), params, max_steps, tol, loop, rough=rough)
                # Stays that were left out may matter where it ended. Then it runs again with more.
                needed = task.ages_for(ascent.model)
                if ages is None or needed is None or needed.enough <= ages.enough:
                    return ascent
                ages = needed

        def identity() -> tuple:
            code = goal(None).optimizer_program(task.params)
            return task.identity(em=False), code, shuffle, batch_size, max_steps, tol

        loop = Loop(progress, checkpoint, identity)
        # A line search needs the values' last digits, and would gain little from float32.
        rough = optimizer is not lbfgs() and task.suits_float32(task.start)
        ascent = run(task.params, rough)
        if ascent.slope is not None:
            task.refuse(ascent.log_likelihood, ascent.slope)
        far = began_far_away(task, ascent.history)
        if tol > 0 and far and optimizer is lbfgs() and can_restart(task):
            other = run(_from_data(task, loop))
            ascent = max(ascent, other, key=lambda one: one.standing(one is ascent))
        hmm = compiled(tie_start)(ascent.model) if task.stationary and not build else ascent.model
        exact = ascent.log_likelihood if ascent.exact else None
        fit = task.finish(hmm, exact, ascent.converged, ascent.history, obstacle=ascent.obstacle)
        return fit.report(limit=tol > 0)


def _from_data(task: Task, loop: Loop) -> HMM:
    """A start in the units of the data, with its states ranked like those of the user's."""
    task = dataclasses.replace(task, prior=None)
    run = best_of_restarts(task, np.random.default_rng(0), _EM_STEPS, 0.01, loop)
    hmm = renumbered(task, run, like=task.start).model(task)
    # A gradient cannot bring back a probability that EM has taken to zero.
    return task.obeying(off_boundary(hmm, 10))
