"""`jh.fit` for continuous states."""

import jax
import numpy as np
import pytest
from statsmodels.tsa.statespace.dynamic_factor import DynamicFactor

import jaxhmm as jh
from jaxhmm import dynamics, observations

TRANSITION = np.array([[0.9, 0.2], [-0.2, 0.8]])
LOADING = np.random.default_rng(0).normal(size=(6, 2))
STEPS = 500


def simulated(observation, steps):
    model = jh.StateSpaceModel(dynamics.LinearGaussian(TRANSITION, 1.0), observation)
    return model, np.asarray(model.sample(jax.random.key(0), steps)[1], float)


def eigenvalues(transition):
    return np.sort_complex(np.linalg.eigvals(transition))


@pytest.fixture(scope="module")
def normal(key):
    true, y = simulated(observations.Normal(1.0, loading=LOADING), STEPS)
    return true, y, jh.fit(y, observations.Normal, 2, key)


def test_the_dynamics_are_recovered_and_the_rotation_is_not_counted(normal):
    true, y, fit = normal
    # Transition, loading less one rotation, offsets and scales.
    assert fit.converged and fit.num_parameters == 4 + (12 - 1) + 6 + 6
    assert 0 < fit.log_likelihood - jh.laplace(true, y).log_likelihood < fit.num_parameters
    found = eigenvalues(fit.model.dynamics.transition)
    np.testing.assert_allclose(found, eigenvalues(TRANSITION), atol=0.06)
    loading, errors = np.asarray(fit.model.observation.loading), fit.standard_errors()
    assert np.sum(loading == 0) == 1
    assert np.all(np.asarray(errors.dynamics.transition) < 0.1)
    assert np.all(np.asarray(errors.observation.loading)[loading != 0] < 0.2)


def test_statsmodels_agrees_that_this_is_a_maximum(normal):
    _, y, fit = normal
    # Its model has no offsets.
    peer = DynamicFactor(y - np.asarray(fit.model.observation.offset), k_factors=2, factor_order=1)
    sensors, moves = fit.model.observation, fit.model.dynamics
    ours = np.concatenate(
        [np.ravel(x) for x in (sensors.loading, sensors.scale**2, moves.transition)]
    )
    assert fit.log_likelihood == pytest.approx(peer.loglike(ours.astype(float)), abs=1e-3)
    assert abs(peer.score(ours.astype(float))).max() < 0.3


@pytest.mark.parametrize(("unit", "offset"), [(1e-6, 0.0), (1e4, 1e9)])
def test_units_do_not_matter(normal, key, unit, offset):
    _, y, fit = normal
    raw = jh.fit(y * unit + offset, observations.Normal, 2, key)
    assert raw.log_likelihood + y.size * np.log(unit) == pytest.approx(fit.log_likelihood, abs=0.01)
    found = raw.model.observation.loading / unit
    np.testing.assert_allclose(found, fit.model.observation.loading, atol=0.01)


def test_years_as_a_covariate(normal, key):
    years = 2000 + np.arange(STEPS) / 50
    fit = jh.fit(normal[1] + years[:, None], observations.Normal, 2, key, inputs=years)
    errors = np.asarray(fit.standard_errors().observation.weights)
    assert fit.converged and np.all(errors < 0.3)
    assert np.all(abs(fit.model.observation.weights - 1) < 4 * errors)


def test_counts(key):
    true, y = simulated(observations.Poisson(0.0, loading=0.2 * LOADING), 1000)
    fit = jh.fit(y, observations.Poisson, 2, key)
    assert jh.laplace(fit.model, y).log_likelihood > jh.laplace(true, y).log_likelihood
    found = eigenvalues(fit.model.dynamics.transition)
    np.testing.assert_allclose(found, eigenvalues(TRANSITION), atol=0.1)


def test_what_cannot_be_fitted_is_refused(normal, key):
    y = normal[1].copy()
    with pytest.raises(ValueError, match="6 columns"):
        jh.fit(y, observations.Normal, 7, key)
    with pytest.raises(ValueError, match="With continuous states"):
        jh.fit(y, observations.Normal, 2, key, stationary=True)
    with pytest.raises(ValueError, match="pass an instance"):
        jh.fit(y > 0, observations.Binomial, 2, key)
    y[:, 3] = 5
    with pytest.raises(ValueError, match="Column 3 of y never changes"):
        jh.fit(y, observations.Normal, 2, key)
    y[:, 3] = np.nan
    with pytest.raises(ValueError, match="Column 3 of y is all missing"):
        jh.fit(y, observations.Normal, 2, key)


def test_a_gradient_fit_stops_when_a_scale_collapses(normal):
    y = np.where(np.arange(6) == 2, 5.0, normal[1])
    sensors = observations.Normal(np.ones(6), offset=np.zeros(6), loading=LOADING)
    start = jh.StateSpaceModel(normal[0].dynamics, sensors)
    with pytest.warns(UserWarning, match="did not converge"):
        fit = jh.fit_gradient(start, y, max_steps=400)
    # An infinite likelihood ends the fit. It must not start again from there at every step.
    assert fit.model.observation.scale[2] < 1e-3 and np.isinf(fit.history).sum() <= 1
