"""Simulation of states."""

import jax
import numpy as np
import pytest
from scipy import stats

from jaxhmm.chain import sample_states, simulation
from jaxhmm.runtime.tuning import tuned, tuning

KEY = jax.random.key(0)
START = np.array([0.2, 0.3, 0.5])
TRANSITION = np.array([[0, 0.3, 0.7], [0.5, 0.499, 0.001], [0.1, 0.9, 0]])


def test_frequencies_follow_the_matrix_and_zeros_are_never_taken(precision):
    path = np.asarray(sample_states(KEY, START, TRANSITION, 200_000))
    counts = np.bincount(3 * path[:-1] + path[1:], minlength=9).reshape(3, 3)
    assert not counts[TRANSITION == 0].any()
    expected = TRANSITION * counts.sum(1, keepdims=True)
    assert stats.chisquare(counts[TRANSITION > 0], expected[TRANSITION > 0], ddof=2).pvalue > 1e-3


def test_first_states_follow_the_initial_law():
    first = jax.vmap(lambda key: sample_states(key, START, TRANSITION, 1))(
        jax.random.split(KEY, 3000)
    )
    assert stats.chisquare(np.bincount(np.ravel(first)), 3000 * START).pvalue > 1e-3


def test_matrix_t_drives_the_step_into_t():
    goals = np.random.default_rng(0).integers(3, size=20_000)
    matrices = np.broadcast_to(np.eye(3)[goals][:, None], (20_000, 3, 3))
    path = np.asarray(sample_states(KEY, np.eye(3)[(goals[0] + 1) % 3], matrices, 20_000))
    assert path[0] != goals[0] and np.array_equal(path[1:], goals[1:])


def test_accelerators_draw_the_same_path(monkeypatch):
    # The parallel scan compiles each of its levels, so short blocks compile sooner.
    monkeypatch.setattr(simulation, "_BLOCK", 16)
    path = sample_states(KEY, START, TRANSITION, 20_000)
    with tuned(cpu=not tuning().cpu):
        assert np.array_equal(sample_states(KEY, START, TRANSITION, 20_000), path)


def test_longer_paths_extend_shorter_ones_and_share_programs(compilations):
    long, short = (np.asarray(sample_states(KEY, START, TRANSITION, n)) for n in (20_000, 100))
    compilations.clear()
    assert np.array_equal(short, long[:100])
    assert np.array_equal(sample_states(KEY, START, TRANSITION, 77), long[:77])
    assert sample_states(KEY, START, TRANSITION, 0).shape == (0,)
    assert not compilations


def test_bad_input():
    with pytest.raises(ValueError, match=r"num_steps is 2\.5"):
        sample_states(KEY, START, TRANSITION, 2.5)
    with pytest.raises(ValueError, match=r"\(5, 3, 3\) for a matrix at each step"):
        sample_states(KEY, START, np.stack([TRANSITION] * 4), 5)
