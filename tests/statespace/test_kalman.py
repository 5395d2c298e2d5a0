"""Filters, forecasts and zero variances, against one dense normal law and against statsmodels."""

from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import integrate, linalg, optimize, stats
from statsmodels.tsa.arima.model import ARIMA
from statsmodels.tsa.filters.hp_filter import hpfilter
from statsmodels.tsa.statespace.structural import UnobservedComponents

import jaxhmm as jh
from jaxhmm import dynamics, observations

TREND, LEVEL = np.array([[1.0, 1], [0, 1]]), np.array([[1.0, 0]])
STRUCTURE = ["dynamics.transition", "observation.loading"]


def root(covariance):
    values, vectors = np.linalg.eigh(covariance)
    return vectors * np.sqrt(values.clip(0))


def path_matrix(transition, noise, start, steps):
    """The whole path in terms of its standard noises."""
    moves = np.eye(steps * len(noise)) - np.kron(np.eye(steps, k=-1), transition)
    return np.linalg.solve(moves, linalg.block_diag(root(start), *[root(noise)] * (steps - 1)))


def dense(transition, noise, start, loading, scale, y):
    """The posterior of the whole path. A `start` of None is flat."""
    (steps, _), dim, seen = y.shape, len(noise), ~np.isnan(y.ravel())
    paths = path_matrix(transition, noise, np.eye(dim) if start is None else start, steps)
    design, values = (
        (linalg.block_diag(*np.broadcast_to(loading, (*y.shape, dim))) @ paths)[seen] / scale,
        y.ravel()[seen] / scale,
    )
    proper = np.arange(steps * dim) >= dim * (start is None)
    precision = design.T @ design + np.diag(proper)
    noises = np.linalg.solve(precision, design.T @ values)
    covariance = paths @ np.linalg.solve(precision, paths.T)
    total = stats.norm.logpdf(values - design @ noises).sum() - len(values) * np.log(scale)
    total += np.sum(~proper) * np.log(2 * np.pi) / 2 - np.sum(noises[proper] ** 2) / 2
    return SimpleNamespace(
        mean=(paths @ noises).reshape(steps, dim),
        std=np.sqrt(np.diag(covariance).clip(0)).reshape(steps, dim),
        last=covariance[-dim:, -dim:],
        log_likelihood=total - np.linalg.slogdet(precision)[1] / 2,
    )


@pytest.mark.parametrize("start", ["stationary", "flat", "singular"])
@pytest.mark.parametrize("rank", [1, 3])
@given(seed=st.integers(0, 2**31))
def test_filter_smoother_and_forecast_match_the_dense_law(start, rank, seed):
    rng = np.random.default_rng(seed)
    transition, factor, loading = (rng.normal(size=x) for x in ((3, 3), (3, rank), (2, 3)))
    transition *= 0.9 / abs(np.linalg.eigvals(transition)).max()
    noise, y = factor @ factor.T, rng.normal(size=(9, 2))
    y[3:][rng.random((6, 2)) < 0.3] = np.nan
    first = {"stationary": linalg.solve_discrete_lyapunov(transition, noise), "flat": None}
    first = first.get(start, np.diag([0, 2.0, 0]))
    given = {"stationary": None, "flat": np.inf}.get(start, first)
    with jax.enable_x64(True):
        moves = dynamics.LinearGaussian(transition, noise, given)
        model = jh.StateSpaceModel(moves, observations.Normal(0.5, loading=loading))
        smoothed, filtered, ahead = jh.laplace(model, y), model.filter(y), model.forecast(y, 2)
    terms = transition, noise, first, loading, 0.5
    exact, early = dense(*terms, y), dense(*terms, y[:5])
    longer = dense(*terms, np.vstack([y, np.full((2, 2), np.nan)]))
    pairs = [
        (smoothed.mean, exact.mean),
        (smoothed.std, exact.std),
        (smoothed.log_likelihood, exact.log_likelihood),
        (filtered.log_likelihood, exact.log_likelihood),
        (np.asarray(filtered.mean)[4], early.mean[-1]),
        (np.asarray(filtered.covariance)[4], early.last),
        (ahead.mean, longer.mean[-2:] @ loading.T),
        (np.asarray(ahead.std)[1], np.sqrt(np.diag(loading @ longer.last @ loading.T) + 0.25)),
    ]
    for found, expected in pairs:
        np.testing.assert_allclose(found, expected, rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("level", [0, 1e-6, 1e-8, 1e-20])
@pytest.mark.parametrize("scale, origin", [(1, 0), (1e-9, 0), (1, 1e8)])
def test_the_smooth_trend_is_hodrick_and_prescotts(level, scale, origin):
    y = np.random.default_rng(0).normal(size=200)
    moves = dynamics.LinearGaussian(TREND, scale**2 * np.diag([level, 1 / 1600]), np.inf)
    model = jh.StateSpaceModel(moves, observations.Normal(scale, loading=LEVEL))
    found, smoothed = jh.map_path(model, origin + scale * y), jh.laplace(model, origin + scale * y)
    assert found.converged and smoothed.converged
    for path in (found.path, smoothed.mean):
        trend = (np.asarray(path, float)[:, 0] - origin) / scale
        np.testing.assert_allclose(trend, hpfilter(y, 1600)[1], atol=1e-4)


def test_the_nile_against_statsmodels(data_folder):
    flow = pd.read_csv(data_folder / "nile.csv").iloc[:, -1].astype(float)
    model = jh.StateSpaceModel(dynamics.RandomWalk(1469.1), observations.Normal(15099**0.5))
    theirs = UnobservedComponents(flow, "local level", use_exact_diffuse=True).filter(
        [15099, 1469.1]
    )
    ours = model.filter(flow)
    np.testing.assert_allclose(ours.mean[:, 0], theirs.filtered_state[0], rtol=1e-6)
    np.testing.assert_allclose(ours.covariance[:, 0, 0], theirs.filtered_state_cov[0, 0], rtol=1e-5)
    np.testing.assert_allclose(ours.log_likelihood, theirs.llf + np.log(2 * np.pi) / 2, rtol=1e-6)
    scores = model.residuals(flow)[:, 0]
    assert np.isnan(scores[0]) and ours.to_frame().index.equals(flow.index)
    np.testing.assert_allclose(scores[1:], theirs.standardized_forecasts_error[0, 1:], atol=1e-5)


def test_a_local_linear_trend_against_statsmodels():
    y = 1e6 + np.cumsum(np.cumsum(np.random.default_rng(0).normal(size=60)))
    y[[1, 30]] = np.nan
    moves = dynamics.LinearGaussian(TREND, [0.5, 2.0], np.inf)
    model = jh.StateSpaceModel(moves, observations.Normal(1.0, loading=LEVEL))
    theirs = UnobservedComponents(y, "lltrend", use_exact_diffuse=True).filter([1, 0.5, 2])
    ours, ahead, their_ahead = model.filter(y), model.forecast(y, 12), theirs.get_forecast(12)
    assert np.isinf(ours.std[:2]).tolist() == [[False, True], [True, True]]
    np.testing.assert_allclose(ours.mean[2:], theirs.filtered_state.T[2:], rtol=0, atol=1e-3)
    np.testing.assert_allclose(ours.log_likelihood, theirs.llf + np.log(2 * np.pi), rtol=1e-6)
    np.testing.assert_allclose(ahead.mean[:, 0], their_ahead.predicted_mean, rtol=0, atol=1e-3)
    np.testing.assert_allclose(ahead.std[:, 0], their_ahead.se_mean, rtol=1e-5)


def test_an_autoregression_in_noise_is_simulated_and_fitted():
    def build(params):
        moves = dynamics.LinearGaussian(jnp.array([params[:2], [1, 0]]), [jnp.exp(params[2]), 0.0])
        return jh.StateSpaceModel(moves, observations.Normal(1e-4, loading=LEVEL))

    x, y = build(np.array([0.5, -0.3, 0])).sample(jax.random.key(0), 300)
    np.testing.assert_allclose(x[1:, 1], x[:-1, 0], atol=1e-6)
    fit = jh.fit_gradient(np.zeros(3), y, build=build)
    theirs = ARIMA(np.asarray(y, float), order=(2, 0, 0), trend="n").fit(cov_type="approx")
    np.testing.assert_allclose(fit.log_likelihood, theirs.llf, atol=1e-3)
    np.testing.assert_allclose(fit.params[:2], theirs.params[:2], atol=1e-3)
    np.testing.assert_allclose(fit.to_frame().standard_error[:2], theirs.bse[:2], rtol=0.01)


@pytest.mark.parametrize("full", [False, True])
def test_a_zero_variance_stays_zero_in_a_fit(full, tmp_path):
    rng = np.random.default_rng(1)
    y = 500 + np.cumsum(np.cumsum(rng.normal(size=120))) + 5 * rng.normal(size=120)
    moves = dynamics.LinearGaussian(TREND, np.diag([0, 1.0]) if full else [0, 1.0], np.inf)
    start = jh.StateSpaceModel(moves, observations.Normal(1.0, loading=LEVEL))
    fit = jh.fit_gradient(start, y, frozen=STRUCTURE, checkpoint=tmp_path / "run")
    theirs = UnobservedComponents(y, "smooth trend", use_exact_diffuse=True).fit(disp=False)
    assert fit.converged and fit.num_parameters == 2
    np.testing.assert_allclose(fit.log_likelihood, theirs.llf + np.log(2 * np.pi), atol=1e-3)
    variances, errors = (
        np.ravel(x.dynamics.covariance) for x in (fit.model, fit.standard_errors())
    )
    assert not variances[:-1].any() and not errors[:-1].any() and errors[-1] > 0
    np.testing.assert_allclose(variances[-1], theirs.params[1], rtol=0.01)
    jh.save(fit.model, tmp_path / "model.npz")
    assert repr(jh.load(tmp_path / "model.npz")) == repr(fit.model)


def counts_model(variance=0.05, start=1.0):
    moves = dynamics.LinearGaussian(TREND, [0.0, variance], start)
    return jh.StateSpaceModel(moves, observations.Poisson(0.5, loading=LEVEL))


@pytest.mark.parametrize("y", [[0, 3, np.nan, 1, 7, 2], [9000, 0, 20_000, 5, 1, 0]])
def test_counts_with_a_zero_variance(y):
    y, seen = np.array(y, float), ~np.isnan(y)
    paths = path_matrix(TREND, np.diag([0, 0.05]), np.eye(2), len(y))
    design, noises = paths[::2][seen], np.zeros(len(paths))
    for _ in range(200):
        rate = np.exp(0.5 + design @ noises)
        precision = design.T * rate @ design + np.eye(len(noises))
        step = np.linalg.solve(precision, design.T @ (y[seen] - rate) - noises)
        noises += step / max(1, abs(design @ step).max())
    total = stats.poisson.logpmf(y[seen], rate).sum() - noises @ noises / 2
    found = jh.laplace(counts_model(), y)
    for path in (found.mean, jh.map_path(counts_model(), y).path):
        np.testing.assert_allclose(np.ravel(path), paths @ noises, atol=1e-4)
    spread = np.sqrt(np.diag(paths @ np.linalg.solve(precision, paths.T)))
    np.testing.assert_allclose(np.ravel(found.std), spread, rtol=1e-4)
    np.testing.assert_allclose(
        found.log_likelihood, total - np.linalg.slogdet(precision)[1] / 2, 1e-6
    )


def test_a_drifting_regression_on_a_price():
    rng = np.random.default_rng(0)
    price = 30 + np.cumsum(rng.normal(0, 0.1, 150))
    y = 5 + (1 + np.cumsum(rng.normal(0, 0.01, 150))) * price + rng.normal(size=150)
    design = np.stack([np.ones(150), price], 1)[:, None]
    moves = dynamics.RandomWalk([0, 1e-4])
    model = jh.StateSpaceModel(moves, observations.Normal(1.0, loading=design))
    exact = dense(np.eye(2), np.diag([0, 1e-4]), None, design, 1.0, y[:, None])
    smoothed, filtered = jh.laplace(model, y), model.filter(y)
    np.testing.assert_allclose(smoothed.mean, exact.mean, rtol=1e-5)
    np.testing.assert_allclose(smoothed.std, exact.std, rtol=1e-5)
    np.testing.assert_allclose(filtered.covariance[-1], exact.last, rtol=1e-5)
    np.testing.assert_allclose(filtered.log_likelihood, exact.log_likelihood, rtol=1e-6)
    np.testing.assert_allclose(
        model.forecast(y[:-1], 1).mean[0], design[-1] @ filtered.mean[-2], 1e-5
    )
    fit = jh.fit_gradient(model, y)
    assert fit.converged and fit.num_parameters == 2 and fit.log_likelihood > exact.log_likelihood
    with pytest.raises(ValueError, match="same at every step"):
        model.replace(dynamics=dynamics.RandomWalk([1, 1.0])).energy(exact.mean, y)


def test_counts_with_a_flat_start_are_filtered_from_a_vague_one():
    flat, vague = (counts_model(start=x).filter([0, 0, 3, 1]) for x in (np.inf, 100))
    np.testing.assert_allclose(flat.mean, vague.mean, rtol=1e-5)


def test_the_filter_of_counts_is_the_normal_law_at_each_mode():
    model = jh.StateSpaceModel(dynamics.LinearGaussian(0.9, 0.19), observations.Poisson(0.5))
    y, (mean, variance), expected = [0, 3000, 2, 0], (0, 1), []
    for count in y:
        terms = count, mean, variance
        mode = optimize.brentq(lambda x, y, m, v: y - np.exp(0.5 + x) - (x - m) / v, -20, 20, terms)
        expected.append([mode, (1 / variance + np.exp(0.5 + mode)) ** -0.5])
        mean, variance = 0.9 * mode, 0.81 * expected[-1][1] ** 2 + 0.19
    found = model.filter(y)
    np.testing.assert_allclose(np.hstack([found.mean, found.std]), expected, rtol=1e-5)
    np.testing.assert_allclose(
        model.filter(y[:1]).log_likelihood, jh.laplace(model, y[:1]).log_likelihood, 1e-5
    )


@pytest.mark.parametrize(
    "family, law",
    [
        (observations.Poisson(1.0), lambda eta: stats.poisson(np.exp(eta))),
        (observations.Bernoulli(1.0), lambda eta: stats.bernoulli(1 / (1 + np.exp(-eta)))),
        (observations.Binomial(4, 1.0), lambda eta: stats.binom(4, 1 / (1 + np.exp(-eta)))),
        (
            observations.NegativeBinomial(2.0, 1.0),
            lambda eta: stats.nbinom(2, 2 / (2 + np.exp(eta))),
        ),
    ],
)
def test_forecasts_and_residuals_of_counts_average_over_the_state(family, law):
    def average(function):
        return integrate.quad(lambda z: function(law(1 + 0.5 * z)) * stats.norm.pdf(z), -9, 9)[0]

    model = jh.StateSpaceModel(dynamics.LinearGaussian(0.0, 0.25), family)
    ahead, mean = model.forecast([1], 1), average(lambda one: one.mean())
    variance = average(lambda one: one.var() + one.mean() ** 2) - mean**2
    np.testing.assert_allclose([ahead.mean.item(), ahead.std.item()], [mean, variance**0.5], 1e-5)
    levels = [average(lambda one, y=y: one.cdf(y) - one.pmf(y) / 2) for y in (0, 1)]
    np.testing.assert_allclose(model.residuals([0, 1])[:, 0], stats.norm.ppf(levels), atol=1e-5)


def test_ragged_trials_and_resumed_filters():
    moves = dynamics.LinearGaussian(TREND, [0, 0.1], np.inf)
    model = jh.StateSpaceModel(moves, observations.Normal(1.0, loading=LEVEL, weights=[2.0]))
    y, x = np.random.default_rng(0).normal(size=(2, 20))
    whole = model.filter(y, inputs=x)
    cuts = [1, 0, 20, 7]
    first = model.filter([y[:n] for n in cuts], inputs=[x[:n] for n in cuts])
    rest = model.filter([y[n:] for n in cuts], inputs=[x[n:] for n in cuts], previous=first)
    np.testing.assert_allclose(rest.log_likelihood, np.full(4, whole.log_likelihood), rtol=1e-6)
    np.testing.assert_allclose(rest.mean[3], whole.mean[7:], atol=1e-5)
    trials = jh.laplace(model, [y, y[:5]], inputs=[x, x[:5]]).log_likelihood
    np.testing.assert_allclose(
        trials, [whole.log_likelihood, model.filter(y[:5], inputs=x[:5]).log_likelihood], 1e-6
    )

    def step(previous, row):
        now = model.filter(row[:1], inputs=row[1:], previous=previous)
        return now, now.mean[0]

    means = jax.lax.scan(step, model.filter(y[:1], inputs=x[:1]), np.stack([y, x], 1)[1:])[1]
    np.testing.assert_allclose(means, whole.mean[1:], atol=1e-4)


@pytest.mark.parametrize("counts", [False, True])
def test_gradients_match_differences(counts, float64):
    y = np.array([0, 3, np.nan, 1, 7, 2])

    def results(x):
        transition = jnp.array([[1, 1], [0, x[0]]])
        moves = dynamics.LinearGaussian(transition, [0.0, x[1]], [0.0, 1.0] if counts else np.inf)
        loading = jnp.array([[x[2], 0]])
        family = (
            observations.Poisson(x[3], loading)
            if counts
            else observations.Normal(x[3], 0.1, loading)
        )
        model = jh.StateSpaceModel(moves, family)
        smoothed, filtered = jh.laplace(model, y, 1e-9), model.filter(y)
        parts = [
            (one.log_likelihood, one.mean[3, 1], one.std[3, 0]) for one in (smoothed, filtered)
        ]
        return jnp.array([*parts[0], *parts[1], model.forecast(y, 2).std[1, 0]])

    x, values = np.array([0.8, 0.1, 1.2, 0.5]), jax.jit(results)
    differences = [(values(x + h) - values(x - h)) / 2e-6 for h in 1e-6 * np.eye(4)]
    np.testing.assert_allclose(jax.jit(jax.jacrev(results))(x).T, differences, 1e-5, 1e-6)
    with pytest.raises(NotImplementedError, match="geqrf"):
        jax.eval_shape(jax.hessian(results), x)


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda m: m.energy(np.zeros((2, 2)), [0, 1]), "has none"),
        (lambda m: jh.map_path(m, [0, 1], solver=jh.GradientDescent()), "has none"),
        (lambda m: jh.sample_paths(m, [0, 1], jax.random.key(0)), "has none"),
        (lambda m: jh.PathStream(m).update([0, 1]), "has none"),
        (lambda m: jh.theory.overlap(m, tol=1e-3, curvature=1.0), "has none"),
        (lambda m: jh.fit_gradient(m, [0, 1], method="sampling"), "has none"),
        (lambda m: jh.laplace(counts_model(start=np.inf), [3]), "fixes every state"),
        (lambda m: m.forecast([[0, 1], [1]], 2), "one sequence"),
        (lambda m: m.filter([[0], [1, 2]], previous=m.filter([0])), "as many trials"),
        (
            lambda m: m.replace(observation=observations.Custom(lambda x, y: -x @ x)).filter([0]),
            "linear",
        ),
        (lambda m: dynamics.LinearGaussian(0.5, [1.0, -1.0]), "cannot be negative"),
        (lambda m: dynamics.LinearGaussian(0.5, [[1, 2], [2, 1]]), "semi-definite"),
        (lambda m: dynamics.LinearGaussian(0.5, [[0, 1], [1, 1]]), "no covariance"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(ValueError, match=message):
        call(counts_model())
