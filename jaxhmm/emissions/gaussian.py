"""The arithmetic of normal vectors with missing entries, and the floors on their spread."""

import functools
from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxhmm.core.densities import HALF_LOG_2PI
from jaxhmm.core.linalg import einsum
from jaxhmm.emissions.base import Block, PerColumn, Weights
from jaxhmm.emissions.entrywise import (
    SMALL_BLOCK,
    count_seen,
    multiply,
    over_time,
    sum_columns,
    under_ones,
    weighted_sum,
)
from jaxhmm.runtime.arrays import AnyArray, is_traced, namespace
from jaxhmm.runtime.devices import sample_rows

Result = TypeVar("Result")
Matrices = Float[Array, "K D D"]
# A spread of fewer than so many units of rounding is none at all.
_ROUNDINGS = 64
# Up to this many columns, the triangular solve is written out, and fuses into one loop.
_FEW_COLUMNS = 4
# The entries of conditional covariances that are held at once.
_WORKSPACE = 2**18


def log_density(y: Block, mean: PerColumn, cholesky: Matrices) -> Float[Array, "K T"]:
    """log N(y_t; mean, LLᵀ) of the entries that are not NaN."""
    seen, y = _observed(y)

    def whole() -> Array:
        constant = jnp.sum(jnp.log(diagonals(cholesky)) + HALF_LOG_2PI, 1, keepdims=True)
        squares = _mahalanobis(y, mean, cholesky)
        return jnp.where(seen[:1], -0.5 * squares - constant, 0)

    @jax.checkpoint
    def partial() -> Array:
        gap = y[None] - mean
        return _condition(seen, gap, cholesky, jnp.zeros_like(gap[:, 0]))[0]

    return _by_pattern(seen, whole, partial)


def sums(
    y: Block, mean: PerColumn, cholesky: Matrices, weights: Weights, beside: Array | None = None
) -> tuple[Float[Array, " K"], Float[Array, "K E"], Float[Array, "K E E"]]:
    """The weighted powers 0, 1 and 2 of y - mean, stacked on `beside`, given the seen entries."""
    seen, y = _observed(y)
    weights = jnp.where(count_seen(seen) > 0, weights, 0)

    def filled() -> tuple[PerColumn, Matrices]:
        return _condition(seen, y[None] - mean, cholesky, weights)[1:]

    def powers(gap: PerColumn, rest: Matrices) -> tuple[Array, Array]:
        both = gap if beside is None else jnp.concatenate([gap, beside], 1)
        second = einsum("kdt,ket->kde", weights[:, None] * both, both)
        margin = (0, both.shape[1] - len(y))
        return weighted_sum(weights, both), second + jnp.pad(rest, ((0, 0), margin, margin))

    def about_centre() -> tuple[Array, Array]:
        # With one factor shared, this is one product. The other keeps it from cancelling much.
        centre = common_centre(mean, diagonals(cholesky)[..., None])
        weighted = (weights[:, None] * (y[None] - mean)).reshape(-1, y.shape[1])
        both = einsum("ft,et->fe", weighted, under_ones(y - centre[0]))
        both = both.reshape(len(weights), len(y), -1)
        second = both[..., 1:] - both[..., :1] * (mean - centre).mT
        return both[..., 0], (second + second.mT) / 2

    if beside is None and len(weights) * y.size > SMALL_BLOCK:
        return over_time(weights), *_by_pattern(seen, about_centre, lambda: powers(*filled()))
    gap, rest = _by_pattern(seen, lambda: (y[None] - mean, jnp.zeros_like(cholesky)), filled)
    return over_time(weights), *powers(gap, rest)


def common_centre(mean: Float[Array, "K D 1"], scale: Array) -> Float[Array, "1 D 1"]:
    """A point near the means, and nearest to those of the narrowest states."""
    share = jnp.min(scale, 0, keepdims=True) / scale
    centre = jnp.sum(share * mean, 0, keepdims=True) / jnp.sum(share, 0, keepdims=True)
    return jax.lax.stop_gradient(centre)


def less(square: Array, part: Array) -> Array:
    """square - part, but not below its rounding error, which would pass for a collapse."""
    return jnp.maximum(square - part, 16 * jnp.finfo(square.dtype).eps * jnp.abs(square))


def resolution_floor(y: Float[AnyArray, "N D"]) -> Float[AnyArray, " D"]:
    """For each column, a spread so far below the gaps between values that it fits only one."""
    xp = namespace(y)
    # XLA is slow to sort, so traced values are compared only with their neighbours.
    sample = y if is_traced(y) else np.sort(sample_rows(y, 4096), 0)
    with np.errstate(invalid="ignore"):
        gaps = abs(xp.diff(sample, axis=0))
    least = xp.min(gaps, 0, initial=np.inf, where=gaps > 0)
    size = xp.max(abs(sample), 0, initial=0, where=~xp.isnan(sample))
    return 1e-6 * xp.where(least < np.inf, least, xp.where((size > 0) & (size < np.inf), size, 1))


def scale_floor(floor: Float[AnyArray, " D"], size: Float[Array, "K *event"]) -> Array:
    """The least scale allowed: the data's `floor`, or the rounding of values of this `size`."""
    limits = jnp.finfo(size.dtype)
    floor = jnp.maximum(floor, limits.tiny**0.5 / limits.eps**0.25).reshape(1, *size.shape[1:])
    return jnp.maximum(floor, _ROUNDINGS * limits.eps * jnp.abs(size))


def floored_dispersion(dispersion: Array, size: Array) -> tuple[Array, Bool[Array, "..."]]:
    """A variance with no units, kept above its floor, and whether it has collapsed.

    It is a difference of terms of this `size`, and is also kept above their rounding error.
    """
    least = 1e-8 if dispersion.dtype == jnp.float32 else 1e-22
    rounding = 16 * jnp.finfo(dispersion.dtype).eps * size
    dispersion = jnp.maximum(dispersion, jnp.maximum(rounding, least / 2))
    return dispersion, dispersion < least


def floored(covariance: Matrices, floor: Float[Array, "K D"]) -> tuple[Matrices, Bool[Array, " K"]]:
    """Covariances kept from singular in scale and in correlation, and which needed it."""
    scale = jnp.sqrt(diagonals(covariance))
    kept = jnp.maximum(scale, floor)
    outer = kept[:, :, None] * kept[:, None]
    identity = jnp.eye(scale.shape[1], dtype=bool)[None]
    correlation = jnp.where(identity, 1, covariance / outer)
    values, vectors = jnp.linalg.eigh(correlation)
    least = max(100 * float(jnp.finfo(scale.dtype).eps), 1e-12)
    lift = einsum("kde,ke,kfe->kdf", vectors, jnp.maximum(least - values, 0), vectors)
    low = jnp.any(scale < 2 * floor, 1) | (values[:, 0] < least)
    return (correlation + lift) * outer, low


def diagonals(matrices: Matrices) -> Float[Array, "K D"]:
    """As a strided slice, which fuses. `jnp.diagonal` is a gather, with kernels of its own."""
    flat = matrices.reshape(len(matrices), -1)
    return jax.lax.slice_in_dim(flat, 0, None, matrices.shape[1] + 1, axis=1)


def _mahalanobis(y: Block, mean: PerColumn, cholesky: Matrices) -> Float[Array, "K T"]:
    """|L⁻¹(y_t - mean)|²."""
    scales = diagonals(cholesky)[..., None]
    if len(y) <= _FEW_COLUMNS:
        gap, factor, inverse = y[None] - mean, cholesky[..., None], 1 / scales
        white = []
        for d in range(len(y)):
            rest = gap[:, d]
            for e, earlier in enumerate(white):
                rest -= factor[:, d, e] * earlier
            white.append(rest * inverse[:, d])
        return functools.reduce(jnp.add, [z * z for z in white])
    identity = jnp.broadcast_to(jnp.eye(len(y), dtype=y.dtype), cholesky.shape)
    inverse = jax.scipy.linalg.solve_triangular(cholesky, identity, lower=True)
    if mean.shape[2] > 1:
        return sum_columns(multiply(inverse, y[None] - mean) ** 2)
    # One product whitens the data for every state, with a row of ones for the means.
    centre = common_centre(mean, scales)
    affine = jnp.concatenate([-einsum("kde,ket->kdt", inverse, mean - centre), inverse], 2)
    white = einsum("dke,et->dkt", affine.swapaxes(0, 1), under_ones(y - centre[0]))
    return sum_columns(white * white, axis=0)


def _observed(y: Block) -> tuple[Bool[Array, "D T"], Block]:
    """Which entries are seen, and y with 0 for the others and NaN for the invalid."""
    seen = ~jnp.isnan(y)
    return seen, jnp.where(seen, jnp.where(jnp.isinf(y), jnp.nan, y), 0)


def _by_pattern(
    seen: Bool[Array, "D T"], whole: Callable[[], Result], partial: Callable[[], Result]
) -> Result:
    """`whole()` if each step is wholly seen or wholly missing, and otherwise `partial()`."""
    if len(seen) == 1:
        return whole()
    count = count_seen(seen)[0]
    return jax.lax.cond(einsum("t,t->", count, len(seen) - count) > 0, partial, whole)


def _condition(
    seen: Bool[Array, "D T"], gap: PerColumn, cholesky: Matrices, weights: Weights
) -> tuple[Float[Array, "K T"], PerColumn, Matrices]:
    """Conditions on the seen entries one at a time, for many steps at once: O(KD³) a step.

    Returns their log-density, `gap` with expectations in its holes, and the weighted sum of the
    covariances that remain.
    """
    columns, steps = seen.shape
    covariance = einsum("kde,kfe->kdf", cholesky, cholesky)
    width = min(steps, max(_WORKSPACE // covariance.size, 8))

    def cut(x: Array) -> Array:
        x = jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, -steps % width)])
        return jnp.moveaxis(x.reshape(*x.shape[:-1], -1, width), -2, 0)

    def join(x: Array) -> Array:
        return jnp.moveaxis(x, 0, -2).reshape(*x.shape[1:-1], -1)[..., :steps]

    @jax.checkpoint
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
