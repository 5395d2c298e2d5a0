"""Intervals and the delta method, against statsmodels and by their coverage."""

import warnings

import jax
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose

import jaxhmm as jh
from jaxhmm import emissions
from jaxhmm.emissions import GLM

RNG, KEY = np.random.default_rng(0), jax.random.key(0)
X = pd.DataFrame({"year": np.linspace(1990, 2020, 300), "price": RNG.normal(30, 3, 300)})
EFFECT, AT_RISK = 0.05 * (X.year - 2005) - 0.1 * (X.price - 30), RNG.integers(1, 9, 300)
DESIGN, CHANCE = sm.add_constant(X), 1 / (1 + np.exp(-EFFECT))


def regressions(name):
    """y, the inputs, our family, and statsmodels' model."""
    wider = X.assign(at_risk=AT_RISK)
    match name:
        case "logistic":
            y = RNG.binomial(1, CHANCE)
            return y, X, GLM.family(emissions.Bernoulli), sm.Logit(y, DESIGN)
        case "exposure":
            y = RNG.poisson(AT_RISK * np.exp(EFFECT))
            return (
                y,
                wider,
                GLM.family(emissions.Poisson, exposure=2),
                sm.Poisson(y, DESIGN, exposure=AT_RISK),
            )
        case "trials":
            y, family = RNG.binomial(AT_RISK, CHANCE), emissions.Binomial.family(trials_from=2)
            return (
                y,
                wider,
                GLM.family(family),
                sm.GLM(np.c_[y, AT_RISK - y], DESIGN, sm.families.Binomial()),
            )
        case "choices":
            y = RNG.binomial(2, CHANCE)
            return y, X, GLM.family(emissions.Categorical), sm.MNLogit(y, DESIGN)
    y = RNG.negative_binomial(3, 3 / (3 + 5 * np.exp(EFFECT)))
    return (
        y,
        X,
        GLM.family(emissions.NegativeBinomial),
        sm.NegativeBinomial(y, DESIGN - DESIGN.mean() + [1, 0, 0]),
    )


@pytest.mark.parametrize("name", ["logistic", "exposure", "trials", "choices", "overdispersed"])
def test_one_state_is_a_generalised_linear_model(name):
    y, inputs, family, peer = regressions(name)
    with warnings.catch_warnings(action="ignore"):
        expected = peer.fit(disp=0, maxiter=500)
        slopes, errors = (np.asarray(x)[1:3].T for x in (expected.params, expected.bse))
    fit = jh.fit(y, family, 1, KEY, inputs=inputs)
    assert_allclose(fit.log_likelihood, expected.llf, atol=1e-3)
    assert_allclose(fit.model.log_likelihood(y, inputs=inputs), expected.llf, atol=2e-3)
    assert fit.num_parameters == expected.params.size == len(fit.covariance)
    table = fit.to_frame().filter(like="coefficients", axis=0).iloc[-slopes.size :]
    assert_allclose(table.estimate, slopes.ravel(), atol=1e-3)
    assert_allclose(table.standard_error, errors.ravel(), rtol=2e-3)
    assert table.index[-1].endswith(", price]") and "year" in repr(fit)


@pytest.mark.optimised
def test_intervals_cover_the_truth():
    truth = jh.HMM([1, 0], [[0.95, 0.05], [0.1, 0.9]], emissions.Normal([0.0, 3.0], [1.0, 0.7]))

    def summary(hmm):
        return hmm.transition[0, 1], hmm.emission.mean[1], hmm.emission.scale[0]

    def occupancy(hmm):
        return hmm.chain.stationary_distribution()[0]

    covered = []
    for key in jax.random.split(KEY, 200):
        fit = jh.fit_em(truth, truth.sample(key, 500)[1])
        band, (low, high) = fit.estimate(occupancy, 0.9), map(summary, fit.intervals(0.9))
        values = np.array([[*low, band.low], [*summary(truth), 2 / 3], [*high, band.high]])
        covered.append((values[0] < values[1]) & (values[1] < values[2]))
        assert 0 < values[0, 0] < values[2, 0] < 1 and 0 < band.low < band.high < 1
    # Three binomial standard deviations.
    assert_allclose(np.mean(covered, 0), 0.9, atol=0.064)


def test_the_covariance_and_the_intervals_of_a_normal_sample():
    y = RNG.multivariate_normal([5e4, 0], [[1, 0.5], [0.5, 2]], 50)
    fit = jh.fit(y, emissions.MultivariateNormal, 1, KEY)
    (a, b), (_, c) = spread = np.cov(y.T, ddof=0)
    moments = [
        [2 * a * a, 2 * a * b, 2 * b * b],
        [2 * a * b, a * c + b * b, 2 * b * c],
        [2 * b * b, 2 * b * c, 2 * c * c],
    ]
    assert fit.parameter_names[2:] == [
        f"emission.covariance[0, {x}]" for x in ("0, 0", "1, 0", "1, 1")
    ]
    assert_allclose(fit.covariance[:2, :2], spread / 50, rtol=1e-3)
    assert_allclose(fit.covariance[2:, 2:], np.array(moments) / 50, rtol=1e-3)
    low, high = fit.intervals()
    assert_allclose(
        low.emission.covariance[0, 0],
        [a / np.exp(1.96 * 0.2), b - 1.96 * (moments[1][1] / 50) ** 0.5],
        atol=1e-3,
    )
    assert low.transition == high.transition == 1
    with pytest.raises(ValueError, match="between 0 and 1"):
        fit.intervals(95)


def test_hamiltons_standard_errors(data_folder):
    from tests.edge.test_docs import BLOCK, ROOT

    recipe = {}
    with jax.numpy_rank_promotion("allow"):
        exec("".join(BLOCK.findall((ROOT / "docs" / "recipes.md").read_text("utf-8"))[:2]), recipe)
        table = recipe["regimes"].to_frame()
        stay = recipe["regimes"].estimate(lambda hmm: hmm.transition[0, 0])
    y = pd.read_csv(data_folder / "hamilton_gnp.csv").rgnp.to_numpy()
    with warnings.catch_warnings(action="ignore"):
        expected = sm.tsa.MarkovAutoregression(y, 2, order=4, switching_ar=False).fit().bse
    names = ["mean[0]", "mean[1]", *(f"ar[{lag}]" for lag in range(4))]
    assert_allclose(
        [stay.standard_error, *table.standard_error[names]], np.delete(expected, [1, 4]), rtol=5e-3
    )
