"""Simulation from a hidden Markov model."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, cast

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from jaxhmm.core.checks import check_whole
from jaxhmm.core.types import Numbers
from jaxhmm.emissions import AbstractEmission
from jaxhmm.hmm.data import read_inputs, read_instants, require_inputs, require_times
from jaxhmm.hmm.gaps import read_gaps
from jaxhmm.runtime import precision
from jaxhmm.runtime.arrays import AnyArray, float_dtype, is_traced, namespace
from jaxhmm.runtime.buckets import bucket, pad_rows, repeat_rows, trim_rows
from jaxhmm.runtime.programs import compiled

if TYPE_CHECKING:
    from jaxhmm.hmm.model import HMM


def simulate(
    hmm: HMM,
    key: PRNGKeyArray,
    num_steps: int | None,
    inputs: Numbers | None,
    times: Numbers | None,
) -> tuple[Int[Array, " T"], Float[Array, "T *event"]]:
    hmm, emission = precision.cast((hmm, hmm.emission))
    require_inputs(hmm, inputs)
    gaps = None
    if timed := require_times(hmm, times):
        instants = read_instants(cast(Numbers, times), num_steps, "times")
        num_steps = len(instants.values)
        unseen = {"y": instants.with_values(np.full((num_steps, 1), np.nan))}
        gaps = read_gaps(timed, instants, unseen, None)[0].values
    check_whole(num_steps, "num_steps", 0)
    num_steps = cast(int, num_steps)
    drivers = rows = None if inputs is None else read_inputs(inputs, num_steps, "inputs")
    if gaps is not None:
        drivers = gaps if rows is None else namespace(gaps, rows).concatenate([gaps, rows], 1)
    chain_key, emission_key = jax.random.split(key)
    first = cast(Array, hmm.initial)
    if hmm._initial._varies:
        first = precision.in_float64(
            _first_law, hmm, rows if rows is None else pad_rows(rows[:1], 1, rows.dtype)
        )
    states = hmm._transition._sample(chain_key, first, num_steps, drivers, hmm._initial._stationary)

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
def _first_law(hmm: HMM, inputs: Float[AnyArray, "1 F"] | None) -> Float[Array, " K"]:
    columns = {"y": jnp.zeros((1, 1)), "gaps": jnp.zeros((2, 1))}
    columns |= {} if inputs is None else {"inputs": jnp.asarray(inputs, float).T}
    return jnp.exp(hmm._potentials.log_initial(columns)[:, 0])
