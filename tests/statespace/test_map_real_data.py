import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose

import jaxhmm as jh
from jaxhmm import dynamics, observations
from tests.statespace.dense import COUPLED, Reference, rms


def test_polio(data_folder):
    polio, i = pd.read_csv(data_folder / "polio.csv"), np.arange(1, 169)
    waves = [wave(2 * np.pi * i / period) for period in (12, 6) for wave in (np.cos, np.sin)]
    b = [0.241572, -3.81430, 0.162091, -0.481715, 0.413095, -0.0109086]
    model = jh.StateSpaceModel(
        dynamics.LinearGaussian(0.627366125345, np.exp(2 * -0.619824344724)),
        observations.Poisson(np.column_stack([i**0, i / 1000, *waves]) @ b),
    )
    result = jh.map_path(
        model, polio.cases, solver=jh.GradientDescent(), windows=jh.Windows(40, 10)
    )
    assert result.converged
    assert_allclose(np.asarray(result.path)[:, 0], polio.admb_mode, atol=1e-4)
    assert_allclose(jh.laplace(model, polio.cases).log_likelihood, -248.139822, atol=2e-4)


def test_nile(data_folder):
    model = jh.StateSpaceModel(dynamics.RandomWalk(1469.1), observations.Normal(15099**0.5))
    fit = jh.laplace(model, pd.read_csv(data_folder / "nile.csv").volume)
    mean, std = np.asarray([fit.mean, fit.std])[:, [0, 27, 99], 0]
    assert_allclose(mean, [1111.668319, 999.585219, 798.370293], rtol=1e-5)
    assert_allclose(std**2, [4032.158, 2326.757, 4032.158], rtol=1e-5)


@pytest.mark.parametrize(
    ("unit", "b", "s", "log_likelihood"),
    [(15, -1.05, 0.6, -7636.9813), (27, -5.3, 3.1, -2863.1894)],
)
def test_linear_track(data_folder, unit, b, s, log_likelihood):
    table = pd.read_csv(data_folder / "linear_track_posterior_computed.csv")
    model = Reference("Poisson", 0.93, s**2 * (1 - 0.93**2), offset=b).model()
    fit = jh.laplace(model, table[f"count_{unit}"])
    assert fit.converged and rms(np.asarray(fit.mean)[:, 0] - table[f"mode_{unit}"]) < 1e-4 * s
    assert_allclose(fit.log_likelihood, log_likelihood, atol=5e-3)


@pytest.mark.filterwarnings("ignore::DeprecationWarning:statsmodels")
def test_laplace_is_the_kalman_smoother():
    rng = np.random.default_rng(0)
    reference = Reference("Normal", *COUPLED, loading=rng.normal(size=(3, 2)))
    trials = [reference.simulate(rng, steps, 2, missing=0.2) for steps in (40, 25)]
    fit = jh.laplace(reference.model(), trials)
    for index, y in enumerate(trials):
        peer = sm.tsa.statespace.MLEModel(y, k_states=2, initialization="stationary")
        peer["transition"], peer["state_cov"], peer["selection"] = *COUPLED, np.eye(2)
        peer["design"], peer["obs_cov"] = reference.loading, reference.scale**2 * np.eye(3)
        smoothed = peer.ssm.smooth()
        assert_allclose(fit.mean[index], smoothed.smoothed_state.T, atol=2e-5)
        assert_allclose(fit.std[index] ** 2, np.diagonal(smoothed.smoothed_state_cov), rtol=1e-4)
        assert_allclose(fit.log_likelihood[index], smoothed.llf, rtol=1e-5)
