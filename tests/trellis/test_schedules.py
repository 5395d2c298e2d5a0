"""Every schedule gives the answer of a plain float64 recursion."""

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import jaxhmm as jh
from jaxhmm.runtime.tuning import tuned
from tests.trellis.reference import enumerate_paths, path_score, recursions

WINDOWS = jh.Windows(length=8)
SCHEDULES = [jh.Sequential(), jh.Associative(), WINDOWS]


def random_problem(seed, kind, strength, size=3):
    rng = np.random.default_rng(seed)
    transition = {
        "dense": rng.dirichlet(np.ones(size), size),
        "tiny": np.eye(size) + 10.0 ** rng.uniform(-35, -5, (size, size)),
        "left-to-right": np.triu(rng.random((size, size))),
        "periodic": np.roll(np.eye(size), 1, 1),
        "identity": np.eye(size),
    }[kind]
    initial = rng.dirichlet(np.ones(size)) if seed % 2 else np.eye(size)[0]
    lengths = rng.permutation([0, 1, rng.integers(2, 20), rng.integers(2, 100)])
    scores = [strength * rng.normal(size=(length, size)) for length in lengths]
    return initial, transition / transition.sum(1, keepdims=True), scores


def check_against_recursions(initial, transition, scores, atol=2e-4, **options):
    smoothed = jh.trellis.smooth(initial, transition, scores, backward=True, pairs=True, **options)
    filtered = jh.trellis.filter(initial, transition, scores, **options)
    decoded = jh.trellis.viterbi(initial, transition, scores, **options)
    for i, part in enumerate(scores):
        if len(part) == 0:
            assert smoothed.log_likelihood[i] == 0 and len(smoothed.probs[i]) == 0
            continue
        moves = transition[: len(part)] if transition.ndim == 3 else transition
        expected = recursions(initial, moves, part)
        slack = {"rtol": atol / 10, "atol": atol}
        assert_allclose(smoothed.log_likelihood[i], expected.log_likelihood, **slack)
        assert_allclose(filtered.log_likelihood[i], expected.log_likelihood, **slack)
        assert_allclose(filtered.probs[i], expected.filtered, atol=atol)
        assert_allclose(smoothed.probs[i], expected.smoothed, atol=atol)
        assert_allclose(smoothed.pair_probs[i], expected.pairs, atol=atol)
        likely = expected.filtered > 1e-6
        ratio = np.exp(smoothed.log_backward[i][likely])
        assert_allclose(ratio * expected.filtered[likely], expected.smoothed[likely], atol=atol)
        assert_allclose(decoded.log_prob[i], expected.best, **slack)
        assert_allclose(path_score(initial, moves, part, decoded.states[i]), expected.best, **slack)


def test_the_reference_agrees_with_enumeration():
    initial, transition, _ = random_problem(1, "left-to-right", 1)
    scores = np.random.default_rng(0).normal(size=(5, 3))
    paths, joint = enumerate_paths(initial, transition, scores)
    expected = recursions(initial, transition, scores)
    weights = np.exp(joint - expected.log_likelihood)
    assert_allclose([weights.sum(), joint.max()], [1, expected.best])
    assert_allclose(np.einsum("p,ptk->tk", weights, np.eye(3)[paths]), expected.smoothed)


@pytest.mark.parametrize("schedule", SCHEDULES, ids=repr)
@pytest.mark.parametrize("kind", ["dense", "tiny", "left-to-right", "periodic", "identity"])
@given(seed=st.integers(0, 2**31), strength=st.sampled_from([0.01, 1, 30]))
def test_ragged_batches(schedule, kind, seed, strength):
    check_against_recursions(*random_problem(seed, kind, strength), schedule=schedule)


@pytest.mark.parametrize("schedule", SCHEDULES, ids=repr)
def test_transitions_that_vary(schedule):
    initial, _, scores = random_problem(3, "dense", 1)
    transition = np.random.default_rng(0).dirichlet(np.ones(3), (max(map(len, scores)), 3))
    check_against_recursions(initial, transition, scores, schedule=schedule)


@pytest.mark.parametrize("schedule", [jh.Sequential(), jh.Windows()], ids=repr)
def test_blocks_whose_filter_is_not_kept(schedule):
    # The second problem underflows in all but its first blocks.
    for kind in ("dense", "left-to-right"):
        initial, transition, _ = random_problem(1, kind, 1)
        scores = [np.random.default_rng(0).normal(size=(250, 3)) + np.array([0, 1, 2])]
        with tuned(block_numbers=256, kept_bytes=0):
            check_against_recursions(initial, transition, scores, schedule=schedule)


def test_sparse_transitions():
    rng = np.random.default_rng(0)
    ring = 0.7 * np.eye(20) + 0.3 * np.roll(np.eye(20), 1, 1)
    scores = [5 * rng.normal(size=(length, 20)) for length in (70, 9, 30)]
    check_against_recursions(np.eye(20)[0], ring, scores)


@pytest.mark.parametrize("devices", [3, 4])
def test_results_do_not_depend_on_the_devices(devices):
    if jax.device_count() < devices:
        pytest.skip(f"needs {devices} devices")
    mesh = jax.make_mesh((devices,), ("time",), devices=jax.devices()[:devices])
    initial, transition, scores = random_problem(5, "dense", 1)
    scores.append(np.random.default_rng(1).normal(size=(700, 3)))
    check_against_recursions(initial, transition, scores, mesh=mesh)


def test_without_exchange_the_error_is_reported_and_falls_with_the_overlap():
    scores = 0.3 * np.random.default_rng(0).normal(size=(120, 2))
    initial, transition = [0.5, 0.5], np.array([[0.9, 0.1], [0.1, 0.9]])
    expected = recursions(initial, transition, scores).filtered
    errors = []
    for overlap in (0, 16):
        windows = jh.Windows(8, overlap, exchange=False)
        result = jh.trellis.filter(initial, transition, scores, schedule=windows)
        errors.append(np.abs(result.probs - expected).max())
        assert 0 < errors[-1] <= result.seam_error
    assert errors[1] < errors[0] * 0.8**16


def test_an_associative_scan_that_cannot_fit_is_refused():
    scores = np.broadcast_to(np.zeros(256, np.float32), (20_000, 256))
    with pytest.raises(ValueError, match=r"GB.*default schedule"):
        jh.trellis.smooth(np.eye(256)[0], np.eye(256), scores, schedule=jh.Associative())
