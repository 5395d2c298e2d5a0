"""What the recursions work on: a model's scores, and sequences laid end to end."""

import abc
import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int, UInt8

from jaxhmm.core.records import record
from jaxhmm.core.sequences import Sequences
from jaxhmm.runtime.arrays import AnyArray, float_dtype, is_traced, namespace
from jaxhmm.runtime.buckets import bucket, pad_rows
from jaxhmm.runtime.devices import count_devices, flatten_mesh, spans_processes, spread_rows

Columns = dict[str, Float[Array, "_ T"]]
"""A block of the data, with time last."""

FIRST, LAST, BLANK, ENTRY, END = 1, 2, 4, 8, 16
"""The bits of a step's mark. A blank step has no observation and adds to no sum.

`ENTRY` marks the blank step that stands for earlier data, and `END` the last step of all.
"""


GRAIN = 15
"""Lanes, and so padded sizes, are multiples of this.

With a power of two, the rows of a block fall in the same few sets of the cache, and a transpose
takes three times as long.
"""


class AbstractScores(abc.ABC):
    """A hidden chain's log-probabilities, computed from the data a block at a time."""

    @property
    @abc.abstractmethod
    def log_initial(self) -> Float[Array, " K"]: ...

    @property
    @abc.abstractmethod
    def num_states(self) -> int: ...

    @property
    @abc.abstractmethod
    def varies(self) -> bool:
        """Whether the transition depends on the step."""

    @property
    @abc.abstractmethod
    def support(self) -> np.ndarray | None:
        """Which moves a constant transition may allow, if some are known to be forbidden."""

    @abc.abstractmethod
    def log_transition(self, columns: Columns) -> Float[Array, "K K"] | Float[Array, "K K T"]:
        """The move into each step. A constant transition is given no columns."""

    @abc.abstractmethod
    def log_likelihoods(self, columns: Columns) -> Float[Array, "K T"]:
        """NaN for an invalid observation."""


@record
class Steps:
    """Sequences end to end, padded to a size that many data sets share.

    Attributes:
        rows: the data, a row for each step.
        lengths: the length of each sequence, with empty ones as padding.
        entry: for a chunk, the log filter of the step before it.
        exit: for a chunk, the log backward message of its last step.
        resumed: for a chunk, whether row 0 stands for that earlier step, so that `entry` counts.
    """

    rows: dict[str, Float[AnyArray, "N _"]]
    lengths: Int[AnyArray, " B"]
    entry: Float[AnyArray, " K"] | None = None
    exit: Float[AnyArray, " K"] | None = None
    resumed: Any = None

    @property
    def size(self) -> int:
        return len(self.rows["y"])

    def marks(self, size: int) -> UInt8[Array, " size"]:
        """Each step's bits. A step of padding is a blank sequence of its own."""
        ends = jnp.cumsum(self.lengths)
        marks = jnp.where(
            jnp.arange(size) < ends[-1], jnp.uint8(0), jnp.uint8(FIRST | LAST | BLANK)
        )
        for bit, rows in ((FIRST, ends - self.lengths), (LAST, ends - 1)):
            marks = marks.at[jnp.where(self.lengths > 0, rows, size)].add(bit, mode="drop")
        if self.resumed is not None:
            marks = marks.at[0].add(jnp.where(self.resumed, jnp.uint8(BLANK | ENTRY), jnp.uint8(0)))
        return marks.at[ends[-1] - 1].add(END)


def pad_steps(data: dict[str, Sequences], mesh: Mesh | None = None, entry: Any = None) -> Steps:
    """Aligned sequences as `Steps`, resumed from any `entry`. The observations are `data["y"]`."""
    y, mesh = data["y"], flatten_mesh(mesh)
    share = max(math.ceil(len(y.values) / count_devices(mesh)), 1)
    # Under a transformation the caller compiles for each shape anyway.
    exact = is_traced(data)
    if not exact:
        share = (
            bucket(share) if share <= 2048 else GRAIN * bucket(math.ceil(share / GRAIN), 256, 256)
        )
    size = count_devices(mesh) * share

    def pad(values: AnyArray) -> AnyArray:
        if mesh is None:
            return pad_rows(as_matrix(values), size, float_dtype())
        return spread_rows(as_matrix(values), size, float_dtype(), mesh)

    count = max(len(y), 1) if exact or len(y) < 2 else bucket(len(y), 64)
    rows = {name: pad(part.values) for name, part in data.items()}
    lengths = pad_rows(y.lengths, count, np.dtype(np.int32))
    return Steps(rows, lengths, entry, resumed=None if entry is None else np.True_)


def as_matrix(values: AnyArray) -> AnyArray:
    """A row for each step. Known values pass through NumPy, since JAX would compile a reshape."""
    if values.ndim == 2:
        return values
    values = values if is_traced(values) or spans_processes(values) else np.asarray(values)
    return values.reshape(len(values), math.prod(values.shape[1:]))


def sequence_sums(terms: Float[Array, " N"], lengths: Int[Array, " B"]) -> Float[Array, " B"]:
    """Each sequence's sum of `terms`, accurate in float32 at any length. Padding must be zero."""
    # A sequence is some whole rows of 32 terms, and a piece of a row at each end.
    width = 32
    rows = jnp.pad(terms, (0, -len(terms) % width)).reshape(-1, width)
    ends = jnp.cumsum(lengths)
    starts = ends - lengths

    def piece(row: Int[Array, " B"]) -> Float[Array, " B"]:
        steps = row[:, None] * width + jnp.arange(width)[None]
        inside = (steps >= starts[:, None]) & (steps < ends[:, None])
        return jnp.sum(jnp.where(inside, rows.at[row].get(mode="clip"), 0), 1)

    head, tail = starts // width, ends // width
    owner = jnp.cumsum(jnp.zeros(len(rows), int).at[head + 1].add(1, mode="drop")) - 1
    whole = (owner >= 0) & (jnp.arange(len(rows)) < tail[owner])
    totals = jnp.where(whole, jnp.sum(rows, 1), 0)
    # A scatter adds in turn, so its error grows with the length. Add again about the mean.
    count = jnp.maximum(tail - head - 1, 0)
    rough = jnp.zeros(len(lengths), terms.dtype).at[owner].add(totals)
    mean = jnp.where(jnp.isfinite(rough), rough, 0) / jnp.maximum(count, 1)
    rest = piece(head).at[owner].add(jnp.where(whole, totals - mean[owner], 0))
    # Without the `where`, XLA would fold the large term back into the scatter.
    return mean * count + jnp.where(lengths > 0, rest, 0) + jnp.where(tail > head, piece(tail), 0)


def for_each_step(values: Array, lengths: Int[AnyArray, " B"], size: int) -> Array:
    """Each sequence's value, at each of its steps."""
    if len(lengths) == 1:
        return jnp.broadcast_to(values[:1], (size,))
    return jnp.repeat(values[: len(lengths)], lengths, total_repeat_length=size)


def moves_by_step(matrices: Float[AnyArray, "T K K"], y: Sequences) -> Sequences:
    """The matrix that drives the move into each step of `y`. Each sequence starts at time 0."""
    unused = y.max_length - len(matrices)
    if unused not in (0, 1):
        raise ValueError(
            f"transition has {len(matrices)} matrices, but the longest sequence has "
            f"{y.max_length} steps: give one for each step, or for each step but the first."
        )
    xp, size = namespace(matrices, y.lengths), len(y.values)
    starts = xp.cumsum(y.lengths) - y.lengths
    steps = xp.arange(size)
    times = steps - starts[xp.searchsorted(starts, steps, side="right") - 1]
    matrices = xp.concatenate([xp.ones((unused, *matrices.shape[1:])), xp.asarray(matrices)])
    return y.with_values(matrices[xp.minimum(times, len(matrices) - 1)])
