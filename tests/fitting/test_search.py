"""Fits from the data alone."""

import jax
import numpy as np
import pytest
from scipy import optimize, special

import jaxhmm as jh
from jaxhmm import emissions
from jaxhmm.fitting import restarts


def test_every_key_finds_the_states_in_the_same_order(three_levels, compilations):
    states, y = three_levels
    expected = [y[states == k].mean() for k in range(3)]
    for seed in range(20):
        key = jax.random.key(seed)
        compilations.clear()
        fit = jh.fit(y, emissions.Normal, 3, key)
        assert seed == 0 or not compilations
        np.testing.assert_allclose(fit.model.emission.mean, expected, atol=1e-4)


@pytest.mark.parametrize(("factor", "offset"), [(1e-4, 0), (1, 1e4), (1e12, 0)])
def test_units_and_offsets(three_levels, key, factor, offset):
    y = three_levels[1]
    plain, moved = (jh.fit(x, emissions.Normal, 3, key).model for x in (y, y * factor + offset))
    np.testing.assert_allclose(
        (moved.emission.mean - offset) / factor, plain.emission.mean, atol=2e-3
    )
    np.testing.assert_allclose(moved.emission.scale / factor, plain.emission.scale, 1e-3)
    np.testing.assert_allclose(moved.transition, plain.transition, atol=1e-5)


def test_a_spread_that_float32_cannot_hold(three_levels, key):
    states, y = three_levels
    means = jh.fit(1e8 + y, emissions.Normal, 3, key).model.emission.mean
    np.testing.assert_allclose(means - 1e8, [y[states == k].mean() for k in range(3)], atol=1e-4)


def test_restarts_prefer_a_fit_that_did_not_collapse(start, three_levels, key):
    y = three_levels[1].copy()
    y[45:49] = 26.0
    stuck = jh.HMM(start.initial, start.transition, emissions.Normal([0.0, 15, 26], [1, 5, 0.1]))
    with pytest.warns(UserWarning, match=r"\[2\] have collapsed"):
        collapsed = jh.fit_em(stuck, y)
    assert collapsed.collapsed and np.isfinite(collapsed.log_likelihood) and collapsed.converged
    assert not jh.fit(y, emissions.Normal, 3, key).collapsed


@pytest.mark.parametrize("stuck", [slice(30), slice(None)])
def test_a_stuck_sensor(key, stuck):
    y = np.random.default_rng(0).normal(5, 1, 120)
    y[stuck] = 0
    with pytest.warns(UserWarning, match="collapsed"):
        fit = jh.fit(y, emissions.Normal, 3, key)
    assert np.isfinite(fit.log_likelihood) and np.all(fit.model.emission.scale > 0)


def test_a_few_labels_name_the_states(three_levels, key):
    states, y = three_levels
    labels = np.where(np.arange(120) % 30 == 0, 2 - states, -1)
    fit = jh.fit(y, emissions.Normal, 3, key, labels=labels)
    np.testing.assert_allclose(fit.model.emission.mean, [20, 10, 0], atol=0.4)


def test_long_data_races_on_pieces(three_levels, key, monkeypatch):
    whole = jh.fit(three_levels[1], emissions.Normal, 3, key)
    monkeypatch.setattr(restarts, "_PIECES", 6)
    monkeypatch.setattr(restarts, "_PIECE", 8)
    fit = jh.fit(three_levels[1], emissions.Normal, 3, key)
    assert fit.log_likelihood == pytest.approx(whole.log_likelihood, abs=1e-3)


def test_autoregression_far_from_the_origin(key):
    states = np.arange(2000) // 100 % 2
    truth = emissions.Regression([0.0, 0.0], [[-0.6], [0.9]], [1.0, 1.0])
    y, past = emissions.lagged(1e4 + np.float64(truth.simulate(key, states)))
    fit = jh.fit(y, emissions.Regression, 2, key, inputs=past, num_starts=8)
    found = fit.model.emission
    np.testing.assert_allclose(np.sort(found.coefficients[:, 0]), [-0.6, 0.9], atol=0.06)
    np.testing.assert_allclose(found.intercept / (1 - found.coefficients[:, 0]), 1e4, atol=1)
    assert fit.num_observations == 1999 and fit.num_parameters == 1 + 2 + 6


def test_the_offset_of_a_covariate_does_not_matter(three_levels, key):
    y, u = three_levels[1], np.random.default_rng(2).normal(size=120)
    near, far = (jh.fit(y, emissions.Normal, 3, key, inputs=x, num_starts=4) for x in (u, u + 1000))
    assert far.log_likelihood == pytest.approx(near.log_likelihood, abs=0.02)
    assert far.log_likelihood == pytest.approx(float(far.model.log_likelihood(y, inputs=u + 1000)))
    # At a covariate of 0 the moves are all but certain, and their errors would mean nothing.
    errors = far.standard_errors().transition
    assert np.isnan(errors.baseline[np.asarray(far.model.transition.baseline) < 1e-14]).all()
    assert np.isnan(errors.baseline).any() and np.isfinite(errors.coefficients).any()


def test_frozen_parameters_keep_their_values_and_their_states(three_levels, key):
    states, y = three_levels
    pattern = emissions.Normal([20.0, 0.0, 10.0], 5.0)
    fit = jh.fit(y, pattern, 3, key, frozen=["emission.mean", "initial"])
    assert fit.model.emission.mean.tolist() == [20, 0, 10] and fit.num_parameters == 9
    np.testing.assert_allclose(fit.model.initial, 1 / 3, 1e-6)
    expected = [np.sqrt(np.mean((y[states == k] - 10 * k) ** 2)) for k in (2, 0, 1)]
    np.testing.assert_allclose(fit.model.emission.scale, expected, 1e-4)


def test_a_pattern_keeps_its_zeros(three_levels, key):
    y = three_levels[1][np.r_[0:20, 60:80, 100:120]].repeat(2)
    moves = [[0.5, 0.5, 0], [0, 0.5, 0.5], [0, 0, 1]]
    fit = jh.fit(y, jh.HMM([1, 0, 0], moves, emissions.Normal(np.zeros(3), 1.0)), 3, key)
    np.testing.assert_allclose(fit.model.emission.mean, y.reshape(3, -1).mean(1), atol=1e-4)
    expected = np.array([[39, 1, 0], [0, 39, 1], [0, 0, 40]]) / 40
    np.testing.assert_allclose(fit.model.transition, expected, 1e-4)


def test_covariates_of_known_moves_give_logistic_regressions(three_levels, key):
    rng = np.random.default_rng(0)
    u, states = rng.normal(size=120), np.zeros(120, int)
    for t in range(1, 120):
        # State 1 is left exactly when u > 0, so the coefficient of that move is infinite.
        after = [rng.random() < special.expit(u[t]), 2 if u[t] > 0 else 1, 2 * (rng.random() < 0.5)]
        states[t] = after[states[t - 1]]
    y = 10.0 * states + three_levels[1] - 10 * three_levels[0]
    fit = jh.fit(y, emissions.Normal, 3, key, inputs=u, num_starts=4)
    x, left = np.c_[np.ones(119), u[1:]][states[:-1] == 0], states[1:][states[:-1] == 0]
    best = optimize.root(lambda b: x.T @ (left - special.expit(x @ b)), [0, 0]).x
    chance = special.expit(x @ best)
    error = np.linalg.inv(x.T * chance * (1 - chance) @ x)[1, 1] ** 0.5
    errors = fit.standard_errors().transition.coefficients[..., 0]
    assert fit.model.transition.coefficients[0, 1, 0] == pytest.approx(best[1], abs=5e-3)
    assert errors[0, 1] == pytest.approx(error, 5e-3)
    assert np.isnan(errors[[0, 1, 1, 2], [2, 0, 2, 1]]).all() and not np.diagonal(errors).any()


def test_lags_respect_ends_and_gaps():
    y, past = emissions.lagged([[1.0, 2, 3, np.nan, 5, 6, 7], [8.0, 9, 10]], order=2)
    np.testing.assert_array_equal(y[0], [np.nan, np.nan, 3, np.nan, np.nan, np.nan, 7])
    assert past[1].tolist() == [[0, 0], [0, 0], [9, 8]]


def test_mixtures_separate_their_components(key):
    rng = np.random.default_rng(0)
    y = np.where(np.arange(128) // 32 % 2, 40, 0) + rng.choice([-5, 5], 128) + rng.normal(size=128)
    means = jh.fit(y, emissions.Mixture, 2, key).model.emission.components.mean
    np.testing.assert_allclose(np.sort(means.reshape(2, 2)), [[-5, 5], [35, 45]], atol=0.5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"y": [1, 2, -1, 3]}, r"y\[2\] is -1"),
        ({"y": [1, 2, np.inf, 3], "family": emissions.Categorical}, r"y\[2\] is inf"),
        ({"y": [1, 2, 1e12, 3], "family": emissions.Categorical}, "Labels"),
        ({"y": [1, 2, 170, 3], "family": emissions.VonMises}, "radians"),
        ({"num_states": 0}, "num_states is 0"),
        ({"num_states": 9}, "4 steps"),
        ({"family": "poisson"}, "family is 'poisson'"),
        ({"family": emissions.Binomial}, "trials"),
        ({"family": emissions.Regression}, "inputs="),
        ({"family": [emissions.Normal] * 2}, "1 columns, but the families cover 2"),
        ({"frozen": "emission.rate"}, "gives no value"),
        ({"key": 0}, "key is 0"),
    ],
)
def test_bad_input(key, options, message):
    defaults = {"y": [1, 2, 0, 3], "family": emissions.Poisson, "num_states": 2, "key": key}
    with pytest.raises(ValueError, match=message):
        jh.fit(**defaults | options)
