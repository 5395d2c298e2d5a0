import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

import jaxhmm as jh
from jaxhmm import dynamics
from jaxhmm.statespace.observations import CoupledSpiking, Data
from jaxhmm.statespace.spiking import normaliser
from tests.statespace.quick import quick_jit

STATE = np.array([-1, 0.5, 0, -0.5, 1, -2, 0.3, 0.1])
PATTERNS = np.array(list(itertools.product([0.0, 1.0], repeat=6)))


def enumerate_law(family, x, z):
    """Every pattern's sufficient statistics and probability."""
    product = PATTERNS[:, family.group_p].sum(1) * PATTERNS[:, family.group_q].sum(1)
    statistics = np.c_[PATTERNS, family.coupling_scale * product, z * PATTERNS.sum(1)]
    offset = np.broadcast_to(np.asarray(family.offset, float), 6)
    return statistics, special.softmax(statistics @ x + PATTERNS @ offset)


@quick_jit
def derivatives(family, x, y, z):
    data = Data(y, z[:, None], {})
    second = [family.curvature(x, data, dense) for dense in (True, False)]
    return family.energy(x, data)[:, 0], family.gradient(x, data), *second


def test_known_values():
    family = CoupledSpiking([0, 1, 2], [3, 4], coupling_scale=1)
    y = np.array([[1.0, 0, 1, 0, 1, 0], [0] * 6])
    model = jh.StateSpaceModel(dynamics.LinearGaussian(0, 1), family)
    x = np.stack([STATE, STATE])
    energy = model.energy(x, y, inputs=[2, 2]) + stats.norm.logpdf(x).sum()
    np.testing.assert_allclose(energy, 3.904069435 + 5.104069435, atol=1e-5)


def test_against_enumeration_with_missing_neurons(precision):
    random = np.random.default_rng(0)
    family = CoupledSpiking([4, 0, 2], [5, 1], offset=random.normal(size=6))
    x, z = 1.5 * random.normal(size=(30, 8)), random.normal(size=30)
    y = np.where(random.random((30, 6)) < np.linspace(0, 1.1, 30)[:, None], np.nan, x[:, :6] > 0)
    atol = 2e-5 if precision == "float32" else 1e-12
    for t, (energy, gradient, hessian, diagonal) in enumerate(
        zip(*map(np.asarray, derivatives(family, x, y, z)), strict=True)
    ):
        statistics, law = enumerate_law(family, x[t], z[t])
        given = law * np.all((y[t] == PATTERNS) | np.isnan(y[t]), 1)
        covariances = [np.cov(statistics.T, aweights=p, ddof=0) for p in (law, given)]
        np.testing.assert_allclose(energy, -np.log(given.sum()), atol=atol)
        np.testing.assert_allclose(gradient, (law - given / given.sum()) @ statistics, atol=atol)
        np.testing.assert_allclose(hessian, covariances[0] - covariances[1], atol=5 * atol)
        if not np.isnan(y[t]).any():
            np.testing.assert_allclose(diagonal, np.diag(covariances[0]), atol=5 * atol)


def test_convexity_is_promised_only_without_partly_missing_groups():
    family, y = CoupledSpiking([0], [1]), np.array([[0, 1, np.nan], [np.nan, np.nan, 1]])
    assert family.for_data(y).convex
    assert not family.for_data(y[:, ::-1]).convex


def test_draws_follow_the_law():
    family, draws = CoupledSpiking([4, 0, 2], [5, 1], offset=0.3, coupling_scale=1), 100_000
    data = Data(np.zeros((draws, 6)), np.full((draws, 1), 2.0), {})
    y = np.asarray(
        jax.jit(CoupledSpiking.sample)(family, jax.random.key(0), np.tile(STATE, (draws, 1)), data)
    )
    counts = np.bincount(y @ 2 ** np.arange(5, -1, -1), minlength=64)
    assert stats.chisquare(counts, draws * enumerate_law(family, STATE, 2)[1]).pvalue > 1e-3


def reference_means(eta_p, eta_q, coupling):
    """log Z, E[y_Q] and E[S_P S_Q], by the recursion in float64."""
    log_sums = np.r_[0, np.full(len(eta_p), -np.inf)]
    for eta in eta_p:
        log_sums[1:] = np.logaddexp(log_sums[1:], log_sums[:-1] + eta)
    counts = np.arange(len(log_sums))
    tilted = eta_q + coupling * counts[:, None]
    weights = log_sums + np.logaddexp(0, tilted).sum(1)
    law, rates = special.softmax(weights), special.expit(tilted)
    return special.logsumexp(weights), law @ rates, law @ (counts * rates.sum(1))


def test_a_thousand_neurons_are_exact_whichever_sum_is_certified():
    random = np.random.default_rng(1)
    # Sparse; the same; all firing; beyond the first truncation; a few dominant; nearly all silent.
    eta = np.full((6, 2, 500), -4.0)
    eta[3:] += random.normal(size=(3, 2, 500))
    eta[3] += 1.2
    eta[4, :, :5] = 30
    eta[5, 0, 7:] = normaliser.SILENT
    couplings = np.array([0, 0.002, 0.02, -0.001, 0.001, 0.01])

    @quick_jit
    def evaluate(fields):
        means, second = jax.jvp(
            jax.grad(lambda fields: normaliser.log_normaliser(fields).sum()),
            (fields,),
            ((0 * fields[0], 0 * fields[1], jnp.ones(1)),),
        )
        certified = [normaliser._truncated(kept, fields)[1][0] for kept in (48, 128)]
        return normaliser.log_normaliser(fields)[0], means, second[2][0], certified

    values, routes = [], []
    for (eta_p, eta_q), coupling in zip(eta, couplings, strict=True):
        value, means, variance, certified = evaluate((eta_p[None], eta_q[None], coupling[None]))
        exact, rates, product = reference_means(eta_p, eta_q, coupling)
        above, below = (reference_means(eta_p, eta_q, coupling + h)[2] for h in (1e-6, -1e-6))
        np.testing.assert_allclose(value, exact, rtol=2e-6)
        np.testing.assert_allclose(means[1][0], rates, atol=2e-5)
        np.testing.assert_allclose(means[2][0], product, rtol=1e-4)
        np.testing.assert_allclose(variance, (above - below) / 2e-6, rtol=2e-2)
        values.append(value)
        routes.append([*map(bool, certified), True].index(True))
    np.testing.assert_allclose(values[:3], [18.149927918, 18.314767353, 1002.507356476], rtol=2e-6)
    assert routes == [0, 0, 2, 1, 2, 0]


@pytest.mark.parametrize(
    ("arguments", "y", "message"),
    [
        (([0, 1], [1, 2]), None, "Column 1 appears twice"),
        (([], [1]), None, "group_p must be a flat list"),
        (([0], [-1]), None, r"group_q\[0\] is -1"),
        (([0], [3]), [[0, 1, 0]], "column 3, but y has only 3"),
        (([0], [1], [0, 0]), [[0, 1, 0]], "offset has shape"),
        (([0], [1]), [[0, 2, 0]], "in column 1 is 2"),
    ],
)
def test_bad_input(arguments, y, message):
    with pytest.raises(ValueError, match=message):
        jh.StateSpaceModel(dynamics.LinearGaussian(0, 1), CoupledSpiking(*arguments)).problem(
            np.array(y)
        )


def test_the_map_path_recovers_a_changing_coupling():
    steps, family = 500, CoupledSpiking(range(20), range(20, 40), offset=-2.0)
    truth = np.zeros((steps, 42))
    truth[:, -2] = 1.5 * np.sin(np.arange(steps) / 60)
    z = np.random.default_rng(0).normal(size=(steps, 1))
    data = Data(np.zeros((steps, 40)), z, {})
    y = jax.jit(CoupledSpiking.sample)(family, jax.random.key(0), truth, data)
    motion = dynamics.LinearGaussian(0.995, [1e-4] * 40 + [1e-2, 1e-4])
    found = jh.map_path(jh.StateSpaceModel(motion, family), y, inputs=z, windows=None)
    assert found.converged
    assert np.isfinite(found.error_bound)
    assert np.corrcoef(found.path[:, -2], truth[:, -2])[0, 1] > 0.9
