"""Inputs on which float32 alone goes wrong, against closed forms, SciPy and statsmodels."""

import pickle

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy import linalg, stats
from statsmodels.tsa.statespace.kalman_smoother import KalmanSmoother

import jaxhmm as jh
from jaxhmm import dynamics, emissions, observations
from jaxhmm.core.tails import beta_cdf, gamma_cdf

KEY = jax.random.key(0)
STICKY = [0.5, 0.5], [[0.99, 0.01], [0.01, 0.99]]


def alone(emission):
    return jh.HMM([1.0], [[1.0]], emission)


@pytest.mark.parametrize(("first", "chance"), [(1.0, 5e-8), (0.5, 5e-8), (1.0, 3e-6)])
def test_a_sticky_chain_does_not_drift(first, chance):
    steps = 400_000
    hmm = jh.HMM([first, 1 - first], [[1 - chance, chance], [0, 1]], emissions.Normal([0, 1], 1.0))
    probs = hmm.smooth(np.full(steps, np.nan, np.float32)).probs
    assert probs.dtype == np.float32
    np.testing.assert_allclose(probs[:, 0], first * (1 - chance) ** np.arange(steps), atol=2e-5)


@pytest.mark.parametrize("tol", [0, 1e-4])
def test_a_large_fit_has_the_log_likelihood_of_its_model(tol):
    y = np.float32(1e-9 * np.random.default_rng(0).normal(size=(300_000, 2)))
    fit = jh.fit_em(alone(emissions.Normal([[0, 0]], 1e-9)), y, 20, tol)
    mean, scale = np.float64(fit.model.emission.mean), np.float64(fit.model.emission.scale)
    assert fit.model.emission.mean.dtype == np.float32
    assert fit.log_likelihood == pytest.approx(stats.norm.logpdf(y, mean, scale).sum(), abs=0.01)
    assert np.all(abs(mean - y.mean(0, float)) < 0.05e-9 / len(y) ** 0.5)


def test_adam_on_much_data_ends_in_float64():
    y = np.random.default_rng(0).normal(1, 2, 70_000)
    fit = jh.fit_gradient(alone(emissions.Normal([0.0], 1.0)), y, optax.adam(0.1))
    best = stats.norm.logpdf(y, y.mean(), y.std()).sum()
    assert fit.converged and fit.log_likelihood == pytest.approx(best, abs=0.01)


def test_slow_em_on_much_data_is_not_stopped_early():
    # With equal rows held, this is a mixture of overlapping laws, where EM crawls.
    rng = np.random.default_rng(0)
    y = rng.normal(rng.integers(2, size=40_000))
    start = jh.HMM([0.5, 0.5], np.full((2, 2), 0.5), emissions.Normal([-0.5, 2], 1.0))
    fit = jh.fit_em(start, y, frozen=["initial", "transition", "emission.scale"])
    means = np.array([0.0, 1.0])
    for _ in range(300):
        weights = np.exp(-0.5 * (y[:, None] - means) ** 2)
        weights /= weights.sum(1, keepdims=True)
        means = y @ weights / weights.sum(0)
    assert fit.converged
    errors = fit.standard_errors().emission.mean
    assert np.all(abs(np.asarray(fit.model.emission.mean) - means) < 0.05 * errors)


def test_one_far_value_does_not_hide_a_large_offset():
    z = 3.0 * (np.arange(200) // 50 % 2) + np.random.default_rng(0).normal(size=200)
    y = np.append(0, 1e8 + z[1:])
    hmm = jh.HMM(*STICKY, emissions.Normal([1e8, 1e8 + 3], 1.0))
    expected = jh.HMM(*STICKY, emissions.Normal([0, 3], 1.0)).viterbi(np.append(-50, z[1:])).states
    np.testing.assert_array_equal(hmm.viterbi(y).states, expected)
    with pytest.raises(ValueError, match="too little about its offset for float32"):
        jax.grad(lambda hmm: hmm.log_likelihood(y))(hmm)


def test_a_model_with_float64_parameters_is_a_model_like_any_other():
    regression = emissions.Regression([1e8 + 0.1], [[0.5]], [1.0])
    series = regression.simulate(KEY, np.zeros(2000, int), start=[2e8])
    assert np.std(series[1:] - 1e8 - 0.5 * series[:-1]) == pytest.approx(1, 0.05)
    hmm, y = (
        jh.HMM(*STICKY, emissions.Normal([2000.1, 2003.1], 1.0)),
        np.array([2000.0, 2003, 2004]),
    )
    model = jh.StateSpaceModel(dynamics.LinearGaussian(0.5, 1.0), observations.Normal(1.0, 2000.1))
    assert hmm.emission.mean.dtype == model.observation.offset.dtype == np.float64
    for call in (hmm.log_likelihood, lambda y: jh.map_path(model, y, 1e-3).path):
        np.testing.assert_allclose(jax.jit(call)(y), call(y), atol=1e-3)
    draws = jax.jit(lambda states: hmm.emission.sample(KEY, states))(np.ones(2000, int))
    assert np.mean(draws) == pytest.approx(2003.1, abs=0.1)


def test_a_fill_value_is_unlikely_and_not_impossible():
    hmm = jh.HMM(*STICKY, emissions.Normal([0, 3], [1.0, 1.1]))
    found = hmm.smooth([0, 9.96921e36, 0])
    assert found.log_likelihood == pytest.approx(-0.5 * (9.96921e36 / 1.1) ** 2, 1e-6)
    assert found.probs[1, 1] == 1


@pytest.mark.parametrize("tiny", [1e-40, 1e-300])
def test_amounts_below_the_range_of_float32(tiny):
    y = np.append(np.random.default_rng(0).gamma(0.3, size=99), tiny)
    fit = jh.fit(y, emissions.Gamma, 1, KEY)
    assert fit.model.emission.shape[0] == pytest.approx(stats.gamma.fit(y, floc=0)[0], 1e-4)
    # It is an amount, and not one of the exact zeros.
    total = alone(emissions.Gamma([0.3], 0.3, 0.5)).log_likelihood(y)
    assert total == pytest.approx(stats.gamma.logpdf(y, 0.3).sum() + 100 * np.log(0.5), 1e-5)


@pytest.mark.parametrize(
    ("emission", "law"),
    [
        (emissions.Poisson([1e6]), stats.poisson(1e6)),
        (emissions.Binomial([0.3], 10**6), stats.binom(10**6, 0.3)),
        (emissions.NegativeBinomial([1e7], 5), stats.nbinom(5, 5 / (5 + 1e7))),
        (emissions.Gamma([1e5], 1e10), stats.gamma(1e10, scale=1e-5)),
    ],
    ids=["poisson", "binomial", "negative binomial", "gamma"],
)
def test_residuals_of_large_values(emission, law):
    y = law.ppf([1e-5, 1e-3, 0.3, 0.5, 0.9, 1 - 1e-9])
    below = law.cdf(y - 1 if hasattr(law, "pmf") else y)
    expected = stats.norm.ppf((below + law.cdf(y)) / 2)
    np.testing.assert_allclose(alone(emission).residuals(y), expected, atol=1e-3)


def test_distribution_functions_of_any_size(precision):
    sizes, levels = np.array([0.5, 7, 90, 110, 2900, 3100, 9e3, 1.1e4, 2e5, 1e6]), [1e-3, 0.4, 0.99]
    a, b, level = (x.ravel() for x in np.meshgrid(sizes, sizes, levels))
    p, q = stats.beta.ppf(level, a, b), stats.beta.isf(level, b, a)
    # The exact method is given p alone, which float32 rounds to 1 in the last of a tail.
    kept = q > 1e-4
    found = (
        beta_cdf(*map(jnp.asarray, (a, b, p, q)))[kept],
        gamma_cdf(jnp.asarray(a), jnp.asarray(stats.gamma.ppf(level, a))),
    )
    for chances, expected in zip(found, (level[kept], level), strict=True):
        error = stats.norm.ppf(chances) - stats.norm.ppf(expected)
        assert abs(error).max() < (0.01 if precision == "float32" else 1e-3)


@pytest.mark.parametrize(
    ("observation", "mean", "variance"),
    [
        (observations.Poisson(np.log(1e8)), 1e8, 1e8),
        (observations.Binomial(10**8, 0.0), 5e7, 2.5e7),
        (observations.Binomial(10**8, np.log(1e-6)), 100, 100),
    ],
)
@pytest.mark.parametrize("impl", ["threefry2x32", "rbg"])
def test_draws_of_large_counts(observation, mean, variance, impl):
    model = jh.StateSpaceModel(dynamics.LinearGaussian(0.0, 1e-12), observation)
    draws = np.float64(
        jax.jit(lambda key: model.sample(key, 20_000)[1])(jax.random.key(0, impl=impl))
    )
    assert abs(draws.mean() - mean) < 0.05 * variance**0.5
    assert draws.var() == pytest.approx(variance, 0.04)


@pytest.mark.parametrize("tiny", [1e-33, 1e-36, 3e-38])
def test_the_gradient_by_a_tiny_transition(tiny):
    scores = np.float32(np.random.default_rng(0).normal(size=(50, 2)) / 10 - [0, 0.5])

    def slope(entry):
        transition = jnp.array([[1, entry], [0.5, 0.5]])
        return jax.grad(lambda p: jh.trellis.log_likelihood(np.eye(2)[0], p, scores))(transition)

    assert slope(tiny)[0, 1] == pytest.approx(float(slope(1e-15)[0, 1]), 1e-4)


def test_scores_with_a_large_offset():
    scores = np.random.default_rng(0).normal(size=(50, 2))
    found, expected = (jh.trellis.smooth(*STICKY, x).probs for x in (scores - 1e8, scores))
    np.testing.assert_allclose(found, expected, atol=1e-5)


def test_a_nan_logit_is_not_a_probability_of_zero():
    chain = jh.MarkovChain(np.full(128, 1 / 128), np.full((128, 128), 1 / 128))
    broken = jax.tree.map(lambda raw: raw.at[..., 5].set(jnp.nan), chain)
    assert np.isnan(broken.transition).all() and np.isnan(broken.initial).all()


def test_a_float32_model_under_float64():
    hmm = jh.HMM(*STICKY, emissions.MultivariateNormal([[0, 0], [3, 3]], np.eye(2)))
    model = jh.StateSpaceModel(dynamics.LinearGaussian(0.9, 0.2), observations.Poisson())
    y, saved = np.arange(8.0).reshape(4, 2), pickle.dumps((hmm, model))

    def results(hmm, model):
        gradient = eqx.filter_grad(lambda hmm: hmm.log_likelihood(y))(hmm)
        return hmm.smooth(y).probs, gradient.emission.mean, jh.map_path(model, y).path

    expected = results(hmm, model)
    with jax.enable_x64(True):
        for found, wanted in zip(results(*pickle.loads(saved)), expected, strict=True):
            np.testing.assert_allclose(found, wanted, atol=1e-4)


def test_the_bands_of_a_track_at_nearly_constant_velocity():
    y = np.random.default_rng(0).normal(size=(200, 1))
    moves, noise = np.array([[1.0, 1], [0, 1]]), 1e-6 * np.array([[1 / 3, 0.5], [0.5, 1]])
    matrices = {"design": np.eye(2)[:1], "obs_cov": np.eye(1), "selection": np.eye(2)}
    peer = KalmanSmoother(1, 2, 2, transition=moves, state_cov=noise, tolerance=0, **matrices)
    peer.bind(y)
    peer.initialize_known(np.zeros(2), np.eye(2))
    expected = peer.smooth()
    model = jh.StateSpaceModel(
        dynamics.LinearGaussian(moves, noise, np.eye(2)), observations.Normal(1.0, loading=[[1, 0]])
    )
    found = jh.laplace(model, y)
    np.testing.assert_allclose(found.std**2, np.diagonal(expected.smoothed_state_cov), 1e-4)
    assert found.converged and found.log_likelihood == pytest.approx(expected.llf, abs=1e-3)
    assert not jax.jit(lambda y: jh.laplace(model, y).converged)(y)


def test_the_tolerance_is_in_posterior_deviations_at_any_level(tmp_path):
    steps, variance, level = 5000, 1e-3, 1e6
    z = np.random.default_rng(0).normal(size=steps)
    bands = [np.full(steps, -1 / variance), np.r_[1, np.full(steps - 2, 2), 1] / variance + 1]
    exact, deviation = level + linalg.solveh_banded(bands, z), (variance / 4) ** 0.25
    model = jh.StateSpaceModel(dynamics.RandomWalk(variance), observations.Normal(1.0))
    for out in (None, np.zeros((steps, 1))):
        found = jh.map_path(model, level + z, out=out)
        assert found.converged and np.std(found.path[:, 0] - exact) < 1e-4 * deviation
    out = np.lib.format.open_memmap(tmp_path / "path.npy", "w+", np.float32, (steps, 1))
    with pytest.warns(RuntimeWarning, match="beyond the precision of the path"):
        assert not jh.map_path(model, level + z, out=out).converged
    np.testing.assert_allclose(out[:, 0], exact, atol=0.04)
    assert not jax.jit(lambda y: jh.map_path(model, y).converged)(level + z)


def test_samples_that_float32_spoils_under_jit_have_not_converged():
    model = jh.StateSpaceModel(dynamics.RandomWalk(1e-6), observations.Normal(1.0))
    y = 1e4 + np.random.default_rng(0).normal(size=100)
    found = jax.jit(lambda y: jh.sample_paths(model, y, KEY, 100))(y)
    assert not found.converged and "rounding" in found.reason


def test_well_scaled_work_stays_in_float32():
    y = np.random.default_rng(0).normal(3.0 * (np.arange(240) // 20 % 2))
    hmm = jh.fit(y, emissions.Normal, 2, KEY, num_starts=4).model
    model = jh.StateSpaceModel(dynamics.RandomWalk(0.1), observations.Normal(1.0))
    results = hmm, hmm.smooth(y), jh.map_path(model, y).path, jh.laplace(model, y).mean
    assert all(isinstance(x, jax.Array) and x.dtype == np.float32 for x in jax.tree.leaves(results))
    assert not jax.enable_x64.value
