"""An HMM's covariates in the coordinates that a fit works in, and the way back."""

from collections.abc import Callable
from typing import Any, Self

import equinox as eqx
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Float

from jaxhmm.core.basis import Basis
from jaxhmm.core.devices import host_memory, sample_rows, spans_processes
from jaxhmm.core.names import holding
from jaxhmm.core.sequences import Sequences
from jaxhmm.emissions.base import replace
from jaxhmm.hmm.model import HMM
from jaxhmm.hmm.transitions import Logistic

_SAMPLE = 4096
# A baseline whose logits had to move further than this would round to zeros and ones.
_FARTHEST_BASELINE = 80


class Covariates(eqx.Module):
    """The bases of the emission and the transition. Calling it puts a model in the user's terms.

    Attributes:
        origin, columns: those of the user's transition.
    """

    emission: Basis | None
    transition: Basis | None
    origin: Float[np.ndarray, " F"] | None
    columns: tuple[int, ...] | None = eqx.field(static=True)

    def __call__(self, hmm: Any) -> HMM:
        if self.emission is not None:
            hmm = replace(hmm, emission=hmm.emission.rebased(self.emission.reversed()))
        if self.transition is not None:
            moves = hmm._transition.rebased(self.transition.reversed()).about(self.origin)
            hmm = replace(hmm, _transition=replace(moves, columns=self.columns))
        return hmm

    def for_result(self, hmm: Any) -> Self:
        """With the transition's origin among the data, if the user's is too far from it."""
        if self.transition is None:
            return self
        moved = np.asarray(self(hmm)._transition._baseline.raw)
        if abs(moved - np.asarray(hmm._transition._baseline.raw)).max() < _FARTHEST_BASELINE:
            return self
        return replace(self, origin=self.transition.origin)

    def restore(self, hmm: HMM, start: Any, frozen: frozenset[str]) -> HMM:
        """`hmm` in the user's terms, with the `frozen` parameters exactly as in `start`."""
        restored: Any = self(hmm)
        if self.transition is not None:
            moves = replace(start._transition, _origin=restored._transition._origin)
            start = replace(start, _transition=moves)
        return holding(frozen, start, restored)


def composed(first: Callable, second: Callable) -> Callable:
    """One function after another, as a pytree, so that their arrays compile nothing new."""
    return Partial(_one_then_other, first, second)


def _one_then_other(first: Callable, second: Callable, model: Any) -> Any:
    return second(first(model))


def standardise(
    hmm: HMM, data: dict[str, Sequences], frozen: frozenset[str]
) -> tuple[Covariates, HMM, dict[str, Sequences]]:
    """The model and the data with centred and orthogonal covariates, where they need that."""
    inputs, moves = data.get("inputs"), hmm._transition
    # Data that may not fit in memory is not copied.
    if inputs is None or 32 * inputs.values.size > host_memory():
        return Covariates(None, None, None, None), hmm, data
    sample, new, own = sample_rows(inputs.values, _SAMPLE), dict(data), None
    if hmm.emission.reads_inputs:
        # A frozen intercept is the mean where the covariates are zero, so zero must stay.
        held = any(name.endswith("intercept") for name in frozen)
        seen = ~np.isnan(sample_rows(data["y"].values, _SAMPLE)).all(1)
        basis = Basis.of(sample[seen], np.zeros(sample.shape[1]) if held else None)
        if basis and (emission := hmm.emission.rebased(basis)):
            own, hmm, values = (
                basis,
                replace(hmm, emission=emission),
                basis.covariates(inputs.values),
            )
            if not spans_processes(values):
                values[np.isnan(data["y"].values).all(1)] = 0  # pyright: ignore[reportIndexIssue]
            new |= {"inputs": inputs.with_values(values), "drivers": inputs}
    if not isinstance(moves, Logistic):
        if not hmm.scores.varies:
            new.pop("drivers", None)
        return Covariates(own, None, None, None), hmm, new
    sample, origin = (
        moves.select(sample.T).T,
        None if moves.origin is None else np.asarray(moves.origin),
    )
    held = "transition.baseline" in frozen
    basis = Basis.of(sample, (0 * sample[0] if origin is None else origin) if held else None)
    if basis:
        hmm = replace(hmm, _transition=replace(moves.rebased(basis), columns=None))
        values = inputs.values if spans_processes(inputs.values) else np.asarray(inputs.values)
        new["drivers"] = inputs.with_values(basis.covariates(moves.select(values.T).T))
        if not hmm.emission.reads_inputs:
            del new["inputs"]
    return Covariates(own, basis, origin, moves.columns), hmm, new
