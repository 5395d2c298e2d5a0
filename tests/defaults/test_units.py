"""Changing the units or the origin of the data, or of a covariate, changes nothing else."""

import jax
import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from scipy import stats

import jaxhmm as jh
from jaxhmm import dynamics, emissions, observations

KEY, STEPS = jax.random.key(0), 240
RANDOM = np.random.default_rng(0)
STATES = np.arange(STEPS) // 20 % 2
NOISE, U = RANDOM.normal(size=(STEPS, 2)), np.linspace(-1, 1, STEPS)
CHAIN = [0.5, 0.5], [[0.9, 0.1], [0.1, 0.9]]


def units(test):
    """A scale from 1e-12 to 1e9, and an origin of up to 1e8 times that."""
    scales = st.floats(-12, 9).map(lambda power: 10**power)
    origins = st.sampled_from([0.0, -2e3, 101325.0, 1e8])
    return example(1e-12, 1e8)(example(1e9, 0.0)(given(scales, origins)(test)))


def near(found, expected, errors):
    """Within 0.05 standard errors."""
    assert np.all(abs(np.asarray(found, float) - expected) <= 0.05 * errors), (found, expected)


# For each family: the data, the emission in given units, and its location parameter.
LOCATED = {
    "normal": (3 * STATES + NOISE[:, 0], lambda s, m: emissions.Normal(m, s), "mean"),
    "student": (
        3 * STATES + RANDOM.standard_t(4, STEPS),
        lambda s, m: emissions.StudentT(m, s, 4.0),
        "location",
    ),
    "multivariate": (
        3 * STATES[:, None] + NOISE @ [[1, 0.5], [0, 1]],
        lambda s, m: emissions.MultivariateNormal(np.c_[m, m], [s * s * np.eye(2)] * 2),
        "mean",
    ),
}


@pytest.mark.parametrize("name", LOCATED)
@units
def test_inference(name, scale, origin):
    z, build, _ = LOCATED[name]
    y, means = scale * (z + origin), np.array([0.1, 2.9])
    plain, moved = (
        jh.HMM(*CHAIN, build(1.0, means)),
        jh.HMM(*CHAIN, build(scale, scale * (means + origin))),
    )
    expected, found = plain.smooth(z), moved.smooth(y)
    np.testing.assert_allclose(found.probs, expected.probs, atol=1e-3)
    total = float(found.log_likelihood) + z.size * np.log(scale)
    assert total == pytest.approx(float(expected.log_likelihood), abs=0.01)
    np.testing.assert_array_equal(moved.viterbi(y).states, plain.viterbi(z).states)
    if name == "normal":
        np.testing.assert_allclose(moved.residuals(y), plain.residuals(z), atol=1e-3)
        ahead, expected = moved.forecast(y, 3), plain.forecast(z, 3)
        np.testing.assert_allclose(
            np.float64(ahead.mean) / scale - origin, expected.mean, atol=1e-3
        )
        np.testing.assert_allclose(np.float64(ahead.std) / scale, expected.std, 1e-3)
        states, draws = moved.sample(KEY, 4000)
        residuals = np.float64(draws) / scale - origin - means[np.asarray(states)]
        assert stats.kstest(residuals, "norm").pvalue > 1e-3


FITS = {
    "fit": lambda y, start: jh.fit(y, type(start.emission), 2, KEY, num_starts=4),
    "fit_em": lambda y, start: jh.fit_em(start, y),
    "fit_gradient": lambda y, start: jh.fit_gradient(start, y),
}


@pytest.mark.parametrize(
    ("name", "method"),
    [*((name, "fit") for name in LOCATED), ("normal", "fit_em"), ("normal", "fit_gradient")],
)
@units
def test_fits_from_a_start_that_ignores_the_units(name, method, scale, origin):
    z, build, location = LOCATED[name]
    start = jh.HMM(*CHAIN, build(1.0, np.array([0.0, 2.0])))
    expected, found = (FITS[method](y, start) for y in (z, scale * (z + origin)))
    assert found.converged
    total = found.log_likelihood + z.size * np.log(scale)
    assert total == pytest.approx(expected.log_likelihood, abs=0.01)
    ours, theirs = estimates(found, location), estimates(expected, location)
    near(ours[0] / scale - origin, theirs[0], theirs[1])
    near(ours[2], theirs[2], theirs[3])
    np.testing.assert_allclose(ours[1] / scale, theirs[1], 0.02)
    np.testing.assert_allclose(ours[3], theirs[3], 0.02)


def estimates(fit, location):
    """The locations and the chances of staying, each followed by its errors, lowest state first."""
    parts = fit.model, fit.standard_errors()
    found = [getattr(part.emission, location) for part in parts]
    found += [np.diagonal(part.transition) for part in parts]
    order = np.argsort(np.reshape(found[0], (2, -1))[:, 0])
    return [np.float64(values)[order] for values in found]


@given(st.floats(-12, 9))
def test_amounts(power):
    z = np.random.default_rng(1).gamma(np.array([2, 40])[STATES])
    expected, found = (jh.fit(y, emissions.Gamma, 2, KEY, num_starts=4) for y in (z, z * 10**power))
    total = found.log_likelihood + STEPS * np.log(10**power)
    assert total == pytest.approx(expected.log_likelihood, abs=0.01)
    np.testing.assert_allclose(found.model.emission.shape, expected.model.emission.shape, 1e-3)


@pytest.mark.parametrize(
    ("family", "draw"),
    [
        (emissions.Poisson, lambda rng: rng.poisson(1e10, STEPS)),
        (emissions.NegativeBinomial, lambda rng: rng.negative_binomial(4, 4e-8, STEPS)),
    ],
)
def test_large_counts(family, draw):
    y = draw(np.random.default_rng(0))
    name, shape = "rate", np.inf
    if family is emissions.NegativeBinomial:
        name, shape = "mean", stats.gamma.fit(y, floc=0)[0]  # Such large counts are gamma variates.
    fit, error = jh.fit(y, family, 1, KEY), np.sqrt((y.mean() + y.mean() ** 2 / shape) / STEPS)
    near(getattr(fit.model.emission, name), y.mean(), error)
    assert getattr(fit.standard_errors().emission, name)[0] == pytest.approx(error, 0.02)


CURVED = np.c_[U, U * U]
WITH_COVARIATES = {
    "regression": (emissions.Regression, 4 * STATES + CURVED @ [1, -2] + NOISE[:, 0]),
    "poisson": (emissions.PoissonRegression, RANDOM.poisson(np.exp(1 + 2 * STATES + U - U * U))),
    "transition": (emissions.Normal, 4 * (RANDOM.random(STEPS) < 0.5 + U / 3) + NOISE[:, 0]),
}


@pytest.mark.parametrize("name", WITH_COVARIATES)
@units
def test_a_covariate_and_its_square(name, scale, origin):
    family, y = WITH_COVARIATES[name]
    t = scale * (U + origin / 1e4)
    raw = np.c_[t, t * t]
    expected, found = (jh.fit(y, family, 2, KEY, inputs=x, num_starts=4) for x in (CURVED, raw))
    assert found.converged and found.log_likelihood == pytest.approx(
        expected.log_likelihood, abs=0.01
    )
    assert float(found.model.log_likelihood(y, inputs=raw)) == pytest.approx(
        found.log_likelihood, abs=0.01
    )

    def curvature(model):
        part = model.transition if name == "transition" else model.emission
        return np.float64(part.coefficients)[..., 1]

    errors = curvature(expected.standard_errors())
    near(curvature(found.model) * scale**2, curvature(expected.model), errors)
    np.testing.assert_allclose(curvature(found.standard_errors()) * scale**2, errors, 0.02)


@pytest.mark.parametrize("name", ["regression", "transition"])
def test_unix_seconds_by_gradients_and_through_a_file(name, tmp_path):
    family, y = WITH_COVARIATES[name]
    seconds = 1.7e9 + 120 * U
    expected = jh.fit(y, family, 2, KEY, inputs=U, num_starts=4)
    if name == "regression":
        start = jh.HMM(*CHAIN, emissions.Regression([0, 3], [[0], [0]], [1, 1]))
    else:
        moves = jh.transitions.Logistic(np.full((2, 2), 0.5), np.zeros((2, 2)))
        start = jh.HMM(CHAIN[0], moves, emissions.Normal([0, 3], 1.0))
    found = jh.fit_gradient(start, y, inputs=seconds)
    assert found.converged and found.log_likelihood == pytest.approx(
        expected.log_likelihood, abs=0.01
    )
    jh.save(found.model, tmp_path / "model.npz")
    total = jh.load(tmp_path / "model.npz").log_likelihood(y, inputs=seconds)
    assert float(total) == pytest.approx(found.log_likelihood, abs=0.01)


WALK = np.cumsum(0.3 * NOISE[:, 1]) + NOISE[:, 0]
VELOCITY = np.array([[1.0, 1], [0, 1]]), 1e-4 * np.array([[1 / 3, 0.5], [0.5, 1]])
DYNAMICS = {
    "walk": lambda s, m: (dynamics.RandomWalk(0.09 * s * s), observations.Normal(s)),
    "ar1": lambda s, m: (dynamics.LinearGaussian(0.95, 0.09 * s * s), observations.Normal(s, m)),
    "velocity": lambda s, m: (
        dynamics.LinearGaussian(
            VELOCITY[0], VELOCITY[1] * s * s, s * s * np.eye(2), [m + s / 3, 0]
        ),
        observations.Normal(s, loading=[[1, 0]]),
    ),
    "jumps": lambda s, m: (
        dynamics.Nonlinear(1.0, dynamics.StudentT(30, 0.3 * s), dynamics.Gaussian(s * s, m)),
        observations.Normal(s),
    ),
}


def in_units(name, scale, origin):
    """The model, the data, and what takes a path back to the plain units."""
    model = jh.StateSpaceModel(*DYNAMICS[name](scale, scale * origin))
    level = {"ar1": 0, "velocity": np.array([[origin, 0]])}.get(name, origin)
    return model, scale * (WALK + origin), lambda path: np.float64(path) / scale - level


@pytest.mark.parametrize("name", DYNAMICS)
@units
def test_paths_and_bands(name, scale, origin):
    expected = jh.laplace(*in_units(name, 1.0, 0.0)[:2])
    model, y, plainly = in_units(name, scale, origin)
    found, path, stream = jh.laplace(model, y), jh.map_path(model, y), jh.PathStream(model)
    assert found.converged and path.converged
    streamed = np.concatenate([stream.update(y[:120]), stream.update(y[120:]), stream.finish()])
    for mean in (found.mean, path.path, streamed):
        assert np.all(abs(plainly(mean) - expected.mean) < 0.01 * expected.std)
    np.testing.assert_allclose(np.float64(found.std) / scale, expected.std, 1e-3)
    # A flat start is a density of one in any units.
    total = float(found.log_likelihood) + (STEPS - (name == "walk")) * np.log(scale)
    assert total == pytest.approx(float(expected.log_likelihood), abs=0.01)


@units
def test_samples(scale, origin):
    expected = jh.laplace(*in_units("walk", 1.0, 0.0)[:2])
    model, y, plainly = in_units("walk", scale, origin)
    found = jh.sample_paths(model, y, KEY)
    assert found.converged
    assert np.mean(((plainly(found.mean) - expected.mean) / expected.std) ** 2) < 0.05**2
    assert np.mean(np.float64(found.std) / scale / expected.std) == pytest.approx(1, abs=0.02)


@pytest.mark.parametrize("name", ["walk", "ar1"])
@units
def test_state_space_fits_from_a_start_that_ignores_the_units(name, scale, origin):
    start = jh.StateSpaceModel(*DYNAMICS[name](1.0, 0.0))
    expected, found = (jh.fit_gradient(start, y) for y in (WALK, scale * (WALK + origin)))
    assert found.converged
    total = found.log_likelihood + (STEPS - (name == "walk")) * np.log(scale)
    assert total == pytest.approx(expected.log_likelihood, abs=0.01)
    errors = expected.standard_errors().dynamics.covariance
    variance = np.float64(found.model.dynamics.covariance) / scale**2
    near(variance, float(expected.model.dynamics.covariance), errors)
    assert found.standard_errors().dynamics.covariance / scale**2 == pytest.approx(errors, 0.02)


def test_columns_in_different_units_that_share_a_state():
    y = np.c_[WALK, WALK - 2 * NOISE[:, 0] * (U > 0)] + 100
    shared = observations.Normal([1, 1], [0, 0], loading=[[1], [0.5]])
    start = jh.StateSpaceModel(dynamics.LinearGaussian(0.5, 1.0), shared)
    expected, found = (jh.fit_gradient(start, y * np.array([s])) for s in ([1, 1], [1e-9, 1e6]))
    total = found.log_likelihood + STEPS * np.log(1e-3)
    assert found.converged and total == pytest.approx(expected.log_likelihood, abs=0.01)


@units
def test_a_covariate_of_a_state_space_model(scale, origin):
    counts = np.random.default_rng(2).poisson(np.exp(2 + U + 0.1 * WALK))
    start = jh.StateSpaceModel(
        dynamics.LinearGaussian(0.5, 0.1), observations.Poisson(1.0, weights=[0.0])
    )
    expected, found = (
        jh.fit_gradient(start, counts, inputs=x, method="laplace")
        for x in (U, scale * (U + origin))
    )
    assert found.converged and found.log_likelihood == pytest.approx(
        expected.log_likelihood, abs=0.01
    )
    errors = expected.standard_errors().observation.weights
    near(
        np.float64(found.model.observation.weights) * scale,
        expected.model.observation.weights,
        errors,
    )
    np.testing.assert_allclose(found.standard_errors().observation.weights * scale, errors, 0.02)
