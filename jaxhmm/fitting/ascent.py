"""Gradient ascent to a maximum: runs an optimiser until it rests, and checks what is left."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree

from jaxhmm.core.flat import ravel
from jaxhmm.core.types import Optimizer, with_extra_arguments
from jaxhmm.fitting.history import History
from jaxhmm.fitting.newton import Outlook, look_ahead
from jaxhmm.fitting.optimiser import (
    Loss,
    Objective,
    OptimiserState,
    StepLimits,
    advance,
    initial_state,
)
from jaxhmm.fitting.parameterisation import Coordinates, Parameterisation
from jaxhmm.runtime import precision
from jaxhmm.runtime.arrays import float_dtype, known, namespace
from jaxhmm.runtime.effort import Effort
from jaxhmm.runtime.identity import program
from jaxhmm.runtime.loop import Loop, steps_per_visit
from jaxhmm.runtime.programs import compiled

# The steps without change after which L-BFGS is at rest, and after which any other optimiser is.
_LBFGS_PATIENCE, _PATIENCE = 5, 20
# Other optimisers, and minibatches, close in slowly. They may leave so many times `tol` to gain.
_SLACK, _MINIBATCH_SLACK = 100, 500
# Up to so many parameters, the curvature is measured, at two gradients for each.
_MOST_CHECKED = 100
_NEVER = np.int32(2**30)


@functools.cache
def lbfgs() -> Optimizer:
    """The default optimiser. It is one object, so that calls share their compiled loop."""
    import optax

    return optax.lbfgs()


class Goal(NamedTuple):
    """What an ascent maximises: `objective` plus `log_prior`, by `optimizer`.

    Attributes:
        data: gives the data, in the precision that is set.
        size: the steps in the data. The optimiser sees the mean over them.
        units: gives the size of a natural step in each leaf of a model.
        alone: whether programs must run one at a time, as on a mesh.
        effort: how to compile the optimiser's loop.
    """

    objective: Objective
    data: Callable[[], PyTree]
    optimizer: Optimizer
    size: int
    form: Parameterisation
    log_prior: Callable | None
    units: Callable[[PyTree], PyTree]
    shuffle: Array | None = None
    alone: bool = False
    effort: Effort = None

    def begin(self, model: PyTree, carry: PyTree) -> tuple[Loss, OptimiserState]:
        free, fixed = self.form.split(known(model))
        # Powers of two, so that a parameter that does not move comes back exactly.
        units = self.form.split(self.units(model))[0]
        xp = namespace(free, units, self.size)
        units = jax.tree.map(lambda unit: 2 ** xp.round(xp.log2(unit)), units)
        size = xp.asarray(xp.maximum(self.size, 1), float_dtype())
        point = jax.tree.map(xp.divide, free, units)
        loss = Loss(self.objective, self.log_prior, self.form, fixed, units, size)
        return loss, OptimiserState.at(
            point, compiled(initial_state, "least")(self.optimizer, point), carry
        )

    @property
    def is_default(self) -> bool:
        """Whether it is L-BFGS on all the data, which a fit may restart and steer."""
        return self.optimizer is lbfgs() and self.shuffle is None

    def rest(self, tol: float) -> tuple[float, float, int]:
        """What may be left to gain; and at rest, how little the value moves for how many steps."""
        slack = 1 if self.is_default else _SLACK if self.shuffle is None else _MINIBATCH_SLACK
        patience = _NEVER if tol == 0 else _LBFGS_PATIENCE if self.is_default else _PATIENCE
        return tol * slack, tol * slack**0.5, int(patience)

    def advance(self, state: OptimiserState, loss: Loss, data: PyTree, limits: StepLimits) -> tuple:
        return compiled(advance, self.effort)(
            state, loss, data, self.optimizer, self.shuffle, limits
        )

    def optimizer_program(self, model: PyTree) -> str:
        """What identifies the optimiser, with its settings."""

        def step(point: PyTree) -> tuple:
            optimizer = with_extra_arguments(self.optimizer)
            extra = {
                "value": jnp.zeros(()),
                "grad": point,
                "value_fn": lambda x: ravel(x, float).sum(),
            }
            return optimizer.update(point, optimizer.init(point), point, **extra)

        return program(step, self.form.split(model)[0])


class Ascent(NamedTuple):
    """The best model that an ascent met, and its log-likelihood without the prior.

    Attributes:
        exact: whether that was computed in the precision that is set.
        obstacle: why it stopped short, if that was not for the step limit.
        slope: the gradient, if it or the value is not finite at the start.
    """

    model: PyTree
    log_likelihood: float
    history: Float[np.ndarray, " steps+1"]
    converged: bool
    carry: PyTree
    exact: bool = True
    obstacle: str = ""
    slope: PyTree = None

    def standing(self, preferred: bool) -> tuple[bool, float]:
        """Higher is better. A `preferred` ascent wins unless it is clearly worse."""
        return self.converged, np.nanmax(self.history, initial=-np.inf) + 0.01 * preferred


def ascend(
    goal: Goal,
    model: Any,
    max_steps: int,
    tol: float,
    loop: Loop,
    carry: PyTree = None,
    rough: bool = False,
) -> Ascent:
    """Maximises the goal from `model`. If `rough`, the first stage is in float32.

    L-BFGS starts again, in the units of where it stands, after each of Newton's steps. The user's
    own optimiser is only checked, since it may hold or pull on parameters by design.
    """
    ours, history = goal.is_default, History.empty(max_steps)
    allowed, band, patience = goal.rest(tol)
    loss, state = goal.begin(model, carry)

    def until_rest(loss: Loss, state: OptimiserState, history: History, data: PyTree) -> tuple:
        def step(pair: tuple[OptimiserState, History]) -> tuple[OptimiserState, History]:
            state, history = pair
            count, before = min(steps_per_visit(4 * goal.size), history.room), int(state.steps)
            limits = StepLimits(np.int32(count), float_dtype().type(band), np.int32(patience))
            state, values = goal.advance(state, loss, data, limits)
            return state, history.extended(np.asarray(values)[: int(state.steps) - before])

        state, history = loop.run(
            step,
            (state, history),
            lambda pair: pair[1].room and pair[0].idle < patience and not pair[0].broken,
            title="Fitting",
            total=max_steps + 1,
            done=lambda pair: pair[1].size,
        )
        return jax.device_get(state), history

    def result(converged: bool = False, **details: PyTree) -> Ascent:
        _, log_likelihood, point = state.best
        summary = (
            goal.form.restriction.known(loss.params(point)),
            float(log_likelihood),
            history.values,
            converged,
        )
        return Ascent(*summary, state.carry, **details)

    if rough:
        with jax.enable_x64(False):
            begun = goal.begin(precision.narrowed(model), carry)
            ended, steps = until_rest(*begun, history, goal.data())
        if not ended.broken:
            # The optimiser goes on with the same state, in the wider types.
            wider = jax.tree.map(lambda x, like: np.asarray(x, like.dtype), ended, state)
            state, history = wider, steps
            if not history.room:
                return result(exact=False)
            state = OptimiserState.at(*state[:3], state.steps)

    data, before = goal.data(), -np.inf
    while True:
        state, history = until_rest(loss, state, history, data)
        if state.broken and history.size == 1:
            return result(slope=loss.params(state.slope))
        if state.broken and not ours:
            raise ValueError(
                f"The optimiser diverged: the log-likelihood or its gradient is not finite at step "
                f"{history.size - 1}. Lower its learning rate."
            )
        if state.idle < patience and not state.broken:
            return result()
        if state.best[0] == np.inf:
            return result(obstacle=_obstacle(np.inf, ours, False))
        gain, before = state.best[0] - before, state.best[0]
        left, better = _outlook(goal, loss, state, data, allowed, gain, ours)
        if left < allowed:
            return result(converged=True)
        if goal.shuffle is not None or not history.room or (ours and better is None and gain < tol):
            # What no step can gain, and matters to no estimate, is rounding.
            settled = ours and history.room > 0 and left < 10 * tol
            return result(settled, obstacle=_obstacle(left, ours, goal.shuffle is not None))
        if ours:
            loss, state = goal.begin(better or loss.params(state.best[2]), state.carry)
        else:
            patience *= 2
            if history.room < patience - state.idle and np.ptp(history.values) < tol:
                return result(obstacle=_obstacle(left, ours, False))


def _outlook(
    goal: Goal, loss: Loss, state: OptimiserState, data: PyTree, tol: float, gain: float, ours: bool
) -> Outlook:
    """What is left at the best point: by its curvature, or for a large model by rougher signs."""
    model = loss.params(state.best[2])
    coordinates = Coordinates.of(model, goal.form, goal.units(model))

    def evaluate(model: PyTree) -> tuple[float, PyTree]:
        point = jax.tree.map(np.divide, goal.form.split(model)[0], loss.units)
        fresh = OptimiserState.at(point, state.opt_state, state.carry)
        limits = StepLimits(np.int32(1), float_dtype().type(0), _NEVER, np.False_)
        found = jax.device_get(goal.advance(fresh, loss, data, limits)[0])
        slope = jax.tree.map(lambda x, unit: -x * loss.size / unit, found.slope, loss.units)
        return float(found.best[0]), slope

    if 0 < coordinates.size <= _MOST_CHECKED and float_dtype() == np.float64:
        return look_ahead(evaluate, coordinates, tol, goal.alone)
    # A natural step has an information of at most about one for each step of the data.
    least = np.sum(coordinates.slope(evaluate(model)[1]) ** 2) / (2 * goal.size)
    return Outlook(max(least, gain) if ours and coordinates.size else least, None)


def _obstacle(left: float, ours: bool, minibatches: bool) -> str:
    if not np.isfinite(left):
        return "The log-likelihood has no finite curvature there: a spread may have collapsed."
    where = f"It came to rest about {left:.2g} below the maximum log-likelihood."
    if minibatches:
        return f"{where} Go on from fit.model with a lower learning rate or larger batches."
    if ours:
        return f"{where} No step gains that: the likelihood may be unbounded, or not smooth."
    return f"{where} The optimiser hardly moves: raise its learning rate."
