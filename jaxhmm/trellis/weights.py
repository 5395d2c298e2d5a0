"""A chain that is given as plain arrays: its reader, and its potentials."""

import dataclasses
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxhmm.core.checks import finite_array, float_array, require
from jaxhmm.core.logspace import safe_log
from jaxhmm.core.parameters import check_probabilities
from jaxhmm.core.reader import Data
from jaxhmm.core.records import record
from jaxhmm.core.sequences import Sequences, require_entries
from jaxhmm.core.types import Numbers
from jaxhmm.runtime.arrays import AnyArray, is_traced, namespace
from jaxhmm.runtime.devices import sample_rows
from jaxhmm.runtime.fusion import select
from jaxhmm.runtime.precision import WELL_CONDITIONED
from jaxhmm.trellis.banded import Banded
from jaxhmm.trellis.drift import too_sticky
from jaxhmm.trellis.kernels import sparse
from jaxhmm.trellis.kernels.bands import Bands
from jaxhmm.trellis.kernels.potentials import Columns
from jaxhmm.trellis.kernels.structures import AbstractStructure, Varying
from jaxhmm.trellis.model import AbstractTrellis, Zeros, doeblin, matrices_by_step

_STATIC = {"static": True}
# A walk along bands forgets in about K² steps, which is too slow for windows beyond this.
_FEW_BANDED = 16


@record
class Weights(AbstractTrellis):
    """A chain whose scores are its data. No weight is above 1.

    Attributes:
        initial, final: logarithms. The data marks the "last" steps, if there is a `final`.
        transition: probabilities, or if `log` their logarithms. It is a matrix, or the bands at
            `offsets`, or `None` if the data holds "matrices".
        scales: the logarithms that were taken from the three. They are NaN if any is invalid.
        width: that of a sparse matrix.
    """

    initial: Float[AnyArray, " K"]
    transition: Float[AnyArray, "K _"] | None
    final: Float[AnyArray, " K"] | None
    scales: Float[AnyArray, "3"] | None
    log: bool = dataclasses.field(metadata=_STATIC)
    offsets: tuple[int, ...] | None = dataclasses.field(metadata=_STATIC)
    width: int | None = dataclasses.field(metadata=_STATIC)

    @property
    def num_states(self) -> int:
        return len(self.initial)

    @property
    def varies(self) -> bool:
        return self.transition is None

    @property
    def allows_nan(self) -> bool:
        return self.log

    def zeros(self) -> Zeros:
        if self.transition is None:
            return Zeros()
        if self.offsets is not None:
            return Zeros(True, True, min(self.offsets) >= 0 or self.num_states > _FEW_BANDED)
        return Zeros.of(self.transition != self._zero, self.width is not None)

    def log_initial(self, columns: Columns) -> Float[Array, "K 1"]:
        return jnp.asarray(self.initial)[:, None]

    def log_transition(self, columns: Columns) -> AbstractStructure:
        weights = self._weights(columns)
        return weights if self.log else weights.map(safe_log)

    def differentiated(self, columns: Columns) -> tuple[AbstractStructure, AbstractStructure]:
        weights = self._weights(columns)
        # By way of its logarithm, the gradient of a tiny probability would underflow.
        return weights, weights if self.log else weights.map(_log_slope)

    def log_likelihoods(self, columns: Columns) -> Float[Array, "K T"]:
        scores = columns["y"]
        if not self.log:
            scores = jnp.where(jnp.all(jnp.isnan(scores), 0, keepdims=True), 0, scores)
        if self.final is None:
            return scores
        return select(columns["last"] > 0, scores + jnp.asarray(self.final)[:, None], scores)

    def log_scale(self, columns: Columns, first: Bool[Array, " T"]) -> Float[Array, " T"] | None:
        if self.scales is None:
            return None
        initial, transition, final = jnp.asarray(self.scales)
        if "scales" in columns:
            transition += columns["scales"][0]
        scale = jnp.where(first, initial, transition)
        return scale if self.final is None else scale + final * columns["last"][0]

    def mixing_rate(self) -> float:
        return (
            0.0 if self.transition is None or self.offsets else doeblin(self._laws(self.transition))
        )

    def needs_float64(self, data: Data) -> bool:
        scores, size = data["y"], self.num_states
        best = np.fmax.reduce(sample_rows(scores.values, 64), 1)
        if scores.values.itemsize > 4 and np.any(abs(best[best > -np.inf]) > WELL_CONDITIONED):
            return True
        weights = self.transition
        weights = (
            np.reshape(data["matrices"].values, (-1, size, size)) if weights is None else weights
        )
        if not self.log and np.any((weights > 0) & (weights < 1e-37)):
            return True
        stays = np.eye(size, dtype=bool) if self.offsets is None else np.equal(self.offsets, 0)
        return too_sticky(self._laws(weights), scores.max_length, stays)

    def check(self, data: Data) -> None:
        values = np.asarray(data["y"].values)
        valid, rule = values < np.inf, "it must be finite or -inf"
        if not self.log:
            valid |= np.isnan(values).all(1, keepdims=True)
            rule += "; only a whole row of NaN marks a missing step"
        require_entries(valid, data["y"], "log_likelihoods", rule)

    @property
    def _zero(self) -> float:
        return -np.inf if self.log else 0.0

    def _weights(self, columns: Columns) -> AbstractStructure:
        if self.transition is None:
            return Varying(columns["matrices"].reshape(self.num_states, self.num_states, -1))
        weights = jnp.asarray(self.transition)
        if self.offsets is not None:
            return Bands(weights.T[..., None], self.offsets)
        return sparse.structure(weights, weights != self._zero, self.width, self._zero)

    def _laws(self, weights: Float[AnyArray, "... _"]) -> Float[np.ndarray, "... _"]:
        """Known weights as probabilities. Rows that are scaled to sum to 1 mix about as quickly."""
        if not self.log:
            return np.asarray(weights)
        weights = np.exp(_lowered(np.asarray(weights), -1)[0])
        return weights / np.maximum(weights.sum(-1, keepdims=True), 1)


def read_weights(
    initial: Numbers,
    transition: Numbers | Banded,
    final: Numbers | None,
    scores: Sequences,
    log: bool,
) -> tuple[Weights, Data]:
    """The chain, and the data that it reads."""
    offsets = None
    if isinstance(transition, Banded):
        offsets, inside = transition.offsets, transition._inside
        bands = float_array(transition.weights, "transition")
        # Weights that lead to no state are ignored.
        inside = np.broadcast_to(inside, bands.shape)
        transition = cast(AnyArray, namespace(bands).where(inside, bands, -np.inf if log else 0))
    read = float_array if log else check_probabilities
    start, matrix = read(initial, "initial"), read(transition, "transition")
    end = None if final is None else (float_array if log else finite_array)(final, "final")
    _check_shapes(start, matrix, end, scores, banded=offsets is not None)
    if not log:
        if end is not None:
            require(end >= 0, end, "final", "it cannot be negative unless log=True")
        start, end = _log(start), None if end is None else _log(end)

    data, scales = {"y": scores}, None
    if log or end is not None or is_traced(start, matrix):
        (start, first), (end, last) = _lowered(start), (None, 0) if end is None else _lowered(end)
        matrix, moves = _lowered(matrix, (-2, -1)) if log else (matrix, 0 * matrix.sum())
        if log and matrix.ndim == 3:
            data["scales"], moves = matrices_by_step(moves[:, None, None], scores), 0
        xp = namespace(first, moves, last)
        scales = xp.stack([first, moves, last]) + 0 * (first + moves + last)
    if end is not None:
        data["last"] = _last_steps(scores)
    if matrix.ndim == 3:
        data["matrices"] = matrices_by_step(matrix, scores)
        return Weights(start, None, end, scales, log, None, None), data
    known = offsets is None and not is_traced(matrix)
    width = sparse.width_of(np.asarray(matrix) != (-np.inf if log else 0)) if known else None
    return Weights(start, matrix, end, scales, log, offsets, width), data


def _check_shapes(
    initial: AnyArray, transition: AnyArray, final: AnyArray | None, scores: Sequences, banded: bool
) -> None:
    size = initial.shape[-1] if initial.ndim else 0
    fits = transition.shape[:-1] == (size,) if banded else transition.shape[-2:] == (size, size)
    if initial.ndim != 1 or size == 0 or transition.ndim > 3 or not fits:
        raise ValueError(
            f"initial has shape {initial.shape} and transition {transition.shape}, but they must "
            f"be (K,) and {'(K, bands)' if banded else 'either (K, K) or (T, K, K)'}. To give each "
            "sequence its own, use jax.vmap."
        )
    if final is not None and final.shape != (size,):
        raise ValueError(f"final has shape {final.shape}, but there are {size} states.")
    if scores.values.shape[1:] != (size,):
        raise ValueError(
            f"log_likelihoods has steps of shape {scores.values.shape[1:]}, but there are {size} "
            f"states: pass one array of shape (T, {size}), or a list of them."
        )


def _lowered(logs: AnyArray, axes: int | tuple[int, ...] = 0) -> tuple[AnyArray, AnyArray]:
    """`logs` less the largest, and that constant. It is NaN if any is NaN or +inf."""
    xp = namespace(logs)
    fixed = jax.lax.stop_gradient(logs) if is_traced(logs) else logs
    top = xp.max(fixed, axes, keepdims=True)
    top = xp.where(top == -np.inf, 0, top)
    top = xp.where(xp.all(fixed < np.inf, axes, keepdims=True), top, np.nan)
    return logs - top, xp.squeeze(top, axes)


def _log(weights: AnyArray) -> AnyArray:
    with np.errstate(divide="ignore"):
        return safe_log(jnp.asarray(weights)) if is_traced(weights) else np.log(weights)


def _log_slope(probs: Array) -> Array:
    """log(dP / dP), except that a zero stays where it is."""
    return jnp.where(probs > 0, 0 * probs, -jnp.inf)


def _last_steps(y: Sequences) -> Sequences:
    """A column with 1 at the last step of each sequence."""
    size, xp = len(y.values), namespace(y.lengths)
    ends = xp.cumsum(xp.asarray(y.lengths))
    if is_traced(ends):
        return y.with_values(jnp.zeros((size + 1, 1)).at[ends].set(1)[1:])
    flags = np.zeros((size + 1, 1), np.float32)
    flags[ends] = 1
    return y.with_values(flags[1:])
