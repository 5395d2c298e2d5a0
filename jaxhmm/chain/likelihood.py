"""The likelihood of observed states, and its gradient: the counts of starts and moves."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxhmm import trellis
from jaxhmm.core.arrays import AnyArray, float_dtype, is_traced
from jaxhmm.core.buckets import bucket, pad_rows
from jaxhmm.core.sequences import Sequences, read_sequences, require_entries

# Terms are added in runs of this many, since one long running sum loses digits in float32.
_RUN = 1024


def read_states(states: Any, num_states: int, name: str) -> tuple[Sequences, bool]:
    """Checked codes with NaN where missing, and whether they were given as many sequences."""
    data, many = read_sequences(states, name)
    if data.values.shape[1:] not in ((), (1,)):
        raise ValueError(
            f"{name} must have one state at each step, but a step has shape "
            f"{data.values.shape[1:]}. Give many sequences as a list, or as jaxhmm.Sequences."
        )
    if is_traced(data.values):
        return data.with_values(data.values.ravel()), many
    values = np.asarray(data.values).ravel()
    data = data.with_values(values)
    valid = (values >= 0) & (values < num_states)
    if values.dtype.kind == "f":
        valid = (valid & (values == np.floor(values))) | np.isnan(values)
    require_entries(valid, data, name, f"a state is a whole number from 0 to {num_states - 1}")
    return data, many


def has_gaps(data: Sequences) -> bool:
    """Whether a state is missing, or might be."""
    floating = jnp.issubdtype(data.values.dtype, jnp.floating)
    return floating and (is_traced(data.values) or bool(np.isnan(data.values).any()))


def log_likelihoods(
    log_initial: Float[AnyArray, " K"], log_transition: Float[AnyArray, "K K"], data: Sequences
) -> Float[Array, " B"]:
    return _score(log_initial, log_transition, _padded(data), data.lengths)


def expected_counts(
    log_initial: Float[AnyArray, " K"], log_transition: Float[AnyArray, "K K"], data: Sequences
) -> tuple[Float[Array, " K"], Float[Array, "K K"]]:
    """The counts of first states and of moves. Without gaps they do not depend on the chain."""
    return _counts(log_initial, log_transition, _padded(data), data.lengths)


def _padded(data: Sequences) -> AnyArray:
    """The states in a bucket: floats if they have gaps, and otherwise integers."""
    dtype = float_dtype() if has_gaps(data) else np.dtype(np.int32)
    return pad_rows(data.values, bucket(len(data.values)), dtype)


@jax.jit
def _score(log_initial: Array, log_transition: Array, states: Array, lengths: Array) -> Array:
    if states.dtype == np.int32:
        return _sum_moves(log_initial, log_transition, states, lengths)
    # With gaps the chain is a hidden one, whose observed steps rule out all but one state.
    possible = (states[:, None] == np.arange(len(log_initial))[None]) | jnp.isnan(states)[:, None]
    evidence = Sequences.packed(jnp.where(possible, 0.0, -jnp.inf), lengths, len(states))
    return trellis.log_likelihood(jnp.exp(log_initial), jnp.exp(log_transition), evidence)


_counts = jax.jit(jax.grad(lambda *arguments: _score(*arguments).sum(), (0, 1)))


def _sum_moves(
    log_initial: Array, log_transition: Array, states: Int[Array, " N"], lengths: Int[Array, " B"]
) -> Float[Array, " B"]:
    size, count, steps = len(log_initial), len(lengths), jnp.arange(len(states))
    ends = jnp.cumsum(lengths)
    boundaries = jnp.zeros_like(steps).at[ends].add(1, mode="drop")
    sequence = jnp.cumsum(boundaries)
    # The initial law is one more row, for the steps that follow nothing.
    table = jnp.vstack([log_transition, log_initial])
    previous = jnp.where((boundaries > 0) | (steps == 0), size, jnp.roll(states, 1))
    terms = table.at[previous, states].get(
        mode="fill", fill_value=jnp.nan, wrap_negative_indices=False
    )
    run, num_runs = sequence + steps // _RUN, count + len(states) // _RUN + 1
    sums = jax.ops.segment_sum(jnp.where(sequence < count, terms, 0), run, num_runs)
    last_runs = jnp.arange(count) + ends // _RUN
    return jax.ops.segment_sum(sums, jnp.searchsorted(last_runs, jnp.arange(num_runs)), count)
