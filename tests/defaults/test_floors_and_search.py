"""Floors stop only real collapse, and the search answers for all of the data."""

import jax
import numpy as np
import pytest
from scipy import stats

import jaxhmm as jh
from jaxhmm import dynamics, emissions, observations
from jaxhmm.fitting import restarts

KEY = jax.random.key(0)
STATES = np.arange(240) // 20 % 2


@pytest.mark.parametrize("sentinel", [999999, -9.96921e36])
@pytest.mark.parametrize("family", [emissions.Normal, emissions.MultivariateNormal])
def test_a_sentinel_leaves_the_other_states_alone(family, sentinel):
    y = 0.01 * np.random.default_rng(0).normal(10.0 * STATES)
    expected = [(y[1:][STATES[1:] == k].mean(), y[1:][STATES[1:] == k].std()) for k in (0, 1)]
    y[0] = sentinel
    with pytest.warns(UserWarning, match="collapsed"):
        emission = jh.fit(y, family, 3, KEY).model.emission
    scale = emission.scale if family is emissions.Normal else np.sqrt(emission.covariance)
    found = np.c_[np.ravel(emission.mean), np.ravel(scale)]
    np.testing.assert_allclose(found[:2] if sentinel > 0 else found[1:], expected, atol=3e-5)


@pytest.mark.parametrize("strength", [600, 1e5])
def test_a_strong_common_signal(strength):
    rng = np.random.default_rng(0)
    y = strength * rng.normal(size=(240, 1)) + rng.normal(size=(240, 3)) * (1 + 9 * STATES[:, None])
    fit = jh.fit(y, emissions.MultivariateNormal, 2, KEY, num_starts=8)
    # The same data as the signal and two differences, which are nearly independent.
    turned = np.c_[y[:, 0] / strength, y[:, 1:] - y[:, :1]]
    expected = jh.fit(turned, emissions.MultivariateNormal, 2, KEY, num_starts=8)
    assert not fit.collapsed and fit.converged
    total = fit.log_likelihood + 240 * np.log(strength)
    assert total == pytest.approx(expected.log_likelihood, abs=0.01)
    ours, theirs = (one.standard_errors().emission for one in (fit, expected))
    np.testing.assert_allclose(ours.mean[:, 0] / strength, theirs.mean[:, 0], 0.02)
    np.testing.assert_allclose(
        ours.covariance[:, 0, 0] / strength**2, theirs.covariance[:, 0, 0], 0.02
    )
    assert float(fit.model.log_likelihood(y)) == pytest.approx(fit.log_likelihood, abs=0.01)


def test_states_whose_spreads_differ_by_nine_orders():
    y = np.random.default_rng(0).normal(0, np.array([1e-9, 1])[STATES])
    fit = jh.fit(y, emissions.Normal, 2, KEY)
    expected = [y[k == STATES].std() for k in (0, 1)]
    np.testing.assert_allclose(np.sort(fit.model.emission.scale), expected, 1e-3)


def test_a_narrow_gamma_law_has_not_collapsed():
    y = np.random.default_rng(0).normal(101325, 1, 240)
    fit = jh.fit(y, emissions.Gamma, 1, KEY)
    assert fit.log_likelihood == pytest.approx(
        stats.norm.logpdf(y, y.mean(), y.std()).sum(), abs=0.01
    )


def test_tails_heavier_than_cauchys():
    y = np.random.default_rng(0).standard_t(0.5, 240)
    fit = jh.fit(y, emissions.StudentT, 1, KEY)
    expected = stats.t.logpdf(y, *stats.t.fit(y, 0.5, loc=0, scale=1)).sum()
    assert fit.log_likelihood == pytest.approx(expected, abs=0.01)


@pytest.fixture(params=["whole", "pieces"])
def long_data(request, monkeypatch):
    """20,000 steps are more than the starts see, and with small pieces, more than the race does."""
    if request.param == "pieces":
        monkeypatch.setattr(restarts, "_PIECES", 16)
        monkeypatch.setattr(restarts, "_PIECE", 256)
    rng = np.random.default_rng(0)
    return rng, np.cumsum(rng.random(20_000) < 0.02) % 2


@pytest.mark.parametrize("name", ["Categorical", "Poisson", "Bernoulli", "Gamma"])
def test_an_outcome_that_occurs_once(name, long_data):
    rng, states = long_data
    y = {
        "Categorical": 1.0 * rng.integers(2, size=len(states)) + states,
        "Poisson": np.c_[rng.poisson(1 + 5 * states), 0.0 * states],
        "Bernoulli": np.c_[rng.random(len(states)) < 0.1 + 0.8 * states, 0.0 * states],
        "Gamma": rng.gamma(2 + 20 * states),
    }[name]
    y[16751] = {"Categorical": 3, "Gamma": 0}.get(name, 1)
    fit = jh.fit(y, getattr(emissions, name), 2, KEY, num_starts=4)
    assert fit.converged and np.mean(fit.model.viterbi(y).states == states) > 0.98


@pytest.mark.parametrize(
    ("mean", "scale", "length"), [(-4, 1, 12), (3, 1, 40), (0, 0.02, 200), (6, 0.1, 100)]
)
@pytest.mark.optimised
def test_a_rare_state_is_found(mean, scale, length, long_data):
    rng, states = long_data
    y = rng.normal(6.0 * states)
    y[7000 : 7000 + length] = episode = rng.normal(mean, scale, length)
    emission = jh.fit(y, emissions.Normal, 3, KEY, num_starts=4).model.emission
    gaps = np.c_[emission.mean - episode.mean(), emission.scale - episode.std()]
    assert abs(gaps).max(1).min() < 0.25 * scale


def test_a_fit_by_samples_counts_its_steps():
    start = jh.StateSpaceModel(dynamics.LinearGaussian(0.5, 0.5), observations.Poisson())
    with pytest.warns(UserWarning, match="did not converge in 100 steps"):
        jh.fit_gradient(start, STATES, method="sampling", max_steps=100)


def test_a_start_whose_states_are_the_same_is_reported():
    start = jh.HMM([0.5, 0.5], np.full((2, 2), 0.5), emissions.Normal([1.0, 1.0], 2.0))
    with pytest.warns(UserWarning, match="nothing tells them apart"):
        jh.fit_em(start, np.random.default_rng(0).normal(3.0 * STATES))


@pytest.mark.parametrize(("variance", "scale"), [(1e-9, 1.0), (1.0, 1e-5)])
def test_a_variance_that_starts_too_small_to_matter(variance, scale):
    rng = np.random.default_rng(0)
    y = np.cumsum(0.3 * rng.normal(size=240)) + rng.normal(size=240)
    found, expected = (
        jh.fit_gradient(jh.StateSpaceModel(dynamics.RandomWalk(q), observations.Normal(s)), y)
        for q, s in ((variance, scale), (0.1, 1.0))
    )
    assert found.converged and found.log_likelihood == pytest.approx(
        expected.log_likelihood, abs=0.01
    )
