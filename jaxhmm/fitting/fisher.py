"""Stochastic ascent on the exact marginal likelihood.

By Fisher's identity its gradient is -E[∂U/∂θ | y], so one chain on the path and one optimiser on
the parameters take a step each in turn.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float, PyTree, UInt32

from jaxhmm.core.iterate import Count
from jaxhmm.core.types import Optimizer
from jaxhmm.fitting.marginal import FitData
from jaxhmm.fitting.parameterisation import Parameterisation
from jaxhmm.runtime.arrays import AnyArray, float_dtype, known
from jaxhmm.runtime.loop import Loop
from jaxhmm.runtime.programs import compiled_for
from jaxhmm.statespace.algebra.matrices import Path
from jaxhmm.statespace.energy.window import WindowEnergy
from jaxhmm.statespace.model import StateSpaceModel
from jaxhmm.statespace.sampling.base import Measure, Survey
from jaxhmm.statespace.sampling.hamiltonian import Adaptation, BlockHMC
from jaxhmm.statespace.sampling.noise import Noise
from jaxhmm.statespace.sampling.thermodynamic import log_marginal_likelihood

Point = Float[AnyArray, " P"]

# Steps come in batches, whose means are nearly independent.
BATCH = 25
# The batches that tune the sampler, that measure the gradient, and that make up the first round.
_TUNING_BATCHES, _SCORE_BATCHES, _FIRST_ROUND = 4, 12, 20
# A round that gains less than this, beyond the noise in that figure, has found the maximum.
_SETTLED = 0.25


class FisherState(NamedTuple):
    """The chain and the optimiser. A `point` is a change of the free leaves, in natural steps."""

    x: Path
    adaptation: Adaptation
    sampler: BlockHMC
    iteration: Count
    point: Point
    memory: PyTree


class FisherProblem(NamedTuple):
    """All that stays the same during a fit."""

    free: PyTree
    fixed: PyTree
    units: PyTree
    data: FitData
    log_prior: Callable | None
    optimizer: Optimizer
    seed: UInt32[AnyArray, "2"]
    form: Parameterisation

    def model(self, point: Point) -> StateSpaceModel:
        return self.form(self.params(point))

    def params(self, point: Point) -> PyTree:
        change = ravel_pytree(self.free)[1](jnp.asarray(point))
        moved = jax.tree.map(lambda x, dx, unit: x + dx * unit, self.free, change, self.units)
        return eqx.combine(moved, self.fixed)

    def window(self, point: Point) -> WindowEnergy:
        return self.data.window(self.model(point))


class Rounds(NamedTuple):
    """An ascent after some rounds.

    Attributes:
        scores: estimates of the gradient at the state's point.
        gains, variance: each round's gain in log-likelihood, and the variance of their sum.
        pace: multiplies the optimiser's updates, and falls as the gains do.
    """

    state: FisherState
    scores: Float[np.ndarray, "batches P"]
    pace: float
    gains: tuple[float, ...] = ()
    variance: float = 0.0
    converged: bool = False
    steps: int = 0


def ascend_by_samples(
    problem: FisherProblem, mode: Path, pace: float, max_steps: int, progress: bool | None
) -> Rounds:
    """Rounds of doubling length, until the average of one is no better than that of the last."""
    origin = np.zeros(sum(leaf.size for leaf in jax.tree.leaves(problem.free)), float_dtype())
    adaptation, memory = compiled_for(_begin, problem.data.entries)(problem, mode, origin)
    sampler, start = _sampler(problem, origin, mode), np.zeros((), np.int32)
    state = FisherState(mode, adaptation, sampler, start, origin, memory)
    loop = Loop(progress)

    def one_round(rounds: Rounds) -> Rounds:
        state = _with_longer_blocks(problem, rounds.state) if rounds.gains else rounds.state
        batches = min(_FIRST_ROUND << len(rounds.gains), -((rounds.steps - max_steps) // BATCH))
        # A sampler that is still adapting is biased, so those steps are left out of the average.
        state, points = _tune(problem, state, rounds.pace, batches // 4), []
        for batch in range(batches // 4, batches):
            state, point, *_ = _run_batch(problem, state, rounds.pace)
            points.append(np.asarray(point))
            loop.show(min(rounds.steps + (batch + 1) * BATCH, max_steps))
        state, after = scores(problem, state, np.mean(points, 0))
        # The trapezium rule, on gradients that are independent of the move.
        slopes = (rounds.scores + after) @ (state.point - np.asarray(rounds.state.point)) / 2
        gain, noise = slopes.mean(), slopes.std(ddof=1) / np.sqrt(len(slopes))
        if not np.isfinite(gain):
            raise ValueError(
                "The optimiser diverged: the gradient from the samples is not finite. Lower its "
                "learning rate, or start from a model nearer to the data."
            )
        settled = rounds.gains and batches >= _FIRST_ROUND and abs(gain) < _SETTLED + 2 * noise
        return Rounds(
            state,
            after,
            rounds.pace * (0.5 if gain < len(origin) else 0.8),
            (*rounds.gains, gain),
            rounds.variance + noise**2,
            bool(settled),
            rounds.steps + batches * BATCH,
        )

    return loop.run(
        one_round,
        Rounds(*scores(problem, _tune(problem, state, 0, _TUNING_BATCHES), origin), pace),
        lambda rounds: not rounds.converged and rounds.steps < max_steps,
        title="Fitting by samples",
        total=max_steps,
        done=lambda rounds: min(rounds.steps, max_steps),
    )


def finish(problem: FisherProblem, state: FisherState) -> tuple[PyTree, Float[Array, ""]]:
    """The state's parameters, and an estimate of their exact log-likelihood."""
    return compiled_for(_finish, problem.data.entries, math.inf)(problem, state)


def scores(
    problem: FisherProblem, state: FisherState, point: Point, batches: int = _SCORE_BATCHES
) -> tuple[FisherState, Float[np.ndarray, "batches P"]]:
    """Moves to `point`, and estimates the gradient there once for each batch but the first."""
    state, estimates = state._replace(point=point), []
    for _ in range(batches + 1):
        state, _, score, _ = _run_batch(problem, state, 0)
        estimates.append(score)
    return state._replace(point=point), np.array(jax.device_get(estimates[1:]), float)


def _tune(problem: FisherProblem, state: FisherState, pace: float, batches: int) -> FisherState:
    for batch in range(batches):
        state, *_, demand = _run_batch(problem, state, pace, batch * BATCH)
        sampler = state.sampler.retuned(np.asarray(demand) / problem.data.dataset.steps)
        state = state._replace(sampler=sampler)
    return state


def _sampler(problem: FisherProblem, point: Point, x: Path) -> BlockHMC:
    def largest(measure: Measure, args: PyTree) -> PyTree:
        return known(compiled_for(_measure, problem.data.entries)(problem, point, x, measure, args))

    dataset = problem.data.dataset
    return BlockHMC().prepared(Survey(dataset.steps, dataset.max_length, x.shape[1], largest, True))


def _with_longer_blocks(problem: FisherProblem, state: FisherState) -> FisherState:
    """Only if the model now remembers much more, since they cost a compilation."""
    sampler = _sampler(problem, state.point, state.x)
    return state._replace(sampler=sampler) if sampler.reach > 3 * state.sampler.reach else state


def _run_batch(
    problem: FisherProblem, state: FisherState, pace: float, age: float = math.inf
) -> tuple[FisherState, Point, Point, Array]:
    """The state after a batch, the batch's mean point and gradient, and the sampler's demand.

    The sampler adapts as it would after `age` steps of burn-in.
    """
    program = compiled_for(_batch, problem.data.entries, math.inf)
    return program(problem, state, *(np.asarray(value, float_dtype()) for value in (pace, age)))


def _measure(
    problem: FisherProblem, point: Point, x: Path, measure: Measure, args: PyTree
) -> PyTree:
    return measure(problem.window(point), x, args)


def _begin(problem: FisherProblem, mode: Path, origin: Point) -> tuple[Adaptation, PyTree]:
    # Weakly typed entries would change type in the first step, and compile the loop twice.
    memory = problem.optimizer.init(problem.free)
    memory = jax.tree.map(lambda x: jnp.asarray(x, jnp.result_type(x)), memory)
    return BlockHMC().init(problem.window(origin), mode), memory


def _finish(problem: FisherProblem, state: FisherState) -> tuple[PyTree, Array]:
    window = problem.window(state.point)
    noise = Noise(problem.seed, state.iteration, window.times)
    value = log_marginal_likelihood(window, state.sampler, state.x, state.adaptation, noise)
    return problem.form.restriction(problem.params(state.point)), value


def _batch(
    problem: FisherProblem, state: FisherState, pace: Array, age: Array
) -> tuple[FisherState, Point, Point, Array]:
    unravel, size = ravel_pytree(problem.free)[1], problem.data.dataset.steps

    def log_joint(point: Point, state: FisherState, age: Array) -> tuple[Array, tuple]:
        """At the next path, so that the sampler and the gradient share the model's factors."""
        model = problem.model(point)
        window = problem.data.window(model)
        noise, rate = Noise(problem.seed, state.iteration, window.times), 2 / (age + 10)
        fixed = jax.lax.stop_gradient(window)
        x, adaptation, _ = state.sampler.step(fixed, state.x, state.adaptation, noise, rate)
        log_prior = 0 if problem.log_prior is None else problem.log_prior(model)
        return log_prior - jnp.sum(window.terms(x)), (x, adaptation)

    def step(state: FisherState, age: Array) -> tuple[FisherState, tuple[Point, Point]]:
        *_, sampler, iteration, point, memory = state
        point = jnp.asarray(point)
        score, (x, adaptation) = jax.grad(log_joint, has_aux=True)(point, state, age)
        # The optimiser sees the same mean loss as in any other fit.
        change, later = problem.optimizer.update(unravel(-score / size), memory, unravel(point))
        memory = jax.tree.map(lambda new, old: jnp.where(pace > 0, new, old), later, memory)
        point += pace * ravel_pytree(change)[0]
        return FisherState(x, adaptation, sampler, iteration + 1, point, memory), (point, score)

    state, (points, slopes) = jax.lax.scan(step, state, age + jnp.arange(BATCH, dtype=age.dtype))
    demand = state.sampler.demand(problem.window(state.point), state.adaptation)
    return state, points.mean(0), slopes.mean(0), demand
