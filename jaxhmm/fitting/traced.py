"""Fits inside the caller's `jit` or `vmap`: the same loops, run once, with no visit to the host."""

import os
from typing import NamedTuple, NoReturn, cast

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PyTree

from jaxhmm.core.flat import ravel, unravel
from jaxhmm.core.reader import Data
from jaxhmm.core.records import replace
from jaxhmm.core.types import Optimizer, Series
from jaxhmm.emissions.gaussian import resolution_floor
from jaxhmm.fitting import optimiser
from jaxhmm.fitting.ascent import Goal
from jaxhmm.fitting.notes import NEVER
from jaxhmm.fitting.parameterisation import Parameterisation
from jaxhmm.fitting.problem import LogPrior, Options, read_problem
from jaxhmm.fitting.result import Fit
from jaxhmm.fitting.task import Likelihood, conjugate, units
from jaxhmm.hmm import baum_welch, em_loop
from jaxhmm.hmm.baum_welch import EMProblem, tie_start
from jaxhmm.hmm.generalised import NewtonStep
from jaxhmm.hmm.priors import read_prior
from jaxhmm.runtime import precision
from jaxhmm.runtime.arrays import float_dtype
from jaxhmm.runtime.devices import flatten_mesh
from jaxhmm.runtime.programs import compiled
from jaxhmm.trellis import batches
from jaxhmm.trellis.batches import Batch


class TracedTask(NamedTuple):
    """A start and its data, of which at least one is traced."""

    params: PyTree
    batch: Batch
    observed: Int[Array, ""]
    prior: LogPrior | None
    form: Parameterisation
    stationary: bool


def read(
    model: PyTree, y: Series, options: Options, checkpoint: str | os.PathLike | None
) -> TracedTask:
    if checkpoint is not None:
        raise ValueError("A fit under jit or vmap cannot write a checkpoint: leave that out.")
    hmm, data, params, form, _, stationary = read_problem(model, y, options)
    for name, part in data.items():
        precision.check_resolution(part.values, name)
    prior = options.prior if callable(options.prior) else read_prior(options.prior, hmm, data)
    terms = options.schedule, flatten_mesh(options.mesh), "traced"
    batch = batches.prepare(hmm._potentials, data, *terms, by_sequence=len(data["y"]) > 1)
    batch = replace(batch, each_step=False)
    terms = _count_observed(data), prior, form, stationary
    arrays, rest = eqx.partition(
        TracedTask(form.restriction.nearest(params), batch, *terms), eqx.is_inexact_array
    )
    return eqx.combine(_without_derivative(arrays), rest)


@compiled
def by_em(task: TracedTask, max_steps: int, tol: float) -> Fit:
    floor = resolution_floor(task.batch.steps.rows["y"])
    terms = (
        conjugate(task.prior),
        jnp.asarray(floor),
        task.observed,
        task.form.frozen,
        task.stationary,
    )
    newton = NewtonStep.of(task.params._potentials, task.form.restriction, *terms[3:])
    problem, dtype = EMProblem(task.params, *terms, newton), float_dtype()
    start = baum_welch.init(task.params, tol, dtype, xp=jnp)
    limits = jnp.int32(max_steps + 1), max_steps + 1
    flat, values, count = em_loop.advance(ravel(start, dtype), problem, task.batch, *limits)
    state = unravel(flat, start)
    collapsed = jnp.any(state.collapsed & (state.visits >= NEVER))
    result = problem.model(state.best), state.log_likelihood, state.converged
    return _fit(task, *result, values, count, collapsed)


@compiled
def by_gradient(task: TracedTask, optimizer: Optimizer, max_steps: int, tol: float) -> Fit:
    batch, rows = task.batch, task.batch.steps.rows
    goal = Goal(
        Likelihood(task.stationary), lambda: batch, optimizer, cast(int, batch.steps.size),
        task.form, task.prior, lambda params: units(params, task.form, rows),
    )  # fmt: skip
    (loss, start), (allowed, band, patience) = goal.begin(task.params, None), goal.rest(tol)
    limits = optimiser.StepLimits(max_steps + 1, band, patience)
    state, values = optimiser.advance(start, loss, batch, optimizer, None, limits, max_steps + 1)
    value, log_likelihood, point = state.best
    # An optimiser that hardly moves is at rest too, but its slope shows what is left to gain.
    left = jnp.sum(ravel(state.slope, value.dtype) ** 2) * loss.size / 2
    rounding = 16 * jnp.finfo(value.dtype).eps * jnp.maximum(abs(value), loss.size)
    converged = (state.idle >= patience) & ~state.broken & (left < jnp.maximum(allowed, rounding))
    params = task.form.restriction(loss.params(point))
    return _fit(task, params, log_likelihood, converged, values, state.steps, jnp.bool_(False))


def _fit(
    task: TracedTask,
    params: PyTree,
    log_likelihood: Float[Array, ""],
    converged: Bool[Array, ""],
    values: Float[Array, " most"],
    count: Int[Array, ""],
    collapsed: Bool[Array, ""],
) -> Fit:
    history = jnp.where(np.arange(len(values)) < count, values, values[count - 1])
    sizes = count - 1, jnp.asarray(task.form.count(params)), task.observed
    numbers: tuple = log_likelihood, converged & (task.observed > 0), history, *sizes
    hmm = tie_start(task.form(params)) if task.stationary else task.form(params)
    own = params if task.form.build else None
    return Fit(hmm, *numbers, task.form.frozen, collapsed, params=own)  # pyright: ignore


def _count_observed(data: Data) -> Int[Array, ""]:
    y = data["y"]
    real = jnp.arange(len(y.values)) < y.lengths.sum()
    seen = real & ~jnp.isnan(y.values).all(1)
    return jnp.sum(seen * data["weight"].values[:, 0] if "weight" in data else seen)


@eqx.filter_custom_jvp
def _without_derivative(problem: PyTree) -> PyTree:
    return problem


@_without_derivative.def_jvp
def _refuse(primals: tuple, tangents: tuple) -> NoReturn:
    raise ValueError("A fit has no derivative: pass its start and its data through stop_gradient.")
