"""Likelihood and estimation of chains."""

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import optimize

import jaxhmm as jh

NOTES = [[int(digit) - 1 for digit in text] for text in ("2233331", "1323333", "3322", "2122131")]
COUNTS = np.array([[0, 1, 2], [2, 3, 2], [2, 2, 7]])


def rows(counts):
    return counts / counts.sum(-1, keepdims=True)


def by_powers(initial, transition, states):
    """The log-likelihood from a power of the matrix across each gap."""
    times = np.flatnonzero(~np.isnan(states))
    seen, gaps = states[times].astype(int), np.diff(times)
    powers = np.stack([np.linalg.matrix_power(transition, n) for n in range(30)])
    first = (initial @ powers[times[0]])[seen[0]]
    return np.log(first) + np.log(powers[gaps, seen[:-1], seen[1:]]).sum()


def test_counts_are_pooled(precision):
    chain = jh.fit_chain(NOTES)
    assert_allclose(chain.initial, [0.25, 0.5, 0.25], rtol=1e-6)
    assert_allclose(chain.transition, rows(COUNTS), rtol=1e-6)
    assert_allclose(chain.log_likelihood(NOTES).sum(), -23.604259279, rtol=1e-6)
    assert chain.log_likelihood([0, 0]) == -np.inf
    errors = chain.standard_errors(NOTES)
    assert np.isnan(errors.transition[0, 0])
    assert_allclose(errors.transition[1, 1], np.sqrt(3 * 4 / 7**3), rtol=1e-6)
    assert_allclose(errors.initial[1], 0.25, rtol=1e-6)


def test_pseudo_counts():
    assert_allclose(jh.fit_chain(NOTES, pseudo_counts=1).initial, np.array([2, 3, 2]) / 7, 1e-6)
    chain = jh.fit_chain(NOTES, pseudo_counts=np.eye(3))
    assert_allclose(chain.transition, rows(COUNTS + np.eye(3)), rtol=1e-6)


@pytest.mark.parametrize("states", [[0, 1, 0, 2], [0, 1, 0, 0, np.nan, 1, 2, np.nan]])
def test_a_state_never_left_stays_put(states):
    with pytest.warns(UserWarning, match=r"no move out of the states \[2, 3\]"):
        chain = jh.fit_chain(states, num_states=4)
    assert_allclose(chain.transition[2:], np.eye(4)[2:])
    assert not chain.transition[:3, 3].any()


def test_ragged_and_long_sequences_score_as_if_alone():
    rng = np.random.default_rng(0)
    chain = jh.MarkovChain([0.2, 0.3, 0.5], rows(COUNTS + 1))
    batch = [rng.integers(3, size=n) for n in (0, 1024, 0, 1, 1_000_000, 1023, 5, 0)]
    logs = np.log(rows(COUNTS + 1))
    exact = [np.log(chain.initial[x[:1]]).sum() + logs[x[:-1], x[1:]].sum() for x in batch]
    assert_allclose(chain.log_likelihood(batch), exact, rtol=2e-6)


def test_transformations():
    batch = np.array([NOTES[0], NOTES[1], NOTES[3]])
    chains = jax.jit(jax.vmap(lambda x: jh.fit_chain(x, 3, pseudo_counts=0.5)))(batch)
    chain = jh.fit_chain(batch[1], 3, pseudo_counts=0.5)
    assert_allclose(chains.transition[1], chain.transition, rtol=1e-6)
    padded = jax.numpy.asarray(batch)
    score = jax.jit(lambda lengths: chain.log_likelihood(jh.Sequences(padded, lengths)))
    assert_allclose(score(np.array([7, 2, 0]))[1:], [chain.log_likelihood(batch[1, :2]), 0], 1e-6)
    slope = jax.jit(jax.grad(lambda chain: chain.log_likelihood(NOTES).sum()))(jh.fit_chain(NOTES))
    assert max(abs(leaf).max() for leaf in jax.tree.leaves(slope)) < 1e-5


def test_missing_steps_are_summed_over():
    truth = jh.MarkovChain([1, 0], [[0.9, 0.1], [0.3, 0.7]])
    states = np.array(truth.sample(jax.random.key(1), 500), float)
    states[1:][np.random.default_rng(0).random(499) < 0.4] = np.nan

    def cost(rates):
        a, b = rates
        return -by_powers(np.array([1, 0]), np.array([[1 - a, a], [b, 1 - b]]), states)

    assert_allclose(truth.log_likelihood(states), -cost([0.1, 0.3]), rtol=1e-6)
    best = optimize.minimize(cost, [0.1, 0.3], method="Nelder-Mead", tol=1e-9).x
    chain = jh.fit_chain(states)
    assert_allclose(chain.transition[[0, 1], [1, 0]], best, rtol=1e-5)
    slope = lambda rates: optimize.approx_fprime(rates, cost, 1e-5)  # noqa: E731
    errors = np.sqrt(np.linalg.inv(optimize.approx_fprime(best, slope, 1e-5)).diagonal())
    assert_allclose(chain.standard_errors(states).transition[:, 0], errors, rtol=2e-3)


def test_alofi_rain(data_folder):
    rain = pd.read_csv(data_folder / "alofi_rain.csv")["rain"]
    chain = jh.fit_chain(jh.Labels(rain).encode(rain))
    published = [
        [0.6605839, 0.2299270, 0.1094891],
        [0.4625850, 0.3061224, 0.2312925],
        [0.1976285, 0.3122530, 0.4901186],
    ]
    assert_allclose(chain.transition, published, atol=2e-7)
    assert_allclose(chain.stationary_distribution(), [0.5008871, 0.2693656, 0.2297473], atol=2e-7)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([[0, 1], [1, 1.5]],), r"sequences\[1\]\[1\] is 1.5"),
        (([0, -1],), r"sequences\[1\] is -1"),
        (([0, 3], 3), r"sequences\[1\] is 3, but .* 0 to 2"),
        (([0, 10**9],), "from 0 to 16383"),
        ((["a", "b"],), "Labels"),
        (([np.nan],), "no observed state"),
        ((np.zeros((4, 2)),), "as a list"),
    ],
)
def test_bad_input(arguments, message):
    with pytest.raises(ValueError, match=message):
        jh.fit_chain(*arguments)
