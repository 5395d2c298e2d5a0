"""Hidden Markov models of 8 states on very long data, with the memory that each call adds.

Each case runs in a fresh process, on Linux.
"""

import concurrent.futures
import multiprocessing
import time
from pathlib import Path

import jax
import numpy as np

from benchmarks.discrete import build, problem
from benchmarks.harness import Row


def run(peers):
    for method, steps in (("log_likelihood", 10**8), ("viterbi", 10**7), ("smooth", 10**7)):
        with concurrent.futures.ProcessPoolExecutor(
            1, multiprocessing.get_context("spawn")
        ) as pool:
            yield pool.submit(time_and_weigh, method, steps).result()


def time_and_weigh(method, steps):
    arrays, (piece,) = problem(1, 10**6, 8, columns=1)
    call, y = getattr(build(*arrays), method), np.tile(piece, (steps // len(piece), 1))
    call(piece)
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before, start = status("VmRSS"), time.perf_counter()
    result = jax.block_until_ready(call(y))
    seconds, added = time.perf_counter() - start, status("VmHWM") - before
    output = sum(leaf.nbytes for leaf in jax.tree.leaves(result))
    note = f"peak {added / 1e6:.0f} MB above the data, of which the result is {output / 1e6:.0f} MB"
    return Row("Very long sequences", f"{steps:,} steps: {method}", seconds, note=note)


def status(field):
    lines = Path("/proc/self/status").read_text().splitlines()
    return 1024 * int(next(line for line in lines if line.startswith(field)).split()[1])
