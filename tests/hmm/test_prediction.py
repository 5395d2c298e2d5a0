"""Covariates, labels, posterior paths, forecasts, residuals and segments."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

import jaxhmm as jh
from jaxhmm import emissions
from tests.trellis.reference import enumerate_paths, recursions

INITIAL, TRANSITION = np.array([0.3, 0.7]), np.array([[0.9, 0.1], [0.2, 0.8]])
MEANS = np.array([0.0, 2.0])
HMM = jh.HMM(INITIAL, TRANSITION, emissions.Normal(MEANS, 1))
Y = np.array([0.2, 1.4, 0.9, 2.5])
SCORES = stats.norm.logpdf(Y[:, None], MEANS)


def test_the_inputs_of_a_step_drive_the_move_into_it():
    slopes, inputs = np.array([[0.5, 2], [-1, 0]]), np.array([9, -1, 0.5, 2])
    matrices = special.softmax(np.log(TRANSITION) + inputs[:, None, None] * slopes, -1)
    expected = recursions(INITIAL, matrices, SCORES).smoothed
    logistic = jh.HMM(INITIAL, jh.transitions.Logistic(TRANSITION, slopes), HMM.emission)
    assert_allclose(logistic.smooth(Y, inputs=inputs).probs, expected, atol=1e-5)
    for given in (matrices, matrices[1:]):
        assert_allclose(jh.HMM(INITIAL, given, HMM.emission).smooth(Y).probs, expected, atol=1e-5)
    switches = jh.transitions.Logistic(np.full((2, 2), 0.5), [[0, 50], [50, 0]])
    hmm = jh.HMM([1, 0], switches, HMM.emission)
    assert hmm.sample(jax.random.key(0), 4, inputs=[1, -1, 1, -1])[0].tolist() == [0, 0, 1, 1]


def test_known_labels():
    scores = SCORES + np.array([[0, 0], [0, -np.inf], [0, 0], [0, 0]])
    result = HMM.log_likelihood(Y, labels=[-1, 0, np.nan, -1])
    assert_allclose(result, recursions(INITIAL, TRANSITION, scores).log_likelihood, rtol=1e-6)
    with pytest.raises(ValueError, match=r"labels\[1\] is 2"):
        HMM.log_likelihood(Y, labels=[0, 2, 0, 0])


def test_posterior_paths_have_the_enumerated_law():
    count = 20_000
    batch = jh.Sequences(np.tile(Y, (count, 1)))
    drawn = HMM.sample_posterior(jax.random.key(0), batch).padded @ [8, 4, 2, 1]
    law = special.softmax(enumerate_paths(INITIAL, TRANSITION, SCORES)[1])
    assert stats.chisquare(np.bincount(drawn, minlength=16), count * law).pvalue > 1e-3


def test_forecasts():
    last = recursions(INITIAL, TRANSITION, SCORES).filtered[-1]
    laws = np.stack([last @ np.linalg.matrix_power(TRANSITION, h) for h in (1, 2, 3)])
    forecast = HMM.forecast(Y, 3)
    assert_allclose(forecast.probs, laws, atol=1e-6)
    assert_allclose(forecast.mean, laws @ MEANS, atol=1e-5)
    assert_allclose(forecast.std**2, 1 + laws @ MEANS**2 - (laws @ MEANS) ** 2, atol=1e-5)
    density = laws @ stats.norm.pdf(1.5, MEANS)
    assert_allclose(forecast.log_prob(np.full(3, 1.5)), np.log(density), atol=1e-5)


def test_residuals():
    filtered = recursions(INITIAL, TRANSITION, SCORES).filtered
    predicted = np.vstack([INITIAL, filtered[:-1] @ TRANSITION])
    expected = stats.norm.ppf(np.sum(predicted * stats.norm.cdf(Y[:, None], MEANS), 1))
    assert_allclose(HMM.residuals(np.append(Y, np.nan)), np.append(expected, np.nan), atol=1e-5)


def test_randomised_residuals_of_counts_are_normal():
    hmm = jh.HMM(INITIAL, TRANSITION, emissions.Poisson([0.5, 4]))
    _, y = hmm.sample(jax.random.key(0), 2000)
    assert stats.kstest(hmm.residuals(y, key=jax.random.key(1)), "norm").pvalue > 1e-3


def test_segments_end_with_their_sequence():
    table = jh.segments([[1, 1, 0], [], [0, 0]])
    assert table.dtype.names == ("sequence", "state", "start", "stop", "length")
    assert table.tolist() == [(0, 1, 0, 2, 2), (0, 0, 2, 3, 1), (2, 0, 0, 2, 2)]
    assert len(jh.segments([])) == 0


def test_an_autoregression_forecasts_many_steps():
    slopes = np.array([[0.9, -0.2], [-0.5, 0.3]])
    lines = jh.emissions.Regression([1e5 * 0.3, 1e5 * 1.2 + 2], slopes, [1.0, 4.0])
    hmm = jh.HMM([0.5, 0.5], [[0.8, 0.2], [0.3, 0.7]], lines)
    y, past = jh.emissions.lagged(1e5 + np.array([0.0, 1, 0.5, 2]), order=2)
    forecast, last = hmm.forecast(y, 3, inputs=past), hmm.filter(y, inputs=past).probs[-1]
    # Along each path of states, the outputs are linear in three shocks.
    weights, means, variances = [], [], []
    for path in np.ndindex(2, 2, 2):
        matrix, values = np.asarray(hmm.transition, float), [np.r_[x, 0, 0, 0] for x in (0.5, 2)]
        weights.append((last @ matrix)[path[0]] * matrix[path[:2]] * matrix[path[1:]])
        for step, state in enumerate(path):
            own = np.r_[2 * state, (1 + state) * np.eye(3)[step]]
            values.append(own + slopes[state] @ np.array(values[:-3:-1]))
        means.append(np.array(values)[2:, 0])
        variances.append(np.sum(np.array(values)[2:, 1:] ** 2, 1))
    mean = np.average(means, 0, weights)
    np.testing.assert_allclose(np.asarray(forecast.mean, float) - 1e5, mean, atol=1e-3)
    spread = np.average(np.array(variances) + (np.array(means) - mean[None]) ** 2, 0, weights)
    np.testing.assert_allclose(forecast.std, spread**0.5, rtol=1e-4)
    with pytest.raises(ValueError, match="future_inputs"):
        hmm.forecast(y, 3, inputs=np.ones((4, 2)))
