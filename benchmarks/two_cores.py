"""Gradient descent on one segment for each core, against one core on the whole path.

Each timing runs in a fresh process that is pinned to its cores, with one CPU device on each.
"""

import concurrent.futures
import multiprocessing
import os
import time
import tomllib
import warnings
from pathlib import Path

import jax
import numpy as np

import jaxhmm as jh
from benchmarks.harness import Row
from jaxhmm import dynamics, observations, theory

CONFIG = Path(__file__).parents[1] / "configs" / "two_cores.toml"
GROUP = "One segment for each core"


def run(peers, config=None):
    config = config or tomllib.loads(CONFIG.read_text())
    steps, wanted = config["model"]["steps"], config["descent"]["relative_error"]
    available = sorted(os.sched_getaffinity(0))
    whole, alone = pinned(available[:1], config, steps, None)
    yield Row(GROUP, "1 core", alone)
    for cores in config["machine"]["cores"]:
        length = -(-steps // cores)
        # The error of one coordinate's core, against the size of that core of the MAP path.
        budget = wanted * np.sqrt(length * np.mean(whole**2) / 2)
        overlap = theory.overlap(build(config), budget)
        case = f"{cores} cores, δ = {overlap}"
        if cores > len(available):
            _, seconds = pinned(available[:1], config, length + 2 * overlap, None)
            yield Row(GROUP, case, seconds, note=f"projection: {alone / seconds:.2f}× one core")
            continue
        windows = jh.Windows(length, overlap, exchange=False)
        path, seconds = pinned(available[:cores], config, steps, windows)
        error = np.linalg.norm(path - whole) / np.linalg.norm(whole)
        assert error <= wanted
        note = f"measured: {alone / seconds:.2f}× one core, relative error {error:.1e}"
        yield Row(GROUP, case, seconds, note=note)


def build(config):
    settings = config["model"]
    moves = dynamics.LinearGaussian(settings["transition"], settings["covariance"])
    return jh.StateSpaceModel(moves, observations.Bernoulli(settings["offset"]))


def pinned(cores, *arguments):
    context = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(1, context) as pool:
        return pool.submit(descend, cores, *arguments).result()


def descend(cores, config, steps, windows):
    os.sched_setaffinity(0, cores)
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", len(cores))
    model, settings = build(config), config["model"]
    y = np.asarray(model.sample(jax.random.key(0), settings["steps"], dim=settings["dim"])[1])
    mesh = jax.make_mesh((len(cores),), ("time",)) if windows else None
    options = {"solver": jh.GradientDescent(), "windows": windows, "mesh": mesh}

    def solve(count):
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
            return np.array(jh.map_path(model, y[:steps], 0, max_steps=count, **options).path)

    solve(1)
    start = time.perf_counter()
    path = solve(config["descent"]["num_steps"])
    return path, time.perf_counter() - start
