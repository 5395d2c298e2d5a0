"""Random numbers that depend only on the key, the chain, the iteration, the time and the column.

Windows that share a time step therefore share its noise, however the path is cut. Each number is
a short elementwise formula of its counters, so XLA fuses it into the update that uses it.
"""

from collections.abc import Callable, Sequence
from statistics import NormalDist
from typing import Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray, UInt32

from jaxhmm.core.threefry import Words, threefry


class Noise(eqx.Module):
    """The random numbers of one chain at one iteration, for the steps at `times`.

    Draws with different values of `stream` are independent.
    """

    seed: UInt32[Array | np.ndarray, "2"]
    iteration: Int[ArrayLike, ""]
    times: Int[Array, " T"]

    def normal(self, columns: int, stream: int = 0) -> Float[Array, "T columns"]:
        """Standard normal numbers."""
        signed = _signed_uniform(self._bits(columns, stream))
        if signed.dtype == jnp.float64:
            return 2**0.5 * jax.lax.erf_inv(signed)
        return _normal_quantile(signed)

    def uniform(self, columns: int, stream: int) -> Float[Array, "T columns"]:
        """Uniform numbers in (0, 1]."""
        return (1 + _signed_uniform(self._bits(columns, stream))) / 2

    def at(self, times: Int[Array, " T"]) -> Self:
        """The same iteration at other times."""
        return type(self)(self.seed, self.iteration, times)

    def following(self) -> Self:
        """The next iteration at the same times."""
        return type(self)(self.seed, jnp.add(self.iteration, 1), self.times)

    def _bits(self, columns: int, stream: int) -> Words:
        key = threefry(
            (_word(self.seed[0]), _word(self.seed[1])), (_word(self.iteration), _word(stream))
        )
        return threefry(key, (_word(self.times)[:, None], _word(jnp.arange(columns))[None]))


def chain_seeds(key: PRNGKeyArray, chains: int) -> UInt32[Array, "chains 2"]:
    """Each chain's seed, which does not depend on how many there are."""
    keys = jax.vmap(jax.random.fold_in, (None, 0))(key, jnp.arange(chains))
    return jax.vmap(lambda one: jax.random.bits(one, (2,), jnp.uint32))(keys)


def _word(value: ArrayLike) -> UInt32[Array, "..."]:
    return jnp.asarray(value).astype(jnp.uint32)


def _signed_uniform(words: Words) -> Float[Array, "..."]:
    """Odd multiples of a power of two in (-1, 1), alike in both precisions to rounding."""
    dtype = jnp.result_type(float)
    leading = jax.lax.bitcast_convert_type(words[1], jnp.int32)
    if dtype == np.float64:
        return leading.astype(dtype) * 2.0**-31 + (words[0] >> 10 | 1).astype(dtype) * 2.0**-53
    return (leading >> 7 | 1).astype(dtype) * 2.0**-24


def _coefficients(function: Callable, degree: int) -> list[float]:
    """The polynomial that interpolates `function` at Chebyshev's points in [-1, 1]."""
    chebyshev = np.polynomial.chebyshev
    return chebyshev.cheb2poly(chebyshev.chebinterpolate(function, degree)).tolist()


def _quantile_ratio(scaled_log: np.ndarray) -> np.ndarray:
    signed = np.sqrt(1 - 2 ** (_HALF_RANGE * (scaled_log - 1)))
    return np.vectorize(NormalDist().inv_cdf)((1 + signed) / 2) / signed


# For a signed uniform u in float32, log₂(1 - u²) lies within this of its negative.
_HALF_RANGE = 11.5
_LOG_MANTISSA = _coefficients(lambda t: np.log2((t + 3) / 2) / _HALF_RANGE, 7)
_QUANTILE_RATIO = _coefficients(_quantile_ratio, 15)


def _normal_quantile(signed: Float[Array, "..."]) -> Float[Array, "..."]:
    """√2 erfinv(u) to 1e-6, as u times a polynomial in log(1 - u²), in half of `erf_inv`'s time."""
    bits = jax.lax.bitcast_convert_type((1 - signed) * (1 + signed), jnp.int32)
    exponent = ((bits >> 23) - 127).astype(jnp.float32)
    mantissa = (bits & (2**23 - 1)).astype(jnp.float32) * 2.0**-22 - 1
    scaled_log = (exponent * (1 / _HALF_RANGE) + 1) + _polynomial(_LOG_MANTISSA, mantissa)
    return signed * _polynomial(_QUANTILE_RATIO, scaled_log)


def _polynomial(coefficients: Sequence[Array | float], x: Array) -> Array:
    """Estrin's scheme for 2ᵏ coefficients. Latency bounds the loop, and Horner's chain is long."""
    pairs = zip(coefficients[::2], coefficients[1::2], strict=True)
    halved = [low + x * high for low, high in pairs]
    return jnp.asarray(halved[0]) if len(halved) == 1 else _polynomial(halved, x * x)
