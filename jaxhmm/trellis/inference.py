"""Inference on users' sequences: chooses the precision, runs an algorithm, shapes its result."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Float, PRNGKeyArray

from jaxhmm.core.frames import labelled
from jaxhmm.core.notices import warn
from jaxhmm.core.reader import Data
from jaxhmm.core.sequences import PerStep, Sequences
from jaxhmm.core.times import is_dated
from jaxhmm.runtime import precision
from jaxhmm.runtime.arrays import AnyArray, float_dtype, is_traced, namespace, to_jax
from jaxhmm.runtime.buckets import trim_rows
from jaxhmm.runtime.devices import count_devices, first_rows, flatten_mesh, require_memory
from jaxhmm.trellis import batches, derivatives, drift, ongoing
from jaxhmm.trellis.ages import MOST_TRACED
from jaxhmm.trellis.execution import execute
from jaxhmm.trellis.kernels.forward import Filtering, Forward, StayFiltering
from jaxhmm.trellis.kernels.forward_backward import BackwardMessages, Smoothing
from jaxhmm.trellis.kernels.segments import for_each_step
from jaxhmm.trellis.kernels.solve import Solution
from jaxhmm.trellis.kernels.viterbi import PosteriorDraw, Viterbi
from jaxhmm.trellis.model import AbstractTrellis, StayLengths
from jaxhmm.trellis.results import Clock, Decoded, Filtered, Smoothed, is_unstarted
from jaxhmm.trellis.resumption import last_rows, resume
from jaxhmm.trellis.schedules import Schedule

# A log-likelihood beyond this comes from an outlier whose scores float32 cannot tell apart.
_LARGEST_TOTAL = 1e11


@dataclasses.dataclass
class Inference:
    """A model and its data, and whether the user gave `many` sequences.

    With an `entry`, the one sequence goes on from that log filter. A filter returns the `clock`.
    """

    model: AbstractTrellis
    data: Data
    many: bool
    schedule: Schedule = None
    mesh: Mesh | None = None
    entry: Float[AnyArray, " K"] | None = None
    clock: Clock | None = None

    def __post_init__(self) -> None:
        self.y, self.mesh = self.data["y"], flatten_mesh(self.mesh)
        self.traced = is_traced(self.model, self.data, self.entry)
        if not (self.traced or self.entry is None) and is_unstarted(np.asarray(self.entry)):
            self.entry = None
        self.many = self.many and not self.y.is_member

    def log_likelihood(self) -> Float[Array, "*B"]:
        if self.traced:
            return derivatives.log_likelihood(self.model, self._traced_batch())
        return self.per_sequence(self.run(Forward()))

    def filter(self, previous: Filtered | None = None) -> Filtered:
        self._require_room(1 + self.many)
        stays, before = self.model.stay_lengths(), previous and previous.log_last
        shape = (
            (len(self.y),) * self.many + ((stays.laws,) if stays else ()) + (self.model.num_states,)
        )
        if before is not None and np.shape(before)[: -1 if stays else None] != shape:
            raise ValueError(
                f"previous.log_last has shape {np.shape(before)}, but it must "
                f"{'begin with' if stays else 'be'} {shape}: give the result for as many "
                "sequences, and a model with as many states."
            )
        solution, last = self._filter_stays(before, stays) if stays else self._filter(before, shape)
        total, probs = self.per_sequence(solution), self.per_step(solution.per_step[0])
        total = total if previous is None else previous.log_likelihood + total
        # A transformation cannot return dates.
        clock = None if self.clock and self.traced and is_dated(self.clock.time) else self.clock
        return labelled(Filtered(probs, total, to_jax(last), _error(solution), clock), self.y.rows)

    def smooth(self, backward: bool = False, pairs: bool = False) -> Smoothed:
        if backward and self.model.stay_lengths():
            raise ValueError(
                "A semi-Markov chain's backward messages depend on the age of the stay, so there "
                "are none by state. Leave out backward=."
            )
        self._require_room(1 + backward + pairs * self.model.num_states)

        def undecided(solution: Solution) -> bool:
            return drift.undecided(solution.per_step[0], len(self.y.values))

        solution = self.run(Smoothing(bool(pairs)), undecided)
        total = self.per_sequence(solution, "its probabilities are all 0")
        probs, pair_probs = solution.per_step
        pair_probs = _without_first_steps(self.per_step(pair_probs)) if pairs else None
        messages = None
        if backward:
            messages = self.per_step(self.run(BackwardMessages(), lambda _: True).per_step)
        return labelled(
            Smoothed(self.per_step(probs), total, messages, pair_probs, _error(solution)),
            self.y.rows,
        )

    def path(self, key: PRNGKeyArray | None = None) -> Decoded:
        """The best path, or with `key` a draw from the posterior."""
        if key is None:
            solution = self.run(Viterbi())
        else:
            solution = self.run(PosteriorDraw(key), shows_drift=lambda _: True)
        total, states = self.per_sequence(solution, "its states are all -1"), solution.per_step
        if is_traced(total) or not np.isfinite(np.asarray(total)).all():
            possible = namespace(total).asarray(total).reshape(-1) > -np.inf
            states = jnp.where(for_each_step(possible, self.y.lengths, len(states)), states, -1)
        return labelled(Decoded(self.per_step(states), total, _error(solution)), self.y.rows)

    def run(
        self, algorithm: Forward, shows_drift: Callable[[Solution], bool] | None = None
    ) -> Solution:
        """The algorithm's solution in the working precision, by way of float64 if need be.

        `shows_drift` tells whether rounding would show in a solution, had it added up over time.
        """
        if self.traced or is_traced(algorithm):
            return derivatives.run(derivatives.Work(algorithm, self.model, self._traced_batch()))
        model, data, entry = self.model, self.data, self.entry
        if not precision.in_float32():
            self._check_resolution()
            return execute(algorithm, model, data, self.schedule, self.mesh, precision.cast(entry))
        # However short the pieces of a resumed sequence, a long memory carries their rounding on.
        if not (model.needs_float64(data) or (entry is not None and drift.remembers(model))):
            solution = execute(algorithm, model, data, self.schedule, self.mesh, entry)
            total = abs(float(np.asarray(solution.total)))
            if total != total and not model.allows_nan:
                model.check(data)
            drifts = shows_drift and drift.is_possible(model, self.y.max_length, solution)
            if total < _LARGEST_TOTAL and not (drifts and shows_drift and shows_drift(solution)):
                return solution
        with precision.float64():
            model, entry = precision.cast((model, entry))
            solution = execute(algorithm, model, data, self.schedule, self.mesh, entry)
        # A total beyond float32's range must not pass for an impossible sequence.
        with jax.core.eval_context():
            totals = precision.narrowed(solution[:2], tolerance=1e38)
            return Solution(*totals, *precision.narrowed(solution[2:]))

    def per_step(self, padded: AnyArray) -> PerStep:
        values = first_rows(padded, len(self.y.values), self.mesh)
        return self.y.with_values(values) if self.many or self.y.is_member else values

    def per_sequence(self, solution: Solution, if_impossible: str = "") -> Float[Array, "*B"]:
        """The log-likelihoods. It raises if one is NaN, and may warn if one is -inf."""
        result = solution.total if solution.terms is None else solution.terms
        if self.many:
            result = result if result.ndim else np.asarray(result)[None]
            result = result if len(result) == len(self.y) else trim_rows(result, len(self.y))
        if is_traced(result):
            return to_jax(result)
        totals = np.asarray(result)
        if not np.isfinite(totals).all():
            self._explain(totals, if_impossible)
        return to_jax(result)

    def _filter(self, before: AnyArray | None, shape: tuple[int, ...]) -> tuple[Solution, AnyArray]:
        """The solution, and the log filter at each sequence's last step."""
        inference, fresh = self, before is None
        if before is None:
            before = np.ones(shape, float_dtype())
        elif not self.many:
            inference = dataclasses.replace(self, entry=before)
        elif len(self.y.values):
            inference = self._with(*resume(self.model, self.data, before))
        solution = inference.run(Filtering(self.many), lambda _: fresh or self.many)
        if self.many:
            logs = first_rows(solution.per_step[1], len(self.y.values), self.mesh)
            return solution, last_rows(logs, self.y, before)
        if is_traced(self.y.lengths):
            return solution, jnp.where(self.y.lengths[0] > 0, solution.sums, before)
        return solution, solution.sums if len(self.y.values) else before

    def _filter_stays(
        self, before: AnyArray | None, stays: StayLengths
    ) -> tuple[Solution, AnyArray]:
        """The same for a semi-Markov chain, whose last filter has an axis for the ages."""
        inference, count, steps = self, len(self.y), len(self.y.values)
        filters = np.ones((count, stays.laws, self.model.num_states, 1), float_dtype())
        if before is not None:
            filters = namespace(before).reshape(before, (*filters.shape[:-1], -1))
            inference = self._with(*ongoing.go_on(self.model, self.data, filters))
        solution = inference.run(StayFiltering(), lambda _: True)
        if before is None or not inference.traced:
            # Ages that do not matter yet are kept for a while, so that later calls check them too.
            needed = 2 * solution.ages if solution.ages else min(self.y.max_length, MOST_TRACED)
            filters = ongoing.with_ages(filters, ongoing.count_ages(needed, count, stays))
        if steps:
            rows = tuple(first_rows(x, steps, self.mesh) for x in solution.per_step[1:])
            filters = precision.in_float64(ongoing.last_filters, self.model, rows, self.y, filters)
        return solution, filters if self.many else namespace(filters).squeeze(filters, 0)

    def _with(self, model: AbstractTrellis, data: Data) -> "Inference":
        return Inference(model, data, self.many, self.schedule, self.mesh)

    def _explain(self, totals: Float[np.ndarray, "*B"], if_impossible: str) -> None:
        if np.isnan(totals).any():
            if self.model.allows_nan:
                return
            self.model.check(self.data)
            raise ValueError(
                "The log-likelihood is NaN, though the data is valid: look for NaN or infinite "
                "values among the model's parameters."
            )
        message = self.model.why_impossible(self.data)
        if if_impossible:
            which = f"sequence {np.argmin(totals)}" if self.many else "the data"
            effect = f"No path exists: {which} is impossible under the model, so {if_impossible}."
            message = f"{effect} {message}".strip()
        if message:
            warn(message)

    def _traced_batch(self) -> batches.Batch:
        self._check_resolution()
        terms = self.schedule, self.mesh, "traced", self.many, self.entry
        return batches.prepare(self.model, self.data, *terms)

    def _check_resolution(self) -> None:
        for name, part in self.data.items():
            precision.check_resolution(part.values, name)

    def _require_room(self, laws: int) -> None:
        """Refuses a result of so many laws for each step, if it cannot fit."""
        steps = len(self.y.values)
        size = steps * laws * self.model.num_states * float_dtype().itemsize
        remedy = "Leave out pairs=, use viterbi, or filter in parts with previous=."
        require_memory(size / count_devices(self.mesh), f"The result for {steps:,} steps", remedy)


def _error(solution: Solution) -> Float[Array, ""]:
    return _zero(float_dtype()) if solution.seam_error is None else to_jax(solution.seam_error)


@functools.cache
def _zero(dtype: np.dtype) -> Float[Array, ""]:
    with jax.core.eval_context():
        return jax.device_put(np.zeros((), dtype))


def _without_first_steps(steps: PerStep) -> PerStep:
    """Pairs are indexed by the step that they reach, and none reaches a first step."""
    if not isinstance(steps, Sequences):
        return trim_rows(steps, len(steps), start=1)
    xp = namespace(steps.lengths)
    lengths = xp.maximum(steps.lengths - 1, 0)
    if steps.is_member:
        return jax.tree.map(lambda x: x[0], Sequences(steps.padded[None, 1:], lengths))
    skipped = xp.cumsum(steps.lengths > 0)
    if is_traced(lengths):
        skipped = jnp.repeat(skipped, lengths, total_repeat_length=len(steps.values))
    else:
        skipped = np.repeat(skipped, lengths)
    values = steps.values[xp.arange(len(skipped)) + skipped]
    return Sequences.packed(values, lengths, max(steps.max_length - 1, 0))
