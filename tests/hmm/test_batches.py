"""Ragged batches under `jit` and `vmap`, stacked models, and filters that resume."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import jaxhmm as jh
from tests.trellis.reference import recursions

MEANS = np.array([0.0, 2.0, 4.0])
MATRICES = [
    np.array([[0.8, 0.1, 0.1], [0.2, 0.5, 0.3], [0.3, 0.3, 0.4]]),
    np.array([[0.8, 0.2, 0], [0, 0.5, 0.5], [0, 0, 1]]),
    np.array([[0, 1, 0], [0.5, 0, 0.5], [1, 0, 0]]),
]
INITIALS = [np.full(3, 1 / 3), np.eye(3)[0], np.array([0.5, 0.5, 0])]
PADDED = np.random.default_rng(0).normal(2, 2, (3, 9))


def model(index):
    return jh.HMM(INITIALS[index], MATRICES[index], jh.emissions.Normal(MEANS, 1.0))


def reference(index, y):
    return recursions(INITIALS[index], MATRICES[index], stats.norm.logpdf(y[:, None], MEANS[None]))


def test_other_lengths_compile_nothing(compilations):
    step, hmm = jax.jit(jax.value_and_grad(lambda hmm, y: hmm.log_likelihood(y).sum())), model(0)
    for turn, lengths in enumerate([[9, 4, 1], [2, 9, 9], [0, 3, 0]]):
        compilations.clear()
        padded = np.where(np.arange(9)[None] < np.array(lengths)[:, None], PADDED, np.inf)
        value, slope = step(hmm, jh.Sequences(padded, lengths))
        parts = [row[:length] for row, length in zip(PADDED, lengths, strict=True) if length]
        assert_allclose(value, sum(reference(0, y).log_likelihood for y in parts), rtol=1e-5)
        pulls = (np.sum(reference(0, y).smoothed * (y[:, None] - MEANS[None]), 0) for y in parts)
        assert_allclose(slope.emission.mean, sum(pulls), atol=1e-4)
        assert turn == 0 or not compilations


def test_each_sequence_maps_beside_its_own_model():
    parts = [PADDED[0], PADDED[1, :4], PADDED[2, :6]]
    models = jax.tree.map(lambda *leaves: jnp.stack(leaves), *map(model, range(3)))

    def infer(hmm, y):
        return hmm.log_likelihood(y), hmm.smooth(y, pairs=True), hmm.viterbi(y), hmm.filter(y)

    totals, smoothed, decoded, filtered = jax.jit(jax.vmap(infer))(models, jh.Sequences(parts))
    assert totals.shape == (3,) and smoothed.probs.padded.shape == (3, 9, 3)
    for index, y in enumerate(parts):
        expected = reference(index, y)
        assert_allclose(totals[index], expected.log_likelihood, rtol=1e-5)
        assert_allclose(smoothed.probs[index], expected.smoothed, atol=1e-5)
        assert_allclose(smoothed.pair_probs[index], expected.pairs, atol=1e-5)
        assert_allclose(decoded.log_prob[index], expected.best, rtol=1e-5)
        assert_array_equal(decoded.states[index], model(index).viterbi(y).states)
        assert_allclose(np.exp(filtered.log_last[index]), expected.filtered[-1], atol=1e-5)


def test_results_leave_jit_without_spare_rows():
    states = jax.jit(lambda y: model(0).viterbi(y).states)(jh.Sequences(PADDED, [9, 4, 1]))
    assert states.values.shape == (14,) and [len(path) for path in states] == [9, 4, 1]


def test_known_inputs_beside_traced_lengths():
    moves = jh.transitions.Logistic(MATRICES[0], 1 - np.eye(3))
    hmm, inputs = model(0).replace(transition=moves), jh.Sequences(PADDED / 3, [9, 4, 1])
    y = jh.Sequences(PADDED, [9, 4, 1])
    found = jax.jit(lambda y: hmm.log_likelihood(y, inputs=inputs))(y)
    assert_allclose(found, hmm.log_likelihood(y, inputs=inputs), rtol=1e-5)


@pytest.mark.parametrize(
    "optimizer",
    [optax.adamw(0.5, weight_decay=1.0), optax.noisy_sgd(0.1, eta=1.0, key=0)],
    ids=["decay", "noise"],
)
def test_zeros_outlast_an_optimiser(optimizer):
    def step(pair, _):
        slope = jax.tree.map(jnp.zeros_like, pair[0])
        updates, state = optimizer.update(slope, pair[1], pair[0])
        return (optax.apply_updates(pair[0], updates), state), None

    hmm = jax.lax.scan(step, (model(1), optimizer.init(model(1))), length=60)[0][0]
    assert_array_equal(np.asarray(hmm.transition) > 0, MATRICES[1] > 0)


@pytest.mark.parametrize("jit", [False, True])
def test_a_batch_of_filters_resumes(jit):
    hmm, cuts, result = model(2), np.array([[0, 4, 4, 9], [0, 0, 1, 9], [0, 8, 9, 9]]), None
    step = lambda y, previous: hmm.filter(y, previous=previous)  # noqa: E731
    step = jax.jit(step) if jit else step
    for starts, stops in zip(cuts.T[:-1], cuts.T[1:], strict=True):
        rolled = np.stack([np.roll(row, -start) for row, start in zip(PADDED, starts, strict=True)])
        result = step(jh.Sequences(rolled, stops - starts), result)
        for index, (start, stop) in enumerate(zip(starts, stops, strict=True)):
            expected = reference(2, PADDED[index]).filtered[start:stop]
            assert_allclose(result.probs[index], expected, atol=1e-5)
    assert_allclose(result.log_likelihood, [reference(2, y).log_likelihood for y in PADDED], 1e-5)
    with pytest.raises(ValueError, match="as many sequences"):
        hmm.filter(PADDED[0], previous=result)


def test_a_resumed_batch_remembers_what_probabilities_cannot_hold():
    chain, options = (np.array([7.0, 7.0]), np.log(np.eye(2) + 1e-300) - 2), {"log": True}
    first = jh.trellis.filter(*chain, [np.array([[0, -200.0]])] * 2, **options)
    second = jh.trellis.filter(*chain, [[[-200.0, 0]], [[0, 0.0]]], previous=first, **options)
    assert_allclose(second.probs.values, [[0.5, 0.5], [1, 0]], atol=1e-5)
    assert_allclose(second.log_likelihood, [5 - 200 + np.log(2), 5], rtol=1e-6)
