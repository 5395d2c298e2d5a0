"""Figures."""

import io

import numpy as np
import pytest
from matplotlib.figure import Figure

import jaxhmm as jh
from jaxhmm import plot


@pytest.fixture
def ax():
    return Figure().subplots()


def test_a_million_points_are_thinned_and_keep_their_outliers(ax):
    y = np.random.default_rng(0).normal(size=10**6)
    y[[123_457, 765_433]], y[:5000] = [50, -60], np.nan
    assert plot.states(y, y > 0, ax=ax) is ax
    points = ax.collections[0].get_offsets().compressed().tolist()
    assert len(points) < 50_000 and 50 in points and -60 in points
    for draw in (plot.path, plot.residuals):
        drawn = draw(y, ax=ax).lines[-1].get_ydata()
        assert len(drawn) < 5000 and (np.nanmin(drawn), np.nanmax(drawn)) == (-60, 50)


def test_names_stay_text(ax):
    names = ["$\\broken$", "_hidden"]
    plot.state_probabilities([[0.5, 0.5], [0.1, 0.9]], names=names, ax=ax)
    plot.transitions(np.eye(2), names=names, ax=ax)
    ax.figure.savefig(io.BytesIO())
    assert [text.get_text() for text in ax.get_legend().get_texts()] == names


def test_a_label_with_an_underscore_is_kept(ax):
    plot.path([0, 1], label="_mine", ax=ax)
    assert [text.get_text() for text in ax.get_legend().get_texts()] == ["_mine"]


def test_a_sticky_state_does_not_look_absorbing(ax):
    plot.transitions([[0.9996, 0.0004], [0, 1]], ax=ax)
    assert {text.get_text() for text in ax.texts} == {"0", "1", ">0.999", "0.0004", "1.000"}


def test_an_infinite_residual_is_shown(ax):
    assert plot.residuals([0.0, 1.0, np.inf], ax=ax).lines[-1].get_marker() == "^"


def test_a_crowded_diagram_becomes_a_heat_map(ax):
    assert not plot.transitions(np.eye(6)[[1, 2, 3, 4, 5, 0]], ax=ax).images
    assert plot.transitions(np.full((6, 6), 1 / 6), ax=ax).images


def test_the_predicted_rate_starts_from_the_first_error(ax):
    plot.window_error([2, 4], [0.8, 0.3], rate=0.5, ax=ax)
    assert ax.lines[-1].get_ydata().tolist() == [0.8, 0.2]


def test_mismatched_shapes_are_named(ax):
    with pytest.raises(ValueError, match=r"states must be one series of shape \(3,\)"):
        plot.states([1, 2, 3], [0, 1], ax=ax)
    with pytest.raises(ValueError, match="one column"):
        plot.path(np.zeros((5, 2)), ax=ax)


def test_stays_that_are_cut_short_are_left_out(ax):
    stays = jh.transitions.SemiMarkov([[0, 1], [1, 0]], jh.emissions.Poisson([1.0, 2.0]))
    hmm = jh.HMM("stationary", stays, jh.emissions.Normal([0.0, 4.0], 1.0))
    plot.stays(hmm, [[0, 1, 1, 0, 1, 1, 1, 0, 0], [1, 0, 0, 0, 0, -1, 1, 0]], ax=ax)
    assert [bars.get_data().values.tolist() for bars in ax.patches[::2]] == [
        [1, 0, 0],
        [0, 0.5, 0.5],
    ]
    np.testing.assert_allclose(ax.lines[1].get_ydata(), np.exp(-2) * np.array([1, 2, 2]), 1e-5)


def test_prevalence_allows_for_records_that_end_early(ax):
    rng = np.random.default_rng(0)
    lives, ends = rng.exponential(2, 4000), rng.uniform(0, 4, 4000)
    states, times = (np.stack([0 * x, x], 1) for x in (1 * (lives < ends), np.minimum(lives, ends)))
    chain = jh.transitions.ContinuousTime([[0, 0.5], [0, 0]], exact=1)
    hmm = jh.HMM([1, 0], chain, jh.emissions.Categorical(np.eye(2)))
    plot.prevalence(hmm, jh.Sequences(states), times=jh.Sequences(times + 2000), ax=ax)
    (grid, observed), (_, expected) = (line.get_data() for line in ax.lines[:2])
    np.testing.assert_allclose(expected, np.exp(-grid / 2), rtol=1e-4)
    np.testing.assert_allclose(observed[:180], expected[:180], atol=0.02)
