"""Baum-Welch from a given start."""

import jax
import numpy as np
import pytest

import jaxhmm as jh
from jaxhmm import emissions


def test_one_step_of_the_worked_example(precision):
    counts = np.array([[0, 1, 2], [2, 3, 2], [2, 2, 7]])
    emission = emissions.Categorical([[0.9, 0.1], [0.5, 0.5], [0.2, 0.8]])
    hmm = jh.HMM([0.25, 0.5, 0.25], counts / counts.sum(1, keepdims=True), emission)
    with pytest.warns(UserWarning, match="did not converge in 1 step"):
        fit = jh.fit_em(hmm, [0, 0, 0, 1], max_steps=1)
    expected = [
        [0, 0.429576, 0.570424],
        [0.364896, 0.440734, 0.19437],
        [0.254179, 0.188482, 0.557339],
    ]
    np.testing.assert_allclose(fit.model.transition, expected, atol=2e-6)
    np.testing.assert_allclose(fit.model.emission.probs[:, 0], [0.973597, 0.835842, 0.44395], 5e-6)
    np.testing.assert_allclose(fit.history, [-2.921140649, -2.0487211], 1e-6)
    assert not fit.converged and fit.log_likelihood == fit.history[-1]
    assert fit.model.transition[0, 0] == 0 and fit.num_parameters == 2 + 5 + 3


def test_a_saddle_is_left(precision):
    emission = emissions.Categorical([[0.501, 0.499], [0.499, 0.501]])
    fit = jh.fit_em(jh.HMM([0.5, 0.5], np.full((2, 2), 0.5), emission), [0] * 5 + [1] * 5)
    assert fit.log_likelihood == pytest.approx(-2.502012, abs=1e-4)


def test_separated_states_get_their_own_averages(start, three_levels, compilations):
    states, y = three_levels
    fit = jh.fit_em(start, y)
    np.testing.assert_allclose(
        fit.model.emission.mean, [y[states == k].mean() for k in range(3)], 1e-5
    )
    np.testing.assert_allclose(
        fit.model.emission.scale, [y[states == k].std() for k in range(3)], 1e-5
    )
    assert fit.converged and np.all(np.diff(fit.history) > -1e-4)
    compilations.clear()
    assert len(jh.fit_em(start, y[:111] + 1, max_steps=300, tol=0).history) == 301
    assert not compilations


def test_empty_and_last_states_are_reported(three_levels):
    y = np.where(three_levels[0] == 2, np.nan, three_levels[1])
    hmm = jh.HMM(np.ones(3) / 3, 0.7 * np.eye(3) + 0.1, emissions.Normal([1.0, 8, 1000], 2.0))
    with pytest.warns(UserWarning, match=r"states \[2\] explain none"):
        empty = jh.fit_em(hmm, y[~np.isnan(y)])
    with pytest.warns(UserWarning) as caught:
        last = jh.fit_em(hmm, np.append(y[~np.isnan(y)], 1000))
    assert "[2] are never left" in str(caught[0].message)
    for fit in (empty, last):
        assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(fit.model))
        np.testing.assert_allclose(fit.model.transition[2], [0.1, 0.1, 0.8], 1e-5)
        assert fit.model.emission.mean[2] == 1000 and fit.converged


def test_a_start_far_from_the_data_does_not_collapse(three_levels):
    y = three_levels[1][:20] + 1e4
    fit = jh.fit_em(jh.HMM([1.0], [[1.0]], emissions.Normal([0.0], 1.0)), y)
    assert float(fit.model.emission.scale[0]) == pytest.approx(y.std(), rel=1e-3)


def test_frozen_parameters_labels_and_a_prior(start, three_levels):
    states, y = three_levels
    labels, prior = (states + 1) % 3, jh.Prior(transition=0.5)
    fit = jh.fit_em(start, y, labels=labels, frozen=["emission.mean", "initial"], prior=prior)
    counts = np.full((3, 3), 0.5)
    np.add.at(counts, (labels[:-1], labels[1:]), 1)
    np.testing.assert_allclose(fit.model.transition, counts / counts.sum(1, keepdims=True), 1e-5)
    about_the_frozen_means = [np.mean((y[labels == k] - m) ** 2) for k, m in enumerate([1, 8, 22])]
    np.testing.assert_allclose(fit.model.emission.scale**2, about_the_frozen_means, 1e-5)
    assert fit.model.emission.mean.tolist() == [1, 8, 22] and fit.num_parameters == 9
    log_prior = 0.5 * np.log(fit.model.transition).sum()
    assert fit.history[-1] - fit.log_likelihood == pytest.approx(log_prior, abs=1e-3)


def test_a_prior_keeps_unseen_outcomes_possible():
    y = np.array([[2, 0], [4, 0], [3, 0]])
    hmm = jh.HMM([1.0], [[1.0]], emissions.Poisson([[1.0, 1.0]]))
    with pytest.warns(UserWarning, match=r"emission.rate.*\[1\].*-inf; pass prior="):
        fit = jh.fit_em(hmm, y)
    with pytest.warns(UserWarning, match="no state can emit"):
        assert fit.model.log_likelihood(y + 1) == -np.inf
    assert np.isfinite(jh.fit_em(hmm, y, prior=1.0).model.log_likelihood(y + 1))


def test_a_duplicated_column_is_held_at_the_floor(three_levels):
    y = np.column_stack([three_levels[1], 2 * three_levels[1]])
    emission = emissions.MultivariateNormal([[0, 0], [15, 30]], [25 * np.eye(2)] * 2)
    with pytest.warns(UserWarning, match="collapsed"):
        fit = jh.fit_em(jh.HMM([0.5, 0.5], np.full((2, 2), 0.5), emission), y)
    assert np.isfinite(fit.log_likelihood) and fit.converged and fit.collapsed
    emissions.MultivariateNormal(fit.model.emission.mean, fit.model.emission.covariance)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"y": [1.0, np.inf] * 50}, r"y\[1\] is inf"),
        ({"y": [np.nan] * 100}, "Every entry of y is missing"),
        ({"y": []}, "no steps"),
        ({"frozen": "emission.rate"}, "frozen names 'emission.rate', but .* emission.scale"),
        ({"max_steps": -1}, "max_steps is -1"),
        ({"tol": np.nan}, "tol is nan"),
        ({"prior": -1}, "Prior is -1"),
        ({"prior": lambda model: 0}, "needs fit_gradient"),
        ({"hmm": emissions.Normal}, "must be an HMM"),
    ],
)
def test_bad_input(start, three_levels, options, message):
    with pytest.raises(ValueError, match=message):
        jh.fit_em(**{"hmm": start, "y": three_levels[1]} | options)
