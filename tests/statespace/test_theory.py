import numpy as np
import pytest
from numpy.testing import assert_allclose

from jaxhmm import theory
from tests.statespace.dense import COUPLED, Reference

pytestmark = pytest.mark.usefixtures("float64")


@pytest.mark.parametrize(
    ("a", "exact", "closed"), [(0.2, 0.50335, 0.50334), (0.9, 0.0075103, 0.0075017)]
)
def test_isotropic_convexity(a, exact, closed):
    model = Reference("Poisson", a, 1.0).model()
    assert_allclose(theory.convexity(model, a, steps=1000), exact, rtol=2e-5)
    assert_allclose(theory.convexity(model, a), closed, rtol=2e-5)
    assert theory.smoothness(model) == np.inf
    assert_allclose(theory.decay_rate(model), a)


def test_coupled_constants():
    reference = Reference("Bernoulli", *COUPLED)
    model = reference.model()
    found = [theory.convexity(model, gamma, steps) for gamma in (1, 0.9) for steps in (None, 200)]
    assert_allclose(found, [0.0276012, 0.0277285, 0.0252772, 0.0254047], rtol=1e-5)
    top = np.linalg.eigvalsh(reference.precision(100, 2))[-1] + 0.25
    assert top <= theory.smoothness(model) < 1.01 * top
    vague = Reference("Bernoulli", *COUPLED, 100.0)
    assert theory.convexity(vague.model()) <= np.linalg.eigvalsh(vague.precision(50, 2))[0]


def test_rates_and_edge_errors():
    scalar = Reference("Normal", 0.9, 0.19, scale=1.0).model()
    assert_allclose(theory.decay_rate(scalar), 0.626789006)
    assert_allclose(theory.edge_error(scalar, 5), [0.0283075] * 2, rtol=1e-5)
    assert [theory.overlap(scalar, tol) for tol in (1e-3, 1e-6)] == [13, 28]
    coupled = Reference("Normal", *COUPLED, loading=np.array([[1, 0]]), scale=2**0.5).model()
    assert_allclose(theory.decay_rate(coupled), 0.462016, rtol=1e-5)
    assert_allclose(theory.edge_error(coupled, 5), [0.00846728, 0.00934465], rtol=1e-5)
    parts = (np.array([[0, 0], [1, 0]]), np.diag([1, 1e-4]))
    nilpotent = Reference("Normal", *parts, loading=np.array([[1, 0.9]]), scale=1e-3**0.5)
    assert_allclose(theory.decay_rate(nilpotent.model()), 0.895025, rtol=1e-5)


@pytest.mark.parametrize(
    "reference",
    [Reference("Normal", 0.5, 1e-4, scale=0.01), Reference("Bernoulli", 0.99, 1e-4)],
)
def test_the_a_priori_bound_holds(reference):
    y = reference.simulate(np.random.default_rng(0), 80, 1)
    for overlap in (0, 5, 20):
        error = reference.solve(y[: 10 + overlap])[0][:10] - reference.solve(y)[0][:10]
        assert (
            np.linalg.norm(error) <= theory.window_bound(reference.model(), y, 10, overlap) < np.inf
        )
