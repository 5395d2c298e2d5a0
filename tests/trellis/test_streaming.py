"""Data that is run a chunk at a time gives the result of data that is run whole."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxhmm as jh
from jaxhmm.trellis import chunks, streaming
from tests.trellis.reference import recursions
from tests.trellis.test_schedules import check_against_recursions, random_problem


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(streaming, "CHUNK_NUMBERS", {"cpu": 64, "accelerator": 64})


@pytest.mark.parametrize("kind", ["dense", "left-to-right"])
def test_chunks(small_chunks, kind):
    initial, transition, _ = random_problem(0, kind, 1)
    rng = np.random.default_rng(0)
    scores = [20 * rng.normal(size=(length, 3)) for length in (16, 0, 14, 1, 50, 10)]
    check_against_recursions(initial, transition, scores, schedule=jh.Sequential())


@pytest.mark.parametrize(
    ("kind", "misled"), [("dense", False), ("left-to-right", False), ("left-to-right", True)]
)
def test_chunks_side_by_side(monkeypatch, kind, misled):
    if misled:
        monkeypatch.setattr(streaming.Stream, "_memory", lambda self, chunks: streaming.OVERLAP)
    for name, value in {"THREAD_STEPS": 100, "THREAD_WORK": 1, "OVERLAP": 128}.items():
        monkeypatch.setattr(streaming, name, value)
    monkeypatch.setattr(streaming, "available_cores", lambda: 3)
    agreements, agree = [], chunks._agree

    def spy(a, b):
        agreements.append(agree(a, b))
        return agreements[-1]

    monkeypatch.setattr(chunks, "_agree", spy)
    initial, transition, _ = random_problem(0, kind, 1)
    rng = np.random.default_rng(0)
    scores = [rng.normal(size=(length, 3)) for length in (205, 0, 390, 9)]
    check_against_recursions(initial, transition, scores)
    assert all(agreements) == (kind == "dense") or jax.default_backend() != "cpu"
    total = jax.jit(lambda: jh.trellis.log_likelihood(initial, transition, scores))()
    assert_allclose(total[2], recursions(initial, transition, scores[2]).log_likelihood, rtol=1e-5)


def test_a_posterior_draw_does_not_depend_on_the_chunks(monkeypatch):
    hmm = jh.HMM([0.5, 0.5], [[0.9, 0.1], [0.2, 0.8]], jh.emissions.Normal([0, 1], 1))
    key, y = jax.random.key(0), np.random.default_rng(0).normal(size=100)
    whole = hmm.sample_posterior(key, y)
    monkeypatch.setattr(streaming, "CHUNK_NUMBERS", {"cpu": 128, "accelerator": 128})
    assert hmm.sample_posterior(key, y).tolist() == whole.tolist()


def test_a_result_that_cannot_fit_is_refused():
    scores = np.broadcast_to(np.zeros(256, np.float32), (10_000_000, 256))
    with pytest.raises(ValueError, match=r"GB.*Leave out pairs"):
        jh.trellis.smooth(np.eye(256)[0], np.eye(256), scores, pairs=True)


@pytest.mark.parametrize("numbers", [64, 2**22])
def test_filtering_resumes(monkeypatch, numbers):
    monkeypatch.setattr(streaming, "CHUNK_NUMBERS", {"cpu": numbers, "accelerator": numbers})
    initial, transition, _ = random_problem(0, "left-to-right", 1)
    scores = 30 * np.random.default_rng(0).normal(size=(60, 3))
    result, probs = None, []
    for chunk in np.split(scores, [1, 20, 20, 45]):
        result = jh.trellis.filter(initial, transition, chunk, previous=result)
        probs.append(result.probs)
    expected = recursions(initial, transition, scores)
    assert_allclose(np.concatenate(probs), expected.filtered, atol=1e-4)
    assert_allclose(result.log_likelihood, expected.log_likelihood, rtol=1e-5)
