"""What the user should know of a fitted HMM before trusting it."""

import reprlib

import numpy as np

from jaxhmm.core.names import leaf_names, parameters
from jaxhmm.core.parameters import Probabilities
from jaxhmm.emissions.parameters import FAR, Chance, NonNegative
from jaxhmm.hmm.baum_welch import EMState
from jaxhmm.hmm.model import HMM

# A state with fewer expected visits or departures than this has none.
NEVER = 1e-3


def troubled_states(state: EMState, hmm: HMM, frozen: frozenset[str]) -> list[str]:
    """Notes on the states that are empty, never left, or collapsed."""
    empty = state.visits < NEVER
    unknown = (state.departures < NEVER) & ~empty & ("transition" not in frozen)
    unknown &= hmm._transition._free_rows()
    troubles = {
        "explain none of the data, so their parameters are not estimates. Try fewer states, or "
        "another start": empty,
        "are never left in the data, so their rows of the transition are not estimates": unknown
        & (len(empty) > 1),
        "have collapsed onto repeated values or a degenerate direction, where the likelihood is "
        "unbounded, and their spread is held at a floor. Mark stuck readings as NaN, drop "
        "duplicated columns, use fewer states, or pass prior=": state.collapsed & ~empty,
    }
    return [
        f"The states {np.flatnonzero(states).tolist()} {trouble}."
        for trouble, states in troubles.items()
        if states.any()
    ]


def unseen_outcomes(start: HMM, fitted: HMM) -> list[str]:
    """Notes on the outcomes that the fit has made impossible in every state."""
    bounded = Probabilities, NonNegative, Chance

    def impossible(hmm: HMM) -> list[np.ndarray]:
        parts = [part for _, part in parameters(hmm.emission)]
        logs = [part.raw if isinstance(part, bounded) else np.zeros(1) for part in parts]
        return [(np.max(x, 0) < -FAR / 2) | (np.min(x, 0) > FAR / 2) for x in map(np.asarray, logs)]

    notes = []
    for name, old, new in zip(
        leaf_names(fitted.emission), impossible(start), impossible(fitted), strict=True
    ):
        if np.any(new & ~old):
            indices = reprlib.repr(np.flatnonzero(new & ~old).tolist())
            place = f", at index {indices} of its last axis"
            notes.append(
                f"The data never shows an outcome that emission.{name} allowed{place * new.ndim}. "
                "New data that does will have log-likelihood -inf; pass prior= to keep it finite. "
                "Symbols are numbered from 0, as by jaxhmm.Labels."
            )
    return notes
