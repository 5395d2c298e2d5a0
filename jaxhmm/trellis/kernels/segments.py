"""Between steps and sequences, where the lengths may be traced."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int


def first_steps(lengths: Int[Array, " B"], size: int) -> Bool[Array, " size"]:
    """Whether each row begins a sequence."""
    return jnp.zeros(size, bool).at[jnp.cumsum(lengths) - lengths].set(True, mode="drop")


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


def for_each_step(values: Array, lengths: Int[Array | np.ndarray, " B"], size: int) -> Array:
    """Each sequence's value, at each of its steps."""
    if len(lengths) == 1:
        return jnp.broadcast_to(values[:1], (size,))
    return jnp.repeat(values[: len(lengths)], lengths, total_repeat_length=size)
