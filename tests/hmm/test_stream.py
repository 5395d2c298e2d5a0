"""Viterbi on line, against a plain recursion that keeps every surviving path."""

import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from scipy import stats

import jaxhmm as jh
from tests.hmm.test_batches import INITIALS, MATRICES, MEANS, model


def agreed(index, y):
    """The start that all the surviving paths share."""
    scores = stats.norm.logpdf(y[:, None], MEANS[None])
    with np.errstate(divide="ignore"):
        best, moves = np.log(INITIALS[index]) + scores[0], np.log(MATRICES[index])
    paths = np.arange(3)[:, None]
    for score in scores[1:]:
        options = best[:, None] + moves
        best, paths = options.max(0) + score, np.c_[paths[options.argmax(0)], np.arange(3)]
    paths = paths[best > -np.inf]
    return paths[0, (paths == paths[0]).all(0)]


@pytest.mark.parametrize("index", range(3))
@given(seed=st.integers(0, 2**16))
def test_states_come_as_soon_as_all_paths_agree(index, seed):
    rng, stream, found = np.random.default_rng(seed), jh.PathStream(model(index)), []
    y, cuts = rng.normal(2, 1.5, 40), np.sort(np.r_[0, rng.integers(1, 40, 12), 40])
    for start, stop in itertools.pairwise(cuts):
        found += stream.update(y[start:stop]).tolist()
        assert_array_equal(found, agreed(index, y[:stop]))
    assert_array_equal(found + stream.finish().tolist(), model(index).viterbi(y).states)


def test_long_chunks_with_covariates_in_raw_units():
    rng, moves = np.random.default_rng(0), jh.transitions.Logistic(MATRICES[0], 1 - np.eye(3))
    hmm = jh.HMM(INITIALS[0], moves, jh.emissions.Normal(101325 + MEANS, 1.0))
    y, inputs = rng.normal(101327, 2, 9000), rng.normal(size=9000)
    stream, y[100:120] = jh.PathStream(hmm), np.nan
    pieces = [stream.update(y[part], inputs[part]) for part in np.split(np.arange(9000), 3)]
    assert len(stream.unsettled) < 50
    assert_array_equal(
        np.concatenate([*pieces, stream.finish()]), hmm.viterbi(y, inputs=inputs).states
    )


def test_a_refused_chunk_loses_nothing():
    hmm = jh.HMM(
        [1, 0], [[0.5, 0.5], [0, 1]], jh.emissions.Categorical([[0.5, 0.5, 0], [0, 0.6, 0.4]])
    )
    stream = jh.PathStream(hmm)
    pieces = [stream.update([0, 1, 2, 1])]
    for chunk, message in [
        ([0], "No path"),
        ([7], "whole number"),
        ([[1], [1, 1]], "one sequence"),
    ]:
        with pytest.raises(ValueError, match=message):
            stream.update(chunk)
    pieces += [stream.update([2]), stream.finish()]
    assert_array_equal(np.concatenate(pieces), hmm.viterbi([0, 1, 2, 1, 2]).states)


def test_a_limit_on_the_lag_keeps_the_path_possible():
    stream = jh.PathStream(jh.HMM([0.5, 0.5], np.eye(2), jh.emissions.Normal([0, 1], 1)), max_lag=3)
    with pytest.warns(RuntimeWarning, match="max_lag"):
        first = stream.update(np.zeros(5))
    assert_array_equal(np.concatenate([first, stream.update(np.ones(50))]), np.zeros(55))
