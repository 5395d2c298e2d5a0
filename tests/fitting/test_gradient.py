"""Fits by optax, and their standard errors."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxhmm as jh
from jaxhmm import emissions

ADAM = optax.adam(0.05)


def test_lbfgs_agrees_with_em(start, three_levels):
    fit = jh.fit_gradient(start, three_levels[1])
    assert fit.converged
    assert fit.log_likelihood == pytest.approx(
        jh.fit_em(start, three_levels[1]).log_likelihood, abs=2e-3
    )


@pytest.mark.parametrize("factor", [1, 1e-4])
def test_adam_and_standard_errors_in_any_units(start, three_levels, factor):
    states, y = three_levels[0], factor * three_levels[1]
    emission = emissions.Normal(factor * np.array([1, 8, 22]), 2 * factor)
    fit = jh.fit_gradient(jh.HMM(start.initial, start.transition, emission), y, ADAM)
    scale, errors = np.array([y[states == k].std() for k in range(3)]), fit.standard_errors()
    np.testing.assert_allclose(fit.model.emission.scale, scale, 1e-3)
    # The states are certain, so the errors are those of independent samples.
    np.testing.assert_allclose(errors.emission.mean, scale / np.sqrt(40), 2e-3)
    np.testing.assert_allclose(errors.emission.scale, scale / np.sqrt(80), 2e-3)
    np.testing.assert_allclose(errors.transition[0, 0], np.sqrt(0.95 * 0.05 / 40), 1e-2)
    assert np.isnan(errors.initial).all() and np.isnan(errors.transition[2, 1])


def test_a_step_limit_and_a_bad_start_are_reported(start, three_levels):
    y = three_levels[1]
    with pytest.warns(UserWarning, match="did not converge in 1 step"):
        fit = jh.fit_gradient(start, y, ADAM, max_steps=1)
    assert not fit.converged and len(fit.history) == 2
    assert fit.log_likelihood == pytest.approx(float(fit.model.log_likelihood(y)), rel=1e-6)
    with pytest.raises(ValueError, match=r"y\[120\] is inf"):
        jh.fit_gradient(start, np.append(y, np.inf), ADAM)


def test_adamw_in_minibatches_keeps_zeros_and_frozen_parameters():
    rng = np.random.default_rng(0)
    y = [np.append(rng.normal(0, 1, n), rng.normal(4, 1, 9)) for n in rng.integers(1, 12, 23)]
    hmm = jh.HMM([1, 0], [[0.5, 0.5], [0, 1]], emissions.Normal([1.0, 2.0], 1.25))
    options = {"frozen": "emission.scale", "prior": 0.5}
    fit = jh.fit_gradient(hmm, y, optax.adamw(0.02), batch_size=6, **options)
    assert fit.model.initial[1] == 0 and fit.model.transition[1, 0] == 0
    np.testing.assert_array_equal(fit.model.emission.scale, hmm.emission.scale)
    assert fit.history.max() == pytest.approx(jh.fit_em(hmm, y, **options).history[-1], abs=0.05)


def test_a_stalled_or_diverging_optimiser_has_not_converged():
    hmm = jh.HMM([1.0], [[1.0]], emissions.Poisson([1.0]))
    with pytest.warns(UserWarning, match="did not converge"):
        jh.fit_gradient(hmm, [2, 4, 3], optax.sgd(1e-12), max_steps=50)
    with pytest.raises(ValueError, match="Lower its learning rate"):
        jh.fit_gradient(hmm, [0, 1, 0], optax.sgd(1e6))


def test_a_network_trains_end_to_end_through_the_trellis(three_levels, key):
    states, y = three_levels[0] == 1, jnp.asarray(three_levels[1][:, None] / 10 - 1)
    # One step in five is labelled, and the middle level is not a linear function of y.
    known = np.zeros((120, 2))
    known[np.arange(2, 120, 5), 1 - states[2::5]] = -np.inf
    chain = jnp.full(2, 0.5), jnp.array([[0.8, 0.2], [0.2, 0.8]])

    def loss(network):
        scores = jax.nn.log_softmax(jax.vmap(network)(y))
        return -jh.trellis.log_likelihood(*chain, scores + known)

    @eqx.filter_jit
    def train(network, memory):
        change, memory = ADAM.update(eqx.filter_grad(loss)(network), memory)
        return eqx.apply_updates(network, change), memory

    network = eqx.nn.MLP(1, 2, 16, 1, key=key)
    memory = ADAM.init(eqx.filter(network, eqx.is_array))
    for _ in range(200):
        network, memory = train(network, memory)
    np.testing.assert_array_equal(jax.vmap(network)(y).argmax(1), states)
