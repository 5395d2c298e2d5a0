"""Fitting a state-space model by its marginal likelihood, never by the density at its mode."""

import dataclasses
import functools
import math
import os
from collections.abc import Callable

import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import PRNGKeyArray, PyTree

from jaxhmm.core.frames import ColumnNames
from jaxhmm.core.names import holding, leaf_names
from jaxhmm.core.records import replace
from jaxhmm.core.restrictions import Names, read_constraints
from jaxhmm.core.types import Optimizer, Series
from jaxhmm.fitting import fisher, marginal, parameterisation, response
from jaxhmm.fitting.ascent import Ascent, Goal, ascend, lbfgs
from jaxhmm.fitting.information import differenced
from jaxhmm.fitting.parameterisation import Coordinates, Parameterisation
from jaxhmm.fitting.rescaling import Covariates, in_units_of_data
from jaxhmm.fitting.result import Fit
from jaxhmm.fitting.runs import require_known
from jaxhmm.fitting.standardisation import composed
from jaxhmm.fitting.uncertainty import Uncertainty, rank
from jaxhmm.runtime import devices, precision
from jaxhmm.runtime.arrays import AnyArray, float_dtype, to_device
from jaxhmm.runtime.buckets import pad_rows
from jaxhmm.runtime.effort import effort_for
from jaxhmm.runtime.identity import program
from jaxhmm.runtime.loop import Loop
from jaxhmm.runtime.settings import with_settings
from jaxhmm.statespace.algebra.sizes import DENSE_LIMIT
from jaxhmm.statespace.dynamics import AbstractComponents, Level, Trend
from jaxhmm.statespace.energy.conditioning import condition
from jaxhmm.statespace.energy.problem import Problem
from jaxhmm.statespace.kalman.system import require_linear
from jaxhmm.statespace.model import StateSpaceModel
from jaxhmm.statespace.sampling.start import find_mode, read_key

_METHODS = ("auto", "laplace", "sampling")
# Laplace's fit stands unless samples beat it by this much: that is a move of one standard error.
_MATERIAL_GAIN = 0.5
# A fit that is allowed fewer steps than this is not worth checking.
_FEWEST_STEPS = 100
# Differentiating through a step keeps about this many arrays like the Hessian's blocks.
_LIVE_ARRAYS = 24


def fit_state_space(
    model: PyTree,
    y: Series,
    optimizer: Optimizer,
    *,
    method: str,
    max_steps: int,
    tol: float,
    inputs: Series | None,
    frozen: Names,
    tied: Names,
    build: Callable | None,
    prior: Callable | None,
    key: PRNGKeyArray | None,
    mesh: Mesh | None,
    progress: bool | None,
    checkpoint: str | os.PathLike | None,
) -> Fit:
    """`fit_gradient` for a continuous state: Laplace's method, then samples where it is biased."""
    require_known(model, y, inputs, key)
    single = precision.in_float32()
    with precision.float64():
        params = precision.cast(model) if build is None else parameterisation.as_arrays(model)
        fit, rounding = _fit(
            jax.device_get(params), y, optimizer, method, max_steps, tol, inputs,
            frozen, tied, build, prior, key, mesh, progress, checkpoint, single,
        )  # fmt: skip
    fitted, params = precision.fitted((fit.model, fit.params), rounding, int(fit.num_observations))
    fitted = replace(fitted, names=ColumnNames.of(y, inputs) or fitted.names)
    return dataclasses.replace(fit, model=fitted, params=params).report(limit=tol > 0)


def _fit(
    given: PyTree,
    y: Series,
    optimizer: Optimizer,
    method: str,
    max_steps: int,
    tol: float,
    inputs: Series | None,
    frozen: Names,
    tied: Names,
    build: Callable | None,
    prior: Callable | None,
    key: PRNGKeyArray | None,
    mesh: Mesh | None,
    progress: bool | None,
    checkpoint: str | os.PathLike | None,
    single: bool,
) -> tuple[Fit, float]:
    """The fit in float64, and its condition number. If the user is in `single`, samples may be."""
    model = given if build is None else precision.cast(build(given))
    problem = model.problem(y, inputs)
    frozen, restriction, _ = read_constraints(given, frozen, tied)
    free_level = _has_free_level(model, problem, frozen)
    if build is None:
        frozen |= _undetermined(model, problem, frozen, free_level, prior)
    tractable = problem.shared.separable or problem.shared.dense
    _check(problem, method, prior, tractable)
    method = "laplace" if problem.shared.needs_kalman else method
    if np.isnan(np.asarray(problem.rows.data.y)).all():
        raise ValueError("Every entry of y is missing, so there is nothing to fit.")
    seeds = None if key is None else read_key(key, 1)
    # Other units would break the user's own constraints. Other covariates would too, unless those
    # constrain only the loading.
    form, own = Parameterisation(frozen, restriction, build), bool(build or restriction.rules)
    covariates = Covariates(None, False)
    if not (build or restriction.rules.keys() - {"observation.loading"}):
        covariates = Covariates.of(model, problem, frozen, free_level)
    params, standard = covariates.standardised(restriction.nearest(given), problem.rows.data.inputs)
    data = marginal.FitData.of(problem, standard, mesh)
    log_prior = prior and composed(covariates, prior)
    if tol > 0 and max_steps > 0 and optimizer is lbfgs() and not own:
        params = in_units_of_data(params, data.problem(params), frozen)
    units = parameterisation.units if build else functools.partial(marginal.units, data)
    gaussian = problem.shared.prior.gaussian
    exact = tractable and gaussian and problem.shared.observation.quadratic
    goal = Goal(
        marginal.laplace_objective, lambda: data, optimizer, problem.steps, form, log_prior,
        units, alone=mesh is not None, effort=effort_for(data.entries, math.inf),
    )  # fmt: skip

    def identity() -> tuple:
        code = marginal.model_program(model, problem, log_prior), goal.optimizer_program(params)
        code += (program(form, params), restriction) if own else ()
        settings = sorted(frozen), method, max_steps, tol, single
        return given, problem.shared, problem.rows, prior, settings, code

    loop = Loop(progress, checkpoint, identity)
    # Where the dynamics are not normal, Laplace's value jumps from one mode to another.
    if method == "laplace" or (method == "auto" and tractable and gaussian):
        ascent = ascend(goal, params, max_steps, tol, loop, np.zeros((data.size, problem.dim)))
        if ascent.slope is not None:
            raise ValueError(
                "Laplace's approximation or its gradient is not finite at the start. A flat "
                "start needs data for every state; otherwise try another start, or "
                "method='sampling'."
            )
        params, mode = ascent.model, ascent.carry
    else:
        path = find_mode(form(params), data.problem(form(params)), progress=progress)
        ascent, mode = None, pad_rows(np.asarray(path), data.size, float_dtype())

    score = functools.partial(marginal.laplace_score, data, mode, log_prior, form)
    measure, steps = functools.partial(differenced, score, alone=mesh is not None), None
    doubtful = method == "auto" and not exact and max_steps >= _FEWEST_STEPS
    if ascent is None or (doubtful and form.count(params)):
        rough = single and condition(data.problem(form(params))) <= precision.WELL_CONDITIONED
        with jax.enable_x64(jax.enable_x64.value and not rough):
            seed = (read_key(jax.random.key(0), 1) if seeds is None else seeds)[0]
            task, rounds = _by_samples(
                goal, params, mode, _pace(problem), seed, max_steps, progress
            )
            if ascent is None or sum(rounds.gains) > _MATERIAL_GAIN + 2 * rounds.variance**0.5:
                steps = rounds.steps + (0 if ascent is None else len(ascent.history) - 1)
                ascent = _corrected(task, rounds, ascent)
                measure = with_settings(functools.partial(response.information, task, rounds.state))

    params, to_model = jax.device_get(precision.cast(ascent.model)), composed(form, covariates)

    def errors() -> Uncertainty:
        with precision.float64():
            return Uncertainty.of(params, form, units(params), measure, to_model)

    restored = (
        precision.cast(build(params)) if build else holding(frozen, given, covariates(params))
    )
    size = rank(Coordinates.of(params, form, units(params)), form) if build else form.count(params)
    observed = int(np.sum(~np.isnan(data.dataset.rows.data.y).all(1)))
    summary = restored, ascent.log_likelihood, ascent.converged, ascent.history
    details = {"_errors": errors, "_costly_errors": steps is not None, "_obstacle": ascent.obstacle}
    sizes = steps or len(ascent.history) - 1, size, observed
    fit = Fit(*summary, *sizes, frozen, params=params if build else None, **details)
    return fit, condition(
        problem.joined(restored.dynamics, restored.observation), of_parameters=True
    )


def _by_samples(
    goal: Goal,
    params: PyTree,
    mode: AnyArray,
    pace: float,
    seed: AnyArray,
    max_steps: int,
    progress: bool | None,
) -> tuple[fisher.FisherProblem, fisher.Rounds]:
    """Stochastic ascent from `params`, in the precision that is set."""
    scales = goal.form.split(goal.units(params))[0]
    free, fixed = goal.form.split(params)
    import optax

    searches = optax.tree.get(jax.eval_shape(goal.optimizer.init, free), "value") is not None
    optimizer = _adam() if searches else goal.optimizer
    task = precision.narrowed(
        fisher.FisherProblem(
            free, fixed, scales, goal.data(), goal.log_prior, optimizer, seed, goal.form
        )
    )
    pace = pace if searches else 1
    return task, fisher.ascend_by_samples(task, to_device(mode), pace, max_steps, progress)


def _corrected(task: fisher.FisherProblem, rounds: fisher.Rounds, earlier: Ascent | None) -> Ascent:
    """The end of an ascent by samples. Its history follows Laplace's, with an entry a round."""
    params, value = fisher.finish(task, rounds.state)
    height = float(value) + (
        0 if task.log_prior is None else float(task.log_prior(task.form(params)))
    )
    heights = height - np.append(np.cumsum(rounds.gains[::-1])[::-1], 0)
    history = heights if earlier is None else np.concatenate([earlier.history, heights])
    return Ascent(params, float(value), history, rounds.converged, rounds.state.x)


def _undetermined(
    model: StateSpaceModel,
    problem: Problem,
    frozen: frozenset[str],
    free_level: bool,
    prior: object,
) -> set[str]:
    """The parameters that the data could not decide, which a fit therefore holds."""
    # With a value for every step, a parameter would explain the data by itself.
    tables = [*problem.rows.data.tables, *["offset"] * free_level]
    names = {f"observation.{name}" for name in tables} & set(leaf_names(model))
    absorbed = prior is None and _loading_absorbs_scale(model, frozen | names)
    return names | ({"dynamics.covariance"} if absorbed else set())


def _has_free_level(model: StateSpaceModel, problem: Problem, frozen: frozenset[str]) -> bool:
    """Whether each channel has a random walk from a flat start, which takes up any offset."""
    prior, observation = problem.shared.prior, problem.shared.observation
    if isinstance(model.dynamics, AbstractComponents):
        return any(isinstance(part, Level | Trend) for part in model.dynamics._members)
    walks = "dynamics.transition" not in set(leaf_names(model)) - frozen
    level = prior.starts_flat and walks and observation.separable
    return bool(level and np.all(np.asarray(prior.transition) == 1))


def _loading_absorbs_scale(model: StateSpaceModel, frozen: frozenset[str]) -> bool:
    """Whether rescaling the states trades their variances for the loading, and nothing else."""
    leaves = dict(zip(leaf_names(model), jax.tree.leaves(model), strict=True))
    ranks = {name: leaf.ndim for name, leaf in leaves.items() if name.startswith("dynamics.")}
    coupled = ranks.pop("dynamics.transition", 0) == 2 and "dynamics.transition" in frozen
    variances = list(ranks) == ["dynamics.covariance"] and ranks["dynamics.covariance"] < 2
    return variances and not coupled and "observation.loading" in leaves.keys() - frozen


@functools.cache
def _adam() -> Optimizer:
    """For line searches, which noisy gradients defeat. `_pace` sets its learning rate."""
    import optax

    return optax.adam(1.0, b2=0.99)


def _pace(problem: Problem) -> float:
    """About the spread of a parameter given the path. Longer steps would leave the chain behind."""
    return float(np.clip(2 / np.sqrt(problem.steps), 0.003, 0.05))


def _check(problem: Problem, method: str, prior: Callable | None, tractable: bool) -> None:
    if method not in _METHODS:
        raise ValueError(f"method is {method!r}, but it must be one of {_METHODS}.")
    if method == "sampling" or not tractable:
        problem.shared.require_density("A fit by samples")
    if problem.shared.needs_kalman:
        require_linear(
            problem.shared, "A model with components, a zero variance or a varying loading"
        )
    if method == "laplace" and not tractable:
        raise ValueError(
            f"method='laplace' takes at most {DENSE_LIMIT} states that interact, but model has "
            f"{problem.dim}. Leave method out, to fit by samples."
        )
    if not (prior is None or callable(prior)):
        raise ValueError(
            "For a StateSpaceModel, prior must be a function from a model to a number."
        )
    blocks = problem.dim**2 if problem.shared.dense else problem.dim
    size = _LIVE_ARRAYS * problem.steps * max(blocks, problem.channels) * float_dtype().itemsize
    devices.require_memory(size, "Fitting", "Fit to part of the data, and then decode all of it.")
