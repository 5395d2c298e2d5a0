"""An HMM and its data in the coordinates that a fit works in, and the way back."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jax.tree_util import Partial
from jaxtyping import PyTree

from jaxhmm.core.basis import Basis
from jaxhmm.core.names import within
from jaxhmm.core.reader import Data
from jaxhmm.core.records import replace
from jaxhmm.core.sequences import Sequences
from jaxhmm.hmm.model import HMM
from jaxhmm.runtime.devices import sample_rows, spans_processes
from jaxhmm.runtime.hardware import host_memory

_SAMPLE = 4096
# Correlated columns are whitened if their condition is between these. Beyond, they are duplicates.
_CORRELATED, _DUPLICATED = 1e5, 1e12


class Standardisation(NamedTuple):
    """The bases that a fit works in.

    Attributes:
        y, inputs: of the data and of the emission's covariates.
        initial, transition: given the fitted part, its way back to the user's covariates.
    """

    y: Basis | None = None
    inputs: Basis | None = None
    initial: Callable | None = None
    transition: Callable | None = None

    @property
    def log_volume(self) -> float:
        """What whitening adds to the log-density of each step."""
        return 0.0 if self.y is None else float(np.log(np.diagonal(self.y.matrix)).sum())

    def way_back(self, hmm: HMM) -> Callable[[HMM], HMM]:
        """A pytree that puts models near `hmm` in the user's terms."""
        ways = {"_initial": self.initial, "_transition": self.transition}
        parts = {field: way(getattr(hmm, field)) for field, way in ways.items() if way}
        return Partial(_restored, self.y, self.inputs, parts)


def standardise(
    hmm: HMM, data: Data, held: frozenset[str], singles: bool
) -> tuple[Standardisation, HMM, Data]:
    """The model and the data with centred and orthogonal columns, wherever they need that.

    Parameters that are `held` or tied keep their meaning, and with `singles` so does each entry.
    """
    # Data that may not fit in memory is not copied.
    if 32 * sum(part.values.size for part in data.values()) > host_memory():
        return Standardisation(), hmm, data
    ways, given = {}, data.get("inputs")
    inputs, hmm, data = _for_emission(hmm, data, held, singles)
    readers = {"initial": "start_inputs"} if hmm._initial._reads_inputs else {}
    readers |= {"transition": "drivers"} if hmm._transition._input_name == "inputs" else {}
    for name, key in readers.items():
        assert given is not None
        # The initial law reads only first steps.
        rows = given if name == "transition" else _first_rows(given)
        if better := getattr(hmm, f"_{name}")._standardised(
            rows.values, within(held, name), singles
        ):
            part, values, ways[name] = better
            hmm, rows = replace(hmm, **{f"_{name}": part}), given.with_values(values)
        data = data if rows is data["inputs"] else data | {key: rows}
    y, hmm, data = (None, hmm, data) if singles else _for_observations(hmm, data)
    return Standardisation(y, inputs, **ways), hmm, data


def _first_rows(inputs: Sequences) -> Sequences:
    """Each sequence's first row, at each of its steps."""
    if spans_processes(inputs.values):
        return inputs
    lengths = np.asarray(inputs.lengths)
    return inputs.with_values(
        np.asarray(inputs.values)[np.repeat(np.cumsum(lengths) - lengths, lengths)]
    )


def composed(first: Callable, second: Callable) -> Callable:
    """One function after another, as a pytree, so that their arrays compile nothing new."""
    return Partial(_one_then_other, first, second)


def _one_then_other(first: Callable, second: Callable, model: PyTree) -> PyTree:
    return second(first(model))


def _restored(y: Basis | None, inputs: Basis | None, parts: dict[str, Callable], hmm: HMM) -> HMM:
    if y is not None:
        hmm = replace(hmm, emission=hmm.emission.whitened(y.reversed()))
    if inputs is not None:
        hmm = replace(hmm, emission=hmm.emission.rebased(inputs.reversed()))
    return replace(hmm, **{field: way(getattr(hmm, field)) for field, way in parts.items()})


def _for_emission(
    hmm: HMM, data: Data, frozen: frozenset[str], diagonal: bool
) -> tuple[Basis | None, HMM, Data]:
    # A GLM's baseline that is held must stay where its origin is.
    if "inputs" not in data or not hmm.emission.reads_inputs or any(".base." in x for x in frozen):
        return None, hmm, data
    inputs, y = data["inputs"], data["y"].values
    sample = sample_rows(inputs.values, _SAMPLE)[~np.isnan(sample_rows(y, _SAMPLE)).all(1)]
    # A frozen intercept is the mean where the covariates are zero, so zero must stay.
    held = any(name.endswith("intercept") for name in frozen)
    basis = Basis.of(sample, np.zeros(sample.shape[1]) if held else None, diagonal)
    if basis is None or (emission := hmm.emission.rebased(basis)) is None:
        return None, hmm, data
    values = basis.apply(inputs.values)
    if isinstance(values, np.ndarray):
        # Rows that nothing reads, such as those before an autoregression begins, may lie anywhere.
        values[np.isnan(y).all(1)] = 0
    return basis, replace(hmm, emission=emission), data | {"inputs": inputs.with_values(values)}


def _for_observations(hmm: HMM, data: Data) -> tuple[Basis | None, HMM, Data]:
    y = data["y"].values
    sample = sample_rows(y, _SAMPLE)
    sample = sample[np.isfinite(sample).all(1)]
    if not 1 < y.shape[1] <= min(len(sample), 256) or not np.ptp(sample, 0).all():
        return None, hmm, data
    strong = _CORRELATED < np.linalg.cond(np.corrcoef(sample.T)) < _DUPLICATED
    basis = Basis.of(sample) if strong and not spans_processes(y) else None
    if basis is None or (emission := hmm.emission.whitened(basis)) is None:
        return None, hmm, data
    # Whitening would spread a gap to the other columns of its step.
    missing = ~np.isfinite(y)
    if np.any(missing.any(1) != np.isnan(y).all(1)):
        return None, hmm, data
    return (
        basis,
        replace(hmm, emission=emission),
        data | {"y": data["y"].with_values(basis.apply(y))},
    )
