"""Derivatives, against expected counts and against finite differences of a float64 recursion."""

from functools import partial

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


def test_many_sequences_have_a_forward_mode():
    lengths, padded = np.array([8, 0, 5]), SCORES.reshape(3, 8, 3)

    def totals(scale):
        return jh.trellis.log_likelihood(INITIAL, TRANSITION, jh.Sequences(scale * padded, lengths))

    parts = padded[0], padded[2, :5]
    first, last = (np.sum(recursions(INITIAL, TRANSITION, x).smoothed * x) for x in parts)
    assert_allclose(jax.jit(jax.jacfwd(totals))(1.0), [first, 0, last], atol=1e-5)


def plain_smoother(transition, scores):
    """The smoothed laws and log Z, by scans that JAX differentiates itself."""

    def step(matrix):
        def one(message, score):
            new = jax.nn.logsumexp((message + score)[:, None] + matrix, 0)
            return new, message

        return one

    forward = jax.lax.scan(step(transition), 0 * scores[0], scores)[1] + scores
    backward = jax.lax.scan(step(transition.T), 0 * scores[0], scores, reverse=True)[1]
    return jax.nn.softmax(forward + backward), jax.nn.logsumexp(forward[-1])


def smoother(transition, scores, **options):
    result = jh.trellis.smooth(0 * scores[0], transition, scores, log=True, **options)
    return result.probs, result.log_likelihood


@pytest.mark.parametrize("schedule", [None, WINDOWS, jh.Associative()], ids=repr)
def test_derivatives_of_the_posterior(schedule, float64):
    rng = np.random.default_rng(0)
    direction, weights = rng.normal(size=(3, 3)), rng.normal(size=(60, 3))

    def derivatives(smooth):
        def loss(transition, scores):
            probs, total = smooth(transition, scores)
            return jnp.sum(weights * probs**2) + total

        def both(*point):
            return jax.grad(loss, (0, 1))(*point), jax.jvp(smooth, point, (direction, weights))[1]

        return jax.jit(both)

    ours, theirs = derivatives(partial(smoother, schedule=schedule)), derivatives(plain_smoother)
    # With scores of zero every seam agrees at once, though the derivatives' seams do not.
    for stay, spread in [(1, 1), (3, 0), (1, 400), (30, 0.1)]:
        point = stay * np.eye(3), spread * rng.normal(size=(60, 3))
        for found, expected in zip(
            *map(jax.tree.leaves, (ours(*point), theirs(*point))), strict=True
        ):
            assert_allclose(found, expected, atol=1e-8)


ORDERS = {
    "forward over reverse": lambda f: jax.jacfwd(jax.jacrev(f)),
    "reverse over reverse": lambda f: jax.jacrev(jax.jacrev(f)),
    "reverse over forward": lambda f: jax.jacrev(jax.jacfwd(f)),
    "third": lambda f: jax.jacrev(jax.hessian(f)),
}


@pytest.mark.parametrize("order", ORDERS)
def test_higher_derivatives_of_many_sequences(order, float64):
    parts = SCORES[:7], SCORES[7:12]

    def ours(x):
        terms = np.zeros(3), x[0] * np.eye(3), [x[1] * part for part in parts]
        return jnp.prod(jh.trellis.log_likelihood(*terms, log=True))

    def theirs(x):
        first, second = (plain_smoother(x[0] * np.eye(3), x[1] * part)[1] for part in parts)
        return first * second

    found, expected = (jax.jit(ORDERS[order](f))(np.array([1.0, 0.7])) for f in (ours, theirs))
    assert_allclose(found, expected, rtol=1e-9)


def test_a_batch_runs_its_forward_pass_once():
    def loops(function):
        return str(jax.make_jaxpr(function)(SCORES.reshape(3, 8, 3))).count(" while[")

    def total(padded):
        return jh.trellis.log_likelihood(INITIAL, TRANSITION, jh.Sequences(padded)).sum()

    assert loops(jax.value_and_grad(total)) == 2 * loops(total)
