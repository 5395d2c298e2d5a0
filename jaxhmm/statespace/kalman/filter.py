"""Kalman's filter in square roots, one channel at a time, with an exact flat start.

The state is mean + factor · (standard normal) + flat · (flat). A channel that sees a flat direction
fixes it, and adds its own noise to the factor (Koopman, 1997). Other families are replaced at each
step by the parabola at that step's mode.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxhmm.core.densities import HALF_LOG_2PI
from jaxhmm.core.linalg import einsum
from jaxhmm.statespace.algebra.roots import is_rounding, safe_sqrt, triangular
from jaxhmm.statespace.energy.window import Shared, WindowEnergy
from jaxhmm.statespace.kalman.system import System
from jaxhmm.statespace.observations import AbstractLinked, Data
from jaxhmm.statespace.observations.linked import Parabola

Loading = Float[Array, "N d"]
# Newton's step moves no predictor by more than this, over which a count's curvature holds.
_LONGEST_STEP, _MOST_STEPS = 1.5, 200
# The standard deviation of a vague start, on the scale of the predictors.
_VAGUE = 10


class Belief(NamedTuple):
    """A normal law that may be flat in the directions that the columns of `flat` span."""

    mean: Float[Array, "*B d"]
    factor: Float[Array, "*B d _"]
    flat: Float[Array, "*B d d"] | None


class Steps(NamedTuple):
    """The filter of each step, its term of the log-likelihood, and its channels' forecast."""

    filtered: Belief
    terms: Float[Array, " T"]
    predictors: Float[Array, "T N"]
    variances: Float[Array, "T N"]


def run(
    window: WindowEnergy, trial: Int[Array, " T"], earlier: Belief, started: Bool[Array, " B"]
) -> Steps:
    """Each `trial` that has `started` goes on from its `earlier` filter."""
    system = System.of(window.shared)
    start, flat = Belief(system.mean, system.start, None), system.flat[None]
    if keeps_flat(window.shared):
        start = Belief(system.mean, system.start * ~flat, system.start * flat)
    elif flat.any():
        loading = system.family.loading
        sizes = jnp.max(abs(jnp.ones_like(system.start) if loading is None else loading), 0)
        sizes = jnp.where(sizes > 0, sizes, jnp.max(sizes))[None]
        start = start._replace(factor=system.start * jnp.where(flat, _VAGUE / sizes, 1))
    start = start._replace(factor=jnp.hstack([start.factor, 0 * start.factor]))

    def step(belief: Belief, t: Array) -> tuple[Belief, Steps]:
        def own(x: Array) -> Array:
            return x[t][None] if len(x) > 1 else x

        linked, row = window.linked[t], jax.tree.map(own, window.data)
        belief = jax.tree.map(lambda a, b: jnp.where(linked, a, b[trial[t]]), belief, earlier)
        ahead, goes_on = _predicted(system, belief), linked | started[trial[t]]
        ahead = jax.tree.map(lambda a, b: jnp.where(goes_on, a, b), ahead, start)
        loading = system.family.loadings(row, len(system.mean))[0]
        belief, term = _at_mode(system.family, loading, ahead, row)
        belief = belief._replace(factor=triangular(belief.factor.T, 0).T)
        variances = jnp.sum(einsum("nd,dk->nk", loading, ahead.factor) ** 2, 1)
        if ahead.flat is not None:
            variances = jnp.where(_product(loading, ahead.flat).any(1), jnp.inf, variances)
        return belief, Steps(
            belief, term, system.family.predictor(ahead.mean[None], row)[0], variances
        )

    return jax.lax.scan(step, jax.tree.map(lambda x: x[0], earlier), jnp.arange(len(trial)))[1]


def keeps_flat(shared: Shared) -> bool:
    """A first count of zero would have no mode, so counts take a vague start for a flat one."""
    return shared.prior.starts_flat and shared.quadratic


def covariances(belief: Belief) -> Float[Array, "T d d"]:
    """They are infinite for states that the data has not yet fixed."""
    finite = einsum("tik,tjk->tij", belief.factor, belief.factor)
    if belief.flat is None:
        return finite
    signs = jnp.sign(jax.vmap(lambda flat: _product(flat, flat.T))(belief.flat))
    return jnp.where(signs == 0, finite, jnp.where(signs > 0, jnp.inf, -jnp.inf))


def _predicted(system: System, belief: Belief) -> Belief:
    moved = einsum("ij,jk->ik", system.transition, belief.factor)
    return Belief(
        einsum("ij,j->i", system.transition, belief.mean),
        jnp.hstack([moved, system.noise]),
        None if belief.flat is None else _product(system.transition, belief.flat),
    )


def _at_mode(
    family: AbstractLinked, loading: Loading, ahead: Belief, row: Data
) -> tuple[Belief, Float[Array, ""]]:
    def update(
        family: AbstractLinked, loading: Loading, ahead: Belief, row: Data, x: Array
    ) -> tuple[Belief, Array]:
        return _updated(loading, ahead, family.parabola(x[None], row))

    if family.quadratic:
        return update(family, loading, ahead, row, ahead.mean)
    fixed = jax.lax.stop_gradient((family, loading, ahead, row))
    seen, tol = ~jnp.isnan(row.y[0]), jnp.finfo(row.y.dtype).eps ** 0.5

    def newton(state: tuple) -> tuple:
        x, _, count = state
        change = update(*fixed, x)[0].mean - x
        size = jnp.max(abs(einsum("nd,d->n", fixed[1], change)) * seen)
        return x + change / jnp.maximum(size / _LONGEST_STEP, 1), size, count + 1

    def unsettled(state: tuple) -> Array:
        return (state[1] > tol) & (state[2] < _MOST_STEPS)

    mode = jax.lax.while_loop(unsettled, newton, (fixed[2].mean, jnp.ones_like(tol), 0))[0]
    # A step from the mode stays there, and has the mode's derivative.
    return update(family, loading, ahead, row, update(family, loading, ahead, row, mode)[0].mean)


def _updated(
    loading: Loading, ahead: Belief, parabola: Parabola
) -> tuple[Belief, Float[Array, ""]]:
    """The belief times the parabolas' likelihood, and the logarithm of its integral."""
    width, channels = ahead.factor.shape[1], len(loading)

    def absorb(belief: Belief, channel: tuple) -> tuple[Belief, Array]:
        (mean, factor, flat), (index, z, (centre, energy, slope, weight)) = belief, channel
        spread, miss = einsum("d,dk->k", z, factor), einsum("d,d->", z, mean) - centre
        variance = jnp.sum(spread**2)
        growth = 1 + weight * variance
        gain = einsum("dk,k->d", factor, spread) / growth
        term = (slope**2 * variance / 2 - slope * miss - weight * miss**2 / 2) / growth
        term -= jnp.log1p(weight * variance) / 2
        if flat is not None:
            unknown = _product(z[None], flat)[0]
            fixes = unknown.any() & (weight > 0)
            size, precision = (jnp.where(fixes, x, 1) for x in (jnp.sum(unknown**2), weight))
            direction = jnp.where(fixes, einsum("dk,k->d", flat, unknown) / size, 0)
            gain = jnp.where(fixes, direction / precision, gain)
            first = (slope**2 / precision - jnp.log(precision) - jnp.log(size)) / 2 + HALF_LOG_2PI
            term = jnp.where(fixes, first, term)
            flat = jnp.where(fixes, _without(flat, jnp.where(fixes, unknown, 1)), flat)
        # Joseph's form: the error that is left, beside the share of the channel's noise.
        factor = (
            (factor - jnp.outer(weight * gain, spread)).at[:, index].set(safe_sqrt(weight) * gain)
        )
        return Belief(mean - gain * (slope + weight * miss), factor, flat), term - energy

    start = ahead._replace(factor=jnp.pad(ahead.factor, ((0, 0), (0, channels))))
    each = width + jnp.arange(channels), loading, tuple(part[0] for part in parabola)
    belief, terms = jax.lax.scan(absorb, start, each)
    return belief, jnp.sum(terms)


def _without(flat: Float[Array, "d d"], blend: Float[Array, " d"]) -> Float[Array, "d d"]:
    """The flat directions but for one `blend` of them.

    A reflection turns that into one column, which is dropped. So the rank falls by exactly one.
    """
    pivot = jnp.arange(len(blend)) == jnp.argmax(abs(blend))
    normal = blend + pivot * jnp.sign(blend) * jnp.linalg.norm(blend)
    change = jnp.outer(_product(flat, normal[:, None]), 2 * normal / jnp.sum(normal**2))
    return _cleaned(flat - change, abs(flat) + abs(change)) * ~pivot[None]


def _product(a: Float[Array, "i k"], b: Float[Array, "k j"]) -> Float[Array, "i j"]:
    return _cleaned(einsum("ik,kj->ij", a, b), einsum("ik,kj->ij", abs(a), abs(b)))


def _cleaned(value: Array, terms: Array) -> Array:
    """A direction that has been fixed must leave exact zeros, though they may move."""
    return value - jax.lax.stop_gradient(jnp.where(is_rounding(value, terms), value, 0))
