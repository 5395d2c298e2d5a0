"""Users' own parts see only their data, and a fit that cannot move says why."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy import stats

import jaxhmm as jh
from jaxhmm import dynamics, emissions, observations

KEY, STATES = jax.random.key(0), np.arange(202) // 50 % 2
CHAIN = [0.5, 0.5], [[0.8, 0.2], [0.2, 0.8]]


class LogNormal(emissions.AbstractEmission):
    """It knows nothing of NaN, and takes logarithms of the data and of the covariates."""

    power: jax.Array
    num_states, event_shape = 2, ()

    def log_density(self, y, inputs=None):
        return jax.scipy.stats.norm.logpdf(jnp.log(y), self.power[:, None] * jnp.log(inputs), 1.0)


class ByLogarithm(jh.transitions.AbstractTransition):
    power: jax.Array
    num_states = 2

    def log_matrices(self, inputs):
        return jax.nn.log_softmax(self.power[..., None] * jnp.log(inputs)[None], 1)


def finite(tree):
    return all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(tree))


def test_an_emission_and_a_transition_on_complete_data():
    x, y = np.full(202, np.e), np.exp(np.random.default_rng(0).normal(6.0 * STATES))
    own = LogNormal(jnp.array([1.0, 4.0]))
    start, driven = jh.HMM(*CHAIN, own), jh.HMM(CHAIN[0], ByLogarithm(jnp.eye(2)), own)
    halves = [y[:70], y[70:]], [x[:70], x[70:]]
    assert finite(jax.grad(lambda m: m.log_likelihood(y, inputs=x))(driven))
    assert finite(jax.grad(lambda m: m.log_likelihood(halves[0], inputs=halves[1]).sum())(start))
    expected = [np.log(y[k == STATES]).mean() for k in (0, 1)]
    for fit in (
        jh.fit_em(driven, y, inputs=x),
        jh.fit_gradient(start, y, inputs=x),
        jh.fit(y, own, 2, KEY, inputs=x, num_starts=4),
    ):
        np.testing.assert_allclose(fit.model.emission.power, expected, atol=0.01)
    ahead = start.forecast(y, 2, inputs=x, future_inputs=x[:2]).probs
    np.testing.assert_allclose(
        ahead[0], start.filter(y, inputs=x).probs[-1] @ start.transition, 1e-5
    )


class Beta(emissions.AbstractEntrywise):
    """It has no density at 0 or 1, and its first parameter is shared by the states."""

    log_b: jax.Array
    log_a: jax.Array

    def log_prob(self, y):
        a, b = jnp.exp(self.log_a), jnp.exp(self.log_b)
        return (a - 1) * jnp.log(y) + (b - 1) * jnp.log1p(-y) - jax.scipy.special.betaln(a, b)


def test_an_entrywise_family_with_gaps_and_a_shared_parameter():
    y = np.random.default_rng(0).beta(3, 5, 202)
    a, b, *_ = stats.beta.fit(y[5:], floc=0, fscale=1)
    y[:5] = np.nan
    fit = jh.fit_em(jh.HMM([1.0], [[1.0]], Beta(jnp.array(0.0), jnp.zeros(1))), y)
    found = fit.model.emission
    np.testing.assert_allclose(np.exp([found.log_a[0], found.log_b]), [a, b], 1e-3)
    assert Beta(jnp.array(0.0), jnp.zeros(2)).log_density(jnp.full((1, 3), 0.5)).shape == (2, 3)
    with pytest.raises(ValueError, match="to give the number of states"):
        jh.HMM([1.0], [[1.0]], Beta(jnp.array(0.0), jnp.array(0.0)))


class Located(emissions.AbstractEntrywise):
    location: jax.Array
    log_scale: jax.Array

    def log_prob(self, y):
        return jax.scipy.stats.logistic.logpdf(y, self.location, jnp.exp(self.log_scale))


@pytest.mark.parametrize("scale", [1e-12, 1e9])
@pytest.mark.parametrize("method", [jh.fit_em, jh.fit_gradient])
def test_a_family_that_does_not_name_its_units(method, scale):
    z = np.random.default_rng(0).logistic(size=202)
    expected, found = (
        method(jh.HMM([1.0], [[1.0]], Located(jnp.full(1, s), jnp.full(1, np.log(s)))), s * z)
        for s in (1.0, scale)
    )
    assert found.converged
    assert found.log_likelihood + 202 * np.log(scale) == pytest.approx(
        expected.log_likelihood, abs=0.01
    )
    errors = (fit.standard_errors().emission.location for fit in (found, expected))
    np.testing.assert_allclose(next(errors) / scale, next(errors), 0.02)


class Roots(emissions.AbstractEmission):
    """Its value is finite, but not its gradient at a negative weight."""

    weights: jax.Array
    num_states, event_shape = 1, ()

    def log_density(self, y, inputs=None):
        return 0 * y - 1e-9 * jnp.sum(jnp.where(self.weights > 0, jnp.sqrt(self.weights), 0))


@pytest.mark.parametrize(
    ("size", "fit"),
    [(10_000, lambda *given: jh.fit_gradient(*given, optax.sgd(0.1))), (9, jh.fit_em)],
)
def test_nan_in_a_gradient_is_named(size, fit):
    start = jh.HMM([1.0], [[1.0]], Roots(jnp.ones(size).at[5].set(-1)))
    with pytest.raises(ValueError, match=r"cannot move: .* emission.weights is not finite"):
        fit(start, np.ones(20))


class Amounts(observations.AbstractObservation):
    """Log-normal observations that know nothing of NaN."""

    power: jax.Array
    convex = separable = True

    def energy(self, x, data):
        return (self.power * jnp.log(data.y) - x) ** 2 / 2

    def state_dim(self, channels):
        return channels

    def num_channels(self, dim, steps):
        return 1

    def sample(self, key, x, data):
        return jnp.exp(x + jax.random.normal(key, x.shape))


class LinkedAmounts(observations.AbstractLinked):
    def log_density(self, eta, y):
        return -((jnp.log(y) - eta) ** 2) / 2

    def steepest(self, eta, y):
        return jnp.ones((1, 1))

    def draw(self, key, eta):
        return jnp.exp(eta + jax.random.normal(key, eta.shape))


@pytest.mark.parametrize(
    "family", [Amounts(jnp.array(1.0)), LinkedAmounts()], ids=["any", "linked"]
)
def test_observations_on_complete_data(family):
    z, moves = np.random.default_rng(0).normal(size=50), dynamics.LinearGaussian(0.9, 0.19)
    model = jh.StateSpaceModel(moves, family)
    expected = jh.map_path(jh.StateSpaceModel(moves, observations.Normal(1.0)), z).path
    np.testing.assert_allclose(jh.map_path(model, np.exp(z)).path, expected, atol=1e-4)
    assert finite(jax.grad(lambda model: model.energy(expected, np.exp(z)))(model))


class Growth(eqx.Module):
    rate: jax.Array

    def __call__(self, x):
        return x + self.rate * jnp.log(10 / x)


def test_dynamics_that_are_not_defined_at_zero():
    moves = dynamics.Nonlinear(
        Growth(jnp.array(0.5)), dynamics.Gaussian(0.1), dynamics.Gaussian(1.0, 9.0)
    )
    model, y = jh.StateSpaceModel(moves, observations.Normal(1.0)), 10 + np.sin(np.arange(50))
    found = jh.map_path(model, y)
    slopes = jax.grad(lambda model, x: model.energy(x, y), (0, 1))(model, found.path)
    assert found.converged and finite(slopes) and abs(slopes[1]).max() < 1e-3


@pytest.mark.parametrize("order", [1, -1])
def test_a_closure_over_a_numpy_array_serves_in_both_precisions(order):
    y, loading = np.random.default_rng(0).normal(size=(50, 2)), np.array([1.1, 2.0])
    moves = dynamics.LinearGaussian([0.9, 0.9], 0.19)
    own = observations.Custom(lambda x, y: -jnp.sum((y - x * loading) ** 2) / 2)
    expected = jh.laplace(
        jh.StateSpaceModel(moves, observations.Normal(1.0, loading=np.diag(loading))), y
    ).mean
    calls = [lambda m: jh.map_path(m, y).path, lambda m: jh.laplace(m, y).mean]
    for call in calls[::order]:
        np.testing.assert_allclose(call(jh.StateSpaceModel(moves, own)), expected, atol=1e-3)


def test_data_that_a_jitted_function_has_closed_over_is_not_rounded():
    y = 1e9 + np.random.default_rng(0).normal(size=(64, 1))
    shifted = jax.jit(lambda x: x + y)
    shifted(0.0)
    fit = jh.fit(y, emissions.Normal, 1, jax.random.key(0))
    assert fit.model.emission.scale[0] == pytest.approx(y.std(), 1e-4)
    with jax.enable_x64(True):
        np.testing.assert_array_equal(shifted(0.0), y)
