"""Looking through all the data for a state that a fit has missed, and starts that include it."""

import math

import numpy as np
from jaxtyping import Float, Int

from jaxhmm.core.devices import take_rows
from jaxhmm.core.names import holding
from jaxhmm.core.sequences import Sequences
from jaxhmm.emissions import AbstractEmission
from jaxhmm.emissions.base import replace, scores_on_host
from jaxhmm.hmm.baum_welch import raised
from jaxhmm.hmm.model import HMM
from jaxhmm.hmm.starts import SAMPLE, Estimator

_MOST_STRETCHES, _MOST_STARTS = 4, 32
# The scores of so many steps times states are held at once.
_CHUNK = 2**20
# What a step's score must stray by, in standard deviations, before it counts toward a stretch.
_ALLOWANCE = 0.5


def unusual_stretches(
    emission: AbstractEmission, data: dict[str, Sequences], sample: dict[str, np.ndarray]
) -> list[range]:
    """Runs of rows that fit far worse, or far better, than their likeliest states' rows do.

    It is Page's CUSUM test on the log-densities, standardised as in the `sample`.
    """
    size, steps = emission.num_states, len(data["y"].values)
    usual = _scores(
        emission, sample, np.arange(0, len(sample["y"]), len(sample["y"]) // SAMPLE or 1)
    )
    best, state = usual.max(0), usual.argmax(0)
    own = [best[(state == k) & np.isfinite(best)] for k in range(size)]
    mean, std = (np.array([f(x) if len(x) else 0 for x in own]) for f in (np.mean, np.std))
    # A state whose rows all score alike still needs a unit.
    std, found = np.maximum(std, 0.5), []
    values, length = {name: part.values for name, part in data.items()}, max(_CHUNK // size, SAMPLE)
    for start in range(0, steps, length):
        scores = _scores(emission, values, np.arange(start, min(start + length, steps)))
        state = scores.argmax(0)
        misfit = np.nan_to_num((mean[state] - scores.max(0)) / std[state], posinf=1e6)
        for sign in (1, -1):
            # Chance alone reaches about twice the logarithm of the length.
            runs = _excursions(np.clip(sign * misfit, -1e6, 1e6) - _ALLOWANCE, 3 * math.log(steps))
            found += [(height, range(start + low, start + high)) for height, low, high in runs]
    found.sort(key=lambda pair: -pair[0])
    return [rows for _, rows in found[:_MOST_STRETCHES]]


def reseeded(hmm: HMM, stretches: list[Int[np.ndarray, " rows"]], estimate: Estimator) -> list[HMM]:
    """Starts like `hmm`, in each of which one state leaves its rows to the others for a stretch."""
    rows, size, found = estimate.sample(), hmm.num_states, []
    scores = np.nan_to_num(_scores(hmm.emission, estimate.data, rows))
    first, second = np.argsort(-scores, 0)[:2]
    # The states that would be missed least come first.
    losses = np.bincount(first, np.diff(np.sort(scores, 0)[-2:], axis=0)[0].clip(0, 100), size)
    for state in np.argsort(losses)[: _MOST_STARTS // len(stretches)]:
        for stretch in stretches:
            seeds = stretch[:: len(stretch) // (len(rows) // 8) + 1]
            owners = np.where(first == state, second, first)
            owners[: len(seeds)] = state
            weights = np.eye(size)[owners] + 0.2 / len(rows)
            weights[: len(seeds)] = np.eye(size)[state]
            emission = estimate(hmm.emission, np.append(seeds, rows[len(seeds) :]), weights)
            start = replace(raised(hmm, 0.1, 1e-3), emission=emission)
            found.append(holding(estimate.frozen, hmm, start))
    return found


def _scores(emission: AbstractEmission, data: dict, rows: np.ndarray) -> Float[np.ndarray, "K N"]:
    """The log-densities of some rows, with NaN where nothing was seen."""
    y, inputs = (take_rows(data[n], rows) if n in data else None for n in ("y", "inputs"))
    assert y is not None
    return np.where(
        np.isnan(y).all(1, keepdims=True).T, np.nan, scores_on_host(emission, y, inputs)
    )


def _excursions(terms: Float[np.ndarray, " N"], least: float) -> list[tuple]:
    """The sum, start and stop of each run of `terms` whose sum climbs above `least`."""
    total = np.append(0, np.cumsum(terms))
    height = total - np.minimum.accumulate(total)
    starts = np.flatnonzero(height == 0)
    peaks, ends = np.maximum.reduceat(height, starts), np.append(starts[1:], len(height))
    highest = [run for run in np.argsort(-peaks)[:_MOST_STRETCHES] if peaks[run] > least]
    return [
        (peaks[run], starts[run], starts[run] + np.argmax(height[starts[run] : ends[run]]))
        for run in highest
    ]
