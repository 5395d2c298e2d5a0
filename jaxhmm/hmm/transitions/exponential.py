"""exp(Qt) for many gaps t at once, by uniformisation and squaring.

With λ the fastest rate of leaving a state, R = I + Q / λ is a transition matrix, and exp(Qt) is
in proportion to Σ (λt)ⁿ Rⁿ / n!. No term is negative, so even the smallest entry keeps its digits,
and no eigenvector is needed. A long gap is halved until the series is short, and the result squared
as often. Each square has its rows scaled to sum to 1, or rounding would double with it.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxhmm.core.batching import anywhere
from jaxhmm.core.linalg import einsum
from jaxhmm.runtime.fusion import select, stored
from jaxhmm.runtime.linear import LinearMap, apply_linear
from jaxhmm.trellis.kernels.semirings import LOG, SCALED, AbstractSemiring

Matrices = Float[Array, "K K T"]
# The most expected jumps, λt, in plain numbers: where the gaps share Q, and where each has its own.
# Even float32 does not underflow there.
_SHARED, _OWN = 16, 64
# The terms that reach float64's rounding with so many jumps as the first, and with one. An entry
# needs as many more as it takes jumps.
_TERMS, _SHORT_TERMS = 56, 17
# A gap that needs more squares than this is taken to be no longer.
_MOST_SQUARES = 64
# The product of up to so many states is written out, so that it fuses into one loop.
_FEW_STATES = 8


def log_exponential(
    log_rates: Float[Array, "V K K #T"], gaps: Float[Array, " T"], second: Bool[Array, " T"]
) -> Matrices:
    """log exp(Qt), from the logarithms of Q's rates off its diagonal.

    There are one or two Q, which leave each state at the same rate. The gaps marked `second` take
    the last.
    """
    size, dtype = log_rates.shape[1], gaps.dtype
    fastest = jnp.max(jax.lax.stop_gradient(log_rates[0]), (0, 1)).clip(jnp.finfo(dtype).min)
    rates = jnp.exp(log_rates - fastest[None, None, None])
    leaving = jnp.sum(rates, 2, keepdims=True)
    most = jnp.max(jax.lax.stop_gradient(leaving[0]), (0, 1)).clip(1)[None, None, None]
    moves = (rates + np.eye(size, dtype=dtype)[None, :, :, None] * (most - leaving)) / most

    shared = moves.shape[-1] == 1
    jumps = gaps * jnp.exp(fastest) * most[0, 0, 0] / (_SHARED if shared else _OWN)
    jumps = jumps.clip(max=2.0**_MOST_SQUARES)
    squares = jnp.ceil(jnp.log2(jax.lax.stop_gradient(jumps))).clip(0)
    share = jumps / jnp.exp2(squares)
    if shared:
        sums = _shared_series(jnp.moveaxis(moves[..., 0], 0, -1), share)
        sums = select(second[None, None], sums[:, :, -1], sums[:, :, 0])
    else:
        sums = _own_series(select(second[None, None], moves[-1], moves[0]) * share[None, None])
    logs = SCALED.to_log(_normalised(SCALED, sums))
    # The checkpoint spares short gaps the memory that a derivative through the squares needs.
    return jax.lax.cond(
        anywhere(squares > 0), jax.checkpoint(_squared), lambda x, _: x, logs, squares
    )


def rough_exponential(
    log_rates: Float[Array, "V K K 1"], gaps: Float[Array, " T"], second: Bool[Array, " T"]
) -> Matrices:
    """The same to three digits, for the last Q, whose rates are at most 1, and gaps that double.

    The first gap must be short. Its entries may underflow, but it compiles to a small program.
    """
    earlier = 8
    rates = jnp.exp(log_rates[-1]) * (gaps[0] / 2**earlier)
    first = rates + np.eye(len(rates), dtype=rates.dtype)[..., None] * (
        1 - rates.sum(1, keepdims=True)
    )

    def square(matrix: Matrices, _: None) -> tuple[Matrices, Array]:
        return _normalised(SCALED, _product(SCALED, matrix, matrix)), matrix[..., 0]

    return jnp.moveaxis(
        jnp.log(jax.lax.scan(square, first, length=earlier + len(gaps))[1][earlier:]), 0, -1
    )


def _shared_series(moves: Float[Array, "K K V"], share: Float[Array, " T"]) -> Array:
    """All the gaps share the powers of R, so the series is one matrix product."""
    bits = (_TERMS + len(moves) - 1).bit_length()

    def next_term(term: Array, n: Array) -> tuple[Array, Array]:
        return _product(SCALED, term, moves) * (_SHARED / n), term

    identity = jnp.broadcast_to(np.eye(len(moves), dtype=moves.dtype)[:, :, None], moves.shape)
    terms = jax.lax.scan(next_term, identity, jnp.arange(1, 2**bits + 1, dtype=moves.dtype))[1]
    digits = np.arange(2**bits)[:, None] >> np.arange(bits)[None] & 1
    powers = math.prod(jnp.where(digits[:, [b]] > 0, share[None] ** 2**b, 1) for b in range(bits))
    return einsum("nijv,nt->ijvt", terms, jnp.asarray(powers))


def _polynomial(moves: Matrices) -> Matrices:
    """The series where each gap has its own R, scaled by the gap, so that products are dear.

    Squares replace most terms, and the rest are a polynomial in R⁴ (Paterson and Stockmeyer).
    """
    powers = [np.eye(len(moves), dtype=moves.dtype)[:, :, None], moves]
    while len(powers) <= 4:
        powers.append(stored(_product(SCALED, powers[-1], powers[1])))

    def terms(first: int) -> Matrices:
        return SCALED.add_all(
            [
                jnp.broadcast_to(powers[n] * (1 / math.factorial(first + n)), moves.shape)
                for n in range(4)
            ]
        )

    *groups, last = range(0, _SHORT_TERMS + min(len(moves) - 1, 15), 4)
    total = terms(last)
    for first in reversed(groups):
        total = stored(terms(first) + _product(SCALED, powers[4], total))
    for _ in range(_OWN.bit_length() - 1):
        total = stored(_product(SCALED, total, total))
    return total


def _derivative(moves: Matrices, change: Matrices) -> Matrices:
    return jax.jvp(_polynomial, (moves,), (change,))[1]


# The derivative of a matrix polynomial has as its transpose that at the transposed matrix. XLA
# runs this several times as fast as the sums that reverse mode would make of the products.
_DERIVATIVE = LinearMap(
    _derivative, lambda x, y: y if y is None else _derivative(jnp.swapaxes(x, 0, 1), y), _derivative
)
_own_series = jax.custom_jvp(_polynomial)


@_own_series.defjvp
def _own_series_jvp(primals: tuple[Matrices], tangents: tuple[Matrices]) -> tuple[Array, Array]:
    sums = _own_series(*primals)
    return sums, apply_linear(_DERIVATIVE, *primals, *tangents, sums)


def _squared(logs: Matrices, squares: Float[Array, " T"]) -> Matrices:
    @jax.checkpoint
    def square(logs: Matrices, due: Bool[Array, " T"]) -> Matrices:
        return select(due[None, None], _normalised(LOG, _product(LOG, logs, logs)), logs)

    def turn(logs: Matrices, done: Array) -> tuple[Matrices, None]:
        due = done < squares
        return jax.lax.cond(anywhere(due), square, lambda x, _: x, logs, due), None

    return jax.lax.scan(turn, logs, jnp.arange(_MOST_SQUARES, dtype=logs.dtype))[0]


def _product(semiring: AbstractSemiring, a: Matrices, b: Matrices) -> Matrices:
    if semiring == LOG:
        return LOG.add(jnp.swapaxes(a, 0, 1)[:, :, None] + b[:, None])
    if len(a) > _FEW_STATES:
        return einsum("ikt,kjt->ijt", a, b)
    return SCALED.add_all([a[:, k, None] * b[None, k] for k in range(len(a))])


def _normalised(semiring: AbstractSemiring, x: Matrices) -> Matrices:
    return semiring.divide(x, semiring.add(jnp.swapaxes(x, 0, 1))[:, None])
