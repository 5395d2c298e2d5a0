"""An algorithm's passes over one device's steps, as one program."""

import functools
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PyTree

from jaxhmm.core.types import constant
from jaxhmm.trellis.kernels.backward import AbstractTwoWay, Halfway, backward_pass
from jaxhmm.trellis.kernels.blocks import Lanes
from jaxhmm.trellis.kernels.forward import Forward, forward_pass
from jaxhmm.trellis.kernels.seams import Pass


class Solution(NamedTuple):
    """What an algorithm finds.

    Attributes:
        total: the log-likelihood of all the steps that count.
        terms: each step's part of that, on request. A driver sums them for each sequence.
        sums, per_step: the algorithm's own results.
        seam_error: the largest mismatch of log messages between lanes, if there are several.
        in_turn: whether several lanes gave way to one, as they do if the chain does not forget.
        messages: for a chunk, the log messages that leave each lane, in each direction.
        halfway: for an algorithm that pauses, what it can go on from.
        outgrown: whether a semi-Markov chain needs more ages, unless it has all that it could use.
        ages: those that served in a plain call.
    """

    total: Float[Array, ""]
    terms: Float[Array, " N"] | None
    sums: PyTree
    per_step: PyTree
    seam_error: Float[Array, ""] | None
    in_turn: Bool[Array, ""] | None
    messages: tuple[Float[Array, "K L"], ...]
    halfway: Halfway | None = None
    outgrown: Bool[Array, ""] | None = None
    ages: int | None = None


def solve(algorithm: Forward, lanes: Lanes, each_step: bool, halfway: Halfway | None) -> Solution:
    """With `each_step`, the solution has the log-likelihood's terms.

    From `halfway` only the backward pass is left, and the solution has no log-likelihood.
    """
    passes, total, terms, sums, per_step = [], constant(0, lanes.dtype), None, (), ()
    outgrown = None
    if halfway is None:
        passes.append(forward_pass(algorithm, lanes, each_step))
        (total, sums, outgrown), (terms, per_step), _ = passes[0].outputs
        halfway = Halfway.after(passes[0])
    if isinstance(algorithm, AbstractTwoWay) and not algorithm.pauses:
        passes.append(backward_pass(algorithm, lanes, halfway))
        sums, per_step, _ = passes[-1].outputs
        sums = algorithm.finish(lanes, sums)
    messages = () if lanes.steps.counted is None else tuple(one.leaving for one in passes)
    if (axis := lanes.layout.axis) is not None:
        total, sums, outgrown = jax.lax.psum((total, sums, outgrown), axis)
        messages = jax.lax.all_gather(messages, axis, axis=1, tiled=True)
    # The next pass may have more ages, and could not use these messages.
    halfway = halfway if algorithm.pauses and not lanes.plan.ages else None
    results = total, terms, sums, per_step
    if outgrown is not None:
        outgrown = outgrown > 0
        results = jax.tree.map(functools.partial(_void_if, outgrown), results)
    total, terms, sums, per_step = results
    return Solution(
        total, terms, sums, per_step, *_seams(lanes, passes), messages, halfway, outgrown
    )


def _void_if(flag: Bool[Array, ""], x: Array) -> Array:
    return x + jnp.where(flag, jnp.nan, 0).astype(x.dtype) if eqx.is_inexact_array(x) else x


def _seams(lanes: Lanes, passes: list[Pass]) -> tuple[Array | None, Array | None]:
    if not lanes.layout.windowed:
        return None, None
    return jnp.maximum(passes[0].seam_error, passes[-1].seam_error), jnp.asarray(passes[0].in_turn)
