"""Baum-Welch: the M-step, and an iteration that never accepts a step downhill."""

from types import ModuleType
from typing import NamedTuple, cast

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from jaxhmm.chain import stationary_distribution
from jaxhmm.core.flat import ravel, unravel
from jaxhmm.core.names import holding, within
from jaxhmm.core.records import replace
from jaxhmm.hmm.e_step import Counts
from jaxhmm.hmm.generalised import NewtonStep
from jaxhmm.hmm.initial import fixed
from jaxhmm.hmm.model import HMM
from jaxhmm.hmm.priors import ImaginaryData

# Every float of a model, end to end.
Point = Float[Array, " P"]
# The steps in a row that must leave less than the tolerance to gain.
_PATIENCE = 3
# The slowest rate of convergence that is allowed for.
_SLOWEST = 0.999
# A run that is to converge turns to momentum after this many plain steps.
_PLAIN_STEPS = 50
# Momentum would soon send a fading probability to 0, from which EM cannot bring it back.
_LEAST_ACCELERATED = 1e-15
# After this many rejections in a row, what is left of the fall is rounding.
_MOST_REJECTIONS = 12


class EMProblem(eqx.Module):
    """What EM may change, and what it maximises. `template` gives the model's structure."""

    template: HMM
    prior: ImaginaryData | None
    floor: Float[Array, " D"]  # the least spread in each column
    observed: Float[ArrayLike, ""]  # the steps at which something was seen
    frozen: frozenset[str] = eqx.field(static=True)
    stationary: bool = eqx.field(static=True)
    newton: NewtonStep | None

    def model(self, point: Float[Array | np.ndarray, " P"]) -> HMM:
        floats, rest = eqx.partition(self.template, eqx.is_inexact_array)
        return eqx.combine(unravel(point, floats), rest)


class EMState(NamedTuple):
    """Each step evaluates `trial`, and either makes it `best` or tries again."""

    best: Point
    update: Point  # the M-step from `best`
    trial: Point
    value: Float[Array, ""]  # of `best`, with the prior
    log_likelihood: Float[Array, ""]  # of `best`, without it
    tol: Float[Array, ""]
    accelerated: Bool[Array, ""]  # whether to use momentum
    streak: Int[Array, ""]  # the steps since momentum was dropped, or minus the rejections in a row
    highest: Float[Array, ""]  # value so far
    gain: Float[Array, ""]  # what the last step added to that
    steps: Int[Array, ""]  # those accepted
    idle: Int[Array, ""]  # the steps in a row that left less than `tol` to gain
    converged: Bool[Array, ""]
    failed: Bool[Array, ""]  # the likelihood or the M-step is not finite
    visits: Float[Array, " K"]
    departures: Float[Array, " K"]
    collapsed: Bool[Array, " K"]


def init(
    hmm: HMM, tol: float, dtype: np.dtype, accelerated: bool = False, xp: ModuleType = np
) -> EMState:
    """The state at `hmm`. With NumPy as `xp`, this compiles nothing."""
    point = ravel(eqx.filter(hmm, eqx.is_inexact_array), dtype, xp)
    fields: dict = dict.fromkeys(["best", "update", "trial"], point)
    fields |= dict.fromkeys(["value", "log_likelihood", "highest"], dtype.type(-np.inf))
    fields |= dict.fromkeys(["streak", "steps", "idle"], np.int32(0))
    fields |= dict.fromkeys(["converged", "failed"], np.False_)
    fields |= dict.fromkeys(["visits", "departures"], np.zeros(hmm.num_states, dtype))
    fields |= {"tol": dtype.type(tol), "gain": dtype.type(np.inf)}
    fields |= {"accelerated": np.bool_(accelerated), "collapsed": np.zeros(hmm.num_states, bool)}
    return EMState(**fields)


def trial_model(state: EMState, problem: EMProblem) -> HMM:
    """The model whose E-step is due."""
    hmm = problem.model(state.trial)
    if not hmm._transition._varies:
        least = jnp.where(state.accelerated, np.log(_LEAST_ACCELERATED), -jnp.inf)

        def floor(x: Array) -> Array:
            return jnp.maximum(x, jnp.max(x, -1, keepdims=True) + least)

        hmm = holding(problem.frozen, hmm, hmm._map_logits(floor, floor))
    hmm = hmm if problem.newton is None else problem.newton.restriction(hmm)
    return tie_start(hmm) if problem.stationary else hmm


def step(
    state: EMState, problem: EMProblem, hmm: HMM, log_likelihood: Float[Array, ""], counts: Counts
) -> EMState:
    """Judges the `trial_model` by its E-step, and proposes the next."""
    value, prior = log_likelihood, problem.prior
    if prior is not None:
        newton = problem.newton and problem.newton.derivatives(hmm, prior, jnp.ones_like(value))
        imagined = prior.counts(hmm)._replace(newton=newton)
        value, counts = value + prior(hmm), jax.tree.map(jnp.add, counts, imagined)
    counts = counts._replace(emission=hmm.emission.with_floor(counts.emission, problem.floor))
    update = _flatten(m_step(hmm, counts, problem), value.dtype)
    collapsed = hmm.emission.collapsed(counts.emission)
    rounding = jnp.finfo(value.dtype).eps * jnp.maximum(jnp.abs(value), problem.observed)

    # Nesterov's momentum, dropped whenever it overshoots, speeds up EM's slow directions.
    streak = jnp.where(state.accelerated & ~collapsed.any(), jnp.maximum(state.streak, 0) + 1, 0)
    momentum = jnp.maximum(streak - 1, 0) / (streak + 2)
    accepted = _judge_convergence(state, value, rounding)._replace(
        best=_flatten(hmm, value.dtype),
        update=update,
        trial=update + momentum.astype(update.dtype) * (update - state.update),
        log_likelihood=log_likelihood,
        streak=streak,
        visits=counts.visits,
        departures=counts.departures,
        collapsed=collapsed,
    )

    # A plain step can fail too, if its M-step is numerical. Then it is halved.
    extrapolated, first = state.streak > 1, state.value == -jnp.inf
    rejected = state._replace(
        trial=jnp.where(extrapolated, state.update, (state.best + state.trial) / 2),
        streak=jnp.minimum(state.streak, 0) - 1,
        failed=first | (state.streak <= -2 * _MOST_REJECTIONS),
        update=jnp.where(first, update, state.update),
        log_likelihood=jnp.where(first, log_likelihood, state.log_likelihood),
    )
    slack = jnp.maximum(4 * rounding, state.tol / 1000)
    # A floor may cost likelihood, and only momentum can pass beneath one.
    accept = jnp.where(collapsed.any(), ~extrapolated, value >= state.value - slack)
    accept |= state.streak <= -_MOST_REJECTIONS
    accept &= jnp.isfinite(value) & jnp.isfinite(update).all()
    return jax.tree.map(lambda new, old: jnp.where(accept, new, old), accepted, rejected)


def m_step(hmm: HMM, counts: Counts, problem: EMProblem) -> HMM:
    transition, statistics, frozen = hmm._transition, counts.transition, problem.frozen
    frozen = frozen if problem.newton is None else frozen | problem.newton.names
    if problem.stationary:
        statistics = transition._tied_to_start(statistics, counts.first)
    new = replace(
        hmm,
        _initial=hmm._initial._from_counts(counts.first),
        _transition=transition.m_step(statistics, within(frozen, "transition")),
        emission=hmm.emission.m_step(counts.emission, within(frozen, "emission")),
    )
    new = holding(frozen, hmm, new)
    return new if problem.newton is None else problem.newton(new, counts.newton)


def tie_start(hmm: HMM) -> HMM:
    """`hmm`, starting from the stationary law of its transition."""
    return replace(hmm, _initial=fixed(stationary_distribution(cast(Array, hmm.transition))))


def _judge_convergence(state: EMState, value: Array, rounding: Array) -> EMState:
    """It is judged in nats, which mean the same in any units of the data.

    EM's gains shrink geometrically, so two of them tell what is left (Aitken's extrapolation).
    """
    gain = jnp.maximum(value - state.highest, 0)
    rate = jnp.where(gain < _SLOWEST * state.gain, gain / state.gain, _SLOWEST)
    # Without momentum, gains that grow mean that EM is leaving a saddle.
    settled = (gain < state.tol * (1 - rate)) & (state.accelerated | (gain < state.gain))
    idle = jnp.where(settled | (gain <= rounding), state.idle + 1, 0)
    return state._replace(
        value=value,
        highest=jnp.maximum(value, state.highest),
        gain=gain,
        steps=state.steps + 1,
        idle=idle,
        # A slow direction hides behind faster ones, and for longer the slower they were.
        converged=(state.tol > 0) & (idle >= _PATIENCE + (state.steps >> 4)),
        accelerated=state.accelerated | ((state.tol > 0) & (state.steps >= _PLAIN_STEPS)),
    )


def _flatten(hmm: HMM, dtype: np.dtype) -> Point:
    return ravel(eqx.filter(hmm, eqx.is_inexact_array), dtype)
