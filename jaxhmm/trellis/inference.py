"""Inference on users' sequences: pads them, runs an algorithm, and shapes the result like them."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.core
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Array, Float, PRNGKeyArray

from jaxhmm.core.notices import warn
from jaxhmm.core.sequences import Sequences
from jaxhmm.runtime import precision
from jaxhmm.runtime.arrays import float_dtype, is_traced, namespace
from jaxhmm.runtime.buckets import trim_rows
from jaxhmm.runtime.devices import count_devices, first_rows, flatten_mesh, require_memory
from jaxhmm.trellis import drift, expectations
from jaxhmm.trellis.block import Posterior
from jaxhmm.trellis.driver import Algorithm, Found
from jaxhmm.trellis.passes import FORWARD, filter_pass, path_pass, posterior_pass
from jaxhmm.trellis.problem import for_each_step, pad_steps
from jaxhmm.trellis.results import Decoded, Filtered, PerStep, Smoothed
from jaxhmm.trellis.seams import Yield
from jaxhmm.trellis.streaming import Stream

# A log-likelihood beyond this comes from an outlier whose scores float32 cannot tell apart.
_LARGEST_TOTAL = 1e11


class Inference(NamedTuple):
    """A model and its data, and whether the user gave `many` sequences.

    `diagnose` raises the error that explains a log-likelihood of NaN. Invalid data always gives
    one, so valid data never pays for a check. `explain` may say why a log-likelihood is -inf.
    `needs_float64` is asked only in a plain call.
    """

    stream: Stream
    many: bool
    diagnose: Callable[[], None]
    needs_float64: Callable[[], bool]
    explain: Callable[[], str] = str

    @property
    def y(self) -> Sequences:
        return self.stream.data["y"]

    def run(
        self,
        algorithm: Algorithm,
        maximise: bool = False,
        shows_drift: Callable[[Found], bool] | None = None,
    ) -> Found:
        """The algorithm's result in the working precision, by way of float64 if need be.

        `shows_drift` tells whether rounding would show in a result, had it added up over time.
        """
        stream = self.stream
        if stream.traced or is_traced(algorithm) or not precision.in_float32():
            self._check_resolution()
            return stream.run(algorithm, maximise)
        if not self.needs_float64():
            found = stream.run(algorithm, maximise)
            total = np.asarray(found.total)
            if np.isnan(total):
                self.diagnose()
            doubtful = shows_drift and drift.is_possible(stream, found) and shows_drift(found)
            if abs(total) < _LARGEST_TOTAL and not doubtful:
                return found
        with precision.float64():
            model, entry = precision.cast((stream.model, stream.entry))
            found = Stream(model, stream.data, stream.schedule, stream.mesh, entry).run(
                algorithm, maximise
            )
        # A total beyond float32's range must not pass for an impossible sequence.
        with jax.core.eval_context():
            totals = precision.narrowed(found[:2], tolerance=1e38)
            return Found(*totals, *precision.narrowed(found[2:]))

    def log_likelihood(self) -> Float[Array, "*B"]:
        stream = self.stream
        if not stream.traced:
            return self.per_sequence(self.run(FORWARD))
        self._check_resolution()
        steps = pad_steps(stream.data, stream.mesh)
        totals = expectations.log_likelihood(stream.model, steps, stream.schedule, stream.mesh)
        return totals[: len(self.y)] if self.many else totals[0]

    def filter(self, previous: Filtered | None = None) -> Filtered:
        self._require_room(1)
        if previous is not None:
            return self._resume(previous)
        found = self.run(_FILTER, shows_drift=_always)
        return _filtered(found, self.per_step(found.per_step), self.per_sequence(found))

    def smooth(self, backward: bool = False, pairs: bool = False) -> Smoothed:
        self._require_room(1 + backward + pairs * self.stream.model.num_states)
        algorithm = _smoother(bool(backward), bool(pairs))
        found = self.run(
            algorithm,
            shows_drift=lambda found: drift.undecided(found.per_step[0], self.stream.size),
        )
        probs, messages, pair_probs = (x if x is None else self.per_step(x) for x in found.per_step)
        total = self.per_sequence(found, "its probabilities are all 0")
        pair_probs = _without_first_steps(pair_probs) if pairs else None
        return Smoothed(probs, total, messages, pair_probs, found.seam_error)

    def path(self, key: PRNGKeyArray | None = None) -> Decoded:
        """The best path, or with `key` a draw from the posterior."""
        found = self.run(Partial(path_pass, key=key), key is None, None if key is None else _always)
        total = self.per_sequence(found, "its states are all -1")
        states = found.per_step
        if is_traced(total) or not np.isfinite(np.asarray(total)).all():
            possible = namespace(total).asarray(found.log_likelihood) > -np.inf
            possible = for_each_step(possible, self.y.lengths, len(states))
            states = jnp.where(possible, states, -1)
        return Decoded(self.per_step(states), total, found.seam_error)

    def per_step(self, padded: Array) -> PerStep:
        values = first_rows(padded, self.stream.size, flatten_mesh(self.stream.mesh))
        return self.y.with_values(values) if self.many else values

    def per_sequence(self, found: Found, if_impossible: str = "") -> Float[Array, "*B"]:
        result = trim_rows(found.log_likelihood, len(self.y)) if self.many else found.total
        if is_traced(result):
            return result
        totals = np.asarray(result)
        if np.isfinite(totals).all():
            return result
        if np.isnan(totals).any():
            self.diagnose()
            raise ValueError(
                "The log-likelihood is NaN, though the data is valid: look for NaN or infinite "
                "values among the model's parameters."
            )
        message = self.explain()
        if if_impossible:
            which = f"sequence {np.argmin(totals)}" if self.many else "the data"
            effect = f"No path exists: {which} is impossible under the model, so {if_impossible}."
            message = f"{effect} {message}".strip()
        if message:
            warn(message)
        return result

    def _check_resolution(self) -> None:
        for name, part in self.stream.data.items():
            precision.check_resolution(part.values, name)

    def _require_room(self, laws: int) -> None:
        """Refuses a result of so many laws for each step, if it cannot fit."""
        stream = self.stream
        size = stream.size * laws * stream.model.num_states * float_dtype().itemsize
        remedy = "Leave out pairs=, use viterbi, or filter in parts with previous=."
        what = f"The result for {stream.size:,} steps"
        require_memory(size / count_devices(stream.mesh), what, remedy)

    def _resume(self, previous: Filtered) -> Filtered:
        if self.many or jnp.ndim(previous.log_likelihood):
            raise ValueError("previous= resumes one sequence; call filter for each of many.")
        stream = self.stream
        led = {name: _after_blank_step(part) for name, part in stream.data.items()}
        resumed = Stream(stream.model, led, stream.schedule, stream.mesh, previous.log_last)

        def needs_float64() -> bool:
            # However short the chunks, a long memory carries their rounding on.
            return self.needs_float64() or drift.remembers(stream.model)

        found = self._replace(stream=resumed, needs_float64=needs_float64).run(_FILTER)
        total = previous.log_likelihood + self.per_sequence(found)
        probs = trim_rows(found.per_step, resumed.size, start=1)
        return _filtered(found, probs, total)


_FILTER = Partial(filter_pass, report=lambda filter: filter.probs, last=True)


def _always(found: Found) -> bool:
    return True


def _filtered(found: Found, probs: PerStep, total: Float[Array, "*B"]) -> Filtered:
    assert found.handed_on is not None
    return Filtered(probs, total, found.handed_on, found.seam_error)


@functools.cache
def _smoother(backward: bool, pairs: bool) -> Algorithm:
    def report(posterior: Posterior) -> Yield:
        messages = posterior.log_backward if backward else None
        return Yield((), (posterior.probs, messages, posterior.pair_probs() if pairs else None))

    return Partial(posterior_pass, report=report)


def _after_blank_step(data: Sequences) -> Sequences:
    xp = namespace(data.values)
    data = data.with_values(xp.asarray(data.values))
    # A copy of a real row, since it will stand in for the padding.
    blank = data.values[:1] if len(data.values) else xp.zeros((1, *data.values.shape[1:]))
    return Sequences.packed(xp.concatenate([blank, data.values]), data.lengths + 1)


def _without_first_steps(steps: Any) -> PerStep:
    """Moves are indexed by the step that they reach, and none reaches a first step."""
    if not isinstance(steps, Sequences):
        return trim_rows(steps, len(steps), start=1)
    xp = namespace(steps.lengths)
    lengths = xp.maximum(steps.lengths - 1, 0)
    skipped = xp.cumsum(steps.lengths > 0)
    if is_traced(lengths):
        skipped = jnp.repeat(skipped, lengths, total_repeat_length=len(steps.values))
    else:
        skipped = np.repeat(skipped, lengths)
    values = steps.values[xp.arange(len(skipped)) + skipped]
    return Sequences.packed(values, lengths, max(steps.max_length - 1, 0))
