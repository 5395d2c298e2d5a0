"""Derivatives, against expected counts and against finite differences of a float64 recursion."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxhmm as jh
from tests.trellis.reference import recursions
from tests.trellis.test_schedules import WINDOWS, random_problem

INITIAL, TRANSITION, _ = random_problem(0, "left-to-right", 1)
SCORES = np.random.default_rng(0).normal(size=(24, 3))


@pytest.mark.parametrize("schedule", [jh.Associative(), WINDOWS], ids=repr)
def test_the_gradient_is_the_expected_counts(schedule):
    scores = 40 * SCORES
    gradient = jax.grad(jh.trellis.log_likelihood, (0, 1, 2))
    slopes = jax.jit(lambda *args: gradient(*args, schedule=schedule))(INITIAL, TRANSITION, scores)
    expected = recursions(INITIAL, TRANSITION, scores)
    assert_allclose(slopes[0] * INITIAL, expected.smoothed[0], atol=1e-4)
    assert_allclose(slopes[1] * TRANSITION, expected.pairs.sum(0), atol=1e-3)
    assert_allclose(slopes[2], expected.smoothed, atol=1e-4)


def test_each_sequence_has_its_own_weight():
    weights, lengths = np.array([2.0, 5.0, -1.0]), np.array([8, 0, 5])
    padded = SCORES.reshape(3, 8, 3)

    def total(transition, padded, lengths):
        batch = jh.Sequences(padded, lengths)
        return jnp.sum(weights * jh.trellis.log_likelihood(INITIAL, transition, batch))

    slopes = jax.jit(jax.grad(total, (0, 1)))(TRANSITION, padded, lengths)
    first, last = (recursions(INITIAL, TRANSITION, padded[i, : lengths[i]]) for i in (0, 2))
    assert_allclose(slopes[0] * TRANSITION, 2 * first.pairs.sum(0) - last.pairs.sum(0), atol=1e-4)
    assert_allclose(slopes[1][2], np.pad(-last.smoothed, [(0, 3), (0, 0)]), atol=1e-5)


def differences(function, x, step=1e-5):
    basis = np.eye(x.size).reshape(-1, *x.shape)
    return np.stack([(function(x + step * e) - function(x - step * e)) / (2 * step) for e in basis])


@pytest.mark.parametrize("many", [False, True])
def test_the_hessian_at_structural_zeros(many):
    def log_likelihood(scales):
        scores = SCORES * scales[None]
        scores = [scores, scores[:0]] if many else scores
        return jh.trellis.log_likelihood(INITIAL, TRANSITION, scores).sum()

    def gradient(scales):
        return np.sum(recursions(INITIAL, TRANSITION, SCORES * scales).smoothed * SCORES, 0)

    hessian = jax.jit(jax.hessian(log_likelihood))(np.ones(3))
    assert_allclose(hessian, differences(gradient, np.ones(3)), atol=1e-3)


def test_smoothed_probabilities_are_differentiable():
    def ours(scores):
        return jh.trellis.smooth(INITIAL, TRANSITION, scores).probs[3, 1]

    expected = differences(lambda x: recursions(INITIAL, TRANSITION, x).smoothed[3, 1], SCORES)
    assert_allclose(jax.jit(jax.grad(ours))(SCORES).ravel(), expected, atol=1e-5)


def test_vmap_when_only_one_member_needs_the_fallback():
    transitions = np.stack([np.full((3, 3), 1 / 3), np.eye(3)])
    scores = np.stack([SCORES, 40 * SCORES])

    def ours(transition, scores):
        return jh.trellis.smooth(INITIAL, transition, scores, schedule=WINDOWS).probs

    for probs, *problem in zip(
        jax.vmap(ours)(transitions, scores), transitions, scores, strict=True
    ):
        assert_allclose(probs, recursions(INITIAL, *problem).smoothed, atol=1e-4)
