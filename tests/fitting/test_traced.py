"""Fits under `jit` and `vmap`, against the same fits in plain calls."""

import jax
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxhmm as jh
from jaxhmm import emissions

STICKY = np.array([[0.9, 0.1], [0.2, 0.8]])
START = jh.HMM([0.5, 0.5], STICKY, emissions.Normal([-1.0, 1.0], 1.0))
RNG = np.random.default_rng(0)
LEVELS = np.arange(150) // 15 % 2
SENSORS = np.float32([RNG.normal(gap * LEVELS) for gap in (1.0, 3.0, 8.0)])


def assert_same(traced, plain, tolerance):
    assert_allclose(traced.log_likelihood, plain.log_likelihood, atol=tolerance)
    assert_allclose(traced.model.emission.sort_keys(), plain.model.emission.sort_keys(), atol=0.01)
    assert (traced.num_parameters, traced.num_observations) == (
        plain.num_parameters,
        plain.num_observations,
    )
    assert_allclose(traced.bic, plain.bic, atol=2 * tolerance)


def member(fits, index):
    return jax.tree.map(lambda leaf: leaf[index], fits)


def test_mapped_em_takes_the_same_steps():
    fits = jax.vmap(lambda y: jh.fit_em(START, y, max_steps=5, tol=0))(SENSORS)
    assert repr(fits) == "Fits of shape (3,), of which 0 converged"
    for index, y in enumerate(SENSORS):
        plain = jh.fit_em(START, y, max_steps=5, tol=0)
        assert_same(member(fits, index), plain, 3e-4)
        assert_allclose(fits.history[index], plain.history, rtol=1e-5)
    assert "mean" in repr(member(fits, 0))
    with pytest.raises(ValueError, match="plain call"):
        member(fits, 0).standard_errors()


@pytest.mark.parametrize("fit", [jh.fit_em, jh.fit_gradient])
def test_each_member_stops_on_its_own(fit):
    batch = jh.Sequences(SENSORS, [150, 100, 120])
    fits = jax.jit(jax.vmap(lambda y: fit(START, y, max_steps=300, stationary=True)))(batch)
    assert fits.converged.all() and len(set(fits.num_steps.tolist())) == 3
    for index, y in enumerate(batch):
        assert_same(
            member(fits, index), jh.fit_em(member(fits, index).model, y, stationary=True), 3e-3
        )
        history = np.asarray(fits.history[index])
        assert_array_equal(history[fits.num_steps[index] :], history[-1])


def test_an_optimiser_takes_the_same_steps_in_natural_units():
    start, y = START.replace(emission=emissions.Normal([-100.0, 100.0], 100.0)), 100 * SENSORS[1]
    options = {"optimizer": optax.adam(0.1), "max_steps": 10, "tol": 0, "frozen": "initial"}
    traced = jax.jit(lambda start: jh.fit_gradient(start, y, **options))(start)
    assert_allclose(traced.history, jh.fit_gradient(start, y, **options).history, rtol=1e-5)


def test_an_optimiser_that_hardly_moves_has_not_converged():
    fit = jax.jit(lambda y: jh.fit_gradient(START, y, optax.sgd(1e-9), max_steps=50))(SENSORS[1])
    assert fit.num_steps < 50 and not fit.converged


def test_priors_covariates_zeros_and_many_sequences():
    counts = RNG.poisson(1 + 6 * LEVELS).reshape(3, 50)
    y, inputs = jh.Sequences(counts, [50, 0, 31]), jh.Sequences(SENSORS[:, :50], [50, 0, 31])
    moves = jh.transitions.Logistic(STICKY, np.zeros((2, 2)))
    start = jh.HMM([1, 0], moves, emissions.Poisson([2.0, 5.0]))

    def fit(y, inputs):
        return jh.fit_em(start, y, inputs=inputs, prior=jh.Prior(initial=1, emission=1e-3))

    traced = jax.jit(fit)(y, inputs)
    assert traced.converged and traced.model.initial[1] == 0
    assert_same(traced, fit(y, inputs), 3e-3)


def test_a_bad_member_spoils_no_other():
    data = SENSORS.copy()
    data[0, 7], data[2] = np.inf, np.nan
    fits = jax.vmap(lambda y: jh.fit_em(START, y))(data)
    assert fits.converged.tolist() == [False, True, False] and np.isnan(fits.log_likelihood[0])
    assert_allclose(fits.log_likelihood[1], jh.fit_em(START, data[1]).log_likelihood, atol=2e-3)


def test_a_fit_has_no_derivative():
    with pytest.raises(ValueError, match="stop_gradient"):
        jax.grad(lambda y: jh.fit_em(START, y).log_likelihood)(SENSORS[0])
