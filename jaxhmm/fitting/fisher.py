"""Stochastic ascent on the exact marginal likelihood.

By Fisher's identity its gradient is -E[∂U/∂θ | y], so one chain on the path and one optimiser on
the parameters take a step each in turn.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float, PyTree, UInt32

from jaxhmm.fitting.marginal import Trials
from jaxhmm.fitting.runs import Run
from jaxhmm.runtime.arrays import float_dtype
from jaxhmm.runtime.programs import compiled
from jaxhmm.statespace.algebra.matrices import Path
from jaxhmm.statespace.model import StateSpaceModel
from jaxhmm.statespace.sampling.evidence import log_evidence
from jaxhmm.statespace.sampling.hamiltonian import BlockHMC, Tuning
from jaxhmm.statespace.sampling.noise import Noise

Point = Float[Any, " P"]

# Steps come in legs, whose means are nearly independent.
LEG = 25
# The legs that tune the sampler, that measure the gradient, and that make up the first round.
_TUNING_LEGS, _SCORE_LEGS, _FIRST_ROUND = 4, 12, 20
# A round that gains less than this, beyond the noise in that figure, has found the maximum.
_SETTLED = 0.25


class Walker(NamedTuple):
    """The chain and the optimiser. A `point` is a change of the free leaves, in natural steps."""

    x: Path
    tuning: Tuning
    sampler: BlockHMC
    iteration: Any
    point: Point
    memory: optax.OptState


class Walk(NamedTuple):
    """All that stays the same during a fit."""

    free: PyTree
    fixed: PyTree
    units: PyTree
    data: Trials
    log_prior: Callable | None
    optimizer: optax.GradientTransformation
    seed: UInt32[Any, "2"]

    def model(self, point: Point) -> StateSpaceModel:
        change = ravel_pytree(self.free)[1](point)
        moved = jax.tree.map(lambda x, dx, unit: x + dx * unit, self.free, change, self.units)
        return eqx.combine(moved, self.fixed)


class Climb(NamedTuple):
    """The end of a walk. `gains` are each round's in log-likelihood, and `noise` their sum's."""

    walker: Walker
    gains: Float[np.ndarray, " rounds"]
    noise: float
    converged: bool
    steps: int


def climb(walk: Walk, mode: Path, pace: float, max_steps: int, run: Run) -> Climb:
    """Rounds of doubling length, until the average of one is no better than that of the last.

    `pace` multiplies the optimiser's updates, and falls as the rounds' gains do.
    """
    origin = np.zeros(sum(leaf.size for leaf in jax.tree.leaves(walk.free)), float_dtype())
    sampler = _sampler(walk, origin, mode)
    walker = Walker(mode, *_begin(walk, sampler, mode, origin))
    walker, before = scores(walk, _tune(walk, walker, 0, _TUNING_LEGS), origin)
    gains, variance, done, legs, settled = [], 0.0, 0, _FIRST_ROUND, False
    while not settled and done < max_steps:
        start, legs = np.asarray(walker.point), min(legs, -(-(max_steps - done) // LEG))
        # A sampler that is still adapting is biased, so those steps are left out of the average.
        walker, points = _tune(walk, walker, pace, legs // 4), []
        for leg in range(legs // 4, legs):
            walker, point, _ = _leg(walk, walker, *_floats(pace, np.inf))
            points.append(np.asarray(point))
            run.reach(min(done + (leg + 1) * LEG, max_steps), None)
        walker, after = scores(walk, walker, np.mean(points, 0))
        # The trapezium rule, on gradients that are independent of the move.
        slopes = (before + after) @ (walker.point - start) / 2
        gain, noise = slopes.mean(), slopes.std(ddof=1) / np.sqrt(len(slopes))
        if not np.isfinite(gain):
            raise ValueError(
                "The optimiser diverged: the gradient from the samples is not finite. Lower its "
                "learning rate, or start from a model nearer to the data."
            )
        gains.append(gain)
        settled = len(gains) > 1 and legs >= _FIRST_ROUND and abs(gain) < _SETTLED + 2 * noise
        pace *= 0.5 if gain < len(origin) else 0.8
        variance, done, legs, before = variance + noise**2, done + legs * LEG, 2 * legs, after
        if not settled:
            walker = _widened(walk, walker)
    return Climb(walker, np.array(gains), variance**0.5, bool(settled), done)


@compiled
def finish(walk: Walk, walker: Walker) -> tuple[StateSpaceModel, Float[Array, ""]]:
    """The walker's model, and an estimate of its exact log-likelihood."""
    model = walk.model(walker.point)
    window = walk.data.window(model)
    noise = Noise(walk.seed, walker.iteration, window.times)
    return model, log_evidence(window, walker.sampler, walker.x, walker.tuning, noise)


def _tune(walk: Walk, walker: Walker, pace: float, legs: int) -> Walker:
    for leg in range(legs):
        walker, *_ = _leg(walk, walker, *_floats(pace, leg * LEG))
        demand = float(_demand(walk, walker)) / len(walk.data.y.values)
        walker = walker._replace(sampler=walker.sampler.retuned(demand))
    return walker


def scores(
    walk: Walk, walker: Walker, point: Point, legs: int = _SCORE_LEGS
) -> tuple[Walker, Float[np.ndarray, "legs P"]]:
    """Moves to `point`, and estimates the gradient there once for each leg but the first."""
    walker, found = walker._replace(point=point), []
    for _ in range(legs + 1):
        walker, _, score = _leg(walk, walker, *_floats(0, np.inf))
        found.append(score)
    return walker._replace(point=point), np.array(jax.device_get(found[1:]), float)


def _sampler(walk: Walk, point: Point, x: Path) -> BlockHMC:
    problem = walk.model(np.zeros_like(point)).problem(walk.data.y, walk.data.inputs)
    return BlockHMC().prepared(problem, lambda *survey: _survey(walk, point, x, *survey))


def _widened(walk: Walk, walker: Walker) -> Walker:
    """With longer blocks if the model now remembers much more: they cost a compilation."""
    sampler = _sampler(walk, walker.point, walker.x)
    return walker._replace(sampler=sampler) if sampler.reach > 3 * walker.sampler.reach else walker


def _floats(*values: float) -> list[Any]:
    return [np.asarray(value, float_dtype()) for value in values]


@compiled
def _survey(walk: Walk, point: Point, x: Path, measure: Callable, args: Any) -> PyTree:
    return measure(walk.data.window(walk.model(point)), x, args)


@compiled
def _demand(walk: Walk, walker: Walker) -> Array:
    return walker.sampler.demand(walk.data.window(walk.model(walker.point)), walker.tuning)


@compiled
def _begin(walk: Walk, sampler: BlockHMC, mode: Path, origin: Point) -> tuple:
    tuning = sampler.init(walk.data.window(walk.model(origin)), mode)
    # Weakly typed entries would change type in the first step, and compile the loop twice.
    memory = jax.tree.map(
        lambda x: jnp.asarray(x, jnp.result_type(x)), walk.optimizer.init(walk.free)
    )
    return tuning, sampler, jnp.int32(0), origin, memory


@compiled
def _leg(walk: Walk, walker: Walker, pace: Array, age: Array) -> tuple[Walker, Point, Point]:
    """The walker after a leg, and the leg's mean point and gradient.

    The sampler adapts as it would after `age` steps of burn-in.
    """
    unravel, size = ravel_pytree(walk.free)[1], len(walk.data.y.values)

    def log_joint(point: Point, x: Path) -> Array:
        model = walk.model(point)
        log_prior = 0 if walk.log_prior is None else walk.log_prior(model)
        return log_prior - jnp.sum(walk.data.window(model).terms(x))

    def step(walker: Walker, age: Array) -> tuple[Walker, tuple[Point, Point]]:
        x, tuning, sampler, iteration, point, memory = walker
        window = walk.data.window(walk.model(point))
        noise = Noise(walk.seed, iteration, window.times)
        x, tuning, _ = sampler.step(window, x, tuning, noise, 2 / (age + 10))
        score = jax.grad(log_joint)(point, x)
        # The optimiser sees the same mean loss as in any other fit.
        change, later = walk.optimizer.update(unravel(-score / size), memory, unravel(point))
        memory = optax.tree.where(pace > 0, later, memory)
        point += pace * ravel_pytree(change)[0]
        return Walker(x, tuning, sampler, iteration + 1, point, memory), (point, score)

    walker, (points, slopes) = jax.lax.scan(step, walker, age + jnp.arange(LEG, dtype=age.dtype))
    return walker, points.mean(0), slopes.mean(0)
