"""Default fits of state-space models to real data, in the folder that JAXHMM_TEST_DATA names."""

import os
import time
from pathlib import Path

import jax
import numpy as np
import pandas as pd
from scipy import stats

import jaxhmm as jh
from benchmarks.harness import Row, measure
from jaxhmm import dynamics, observations

GROUP = "Learning state-space models"


def run(peers):
    if "JAXHMM_TEST_DATA" not in os.environ:
        return
    rain, counts = read("tokyo_rain"), read("linear_track_posterior_computed").count_27
    walk, stationary = dynamics.RandomWalk(0.5), dynamics.LinearGaussian(0.5, 0.5)
    cases = [
        ("Tokyo rain", walk, observations.Binomial(rain.trials), rain.rainy, "covariance", 0.04216),
        (
            "Boat race",
            walk,
            observations.Bernoulli(),
            read("boat_race").cambridge_won,
            "covariance",
            0.1539,
        ),
        (
            "Linear-track unit 27",
            stationary,
            observations.Poisson(-2.0),
            counts,
            "transition",
            0.93,
        ),
    ]
    for case, motion, family, y, name, known in cases:
        start = jh.StateSpaceModel(motion, family)
        fit, seconds, first = measure(lambda start=start, y=y: jh.fit_gradient(start, y))
        value = float(getattr(fit.model.dynamics, name))
        np.testing.assert_allclose(value, known, rtol=0.02)
        yield Row(GROUP, case, seconds, first, note=f"{name} {value:.4g}")
    yield population()


def read(name):
    return pd.read_csv(Path(os.environ["JAXHMM_TEST_DATA"]) / f"{name}.csv")


def population():
    """Two states behind all 31 units, scored on a fifth of the counts that the fit never saw."""
    spikes, random = read("linear_track_spikes"), np.random.default_rng(0)
    counts = jh.bin_spikes(spikes.time, 0.25, units=spikes.unit, start=30, stop=950)
    held = random.random(counts.shape) < 0.2
    y = np.where(held, np.nan, counts)
    constant = np.nanmean(y, 0) + 1e-4
    family = observations.Poisson(np.log(constant), loading=0.3 * random.normal(size=(31, 2)))
    start = jh.StateSpaceModel(dynamics.LinearGaussian([0.9, 0.8], [0.2, 0.3]), family)
    began = time.perf_counter()
    model = jh.fit_gradient(start, y, frozen="dynamics.covariance").model
    seconds = time.perf_counter() - began
    paths = jh.sample_paths(model, y, jax.random.key(0), 300, keep=jh.Draws(3)).draws
    loading, offset = np.asarray(model.observation.loading), np.asarray(model.observation.offset)
    ours, theirs = (
        stats.poisson.logpmf(counts, rates)[held].sum()
        for rates in (np.exp(paths @ loading.T + offset).mean(0), constant)
    )
    assert ours > theirs
    note = f"held-out log-likelihood {ours:.0f}, against {theirs:.0f} for constant rates"
    return Row(GROUP, "31 units on 2 states, first call", seconds, note=note)
