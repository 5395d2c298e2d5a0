"""Semi-Markov chains, against sums over segmentations and against plain HMMs."""

import itertools
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.sharding import Mesh
from scipy import stats
from scipy.special import logsumexp

import jaxhmm as jh
from jaxhmm import emissions
from jaxhmm.hmm.transitions import SemiMarkov
from jaxhmm.runtime.tuning import ACCELERATOR, tuned

EMBEDDED = np.array([[0, 0.7, 0.3], [0.5, 0, 0.5], [0.9, 0.1, 0]])
INITIAL = np.array([0.2, 0.5, 0.3])
NORMAL = emissions.Normal([0.0, 2.0, 4.0], 1.0)
FREE = np.array([[0.1, 0.2, 0.3, 0.4], [0, 0.5, 0, 0.5], [0.7, 0.3, 0, 0]])
FAMILIES = ["Poisson", "NegativeBinomial", "Categorical"]


def durations(family, scale=1.0):
    """The emission, and SciPy's log masses of the counts below 20,000."""
    mean, x = scale * np.array([1.5, 3.0, 0.4]), np.arange(20_000)[None]
    if family == "Poisson":
        return emissions.Poisson(mean), stats.poisson.logpmf(x, mean[:, None])
    if family == "Categorical":
        with np.errstate(divide="ignore"):
            return emissions.Categorical(FREE), np.log(np.pad(FREE, ((0, 0), (0, x.size - 4))))
    shape = np.array([0.3, 5.0, 1.0])
    logs = stats.nbinom.logpmf(x, shape[:, None], (shape / (shape + mean))[:, None])
    return emissions.NegativeBinomial(mean, shape), logs


def laws(log_masses, stationary):
    """The log initial law, and the (masses, tails) of the first stay and of the others."""

    def with_tails(logs):
        return logs, np.logaddexp.accumulate(logs[:, ::-1], 1)[:, ::-1]

    later = with_tails(log_masses)
    if not stationary:
        return np.log(INITIAL), later, later
    means = np.exp(logsumexp(later[1], 1))
    shares = np.linalg.matrix_power((EMBEDDED + np.eye(3)) / 2, 200)[0] * means
    return np.log(shares / shares.sum()), with_tails(later[1] - np.log(means)[:, None]), later


def path_score(path, scores, initial, first, later):
    runs = [(k, len(list(steps))) for k, steps in itertools.groupby(path)]
    total = initial[path[0]] + scores[np.arange(len(path)), path].sum()
    for index, (k, length) in enumerate(runs):
        total += (later if index else first)[index == len(runs) - 1][k, length - 1]
        total += np.log(EMBEDDED[runs[index - 1][0], k]) if index else 0
    return total


def enumerated(scores, *terms):
    paths = np.array(list(itertools.product(range(3), repeat=len(scores))))
    logs = np.array([path_score(path, scores, *terms) for path in paths])
    weights, states = np.exp(logs - logsumexp(logs)), np.eye(3)[paths]
    return SimpleNamespace(
        log_likelihood=logsumexp(logs),
        best=logs.max(),
        weights=weights,
        probs=np.einsum("p,ptk->tk", weights, states),
        pairs=np.einsum("p,pti,ptj->tij", weights, states[:, :-1], states[:, 1:]),
    )


def by_segments(scores, initial, first, later, add=logsumexp):
    """The O(T²) recursion over whole stays, which leaves none out."""
    with np.errstate(divide="ignore"):
        moves, sums = np.log(EMBEDDED), np.cumsum(np.vstack([np.zeros(3), scores]), 0)
    entering = np.zeros_like(scores)
    entering[0] = initial

    def ending(t, censored):
        lengths = later[censored][:, t::-1].T.copy()
        lengths[0] = first[censored][:, t]
        return add(entering[: t + 1] + lengths + sums[t + 1] - sums[: t + 1], axis=0)

    for t in range(len(scores) - 1):
        entering[t + 1] = add(ending(t, 0)[:, None] + moves, axis=0)
    return add(ending(len(scores) - 1, 1), axis=0)


def build(family, stationary=False, scale=1.0, emission=NORMAL):
    law, logs = durations(family, scale)
    hmm = jh.HMM("stationary" if stationary else INITIAL, SemiMarkov(EMBEDDED, law), emission)
    return hmm, laws(logs, stationary)


def scores_of(y, scale=1.0):
    return np.nan_to_num(stats.norm.logpdf(np.asarray(y)[:, None], [0, 2, 4], scale))


@pytest.mark.parametrize("stationary", [False, True])
@pytest.mark.parametrize("family", FAMILIES)
@given(seed=st.integers(0, 2**31))
def test_matches_the_sum_over_all_segmentations(family, stationary, seed):
    hmm, terms = build(family, stationary)
    rng = np.random.default_rng(seed)
    y = np.where(rng.random(5) < 0.2, np.nan, rng.normal(2, 2, 5))
    exact = enumerated(scores_of(y), *terms)
    smoothed, decoded = hmm.smooth(y, pairs=True), hmm.viterbi(y)
    np.testing.assert_allclose(smoothed.log_likelihood, exact.log_likelihood, atol=2e-5)
    np.testing.assert_allclose(smoothed.probs, exact.probs, atol=1e-5)
    np.testing.assert_allclose(smoothed.pair_probs, exact.pairs, atol=1e-5)
    np.testing.assert_allclose(decoded.log_prob, exact.best, atol=2e-5)
    assert path_score(np.asarray(decoded.states), scores_of(y), *terms) > exact.best - 1e-4
    shorter = enumerated(scores_of(y[:3]), *terms)
    np.testing.assert_allclose(hmm.filter(y).probs[2], shorter.probs[-1], atol=1e-5)


@pytest.mark.parametrize("stationary", [False, True])
def test_draws_follow_the_posterior_and_samples_the_prior(stationary):
    hmm, terms = build("NegativeBinomial", stationary)
    keys, y = jax.random.split(jax.random.key(0), 6000), np.array([0.5, 1.0, 3.0, 2.0])
    posterior = jax.vmap(lambda key: hmm.sample_posterior(key, y))(keys)
    prior = jax.vmap(lambda key: hmm.sample(key, 4)[0])(keys)
    for paths, scores in ((posterior, scores_of(y)), (prior, np.zeros((4, 3)))):
        counts = np.bincount(np.asarray(paths) @ 3 ** np.arange(3, -1, -1), minlength=81)
        expected = len(keys) * enumerated(scores, *terms).weights
        assert np.max(abs(counts - expected) / np.sqrt(expected + 1)) < 4.5


def geometric(stationary=False):
    stay = np.array([0.9, 0.8, 0.5])
    law = emissions.NegativeBinomial(stay / (1 - stay), 1.0)
    start, matrix = (
        "stationary" if stationary else INITIAL,
        np.diag(stay) + EMBEDDED * (1 - stay)[:, None],
    )
    return jh.HMM(start, SemiMarkov(EMBEDDED, law), NORMAL), jh.HMM(start, matrix, NORMAL)


@pytest.mark.parametrize(
    "how",
    [
        {},
        {"schedule": jh.Sequential()},
        {"schedule": jh.Windows(100)},
        {"mesh": True},
        {"tuning": {"cores": 2, "thread_steps": 1024, "chunk_overlap": 64}},
        {"tuning": {"chunk_numbers": 1024, "thread_steps": 1024, "cores": 1}},
        {"accelerator": True},
    ],
    ids=str,
)
@pytest.mark.optimised
def test_geometric_stays_are_the_plain_hmm(how):
    how = dict(how)
    semi, plain = geometric()
    y = np.array(plain.sample(jax.random.key(1), 9000)[1])
    y[1000:1100] = np.nan
    labels = np.where(np.arange(len(y)) % 500 == 7, 1, -1)
    y, labels = (np.split(x, [1, 1, 40, 6000]) for x in (y, labels))
    expected = plain.smooth(y, labels=labels), plain.viterbi(y, labels=labels)
    if "mesh" in how:
        how["mesh"] = Mesh(np.array(jax.devices()), ("devices",))
    base = [ACCELERATOR] * how.pop("accelerator", False)
    with tuned(*base, **how.pop("tuning", {})):
        smoothed, decoded = (
            semi.smooth(y, labels=labels, **how),
            semi.viterbi(y, labels=labels, **how),
        )
    np.testing.assert_allclose(smoothed.log_likelihood, expected[0].log_likelihood, rtol=3e-6)
    np.testing.assert_allclose(smoothed.probs.values, expected[0].probs.values, atol=2e-5)
    np.testing.assert_allclose(decoded.log_prob, expected[1].log_prob, rtol=3e-6)
    assert np.mean(np.asarray(decoded.states.values) != expected[1].states.values) < 1e-3


@pytest.mark.parametrize("stationary", [False, True])
def test_predictions_are_those_of_the_plain_hmm(stationary):
    semi, plain = geometric(stationary)
    y = plain.sample(jax.random.key(2), 60)[1]
    np.testing.assert_allclose(semi.residuals(y), plain.residuals(y), atol=1e-5)
    np.testing.assert_allclose(semi.forecast(y, 30).probs, plain.forecast(y, 30).probs, atol=1e-5)
    shares = plain.chain.stationary_distribution()
    np.testing.assert_allclose(semi.transition.stationary_distribution(), shares, rtol=1e-5)
    np.testing.assert_allclose(semi.transition.mean_stays(), [10, 5, 2], rtol=1e-5)
    np.testing.assert_allclose(semi.transition.stay_probabilities(2)[1], [0.2, 0.16], rtol=1e-5)


@pytest.mark.parametrize("stationary", [False, True])
@pytest.mark.parametrize("family", FAMILIES[:2])
@pytest.mark.parametrize("traced", [False, True])
def test_a_stay_far_longer_than_expected_is_not_cut(family, stationary, traced):
    hmm, terms = build(family, stationary, emission=NORMAL.replace(scale=0.01))
    path = np.repeat([1, 0, 1, 2, 0], [400, 3, 700, 2, 300])
    y = 2 * path + 0.01 * np.random.default_rng(0).normal(size=len(path))
    wrap = jax.jit if traced else lambda function: function
    decoded, smoothed = wrap(lambda hmm, y: (hmm.viterbi(y), hmm.smooth(y)))(hmm, y)
    np.testing.assert_array_equal(decoded.states, path)
    np.testing.assert_allclose(smoothed.probs, np.eye(3)[path], atol=1e-6)
    expected = path_score(path, scores_of(y, 0.01), *terms)
    np.testing.assert_allclose([decoded.log_prob, smoothed.log_likelihood], expected, atol=0.03)


@pytest.mark.parametrize("stationary", [False, True])
@pytest.mark.parametrize("family, scale", [("Poisson", 100), ("NegativeBinomial", 100)])
def test_long_stays_with_weak_evidence(family, scale, stationary, precision):
    hmm, terms = build(family, stationary, scale, NORMAL.replace(scale=4.0))
    y = np.array(hmm.sample(jax.random.key(3), 700)[1])
    y[100:400] = np.nan
    atol = 2e-3 if precision == "float32" else 1e-8
    expected = by_segments(scores_of(y, 4), *terms)
    np.testing.assert_allclose(hmm.log_likelihood(y), expected, rtol=0, atol=atol)
    expected = by_segments(scores_of(y, 4), *terms, add=np.max)
    np.testing.assert_allclose(hmm.viterbi(y).log_prob, expected, rtol=0, atol=atol)


@pytest.mark.parametrize("stationary", [False, True])
def test_derivatives_match_differences(stationary, float64):
    y = [np.repeat([0.0, 2, 4, 2], [4, 150, 3, 150]), np.array([1.0, 3.0, np.nan, 0.0])]

    def total(x):
        law = emissions.NegativeBinomial(jnp.exp(x[:3]), jnp.exp(x[3]))
        embedded = EMBEDDED + x[4] * np.array([[0, 1, -1], [0, 0, 0], [0, 0, 0]])
        start = "stationary" if stationary else INITIAL
        hmm = jh.HMM(start, SemiMarkov(embedded, law), NORMAL.replace(scale=jnp.exp(x[5])))
        return hmm.log_likelihood(y) @ np.array([1.0, 2.0])

    x, direction = np.array([0.5, 1, 0, 0.3, 0.1, -1]), np.array([1, -1, 0.5, 2, 0.3, 1])
    gradient = jax.jit(jax.grad(total))
    differences = [(total(x + h) - total(x - h)) / 2e-5 for h in 1e-5 * np.eye(6)]
    np.testing.assert_allclose(gradient(x), differences, rtol=1e-5, atol=1e-6)
    curvature = (gradient(x + 1e-5 * direction) - gradient(x - 1e-5 * direction)) / 2e-5
    np.testing.assert_allclose(jax.jvp(gradient, (x,), (direction,))[1], curvature, 1e-5, 1e-6)


@pytest.mark.parametrize("family, stationary", [("Poisson", True), ("Categorical", False)])
def test_a_filter_resumes_in_the_middle_of_a_stay(family, stationary):
    hmm = build(family, stationary, scale=10)[0]
    y = np.asarray(hmm.sample(jax.random.key(4), 90)[1])
    whole, part = hmm.filter(y), None
    for piece in np.split(y, [0, 1, 40, 41, 41]):
        part = hmm.filter(piece, previous=part)
    np.testing.assert_allclose(part.probs, whole.probs[41:], atol=1e-5)
    np.testing.assert_allclose(part.log_likelihood, whole.log_likelihood, rtol=1e-6)

    many = hmm.filter([y[30:], y, y[:0]], previous=hmm.filter([y[:30], y[:0], y]))
    np.testing.assert_allclose(many.log_likelihood, np.full(3, whole.log_likelihood), rtol=1e-6)

    def step(previous, value):
        now = hmm.filter(value[None], previous=previous)
        return now, now.probs[0]

    probs = jax.lax.scan(step, hmm.filter(y[:1]), y[1:])[1]
    np.testing.assert_allclose(probs, whole.probs[1:], atol=1e-4)


def test_a_resumed_filter_follows_a_stay_of_any_length():
    hmm, terms = build("Poisson", emission=NORMAL.replace(scale=0.01))
    part, y = None, np.full(1500, 2.0)
    for piece in np.split(y, 15):
        part = hmm.filter(piece, previous=part)
    expected = path_score(np.ones(1500, int), scores_of(y, 0.01), *terms)
    np.testing.assert_allclose(part.log_likelihood, expected, atol=0.02)
    # Under jit its ages are fixed, and it says so when they run out.
    resumed = jax.jit(lambda y, previous: hmm.filter(y, previous=previous).log_likelihood)
    assert np.isnan(resumed(y, hmm.filter(y[:1])))


def test_impossible_and_invalid_data():
    hmm = build("Categorical")[0]
    assert hmm.log_likelihood(np.zeros(5), labels=np.zeros(5)) == -np.inf
    with pytest.warns(UserWarning, match="No path"):
        assert hmm.viterbi(np.zeros(5), labels=np.zeros(5)).states.tolist() == [-1] * 5
    for method in (hmm.log_likelihood, hmm.viterbi):
        with pytest.raises(ValueError, match=r"y\[1\] is inf"):
            method([0, np.inf])


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda hmm: SemiMarkov(np.full((3, 3), 1 / 3), hmm.transition.durations), "another state"),
        (lambda hmm: SemiMarkov(EMBEDDED, emissions.Gamma([1.0] * 3, 1.0)), "one count"),
        (lambda hmm: SemiMarkov(EMBEDDED, emissions.Poisson), "one count"),
        (lambda hmm: SemiMarkov(EMBEDDED, emissions.Poisson([1.0, 2.0])), "has 2 states"),
        (lambda hmm: hmm.smooth([0.0], backward=True), "age of the stay"),
        (lambda hmm: hmm.smooth([0.0], schedule=jh.Associative()), "no associative"),
        (lambda hmm: jh.PathStream(hmm), "lengths of stays"),
        (lambda hmm: hmm.chain, "not one matrix"),
        (lambda hmm: hmm.filter([0.0], previous=geometric()[1].filter([0.0])), "previous"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(ValueError, match=message):
        call(build("Poisson")[0])
