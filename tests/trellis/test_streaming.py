"""Data that is run a chunk at a time gives the result of data that is run whole."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxhmm as jh
from jaxhmm.trellis import streaming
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


def test_filtering_resumes():
    initial, transition, _ = random_problem(0, "left-to-right", 1)
    scores = 30 * np.random.default_rng(0).normal(size=(60, 3))
    result, probs = None, []
    for chunk in np.split(scores, [1, 20, 20, 45]):
        result = jh.trellis.filter(initial, transition, chunk, previous=result)
        probs.append(result.probs)
    expected = recursions(initial, transition, scores)
    assert_allclose(np.concatenate(probs), expected.filtered, atol=1e-4)
    assert_allclose(result.log_likelihood, expected.log_likelihood, rtol=1e-5)
