"""An HMM and its data in the coordinates that a fit works in, and the way back."""

from collections.abc import Callable
from typing import Any, Self

import equinox as eqx
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Float

from jaxhmm.core.basis import Basis
from jaxhmm.core.names import holding
from jaxhmm.core.records import replace
from jaxhmm.core.sequences import Sequences
from jaxhmm.hmm.baum_welch import baseline
from jaxhmm.hmm.model import HMM
from jaxhmm.hmm.transitions import Logistic
from jaxhmm.runtime.arrays import AnyArray
from jaxhmm.runtime.devices import sample_rows, spans_processes
from jaxhmm.runtime.hardware import host_memory

Data = dict[str, Sequences]

_SAMPLE = 4096
# A baseline whose logits had to move further than this would round to zeros and ones.
_FARTHEST_BASELINE = 80
# Correlated columns are whitened if their condition is between these. Beyond, they are duplicates.
_CORRELATED, _DUPLICATED = 1e5, 1e12


class Standardisation(eqx.Module):
    """The bases that a fit works in. Calling it puts a model back in the user's terms.

    Attributes:
        y, inputs, drivers: of the data, the emission's covariates and the transition's.
        origin, columns: those of the user's transition.
    """

    y: Basis | None
    inputs: Basis | None
    drivers: Basis | None
    origin: Float[AnyArray, " F"] | None
    columns: tuple[int, ...] | None = eqx.field(static=True)

    def __call__(self, hmm: Any) -> HMM:
        if self.y is not None:
            hmm = replace(hmm, emission=hmm.emission.whitened(self.y.reversed()))
        if self.inputs is not None:
            hmm = replace(hmm, emission=hmm.emission.rebased(self.inputs.reversed()))
        if self.drivers is not None:
            moves = hmm._transition.rebased(self.drivers.reversed()).about(self.origin)
            hmm = replace(hmm, _transition=replace(moves, columns=self.columns))
        return hmm

    @property
    def log_volume(self) -> float:
        """What whitening adds to the log-density of each step."""
        return 0.0 if self.y is None else float(np.log(np.diagonal(self.y.matrix)).sum())

    def for_result(self, hmm: Any) -> Self:
        """With the transition's origin among the data, if the user's is too far from it."""
        if self.drivers is None:
            return self
        moved = np.asarray(baseline(self(hmm)).raw)
        if abs(moved - np.asarray(baseline(hmm).raw)).max() < _FARTHEST_BASELINE:
            return self
        return replace(self, origin=self.drivers.origin)

    def restore(self, hmm: HMM, start: Any, frozen: frozenset[str]) -> HMM:
        """`hmm` in the user's terms, with the `frozen` parameters exactly as in `start`."""
        restored: Any = self(hmm)
        if self.drivers is not None:
            moves = replace(start._transition, _origin=restored._transition._origin)
            start = replace(start, _transition=moves)
        return holding(frozen, start, restored)


def standardise(hmm: HMM, data: Data, frozen: frozenset[str]) -> tuple[Standardisation, HMM, Data]:
    """The model and the data with centred and orthogonal columns, wherever they need that."""
    moves = hmm._transition
    # Data that may not fit in memory is not copied.
    if 32 * sum(part.values.size for part in data.values()) > host_memory():
        return Standardisation(None, None, None, None, None), hmm, data
    origin, columns = (moves.origin, moves.columns) if isinstance(moves, Logistic) else (None, None)
    if hmm.scores.varies and "inputs" in data:
        data = data | {"drivers": data["inputs"]}
    inputs, hmm, data = _for_emission(hmm, data, frozen)
    drivers, hmm, data = _for_transition(hmm, data, frozen)
    y, hmm, data = _for_observations(hmm, data)
    if "drivers" in data and data["drivers"] is data["inputs"]:
        del data["drivers"]
    return Standardisation(y, inputs, drivers, origin, columns), hmm, data


def composed(first: Callable, second: Callable) -> Callable:
    """One function after another, as a pytree, so that their arrays compile nothing new."""
    return Partial(_one_then_other, first, second)


def _one_then_other(first: Callable, second: Callable, model: Any) -> Any:
    return second(first(model))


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


def _for_transition(hmm: HMM, data: Data, frozen: frozenset[str]) -> tuple[Basis | None, HMM, Data]:
    moves = hmm._transition
    if not isinstance(moves, Logistic):
        return None, hmm, data
    values = data["drivers"].values
    sample = moves.select(sample_rows(values, _SAMPLE).T).T
    origin = np.zeros(sample.shape[1]) if moves.origin is None else np.asarray(moves.origin)
    basis = Basis.of(sample, origin if "transition.baseline" in frozen else None)
    if basis is None:
        return None, hmm, data
    values = basis.apply(
        moves.select((values if spans_processes(values) else np.asarray(values)).T).T
    )
    hmm = replace(hmm, _transition=replace(moves.rebased(basis), columns=None))
    return basis, hmm, data | {"drivers": data["drivers"].with_values(values)}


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
