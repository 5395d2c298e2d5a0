"""The likelihood of observed states, and its gradient: the counts of starts and moves."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxhmm import trellis
from jaxhmm.chain.long_run import precisely
from jaxhmm.core.sequences import Sequences, read_sequences, require_entries
from jaxhmm.core.types import Series
from jaxhmm.runtime.arrays import AnyArray, float_dtype, is_traced, namespace
from jaxhmm.runtime.buckets import bucket, pad_rows
from jaxhmm.runtime.programs import compiled

# Terms are added in runs of this many, since one long running sum loses digits in float32.
_RUN = 1024


def read_states(states: Series, num_states: int, name: str) -> tuple[Sequences, bool]:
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
) -> Float[AnyArray, " B"]:
    """log P(states) for each sequence."""
    table = namespace(log_initial, log_transition).vstack([log_transition, log_initial])
    if has_gaps(data):
        return precisely(_score_with_gaps, table, _padded(data), data.lengths)
    if is_traced(table, data):
        return _sum_traced(table, data)
    cells, lengths = _cells(data, len(log_initial)), np.asarray(data.lengths)
    sums, starts = np.zeros(len(data)), np.cumsum(lengths) - lengths
    sums[lengths > 0] = np.add.reduceat(table.take(cells), starts[lengths > 0])
    return sums


def expected_counts(laws: Float[AnyArray, "K+1 K"], data: Sequences) -> Float[AnyArray, "K+1 K"]:
    """The counts of transitions, with first states in a last row. `laws` matter only with gaps."""
    if has_gaps(data):
        with np.errstate(divide="ignore"):
            return precisely(_counts_with_gaps, np.log(laws), _padded(data), data.lengths)
    if is_traced(data):
        return jax.grad(lambda table: _sum_traced(table, data).sum())(jnp.zeros(laws.shape))
    return np.bincount(_cells(data, laws.shape[1]), minlength=laws.size).reshape(laws.shape)


def _cells(data: Sequences, size: int) -> Int[np.ndarray, " N"]:
    """Each step's place in the flattened laws, where first states have the last row."""
    states, lengths = np.asarray(data.values), np.asarray(data.lengths)
    cells = np.empty(len(states), np.intp)
    cells[1:] = states[:-1]
    cells[(np.cumsum(lengths) - lengths)[lengths > 0]] = size
    cells *= size
    return np.add(cells, states, out=cells, casting="unsafe")


def _padded(data: Sequences) -> AnyArray:
    return pad_rows(data.values, bucket(len(data.values)), float_dtype())


@compiled
def _score_with_gaps(table: Float[Array, "K+1 K"], states: Array, lengths: Array) -> Array:
    """With gaps the chain is a hidden one, whose observed steps rule out all but one state."""
    possible = (states[:, None] == np.arange(table.shape[1])[None]) | jnp.isnan(states)[:, None]
    evidence = Sequences.packed(jnp.where(possible, 0.0, -jnp.inf), lengths, len(states))
    return trellis.log_likelihood(jnp.exp(table[-1]), jnp.exp(table[:-1]), evidence)


_counts_with_gaps = compiled(jax.grad(lambda *arguments: _score_with_gaps(*arguments).sum()))


@compiled
def _sum_traced(table: Float[Array, "K+1 K"], data: Sequences) -> Float[Array, " B"]:
    """Traced lengths leave spare rows after the last sequence, and traced states are unchecked."""
    states, count, steps = data.values.astype(int), len(data), jnp.arange(len(data.values))
    ends = jnp.cumsum(data.lengths)
    boundaries = jnp.zeros_like(steps).at[ends].add(1, mode="drop")
    sequence = jnp.cumsum(boundaries)
    previous = jnp.where((boundaries > 0) | (steps == 0), table.shape[1], jnp.roll(states, 1))
    terms = table.at[previous, states].get(
        mode="fill", fill_value=jnp.nan, wrap_negative_indices=False
    )
    run, num_runs = sequence + steps // _RUN, count + len(states) // _RUN + 1
    sums = jax.ops.segment_sum(jnp.where(sequence < count, terms, 0), run, num_runs)
    last_runs = jnp.arange(count) + ends // _RUN
    return jax.ops.segment_sum(sums, jnp.searchsorted(last_runs, jnp.arange(num_runs)), count)
