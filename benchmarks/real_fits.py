"""Whether `jaxhmm.fit`, with its defaults, finds the best known fits of real data.

The data sets may not be redistributed: `JAXHMM_TEST_DATA` names their folder.
"""

import os
import statistics
import time
import warnings
from pathlib import Path

import jax
import numpy as np
import pandas as pd

import jaxhmm as jh
from benchmarks.harness import Row
from jaxhmm import emissions

KEYS = 10
# The best known log-likelihood of each case.
BEST = {
    "earthquakes, 2 states": -341.8787,
    "earthquakes, 3 states": -328.5275,
    "earthquakes, 4 states": -326.4635,
    "earthquakes, 2 states, stationary": -342.3183,
    "earthquakes, 3 states, stationary": -329.4603,
    "earthquakes, 4 states, stationary": -327.8316,
    "geyser, 2 states": -1092.3995,
    "geyser, 3 states": -1050.3262,
    "geyser, 2 states, stationary": -1092.7941,
    "geyser, 3 states, stationary": -1051.1374,
    "genome, 2 states": -66678.0713,
    "speed, 2 states": -296.107777,
    "speed, 2 states, covariate into the step": -247.8915,
    "speed, 2 states, covariate out of the step": -248.972219,
    "speed, 2 states, missing entries": -253.53471,
    "elk, 2 states": -1884.7466,
    "spikes, 10 states": -13024.2,
}


def slack(case):
    return -0.005 * BEST[case] if case.startswith("spikes") else 0.05


def problem(case, folder):
    """The arguments of `jaxhmm.fit`, but for the key."""
    name, states, *variant = case.split(", ")
    arguments = globals()[f"_{name}"](folder, *variant)
    return arguments | {"num_states": int(states.split()[0]), "stationary": "stationary" in variant}


def run(peers):
    if "JAXHMM_TEST_DATA" not in os.environ:
        return
    for case, best in BEST.items():
        arguments, values, times = problem(case, Path(os.environ["JAXHMM_TEST_DATA"])), [], []
        for seed in range(KEYS):
            start = time.perf_counter()
            with warnings.catch_warnings():
                # Some neurons never fire in the period that is fitted.
                warnings.filterwarnings("ignore", "The data never shows")
                values.append(jh.fit(**arguments, key=jax.random.key(seed)).log_likelihood)
            times.append(time.perf_counter() - start)
        reached = sum(value >= best - slack(case) for value in values)
        note = f"{reached} of {KEYS} keys reach {best}; from {min(values):.3f} to {max(values):.3f}"
        yield Row(
            "Real data, default settings", case, statistics.median(times), times[0], note=note
        )


def _earthquakes(folder, variant=None):
    return {"y": pd.read_csv(folder / "earthquakes.csv")["count"], "family": emissions.Poisson}


def _geyser(folder, variant=None):
    return {"y": pd.read_csv(folder / "geyser.csv")["waiting"], "family": emissions.Normal}


def _genome(folder):
    letters = "".join((folder / "lambda_phage.fasta").read_text().splitlines()[1:])
    return {"y": np.array(list(map("ACGT".index, letters))), "family": emissions.Categorical}


def _speed(folder, variant=""):
    table = pd.read_csv(folder / "speed.csv").astype({"correct": float})
    if variant == "missing entries":
        holes = np.random.default_rng(0).random((len(table), 2)) < 0.2
        table[["rt", "correct"]] = table[["rt", "correct"]].mask(holes)
    series = [part for _, part in table.groupby("series")]
    lag = {"covariate into the step": 0, "covariate out of the step": 1}.get(variant)
    return {
        "y": [part[["rt", "correct"]] for part in series],
        "family": [emissions.Normal, emissions.Bernoulli],
        "inputs": None if lag is None else [s["pacc"].shift(lag, fill_value=0) for s in series],
    }


def _elk(folder):
    table = pd.read_csv(folder / "elk.csv")
    table["water"] = (table["dist_water"] - table["dist_water"].mean()) / table["dist_water"].std()
    tracks = [part for _, part in table.groupby("id")]
    return {
        "y": [track[["step_km", "angle"]] for track in tracks],
        "family": [emissions.Gamma, emissions.VonMises],
        "inputs": [track["water"] for track in tracks],
    }


def _spikes(folder):
    table = pd.read_csv(folder / "linear_track_spikes.csv").query("30 <= time < 490")
    counts = np.zeros((1840, 31), int)
    np.add.at(counts, (((table["time"] - 30) // 0.25).astype(int), table["unit"]), 1)
    return {"y": counts, "family": emissions.Poisson}
