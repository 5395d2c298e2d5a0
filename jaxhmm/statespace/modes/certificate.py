"""A proved bound on the distance from any path to the MAP path, rounding included.

With e the error, g the gradient and H the Hessian averaged along e, g = He and H ⪰ J + λ_y ⪰ λ.
Split g·e = Σ v_t·(e_t - A e_{t-1}) + r·e. Cauchy-Schwarz then gives

    |e| ≤ (√(Σ v_tᵀ Σ v_t) + |r| / √λ) / √λ.

With v = 0 this is |g| / λ. With v_t = g_t + Aᵀ v_{t+1} along each core, r is v at the core's first
row and zero elsewhere, and the bound is about √(gᵀJ⁻¹g / λ). The smaller of the two is taken.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxhmm.statespace.algebra.lanes import accumulate
from jaxhmm.statespace.algebra.matrices import (
    Matrix,
    Path,
    apply,
    earlier,
    full,
    later,
    product,
    where_rows,
)
from jaxhmm.statespace.dynamics.prior import PathPrior
from jaxhmm.statespace.energy.window import WindowEnergy
from jaxhmm.statespace.observations import AbstractObservation
from jaxhmm.statespace.parameters import FOREVER


class CertificateSums(NamedTuple):
    """Sums of squares over a core, for each coordinate, and which channels have gaps.

    Attributes:
        gradient, whitened, remainder: of g, Σ^½ v and r.
        path, innovation, force, initial, observed: of the terms that round: x, w, Q w, the first
            rows with their mean, and what the observations add up.
    """

    gradient: Float[Array, " d"]
    whitened: Float[Array, " d"]
    remainder: Float[Array, " d"]
    path: Float[Array, " d"]
    innovation: Float[Array, " d"]
    force: Float[Array, " d"]
    initial: Float[Array, " d"]
    observed: Float[Array, " d"]
    missing: Float[Array, " N"]


def certificate_sums(
    window: WindowEnergy, x: Path, args: None, index: Array
) -> tuple[None, CertificateSums]:
    """One window's part. The window has an overlap of one row, and frozen neighbours."""
    # A seam leaves opposite gradients in two rows, which cancel in v if one window has both.
    core = window.free & (earlier(window.core) | (window.times == 0) & window.core)
    parts = window.prior.gaussian_parts
    assert parts is not None
    transition, noise, start = parts

    def squares(values: Path, rows: Array = core) -> Float[Array, " d"]:
        return jnp.sum(where_rows(rows, values**2), 0)

    def backward(v: Array, followed: Array, gradient: Array) -> Array:
        return gradient + followed * apply(transition.T, v)

    gradient, inner = window.gradient(x), window.linked & core & earlier(core)
    v = accumulate(
        backward, later(inner).astype(x.dtype), gradient, plan=window.shared.plan, reverse=True
    )
    w = where_rows(window.linked, window.innovations(x))
    initial = jnp.abs(x) if start.mean is None else jnp.abs(x) + jnp.abs(start.mean)[None]
    missing = jnp.isnan(window.data.y) if window.observation.quadratic else jnp.ones((1, 1), bool)
    return None, CertificateSums(
        squares(gradient),
        squares(apply(noise.factor.T, v), inner),
        squares(v, core & ~inner),
        squares(x),
        squares(w),
        squares(where_rows(window.linked, noise.gradient(window.innovations(x)))),
        squares(initial, core & ~window.linked),
        squares(window.observation.rounding(x, window.data)),
        jnp.max(where_rows(core, missing.astype(x.dtype)), 0),
    )


def error_bounds(
    prior: PathPrior, observation: AbstractObservation, sums: CertificateSums, longest: Array
) -> tuple[Float[Array, ""], Float[Array, ""]]:
    """The bound on the Euclidean distance, for sequences of at most `longest` steps.

    A second figure takes the computed gradient for the true one, as Newton's step does. It
    proves nothing, but it is above that step, which it spares the search.
    """
    parts = prior.gaussian_parts
    assert parts is not None
    transition, noise, start = jnp.abs(parts[0]), parts[1], parts[2]
    convexity = prior_convexity(prior, longest), observation.least_curvature(sums.missing == 0)
    gradient, whitened, remainder, x, w, force, initial, observed = (
        jnp.sqrt(squares) for squares in sums[:-1]
    )
    # Rounding in an innovation, or in the force Q w that it exerts, enters like v, and the rest
    # like r. Each is at most a few ε times the sizes of the terms that are added, and by
    # Minkowski's inequality the sizes may be added after their sums over time.
    innovations = apply(jnp.abs(noise.whitener), x + apply(transition, x))
    innovations += apply(product(jnp.abs(noise.factor).T, _size(noise.whitener)), w)
    other = (force + apply(transition.T, force)) / 2 + apply(_size(start.whitener), initial)
    norms = (gradient, whitened, remainder, innovations, other + observed, x)
    stiffness = apply(_size(noise.whitener), jnp.ones(prior.dim))
    eps = jnp.finfo(stiffness.dtype).eps
    if not (prior.separable and observation.separable):
        convexity, norms = jax.tree.map(jnp.min, convexity), jax.tree.map(jnp.linalg.norm, norms)
        # Sums of d products round by more than single ones.
        stiffness, eps = jnp.max(stiffness), eps * max(prior.dim**0.5 / 2, 1)
    root = jnp.sqrt(convexity[0] + convexity[1])
    gradient, whitened, remainder, innovations, other, path = norms
    computed = jnp.fmin(gradient / root, whitened + remainder / root)
    rounding = eps * (2 * innovations + 4 * other / root)
    # λ and v are rounded too, relatively by about ε √κ.
    margin = (1.01 + 16 * eps * jnp.sqrt(stiffness) / root) / root

    def total(bounds: Array) -> Array:
        return jnp.where(jnp.all(root > 0), jnp.sqrt(jnp.sum(bounds**2)), jnp.inf)

    return total(margin * (computed + rounding)), total(margin * computed + eps * path)


def prior_convexity(prior: PathPrior, longest: Array) -> Float[Array, " #d"]:
    """A lower bound on the eigenvalues of J, within a tenth of the best for a long AR(1).

    A path is the convolution of its whitened noise with A^j Σ^½, plus the start's share. The lags
    from k to 2k - 1 have a norm of at most √(k ‖Σ_j A^j Σ A^jᵀ‖), and doubling k covers them all.
    """
    parts = prior.gaussian_parts
    assert parts is not None
    if prior.starts_flat:
        return jnp.zeros(1)
    power, gram, initial = parts[0], parts[1].covariance, parts[2].covariance
    if not prior.separable:
        power, gram, initial = full(power), full(gram), full(initial)
    norm = jnp.abs if prior.separable else lambda matrix: jnp.linalg.eigvalsh(matrix)[-1]
    # A stationary start is the sum of all the noise before it.
    horizon = FOREVER if prior.starts_stationary else longest

    def double(sums: tuple) -> tuple:
        lags, power, gram, initial, gain = sums
        further = product(power, gram, power.T)
        initial += product(power, initial, power.T)
        gain += jnp.sqrt(lags * norm(further))
        return 2 * lags, product(power, power), gram + further, initial, gain

    def matters(sums: tuple) -> Array:
        return (sums[0] < horizon) & (jnp.max(jnp.abs(sums[1])) > 1e-5 / prior.dim)

    first = (1.0, power, gram, initial, jnp.sqrt(norm(gram)))
    *_, initial, gain = jax.lax.while_loop(matters, double, first)
    share = 0 if prior.starts_stationary else initial if prior.separable else jnp.trace(initial)
    return 1 / (gain**2 + share)


def _size(whitener: Matrix) -> Matrix:
    """A precision matrix without any cancellation."""
    return product(jnp.abs(whitener).T, jnp.abs(whitener))
