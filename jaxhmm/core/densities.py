"""Entrywise log-densities, with all their constants. Arguments broadcast as in NumPy.

The textbook formulas for counts subtract terms of size y log y, which leaves nothing of the answer
in float32 when y is large. These follow Loader (2000), "Fast and accurate computation of binomial
probabilities": the best possible fit to y, less a deviance, each computed without cancellation.

No function checks or masks its data. Counts are constants: they have no derivative.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float

from jaxhmm.core.logspace import safe_log

HALF_LOG_2PI = 0.5 * math.log(2 * math.pi)
# From here on, these terms of Stirling's series are exact in float64.
_LARGE = 8
_STIRLING = (1 / 12, -1 / 360, 1 / 1260, -1 / 1680, 1 / 1188, -691 / 360360, 1 / 156)


def normal(y: ArrayLike, mean: ArrayLike, scale: ArrayLike) -> Float[Array, "..."]:
    """log N(y; mean, scale²)."""
    y, mean, scale = _align(y, mean, scale)
    return -0.5 * ((y - mean) * (1 / scale)) ** 2 - (jnp.log(scale) + HALF_LOG_2PI)


def poisson(y: ArrayLike, rate: ArrayLike) -> Float[Array, "..."]:
    """log(rate^y e^-rate / y!). The rate may be 0."""
    y, rate = _align(y, rate)
    return _peak_at_count(y) - deviance(y, rate, safe_log(rate))


def poisson_log(y: ArrayLike, log_rate: ArrayLike) -> Float[Array, "..."]:
    """`poisson` at the rate exp(log_rate)."""
    return _poisson_log(*_align(y, log_rate))


def bernoulli_logit(y: ArrayLike, logit: ArrayLike) -> Float[Array, "..."]:
    """log P(y) for y in {0, 1}, where P(1) = sigmoid(logit)."""
    return _bernoulli_logit(*_align(y, logit))


def binomial_logit(y: ArrayLike, trials: ArrayLike, logit: ArrayLike) -> Float[Array, "..."]:
    """log P(y successes in `trials`), each of probability sigmoid(logit)."""
    return _binomial_logit(*_align(y, trials, logit))


def negative_binomial(y: ArrayLike, mean: ArrayLike, shape: ArrayLike) -> Float[Array, "..."]:
    """log P(y) for counts of variance mean + mean² / shape. The mean may be 0."""
    y, mean, shape = _align(y, mean, shape)
    return _negative_binomial(y, mean, safe_log(mean), shape)


def negative_binomial_log(
    y: ArrayLike, log_mean: ArrayLike, shape: ArrayLike
) -> Float[Array, "..."]:
    """`negative_binomial` at the mean exp(log_mean)."""
    y, log_mean, shape = _align(y, log_mean, shape)
    return _negative_binomial(y, jnp.exp(log_mean), log_mean, shape)


def gamma(y: ArrayLike, mean: ArrayLike, shape: ArrayLike) -> Float[Array, "..."]:
    """The log-density at y > 0 of the gamma law of variance mean² / shape."""
    y, mean, shape = _align(y, mean, shape)
    misfit = deviance(jnp.ones_like(mean), y / mean, jnp.log(y) - jnp.log(mean))
    return peak(shape) + jnp.log(shape) - shape * misfit - jnp.log(y)


def beta(y: ArrayLike, a: ArrayLike, b: ArrayLike) -> Float[Array, "..."]:
    """The log-density at 0 < y < 1 of Beta(a, b): a binomial law of a successes in a + b trials."""
    y, a, b = _align(y, a, b)
    total, logs = a + b, (jnp.log(y), jnp.log1p(-y))
    best = peak(a) + peak(b) - peak(total) + jnp.log(a) + jnp.log(b / total)
    misfit = deviance(a, total * y, jnp.log(total) + logs[0])
    misfit += deviance(b, total * (1 - y), jnp.log(total) + logs[1])
    return best - misfit - logs[0] - logs[1]


def von_mises(y: ArrayLike, mean: ArrayLike, concentration: ArrayLike) -> Float[Array, "..."]:
    """log(exp(concentration · cos(y - mean)) / 2π I₀(concentration))."""
    y, mean, concentration = _align(y, mean, concentration)
    # The chord between the two angles needs no sine for each pair, and is exact when short.
    chord = (jnp.cos(y) - jnp.cos(mean)) ** 2 + (jnp.sin(y) - jnp.sin(mean)) ** 2
    normaliser = jnp.log(jax.scipy.special.i0e(concentration)) + 2 * HALF_LOG_2PI
    return -0.5 * concentration * chord - normaliser


def student_t(
    y: ArrayLike, location: ArrayLike, scale: ArrayLike, df: ArrayLike
) -> Float[Array, "..."]:
    """The log-density of location + scale · t, for Student's t with `df` degrees of freedom."""
    y, location, scale, df = _align(y, location, scale, df)
    # log Γ((df + 1) / 2) - log Γ(df / 2) - log √(df / 2), with nothing large to cancel.
    ratio = peak(df / 2) - peak((df + 1) / 2) + (df - 1) / 2 * jnp.log1p(1 / df) - 0.5
    constant = ratio - HALF_LOG_2PI - jnp.log(scale)
    return constant - (df + 1) / 2 * jnp.log1p(((y - location) * (1 / scale)) ** 2 * (1 / df))


def is_count(y: Array | np.ndarray) -> Bool[Array | np.ndarray, "..."]:
    """Whether each entry is one of 0, 1, 2, ... It serves NumPy arrays too."""
    return (y >= 0) & (y < math.inf) & (y == y.round())


def deviance(y: Array, mean: Array, log_mean: Array) -> Float[Array, "..."]:
    """y log(y / mean) + mean - y, to full relative precision even where y is near the mean."""
    zero, gap = y == 0, y - mean
    positive = jnp.where(zero, 1, y)
    # |v| ≤ 1, so the series and its derivative are finite even where they are not used.
    v = gap / (positive + mean)
    square, terms = v * v, 5 if v.dtype == jnp.float32 else 12
    series = _polynomial([2 / (2 * j + 3) for j in range(terms)], square)
    direct = y * jnp.where(zero, 0, jnp.log(positive) - log_mean) - gap
    return jnp.where((square < 0.25**2) & ~zero, v * (gap + y * square * series), direct)


def peak(x: Array) -> Float[Array, "..."]:
    """x log x - x - log Γ(x + 1) for real x > 0: Poisson's log-probability of its own mean."""
    low = jnp.where(x < _LARGE, x, 1)
    z = jnp.where(x < _LARGE, x + _LARGE, x)
    rising = math.prod((low + j) / (low + _LARGE) for j in range(1, _LARGE))
    shift = low * jnp.log(low / (low + _LARGE)) + jnp.log(rising) + _LARGE
    return _stirling(z) + jnp.where(x < _LARGE, shift, 0)


def digamma_gap(x: Array) -> tuple[Float[Array, "..."], Float[Array, "..."]]:
    """log x - ψ(x) and its derivative, to full relative precision even where x is large."""
    small = x < _LARGE
    low, inverse = jnp.where(small, x, 1), 1 / jnp.where(small, x + _LARGE, x)
    first = [(2 * j + 1) * c for j, c in enumerate(_STIRLING)]
    second = [(2 * j + 2) * c for j, c in enumerate(first)]
    value = inverse * (0.5 + inverse * _polynomial(first, inverse**2))
    slope = -(inverse**2) * (0.5 + inverse * _polynomial(second, inverse**2))
    # ψ(x) = ψ(x + 8) - Σ 1 / (x + j). The sum is P' / P for one product P, so it divides once.
    product, once, twice = low, 1, 0
    for j in range(1, _LARGE):
        product, once, twice = (
            product * (low + j),
            once * (low + j) + product,
            twice * (low + j) + 2 * once,
        )
    total = once / product
    value += jnp.where(small, jnp.log(low * inverse) + total, 0)
    return value, slope + jnp.where(small, 1 / low - inverse + twice / product - total**2, 0)


def _peak_at_count(y: Array) -> Array:
    result = _stirling(jnp.maximum(y, _LARGE))
    for n in range(_LARGE):
        result = jnp.where(y == n, n * math.log(max(n, 1)) - n - math.lgamma(n + 1), result)
    return result


def _stirling(x: Array) -> Array:
    inverse = 1 / x
    return -0.5 * jnp.log(x) - HALF_LOG_2PI - inverse * _polynomial(_STIRLING, inverse * inverse)


def _polynomial(coefficients: list[float] | tuple[float, ...], x: Array) -> Array:
    result = coefficients[-1] * x + coefficients[-2]
    for coefficient in coefficients[-3::-1]:
        result = result * x + coefficient
    return result


def _align(*arguments: ArrayLike) -> list[Array]:
    """Floats of one rank. They are not broadcast, so work on one argument alone stays small."""
    dtype = jnp.result_type(float, *arguments)
    rank = max(jnp.ndim(argument) for argument in arguments)
    return [jnp.array(argument, dtype, copy=False, ndmin=rank) for argument in arguments]


def _negative_binomial(y: Array, mean: Array, log_mean: Array, shape: Array) -> Array:
    # A binomial law of y successes in y + shape trials, times shape / (y + shape).
    trials, total = y + shape, mean + shape
    ratio = trials / total
    log_ratio, log_shape = jnp.log(ratio), jnp.log(shape)
    misfit = deviance(y, mean * ratio, log_mean + log_ratio)
    misfit += shape * deviance(jnp.ones_like(shape), ratio, log_ratio)
    best = _peak_at_count(y) + peak(shape) - peak(trials) + log_shape - jnp.log(trials)
    return jnp.where(y == 0, -shape * jnp.log1p(mean / shape), best - misfit)


# In natural parameters the derivative is y less its mean, which is far cheaper than the value.
@jax.custom_jvp
def _poisson_log(y: Array, log_rate: Array) -> Array:
    return _peak_at_count(y) - deviance(y, jnp.exp(log_rate), log_rate)


@jax.custom_jvp
def _bernoulli_logit(y: Array, logit: Array) -> Array:
    return -jax.nn.softplus(jnp.where(y == 0, logit, -logit))


@jax.custom_jvp
def _binomial_logit(y: Array, trials: Array, logit: Array) -> Array:
    result = -_peak_at_count(trials)
    for count, sign in ((y, 1), (trials - y, -1)):
        log_mean = safe_log(trials) - jax.nn.softplus(-sign * logit)
        mean = trials * jax.nn.sigmoid(sign * logit)
        result += _peak_at_count(count) - deviance(count, mean, log_mean)
    return result


_poisson_log.defjvps(None, lambda dx, _, y, x: (y - jnp.exp(x)) * dx)
_bernoulli_logit.defjvps(None, lambda dx, _, y, x: (y - jax.nn.sigmoid(x)) * dx)
_binomial_logit.defjvps(None, None, lambda dx, _, y, n, x: (y - n * jax.nn.sigmoid(x)) * dx)
