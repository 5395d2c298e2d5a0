"""MAP paths of Bernoulli spikes with 1,000 states, up to a million steps, with their peak memory.

Each case runs in a fresh process. It needs 6 GB of free disk in the temporary folder.
"""

import concurrent.futures
import multiprocessing
import shutil
import tempfile
import time
from pathlib import Path

import jax
import numpy as np

import jaxhmm as jh
from benchmarks.harness import Row
from jaxhmm import dynamics, observations

DIM, TRIAL = 1000, 10_000


def model():
    return jh.StateSpaceModel(dynamics.LinearGaussian(0.95, 0.0975), observations.Bernoulli(-3.0))


def run(peers):
    with tempfile.TemporaryDirectory() as folder:
        if shutil.disk_usage(folder).free < 6e9:
            raise OSError(f"{folder} needs 6 GB of free disk.")
        data = Path(folder, "spikes.npy")
        spikes = np.lib.format.open_memmap(data, "w+", bool, (10**6, DIM))
        piece = np.asarray(model().sample(jax.random.key(0), TRIAL, dim=DIM)[1])
        for index, start in enumerate(range(0, len(spikes), TRIAL)):
            spikes[start : start + TRIAL] = np.roll(piece, index, 1)
        del spikes
        for steps, to_file in ((10**5, False), (10**6, False), (10**6, True)):
            context = multiprocessing.get_context("spawn")
            with concurrent.futures.ProcessPoolExecutor(1, context) as pool:
                yield pool.submit(solve, data, steps, to_file).result()


def solve(data, steps, to_file):
    y = np.load(data, mmap_mode="r")[:steps]
    jh.map_path(model(), y[:50_000])
    out = None
    if to_file:
        out = np.lib.format.open_memmap(data.with_name("path.npy"), "w+", np.float32, y.shape)
    start = time.perf_counter()
    result = jh.map_path(model(), y, out=out)
    seconds = time.perf_counter() - start
    assert result.converged
    status = dict(line.split(":") for line in Path("/proc/self/status").read_text().splitlines())
    peak = int(status["VmHWM"].split()[0]) * 1024 / 1e9
    case = f"n = {steps:,}, d = {DIM:,}, from a file to {'a file' if to_file else 'memory'}"
    return Row("MAP paths at full scale", case, seconds, note=f"peak resident memory {peak:.2f} GB")
