"""Fitting a state-space model by its marginal likelihood, never by the density at its mode."""

import dataclasses
import functools
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import jax
import numpy as np
import optax
from jax.sharding import Mesh
from jaxtyping import PRNGKeyArray

from jaxhmm.core.names import holding, leaf_names
from jaxhmm.fitting import fisher, marginal, parameterisation, response, uncertainty
from jaxhmm.fitting.ascent import LBFGS, Ascent, Goal, ascend
from jaxhmm.fitting.rescaling import Covariates, in_units_of_data
from jaxhmm.fitting.result import Fit
from jaxhmm.fitting.runs import Run, require_known
from jaxhmm.fitting.standardisation import composed
from jaxhmm.runtime import devices, precision
from jaxhmm.runtime.arrays import AnyArray, float_dtype, to_device
from jaxhmm.runtime.buckets import pad_rows
from jaxhmm.runtime.loop import Loop
from jaxhmm.runtime.settings import with_settings
from jaxhmm.statespace.energy.conditioning import condition
from jaxhmm.statespace.energy.problem import Problem
from jaxhmm.statespace.model import StateSpaceModel
from jaxhmm.statespace.observations.base import DENSE_LIMIT
from jaxhmm.statespace.sampling.paths import find_mode, read_key

_METHODS = ("auto", "laplace", "sampling")
# Laplace's fit stands unless samples beat it by this much: that is a move of one standard error.
_MATERIAL_GAIN = 0.5
# A fit that is allowed fewer steps than this is not worth checking.
_FEWEST_STEPS = 100
# For line searches, which noisy gradients defeat. `_pace` sets its learning rate.
_ADAM = optax.adam(1.0, b2=0.99)
# Differentiating through a step keeps about this many arrays like the Hessian's blocks.
_LIVE_ARRAYS = 24


def fit_state_space(
    model: StateSpaceModel,
    y: Any,
    optimizer: optax.GradientTransformation,
    *,
    method: str,
    max_steps: int,
    tol: float,
    inputs: Any,
    frozen: Any,
    prior: Callable | None,
    key: PRNGKeyArray | None,
    mesh: Mesh | None,
    progress: bool | None,
    checkpoint: Any,
) -> Fit:
    """`fit_gradient` for a continuous state: Laplace's method, then samples where it is biased."""
    require_known(model, y, inputs, key)
    single = precision.in_float32()
    with precision.float64():
        fit, rounding = _fit(
            jax.device_get(precision.cast(model)), y, optimizer, method, max_steps, tol, inputs,
            frozen, prior, key, mesh, progress, checkpoint, single,
        )  # fmt: skip
    fitted = precision.fitted(fit.model, rounding, fit.num_observations)
    return dataclasses.replace(fit, model=fitted).report(limit=tol > 0)


def _fit(
    given: StateSpaceModel,
    y: Any,
    optimizer: optax.GradientTransformation,
    method: str,
    max_steps: int,
    tol: float,
    inputs: Any,
    frozen: Any,
    prior: Callable | None,
    key: PRNGKeyArray | None,
    mesh: Mesh | None,
    progress: bool | None,
    checkpoint: Any,
    single: bool,
) -> tuple[Fit, float]:
    """The fit in float64, and its condition number. If the user is in `single`, samples may be."""
    model = given
    problem, frozen = model.problem(y, inputs), parameterisation.read_frozen(model, frozen)
    free_level = _has_free_level(model, problem, frozen)
    # With a value for every step, a parameter would explain the data by itself.
    undetermined = [*problem.rows.data.tables, *["offset"] * free_level]
    frozen |= {f"observation.{name}" for name in undetermined} & set(leaf_names(model))
    if prior is None and _loading_absorbs_scale(model, frozen):
        frozen |= {"dynamics.covariance"}
    tractable = problem.separable or problem.dim <= DENSE_LIMIT
    _check(problem, method, prior, tractable)
    if np.isnan(np.asarray(problem.rows.data.y)).all():
        raise ValueError("Every entry of y is missing, so there is nothing to fit.")
    seed = read_key(jax.random.key(0) if key is None else key, 1)[0]
    covariates = Covariates.of(model, problem, frozen, free_level)
    data = marginal.Trials.of(problem, mesh)
    model, standard = covariates.standardised(model, data.inputs)
    data, log_prior = data._replace(inputs=standard), prior and composed(covariates, prior)
    if tol > 0 and max_steps > 0 and optimizer is LBFGS:
        model = in_units_of_data(model, model.problem(data.y, data.inputs), frozen)
    units, gaussian = functools.partial(marginal.units, data), problem.shared.prior.gaussian
    exact = tractable and gaussian and problem.shared.observation.quadratic
    goal = Goal(
        marginal.laplace_objective, lambda: data, optimizer, problem.steps, frozen, log_prior,
        units, alone=mesh is not None,
    )  # fmt: skip

    def identity() -> tuple:
        code = marginal.model_program(model, problem, log_prior), goal.optimizer_program(model)
        settings = sorted(frozen), method, max_steps, tol, single
        return given, problem.shared, problem.rows, prior, settings, code

    run = Loop(progress, checkpoint, identity)
    if True:
        # Where the dynamics are not normal, Laplace's value jumps from one mode to another.
        if method == "laplace" or (method == "auto" and tractable and gaussian):
            found = ascend(goal, model, max_steps, tol, run, np.zeros((data.size, problem.dim)))
            if found.slope is not None:
                raise ValueError(
                    "Laplace's approximation or its gradient is not finite at the start. A flat "
                    "start needs data for every state; otherwise try another start, or "
                    "method='sampling'."
                )
            model, mode = found.model, found.carry
        else:
            path = find_mode(model, data.y, data.inputs, None, progress=progress)
            found, mode = None, pad_rows(np.asarray(path), data.size, float_dtype())

    score = functools.partial(marginal.laplace_score, data, mode, log_prior)
    measure, steps = functools.partial(uncertainty.differenced, score, alone=mesh is not None), None
    doubtful = method == "auto" and not exact and max_steps >= _FEWEST_STEPS
    if found is None or (doubtful and jax.tree.leaves(parameterisation.split(model, frozen)[0])):
        rough = (
            single and condition(model.problem(data.y, data.inputs)) <= precision.WELL_CONDITIONED
        )
        with jax.enable_x64(jax.enable_x64.value and not rough):
            walk, climb = _by_samples(goal, model, mode, _pace(problem), seed, max_steps, progress)
            if found is None or climb.gains.sum() > _MATERIAL_GAIN + 2 * climb.noise:
                steps = climb.steps + (0 if found is None else len(found.history) - 1)
                found = _corrected(walk, climb, found)
                measure = with_settings(functools.partial(response.information, walk, climb.walker))

    model = jax.device_get(precision.cast(found.model))

    def errors() -> SimpleNamespace:
        with precision.float64():
            return uncertainty.standard_errors(model, frozen, units, measure, covariates)

    restored = holding(frozen, given, covariates(model))
    observed = int(np.sum(~np.isnan(data.y.values).all(1)))
    summary = (restored, found.log_likelihood, found.converged, found.history, observed, frozen)
    fit = Fit(
        *summary, errors, _costly_errors=steps is not None, _obstacle=found.obstacle, _steps=steps
    )
    return fit, condition(restored.problem(y, inputs), of_parameters=True)


def _by_samples(
    goal: Goal,
    model: StateSpaceModel,
    mode: AnyArray,
    pace: float,
    seed: np.ndarray,
    max_steps: int,
    progress: bool | None,
) -> tuple[fisher.Walk, fisher.Climb]:
    """Stochastic ascent from `model`, in the precision that is set."""
    scales = parameterisation.split(goal.units(model), goal.frozen)[0]
    free, fixed = parameterisation.split(model, goal.frozen)
    searches = optax.tree.get(jax.eval_shape(goal.optimizer.init, free), "value") is not None
    optimizer = _ADAM if searches else goal.optimizer
    walk = precision.narrowed(
        fisher.Walk(free, fixed, scales, goal.data(), goal.log_prior, optimizer, seed)
    )
    with Run(progress, None, tuple) as run:
        run.resume("Fitting by samples", max_steps, None)
        return walk, fisher.climb(walk, to_device(mode), pace if searches else 1, max_steps, run)


def _corrected(walk: fisher.Walk, climb: fisher.Climb, earlier: Ascent | None) -> Ascent:
    """The end of a climb. Its history follows Laplace's, with one entry for each round."""
    model, value = fisher.finish(walk, climb.walker)
    height = float(value) + (0 if walk.log_prior is None else float(walk.log_prior(model)))
    rounds = height - np.append(np.cumsum(climb.gains[::-1])[::-1], 0)
    history = rounds if earlier is None else np.concatenate([earlier.history, rounds])
    return Ascent(model, float(value), history, climb.converged, climb.walker.x)


def _has_free_level(model: StateSpaceModel, problem: Problem, frozen: frozenset[str]) -> bool:
    """Whether each channel has a random walk from a flat start, which takes up any offset."""
    prior, observation = problem.shared.prior, problem.shared.observation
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


def _pace(problem: Problem) -> float:
    """About the spread of a parameter given the path. Longer steps would leave the chain behind."""
    return float(np.clip(2 / np.sqrt(problem.steps), 0.003, 0.05))


def _check(problem: Problem, method: Any, prior: Any, tractable: bool) -> None:
    if method not in _METHODS:
        raise ValueError(f"method is {method!r}, but it must be one of {_METHODS}.")
    if method == "laplace" and not tractable:
        raise ValueError(
            f"method='laplace' takes at most {DENSE_LIMIT} states that interact, but model has "
            f"{problem.dim}. Leave method out, to fit by samples."
        )
    if not (prior is None or callable(prior)):
        raise ValueError(
            "For a StateSpaceModel, prior must be a function from a model to a number."
        )
    blocks = problem.dim**2 if tractable and not problem.separable else problem.dim
    size = _LIVE_ARRAYS * problem.steps * max(blocks, problem.channels) * float_dtype().itemsize
    devices.require_memory(size, "Fitting", "Fit to part of the data, and then decode all of it.")
