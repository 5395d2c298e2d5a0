import jax
import numpy as np
import optax
import pandas as pd
import pytest
from scipy import optimize

import jaxhmm as jh
from jaxhmm import dynamics, observations

START = jh.StateSpaceModel(dynamics.LinearGaussian(0.5, 0.5), observations.Poisson(-2.0))

PAIR = jh.StateSpaceModel(dynamics.LinearGaussian([0.5] * 2, 0.5), observations.Poisson([-2.0] * 2))


def parameters(model):
    parts = model.observation.offset, model.dynamics.transition, model.dynamics.covariance
    return np.array(parts, float)


def both_ways(counts):
    """Backwards they are just as likely, so the two columns have one maximum."""
    return np.stack([counts, counts[::-1]], 1)


def test_sparse_counts_reach_the_exact_maximum(quadrature):
    random, x = np.random.default_rng(0), np.zeros(4000)
    for t in range(1, len(x)):
        x[t] = 0.9 * x[t - 1] + random.normal()
    y = random.poisson(np.exp(x - 5.5))
    fit, biased = (jh.fit_gradient(PAIR, both_ways(y), method=m) for m in ("auto", "laplace"))

    def exact(model):
        pairs = zip(model.observation.offset, model.dynamics.transition, strict=True)
        return [quadrature(y, *np.float64([*pair, model.dynamics.covariance]))[0] for pair in pairs]

    found = exact(fit.model)
    assert fit.converged
    assert abs(fit.log_likelihood - sum(found)) < 3
    assert min(found) > quadrature(y, -5.5, 0.9, 1)[0] - 0.5
    assert min(found) > max(exact(biased.model)) + 3


def test_unit_27(data_folder):
    counts = pd.read_csv(data_folder / "linear_track_posterior_computed.csv").count_27.to_numpy()
    y = both_ways(counts)
    biased, fit = jh.fit_gradient(PAIR, y, method="laplace"), jh.fit_gradient(PAIR, y)
    np.testing.assert_allclose(biased.model.dynamics.transition, 0.82, atol=0.01)
    np.testing.assert_allclose(fit.model.dynamics.transition, 0.93, atol=0.02)
    assert abs(fit.log_likelihood + 2 * 2878.5) < 3
    # From second differences of the log-likelihood by quadrature.
    errors = fit.standard_errors()
    found = np.r_[errors.observation.offset, errors.dynamics.transition, errors.dynamics.covariance]
    np.testing.assert_allclose(found, [0.239, 0.239, 0.00826, 0.00826, 0.0958], rtol=0.15)


def test_polio_keeps_the_published_estimates(data_folder, polio_inputs):
    y = pd.read_csv(data_folder / "polio.csv").cases
    start = jh.StateSpaceModel(START.dynamics, observations.Poisson(weights=np.zeros(5)))
    fit = jh.fit_gradient(start, y, inputs=polio_inputs)
    published = [0.241572, 0.627366, np.exp(-2 * 0.619824)]
    np.testing.assert_allclose(parameters(fit.model), published, atol=2e-3)
    weights = [-3.81430, 0.162091, -0.481715, 0.413095, -0.0109086]
    np.testing.assert_allclose(fit.model.observation.weights, weights, rtol=5e-3, atol=2e-3)
    assert abs(fit.log_likelihood + 248.139822) < 1e-3


@pytest.mark.parametrize(
    ("name", "variance"), [("nile", 1469.1), ("tokyo_rain", 0.04216), ("boat_race", 0.1539)]
)
def test_random_walks(data_folder, name, variance, compilations):
    data = pd.read_csv(data_folder / f"{name}.csv")
    family = {
        "nile": lambda: observations.Normal(100.0),
        "tokyo_rain": lambda: observations.Binomial(data.trials),
        "boat_race": observations.Bernoulli,
    }[name]()
    start = jh.StateSpaceModel(dynamics.RandomWalk(3 * variance), family)
    fit = jh.fit_gradient(start, data.iloc[:, 1], method="auto" if name == "nile" else "laplace")
    assert len(compilations) <= 6
    np.testing.assert_allclose(fit.model.dynamics.covariance, variance, rtol=2e-3)
    # A flat start leaves an offset undetermined, so that is not counted.
    assert fit.num_parameters == (2 if name == "nile" else 1)
    if name == "nile":
        np.testing.assert_allclose(fit.model.observation.scale**2, 15099, rtol=1e-3)


def test_normal_trials_against_a_dense_likelihood():
    random = np.random.default_rng(1)
    y = [
        1e3 * (5 + random.normal(size=n).cumsum() / 3 + random.normal(size=n)) for n in (70, 1, 40)
    ]
    y[0][10:20] = np.nan

    def loss(point):
        total = 0
        for trial in y:
            times = np.flatnonzero(~np.isnan(trial))
            prior = np.exp(point[0]) * 0.9 ** abs(times - times[:, None]) / (1 - 0.9**2)
            covariance = 1e6 * (prior + np.exp(2 * point[1]) * np.eye(len(times)))
            gap = trial[times] - 1e3 * point[2]
            total += np.linalg.slogdet(2 * np.pi * covariance)[1] + gap @ np.linalg.solve(
                covariance, gap
            )
        return total / 2

    best = optimize.minimize(loss, np.zeros(3))
    start = jh.StateSpaceModel(dynamics.LinearGaussian(0.9, 1e6), observations.Normal(500.0, 0.0))
    mesh = jax.sharding.Mesh(jax.devices()[:3], "time")
    fit = jh.fit_gradient(start, y, optax.adam(0.1), frozen="dynamics.transition", mesh=mesh)
    assert abs(fit.log_likelihood + best.fun) < 2e-3
    assert fit.model.dynamics.transition == start.dynamics.transition
    np.testing.assert_allclose(fit.model.observation.offset, 1e3 * best.x[2], rtol=5e-3)
    assert (fit.num_parameters, fit.num_observations) == (3, 101)


def test_a_free_loading_takes_the_scale_of_the_state():
    random = np.random.default_rng(0)
    y = random.normal(size=(100, 1)) * [2, -1, 1] + random.normal(size=(100, 3))
    family = observations.Normal(1.0, loading=[[1.0], [-1.0], [0.5]])
    fit = jh.fit_gradient(jh.StateSpaceModel(dynamics.LinearGaussian(0.1, 1.0), family), y)
    assert fit.frozen == {"dynamics.covariance"} and fit.model.dynamics.covariance == 1
    # With next to no memory, this is probabilistic principal component analysis.
    values, vectors = np.linalg.eigh(np.cov(y.T, bias=True))
    expected = abs(vectors[:, -1]) * np.sqrt(values[-1] - values[:-1].mean())
    np.testing.assert_allclose(abs(fit.model.observation.loading[:, 0]), expected, atol=0.1)
    with pytest.raises(ValueError, match="its gradient is not finite"):
        jh.fit_gradient(fit.model, y, prior=lambda model: (0 * model.observation.scale) ** 0.5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "joint"}, "method is 'joint'"),
        ({"prior": 1.0}, "prior must be a function"),
        ({"batch_size": 2}, "for an HMM only"),
        ({"frozen": "rate"}, "frozen names 'rate'"),
    ],
)
def test_bad_input(options, message):
    with pytest.raises(ValueError, match=message):
        jh.fit_gradient(START, [0, 1], **options)
