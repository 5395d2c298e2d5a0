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
from jaxhmm.fitting.parameterisation import count_parameters
from jaxhmm.fitting.result import Fit
from jaxhmm.fitting.task import Likelihood, LogPrior, Options, conjugate, read_problem, units
from jaxhmm.hmm import baum_welch, em_loop
from jaxhmm.hmm.baum_welch import EMProblem, tie_start
from jaxhmm.hmm.model import HMM
from jaxhmm.hmm.priors import read_prior
from jaxhmm.runtime import precision
from jaxhmm.runtime.arrays import float_dtype
from jaxhmm.runtime.devices import flatten_mesh
from jaxhmm.runtime.programs import compiled
from jaxhmm.trellis import batches
from jaxhmm.trellis.batches import Batch


class TracedTask(NamedTuple):
    """A start and its data, of which at least one is traced."""

    start: HMM
    batch: Batch
    observed: Int[Array, ""]
    prior: LogPrior | None
    frozen: frozenset[str]
    stationary: bool


def read(hmm: HMM, y: Series, options: Options, checkpoint: str | os.PathLike | None) -> TracedTask:
    if checkpoint is not None:
        raise ValueError("A fit under jit or vmap cannot write a checkpoint: leave that out.")
    hmm, data, frozen = read_problem(hmm, y, options)
    for name, part in data.items():
        precision.check_resolution(part.values, name)
    prior = options.prior if callable(options.prior) else read_prior(options.prior, hmm, data)
    terms = options.schedule, flatten_mesh(options.mesh), "traced"
    batch = batches.prepare(hmm._potentials, data, *terms, by_sequence=len(data["y"]) > 1)
    batch = replace(batch, each_step=False)
    terms = _count_observed(data), prior, frozen, bool(options.stationary)
    arrays, rest = eqx.partition(TracedTask(hmm, batch, *terms), eqx.is_inexact_array)
    return eqx.combine(_without_derivative(arrays), rest)


@compiled
def by_em(task: TracedTask, max_steps: int, tol: float) -> Fit:
    floor = resolution_floor(task.batch.steps.rows["y"])
    terms = conjugate(task.prior), jnp.asarray(floor), task.observed, task.frozen, task.stationary
    problem, dtype = EMProblem(task.start, *terms), float_dtype()
    start = baum_welch.init(task.start, tol, dtype, xp=jnp)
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
        Likelihood(task.stationary), lambda: batch, optimizer, cast(int, batch.steps.size), task.frozen,
        task.prior, lambda hmm: units(hmm, rows),
    )  # fmt: skip
    (loss, start), (allowed, band, patience) = goal.begin(task.start, None), goal.rest(tol)
    limits = optimiser.StepLimits(max_steps + 1, band, patience)
    state, values = optimiser.advance(start, loss, batch, optimizer, None, limits, max_steps + 1)
    value, log_likelihood, point = state.best
    # An optimiser that hardly moves is at rest too, but its slope shows what is left to gain.
    left = jnp.sum(ravel(state.slope, value.dtype) ** 2) * loss.size / 2
    rounding = 16 * jnp.finfo(value.dtype).eps * jnp.maximum(abs(value), loss.size)
    converged = (state.idle >= patience) & ~state.broken & (left < jnp.maximum(allowed, rounding))
    hmm = tie_start(loss.model(point)) if task.stationary else loss.model(point)
    return _fit(task, hmm, log_likelihood, converged, values, state.steps, jnp.bool_(False))


def _fit(
    task: TracedTask,
    hmm: HMM,
    log_likelihood: Float[Array, ""],
    converged: Bool[Array, ""],
    values: Float[Array, " most"],
    count: Int[Array, ""],
    collapsed: Bool[Array, ""],
) -> Fit:
    history = jnp.where(np.arange(len(values)) < count, values, values[count - 1])
    sizes = count - 1, jnp.asarray(count_parameters(hmm, task.frozen)), task.observed
    numbers: tuple = log_likelihood, converged & (task.observed > 0), history, *sizes
    return Fit(hmm, *numbers, task.frozen, collapsed)  # pyright: ignore


def _count_observed(data: Data) -> Int[Array, ""]:
    y = data["y"]
    real = jnp.arange(len(y.values)) < y.lengths.sum()
    return jnp.sum(real & ~jnp.isnan(y.values).all(1))


@eqx.filter_custom_jvp
def _without_derivative(problem: PyTree) -> PyTree:
    return problem


@_without_derivative.def_jvp
def _refuse(primals: tuple, tangents: tuple) -> NoReturn:
    raise ValueError("A fit has no derivative: pass its start and its data through stop_gradient.")
