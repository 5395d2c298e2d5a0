"""Fits with durations and in continuous time, against closed forms and published values."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy import optimize, stats

import jaxhmm as jh
from benchmarks.transitions import EMBEDDED, ERRORS, PROGRESSIVE, REVERSIBLE
from jaxhmm import emissions
from jaxhmm.hmm.transitions import ContinuousTime, SemiMarkov

pytestmark = pytest.mark.optimised
KEY = jax.random.key(0)
SWAP, SEEN = [[0, 1], [1, 0]], emissions.Categorical(np.eye(2))
# Each sequence ends in a stay that is cut short.
RUNS = [[3, 1, 2, 6, 4], [1, 2, 5], [2, 9], [7]]
PATHS = [np.repeat(np.arange(len(runs)) % 2, runs) for runs in RUNS]


def test_censored_stays_have_their_maximum_likelihood():
    def loss(rate, whole, cut):
        return -stats.poisson.logpmf(whole, rate).sum() - stats.poisson.logsf(cut - 1, rate).sum()

    seen = ([2, 1, 0, 1], [3, 4, 6]), ([0, 5, 1], [8])
    best = [optimize.minimize_scalar(loss, (1, 3), args=tuple(map(np.array, x))).x for x in seen]
    start = jh.HMM([1, 0], SemiMarkov(SWAP, emissions.Poisson([1.0, 1.0])), SEEN)
    traced = jax.jit(lambda start: jh.fit_em(start, PATHS, 30, 0).model)
    for model in (
        jh.fit_em(start, PATHS).model,
        jh.fit_gradient(start, PATHS).model,
        traced(start),
    ):
        np.testing.assert_allclose(model.transition.durations.rate, best, rtol=1e-3)


def test_free_stays_are_kaplan_and_meiers_estimate():
    start = jh.HMM([1, 0], SemiMarkov(SWAP, emissions.Categorical(np.full((2, 9), 1 / 9))), SEEN)
    weights = [1, 1, 2, 1]
    fit = jh.fit_em(start, PATHS, weights=weights, tol=1e-9)
    # Of 8 stays in state 0, one ends at step 1, 3 of the 7 left at step 2, and 1 of 4 at step 3.
    np.testing.assert_allclose(
        fit.model.transition.durations.probs[0, :3], [1 / 8, 3 / 8, 1 / 8], 1e-4
    )


@pytest.mark.parametrize("family", [emissions.Poisson, emissions.NegativeBinomial])
def test_durations_from_the_data_alone(family):
    stays = SemiMarkov(EMBEDDED, emissions.Poisson([4.0, 12.0, 25.0]))
    true = jh.HMM([1, 0, 0], stays, emissions.Normal([1000.0, 1000.02, 1000.04], 0.01))
    y = np.array(true.sample(KEY, 3000)[1])
    y[::7] = np.nan
    fit = jh.fit(y, emissions.Normal, 3, KEY, durations=family, tied="emission.scale")
    assert fit.converged and fit.log_likelihood > true.log_likelihood(y)
    found = fit.estimate(lambda model: model.transition.mean_stays())
    assert np.all(abs(found.value - [5, 13, 26]) < 4 * found.standard_error)
    assert np.all(found.standard_error < 1)


def test_constraints_priors_and_checkpoints_with_durations(tmp_path):
    stays = SemiMarkov(SWAP, emissions.NegativeBinomial([3.0, 8.0], 5.0))
    y = jh.HMM([1, 0], stays, emissions.Poisson([1.0, 9.0])).sample(KEY, 300)[1]
    held = {"durations": stays.durations, "frozen": "transition.durations.shape", "prior": 0.5}
    fits = [jh.fit(y, emissions.Poisson, 2, KEY, **held, checkpoint=tmp_path / "run") for _ in "ab"]
    assert fits[0].log_likelihood == fits[1].log_likelihood and fits[0].num_parameters == 5
    np.testing.assert_allclose(fits[0].model.transition.durations.shape, 5, rtol=1e-6)
    with pytest.raises(ValueError, match="checkpoint"):
        jh.fit(y, emissions.Poisson, 2, KEY, prior=0.5, checkpoint=tmp_path / "run")
    with pytest.raises(ValueError, match="gives no value"):
        jh.fit(y, emissions.Poisson, 2, KEY, **held | {"durations": emissions.NegativeBinomial})


def test_a_fit_follows_stays_that_outgrow_its_start():
    path = np.repeat([0, 1, 0, 1, 0], [300, 5, 400, 7, 1])
    start = jh.HMM([1, 0], SemiMarkov(SWAP, emissions.Poisson([1.0, 1.0])), SEEN)
    for fit in (jh.fit_em(start, path), jh.fit_gradient(start, path)):
        np.testing.assert_allclose(fit.model.transition.durations.rate, [349, 5], rtol=1e-3)


@pytest.mark.parametrize(
    "options, message",
    [
        ({"times": np.arange(9)}, "cannot be combined"),
        ({"inputs": np.arange(9)}, "cannot be combined"),
        ({"num_states": 1}, "must exceed 1"),
        ({"durations": emissions.Normal}, "one count"),
    ],
)
def test_refusals_of_durations(options, message):
    defaults = {"num_states": 2, "durations": emissions.Poisson}
    with pytest.raises(ValueError, match=message):
        jh.fit(np.arange(9), emissions.Poisson, key=KEY, **defaults | options)


def test_muskox(data_folder):
    steps = pd.read_csv(data_folder / "muskox.csv")["step"]
    mean, spread = np.array([[4.408141, 55.517263, 306.514625], [3.148158, 50.339378, 331.549209]])
    stays = emissions.NegativeBinomial(
        [2.544983, 2.660373, 5.541762], 1 / np.array([6.5e-6, 0.03754676, 2e-11])
    )
    embedded = [[0, 0.6865994, 0.3134006], [1, 0, 0], [0.8210754, 0.1789246, 0]]
    published = jh.HMM(
        "stationary", SemiMarkov(embedded, stays), emissions.Gamma(mean, (mean / spread) ** 2)
    )
    np.testing.assert_allclose(published.log_likelihood(steps), -4654.7639, atol=2e-3)
    fit = jh.fit(
        steps, emissions.Gamma, 3, KEY, durations=emissions.NegativeBinomial, stationary=True
    )
    assert fit.converged and fit.log_likelihood > -4654.765
    np.testing.assert_allclose(fit.model.emission.mean, mean, rtol=1e-3)
    np.testing.assert_allclose(fit.model.transition.durations.mean, stays.mean, rtol=2e-3)
    np.testing.assert_allclose(fit.model.transition.embedded, embedded, atol=2e-3)


@pytest.mark.parametrize("scale", [1e-9, 1, 1e9])
def test_exact_deaths_have_the_rate_of_deaths_over_exposure(scale):
    rng = np.random.default_rng(0)
    year = rng.integers(2000, 2002, 300)
    lives = rng.exponential(1 + (year - 2000))
    died, ends = lives < 2, np.minimum(lives, 2) * scale
    y, times = (jh.Sequences(np.stack([0 * x, x], 1)) for x in (1.0 * died, ends))
    inputs = jh.Sequences(np.stack([year, year], 1))
    start = jh.HMM([1, 0], ContinuousTime([[0, 1], [0, 0]], np.zeros((2, 2)), exact=1), SEEN)
    fit = jh.fit_em(start, y, times=times, inputs=inputs)
    deaths, exposure = (np.bincount(year - 2000, x) for x in (died, ends))
    found = fit.model.transition.rates_at([[2000], [2001]])[:, 0, 1]
    np.testing.assert_allclose(found, deaths / exposure, rtol=1e-3)
    ratio = fit.estimate(lambda model: model.transition.hazard_ratios[0, 1, 0])
    expected = (
        found[1] / found[0] * np.exp(np.array([-1, 1]) * 1.959964 * np.sum(1 / deaths) ** 0.5)
    )
    np.testing.assert_allclose([ratio.low, ratio.high], expected, rtol=1e-3)


@pytest.mark.parametrize("stationary", [False, True])
def test_rates_from_the_data_alone_with_dates(stationary):
    rates = np.array([[0, 0.02, 0.01], [0.05, 0, 0.03], [0.04, 0.02, 0]])
    true = jh.HMM(
        "stationary", ContinuousTime(rates, unit="hours"), emissions.Poisson([1.0, 8, 20])
    )
    seconds = np.cumsum(np.random.default_rng(0).exponential(8 * 3600, 2000)).round()
    times = pd.to_datetime(1.6e9 + seconds, unit="s", utc=True)
    y = true.sample(KEY, times=times)[1]
    fit = jh.fit(y, emissions.Poisson, 3, KEY, times=times, unit="hours", stationary=stationary)
    assert fit.converged and fit.log_likelihood > true.log_likelihood(y, times=times)
    errors = fit.standard_errors().transition.rates
    assert np.all(abs(fit.model.transition.rates - true.transition.rates) < 4 * errors)
    further = jh.fit_gradient(fit.model, y, times=times)
    assert further.log_likelihood < fit.log_likelihood + 1e-3


def test_held_rates_priors_and_mapped_fits():
    true = jh.HMM([1, 0], ContinuousTime([[0, 1], [2, 0]]), SEEN)
    times = np.cumsum(np.random.default_rng(0).exponential(0.3, (2, 200)), 1)
    y = np.stack([true.sample(jax.random.key(i), times=t)[1] for i, t in enumerate(times)])
    mapped = jax.vmap(lambda y, t: jh.fit_em(true, y, 20, 0, times=t).model)(y, times)
    alone = jh.fit_em(true, y[1], times=times[1]).model.transition.rates
    np.testing.assert_allclose(mapped.transition.rates[1], alone, rtol=2e-3)
    terms = {"times": times[1], "frozen": "transition.rates[0, 1]", "prior": 1.0}
    by_em, by_gradient = (fit(true, y[1], **terms) for fit in (jh.fit_em, jh.fit_gradient))
    assert by_em.model.transition.rates[0, 1] == 1 and by_em.num_parameters == 1
    np.testing.assert_allclose(
        by_em.model.transition.rates, by_gradient.model.transition.rates, 2e-3
    )


def test_one_hazard_ratio_for_all_rates():
    true = jh.HMM([1, 0], ContinuousTime([[0, 1], [2, 0]], np.ones((2, 2))), SEEN)
    times, x = np.arange(2000) / 8, np.arange(2000) % 2
    y = true.sample(KEY, times=times, inputs=x)[1]
    fit = jh.fit_em(true, y, times=times, inputs=x, tied="transition.coefficients")
    slopes, error = fit.model.transition.coefficients, fit.standard_errors().transition.coefficients
    assert fit.num_parameters == 3 and slopes[0, 1] == slopes[1, 0] != 1
    assert abs(slopes[0, 1] - 1) < 3 * error[0, 1] < 0.5


@pytest.fixture
def patients(data_folder):
    visits = pd.read_csv(data_folder / "cav.csv")
    return visits.assign(state=visits.state - 1).groupby("PTNUM")


def transplants(rates, errors=None, **options):
    seen = emissions.Categorical(np.eye(4) if errors is None else errors)
    return jh.HMM([1, 0, 0, 0], ContinuousTime(rates, **{"exact": 3} | options), seen)


def test_heart_transplants_at_given_values(patients, float64):
    models = (
        transplants(REVERSIBLE, exact=()),
        transplants(REVERSIBLE),
        transplants(PROGRESSIVE, ERRORS),
    )
    found = [-2 * hmm.log_likelihood(patients.state, times=patients.years).sum() for hmm in models]
    np.testing.assert_allclose(found, [4833.006406, 4908.816768, 4296.915600], rtol=0, atol=2e-6)


def test_heart_transplants_with_msms_intervals(patients):
    fit = jh.fit_em(transplants(REVERSIBLE), patients.state, times=patients.years)
    np.testing.assert_allclose(-2 * fit.log_likelihood, 3968.797893, rtol=0, atol=1e-4)
    row = fit.to_frame().loc["transition.rates[0, 1]", ["estimate", "low", "high"]]
    np.testing.assert_allclose(row, [0.12787, 0.11135, 0.14684], rtol=2e-4)
    value, _, low, high = fit.estimate(lambda model: model.transition.mean_stays()[0])
    np.testing.assert_allclose([value, low, high], [5.8696, 5.2557, 6.5551], rtol=2e-4)


def test_heart_transplants_by_sex(patients):
    start = transplants(REVERSIBLE, coefficients=np.zeros((4, 4)))
    fit = jh.fit_em(start, patients.state, times=patients.years, inputs=patients.sex)
    assert 3954.776 < -2 * fit.log_likelihood < 3954.777004
    value, _, low, high = fit.estimate(lambda model: model.transition.hazard_ratios[0, 1, 0])
    np.testing.assert_allclose([value, low, high], [0.56328, 0.33334, 0.95183], rtol=2e-3)


def test_heart_transplants_with_tied_rates(patients):
    def build(log_rates):
        return transplants((REVERSIBLE > 0) * jnp.append(jnp.exp(log_rates), 0)[:, None])

    fit = jh.fit_gradient(np.zeros(3), patients.state, times=patients.years, build=build)
    np.testing.assert_allclose(-2 * fit.log_likelihood, 4116.226864, rtol=0, atol=1e-4)
    np.testing.assert_allclose(np.exp(fit.params), [0.078577, 0.171688, 0.168622], rtol=2e-4)
    tied = [f"transition.rates[{row}]" for row in range(3)]
    by_em = jh.fit_em(transplants(REVERSIBLE), patients.state, times=patients.years, tied=tied)
    np.testing.assert_allclose(by_em.model.transition.rates, fit.model.transition.rates, rtol=1e-3)
    assert by_em.num_parameters == 3


def test_heart_transplants_misclassified(patients):
    data = {"y": patients.state, "times": patients.years}
    # A pattern's rates may be in any units.
    pattern = transplants(1e4 * (PROGRESSIVE > 0), ERRORS)
    for fit in (
        jh.fit_em(transplants(PROGRESSIVE, ERRORS), **data),
        jh.fit(family=pattern, num_states=4, key=KEY, **data),
    ):
        np.testing.assert_allclose(-2 * fit.log_likelihood, 3951.829199, rtol=0, atol=2e-4)
