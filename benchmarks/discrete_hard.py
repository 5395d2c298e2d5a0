"""Hidden Markov models off the main grid: other shapes, ragged data, zeros, and long memory."""

import jax
import numpy as np

import jaxhmm as jh
from benchmarks import discrete
from benchmarks.discrete import CALLS, build, compare, hmmlearn_calls, our_calls, problem
from benchmarks.harness import Row, measure

INFERENCE = CALLS[:3]


def other_shapes(peers):
    for shape, columns in [((1, 333_337, 3), 1), ((1, 77_777, 11), 7), ((1_234, 57, 6), 2)]:
        for row in discrete.grid("Other shapes", [shape], peers, columns):
            row.case = row.case.replace(":", f", D = {columns}:")
            yield row
    with jax.enable_x64(True):
        rows = list(discrete.grid("In float64", [(1, 200_000, 5)], peers))
    yield from rows


def ragged():
    arrays, y = problem(5_000, 200, 4)
    shares = np.random.default_rng(0).lognormal(0, 2, len(y))
    cuts = (np.cumsum(shares)[:-1] / shares.sum() * y[..., 0].size).astype(int)
    skewed = our_calls(arrays, np.split(y.reshape(-1, 3), cuts))
    equal = {"equal lengths": our_calls(arrays, list(y))}
    for call in INFERENCE:
        _, seconds, first = measure(skewed[call])
        times = {name: measure(calls[call])[1] for name, calls in equal.items()}
        yield Row("Ragged batches", f"5,000 log-normal lengths: {call}", seconds, first, times)


def zeros(peers):
    def band(size, offsets, wrap):
        matrix = sum(np.roll(np.eye(size), k, 1) if wrap else np.eye(size, k=k) for k in offsets)
        matrix = matrix + 30 * np.eye(size)
        return matrix / matrix.sum(1, keepdims=True)

    cases = [
        ("left-to-right", band(4, [1], False), 100_000),
        ("ring", band(16, [1], True), 50_000),
        ("banded", band(100, [-2, -1, 1, 2], False), 5_000),
        ("ring", band(1000, [1], True), 200),
    ]
    for name, transition, steps in cases:
        arrays, y = problem(1, steps, len(transition), transition=transition)
        others = {"hmmlearn (log)": hmmlearn_calls(arrays, y, "log")} if peers else {}
        case = f"{name}, {steps:,}, K = {len(transition):,}"
        yield from compare("Transitions with zeros", case, our_calls(arrays, y), others, INFERENCE)


def long_memory():
    for steps, states in [(300_000, 4), (30_000, 32)]:
        transition = np.eye(states) + 1e-9
        arrays, y = problem(1, steps, states, transition=transition, spread=0.003)
        others = {"Sequential()": our_calls(arrays, y, schedule=jh.Sequential())}
        case = f"{steps:,}, K = {states}"
        yield from compare(
            "Chains that do not forget", case, our_calls(arrays, y), others, INFERENCE
        )


def other_calls():
    key = jax.random.key(0)
    for steps in (1_000, 1_000_000):
        arrays, (y,) = problem(1, steps, 4)
        hmm, gappy = (
            build(*arrays),
            np.where(np.random.default_rng(0).random(y.shape) < 0.2, np.nan, y),
        )
        calls = {
            "filter": (hmm.filter, y),
            "smoothing, a fifth missing": (hmm.smooth, gappy),
            "simulation": (hmm.sample, key, steps),
            "a posterior path": (hmm.sample_posterior, key, y),
            "forecast of 100": (hmm.forecast, y, 100),
            "residuals": (hmm.residuals, y),
        }
        for name, (function, *arguments) in calls.items():
            _, seconds, first = measure(jax.tree_util.Partial(function, *arguments))
            yield Row("Other calls", f"{steps:,}, K = 4: {name}", seconds, first)


def run(peers):
    yield from other_shapes(peers)
    yield from ragged()
    yield from zeros(peers)
    yield from long_memory()
    yield from other_calls()
