"""The caller's arrays, tables and JAX settings."""

import functools
import re
import threading

import jax
import numpy as np
import pandas as pd
import polars as pl
import pytest
from matplotlib import pyplot

import jaxhmm as jh
from jaxhmm import dynamics, emissions, observations, plot
from jaxhmm.fitting import runs
from jaxhmm.runtime.executor import in_background, parallel_map

KEY = jax.random.key(0)
HMM = jh.HMM([0.5, 0.5], [[0.9, 0.1], [0.1, 0.9]], emissions.Normal([0.0, 3.0], 1.0))
MODEL = jh.StateSpaceModel(dynamics.LinearGaussian(0.9, 0.19), observations.Normal(1.0))
Y = np.random.default_rng(0).normal(3.0 * (np.arange(240) // 20 % 2))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    "fit", [functools.partial(jh.fit_em, HMM), functools.partial(jh.fit_gradient, MODEL)]
)
def test_standard_errors_are_those_of_the_data_at_the_fit(fit, dtype):
    y = Y.astype(dtype)
    changed, kept = fit(y), fit(y.copy())
    y[:100] = np.nan
    assert repr(changed.standard_errors()) == repr(kept.standard_errors())


def test_data_too_large_to_copy_is_checked(monkeypatch):
    monkeypatch.setattr(runs, "_MOST_COPIED", 0)
    y = Y.copy()
    early, late = jh.fit_em(HMM, y), jh.fit_em(HMM, y)
    assert np.isfinite(early.standard_errors().emission.mean).all()
    y[7] = 0
    with pytest.raises(ValueError, match="has changed since the fit"):
        late.standard_errors()


def test_a_forecast_does_not_read_its_argument_later():
    ahead = HMM.forecast(Y, 100_000)
    y = np.ones(100_000, np.float32)
    expected, found = np.array(ahead.log_prob(y)), ahead.log_prob(y)
    y[:] = 9
    np.testing.assert_array_equal(found, expected)


def test_sequences_keep_their_own_copy():
    padded = np.ones((2, 3))
    batch = jh.Sequences(padded)
    padded[:] = 0
    assert batch.values.all()


def test_columns_that_hold_sequences():
    parts = [[0.0, 1.0, 3.0], [2.0, 4.0]]
    table = pd.DataFrame({"id": [7, 7, 7, 9, 9], "y": [*parts[0], *parts[1]]})
    for y in (
        table.groupby("id").y.apply(list),
        np.array([np.array(part) for part in parts], object),
        pl.Series(parts),
        table.groupby("id"),
        table.assign(site="a").groupby(["site", "id"]),
    ):
        np.testing.assert_array_equal(HMM.log_likelihood(y), HMM.log_likelihood(parts))


def test_polars_categories_and_dates():
    frame = pl.DataFrame({"a": ["x", "y"], "b": ["q", "p"]}).cast(pl.Categorical)
    assert jh.Labels(frame["b"]).names == ("p", "q")
    assert jh.Labels(pl.Series(["q"], dtype=pl.Enum(["q", "p"]))).names == ("q", "p")
    dated = pl.DataFrame({"day": np.array(["2020-01-01"], "datetime64[D]"), "y": [1.0]})
    with pytest.raises(ValueError, match="column 'day' of y has type Date"):
        jh.fit(dated, emissions.Normal, 1, KEY)


def test_indexes_in_different_orders():
    y, x = pd.Series(Y), pd.Series(np.cos(Y))[::-1]
    model = jh.StateSpaceModel(MODEL.dynamics, observations.Normal(1.0, weights=[1.0]))
    for call in (
        lambda: HMM.smooth(y, labels=(x > 0).astype(int)),
        lambda: jh.fit(y, emissions.Regression, 2, KEY, inputs=x),
        lambda: jh.map_path(model, y, inputs=x),
    ):
        with pytest.raises(ValueError, match="same labels in different orders"):
            call()
    # A lagged column has other labels, and is meant to be paired by position.
    assert jh.map_path(model, y[1:], inputs=y[:-1]).converged


def test_periods_on_a_time_axis():
    months = pd.period_range("2020-01", periods=4, freq="M")
    for time in (months, pd.Series(months)):
        line = plot.states([0.1, 0.3, 2.0, 2.2], [0, 0, 1, 1], time=time).lines[0]
        np.testing.assert_array_equal(line.get_xdata(), months.to_timestamp())
    pyplot.close("all")


def test_a_fit_under_vmap_says_why_not():
    for fit in (lambda y: jh.fit(y, emissions.Normal, 2, KEY), lambda y: jh.fit_gradient(MODEL, y)):
        with pytest.raises(ValueError, match="cannot run under jit, vmap or grad"):
            jax.vmap(fit)(Y[None])


def test_every_thread_has_the_callers_settings():
    together = threading.Barrier(2)

    def read(_=None):
        settings = (
            jax.default_matmul_precision,
            jax.numpy_rank_promotion,
            jax.threefry_partitionable,
        )
        if _ is not None:
            together.wait(60)
        return [setting.value for setting in settings]

    with (
        jax.default_matmul_precision("bfloat16"),
        jax.numpy_rank_promotion("warn"),
        jax.threefry_partitionable(False),
    ):
        found = [*parallel_map(read, range(2), 2), in_background(read)()]
    assert found == [["bfloat16", "warn", False]] * 3
    assert parallel_map(read, range(2), 2) == [read()] * 2


@pytest.mark.parametrize(
    "setting",
    [
        lambda: jax.debug_nans(True),
        lambda: jax.numpy_dtype_promotion("strict"),
        lambda: jax.transfer_guard("disallow"),
    ],
    ids=["debug_nans", "strict promotion", "transfer guard"],
)
def test_checks_meant_for_the_users_code(setting):
    forward = jh.HMM([1, 0], [[0.99, 0.01], [0, 1]], emissions.Normal([0.0, 15.0], 1.0))

    def results():
        fit = jh.fit_em(HMM, Y)
        return [
            forward.smooth([0, 0, 15, 0, np.nan, 0]).probs,
            HMM.viterbi([Y[:5], Y[5:9]]).states.values,
            HMM.forecast(Y, 2).mean,
            fit.standard_errors().transition,
            jh.laplace(MODEL, Y).std,
            len(str(fit)),
        ]

    with setting():
        found = results()
    for ours, expected in zip(found, results(), strict=True):
        np.testing.assert_array_equal(ours, expected)


def test_a_mesh_inside_set_mesh():
    mesh = jax.make_mesh((4,), ("time",))
    with jax.set_mesh(mesh):
        found = HMM.smooth(Y, mesh=mesh).probs, jh.map_path(MODEL, Y, mesh=mesh).path
        total = jax.jit(lambda y: HMM.log_likelihood(y, mesh=mesh))(Y)
    np.testing.assert_allclose(found[0], HMM.smooth(Y).probs, atol=1e-5)
    np.testing.assert_allclose(found[1], jh.map_path(MODEL, Y).path, atol=1e-3)
    assert total == pytest.approx(float(HMM.log_likelihood(Y)), 1e-6)


def test_the_derivative_of_a_stationary_matrix_is_exact():
    moves = dynamics.LinearGaussian([[0.8, 0.1], [-0.3, 0.5]], np.eye(2))
    text = jax.jit(jax.grad(lambda moves: moves.transition[0, 1])).lower(moves).as_text()
    products = re.findall(r"stablehlo\.dot_general.*", text)
    assert products and all("precision = [HIGHEST, HIGHEST]" in line for line in products)
    with jax.enable_x64(True):
        matrix, covariance = np.array([[0.8, 0.1], [-0.3, 0.5]]), np.eye(2)
        there_and_back = jax.jacfwd(lambda a: dynamics.LinearGaussian(a, covariance).transition)
        np.testing.assert_allclose(there_and_back(matrix).reshape(4, 4), np.eye(4), atol=1e-9)
