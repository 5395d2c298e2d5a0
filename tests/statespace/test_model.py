import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import scipy.stats
from numpy.testing import assert_allclose

import jaxhmm as jh
from jaxhmm import dynamics, observations
from jaxhmm.core.summary import arguments
from tests.statespace.dense import COUPLED, FAMILIES, Reference
from tests.statespace.quick import quick_jit

pytestmark = pytest.mark.usefixtures("unoptimised")
AR = dynamics.LinearGaussian(0.9, 0.19)
COUNTS = jh.StateSpaceModel(AR, observations.Poisson())


@pytest.mark.parametrize("family", FAMILIES)
def test_energy_is_minus_the_joint_log_density(family):
    rng = np.random.default_rng(0)
    parts = {"offset": (9, 3), "loading": (3, 2), "weights": (3, 2)}
    reference = Reference(family, *COUPLED, **{k: rng.normal(size=s) / 2 for k, s in parts.items()})
    x, inputs = rng.normal(size=(2, 9, 2))
    y = reference.simulate(rng, 9, 2, inputs, missing=0.2)
    energy = reference.model().energy(x, y, inputs)
    assert_allclose(energy, reference.energy(x, y, inputs), rtol=1e-5)


def test_energy_of_trials_and_under_transformations(precision):
    reference, rng = Reference("Poisson", 0.9, 0.19), np.random.default_rng(0)
    model, x, y = (
        reference.model(),
        rng.normal(size=(7, 1)),
        reference.simulate(rng, 7, 1, None, 0.3),
    )
    close = {"rtol": 1e-5 if precision == "float32" else 1e-12}
    each = model.energy([x[:2], x[:0], x[2:]], [y[:2], y[:0], y[2:]])
    assert_allclose(
        each, [reference.energy(x[:2], y[:2]), 0, reference.energy(x[2:], y[2:])], **close
    )
    gradients = quick_jit(jax.vmap(jax.grad(lambda x: model.energy(x, y))))(x[None])
    expected = reference.precision(7, 1) @ x + np.nan_to_num(np.exp(x) - y)
    assert_allclose(gradients[0], expected, **close)


def test_general_dynamics_and_observations():
    network = eqx.nn.MLP(2, 2, 4, 1, jnp.tanh, key=jax.random.key(0))
    start = dynamics.Density(jax.scipy.stats.logistic.logpdf)
    seen = observations.Custom(lambda x, y: jax.scipy.stats.norm.logpdf(y, 0, jnp.exp(x)))
    model = jh.StateSpaceModel(dynamics.Nonlinear(network, dynamics.StudentT(3, 0.5), start), seen)
    x, y = np.random.default_rng(0).normal(size=(2, 6, 2))
    y[2, 0] = np.nan
    moves = scipy.stats.t.logpdf(x[1:] - np.asarray(jax.vmap(network)(x[:-1])), 3, scale=0.5).sum()
    data = np.nansum(scipy.stats.norm.logpdf(y, 0, np.exp(x)))
    energy, gradient = quick_jit(jax.value_and_grad(lambda model: model.energy(x, y)))(model)
    assert_allclose(-energy, scipy.stats.logistic.logpdf(x[0]).sum() + moves + data, rtol=1e-5)
    assert all(np.all(np.isfinite(leaf)) and np.any(leaf) for leaf in jax.tree.leaves(gradient))


def test_gaps_do_no_harm_to_a_custom_density_of_narrow_support():
    def log_density(x, y, inputs):
        return jax.scipy.stats.beta.logpdf(y, 2.0, jnp.exp(x + jnp.log(inputs)))

    model = jh.StateSpaceModel(dynamics.LinearGaussian(0.0, 1.0), observations.Custom(log_density))
    y = np.array([[0.2, np.nan], [np.nan, np.nan], [0.6, 0.3]])
    gradient = quick_jit(jax.grad(lambda x: model.energy(x, y, np.ones(3))))(np.zeros((3, 2)))
    # At b = 1, the derivative of log Beta(y; 2, b) is 3/2 + log(1 - y).
    assert_allclose(gradient, np.nan_to_num(-1.5 - np.log1p(-y)), rtol=1e-5)


@pytest.mark.parametrize("family", FAMILIES)
def test_simulation_has_the_right_moments(family):
    reference = Reference(family, *COUPLED, offset=-1.0, loading=np.eye(2) / 4)
    x, y = map(np.asarray, reference.model().sample(jax.random.key(0), 20_000))
    assert_allclose(np.cov(x.T), reference.matrices(2)[2], rtol=0.12)
    law = reference.law(x / 4 - 1)[0]
    residuals = (y - law.mean()) / law.std()
    assert abs(residuals.mean()) < 0.02 and abs(residuals.std() - 1) < 0.03


def test_arguments_read_back_and_print():
    parts = [
        dynamics.LinearGaussian(*COUPLED),
        dynamics.LinearGaussian(1.5, [1.0, 2.0], 4.0, initial_mean=3.0),
        dynamics.RandomWalk(2.0),
        observations.Binomial([2, 3], loading=np.ones((2, 1))),
    ]
    assert_allclose(parts[0].transition, COUPLED[0], atol=1e-6)
    for part in parts:
        rebuilt = type(part)(**arguments(part))
        jax.tree.map(lambda a, b: assert_allclose(a, b, atol=1e-6), part, rebuilt)
    assert "transition: 0.9" in repr(COUNTS)


def test_a_stationary_transition_survives_any_update():
    for part in (AR, dynamics.LinearGaussian(*COUPLED)):
        moved = jax.tree.map(lambda leaf: 3 - 2 * leaf, part)
        assert np.abs(np.linalg.eigvals(np.atleast_2d(moved.transition))).max() < 1


def test_containers_give_the_same_energy():
    x, y = np.zeros(3), np.array([1.0, np.nan, 0.0])
    forms = [y[:, None], np.ma.masked_invalid(y), pd.DataFrame({"y": [1, pd.NA, 0]}, dtype="Int64")]
    assert all(COUNTS.energy(x, form) == COUNTS.energy(x, y) for form in forms)


def seen(observation, y, **keywords):
    return lambda: jh.StateSpaceModel(AR, observation).problem(y, **keywords)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: dynamics.LinearGaussian(1.0, 1.0), "no stationary start.*RandomWalk"),
        (lambda: dynamics.LinearGaussian(0.5, [[1, 2], [2, 1]]), "positive semi-definite"),
        (lambda: dynamics.LinearGaussian([0.5] * 2, [1] * 3), "transition has 2, covariance has 3"),
        (lambda: dynamics.RandomWalk(-1), "covariance is -1"),
        (lambda: observations.Poisson(loading=[1, 2]), r"loading must have shape \(N, d\)"),
        (lambda: COUNTS.energy(np.zeros(3), np.zeros(4)), "x must have a row"),
        (seen(observations.Poisson(), [0, 1.5]), r"y\[1\] is 1.5"),
        (seen(observations.Poisson(), [[0, 1], [2, -1]]), r"y\[1\]\[1\] is -1"),
        (seen(observations.Bernoulli(), np.array([[0, 2]])), r"y\[0\] in column 1 is 2"),
        (seen(observations.Binomial([3, 1]), [2, 2]), r"y\[1\] is 2.*trials"),
        (seen(observations.Normal(1), [0, np.inf]), r"y\[1\] is inf"),
        (jax.jit(seen(observations.Normal(1), 1e8 + np.arange(3.0))), "jax_enable_x64"),
        (seen(observations.Poisson(), []), "at least one step"),
        (seen(observations.Poisson([0, 0, 0]), [1, 2]), r"offset has shape \(3,\)"),
        (seen(observations.Poisson(), [1, 2], inputs=[1, 2]), "weights"),
        (seen(observations.Poisson(weights=[1]), [1, 2], inputs=[1, np.nan]), r"inputs\[1, 0\]"),
        (seen(observations.Poisson(loading=np.ones((3, 1))), [1, 2]), "one for each column"),
        (seen(observations.Custom(jnp.dot), np.array([[1, np.nan]])), "term for each channel"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
