"""The entrywise densities against SciPy, from tiny counts to huge ones."""

import jax
import numpy as np
import pytest
from scipy import special, stats

from jaxhmm import Sequences, emissions
from jaxhmm.core import densities

Y = np.array([0, 1, 2, 7, 8, 9, 30, 1000, 1100, 2**23, 2**23 + 3000.0])[:, None]
MEAN = np.array([2.0**-10, 1, 8, 25, 1024, 2**23])[None]
LOGIT = np.array([-30.0, -2, 0, 0.5, 30])[None]
CASES = {
    "normal": (densities.normal, (Y, MEAN, 2.0), stats.norm.logpdf(Y, MEAN, 2)),
    "poisson": (densities.poisson, (Y, MEAN), stats.poisson.logpmf(Y, MEAN)),
    "poisson_log": (densities.poisson_log, (Y, LOGIT), stats.poisson.logpmf(Y, np.exp(LOGIT))),
    "bernoulli": (
        densities.bernoulli_logit,
        (Y[:2], LOGIT),
        Y[:2] * LOGIT - np.logaddexp(0, LOGIT),
    ),
    "binomial": (
        densities.binomial_logit,
        (Y, 2.0**24, LOGIT[:, :4]),
        stats.binom.logpmf(Y, 2**24, special.expit(LOGIT[:, :4])),
    ),
    **{
        f"negative_binomial_{r}": (
            densities.negative_binomial,
            (Y, MEAN, r),
            stats.nbinom.logpmf(Y, r, r / (r + MEAN)),
        )
        for r in (0.25, 20.0, 1e5)
    },
    "gamma": (densities.gamma, (Y[1:], MEAN, 3.0), stats.gamma.logpdf(Y[1:], 3, 0, MEAN / 3)),
    "von_mises": (densities.von_mises, (Y[:7], 1.0, MEAN), stats.vonmises.logpdf(Y[:7], MEAN, 1)),
}


@pytest.mark.parametrize("name", CASES)
def test_values(name, precision):
    density, arguments, expected = CASES[name]
    # SciPy's own cancellation at the largest counts sets the tolerance in float64.
    tolerance = 2e-5 if precision == "float32" else 1e-7
    np.testing.assert_allclose(jax.jit(density)(*arguments), expected, tolerance, tolerance)


@pytest.mark.parametrize(
    "density",
    [
        densities.poisson_log,
        lambda y, x: densities.poisson(y, jax.numpy.exp(x)),
        lambda y, x: densities.bernoulli_logit(y > 1, x),
        lambda y, x: densities.binomial_logit(y, 9, x),
        lambda y, x: densities.negative_binomial_log(y, x, jax.numpy.exp(x / 2)),
    ],
)
def test_derivatives_match_differences(density, float64):
    def total(x):
        return density(Y[:6, 0], x).sum()

    @jax.jit
    def derivatives(x):
        (value, slope), (_, curvature) = jax.jvp(jax.value_and_grad(total), (x,), (1.0,))
        return value, slope, curvature

    low, high = (derivatives(2.0 + h)[0] for h in (-1e-4, 1e-4))
    middle, slope, curvature = derivatives(2.0)
    assert float(slope) == pytest.approx(float(high - low) / 2e-4, rel=1e-6)
    assert float(curvature) == pytest.approx(float(high - 2 * middle + low) / 1e-8, rel=1e-4)


def test_a_rate_of_zero_allows_only_zero():
    assert jax.jit(densities.poisson)(Y[:2, 0], 0.0).tolist() == [0, -np.inf]


def test_a_rate_of_zero_has_a_slope():
    assert jax.jit(jax.grad(densities.poisson, 1))(0.0, 0.0) == -1


def test_digamma_gap(precision):
    x = np.geomspace(1e-3, 1e3, 40)
    expected = np.log(x) - special.digamma(x), 1 / x - special.polygamma(1, x)
    found = jax.jit(densities.digamma_gap)(x)
    np.testing.assert_allclose(found, expected, 3e-4 if precision == "float32" else 1e-10)


def test_an_entry_that_no_state_can_emit_is_named():
    emission = emissions.Bernoulli([[0.5, 0.0], [0.9, 0.0]])
    y = Sequences([[[1, 0], [0, 0]], [[np.nan, 0], [1, 1]]])
    assert emission.why_impossible(y).startswith("y[1][1] in column 1 is 1, which no state can")
    assert emission.why_impossible(y.with_values(0 * y.values)) == ""


def test_student_t_from_heavy_tails_to_normal(precision):
    df, z = np.array([1, 2.5, 30, 150, 300, 1e4, 1e7]), np.linspace(-4, 0, 9)[None]
    emission = emissions.StudentT(0 * df, 1.0, df)
    density, (below, _) = jax.jit(lambda e, z: (e.log_density(z), e.cdf(z)))(emission, z)
    np.testing.assert_allclose(density, stats.t.logpdf(z, df[:, None]), 1e-5)
    np.testing.assert_allclose(below[:, 0], stats.t.cdf(z, df[:, None]), 2e-3)


def test_a_multinomial_with_gaps_is_given_the_total_of_the_rest():
    family = emissions.Multinomial([[0.2, 0.3, 0.5], [0.5, 0.5, 0.0]])
    found = family.log_density(
        np.array([[3, 1, 2], [np.nan, 4, 0], [7, np.nan, np.nan], [0, 0, 0]]).T
    )
    first = [stats.multinomial.logpmf([3, 1, 2], 6, [0.2, 0.3, 0.5]), 4 * np.log(3 / 8), 0, 0]
    np.testing.assert_allclose(found, [first, [-np.inf, 0, 0, 0]], atol=1e-5)


def test_binomial_trials_from_the_inputs():
    family, y = emissions.Binomial([0.3], trials_from=1), np.array([[2, 0, np.nan, 5, 0.5]])
    found = family.log_density(y, np.array([np.zeros(5), [7, 0, 3, 4, 4]]))
    np.testing.assert_allclose(
        found[0], [stats.binom.logpmf(2, 7, 0.3), 0, 0, -np.inf, np.nan], atol=1e-5
    )
    trials = np.array([[0, 0], [0, 1], [0, 10**6]])
    draws = np.asarray(family.sample(jax.random.key(0), np.zeros(3, int), trials))
    assert draws[0] == 0 and draws[1] <= 1 and abs(draws[2] - 3e5) < 3000
