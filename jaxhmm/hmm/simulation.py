"""Simulation from a hidden Markov model."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, cast

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from jaxhmm.chain import sample_states
from jaxhmm.core.types import Numbers
from jaxhmm.emissions import AbstractEmission
from jaxhmm.hmm.data import read_inputs, require_inputs
from jaxhmm.runtime import precision
from jaxhmm.runtime.arrays import AnyArray, float_dtype, is_traced
from jaxhmm.runtime.buckets import bucket, pad_rows, repeat_rows, trim_rows
from jaxhmm.runtime.programs import compiled

if TYPE_CHECKING:
    from jaxhmm.hmm.model import HMM


def simulate(
    hmm: HMM, key: PRNGKeyArray, num_steps: int, inputs: Numbers | None
) -> tuple[Int[Array, " T"], Float[Array, "T *event"]]:
    hmm, emission = precision.cast((hmm, hmm.emission))
    require_inputs(hmm, inputs)
    rows = None if inputs is None else read_inputs(inputs, num_steps, "inputs")
    chain_key, emission_key = jax.random.split(key)
    matrices = hmm._transition._matrices_for(num_steps, rows)
    first = cast(Array, hmm.initial)
    if hmm._initial._varies and rows is not None:
        first = precision.in_float64(_first_law, hmm, pad_rows(rows[:1], 1, rows.dtype))
    states = sample_states(chain_key, first, matrices, num_steps)

    def emit(emission: AbstractEmission, rows: AnyArray | None) -> Array:
        size = num_steps if is_traced(states) else bucket(num_steps)
        if rows is not None:
            rows = repeat_rows(rows, size) if num_steps else pad_rows(rows, size, float_dtype())
        padded = pad_rows(states, size, states.dtype)
        return trim_rows(_sample(emission, emission_key, padded, rows), num_steps)

    no_data = np.zeros((0, math.prod(emission.event_shape)))
    plain = not is_traced(states, hmm, rows)
    if plain and precision.needs_float64(emission, emission.condition(no_data, rows)):
        return states, precision.in_float64(emit, emission, rows, tolerance=lambda y: 0)
    return states, emit(emission, rows)


@compiled
def _sample(
    emission: AbstractEmission, key: PRNGKeyArray, states: Array, inputs: Array | None
) -> Float[Array, "T *event"]:
    return emission.sample(key, states, inputs)


@compiled
def _first_law(hmm: HMM, inputs: Float[AnyArray, "1 F"]) -> Float[Array, " K"]:
    return jnp.exp(hmm._potentials.log_initial({"inputs": jnp.asarray(inputs, float).T})[:, 0])
