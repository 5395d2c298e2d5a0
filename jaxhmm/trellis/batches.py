"""Data made ready for a plan, and the one program that runs an algorithm on it."""

import dataclasses
import functools
import math
from typing import cast

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Bool, Float, Int, PyTree

from jaxhmm.core.batching import anywhere
from jaxhmm.core.reader import Data
from jaxhmm.core.records import record, replace
from jaxhmm.core.types import constant
from jaxhmm.runtime.arrays import AnyArray, count_members, float_dtype, is_traced
from jaxhmm.runtime.buckets import bucket, pad_rows, stays_on_device
from jaxhmm.runtime.devices import count_devices, shard, spread_rows, take_rows
from jaxhmm.runtime.effort import Effort
from jaxhmm.runtime.programs import compiled
from jaxhmm.runtime.tuning import tuning
from jaxhmm.trellis.ages import all_ages
from jaxhmm.trellis.kernels.backward import Halfway
from jaxhmm.trellis.kernels.blocks import Lanes
from jaxhmm.trellis.kernels.forward import Forward
from jaxhmm.trellis.kernels.plan import Ages, Plan
from jaxhmm.trellis.kernels.potentials import AbstractPotentials, Steps
from jaxhmm.trellis.kernels.segments import first_steps, for_each_step, sequence_sums
from jaxhmm.trellis.kernels.solve import Solution, solve
from jaxhmm.trellis.model import AbstractTrellis
from jaxhmm.trellis.planning import BRIEF, SHORT, Problem, Use, choose_plan, simple_plan
from jaxhmm.trellis.results import is_unstarted
from jaxhmm.trellis.schedules import Schedule

_STATIC = {"static": True}
# Blocks of up to so many numbers a step are too small for XLA's threads to share.
_NARROW = 256


@record
class Batch:
    """Steps, and the plan to run them by.

    Attributes:
        lengths: if given, the program finds the first steps from them, and sums each sequence.
        each_step: whether the solution is to have each step's term of the log-likelihood.
        weights: a factor on the posterior's sums: one for each sequence, or one for all.
        halfway: the result of the forward pass, if that has been run.
    """

    steps: Steps
    lengths: Int[Array, " B"] | None
    plan: Plan = dataclasses.field(metadata=_STATIC)
    mesh: Mesh | None = dataclasses.field(metadata=_STATIC)
    each_step: bool = dataclasses.field(default=False, metadata=_STATIC)
    weights: Float[Array, "*B"] | None = None
    halfway: Halfway | None = None


def describe(
    model: AbstractTrellis,
    data: Data,
    mesh: Mesh | None,
    use: Use,
    steps: int | None = None,
    ages: Ages | None = None,
) -> Problem:
    """The sizes of the work on `data`, or on a chunk of so many `steps` of it.

    Unless a semi-Markov chain is given its `ages`, the program is to find enough by itself.
    """
    y, states, zeros = data["y"], model.num_states, model.zeros()
    widths = (part.values.shape[1] for part in data.values())
    limits = (BRIEF,) * (model.varies and zeros.underflow) + (SHORT, math.inf)
    return Problem(
        math.ceil((len(y.values) if steps is None else steps) / count_devices(mesh)),
        states,
        max(states**2 if model.varies else states, *widths),
        float_dtype().itemsize,
        None if mesh is None else mesh.size,
        # One short sequence after another is slow, so there unknown zeros are allowed for.
        len(y) > 1 if zeros.present is None else zeros.present,
        not zeros.underflow,
        y.max_length if use == "traced" else next(x for x in limits if y.max_length <= x),
        use,
        zeros.remember and len(y) == 1,
        count_members(model, data) if use == "traced" else 1,
        ages or all_ages(model, y.max_length),
    )


def prepare(
    model: AbstractTrellis,
    data: Data,
    schedule: Schedule,
    mesh: Mesh | None,
    use: Use,
    by_sequence: bool = False,
    entry: Float[AnyArray, " K"] | None = None,
    ages: Ages | None = None,
) -> Batch:
    """All the data as one batch. With an `entry`, it goes on from that log filter."""
    y, plan = (
        data["y"],
        choose_plan(schedule, describe(model, data, mesh, use, ages=ages), tuning()),
    )
    if use == "traced":
        rows = {n: pad_rows(x.values, len(x.values) or 1, float_dtype()) for n, x in data.items()}
        size = y.lengths.sum() if is_traced(y.lengths) else constant(len(y.values), np.int32)
        steps = Steps(cast(dict, rows), cast(Array, size), constant(True))
        if entry is not None:
            steps = replace(steps, entry=entry, first=is_unstarted(entry))
        lengths = cast(Array, y.lengths) if by_sequence else None
        return Batch(steps, lengths, plan, mesh, by_sequence)
    starts = None if by_sequence else find_starts(data, resumed=entry is not None)
    steps = cut(data, starts, 0, plan, mesh, brief=use == "once")
    steps = steps if entry is None else replace(steps, entry=entry)
    lengths = pad_rows(y.lengths, bucket(len(y), 64), np.dtype(np.int32)) if by_sequence else None
    return Batch(steps, cast(Array, lengths), plan, mesh, by_sequence)


def find_starts(data: Data, resumed: bool = False) -> Int[np.ndarray, " B"]:
    """The rows at which known sequences begin. One that is `resumed` began earlier."""
    lengths = np.asarray(data["y"].lengths)
    if len(lengths) == 1:
        return np.zeros(1 - resumed, np.int64)
    return (np.cumsum(lengths, dtype=np.int64) - lengths)[lengths > 0]


def cut(
    data: Data,
    starts: Int[np.ndarray, " B"] | None,
    start: int,
    plan: Plan,
    mesh: Mesh | None,
    blocks: int | None = None,
    brief: bool = True,
) -> Steps:
    """The known rows from `start` on that fill so many blocks, or else all the rest.

    Unless the use is `brief`, the blocks that are left out hold data too, as derivatives need.
    """
    layout, devices, left = plan.layout, count_devices(mesh), len(data["y"].values) - start
    room = layout.size * devices
    if layout.elastic and layout.blocks > 1:
        blocks = blocks or left // layout.columns + 1
    span = room if blocks is None else blocks * layout.columns

    def rows(values: AnyArray) -> AnyArray:
        filler = _first_row(values)
        values = values if span > left and start == 0 else _sliceable(values)[start : start + span]
        if mesh is not None:
            return spread_rows(values, room, float_dtype(), mesh, filler)
        return pad_rows(values, room, float_dtype(), filler, span if brief else room)

    first = np.True_
    if starts is not None and len(data["y"]) == 1 and layout.size > layout.steps:
        first = np.bool_(start == 0 and len(starts) > 0)
    elif starts is not None:
        first = np.zeros(room, bool)
        low, high = starts.searchsorted((start, start + span))
        first[starts[low:high] - start] = True
        first = first if mesh is None else spread_rows(first, room, first.dtype, mesh)
    parts = {name: rows(part.values) for name, part in data.items()}
    count = None if blocks is None else constant(blocks, np.int32)
    return Steps(
        cast(dict, parts), constant(min(left, span + 1), np.int32), cast(Array, first), count
    )


def run(algorithm: Forward, potentials: AbstractPotentials, batch: Batch) -> Solution:
    """The algorithm's solution. Given the lengths, its terms are each sequence's sum."""
    return _PROGRAMS[effort(potentials)](algorithm, potentials, batch)


def run_known(algorithm: Forward, potentials: AbstractPotentials, batch: Batch) -> Solution:
    """The same. A CPU's result is cheap to look at, so fallbacks are compiled only if needed."""
    if tuning().cpu and batch.mesh is None:
        solution = run(algorithm, potentials, without_fallback(batch))
        in_turn = solution.in_turn is not None and np.asarray(solution.in_turn)
        underflow = batch.plan.ages is None and np.isnan(np.asarray(solution.total))
        if not (underflow or in_turn):
            return solution
    return run(algorithm, potentials, batch)


def without_fallback(batch: Batch) -> Batch:
    return replace(batch, plan=_without_fallback(batch.plan))


@functools.lru_cache(1024)
def _without_fallback(plan: Plan) -> Plan:
    return dataclasses.replace(plan, fallback=False)


def effort(potentials: AbstractPotentials) -> Effort:
    """How to compile a program of this chain's."""
    return "one core" if potentials.num_states ** (1 + potentials.varies) <= _NARROW else None


def trellis(algorithm: Forward, potentials: AbstractPotentials, batch: Batch) -> Solution:
    solution, ages = _trellis(algorithm, potentials, batch), batch.plan.ages
    if ages is None or len(ages.counts) == 1:
        return solution
    more = dataclasses.replace(ages, counts=ages.counts[1:])
    wider = in_one_lane(batch, potentials, batch.plan.differentiable, more)
    assert solution.outgrown is not None
    return jax.lax.cond(
        anywhere(solution.outgrown),
        lambda: comparable(trellis(algorithm, potentials, wider)),
        lambda: comparable(solution),
    )


def in_one_lane(
    batch: Batch, potentials: AbstractPotentials, differentiable: bool, ages: Ages | None
) -> Batch:
    """The same steps, to be taken in turn on one device."""
    steps, states = len(batch.steps.rows["y"]), potentials.num_states
    problem = Problem(steps, states, states ** (1 + potentials.varies), ages=ages)
    plan = simple_plan(problem, tuning(), differentiable)
    return replace(batch, steps=replace(batch.steps, blocks=None), plan=plan, mesh=None)


def comparable(solution: Solution) -> Solution:
    """With the same fields under every plan."""
    error = solution.seam_error
    error = jnp.zeros_like(solution.total) if error is None else error
    return solution._replace(seam_error=error, in_turn=None, outgrown=None)


def _trellis(algorithm: Forward, potentials: AbstractPotentials, batch: Batch) -> Solution:
    steps, lengths, plan, mesh = batch.steps, batch.lengths, batch.plan, batch.mesh
    given, room = len(steps.rows["y"]), plan.layout.size * count_devices(mesh)
    if lengths is not None:
        steps = replace(steps, size=jnp.sum(lengths), first=first_steps(lengths, room))
    rows, weights = steps.rows, batch.weights
    if weights is not None and lengths is not None:
        rows = rows | {"factor": for_each_step(weights, lengths, given)[:, None]}
    plan = dataclasses.replace(plan, scaled=plan.scaled and algorithm.may_scale)
    # These are cut along time, and the rest is the same on every device.
    along = rows, steps.first if np.ndim(steps.first) else None
    along = jax.tree.map(lambda x: _padded(x, room), along)
    rest = replace(steps, rows={}, first=None if np.ndim(steps.first) else steps.first)
    shared, static = eqx.partition((algorithm, potentials, rest), eqx.is_array)

    def on_device(shared: PyTree, along: tuple) -> tuple[Solution, PyTree]:
        (algorithm, potentials, rest), (rows, first, halfway) = eqx.combine(shared, static), along
        steps = replace(rest, rows=rows, first=rest.first if first is None else first)
        solution = solve(algorithm, Lanes(potentials, steps, plan), batch.each_step, halfway)
        along = solution.terms, solution.per_step, solution.halfway
        return solution._replace(terms=None, per_step=None, halfway=None), along

    on_all = on_device if mesh is None else shard(on_device, mesh)
    solution, (terms, per_step, halfway) = on_all(shared, (*along, batch.halfway))
    terms = terms if terms is None or lengths is None else sequence_sums(terms, lengths)
    sums, per_step = solution.sums, jax.tree.map(lambda x: x[:given], per_step)
    if weights is not None and lengths is None:
        sums, per_step = jax.tree.map(lambda x: weights * x, (sums, per_step))
    return solution._replace(terms=terms, sums=sums, per_step=per_step, halfway=halfway)


_PROGRAMS = {level: compiled(trellis, level) for level in (None, "one core")}


def _padded(rows: Float[Array, "N _"] | Bool[Array, " N"], size: int) -> Array:
    if len(rows) == size:
        return rows
    return jnp.concatenate([rows, jnp.broadcast_to(rows[:1], (size - len(rows), *rows.shape[1:]))])


def _first_row(values: AnyArray) -> AnyArray | int:
    if len(values) == 0:
        return 0
    return (
        take_rows(values, np.zeros(1, int)) if stays_on_device(values) else np.asarray(values)[:1]
    )


def _sliceable(values: AnyArray) -> AnyArray:
    """On the CPU, JAX would compile a slice for each chunk."""
    return np.asarray(values) if jax.default_backend() == "cpu" else values
