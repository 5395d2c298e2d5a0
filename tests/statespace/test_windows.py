import tomllib

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxhmm as jh
from benchmarks import two_cores
from jaxhmm import theory
from tests.statespace.dense import Reference, rms

pytestmark = [
    pytest.mark.filterwarnings("ignore:map_path stopped"),
    pytest.mark.usefixtures("unoptimised"),
]
NORMAL = Reference("Normal", 0.9, 0.19, scale=1.0)
Y = NORMAL.simulate(np.random.default_rng(0), 203, 1)


def test_worked_example_without_exchange():
    y = [1, -1, 2, 0, 0.5, 3, -2, 1]
    result = jh.map_path(NORMAL.model(), y, windows=jh.Windows(4, 1, exchange=False))
    stitched = [0.398684, 0.316038, 0.514734, 0.405592, 0.490448, 0.613401, 0.239333, 0.340672]
    assert_allclose(np.asarray(result.path)[:, 0], stitched, atol=2e-6)
    assert not result.converged and "overlap" in result.reason
    assert 0.226285 < result.error_bound < 1.02 * 0.492739


def test_an_open_window_starts_from_the_prior_marginal():
    walk = Reference("Normal", 1.0, 0.1, 0.5)
    path = jh.map_path(walk.model(), Y[:12], windows=jh.Windows(4, 1, exchange=False)).path
    alone = Reference("Normal", 1.0, 0.1, 0.5 + 3 * 0.1).solve(Y[3:9])[0]
    assert_allclose(np.asarray(path)[4:8], alone[1:5], atol=1e-5)


def test_error_falls_at_the_predicted_rate_in_interior_windows(float64):
    y = NORMAL.simulate(np.random.default_rng(0), 60, 200)
    gain = np.linalg.inv(NORMAL.precision(60, 1) + np.eye(60))
    for overlap in (2, 10):
        windows, solver = jh.Windows(20, overlap, exchange=False), jh.GradientDescent()
        path = jh.map_path(NORMAL.model(), y, 0, solver=solver, max_steps=300, windows=windows).path
        error = np.asarray(path) - gain @ y
        edges = [rms(error[20]), rms(error[39])]
        assert_allclose(edges, theory.edge_error(NORMAL.model(), overlap), rtol=0.15)


@pytest.mark.parametrize(
    ("windows", "devices", "memory"),
    [
        (jh.Windows(1, 0), None, None),
        (jh.Windows(17, 5), None, None),
        (jh.Windows(3, 8), 3, None),
        (jh.Windows(100, 5), 4, None),
        (jh.Windows(17, 5), None, 3000),
        (jh.Windows(17, 5), 2, 1000),
    ],
)
def test_exchange_reproduces_the_unwindowed_iterates(windows, devices, memory):
    hessian, x, ahead = NORMAL.precision(len(Y), 1) + np.eye(len(Y)), 0 * Y, 0 * Y
    for k in range(23):
        x, last = ahead - 0.04 * (hessian @ ahead - Y), x
        ahead = x + min(k / (k + 3), 0.7) * (x - last)
    mesh = devices and jax.sharding.Mesh(jax.devices()[:devices], "time")
    options = {"windows": windows, "mesh": mesh, "memory": memory, "max_steps": 23}
    result = jh.map_path(NORMAL.model(), Y, 0, solver=jh.Accelerated(0.04, 0.7), **options)
    assert_allclose(result.path, ahead, atol=2e-6)
    assert result.steps == 23


def test_a_long_window_is_tiled_without_changing_the_iterates():
    y = np.random.default_rng(0).poisson(1, (1400, 256))
    model, options = Reference("Poisson", 0.9, 0.19).model(), {"solver": jh.Accelerated()}
    paths = [
        jh.map_path(model, y, 0, max_steps=40, windows=windows, **options).path
        for windows in (None, jh.Windows(500, 40))
    ]
    assert_allclose(*paths, atol=1e-5)


def test_the_two_core_experiment_needs_an_overlap_of_order_ten():
    config = tomllib.loads(two_cores.CONFIG.read_text())
    model, wanted = two_cores.build(config), config["descent"]["relative_error"]
    assert 5 <= theory.overlap(model, wanted * np.sqrt(config["model"]["steps"] / 32)) <= 30


def test_automatic_windows_mend_a_gap_that_their_overlap_cannot_span():
    model = jh.StateSpaceModel(jh.dynamics.RandomWalk(1.0), jh.observations.Normal(1e-3))
    y = np.arange(6000.0) / 100
    gap = np.where((y > 5) & (y < 55), np.nan, y)
    result = jh.map_path(model, gap)
    assert result.converged and result.steps > 1
    assert rms(np.asarray(result.path)[:, 0] - y) < 1e-4
