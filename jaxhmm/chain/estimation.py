"""Estimates of a chain and their errors.

A chain is one array of K + 1 laws here: the rows of the transition matrix, then the initial law.
"""

import numbers
from typing import NamedTuple

import numpy as np
from jaxtyping import Array, Bool, Float

from jaxhmm.chain.likelihood import expected_counts, has_gaps, read_states
from jaxhmm.core.checks import finite_array, require
from jaxhmm.core.notices import warn
from jaxhmm.core.sequences import Sequences
from jaxhmm.core.types import Numbers, Series
from jaxhmm.runtime.arrays import AnyArray, is_traced, namespace, to_device

# The transition matrix is dense: this many states take 2 GB for each copy of it.
_MOST_STATES = 2**14
# With gaps, standard errors take a pass over the data for each estimate.
_MOST_ESTIMATES = 2500
_MAX_EM_STEPS = 5000
_EM_TOLERANCE = 1e-10  # The gain of a step, in nats for each thousand steps of data.
# EM only approaches the boundary. An estimate with fewer expected moves than this is on it.
_NO_MOVES = 1e-3


class StandardErrors(NamedTuple):
    """The standard errors of a chain's estimates, with NaN for those on the boundary."""

    initial: Float[Array, " K"]
    transition: Float[Array, "K K"]


def estimate(
    sequences: Series, size: int | None, pseudo_counts: Numbers
) -> Float[AnyArray, "K+1 K"]:
    """The laws that maximise the likelihood of the data and the pseudo-counts."""
    if size is not None and not (isinstance(size, numbers.Integral) and 0 < size <= _MOST_STATES):
        raise ValueError(f"num_states is {size!r}, but it must be from 1 to {_MOST_STATES}.")
    data, _ = read_states(sequences, size or _MOST_STATES, "sequences")
    if is_traced(data, pseudo_counts):
        if size is None or has_gaps(data):
            raise ValueError("Under jit, vmap or grad, give num_states and integer sequences.")
    elif not len(data.values) or (has_gaps(data) and np.isnan(data.values).all()):
        raise ValueError("sequences holds no observed state, so there is nothing to fit.")
    size = size or int(np.nanmax(data.values)) + 1
    prior = _prior(pseudo_counts, size)
    if has_gaps(data):
        counts = _counts_by_em(data, prior)
    else:
        counts = expected_counts(np.ones(prior.shape), data) + prior
    if not is_traced(counts) and (unknown := np.flatnonzero(counts.sum(1) == 0).tolist()):
        warn(
            f"The data has no move out of the states {unknown}, so they stay put in the fitted "
            "chain. Pass pseudo_counts to give them moves. States are numbered from 0."
        )
    return _normalise(counts)


def standard_errors(laws: Float[np.ndarray, "K+1 K"], data: Sequences) -> StandardErrors:
    """Standard errors from the observed information."""
    laws = np.asarray(_normalise(laws.astype(np.float64)))
    counts = np.asarray(expected_counts(laws, data))
    if has_gaps(data):
        inside = counts > _NO_MOVES
        inside &= inside.sum(1, keepdims=True) > 1
        variance = _variance_with_gaps(laws, data, inside)
    else:
        visits = counts.sum(1, keepdims=True)
        inside = (laws > 0) & (laws < 1) & (visits > 0)
        variance = laws * (1 - laws) / np.maximum(visits, 1)
    errors = np.sqrt(np.where(inside & (variance > 0), variance, np.nan))
    return StandardErrors(to_device(errors[-1]), to_device(errors[:-1]))


def _prior(pseudo_counts: Numbers, size: int) -> Float[AnyArray, "K+1 K"]:
    counts = finite_array(pseudo_counts, "pseudo_counts")
    require(counts >= 0, counts, "pseudo_counts", "it cannot be negative")
    if counts.ndim == 0:
        return counts * np.ones((size + 1, size))
    if counts.shape != (size, size):
        raise ValueError(
            f"pseudo_counts has shape {counts.shape}, but it must be a number or {(size, size)}."
        )
    return namespace(counts).vstack([counts, np.zeros(size)])


def _normalise(counts: Float[AnyArray, "K+1 K"]) -> Float[AnyArray, "K+1 K"]:
    xp = namespace(counts)
    counts = xp.where(
        counts.sum(1, keepdims=True) > 0, counts, np.eye(len(counts), len(counts) - 1)
    )
    return counts / counts.sum(1, keepdims=True)


def _counts_by_em(data: Sequences, prior: Float[AnyArray, "K+1 K"]) -> Float[AnyArray, "K+1 K"]:
    from scipy import special

    # What follows a sequence's last observed state says nothing, and would only slow EM.
    parts = [part[: np.flatnonzero(part == part).max(initial=-1) + 1] for part in data]
    data = Sequences.packed(np.concatenate(parts), np.array([len(part) for part in parts]))
    states = np.arange(prior.shape[1])
    seen = np.isin(states, data.values)
    left = np.append(np.isin(states, np.concatenate([part[:-1] for part in parts])), True)
    # EM keeps zeros, so no gap is explained by a state never seen or by leaving one never left.
    allowed = (left[:, None] & seen[None]) | (prior > 0)
    # Sticky, since the uniform chain is a saddle point when no two observed steps are adjacent.
    counts = allowed * (1 + len(states) * np.eye(len(states) + 1, len(states)))
    tolerance = _EM_TOLERANCE * max(1, len(data.values) / 1000)
    for _ in range(_MAX_EM_STEPS):
        laws = _normalise(counts)
        counts = expected_counts(laws, data) * allowed + prior
        if special.kl_div(counts, laws * counts.sum(1, keepdims=True)).sum() < tolerance:
            return counts
    warn(
        f"EM did not converge in {_MAX_EM_STEPS} steps: the gaps in the data leave the chain "
        "poorly determined. Pass pseudo_counts to steady it."
    )
    return counts


def _variance_with_gaps(
    laws: Float[np.ndarray, "K+1 K"], data: Sequences, inside: Bool[np.ndarray, "K+1 K"]
) -> Float[np.ndarray, "K+1 K"]:
    """Differences the score along the logits, and carries its inverse over to probabilities."""
    rows, columns = np.nonzero(inside)
    if len(rows) > _MOST_ESTIMATES:
        raise ValueError(
            f"With missing steps, standard errors are limited to {_MOST_ESTIMATES} estimates, and "
            f"this chain has {len(rows)}. Split the sequences at their gaps."
        )

    def score(row: int, column: int, shift: float) -> np.ndarray:
        moved = laws.copy()
        moved[row, column] *= np.exp(shift)
        moved = np.asarray(_normalise(moved))
        counts = np.asarray(expected_counts(moved, data))
        return (counts - moved * counts.sum(1, keepdims=True))[inside]

    # One logit of each row is redundant, and is held fixed.
    free = np.flatnonzero(rows[1:] == rows[:-1])
    slopes = [score(rows[k], columns[k], -1e-4) - score(rows[k], columns[k], 1e-4) for k in free]
    information = np.reshape(slopes, (len(free), len(rows)))[:, free] / 2e-4
    p = laws[inside]
    jacobian = (np.diag(p) - (rows[:, None] == rows[None]) * np.outer(p, p))[:, free]
    variance = np.zeros_like(laws)
    variance[inside] = np.sum(jacobian * np.linalg.solve(information, jacobian.T).T, 1)
    return variance
