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
from jaxhmm.hmm.model import HMM
from jaxhmm.hmm.transitions.base import AbstractTransition, Restore
from jaxhmm.runtime.devices import sample_rows, spans_processes
from jaxhmm.runtime.hardware import host_memory

_SAMPLE = 4096
# Correlated columns are whitened if their condition is between these. Beyond, they are duplicates.
_CORRELATED, _DUPLICATED = 1e5, 1e12


class Standardisation(NamedTuple):
    """The bases that a fit works in.

    Attributes:
        y, inputs: of the data and of the emission's covariates.
        transition: given the fitted transition, its way back to the user's covariates.
    """

    y: Basis | None = None
    inputs: Basis | None = None
    transition: Callable[[AbstractTransition], Restore] | None = None

    @property
    def log_volume(self) -> float:
        """What whitening adds to the log-density of each step."""
        return 0.0 if self.y is None else float(np.log(np.diagonal(self.y.matrix)).sum())

    def way_back(self, hmm: HMM) -> Callable[[HMM], HMM]:
        """A pytree that puts models near `hmm` in the user's terms."""
        restore = self.transition and self.transition(hmm._transition)
        return Partial(_restored, self.y, self.inputs, restore)


def standardise(hmm: HMM, data: Data, frozen: frozenset[str]) -> tuple[Standardisation, HMM, Data]:
    """The model and the data with centred and orthogonal columns, wherever they need that."""
    # Data that may not fit in memory is not copied.
    if 32 * sum(part.values.size for part in data.values()) > host_memory():
        return Standardisation(), hmm, data
    way_back, given = None, data.get("inputs")
    inputs, hmm, data = _for_emission(hmm, data, frozen)
    if given is not None and hmm._transition._input_name == "inputs":
        if better := hmm._transition._standardised(given.values, within(frozen, "transition")):
            transition, rows, way_back = better
            hmm, given = replace(hmm, _transition=transition), given.with_values(rows)
        data = data if given is data["inputs"] else data | {"drivers": given}
    y, hmm, data = _for_observations(hmm, data)
    return Standardisation(y, inputs, way_back), hmm, data


def composed(first: Callable, second: Callable) -> Callable:
    """One function after another, as a pytree, so that their arrays compile nothing new."""
    return Partial(_one_then_other, first, second)


def _one_then_other(first: Callable, second: Callable, model: PyTree) -> PyTree:
    return second(first(model))


def _restored(y: Basis | None, inputs: Basis | None, transition: Restore | None, hmm: HMM) -> HMM:
    if y is not None:
        hmm = replace(hmm, emission=hmm.emission.whitened(y.reversed()))
    if inputs is not None:
        hmm = replace(hmm, emission=hmm.emission.rebased(inputs.reversed()))
    return hmm if transition is None else replace(hmm, _transition=transition(hmm._transition))


def _for_emission(hmm: HMM, data: Data, frozen: frozenset[str]) -> tuple[Basis | None, HMM, Data]:
    if "inputs" not in data or not hmm.emission.reads_inputs:
        return None, hmm, data
    inputs, y = data["inputs"], data["y"].values
    sample = sample_rows(inputs.values, _SAMPLE)[~np.isnan(sample_rows(y, _SAMPLE)).all(1)]
    # A frozen intercept is the mean where the covariates are zero, so zero must stay.
    held = any(name.endswith("intercept") for name in frozen)
    basis = Basis.of(sample, np.zeros(sample.shape[1]) if held else None)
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
