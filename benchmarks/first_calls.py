"""First answers: each call in a fresh process with no disk cache, after its imports.

Every time is the least of two processes.
"""

import gc
import os
import subprocess
import sys
import time
import warnings

import jax
import numpy as np

from benchmarks.harness import Row

# (sequences, steps, states)
SHORT = [(1, 100, 4), (1, 2_000, 3)]
LONG = [(1, 100_000, 3), (1, 50_000, 16), (200, 200, 8)]
CALLS = ["log-likelihood", "smoothing", "Viterbi", "gradient"]
# (steps, states, whether they are coupled, observations)
CONTINUOUS = [
    (1_000, 1, False, "Normal"),
    (100_000, 10, False, "Poisson"),
    (5_000, 3, True, "Poisson"),
]


def inference(library, call, count, steps, states):
    from benchmarks import discrete

    rng = np.random.default_rng(0)
    transition, mean = 0.9 * np.eye(states) + 0.1 / states, rng.normal(size=(states, 3))
    arrays = np.full(states, 1 / states), transition, mean, np.ones((states, 3))
    path = np.repeat(rng.integers(states, size=count * steps // 10), 10)
    y = rng.normal(mean[path]).astype(np.float32).reshape(count, steps, 3)
    return (discrete.our_calls if library == "jaxhmm" else discrete.dynamax_calls)(arrays, y)[call]


def fit(library, steps):
    y = np.random.default_rng(0).normal(2.0 * (np.arange(steps) // 20 % 3))
    key = jax.random.key(0)
    if library == "jaxhmm":
        import jaxhmm as jh

        return lambda: repr(jh.fit(y, jh.emissions.Normal, 3, key))
    from dynamax.hidden_markov_model import DiagonalGaussianHMM

    def call():
        model, data = DiagonalGaussianHMM(3, 1), jax.numpy.asarray(y[:, None])
        start = model.initialize(key, method="kmeans", emissions=data)
        return model.fit_em(*start, data, verbose=False)

    return call


def continuous(call, steps, states, coupled, family):
    import jaxhmm as jh

    transition = 0.9 * np.eye(states) + 0.05 * np.eye(states, k=1) if coupled else 0.9
    observation = getattr(jh.observations, family)(1.0)
    model = jh.StateSpaceModel(jh.dynamics.LinearGaussian(transition, 0.1), observation)
    rng, key = np.random.default_rng(0), jax.random.key(0)
    level = np.sin(np.arange(steps)[:, None] / (8 + np.arange(states)))
    y = rng.normal(level) if family == "Normal" else rng.poisson(np.exp(1 + level))
    return {
        "map_path": lambda: jh.map_path(model, y).path,
        "laplace": lambda: jh.laplace(model, y).std,
        "sample_paths": lambda: jh.sample_paths(model, y, key, 20).mean,
        "fit_gradient": lambda: repr(jh.fit_gradient(model, y, method="laplace")),
    }[call]


def seconds(call):
    warnings.simplefilter("ignore")
    # Starting the back end is the same for every library, and so is tidying up after imports.
    jax.jit(lambda x: x + 1)(1.0)
    gc.collect()
    start = time.perf_counter()
    jax.block_until_ready(call())
    return time.perf_counter() - start


def fresh(code, repeats=2):
    """The least number that `code` prints."""
    environment = os.environ | {"JAX_ENABLE_COMPILATION_CACHE": "false"}
    options = {"capture_output": True, "text": True, "check": True, "env": environment}
    runs = (subprocess.run([sys.executable, "-c", code], **options) for _ in range(repeats))
    return min(float(run.stdout.split()[-1]) for run in runs)


def first(function, *arguments):
    call = f"own.{function.__name__}(*{arguments!r})"
    return fresh(f"from benchmarks import first_calls as own; print(own.seconds({call}))")


def run(peers):
    def row(group, case, function, *arguments):
        others = {"dynamax": first(function, "dynamax", *arguments)} if peers else {}
        return Row(group, case, first(function, "jaxhmm", *arguments), peers=others)

    for group, shapes in (("First calls, short", SHORT), ("First calls, long", LONG)):
        for shape in shapes:
            for call in CALLS:
                case = "{:,} × {:,}, K = {}".format(*shape)
                yield row(group, f"{case}: {call}", inference, call, *shape)
    for steps in (1_000, 10_000):
        yield row("First fits", f"{steps:,} steps, K = 3: `print(jh.fit(...))`", fit, steps)
    for shape in CONTINUOUS:
        case = f"{shape[0]:,} × {shape[1]}, {'coupled' if shape[2] else 'separable'}, {shape[3]}"
        for call in ("map_path", "laplace", "sample_paths", "fit_gradient"):
            if call != "fit_gradient" or shape[0] < 10_000:
                time = first(continuous, call, *shape)
                yield Row("First calls, continuous states", f"{case}: `{call}`", time)
    code = "import time, jax, equinox; t = time.time(); import jaxhmm; print(time.time() - t)"
    yield Row("Importing", "`import jaxhmm`, after JAX and equinox", fresh(code))
