"""Users' data, checked against an HMM."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
from jax.sharding import Mesh
from jaxtyping import Float

from jaxhmm.core.checks import finite_array
from jaxhmm.core.containers import as_array
from jaxhmm.core.frames import ColumnNames
from jaxhmm.core.reader import Data, as_matrix, as_rows, read_aligned
from jaxhmm.core.sequences import Sequences, require_entries
from jaxhmm.core.types import Numbers, Series
from jaxhmm.hmm.logits import AbstractLogits
from jaxhmm.runtime import precision
from jaxhmm.runtime.arrays import AnyArray, is_traced
from jaxhmm.runtime.devices import spans_processes
from jaxhmm.trellis.inference import Inference
from jaxhmm.trellis.schedules import Schedule

if TYPE_CHECKING:
    from jaxhmm.hmm.model import HMM


def infer(
    hmm: HMM,
    y: Series,
    inputs: Series | None = None,
    labels: Series | None = None,
    schedule: Schedule = None,
    mesh: Mesh | None = None,
    resumed: bool = False,
) -> Inference:
    hmm = precision.cast(hmm)
    return Inference(hmm._potentials, *read_data(hmm, y, inputs, labels, resumed), schedule, mesh)


def read_data(
    hmm: HMM, y: Series, inputs: Series | None, labels: Series | None, resumed: bool = False
) -> tuple[Data, bool]:
    """The rows that `hmm` reads, and whether there are many sequences.

    If y is `resumed`, a transition leads into its first step too.
    """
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
    return data | hmm._transition._step_data(data["y"]), many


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
        columns = part.columns if isinstance(part, AbstractLogits) else None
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
