"""Published and independently computed fits, in float32 and with default settings."""

import re

import numpy as np
import pytest

import jaxhmm as jh
from benchmarks.real_fits import BEST, problem, slack
from jaxhmm import emissions

# The benchmark runs the variants that are left out here.
CASES = [case for case in BEST if not re.search("4 states|geyser, 2|geyser.*stationary", case)]


@pytest.mark.filterwarnings("ignore:The data never shows")
@pytest.mark.parametrize("case", CASES)
@pytest.mark.optimised
def test_the_best_known_fit_is_reached(case, data_folder, key):
    fit = jh.fit(**problem(case, data_folder), key=key)
    assert fit.converged and fit.log_likelihood == pytest.approx(BEST[case], abs=slack(case))


def test_earthquakes_with_standard_errors(data_folder, key):
    y = problem("earthquakes, 3 states", data_folder)["y"]
    comparison = jh.compare_states(y, emissions.Poisson, [2, 3], key, stationary=True)
    fit, errors = comparison.fits[3], comparison.fits[3].standard_errors()
    assert comparison.best is fit and repr(comparison).endswith("700.98  best")
    np.testing.assert_allclose(fit.model.emission.rate, [13.1457, 19.7210, 29.7144], 1e-4)
    np.testing.assert_allclose(errors.emission.rate, [0.6605, 0.8702, 1.6798], 1e-3)
    assert np.argwhere(np.isnan(errors.transition)).tolist() == [[2, 0]]
    assert "rate: 13.15 ± 0.66  19.72 ± 0.87  29.71 ± 1.7" in repr(fit)

    start = jh.HMM(np.ones(3) / 3, 0.7 * np.eye(3) + 0.1, emissions.Poisson([10, 20, 25]))
    assert jh.fit_em(start, y, stationary=True).log_likelihood == pytest.approx(-329.4603, abs=1e-3)


def test_em_from_a_sticky_start_segments_the_genome(data_folder):
    y = problem("genome, 2 states", data_folder)["y"]
    emission = emissions.Categorical([[0.27, 0.21, 0.2, 0.32], [0.24, 0.25, 0.3, 0.21]])
    fit = jh.fit_em(jh.HMM([0.5, 0.5], [[0.9999, 0.0001], [0.0001, 0.9999]], emission), y)
    path = fit.model.viterbi(y)
    assert fit.log_likelihood == pytest.approx(-66678.0713, abs=0.03)
    assert (np.flatnonzero(np.diff(path.states)) + 1).tolist() == [
        176,
        22499,
        31224,
        33186,
        38365,
        46493,
    ]
    assert float(path.log_prob) == pytest.approx(-66700.2163, abs=0.03)


def test_the_published_model_of_response_times(data_folder):
    emission = emissions.Product(
        [emissions.Normal([5.52, 6.39], [0.202, 0.24]), emissions.Bernoulli([0.528, 0.902])]
    )
    hmm = jh.HMM([0, 1], [[0.899, 0.101], [0.084, 0.916]], emission)
    total = hmm.log_likelihood(problem("speed, 2 states", data_folder)["y"]).sum()
    assert float(total) == pytest.approx(-296.115107102, abs=1e-3)
