"""What every family must do. Each is compiled once, in float32, and examined from all sides."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

from jaxhmm import Sequences
from jaxhmm.core.summary import arguments
from tests.emissions.families import FAMILIES, reference

STEPS = 6000
STATES = np.arange(STEPS) % 2
WEIGHTS = np.float32(np.eye(2)[:, STATES])
RANDOM = np.random.default_rng(0)
INPUTS = np.float32(RANDOM.normal(1, 1, (STEPS, 2)))
HOLES = RANDOM.random((STEPS, 2)) < 0.2
# For large programs that run once. It saves a third of their compilation.
jit_once = functools.partial(jax.jit, compiler_options={"xla_backend_optimization_level": 0})
every_family = pytest.mark.parametrize("name", FAMILIES)


@functools.cache
def drawn(name):
    """The family, a sample of shape (T, D), and the same with holes."""
    emission = FAMILIES[name]()
    y = jit_once(type(emission).sample)(emission, jax.random.key(1), STATES, INPUTS)
    assert y.shape == (STEPS, *emission.event_shape)
    y = np.float32(y).reshape(STEPS, -1)
    return emission, y, np.where(HOLES[:, : y.shape[1]], np.nan, y)


def evaluate(emission, y, weights):
    """`everything` in NumPy, whose operations compile nothing."""
    return jax.device_get(everything(emission, y, weights))


@jax.jit
def everything(emission, y, weights):
    def total(emission):
        terms = emission.log_density(y.T, INPUTS.T)
        return jnp.sum(jnp.where(weights > 0, terms, 0)), terms

    (value, terms), gradient = jax.value_and_grad(total, has_aux=True)(emission)
    statistics = emission.statistics(y.T, weights, INPUTS.T)
    return value, terms, gradient, emission.m_step(statistics), emission.collapsed(statistics)


@every_family
def test_density_marginalises_missing_entries(name):
    emission, whole, holed = drawn(name)
    for y in (whole, holed):
        expected = reference(emission, np.float64(y[:60]), INPUTS[:60])
        np.testing.assert_allclose(evaluate(emission, y, WEIGHTS)[1].T[:60], expected, 2e-5, 2e-5)


@every_family
def test_m_steps_climb_to_where_the_gradient_vanishes(name):
    truth, _, y = drawn(name)
    emission, values = jax.tree.map(lambda x: np.asarray(x) + 0.3, truth), []
    for _ in range(60):
        value, _, gradient, emission, collapsed = evaluate(emission, y, WEIGHTS)
        values.append(float(value))
    assert np.all(np.diff(values) > -0.02) and not np.any(collapsed)
    # Rounding a Poisson rate of 3000 to float32 alone leaves a gradient near 1.
    slack = 2 if name == "poisson" else 0.2
    assert max(np.max(np.abs(leaf)) for leaf in jax.tree.leaves(gradient)) < slack
    # The sampler agrees with the density: the gain over the truth is that of a likelihood ratio.
    size = sum(leaf.size for leaf in jax.tree.leaves(truth))
    assert 0 < 2 * (values[-1] - evaluate(truth, y, WEIGHTS)[0]) < stats.chi2.isf(1e-4, size)


@every_family
def test_a_state_of_no_weight_keeps_its_law(name):
    emission, _, y = drawn(name)
    before = evaluate(emission, y, WEIGHTS * np.float32([[1], [0]]))
    after = evaluate(before[3], y, WEIGHTS)
    assert not np.isnan(after[1]).any()
    if "tied" not in name:
        np.testing.assert_allclose(after[1][1], before[1][1], 1e-4, 1e-4)


@every_family
def test_invalid_entries_give_nan_and_are_named(name):
    emission, y, holed = drawn(name)
    emission.check(Sequences.packed(holed, np.array([STEPS])), "y")
    y = y.copy()
    y[7, -1] = np.inf
    assert np.isnan(evaluate(emission, y, WEIGHTS)[1]).any(0).nonzero()[0].tolist() == [7]
    with pytest.raises(ValueError, match=r"y\[7\].* is inf, but it must"):
        emission.check(Sequences.packed(y, np.array([STEPS])), "y")


@every_family
def test_cdf_and_moments_agree_with_the_sampler(name):
    emission, y, _ = drawn(name)
    if name == "own":
        with pytest.raises(NotImplementedError, match="needs a `cdf`"):
            emission.cdf(y.T)
        return

    def chosen(arrays):
        return [np.broadcast_to(x, (2, *y.T.shape))[STATES, :, np.arange(STEPS)] for x in arrays]

    @jit_once
    def summaries(emission, y, inputs):
        return emission.cdf(y, inputs), None if name == "von_mises" else emission.moments(inputs)

    cdf, moments = summaries(emission, y.T, INPUTS.T)
    below, upto = chosen(cdf)
    uniform = below + np.random.default_rng(1).random(y.shape) * (upto - below)
    assert np.all(stats.kstest(uniform, "uniform").pvalue > 1e-4)
    if moments is not None:
        mean, variance = chosen(moments)
        z = (y - mean) / np.sqrt(variance)
        assert np.all(abs(z.mean(0)) < 0.05) and np.all(abs(z.std(0) - 1) < 0.07)


@every_family
def test_rebuilding_and_reordering(name):
    emission, _, y = drawn(name)
    rebuilt = type(emission)(**arguments(emission)).reorder(np.array([1, 0]))
    expected = reference(emission, np.float64(y[:9]), INPUTS[:9])[:, ::-1]
    np.testing.assert_allclose(
        reference(rebuilt, np.float64(y[:9]), INPUTS[:9]), expected, 1e-5, 1e-5
    )
    assert repr(emission).startswith(type(emission).__name__ + "\n  ")


@pytest.mark.parametrize("name", ["alphabet", "normal", "multivariate", "poisson"])
def test_a_small_block_agrees_with_a_large_one(name):
    @jax.jit
    def small(emission, y, weights):
        return emission.log_density(y.T), emission.m_step(emission.statistics(y.T, weights))

    emission, whole, holed = drawn(name)
    for y in (whole, holed):
        _, terms, _, stepped, _ = evaluate(emission, y, WEIGHTS * (np.arange(STEPS) < 200))
        found = small(emission, y[:200], WEIGHTS[:, :200])
        for ours, theirs in zip(
            *map(jax.tree.leaves, (found, (terms[:, :200], stepped))), strict=True
        ):
            np.testing.assert_allclose(ours, theirs, 2e-5, 2e-5)
