"""Users' data, checked against an HMM."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from jax.sharding import Mesh
from jaxtyping import Float

from jaxhmm.core.checks import finite_array
from jaxhmm.core.containers import as_array, require_same_order
from jaxhmm.core.frames import ColumnNames
from jaxhmm.core.reader import Data, aligned, as_matrix, as_rows, read_aligned
from jaxhmm.core.sequences import Sequences, require_entries
from jaxhmm.core.times import read_times
from jaxhmm.core.types import Numbers, Series
from jaxhmm.hmm.gaps import read_gaps
from jaxhmm.hmm.logits import AbstractLogLinear
from jaxhmm.hmm.transitions import ContinuousTime
from jaxhmm.runtime import precision
from jaxhmm.runtime.arrays import AnyArray, is_traced
from jaxhmm.runtime.devices import spans_processes
from jaxhmm.trellis.inference import Inference
from jaxhmm.trellis.results import Clock
from jaxhmm.trellis.schedules import Schedule

if TYPE_CHECKING:
    from jaxhmm.hmm.model import HMM


class Given(NamedTuple):
    """What users pass with each step of y."""

    inputs: Series | None = None
    labels: Series | None = None
    times: Series | None = None


def infer(
    hmm: HMM,
    y: Series,
    given: Given,
    schedule: Schedule = None,
    mesh: Mesh | None = None,
    resumed: bool = False,
    clock: Clock | None = None,
) -> Inference:
    hmm = precision.cast(hmm)
    data, many, clock = read_data(hmm, y, given, resumed, clock)
    return Inference(hmm._potentials, data, many, schedule, mesh, clock=clock)


def read_data(
    hmm: HMM, y: Series, given: Given, resumed: bool = False, clock: Clock | None = None
) -> tuple[Data, bool, Clock | None]:
    """The rows that `hmm` reads, whether there are many sequences, and where their time stands.

    If y is `resumed`, a transition leads into its first step too, from the time of the `clock`.
    """
    inputs, labels, times = given
    data, many = read_aligned(y, inputs=inputs, labels=labels)
    if hmm.names is not None:
        hmm.names.check(ColumnNames.of(y, inputs))
    shape, expected = data["y"].values.shape[1:], hmm.emission.event_shape
    if len(data["y"].values) == 0:
        data["y"] = data["y"].with_values(np.zeros((0, *expected)))
    elif shape != expected and {shape, expected} != {(), (1,)}:
        raise ValueError(
            f"y has steps of shape {shape}, but the emission's have shape {expected}. An array is "
            "one sequence, with time first; pass many as a list, or as Sequences(padded)."
        )
    data = as_rows(data)
    if labels is not None and data["labels"].values.shape[1] != 1:
        raise ValueError("labels must hold one state for each step, with -1 or NaN if unknown.")
    require_inputs(hmm, inputs)
    if inputs is not None and not is_traced(data["inputs"]):
        data["inputs"] = _finite_inputs(hmm, data["inputs"], data["y"], resumed)
    if timed := require_times(hmm, times):
        assert times is not None
        if resumed and clock is None:
            raise ValueError("previous has no times: give a result of a model in continuous time.")
        require_same_order(y, times, "times")
        instants = aligned(read_times(times), data["y"], "times")
        data["gaps"], clock = read_gaps(timed, instants, data, clock)
    return data | hmm._transition._step_data(data["y"]), many, clock


def require_times(hmm: HMM, times: Series | None) -> ContinuousTime | None:
    """The transition, if it is in continuous time."""
    timed = hmm._transition._timed
    if timed is not None and times is None:
        raise ValueError("The transition is in continuous time, so times= is needed.")
    if timed is None and times is not None:
        raise ValueError(
            "times is given, but the transition takes equal steps. Use transitions.ContinuousTime, "
            "or leave out times=."
        )
    return timed


def require_inputs(hmm: HMM, inputs: Series | None) -> None:
    if inputs is None and hmm._transition._input_name == "inputs":
        raise ValueError("The transition depends on covariates, so inputs= is needed.")
    if inputs is None and hmm._initial._reads_inputs:
        raise ValueError("The initial law depends on covariates, so inputs= is needed.")


def read_inputs(inputs: Numbers, num_steps: int, name: str) -> Float[AnyArray, "T F"]:
    """Covariates for `num_steps` steps of one sequence that has no observations."""
    values = finite_array(as_array(inputs, name), name)
    if values.shape[:1] != (num_steps,):
        raise ValueError(f"{name} has shape {values.shape}, but {num_steps} rows are needed.")
    return as_matrix(values)


def read_instants(times: Numbers, num_steps: int | None, name: str) -> Sequences:
    """The times of one sequence that has no observations."""
    instants = read_times(times, name)
    if len(instants) != 1 or num_steps not in (None, len(instants.values)):
        raise ValueError(
            f"{name} holds {len(instants)} sequences of {len(instants.values)} steps in all, but "
            f"it must be one of {num_steps or 'any number'}."
        )
    return instants


def _finite_inputs(hmm: HMM, inputs: Sequences, y: Sequences, resumed: bool) -> Sequences:
    """`inputs`, with real values in gaps that play no part, as in a difference's first row."""
    if spans_processes(inputs.values) or inputs.values.size == 0:
        return inputs
    # The extremes show any NaN or infinity, with no array as large as the data.
    values = np.asarray(inputs.values)
    if np.isfinite([values.min(), values.max()]).all():
        return inputs
    read, first = np.zeros(values.shape, bool), np.zeros(len(values), bool)
    if not is_traced(y):
        lengths = np.asarray(y.lengths)
        first[(np.cumsum(lengths) - lengths)[lengths > 0]] = True

    def mark(rows: np.ndarray | np.bool_ | bool, part: object) -> None:
        columns = part.columns if isinstance(part, AbstractLogLinear) else None
        read[:, slice(None) if columns is None else list(columns)] |= np.reshape(rows, (-1, 1))

    if hmm._transition._input_name == "inputs":
        # A stationary start reads the matrix that leads into the first step.
        unread = not resumed and (hmm._initial._reads_inputs or not hmm._initial._varies)
        mark(~(first & unread), hmm._transition)
    if hmm._initial._reads_inputs:
        mark(first | is_traced(y), hmm._initial)
    if hmm.emission.reads_inputs:
        mark(True if is_traced(y) else ~np.isnan(y.values).all(1), hmm.emission)
    finite = np.isfinite(values)
    rule = "it must be finite at a step that depends on it; fill the gap"
    require_entries(finite | ~read, inputs, "inputs", rule)
    stand_in = np.nan_to_num(
        values[finite.argmax(0), np.arange(values.shape[1])], posinf=0, neginf=0
    )
    return inputs.with_values(np.where(finite, values, stand_in[None]))
