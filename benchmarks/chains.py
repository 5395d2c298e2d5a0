"""Analysis, estimation and simulation of Markov chains, beside plain NumPy."""

import functools

import jax
import numpy as np

import jaxhmm as jh
from benchmarks.harness import Row, measure


def run(peers):
    for size in (3, 100, 1000):
        yield from _analysis(size, peers)
    for size, steps in ((3, 1000), (3, 1_000_000), (100, 1_000_000)):
        yield from _paths(size, steps, peers)


def _chain(size):
    transition = 0.9 * np.eye(size) + 0.1 * np.random.default_rng(0).dirichlet(np.ones(size), size)
    return jh.MarkovChain(np.full(size, 1 / size), transition), transition


def _row(group, case, call, reference=None):
    answer, seconds, first = measure(call, budget=0.1)
    row = Row(group, case, seconds, first)
    if reference:
        expected, row.peers["NumPy"], _ = measure(reference, budget=0.1)
        np.testing.assert_allclose(answer, expected, rtol=1e-4)
    return row


def _analysis(size, peers):
    chain, transition = _chain(size)
    balance = np.eye(size) - transition
    calls = {
        "stationary law": (
            chain.stationary_distribution,
            lambda: np.linalg.solve((balance + 1).T, np.ones(size)),
        ),
        "hitting times": (
            lambda: chain.hitting_times(0),
            lambda: np.append(0, np.linalg.solve(balance[1:, 1:], np.ones(size - 1))),
        ),
        "1,000-step matrix": (
            lambda: chain.n_step_transition(1000),
            lambda: np.linalg.matrix_power(transition, 1000),
        ),
        "second eigenvalue": (
            chain.second_eigenvalue_modulus,
            lambda: np.sort(abs(np.linalg.eigvals(transition)))[-2],
        ),
        "mixing time": (chain.mixing_time, None),
        "period": (chain.period, None),
    }
    for name, (call, reference) in calls.items():
        yield _row("Chain analysis", f"{name}, K = {size:,}", call, peers and reference)


def _paths(size, steps, peers):
    chain, transition = _chain(size)
    sample = functools.partial(chain.sample, jax.random.key(0), steps)
    shape = f"{steps:,} steps, K = {size}"
    yield _row("Chain paths", f"simulation, {shape}", sample)
    path = np.asarray(sample())

    def count():
        moves = np.bincount(path[:-1] * size + path[1:], minlength=size**2).reshape(size, size)
        return moves / moves.sum(1, keepdims=True)

    def score():
        return np.log(transition)[path[:-1], path[1:]].sum() - np.log(size)

    calls = {
        "fit": (lambda: jh.fit_chain(path).transition, count),
        "log-likelihood": (lambda: chain.log_likelihood(path), score),
    }
    for name, (call, reference) in calls.items():
        yield _row("Chain paths", f"{name}, {shape}", call, peers and reference)
