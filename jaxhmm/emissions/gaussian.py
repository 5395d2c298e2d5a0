"""The arithmetic of normal vectors with missing entries, and the floors on their spread."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxhmm.core.arrays import einsum
from jaxhmm.core.densities import HALF_LOG_2PI
from jaxhmm.emissions.base import Block, PerColumn, Weights
from jaxhmm.emissions.entrywise import multiply, ratio, sum_columns

Matrices = Float[Array, "K D D"]
# A state's scale stays above this share of the data's, since the likelihood is unbounded.
_FLOOR = 1e-6
# The entries of conditional covariances that are held at once.
_WORKSPACE = 2**18


def log_density(y: Block, mean: PerColumn, cholesky: Matrices) -> Float[Array, "K T"]:
    """log N(y_t; mean, LLᵀ) of the entries that are not NaN."""
    seen, gap = _gaps(y, mean)

    def whole() -> Array:
        identity = jnp.broadcast_to(jnp.eye(len(y), dtype=y.dtype), cholesky.shape)
        white = multiply(jax.scipy.linalg.solve_triangular(cholesky, identity, lower=True), gap)
        constant = jnp.sum(jnp.log(jnp.diagonal(cholesky, axis1=1, axis2=2)) + HALF_LOG_2PI, 1)
        return jnp.where(seen[:1], -0.5 * sum_columns(white * white) - constant[:, None], 0)

    @jax.checkpoint  # pyright: ignore[reportPrivateImportUsage]
    def partial() -> Array:
        return _condition(seen, gap, cholesky, jnp.zeros_like(gap[:, 0]))[0]

    if len(y) == 1:
        return whole()
    return jax.lax.cond(jnp.all(seen == seen[:1]), whole, partial)


def completed(
    y: Block, mean: PerColumn, cholesky: Matrices, weights: Weights
) -> tuple[Weights, PerColumn, Matrices]:
    """What EM needs of vectors with holes.

    Returns the weights without the steps that are wholly missing, the expectation of y - mean given
    the seen entries, and the weighted sum of the covariances that remain.
    """
    seen, gap = _gaps(y, mean)
    weights = jnp.where(seen.any(0)[None], weights, 0)
    if len(y) == 1:
        return weights, gap, jnp.zeros_like(cholesky)
    return weights, *jax.lax.cond(
        jnp.all(seen == seen[:1]),
        lambda: (gap, jnp.zeros_like(cholesky) * weights[0, 0]),
        lambda: _condition(seen, gap, cholesky, weights)[1:],
    )


def variance_about(square: Array, shift: Array) -> Array:
    """square - shift², but not less than its rounding error, which would pass for a collapse."""
    return jnp.maximum(square - shift**2, 16 * jnp.finfo(square.dtype).eps * square)


def scale_floor(weight: Array, mean: Array, variance: Array) -> Float[Array, "*event"]:
    """The least scale allowed in each column, from every state's weight, mean and variance."""
    share = ratio(weight, jnp.sum(weight, 0, keepdims=True), 0)
    centre = jnp.sum(share * mean, 0)
    spread = jnp.sqrt(jnp.sum(share * (variance + (mean - centre[None]) ** 2), 0))
    floor = jnp.maximum(_FLOOR * spread, jnp.finfo(spread.dtype).eps * jnp.abs(centre) / 4)
    return jnp.where(floor > 1e-18, floor, _FLOOR)


def floored(covariance: Matrices, floor: Float[Array, " D"]) -> tuple[Matrices, Bool[Array, " K"]]:
    """Covariances kept from singular in scale and in correlation, and which needed it."""
    scale = jnp.sqrt(jnp.diagonal(covariance, axis1=1, axis2=2))
    kept = jnp.maximum(scale, floor[None])
    outer = kept[:, :, None] * kept[:, None]
    identity = jnp.eye(len(floor), dtype=bool)[None]
    correlation = jnp.where(identity, 1, covariance / outer)
    values, vectors = jnp.linalg.eigh(correlation)
    least = max(100 * float(jnp.finfo(scale.dtype).eps), 1e-10)
    lift = einsum("kde,ke,kfe->kdf", vectors, jnp.maximum(least - values, 0), vectors)
    low = jnp.any(scale < 2 * floor[None], 1) | (values[:, 0] < least)
    return (correlation + lift) * outer, low


def _gaps(y: Block, mean: PerColumn) -> tuple[Bool[Array, "D T"], PerColumn]:
    seen = ~jnp.isnan(y)
    y = jnp.where(seen, jnp.where(jnp.isinf(y), jnp.nan, y), 0)
    return seen, jnp.where(seen[None], y[None] - mean, 0)


def _condition(
    seen: Bool[Array, "D T"], gap: PerColumn, cholesky: Matrices, weights: Weights
) -> tuple[Float[Array, "K T"], PerColumn, Matrices]:
    """Conditions on the seen entries one at a time, for many steps at once: O(KD³) a step."""
    columns, steps = seen.shape
    covariance = einsum("kde,kfe->kdf", cholesky, cholesky)
    width = min(steps, max(_WORKSPACE // covariance.size, 8))

    def cut(x: Array) -> Array:
        x = jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, -steps % width)])
        return jnp.moveaxis(x.reshape(*x.shape[:-1], -1, width), -2, 0)

    def join(x: Array) -> Array:
        return jnp.moveaxis(x, 0, -2).reshape(*x.shape[1:-1], -1)[..., :steps]

    @jax.checkpoint  # pyright: ignore[reportPrivateImportUsage]
    def piece(parts: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        seen, gap, weights = parts

        def observe(d: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            total, expected, rest = carry
            row, surprise = rest[:, d], gap[:, d] - expected[:, d]
            variance = jnp.where(seen[None, d], row[:, d], 1)
            term = -0.5 * (surprise**2 / variance + jnp.log(variance)) - HALF_LOG_2PI
            gain = jnp.where(seen[None, None, d], row / variance[:, None], 0)
            return (
                total + jnp.where(seen[None, d], term, 0),
                expected + gain * surprise[:, None],
                rest - gain[:, :, None] * row[:, None],
            )

        zeros = jnp.zeros_like(gap)
        start = zeros[:, 0], zeros, covariance[..., None] + zeros[:, None]
        total, expected, rest = jax.lax.fori_loop(0, columns, observe, start)
        rest = jnp.where((seen[:, None] | seen[None])[None], 0, rest)
        return total, jnp.where(seen[None], gap, expected), einsum("kdet,kt->kde", rest, weights)

    total, expected, rest = jax.lax.map(piece, (cut(seen), cut(gap), cut(weights)))
    return join(total), join(expected), rest.sum(0)
