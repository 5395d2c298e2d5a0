import jax
import numpy as np
import pandas as pd
import pytest

import jaxhmm as jh
from jaxhmm import dynamics, observations

KEY = jax.random.key(0)


def counts_model(offset, a, variance):
    return jh.StateSpaceModel(dynamics.LinearGaussian(a, variance), observations.Poisson(offset))


def assert_close_to(samples, mean, std):
    assert samples.converged
    errors = (np.asarray(samples.mean)[:, 0] - mean) / std
    assert np.sqrt(np.mean(errors**2)) < 0.1
    assert np.mean(np.abs(np.asarray(samples.std)[:, 0] / std - 1)) < 0.05


@pytest.mark.parametrize(("unit", "offset", "scale"), [(15, -1.05, 0.6), (27, -5.3, 3.1)])
def test_linear_track(data_folder, unit, offset, scale):
    known = pd.read_csv(data_folder / "linear_track_posterior_computed.csv")
    model = counts_model(offset, 0.93, scale**2 * (1 - 0.93**2))
    samples = jh.sample_paths(model, known[f"count_{unit}"], KEY, num_steps=2000)
    assert_close_to(samples, known[f"mean_{unit}"], known[f"sd_{unit}"])
    # The errors are as large as the effective sizes say.
    errors = (np.asarray(samples.mean)[:, 0] - known[f"mean_{unit}"]) / known[f"sd_{unit}"]
    assert 0.7 < np.mean(errors**2 * np.asarray(samples.effective_size)[:, 0]) < 1.4


def test_polio(data_folder, polio_inputs):
    known = pd.read_csv(data_folder / "polio_posterior_computed.csv")
    offsets = 0.241572 + polio_inputs @ [-3.81430, 0.162091, -0.481715, 0.413095, -0.0109086]
    model = counts_model(offsets, 0.627366, np.exp(-2 * 0.619824))
    samples = jh.sample_paths(model, pd.read_csv(data_folder / "polio.csv").cases, KEY, 2000)
    assert_close_to(samples, known["mean"], known["sd"])


@pytest.mark.parametrize("case", ["zeros", "burst", "gap"])
def test_hard_counts_in_float32(case, quadrature):
    """On a long path the energy's own rounding would be larger than a block's change in it."""
    y = np.random.default_rng(0).poisson(0 if case == "zeros" else 1, 9200).astype(float)
    y[100:200] = {"zeros": 0, "burst": 1e4 * (np.arange(100) == 50), "gap": np.nan}[case]
    samples = jh.sample_paths(counts_model(0.0, 0.93, 0.2), y, KEY, num_steps=1000)
    assert samples.acceptance > 0.75
    if case == "burst":
        exact = jh.laplace(counts_model(0.0, 0.93, 0.2), y)
        np.testing.assert_allclose(samples.mean[150], exact.mean[150], atol=2e-3)
        np.testing.assert_allclose(samples.std[150], exact.std[150], rtol=0.15)
    else:
        assert_close_to(samples, *quadrature(y, 0.0, 0.93, 0.2)[1:])


def test_a_level_that_moves_as_one_is_not_pinned():
    y = np.random.default_rng(0).normal(size=200)
    model = jh.StateSpaceModel(dynamics.RandomWalk(1e-7), observations.Normal(1.0))
    samples = jh.sample_paths(model, y, KEY, num_steps=2000)
    assert_close_to(samples, y.mean(), 200**-0.5)
    assert samples.acceptance > 0.99


@pytest.mark.filterwarnings("ignore:.*did not mix")
def test_windows_and_devices_change_nothing(float64, unoptimised):
    y = np.random.default_rng(0).poisson(1, (301, 2))
    options = {"sampler": jh.BlockHMC(block_length=16), "num_steps": 40}
    mesh = jax.sharding.Mesh(jax.devices(), "time")
    model = counts_model(0.0, 0.8, 0.5)
    whole = jh.sample_paths(model, y, KEY, **options)
    cut = jh.sample_paths(model, y, KEY, windows=jh.Windows(23, 2), mesh=mesh, **options)
    for name in ("last", "mean", "std", "acceptance"):
        np.testing.assert_allclose(getattr(cut, name), getattr(whole, name), atol=1e-9)


@pytest.mark.parametrize("options", [{"block_length": 1}, {"num_leapfrogs": 0.5}])
def test_bad_settings(options):
    with pytest.raises(ValueError, match=f"{next(iter(options))} is"):
        jh.BlockHMC(**options)
