"""Data that is run a chunk at a time gives the result of data that is run whole."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxhmm as jh
from jaxhmm.runtime.tuning import ACCELERATOR, CPU, tuned
from jaxhmm.trellis import chunks, execution
from tests.trellis.reference import path_score, recursions
from tests.trellis.test_schedules import check_against_recursions, random_problem

SMALL_CHUNKS = {"chunk_numbers": 512, "thread_steps": 128, "cores": 1}
THREADS = {"thread_steps": 2048, "thread_work": 1, "chunk_overlap": 64, "shortest_lane": 32}


@pytest.mark.parametrize("kind", ["dense", "left-to-right"])
def test_chunks(kind):
    initial, transition, _ = random_problem(0, kind, 1)
    rng = np.random.default_rng(0)
    scores = [20 * rng.normal(size=(length, 3)) for length in (129, 0, 14, 1, 300, 72)]
    with tuned(**SMALL_CHUNKS):
        check_against_recursions(initial, transition, scores, schedule=jh.Sequential())


@pytest.mark.parametrize(
    ("kind", "misled"), [("dense", False), ("left-to-right", False), ("left-to-right", True)]
)
def test_chunks_side_by_side(monkeypatch, kind, misled):
    if misled:
        monkeypatch.setattr(execution, "_remembers", lambda model, data: False)
    in_turn, original = [], chunks.Chunks._in_turn
    monkeypatch.setattr(chunks.Chunks, "_in_turn", lambda self: in_turn.append(1) or original(self))
    initial, transition, _ = random_problem(0, kind, 1)
    rng = np.random.default_rng(0)
    scores = [rng.normal(size=(length, 3)) for length in (2005, 0, 4200, 9)]
    with tuned(CPU, cores=3, **THREADS):
        check_against_recursions(initial, transition, scores)
        total = jax.jit(lambda: jh.trellis.log_likelihood(initial, transition, scores))()
    assert not in_turn if kind == "dense" else in_turn or not misled
    assert_allclose(total[2], recursions(initial, transition, scores[2]).log_likelihood, rtol=1e-5)


def test_a_seam_between_chunks_is_repaired(monkeypatch):
    # The chain forgets slowly where the chunks meet, since nothing is observed there.
    monkeypatch.setattr(chunks.Chunks, "_in_turn", None)
    transition = np.eye(3) * 0.97 + 0.01
    scores = 3 * np.random.default_rng(0).normal(size=(6300, 3))
    scores[2000:2400] = 0
    with tuned(CPU, cores=3, **THREADS):
        check_against_recursions(np.ones(3) / 3, transition, [scores, scores[:1]])


def test_the_layout_of_64_cores():
    initial, transition, _ = random_problem(0, "dense", 1)
    scores = np.random.default_rng(0).normal(size=(64 * 2100, 3))
    with tuned(CPU, cores=64, **THREADS):
        smoothed = jh.trellis.smooth(initial, transition, [scores, scores[:1]])
    # The chain forgets, so a piece of the data decides the probabilities in its middle.
    for start in range(0, len(scores) - 3000, 17_000):
        expected = recursions(initial, transition, scores[start : start + 3000]).smoothed
        assert_allclose(smoothed.probs[0][start + 99 : start + 2900], expected[99:2900], atol=1e-5)
    whole = jh.trellis.log_likelihood(initial, transition, scores, schedule=jh.Sequential())
    assert_allclose(smoothed.log_likelihood[0], whole, rtol=1e-6)


@pytest.mark.parametrize("kind", ["dense", "identity"])
def test_the_layout_of_an_accelerator(kind, compilations):
    # The second chain never forgets, so the lanes give way to an associative scan.
    initial, transition, _ = random_problem(1, kind, 1)
    scores = [np.random.default_rng(0).normal(size=(length, 3)) for length in (2500, 0, 40)]
    with tuned(ACCELERATOR, repair_rounds=4):
        smoothed = jh.trellis.smooth(initial, transition, scores)
        assert len(compilations) <= 1
        decoded = jh.trellis.viterbi(initial, transition, scores)
    for index in (0, 2):
        expected = recursions(initial, transition, scores[index])
        assert_allclose(smoothed.probs[index], expected.smoothed, atol=2e-4)
        assert_allclose(smoothed.log_likelihood[index], expected.log_likelihood, rtol=2e-5)
        best = path_score(initial, transition, scores[index], decoded.states[index])
        assert_allclose([best, decoded.log_prob[index]], expected.best, rtol=2e-5)


def test_a_posterior_draw_does_not_depend_on_the_chunks():
    hmm = jh.HMM([0.5, 0.5], [[0.9, 0.1], [0.2, 0.8]], jh.emissions.Normal([0, 1], 1))
    key, y = jax.random.key(0), np.random.default_rng(0).normal(size=400)
    whole = hmm.sample_posterior(key, y)
    with tuned(**SMALL_CHUNKS):
        assert hmm.sample_posterior(key, y).tolist() == whole.tolist()


def test_a_result_that_cannot_fit_is_refused():
    scores = np.broadcast_to(np.zeros(256, np.float32), (10_000_000, 256))
    with pytest.raises(ValueError, match=r"GB.*Leave out pairs"):
        jh.trellis.smooth(np.eye(256)[0], np.eye(256), scores, pairs=True)


@pytest.mark.parametrize("changes", [SMALL_CHUNKS, {}])
def test_filtering_resumes(changes):
    initial, transition, _ = random_problem(0, "left-to-right", 1)
    scores = 30 * np.random.default_rng(0).normal(size=(300, 3))
    result, probs = None, []
    for chunk in np.split(scores, [0, 1, 20, 20, 290]):
        with tuned(**changes):
            result = jh.trellis.filter(initial, transition, chunk, previous=result)
        probs.append(result.probs)
    expected = recursions(initial, transition, scores)
    assert_allclose(np.concatenate(probs), expected.filtered, atol=1e-4)
    assert_allclose(result.log_likelihood, expected.log_likelihood, rtol=1e-5)


def test_a_jitted_filter_resumes_from_no_steps():
    initial, transition, _ = random_problem(1, "dense", 1)
    scores = np.random.default_rng(0).normal(size=(5, 3))
    empty = jh.trellis.filter(initial, transition, scores[:0])
    step = jax.jit(lambda y, previous: jh.trellis.filter(initial, transition, y, previous=previous))
    twice = step(scores, step(scores, empty))
    expected = recursions(initial, transition, np.vstack([scores, scores]))
    assert_allclose(twice.probs, expected.filtered[5:], atol=1e-6)
    assert_allclose(twice.log_likelihood, expected.log_likelihood, rtol=1e-5)
