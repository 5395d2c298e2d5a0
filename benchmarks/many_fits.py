"""A long notebook: fits with fresh optimisers, functions and sizes, all in one process."""

import resource
import time
from pathlib import Path

import numpy as np
import optax

import jaxhmm as jh
from benchmarks.harness import Row

FITS = 500


def run(peers):
    rng, start = np.random.default_rng(0), time.perf_counter()
    for done in range(1, FITS + 1):
        size, weight = 2 + done % 7, rng.random()
        emission = jh.emissions.Normal(np.arange(size), 1.0)
        hmm = jh.HMM(np.full(size, 1 / size), np.full((size, size), 1 / size), emission)

        def prior(hmm, weight=weight):
            return -weight * (hmm.emission.mean**2).sum()

        y = rng.normal(size=rng.integers(50, 500))
        jh.fit_gradient(hmm, y, optax.adam(0.01), max_steps=5, tol=0, prior=prior)
        if done % 100 == 0:
            maps = len(Path("/proc/self/maps").read_text().splitlines())
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024
            note = f"{maps:,} memory maps; at most {peak:,} MB"
            yield Row(
                "Many fits in one process", f"After {done}", time.perf_counter() - start, note=note
            )
