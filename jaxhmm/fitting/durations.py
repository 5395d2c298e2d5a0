"""Starting values for a semi-Markov chain, from the stays that a plain HMM finds."""

import jax
import numpy as np
from jaxtyping import Float, Int

from jaxhmm.core.records import replace
from jaxhmm.emissions import AbstractEmission
from jaxhmm.emissions.base import Family, make_template
from jaxhmm.fitting.task import Task
from jaxhmm.hmm.model import HMM
from jaxhmm.hmm.runs import Runs, stays_of
from jaxhmm.hmm.starts import Estimator
from jaxhmm.hmm.transitions import SemiMarkov
from jaxhmm.runtime.precision import cast
from jaxhmm.trellis.execution import execute
from jaxhmm.trellis.kernels.viterbi import PosteriorDraw, Viterbi

# A free shape gets room for stays this many times the longest that was decoded.
_ROOM = 1.25
# The most lengths that a start is estimated on.
_GRID = 2048


def semi_markov_template(family: Family, size: int, longest: int = 2) -> SemiMarkov:
    """With room for stays up to `longest`, and every move allowed."""
    if size < 2:
        raise ValueError(
            "With durations, a stay ends in another state, so num_states must exceed 1."
        )
    counts = np.arange(np.ceil(_ROOM * longest) + 1)
    return SemiMarkov(
        (1 - np.eye(size)) / (size - 1), cast(make_template(family, counts, size, None))
    )


def semi_markov_starts(
    task: Task, hmm: HMM, family: Family, rng: np.random.Generator
) -> list[SemiMarkov]:
    """From the paths of `hmm`, which is fitted to `task`.

    Its best path has too few short stays, and its draws too many. Durations that are far from
    geometric show only once the shortest are taken for noise.
    """
    lengths = np.asarray(task.data["y"].lengths)
    best, drawn = (
        np.asarray(execute(algorithm, hmm._potentials, task.data).per_step)[: task.steps]
        for algorithm in (Viterbi(), PosteriorDraw(jax.random.key(rng.integers(2**31))))
    )
    paths = [best, drawn, _without_brief(best, lengths)]
    found = [stays_of(path, lengths) for path in paths]
    pattern = semi_markov_template(
        family, hmm.num_states, max(int(runs[1].max()) for runs in found)
    )
    starts = [_estimated(pattern, runs, lengths, rng) for runs in found]
    # The user's own durations come first, where a fit looks for the values that it holds.
    given = [replace(starts[0], durations=pattern.durations)]
    return given + starts if isinstance(family, AbstractEmission) else starts


def _without_brief(path: Int[np.ndarray, " N"], lengths: Int[np.ndarray, " B"]) -> np.ndarray:
    """With each stay of less than a quarter of its state's mean given to the one before."""
    states, spans = stays_of(path, lengths)
    means = np.bincount(states, spans) / np.bincount(states).clip(1)
    kept = np.where(4 * spans >= means[states], np.arange(len(spans)), 0)
    return np.repeat(states[np.maximum.accumulate(kept)], spans)


def _estimated(
    pattern: SemiMarkov, runs: Runs, lengths: Int[np.ndarray, " B"], rng: np.random.Generator
) -> SemiMarkov:
    (states, spans), size = runs, pattern.num_states
    moves = np.full((size, size), 0.1)
    within = ~np.isin(np.cumsum(spans)[:-1], np.cumsum(lengths))
    np.add.at(moves, (states[:-1][within], states[1:][within]), 1)
    np.fill_diagonal(moves, 0)

    most = pattern._longest or int(spans.max()) + 1
    grid = np.unique(np.linspace(0, most - 1, _GRID).round())
    weights: Float[np.ndarray, "N K"] = np.zeros((len(grid), size))
    np.add.at(weights, (np.searchsorted(grid, spans - 1).clip(max=len(grid) - 1), states), 1)
    # One more stay, spread over all lengths, lets EM reach those that the path lacks.
    means = (np.bincount(states, spans, size) + 1) / (np.bincount(states, None, size) + 1)
    spread = np.exp(-grid[:, None] / means[None]) + 1e-3 / len(grid)
    estimate = Estimator({"y": grid[:, None]}, frozenset(), np.zeros(1), rng)
    durations = estimate(pattern.durations, np.arange(len(grid)), weights + spread / spread.sum(0))
    return SemiMarkov(moves / moves.sum(1, keepdims=True), durations)
