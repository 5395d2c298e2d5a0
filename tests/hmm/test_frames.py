"""Labels in, labels out."""

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxhmm as jh
from jaxhmm import dynamics, emissions, observations, plot

RNG = np.random.default_rng(0)
HMM = jh.HMM([0.5, 0.5], np.full((2, 2), 0.5), emissions.Normal([0.0, 10.0], 1.0))
TRUE = RNG.integers(2, size=12)
INDEXES = {
    "dates": pd.date_range("2020-03-01", periods=12, tz="Europe/Paris")[RNG.permutation(12)],
    "repeated": np.arange(12) // 3,
    "levels": pd.MultiIndex.from_product([list("xyz"), range(4)]),
}


@pytest.mark.parametrize("index", INDEXES)
@pytest.mark.parametrize("sort", [True, False])
def test_results_come_in_the_callers_rows(index, sort):
    frame = pd.DataFrame({"id": list("cabbacaccbab"), "y": 10.0 * TRUE}, INDEXES[index])
    for y in (frame.y, frame.groupby("id", sort=sort).y, jh.Sequences(frame.groupby("id").y)):
        decoded, smoothed = HMM.viterbi(y).to_frame(), HMM.smooth(y).to_frame()
        assert decoded.index.equals(frame.index) and list(smoothed) == ["state", "p0", "p1"]
        assert_array_equal(decoded.state, TRUE)
        assert_allclose(HMM.filter(y).to_frame().p1, TRUE, atol=1e-6)
    assert HMM.residuals(frame.groupby("id").y).to_frame().index.equals(frame.index)


def test_rows_without_a_group_are_left_out():
    frame = pd.DataFrame({"id": [2, None, 1, 2], "y": [10.0, 0, 0, 10]}, [7, 7, 5, 6])
    assert HMM.viterbi(frame.groupby("id").y).to_frame().state.to_dict() == {7: 1, 5: 0, 6: 1}
    assert HMM.viterbi([[0.0], [10.0, 0]]).to_frame().state.to_dict() == {
        (0, 0): 0,
        (1, 0): 1,
        (1, 1): 0,
    }


def test_segments_have_their_keys_and_dates():
    dates = pd.date_range("2020-01-01", periods=5)
    frame = pd.DataFrame({"id": list("babab"), "y": [0.0, 10, 0, 10, 10]}, dates)
    table = jh.segments(HMM.viterbi(frame.groupby("id").y)).to_frame()
    expected = [
        ["a", 1, dates[1], dates[3]],
        ["b", 0, dates[0], dates[2]],
        ["b", 1, dates[4], dates[4]],
    ]
    assert table[["sequence", "state", "first", "last"]].to_numpy().tolist() == expected
    assert jh.segments(HMM.smooth(frame.y))[1:].to_frame()["first"][0] == dates[1]


def test_continuous_results_have_labels():
    model = jh.StateSpaceModel(dynamics.LinearGaussian(0.0, 1.0), observations.Normal(1.0))
    frame = pd.DataFrame({"id": list("baab"), "y": [2.0, 4, 6, 8]}, list("wxyz"))
    assert_allclose(
        jh.map_path(model, frame.groupby("id").y).to_frame().path[list("wxyz")],
        frame.y / 2,
        atol=1e-3,
    )
    assert jh.laplace(model, frame.y).to_frame().index.equals(frame.index)


def test_a_model_notices_reordered_columns(tmp_path):
    frame = pd.DataFrame({"height": RNG.normal(np.repeat([0, 9], 30)), "count": RNG.poisson(3, 60)})
    fit = jh.fit(frame, [emissions.Normal, emissions.Poisson], 2, jax.random.key(0))
    assert (
        "Poisson (count)" in repr(fit)
        and "emission.parts.0.mean[1, height]" in fit.to_frame().index
    )
    jh.save(fit.model, tmp_path / "model")
    model = jh.load(tmp_path / "model")
    for y in (frame[["count", "height"]], [frame, frame[["count", "height"]]]):
        with pytest.raises(ValueError, match="has the columns"):
            model.viterbi(y)
    assert_allclose(model.log_likelihood(frame.to_numpy()), fit.log_likelihood, rtol=1e-5)


def test_plots_take_their_time_from_the_index():
    y = pd.Series(10.0 * TRUE, np.arange(1990, 2002))
    for ax in (plot.states(y, TRUE), plot.state_probabilities(HMM.smooth(y)), plot.path(y)):
        assert 1989 < ax.get_xlim()[0] <= 1990
        plot.canvas.pyplot.close(ax.figure)
