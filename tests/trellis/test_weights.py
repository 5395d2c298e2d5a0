"""Chains in logarithms, final weights and bands, against enumeration and against optax."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import logsumexp

import jaxhmm as jh
from jaxhmm import trellis
from tests.trellis.reference import recursions
from tests.trellis.test_schedules import WINDOWS


def enumerated(initial, transition, scores, final):
    """log Z, the marginals, the best score and the best path, for weights in logarithms."""
    steps, size = scores.shape
    moves = np.broadcast_to(transition, (steps, size, size))
    paths, times = np.array(list(itertools.product(range(size), repeat=steps))), np.arange(steps)
    totals = initial[paths[:, 0]] + final[paths[:, -1]] + scores[times[None], paths].sum(1)
    totals += moves[times[None, 1:], paths[:, :-1], paths[:, 1:]].sum(1)
    total = logsumexp(totals)
    marginals = np.einsum("p,ptk->tk", np.exp(totals - total), np.eye(size)[paths])
    return total, marginals, totals.max(), paths[totals.argmax()]


def random_weights(seed, shape, level=0.0):
    rng = np.random.default_rng(seed)
    initial, transition, final = (level + 3 * rng.normal(size=s) for s in (3, shape, 3))
    transition[..., 0, 2] = initial[1] = -np.inf
    return [
        np.float32(x).astype(float) for x in (initial, transition, rng.normal(size=(6, 3)), final)
    ]


def every_result(initial, transition, scores, final, **options):
    terms, options = (initial, transition, scores), {"final": final, **options}
    smoothed, decoded = trellis.smooth(*terms, **options), trellis.viterbi(*terms, **options)
    total, filtered = trellis.log_likelihood(*terms, **options), trellis.filter(*terms, **options)
    return total, smoothed.probs, decoded.log_prob, decoded.states, filtered.probs[-1]


in_logs = jax.tree_util.Partial(every_result, log=True)
JITTED = jax.jit(lambda *terms: every_result(*terms, log=True))


@pytest.mark.parametrize("shape", [(3, 3), (6, 3, 3)])
@pytest.mark.parametrize("call", [in_logs, JITTED], ids=["plain", "jit"])
@given(seed=st.integers(0, 2**16), level=st.sampled_from([0, -300, 300]))
def test_unnormalised_weights_are_exact(call, shape, seed, level):
    terms = random_weights(seed, shape, level)
    total, marginals, best, path = enumerated(*terms)
    found = call(*terms)
    assert_allclose([found[0], found[2]], [total, best], rtol=3e-7, atol=1e-5)
    assert_allclose(found[1], marginals, atol=2e-6)
    assert_array_equal(found[3], path)
    assert_allclose(found[4], marginals[-1], atol=2e-6)


def test_a_weight_far_below_the_others_still_counts():
    transition, scores = np.array([[0, -300], [-np.inf, 0]]), np.zeros((4, 2))
    terms = np.array([0, -np.inf]), transition, scores, np.array([-np.inf, 0])
    total, marginals, *_ = enumerated(*terms)
    found = JITTED(*terms)
    assert_allclose(found[0], total, rtol=1e-7)
    assert_allclose(found[1], marginals, atol=3e-5)


def test_final_weights_without_logarithms():
    rng = np.random.default_rng(0)
    initial, transition = rng.dirichlet(np.ones(3)), rng.dirichlet(np.ones(3), 3)
    scores, final = rng.normal(size=(6, 3)), np.array([5.0, 0.0, 0.1])
    with np.errstate(divide="ignore"):
        expected = enumerated(np.log(initial), np.log(transition), scores, np.log(final))
    for found, value in zip(
        every_result(initial, transition, scores, final), expected, strict=False
    ):
        assert_allclose(found, value, atol=1e-5)


@pytest.mark.parametrize("schedule", [None, WINDOWS], ids=repr)
def test_the_gradient_of_a_ragged_crf(schedule):
    initial, transition, scores, final = random_weights(1, (3, 3))
    padded, lengths = np.stack([scores, -scores, scores]), np.array([6, 0, 4])
    padded[2, 4:] = np.nan

    def total(initial, transition, padded, final, lengths):
        batch, options = jh.Sequences(padded, lengths), {"final": final, "schedule": schedule}
        return trellis.log_likelihood(initial, transition, batch, log=True, **options).sum()

    value, slopes = jax.jit(jax.value_and_grad(total, (0, 1, 2, 3)))(
        initial, transition, padded, final, lengths
    )
    whole, part = (enumerated(initial, transition, x, final) for x in (scores, scores[:4]))
    assert_allclose(value, whole[0] + part[0], rtol=1e-6)
    assert_allclose(slopes[0], whole[1][0] + part[1][0], atol=1e-5)
    assert_allclose(slopes[1].sum(0), whole[1][1:].sum(0) + part[1][1:].sum(0), atol=1e-5)
    assert_allclose(slopes[2], [whole[1], 0 * scores, np.pad(part[1], [(0, 2), (0, 0)])], atol=1e-5)
    assert_allclose(slopes[3], whole[1][-1] + part[1][-1], atol=1e-5)


@pytest.mark.parametrize("call", [in_logs, JITTED], ids=["plain", "jit"])
@pytest.mark.parametrize("size", [3, 40])
def test_nan_is_never_missing(call, size):
    for which, place, value in [
        (2, np.s_[2], np.nan),
        (2, np.s_[2, 1], np.nan),
        (2, np.s_[0, 1], np.inf),
        (1, np.s_[1, 1], np.nan),
        (0, 1, np.nan),
        (3, 1, np.nan),
    ]:
        terms = [np.zeros(shape) for shape in (size, (size, size), (200, size), size)]
        terms[which][place] = value
        total, _, best, states, _ = call(*terms)
        assert np.isnan(total) and np.isnan(best) and (np.asarray(states) == -1).all()


@pytest.mark.parametrize("row", [[0.5, 0.6], [1.2, -0.2]])
def test_a_bad_row_raises_or_gives_nan(row):
    transition, scores = np.array([[0.5, 0.5], row]), np.zeros((3, 2))
    emission = jh.emissions.Normal([0.0, 1.0], 1.0)
    for call in (
        lambda matrix: trellis.log_likelihood([1, 0], matrix, scores),
        lambda matrix: trellis.viterbi([1, 0], matrix, scores).log_prob,
        lambda matrix: jh.HMM([1, 0], matrix, emission).log_likelihood(np.zeros(3)),
        lambda matrix: jh.HMM([1, 0], matrix, emission).viterbi(np.zeros(3)).log_prob,
    ):
        with pytest.raises(ValueError, match="transition"):
            call(transition)
        jitted, rounded = jax.jit(call), np.array([[0.333, 0.666], [0.5, 0.5]])
        assert np.isnan(jitted(transition))
        assert_allclose(jitted(rounded), call(rounded), atol=1e-6)


@pytest.mark.parametrize("offsets", [(0, 1), (-1, 0, 2), (7, 0)])
@pytest.mark.parametrize("schedule", [None, WINDOWS, jh.Associative()], ids=repr)
def test_bands_are_their_matrix(offsets, schedule):
    rng = np.random.default_rng(0)
    weights, scores, ends = rng.normal(size=(4, len(offsets))), rng.normal(size=(6, 4)), np.zeros(4)
    matrix = np.full((4, 4), -np.inf)
    for (state, band), weight in np.ndenumerate(weights):
        if 0 <= state + offsets[band] < 4:
            matrix[state, state + offsets[band]] = weight
    found = in_logs(ends, trellis.Banded(weights, offsets), scores, ends, schedule=schedule)
    for ours, expected in zip(found, enumerated(ends, matrix, scores, ends), strict=False):
        assert_allclose(ours, expected, atol=1e-5)


def test_banded_probabilities_and_their_gradient():
    weights = np.array([[0.7, 0.3], [0.6, 0.4], [1.0, 0.0]])
    matrix, scores = trellis.Banded(weights).matrix(), np.random.default_rng(0).normal(size=(9, 3))
    expected = recursions([1, 0, 0], matrix, scores)
    value, slope = jax.value_and_grad(
        lambda weights: trellis.log_likelihood([1, 0, 0], trellis.Banded(weights), scores)
    )(weights)
    assert_allclose(value, expected.log_likelihood, rtol=1e-5)
    assert_allclose(trellis.Banded(slope * weights).matrix(), expected.pairs.sum(0), atol=1e-5)
    hmm = jh.HMM([1, 0, 0], trellis.Banded(weights), jh.emissions.Normal([0.0, 1.0, 2.0], 1.0))
    assert_allclose(hmm.transition, matrix, atol=1e-7)
    with pytest.raises(ValueError, match=r"sum of transition\[2\] is 0.5"):
        trellis.log_likelihood([1, 0, 0], trellis.Banded(np.full((3, 2), 0.5)), scores)
    with pytest.raises(ValueError, match="a different offset for each column"):
        trellis.Banded(weights, (0, 0))


def ctc_loss(logits, frames, labels, count):
    symbols = jnp.zeros(2 * len(labels) + 1, int).at[1::2].set(labels)
    states, skips = jnp.arange(len(symbols)), symbols != jnp.roll(symbols, -2)
    bands = jnp.log(jnp.stack([states >= 0, states >= 0, skips], 1))
    ends = jnp.log((states == 2 * count) | (states == 2 * count - 1))
    scores = jh.Sequences(jax.nn.log_softmax(logits)[None, :, :][..., symbols], frames[None])
    chain = jnp.log(states < 2), trellis.Banded(bands, (0, 1, 2))
    return -trellis.log_likelihood(*chain, scores, log=True, final=ends)[0]


def test_ctc_agrees_with_optax():
    rng = np.random.default_rng(0)
    logits, labels = np.float32(3 * rng.normal(size=(4, 30, 4))), rng.integers(1, 4, (4, 6))
    frames, counts = np.array([30, 12, 21, 5]), np.array([6, 3, 1, 0])
    paddings = np.arange(30) >= frames[:, None], np.arange(6) >= counts[:, None]

    def theirs(logits):
        return optax.ctc_loss(logits, 1.0 * paddings[0], labels, 1.0 * paddings[1]).sum()

    ours = jax.jit(
        jax.value_and_grad(lambda x: jax.vmap(ctc_loss)(x, frames, labels, counts).sum())
    )
    with jax.numpy_rank_promotion("allow"):
        expected = jax.value_and_grad(theirs)(logits)
    for found, value in zip(ours(logits), expected, strict=True):
        assert_allclose(found, value, rtol=1e-5, atol=3e-5)


def test_new_zeros_compile_nothing(compilations):
    rng, size = np.random.default_rng(0), 40
    scores, emission = rng.normal(size=(50, size)), jh.emissions.Normal(np.arange(size), 1.0)
    initial, y = np.full(size, 1 / size), 20 + scores[:, 0]
    for turn in range(3):
        compilations.clear()
        support = sum(np.eye(size)[rng.permutation(size)] for _ in range(3))
        matrix = support / 3
        bands = trellis.Banded(np.where(rng.random((size, 3)) < 0.1, -np.inf, 0))
        trellis.viterbi(np.zeros(size), bands, scores, log=True)
        expected = recursions(initial, matrix, scores)
        assert_allclose(trellis.smooth(initial, matrix, scores).probs, expected.smoothed, atol=1e-5)
        assert_allclose(trellis.viterbi(initial, matrix, scores).log_prob, expected.best, rtol=1e-5)
        jh.HMM(initial, matrix, emission).log_likelihood(y)
        assert turn == 0 or not compilations
