"""An HMM and its data, in the form that the trellis reads."""

from typing import Any

import jax.core
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Float

from jaxhmm.core.logspace import safe_log
from jaxhmm.core.parameters import Probabilities
from jaxhmm.core.records import record
from jaxhmm.core.sequences import Sequences, read_sequences, require_entries, require_same_order
from jaxhmm.emissions import AbstractEmission
from jaxhmm.hmm.transitions import AbstractTransition
from jaxhmm.runtime import precision
from jaxhmm.runtime.arrays import is_traced
from jaxhmm.runtime.devices import spans_processes
from jaxhmm.trellis import drift
from jaxhmm.trellis.inference import Inference
from jaxhmm.trellis.problem import (
    AbstractScores,
    Columns,
    as_matrix,
    moves_by_step,
)
from jaxhmm.trellis.schedules import Schedule
from jaxhmm.trellis.streaming import Stream


@record
class Scores(AbstractScores):
    """The parts of an HMM. Without `transition`, each step's matrix comes with the data."""

    initial: Probabilities
    transition: Probabilities | AbstractTransition | None
    emission: AbstractEmission

    @property
    def log_initial(self) -> Float[Array, " K"]:
        return self.initial.log_value

    @property
    def num_states(self) -> int:
        return self.initial.raw.shape[-1]

    @property
    def varies(self) -> bool:
        return not isinstance(self.transition, Probabilities)

    @property
    def support(self) -> np.ndarray | None:
        moves = self.transition
        if not isinstance(moves, Probabilities) or moves.zeros is None:
            return None
        return moves.support

    def log_transition(self, columns: Columns) -> Float[Array, "K K *T"]:
        if self.transition is None:
            return safe_log(columns["moves"].reshape(self.num_states, self.num_states, -1))
        if isinstance(self.transition, Probabilities):
            return self.transition.log_value
        return self.transition.log_matrices(drivers(columns))

    def log_likelihoods(self, columns: Columns) -> Float[Array, "K T"]:
        scores = self.emission.log_density(columns["y"], columns.get("inputs"))
        # The user's family may insist on float32, even where the call has turned to float64.
        scores = scores.astype(columns["y"].dtype)
        if "labels" not in columns:
            return scores
        labels = columns["labels"]
        matches = labels == jnp.arange(self.num_states)[:, None]
        unknown = jnp.isnan(labels) | (labels == -1)
        excluded = jnp.where(jnp.any(matches, 0, keepdims=True), -jnp.inf, jnp.nan)
        return scores + jnp.where(matches | unknown, 0, excluded)


def drivers(data: dict[str, Any]) -> Any:
    """The transition's covariates. A fit may give it other coordinates than the emission."""
    return data.get("drivers", data.get("inputs"))


def condition(hmm: Any, data: dict[str, Sequences]) -> float:
    """The condition number of a known model on its data, as `runtime.precision` defines it."""
    rows, moves = {name: part.values for name, part in data.items()}, hmm._transition
    worst = hmm.emission.condition(rows["y"], rows.get("inputs"))
    if isinstance(moves, AbstractTransition):
        return max(worst, moves.condition(drivers(rows)))
    return worst


def infer(
    hmm: Any,
    y: Any,
    inputs: Any = None,
    labels: Any = None,
    schedule: Schedule = None,
    mesh: Mesh | None = None,
    resumed: bool = False,
) -> Inference:
    hmm = precision.cast(hmm)
    data, many = read_data(hmm, y, inputs, labels, resumed)
    return Inference(
        Stream(hmm.scores, data, schedule, mesh),
        many,
        diagnose=lambda: check_data(hmm, data),
        needs_float64=lambda: needs_float64(hmm, data),
        explain=lambda: _why_impossible(hmm, data),
    )


def needs_float64(hmm: Any, data: dict[str, Sequences]) -> bool:
    if precision.has_float64(hmm) or condition(hmm, data) > precision.WELL_CONDITIONED:
        return True
    moves, steps = hmm._transition, data["y"].max_length
    return (
        isinstance(moves, Probabilities)
        and steps > drift.SHORT
        and drift.too_sticky(moves.exact, steps)
    )


def read_data(
    hmm: Any, y: Any, inputs: Any, labels: Any, resumed: bool = False
) -> tuple[dict[str, Sequences], bool]:
    """The aligned sequences that `hmm` reads, a row for each step, and whether there are many.

    If y is `resumed`, a move leads into its first step too.
    """
    observed, many = read_sequences(y)
    shape, expected = observed.values.shape[1:], hmm.emission.event_shape
    if len(observed.values) == 0:
        observed = observed.with_values(np.zeros((0, *expected)))
    elif shape != expected and {shape, expected} != {(), (1,)}:
        raise ValueError(
            f"y has steps of shape {shape}, but the emission's have shape {expected}. An array is "
            "one sequence, with time first; pass many as a list, or as Sequences(padded)."
        )
    data = {"y": observed}
    for name, given in (("inputs", inputs), ("labels", labels)):
        if given is not None:
            require_same_order(y, given, name)
            data[name] = _aligned(read_sequences(given, name)[0], observed, name)
    data = {name: part.with_values(as_matrix(part.values)) for name, part in data.items()}
    if labels is not None and data["labels"].values.shape[1] != 1:
        raise ValueError("labels must hold one state for each step, with -1 or NaN if unknown.")
    moves = hmm._transition
    if inputs is None and isinstance(moves, AbstractTransition):
        raise ValueError("The transition depends on covariates, so inputs= is needed.")
    if inputs is not None and not is_traced(data["inputs"]):
        data["inputs"] = _finite_inputs(hmm, data["inputs"], data["y"], resumed)
    if isinstance(moves, Probabilities) and moves.raw.ndim == 3:
        data["moves"] = moves_by_step(hmm.transition, observed)
    return data, many


def check_data(hmm: Any, data: dict[str, Sequences]) -> None:
    """Raises `ValueError` for the first invalid observation or label."""
    hmm.emission.check(data["y"], "y")
    if "labels" in data:
        labels = np.asarray(data["labels"].values)
        valid = np.isin(labels, np.arange(-1, hmm.num_states)) | np.isnan(labels)
        rule = f"a label must be a state from 0 to {hmm.num_states - 1}, or -1 or NaN if unknown"
        require_entries(valid, data["labels"], "labels", rule)


def _why_impossible(hmm: Any, data: dict[str, Sequences]) -> str:
    if spans_processes(data["y"].values):
        return ""
    with jax.core.eval_context():
        return hmm.emission.why_impossible(data["y"], data.get("inputs"))


def _finite_inputs(hmm: Any, inputs: Sequences, y: Sequences, resumed: bool) -> Sequences:
    """`inputs`, with real values in gaps that play no part, as in a difference's first row."""
    if spans_processes(inputs.values) or inputs.values.size == 0:
        return inputs
    # The extremes show any NaN or infinity, with no array as large as the data.
    values = np.asarray(inputs.values)
    if np.isfinite([values.min(), values.max()]).all():
        return inputs
    read = np.full(len(values), isinstance(hmm._transition, AbstractTransition))
    if not (resumed or is_traced(y)):
        lengths = np.asarray(y.lengths)
        read[(np.cumsum(lengths) - lengths)[lengths > 0]] = False
    if hmm.emission.reads_inputs:
        read |= True if is_traced(y) else ~np.isnan(y.values).all(1)
    finite = np.isfinite(values)
    rule = "it must be finite at a step that depends on it; fill the gap"
    require_entries(finite | ~read[:, None], inputs, "inputs", rule)
    stand_in = np.nan_to_num(
        values[finite.argmax(0), np.arange(values.shape[1])], posinf=0, neginf=0
    )
    return inputs.with_values(np.where(finite, values, stand_in[None]))


def _aligned(data: Sequences, y: Sequences, name: str) -> Sequences:
    if len(data) != len(y):
        raise ValueError(f"{name} has {len(data)} sequences, but y has {len(y)}.")
    if not is_traced(data.lengths, y.lengths):
        differs = np.flatnonzero(np.asarray(data.lengths) != np.asarray(y.lengths))
        if len(differs):
            index = differs[0]
            raise ValueError(
                f"{name} has {data.lengths[index]} steps in sequence {index}, but y has "
                f"{y.lengths[index]}."
            )
    if len(data.values) != len(y.values):
        raise ValueError(f"{name} holds {len(data.values)} steps, but y holds {len(y.values)}.")
    return data
