"""Simulation from a hidden Markov model."""

import math
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from jaxhmm.chain import sample_states
from jaxhmm.core.checks import finite_array
from jaxhmm.core.sequences import Sequences, as_array
from jaxhmm.emissions import AbstractEmission
from jaxhmm.hmm.transitions import AbstractTransition
from jaxhmm.runtime import precision
from jaxhmm.runtime.arrays import float_dtype, is_traced
from jaxhmm.runtime.buckets import bucket, pad_rows, repeat_rows, trim_rows
from jaxhmm.runtime.programs import compiled
from jaxhmm.trellis.problem import as_matrix, moves_by_step


def simulate(
    hmm: Any, key: PRNGKeyArray, num_steps: int, inputs: Any
) -> tuple[Int[Array, " T"], Float[Array, "T *event"]]:
    hmm = precision.cast(hmm)
    moves = hmm.transition
    if inputs is not None:
        inputs = read_inputs(inputs, num_steps, "inputs")
    if isinstance(moves, AbstractTransition):
        if inputs is None:
            raise ValueError("The transition depends on covariates, so inputs= is needed.")
        moves = moves.matrices(inputs)
    elif moves.ndim == 3:
        steps = Sequences.packed(np.empty(num_steps), np.array([num_steps]))
        moves = moves_by_step(moves, steps).values
    chain_key, emission_key = jax.random.split(key)
    states = sample_states(chain_key, hmm.initial, moves, num_steps)
    size = num_steps if is_traced(states) else bucket(num_steps)
    wide = not is_traced(states, hmm, inputs) and _needs_float64(hmm.emission, inputs)
    with precision.float64(wide):
        if inputs is not None:
            inputs = (
                repeat_rows(inputs, size) if num_steps else pad_rows(inputs, size, float_dtype())
            )
        states_and_inputs = pad_rows(states, size, states.dtype), inputs
        y = trim_rows(
            _emit(precision.cast(hmm.emission), emission_key, *states_and_inputs), num_steps
        )
    return states, precision.narrowed(y, tolerance=0) if wide else y


def _needs_float64(emission: AbstractEmission, inputs: Any) -> bool:
    no_data = np.zeros((0, math.prod(emission.event_shape)))
    coarse = emission.condition(no_data, inputs) > precision.WELL_CONDITIONED
    return precision.in_float32() and (coarse or precision.has_float64(emission))


def read_inputs(inputs: Any, num_steps: int, name: str) -> Float[Array, "T F"]:
    """Covariates for `num_steps` steps of one sequence."""
    values = finite_array(as_array(inputs, name), name)
    if values.shape[:1] != (num_steps,):
        raise ValueError(f"{name} has shape {values.shape}, but {num_steps} rows are needed.")
    return as_matrix(values)  # pyright: ignore[reportReturnType]


@compiled
def _emit(emission: AbstractEmission, key: PRNGKeyArray, states: Any, inputs: Any) -> Array:
    return emission.sample(key, states, inputs)
