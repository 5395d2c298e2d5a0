"""The normaliser of two coupled groups of binary neurons, and exact draws from their law.

With spike counts S_P and S_Q, p(y) ∝ exp(Σ ηᵢ yᵢ + θ S_P S_Q). Given S_P = p the neurons of Q are
independent, so Z = Σ_p e_p(exp η_P) Π_j (1 + exp(η_j + θp)), where e_p is the elementary
symmetric polynomial. Time runs along the first axis.
"""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import scipy
from jaxtyping import Array, Bool, Float, PRNGKeyArray, PyTree

from jaxhmm.core.batching import anywhere
from jaxhmm.core.linalg import einsum

# Stands for log 0, whose gradients would be NaN.
SILENT = -1e30
# The largest counts S_P to keep, tried in turn before the full sum. Beyond the last, scaled
# polynomials overflow float32.
_TRUNCATIONS = (48, 128)
# Time steps that go through together: enough to fill vector lanes, with tables that fit a cache.
_LANES = 16
_KNOTS = 9
# Second derivatives square the odds, which must still fit float32.
_LARGEST_LOG_ODDS = 40

# The log-odds η of the groups P and Q, and the coupling θ.
Fields = tuple[Float[Array, "T P"], Float[Array, "T Q"], Float[Array, " T"]]
Sum = Callable[[Fields], tuple[Float[Array, " T"], Bool[Array, " T"]]]


@jax.custom_jvp
def log_normaliser(fields: Fields) -> Float[Array, " T"]:
    """log Z to rounding: in O(NK) a step where counts above K provably add nothing, else O(N²)."""
    return _first_certified(lambda total, chunk: total(chunk), fields)


@log_normaliser.defjvp
def _log_normaliser_jvp(primals: tuple[Fields], tangents: tuple[Fields]) -> tuple[Array, Array]:
    # Differentiating outside the branches would allocate every branch's table for every step.
    def with_means(total: Sum, chunk: Fields) -> tuple[PyTree, Array]:
        value, pull_back, certified = jax.vjp(total, chunk, has_aux=True)
        return (value, *pull_back(jnp.ones_like(value))), certified

    value, (mean_p, mean_q, mean_product) = _first_certified(with_means, *primals)
    ((dot_p, dot_q, dot_coupling),) = tangents
    return value, (mean_p * dot_p).sum(1) + (mean_q * dot_q).sum(1) + mean_product * dot_coupling


def full_log_normaliser(fields: Fields) -> Float[Array, " T"]:
    """log Z by the plain recursion in logarithms, in O(N_P² + N_P N_Q) a step."""
    return jax.vmap(lambda *step: _log_sum(_log_weights(*step)[0]))(*fields)


def sample_groups(key: PRNGKeyArray, fields: Fields) -> tuple[Array, Array]:
    """One exact draw of both groups for each step: S_P first, then Q and P given it."""

    def draw(step: tuple[Array, ...]) -> tuple[Array, Array]:
        key, eta_p, eta_q, coupling = step
        count_key, p_key, q_key = jax.random.split(key, 3)
        log_weights, table = _log_weights(eta_p, eta_q, coupling)
        count = jax.random.categorical(count_key, log_weights - log_weights.max(), mode="high")

        def place(left: Array, neuron: tuple[Array, ...]) -> tuple[Array, Array]:
            eta, earlier, threshold = neuron
            fires = (left > 0) & (threshold < eta + earlier[left - 1] - earlier[left])
            return left - fires, fires

        neurons = (eta_p, table, jax.random.logistic(p_key, eta_p.shape))
        _, spikes = jax.lax.scan(place, count, neurons, reverse=True)
        return spikes, jax.random.logistic(q_key, eta_q.shape) < eta_q + coupling * count

    keys = jax.random.split(key, len(fields[2]))
    return jax.lax.map(draw, (keys, *fields), batch_size=_LANES)


def _first_certified(evaluate: Callable[[Sum, Fields], PyTree], fields: Fields) -> PyTree:
    """`evaluate` on the cheapest sum that is certified, chunk by chunk."""
    steps, size = fields[0].shape

    def full(chunk: Fields) -> PyTree:
        return evaluate(lambda chunk: (full_log_normaliser(chunk), jnp.array(True)), chunk)[0]

    def cheapest(truncations: list[int], chunk: Fields) -> PyTree:
        if not truncations:
            # Large tables go one step at a time.
            return _in_chunks(full, chunk, 1) if size > _TRUNCATIONS[0] else full(chunk)
        result, certified = evaluate(partial(_truncated, truncations[0]), chunk)
        harder = partial(cheapest, truncations[1:])
        return jax.lax.cond(anywhere(~certified), harder, lambda _: result, chunk)

    evaluate_chunk = partial(cheapest, [kept for kept in _TRUNCATIONS if kept < size])
    lanes = _LANES * max(1, (_TRUNCATIONS[0] // size) ** 2)
    return _in_chunks(jax.checkpoint(evaluate_chunk), fields, max(1, min(steps, lanes)))


def _in_chunks(function: Callable[[Fields], PyTree], fields: Fields, lanes: int) -> PyTree:
    steps = len(fields[2])

    def cut(values: Array) -> Array:
        widths = [(0, -steps % lanes)] + [(0, 0)] * (values.ndim - 1)
        padded = jnp.pad(values, widths, mode="edge")
        return padded.reshape(len(padded) // lanes, lanes, *values.shape[1:])

    results = jax.lax.map(function, jax.tree.map(cut, fields))
    return jax.tree.map(lambda values: jax.lax.collapse(values, 0, 2)[:steps], results)


def _log_weights(eta_p: Array, eta_q: Array, coupling: Array) -> tuple[Array, Array]:
    """At one step: log Z's term for each S_P, and log e_p of the neurons before each one of P."""

    def include(log_sums: Array, eta: Array) -> tuple[Array, Array]:
        fired = jnp.pad(log_sums[:-1] + eta, (1, 0), constant_values=SILENT)
        return jnp.logaddexp(log_sums, fired), log_sums

    counts = jnp.arange(len(eta_p) + 1, dtype=eta_p.dtype)
    nobody = jnp.where(counts == 0, jnp.zeros_like(coupling), SILENT)
    log_sums, table = jax.lax.scan(include, nobody, eta_p)
    return log_sums + jax.nn.softplus(eta_q[:, None] + coupling * counts[None]).sum(0), table


def _truncated(kept: int, fields: Fields) -> tuple[Float[Array, " T"], Bool[Array, " T"]]:
    """log Z over S_P ≤ `kept` in scaled arithmetic, and whether that is log Z to rounding."""
    eta_p, eta_q, coupling = fields
    counts = jnp.arange(kept + 1, dtype=eta_p.dtype)[:, None]
    # Odds that sum to K/2 keep e_p below exp(K/2), and e_K near one. Sums of positive terms lose
    # nothing until they underflow, which is checked.
    shift = jax.lax.stop_gradient(jax.nn.logsumexp(eta_p, 1) - float(np.log(kept / 2)))[None]

    def include(sums: Array, odds: Array) -> tuple[Array, None]:
        return sums + odds[None] * jnp.pad(sums[:-1], ((1, 0), (0, 0))), None

    nobody = jnp.where(counts == 0, 1, jnp.zeros_like(shift))
    sums, _ = jax.lax.scan(include, nobody, jnp.exp(eta_p.T - shift))
    active = jnp.sum(eta_p > SILENT / 2, 1)
    possible = counts <= active[None]
    sums = jnp.where(possible, sums, 1)
    # Divided by their own values, or second derivatives would square them out of range.
    level = jax.lax.stop_gradient(sums)
    log_sums = jnp.where(possible, jnp.log(sums / level) + jnp.log(level) + counts * shift, SILENT)
    # softplus(η + θp) from the odds, which takes N + K exponentials and not NK.
    odds = jnp.exp(eta_q)[None] * jnp.exp(counts * coupling[None])[..., None]
    value = _log_sum(log_sums + jnp.log1p(odds).sum(-1))

    precision = jnp.finfo(value.dtype)
    dropped = _log_tail_bound(*jax.lax.stop_gradient((log_sums, eta_q, coupling)), eta_p.shape[1])
    # A dropped count moves the means by up to N_P times its probability.
    small_tail = dropped - value < float(np.log(precision.eps / eta_p.shape[1]))
    in_range = level.min(0) > precision.tiny / precision.eps**2
    in_range &= jnp.maximum(eta_q.max(1), 0) + kept * abs(coupling) < _LARGEST_LOG_ODDS
    return value, (small_tail | (active <= kept)) & in_range


def _log_tail_bound(log_sums: Array, eta_q: Array, coupling: Array, size: int) -> Array:
    """A bound on the log of the terms beyond the last of `log_sums`.

    By Newton's inequalities log(e_p / C(N, p)) is concave in p, so it lies under its last chord's
    continuation. The free group's term is convex in p, so it lies under its interpolant.
    """
    kept, dtype = len(log_sums) - 1, log_sums.dtype
    counts = np.arange(kept - 1, size + 1)
    log_choose = (
        scipy.special.gammaln(size + 1)
        - scipy.special.gammaln(counts + 1)
        - scipy.special.gammaln(size - counts + 1)
    )
    before, last = log_sums[-2] - float(log_choose[0]), log_sums[-1] - float(log_choose[1])
    beyond = (counts[2:, None] - kept).astype(dtype)
    symmetric = log_choose[2:, None].astype(dtype) + last[None] + beyond * (last - before)[None]
    # The knots crowd where the terms are largest.
    knots = kept + (size - kept) * np.linspace(0, 1, _KNOTS) ** 2
    hats = np.stack([np.interp(counts[2:], knots, row) for row in np.eye(_KNOTS)], 1)
    tilts = knots.astype(dtype)[:, None] * coupling[None]
    at_knots = jax.nn.softplus(eta_q[None] + tilts[..., None]).sum(-1)
    return _log_sum(symmetric + einsum("pk,kt->pt", hats.astype(dtype), at_knots))


def _log_sum(terms: Array) -> Array:
    return jax.nn.logsumexp(terms, 0)
