"""Fitting a state-space model by its marginal likelihood, never by the density at its mode."""

import dataclasses
import functools
import math
import os
from collections.abc import Callable, Iterable
from types import SimpleNamespace

import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import PRNGKeyArray

from jaxhmm.core.names import holding, leaf_names
from jaxhmm.core.types import Optimizer, Series
from jaxhmm.fitting import fisher, marginal, parameterisation, response, uncertainty
from jaxhmm.fitting.ascent import Ascent, Goal, ascend, lbfgs
from jaxhmm.fitting.rescaling import Covariates, in_units_of_data
from jaxhmm.fitting.result import Fit
from jaxhmm.fitting.runs import require_known
from jaxhmm.fitting.standardisation import composed
from jaxhmm.runtime import devices, precision
from jaxhmm.runtime.arrays import AnyArray, float_dtype, to_device
from jaxhmm.runtime.buckets import pad_rows
from jaxhmm.runtime.effort import effort_for
from jaxhmm.runtime.loop import Loop
from jaxhmm.runtime.settings import with_settings
from jaxhmm.statespace.algebra.sizes import DENSE_LIMIT
from jaxhmm.statespace.energy.conditioning import condition
from jaxhmm.statespace.energy.problem import Problem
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
    model: StateSpaceModel,
    y: Series,
    optimizer: Optimizer,
    *,
    method: str,
    max_steps: int,
    tol: float,
    inputs: Series | None,
    frozen: str | Iterable[str] | None,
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
        fit, rounding = _fit(
            jax.device_get(precision.cast(model)), y, optimizer, method, max_steps, tol, inputs,
            frozen, prior, key, mesh, progress, checkpoint, single,
        )  # fmt: skip
    fitted = precision.fitted(fit.model, rounding, fit.num_observations)
    return dataclasses.replace(fit, model=fitted).report(limit=tol > 0)


def _fit(
    given: StateSpaceModel,
    y: Series,
    optimizer: Optimizer,
    method: str,
    max_steps: int,
    tol: float,
    inputs: Series | None,
    frozen: str | Iterable[str] | None,
    prior: Callable | None,
    key: PRNGKeyArray | None,
    mesh: Mesh | None,
    progress: bool | None,
    checkpoint: str | os.PathLike | None,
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
    tractable = problem.shared.separable or problem.shared.dense
    _check(problem, method, prior, tractable)
    if np.isnan(np.asarray(problem.rows.data.y)).all():
        raise ValueError("Every entry of y is missing, so there is nothing to fit.")
    seeds = None if key is None else read_key(key, 1)
    covariates = Covariates.of(model, problem, frozen, free_level)
    model, standard = covariates.standardised(model, problem.rows.data.inputs)
    data = marginal.FitData.of(problem, standard, mesh)
    log_prior = prior and composed(covariates, prior)
    if tol > 0 and max_steps > 0 and optimizer is lbfgs():
        model = in_units_of_data(model, data.problem(model), frozen)
    units, gaussian = functools.partial(marginal.units, data), problem.shared.prior.gaussian
    exact = tractable and gaussian and problem.shared.observation.quadratic
    goal = Goal(
        marginal.laplace_objective, lambda: data, optimizer, problem.steps, frozen, log_prior,
        units, alone=mesh is not None, effort=effort_for(data.entries, math.inf),
    )  # fmt: skip

    def identity() -> tuple:
        code = marginal.model_program(model, problem, log_prior), goal.optimizer_program(model)
        settings = sorted(frozen), method, max_steps, tol, single
        return given, problem.shared, problem.rows, prior, settings, code

    loop = Loop(progress, checkpoint, identity)
    # Where the dynamics are not normal, Laplace's value jumps from one mode to another.
    if method == "laplace" or (method == "auto" and tractable and gaussian):
        ascent = ascend(goal, model, max_steps, tol, loop, np.zeros((data.size, problem.dim)))
        if ascent.slope is not None:
            raise ValueError(
                "Laplace's approximation or its gradient is not finite at the start. A flat "
                "start needs data for every state; otherwise try another start, or "
                "method='sampling'."
            )
        model, mode = ascent.model, ascent.carry
    else:
        path = find_mode(model, data.problem(model), progress=progress)
        ascent, mode = None, pad_rows(np.asarray(path), data.size, float_dtype())

    score = functools.partial(marginal.laplace_score, data, mode, log_prior)
    measure, steps = functools.partial(uncertainty.differenced, score, alone=mesh is not None), None
    doubtful = method == "auto" and not exact and max_steps >= _FEWEST_STEPS
    if ascent is None or (doubtful and jax.tree.leaves(parameterisation.split(model, frozen)[0])):
        rough = single and condition(data.problem(model)) <= precision.WELL_CONDITIONED
        with jax.enable_x64(jax.enable_x64.value and not rough):
            seed = (read_key(jax.random.key(0), 1) if seeds is None else seeds)[0]
            task, rounds = _by_samples(goal, model, mode, _pace(problem), seed, max_steps, progress)
            if ascent is None or sum(rounds.gains) > _MATERIAL_GAIN + 2 * rounds.variance**0.5:
                steps = rounds.steps + (0 if ascent is None else len(ascent.history) - 1)
                ascent = _corrected(task, rounds, ascent)
                measure = with_settings(functools.partial(response.information, task, rounds.state))

    model = jax.device_get(precision.cast(ascent.model))

    def errors() -> SimpleNamespace:
        with precision.float64():
            return uncertainty.standard_errors(model, frozen, units, measure, covariates)

    restored = holding(frozen, given, covariates(model))
    observed = int(np.sum(~np.isnan(data.dataset.rows.data.y).all(1)))
    summary = restored, ascent.log_likelihood, ascent.converged, ascent.history
    sizes = steps or len(ascent.history) - 1, parameterisation.count_parameters(restored, frozen)
    details = {"_errors": errors, "_costly_errors": steps is not None, "_obstacle": ascent.obstacle}
    fit = Fit(*summary, *sizes, observed, frozen, **details)
    return fit, condition(
        problem.joined(restored.dynamics, restored.observation), of_parameters=True
    )


def _by_samples(
    goal: Goal,
    model: StateSpaceModel,
    mode: AnyArray,
    pace: float,
    seed: AnyArray,
    max_steps: int,
    progress: bool | None,
) -> tuple[fisher.FisherProblem, fisher.Rounds]:
    """Stochastic ascent from `model`, in the precision that is set."""
    scales = parameterisation.split(goal.units(model), goal.frozen)[0]
    free, fixed = parameterisation.split(model, goal.frozen)
    import optax

    searches = optax.tree.get(jax.eval_shape(goal.optimizer.init, free), "value") is not None
    optimizer = _adam() if searches else goal.optimizer
    task = precision.narrowed(
        fisher.FisherProblem(free, fixed, scales, goal.data(), goal.log_prior, optimizer, seed)
    )
    pace = pace if searches else 1
    return task, fisher.ascend_by_samples(task, to_device(mode), pace, max_steps, progress)


def _corrected(task: fisher.FisherProblem, rounds: fisher.Rounds, earlier: Ascent | None) -> Ascent:
    """The end of an ascent by samples. Its history follows Laplace's, with an entry a round."""
    model, value = fisher.finish(task, rounds.state)
    height = float(value) + (0 if task.log_prior is None else float(task.log_prior(model)))
    heights = height - np.append(np.cumsum(rounds.gains[::-1])[::-1], 0)
    history = heights if earlier is None else np.concatenate([earlier.history, heights])
    return Ascent(model, float(value), history, rounds.converged, rounds.state.x)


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
