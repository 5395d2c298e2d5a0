"""Simulation of states."""

import jax
import numpy as np
import pytest
from scipy import stats

from jaxhmm.chain import sample_states

KEY = jax.random.key(0)
START = np.array([0.2, 0.3, 0.5])
MOVES = np.array([[0, 0.3, 0.7], [0.5, 0.499, 0.001], [0.1, 0.9, 0]])


def test_frequencies_follow_the_matrix_and_zeros_are_never_taken(precision):
    path = np.asarray(sample_states(KEY, START, MOVES, 200_000))
    counts = np.bincount(3 * path[:-1] + path[1:], minlength=9).reshape(3, 3)
    assert not counts[MOVES == 0].any()
    expected = MOVES * counts.sum(1, keepdims=True)
    assert stats.chisquare(counts[MOVES > 0], expected[MOVES > 0], ddof=2).pvalue > 1e-3


def test_first_states_follow_the_initial_law():
    first = jax.vmap(lambda key: sample_states(key, START, MOVES, 1))(jax.random.split(KEY, 3000))
    assert stats.chisquare(np.bincount(np.ravel(first)), 3000 * START).pvalue > 1e-3


def test_matrix_t_drives_the_move_into_t():
    goals = np.random.default_rng(0).integers(3, size=20_000)
    matrices = np.broadcast_to(np.eye(3)[goals][:, None], (20_000, 3, 3))
    path = np.asarray(sample_states(KEY, np.eye(3)[(goals[0] + 1) % 3], matrices, 20_000))
    assert path[0] != goals[0] and np.array_equal(path[1:], goals[1:])


def test_accelerators_draw_the_same_path(monkeypatch):
    path = sample_states(KEY, START, MOVES, 20_000)
    other = "gpu" if jax.default_backend() == "cpu" else "cpu"
    monkeypatch.setattr(jax, "default_backend", lambda: other)
    assert np.array_equal(sample_states(KEY, START, MOVES, 20_000), path)


def test_longer_paths_extend_shorter_ones_and_share_programs(compilations):
    long, short = (np.asarray(sample_states(KEY, START, MOVES, n)) for n in (20_000, 100))
    compilations.clear()
    assert np.array_equal(short, long[:100])
    assert np.array_equal(sample_states(KEY, START, MOVES, 77), long[:77])
    assert sample_states(KEY, START, MOVES, 0).shape == (0,)
    assert not compilations


def test_bad_input():
    with pytest.raises(ValueError, match=r"num_steps is 2\.5"):
        sample_states(KEY, START, MOVES, 2.5)
    with pytest.raises(ValueError, match=r"\(5, 3, 3\) for a matrix at each step"):
        sample_states(KEY, START, np.stack([MOVES] * 4), 5)
