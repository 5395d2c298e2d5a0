"""Fitting a state-space model by its marginal likelihood, never by the density at its mode."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import optax
from jax.sharding import Mesh
from jaxtyping import PRNGKeyArray

from jaxhmm.core import devices
from jaxhmm.core.arrays import float_dtype, to_device
from jaxhmm.core.buckets import pad_rows
from jaxhmm.core.names import leaf_names
from jaxhmm.fitting import fisher, freedom, marginal, response, uncertainty
from jaxhmm.fitting.ascent import Ascent, ascend
from jaxhmm.fitting.result import Fit
from jaxhmm.fitting.runs import Run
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
    problem, frozen = model.problem(y, inputs), freedom.read_frozen(model, frozen)
    frozen |= _undetermined(model, problem, frozen)
    if prior is None and _loading_absorbs_scale(model, frozen):
        frozen |= {"dynamics.covariance"}
    tractable = problem.separable or problem.dim <= DENSE_LIMIT
    _check(problem, method, prior, tractable)
    data, seed = (
        marginal.Trials.of(problem, mesh),
        read_key(jax.random.key(0) if key is None else key, 1)[0],
    )
    units, gaussian = functools.partial(marginal.units, data), problem.shared.prior.gaussian
    exact = tractable and gaussian and problem.shared.observation.quadratic
    mode, found = np.zeros((data.size, problem.dim), float_dtype()), None

    # Where the dynamics are not normal, Laplace's value jumps from one mode to another.
    if method == "laplace" or (method == "auto" and tractable and gaussian):
        found = ascend(
            marginal.laplace_objective, model, data, optimizer, max_steps=max_steps, tol=tol,
            size=problem.steps, carry=mode, frozen=frozen, log_prior=prior, units=units(model),
            progress=progress, checkpoint=checkpoint,
        )  # fmt: skip
        if found.stuck:
            raise ValueError(
                "Laplace's approximation or its gradient is not finite at the start. A flat start "
                "needs data for every state; otherwise try another start, or method='sampling'."
            )
        model, mode = found.model, found.carry
    else:
        path = find_mode(model, y, inputs, None, progress=progress)
        mode = pad_rows(path, data.size, float_dtype())

    (free, fixed), sampled = freedom.split(model, frozen), None
    doubtful = method == "auto" and not exact and max_steps >= _FEWEST_STEPS
    if found is None or (doubtful and jax.tree.leaves(free)):
        searches = optax.tree.get(jax.eval_shape(optimizer.init, free), "value") is not None
        scales, _ = freedom.split(units(model), frozen)
        walk = fisher.Walk(free, fixed, scales, data, prior, _ADAM if searches else optimizer, seed)
        with Run("Fitting by samples", max_steps, progress, None, None) as run:
            climb = fisher.climb(
                walk, to_device(mode), _pace(problem) if searches else 1, max_steps, run
            )
        if found is None or climb.gains.sum() > _MATERIAL_GAIN + 2 * climb.noise:
            found = _corrected(walk, climb, found)
            sampled = functools.partial(response.information, walk, climb.walker)

    score = functools.partial(marginal.laplace_score, data, found.carry, prior)
    measure = sampled or functools.partial(uncertainty.differenced, score, alone=mesh is not None)
    errors = functools.partial(uncertainty.standard_errors, found.model, frozen, units, measure)
    observed = int(np.sum(~np.isnan(data.y.values).all(1)))
    summary = (found.model, found.log_likelihood, found.converged, found.history, observed, frozen)
    fit = Fit(*summary, errors, _costly_errors=sampled is not None)
    return fit.report(limit=tol > 0)


def _corrected(walk: fisher.Walk, climb: fisher.Climb, earlier: Ascent | None) -> Ascent:
    """The end of a climb. Its history follows Laplace's, with one entry for each round."""
    model, value = fisher.finish(walk, climb.walker)
    height = float(value) + (0 if walk.log_prior is None else float(walk.log_prior(model)))
    rounds = height - np.append(np.cumsum(climb.gains[::-1])[::-1], 0)
    history = rounds if earlier is None else np.concatenate([earlier.history, rounds])
    return Ascent(model, float(value), history, climb.converged, climb.walker.x)


def _undetermined(model: StateSpaceModel, problem: Problem, frozen: frozenset[str]) -> set[str]:
    """Parameters that the data cannot tell from the path, which are therefore taken as known."""
    # With a value for every step, they would explain the data by themselves.
    names = set(problem.rows.data.tables)
    prior, observation = problem.shared.prior, problem.shared.observation
    walks = "dynamics.transition" not in set(leaf_names(model)) - frozen
    if prior.starts_flat and walks and observation.separable and np.all(prior.transition == 1):
        names.add("offset")
    return {f"observation.{name}" for name in names} & set(leaf_names(model))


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
