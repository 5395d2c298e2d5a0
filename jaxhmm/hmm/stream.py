"""Viterbi on line: the surviving paths share a start, which no later data can change."""

import bisect
import dataclasses

import jax
import numpy as np
from jaxtyping import Array, Int

from jaxhmm.core.notices import warn
from jaxhmm.core.types import Numbers
from jaxhmm.hmm.data import Given, infer
from jaxhmm.hmm.model import HMM
from jaxhmm.runtime.programs import compiled
from jaxhmm.trellis.kernels.viterbi import BackPointers
from jaxhmm.trellis.results import Clock

Pointers = Int[np.ndarray, "T K"]
Path = Int[np.ndarray, " T"]


class ViterbiStream:
    """`PathStream` for discrete states."""

    def __init__(self, hmm: HMM, max_lag: int | None) -> None:
        if hmm._transition._input_name == "matrices":
            raise ValueError(
                "A stream needs a transition without an end: give one matrix, or a function of "
                "inputs such as transitions.Logistic."
            )
        if hmm._transition._stay_lengths():
            raise ValueError(
                "A stream does not follow the lengths of stays. Use viterbi on the whole series, "
                "or filter it in parts with previous=."
            )
        self.hmm, self.max_lag = hmm, max_lag or np.inf
        self._clear()

    @property
    def unsettled(self) -> Path:
        if self._scores is None or not self._pieces:
            return np.zeros(0, np.int32)
        return _survivors(np.concatenate(self._pieces))[1:, np.argmax(self._scores)].copy()

    def update(self, y: Numbers, inputs: Numbers | None, times: Numbers | None) -> Path:
        pointers = self._read(y, inputs, times)
        if not len(pointers):
            return np.zeros(0, np.int32)
        paths = _survivors(pointers)
        self._origins = self._origins[paths[0]] if self._pieces else paths[1].copy()
        self._pieces.append(pointers)
        self._lag += len(pointers)
        # Until they agree on the oldest step, the paths need not be traced back any further.
        if np.ptp(self._origins[self._alive]) and self._lag <= self.max_lag:
            return np.zeros(0, np.int32)
        if len(self._pieces) > 1:
            paths = _survivors(pointers := np.concatenate(self._pieces))
        return self._settle(pointers, paths[1:])

    def finish(self) -> Path:
        rest = self.unsettled
        self._clear()
        return rest

    def _clear(self) -> None:
        # The score of each surviving path, and the state that it has at the oldest unsettled step.
        self._scores: np.ndarray | None = None
        self._clock: Clock | None = None
        self._origins = np.zeros(0, np.int32)
        self._pieces: list[Pointers] = []
        self._lag = 0

    @property
    def _alive(self) -> np.ndarray:
        return np.asarray(self._scores) > -np.inf

    def _read(self, y: Numbers, inputs: Numbers | None, times: Numbers | None) -> Pointers:
        """The chunk's back-pointers. A chunk that is refused leaves the stream as it was."""
        inference = infer(
            self.hmm,
            y,
            Given(inputs, None, times),
            resumed=self._scores is not None,
            clock=self._clock,
        )
        if inference.many or inference.traced:
            raise ValueError("A stream takes one sequence at a time, outside jit.")
        if not (steps := len(inference.y.values)):
            return np.zeros((0, 0), np.int32)
        solution = dataclasses.replace(inference, entry=self._scores).run(BackPointers())
        if not np.isfinite(total := np.asarray(solution.total)):
            if np.isnan(total):
                inference.per_sequence(solution)
            cause = inference.model.why_impossible(inference.data)
            raise ValueError(
                f"No path leads through this chunk, so it is left out. {cause}".strip()
            )
        self._scores, self._clock = np.array(solution.sums), inference.clock
        return np.array(np.asarray(solution.per_step[0])[:steps])

    def _settle(self, pointers: Pointers, paths: Pointers) -> Path:
        assert self._scores is not None
        best = paths[:, np.argmax(self._scores)]
        # Paths that agree on a step agree on all before it.
        count = bisect.bisect(
            range(len(best)), False, key=lambda t: np.ptp(paths[t, self._alive]) > 0
        )
        if len(best) - count > self.max_lag:
            count = len(best) - int(self.max_lag)
            self._scores[paths[count - 1] != best[count - 1]] = -np.inf
            message = f"States were returned before they settled: raise max_lag={self.max_lag}."
            warn(message, RuntimeWarning)
        self._lag = len(best) - count
        self._pieces = [pointers[count:].copy()] if self._lag else []
        self._origins = paths[min(count, len(best) - 1)].copy()
        return best[:count].copy()


def _survivors(pointers: Pointers) -> Int[np.ndarray, "T+1 K"]:
    """The best path to each last state, from the step before the first."""
    steps, size = pointers.shape
    padded = np.empty((max(1 << steps.bit_length(), 256), size), np.int32)
    padded[1 : steps + 1] = pointers
    return np.asarray(_trace_back(padded, np.int32(steps)))[: steps + 1]


@compiled
def _trace_back(pointers: Int[Array, "N K"], last: Int[Array, ""]) -> Int[Array, "N K"]:
    def step(done: Array, paths: Array) -> Array:
        row = last - done
        return paths.at[row - 1].set(pointers[row][paths[row]])

    ends = np.arange(pointers.shape[1], dtype=np.int32)
    return jax.lax.fori_loop(np.int32(0), last, step, pointers.at[last].set(ends))
