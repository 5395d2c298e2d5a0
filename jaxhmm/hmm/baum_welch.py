"""Baum-Welch: the E-step's sums, the M-step, and a climb that never accepts a step downhill."""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jax.tree_util import Partial
from jaxtyping import Array, Bool, Float, Int

from jaxhmm.chain import stationary_distribution
from jaxhmm.core.logspace import safe_log
from jaxhmm.core.names import holding, within
from jaxhmm.core.parameters import Probabilities
from jaxhmm.core.records import replace
from jaxhmm.hmm.covariates import move_statistics, move_step
from jaxhmm.hmm.model import HMM
from jaxhmm.hmm.priors import ImaginaryData
from jaxhmm.hmm.scores import drivers
from jaxhmm.runtime.arrays import AnyArray, float_dtype, namespace
from jaxhmm.trellis.block import Posterior
from jaxhmm.trellis.expectations import Counts, counting
from jaxhmm.trellis.problem import BLANK
from jaxhmm.trellis.seams import Yield

# Every float of a model, end to end.
Point = Float[Array, " P"]
# The steps in a row that must leave less than the tolerance to gain.
_PATIENCE = 3
# The slowest rate of convergence that is allowed for.
_SLOWEST = 0.999
# A run that is to converge turns to momentum after this many plain steps.
_PLAIN_STEPS = 50
# A move that is never made stops fading here, so that float32 can still multiply by it.
_LEAST_MOVE = 1e-19
# Momentum would soon send a fading probability to 0, from which EM cannot bring it back.
_LEAST_BOOSTED = 1e-15
# After this many refusals in a row, what is left of the fall is rounding.
_MOST_REFUSALS = 12


class Rules(eqx.Module):
    """What a climb may change, and what it maximises. `template` gives the model's structure."""

    template: HMM
    prior: ImaginaryData | None
    floor: Float[AnyArray, " D"]  # the least spread in each column
    frozen: frozenset[str] = eqx.field(static=True)
    stationary: bool = eqx.field(static=True)

    def model(self, point: Point) -> HMM:
        leaves, structure = jax.tree.flatten(self.template)
        start = 0
        for index, leaf in enumerate(leaves):
            if eqx.is_inexact_array(leaf):
                leaves[index] = point[start : (start := start + leaf.size)].reshape(leaf.shape)
        return jax.tree.unflatten(structure, leaves)


class Climb(NamedTuple):
    """The state of EM. Each step evaluates `trial`, and either makes it `best` or tries again."""

    best: Point
    image: Point  # the M-step from `best`
    trial: Point
    value: Float[Array, ""]  # of `best`, with the prior
    log_likelihood: Float[Array, ""]  # of `best`, without it
    tol: Float[Array, ""]
    boost: Bool[Array, ""]  # whether to use momentum
    run: Int[Array, ""]  # the steps since momentum was last dropped, or minus the refusals in a row
    mark: Float[Array, ""]  # the highest value so far
    gain: Float[Array, ""]  # what the last step added to that
    steps: Int[Array, ""]  # those accepted
    idle: Int[Array, ""]  # the steps in a row that left less than `tol` to gain
    converged: Bool[Array, ""]
    failed: Bool[Array, ""]  # the likelihood or the M-step is not finite
    observed: Int[Array, ""]
    visits: Float[Array, " K"]
    departures: Float[Array, " K"]
    collapsed: Bool[Array, " K"]


def begin(hmm: HMM, tol: float, boost: bool = False) -> Climb:
    """A climb from `hmm`, built on the host so that nothing compiles."""
    dtype, size = float_dtype(), hmm.num_states
    leaves = [np.asarray(x, dtype).ravel() for x in jax.tree.leaves(hmm) if eqx.is_inexact_array(x)]
    fields: dict[str, Any] = dict.fromkeys(["best", "image", "trial"], np.concatenate(leaves))
    fields |= dict.fromkeys(["value", "log_likelihood", "mark"], dtype.type(-np.inf))
    fields |= dict.fromkeys(["run", "steps", "idle", "observed"], np.int32(0))
    fields |= dict.fromkeys(["converged", "failed"], np.False_)
    fields |= dict.fromkeys(["visits", "departures"], np.zeros(size, dtype))
    fields |= {"tol": dtype.type(tol), "gain": dtype.type(np.inf)}
    fields |= {"boost": np.bool_(boost), "collapsed": np.zeros(size, bool)}
    return Climb(**fields)


def statistics(posterior: Posterior) -> Yield:
    """A block's share of the sums that Baum-Welch needs beside the counts of starts and moves."""
    scores, columns = posterior.block.model, posterior.block.columns
    y, inputs = columns["y"], columns.get("inputs")
    emission = scores.emission.statistics(y, posterior.probs, inputs)  # pyright: ignore
    observed = jnp.sum(~(jnp.isnan(y).all(0) | posterior.block.marked(BLANK)), dtype=jnp.int32)
    if not scores.varies:
        return Yield(((emission, None), observed, None), ())
    pairs = posterior.pair_probs()
    moves = move_statistics(scores, drivers(columns), pairs)
    return Yield(((emission, moves), observed, pairs.sum(-1)), ())


E_STEP = counting(statistics)


def trial_model(climb: Climb, rules: Rules) -> HMM:
    """The model whose E-step is due."""
    hmm = rules.model(climb.trial)
    if not hmm.scores.varies:
        least = jnp.where(climb.boost, _LEAST_BOOSTED, 0)
        hmm = raised(hmm, least, least)
    return tie_start(hmm) if rules.stationary else hmm


def step(climb: Climb, rules: Rules, hmm: HMM, log_likelihood: Array, sums: Counts) -> Climb:
    """Judges the `trial_model` by its E-step, and proposes the next."""
    own, observed, varying = sums.statistics
    observed = observed.astype(jnp.int32)
    pairs: Any = sums.pairs if varying is None else varying
    counts, value = sums._replace(statistics=own), log_likelihood
    if rules.prior is not None:
        counts, value = (
            jax.tree.map(jnp.add, counts, rules.prior.counts(hmm)),
            value + rules.prior(hmm),
        )
    floored = hmm.emission.with_floor(counts.statistics[0], jnp.asarray(rules.floor))
    counts = counts._replace(statistics=(floored, counts.statistics[1]))
    image = _flatten(_m_step(hmm, counts, rules))
    collapsed = hmm.emission.collapsed(counts.statistics[0])

    # Nesterov's momentum, dropped whenever it overshoots, speeds up EM's slow directions.
    run = jnp.where(climb.boost & ~collapsed.any(), jnp.maximum(climb.run, 0) + 1, 0)
    momentum = jnp.maximum(run - 1, 0) / (run + 2)
    accepted = _counted(climb, value, observed)._replace(
        best=_flatten(hmm),
        image=image,
        trial=image + momentum.astype(image.dtype) * (image - climb.image),
        log_likelihood=log_likelihood,
        run=run,
        visits=sums.first + pairs.sum(0),
        departures=pairs.sum(1),
        collapsed=collapsed,
    )
    # A plain step can fail too, if its M-step is numerical. Then it is halved.
    leapt = climb.run > 1
    retreat = jnp.where(leapt, climb.image, (climb.best + climb.trial) / 2)
    first = climb.value == -jnp.inf
    refused = climb._replace(
        trial=retreat,
        run=jnp.minimum(climb.run, 0) - 1,
        failed=first | (climb.run <= -2 * _MOST_REFUSALS),
        image=jnp.where(first, image, climb.image),
        log_likelihood=jnp.where(first, log_likelihood, climb.log_likelihood),
    )
    rounding = jnp.maximum(4 * _rounding(value, observed), climb.tol / 1000)
    # A floor may cost likelihood, and only momentum can pass beneath one.
    sound = jnp.where(collapsed.any(), ~leapt, value >= climb.value - rounding)
    sound |= climb.run <= -_MOST_REFUSALS
    sound &= jnp.isfinite(value) & jnp.isfinite(image).all()
    return jax.tree.map(Partial(jnp.where, sound), accepted, refused)


def tie_start(hmm: HMM) -> HMM:
    """`hmm`, starting from the stationary law of its transition."""
    return replace(hmm, _initial=Probabilities(stationary_distribution(hmm.transition), "initial"))


def raised(hmm: HMM, initial: Any, transition: Any) -> HMM:
    """`hmm` with no probability of its chain below the given share of the largest in its row."""
    xp = namespace(hmm)

    def lift(laws: Probabilities, least: Any) -> Array:
        return xp.maximum(laws.raw, xp.max(laws.raw, -1, keepdims=True) + xp.log(least))

    logits = lift(hmm._initial, initial), lift(baseline(hmm), transition)
    return eqx.tree_at(lambda m: (m._initial.raw, baseline(m).raw), hmm, logits)


def baseline(hmm: Any) -> Probabilities:
    """The transition, or its baseline if it depends on covariates."""
    return getattr(hmm._transition, "_baseline", hmm._transition)


def _counted(climb: Climb, value: Array, observed: Array) -> Climb:
    """Judges convergence, in nats, which mean the same in any units of the data.

    EM's gains shrink geometrically, so two of them tell what is left (Aitken's extrapolation).
    """
    gain = jnp.maximum(value - climb.mark, 0)
    rate = jnp.where(gain < _SLOWEST * climb.gain, gain / climb.gain, _SLOWEST)
    # Without momentum, gains that grow mean that EM is leaving a saddle.
    settled = (gain < climb.tol * (1 - rate)) & (climb.boost | (gain < climb.gain))
    idle = jnp.where(settled | (gain <= _rounding(value, observed)), climb.idle + 1, 0)
    return climb._replace(
        value=value,
        mark=jnp.maximum(value, climb.mark),
        gain=gain,
        steps=climb.steps + 1,
        idle=idle,
        # A slow direction hides behind faster ones, and for longer the slower they were.
        converged=(climb.tol > 0) & (idle >= _PATIENCE + climb.steps // 16),
        boost=climb.boost | ((climb.tol > 0) & (climb.steps >= _PLAIN_STEPS)),
        observed=observed,
    )


def _rounding(value: Array, observed: Array) -> Array:
    return jnp.finfo(value.dtype).eps * jnp.maximum(jnp.abs(value), observed)


def _m_step(hmm: HMM, counts: Counts, rules: Rules) -> HMM:
    own, covariates = counts.statistics
    moves: Any = hmm._transition
    if covariates is not None:
        moves = move_step(moves, covariates, within(rules.frozen, "transition"))
    elif counts.pairs is not None:
        pairs = (
            _tied_counts(moves, counts.first, counts.pairs) if rules.stationary else counts.pairs
        )
        least = jnp.minimum(moves.log_value, np.log(_LEAST_MOVE))
        moves = jax.tree.map(lambda raw: jnp.maximum(raw, least), moves.from_counts(pairs))
    emission = hmm.emission.m_step(own, within(rules.frozen, "emission"))
    initial = hmm._initial.from_counts(counts.first)
    new = replace(hmm, _initial=initial, _transition=moves, emission=emission)
    return holding(rules.frozen, hmm, new)


def _tied_counts(moves: Probabilities, first: Array, pairs: Array) -> Float[Array, "K K"]:
    """Counts of moves, corrected for the start's dependence on them.

    The start's gradient in the logits is split by sign, which keeps the counts positive. The fixed
    points are those of the exact M-step.
    """

    def start(moves: Probabilities) -> Array:
        law = stationary_distribution(moves.value)
        return jnp.sum(first * jnp.where(first > 0, safe_log(law), 0))

    pull, matrix = jnp.nan_to_num(jax.grad(start)(moves).raw), moves.value
    damped = pairs + first.sum() * matrix
    against = damped.sum(1, keepdims=True) * matrix + jnp.maximum(-pull, 0)
    return matrix * jnp.where(against > 0, (damped + jnp.maximum(pull, 0)) / against, 0)


def _flatten(hmm: HMM) -> Point:
    return ravel_pytree(eqx.filter(hmm, eqx.is_inexact_array))[0]
