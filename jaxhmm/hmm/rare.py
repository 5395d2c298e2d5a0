"""Looking through all the data for a state that a fit has missed, and starts that include it."""

import math

import numpy as np
from jaxtyping import Float, Int

from jaxhmm.core.sequences import Sequences
from jaxhmm.emissions import AbstractEmission
from jaxhmm.emissions.base import scores_on_host
from jaxhmm.hmm.model import HMM
from jaxhmm.hmm.starts import SAMPLE, Estimator, start_from
from jaxhmm.runtime.devices import take_rows

_MOST_STRETCHES, _MOST_STARTS = 4, 32
# The scores of so many steps times states are held at once.
_CHUNK = 2**20
# What a step's score must stray by, in standard deviations, before it counts toward a stretch.
# A density is bounded above, so a better fit cannot stray as far as a worse one.
_WORSE, _BETTER = 0.5, 0.25


def unusual_stretches(
    emission: AbstractEmission, data: dict[str, Sequences], sample: dict[str, np.ndarray]
) -> list[range]:
    """Runs of rows that fit far worse, or far better, than is usual in their likely states.

    It is Page's CUSUM test on the log-densities, standardised as in the `sample`.
    """
    size, steps = emission.num_states, len(data["y"].values)
    usual = _scores(
        emission, sample, np.arange(0, len(sample["y"]), len(sample["y"]) // SAMPLE or 1)
    )
    usual, shares = _shared_out(usual)
    shares /= shares.sum(1, keepdims=True).clip(1e-300)
    mean = np.sum(shares * usual, 1, keepdims=True)
    std = np.sum(shares * (usual - mean) ** 2, 1, keepdims=True) ** 0.5
    # A state whose rows all score alike still needs a unit.
    std, found = np.maximum(std, 0.5), []
    values, length = {name: part.values for name, part in data.items()}, max(_CHUNK // size, SAMPLE)
    for start in range(0, steps, length):
        rows = np.arange(start, min(start + length, steps))
        scores, shares = _shared_out(_scores(emission, values, rows))
        misfit = np.sum(shares * (mean - scores) / std, 0)
        for sign, allowance in ((1, _WORSE), (-1, _BETTER)):
            # Chance alone reaches about twice the logarithm of the length.
            runs = _excursions(np.clip(sign * misfit, -1e6, 1e6) - allowance, 3 * math.log(steps))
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
            # The old transition may send the other states through the one that has left them.
            found.append(start_from(hmm, emission, 0.95, estimate))
    return found


def _scores(emission: AbstractEmission, data: dict, rows: np.ndarray) -> Float[np.ndarray, "K N"]:
    """The log-densities of some rows, with NaN where nothing was seen."""
    y, inputs = (take_rows(data[n], rows) if n in data else None for n in ("y", "inputs"))
    assert y is not None
    return np.where(
        np.isnan(y).all(1, keepdims=True).T, np.nan, scores_on_host(emission, y, inputs)
    )


def _shared_out(scores: Float[np.ndarray, "K N"]) -> tuple[np.ndarray, np.ndarray]:
    """Finite scores, and each state's share of each row. Nobody shares a row that was not seen.

    Giving a row to its likeliest state alone would hide the tails of states that overlap.
    """
    finite = np.nan_to_num(scores).clip(-1e30, 1e30)
    weights = np.exp(finite - finite.max(0))
    return finite, weights / weights.sum(0) * ~np.isnan(scores).all(0)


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
