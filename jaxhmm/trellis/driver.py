"""Runs an algorithm by the fastest plan that proves its own result."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Bool, Float, PyTree

from jaxhmm.core.batching import anywhere
from jaxhmm.runtime.arrays import AnyArray, is_traced
from jaxhmm.runtime.devices import count_devices, flatten_mesh, shard
from jaxhmm.runtime.programs import compiled
from jaxhmm.trellis.arithmetic import Logs, MaxPlus, Scaled, sparse_sources
from jaxhmm.trellis.layout import Fetch
from jaxhmm.trellis.passes import Lanes, Pass, Plan, across_devices
from jaxhmm.trellis.problem import AbstractScores, Steps, sequence_sums
from jaxhmm.trellis.schedules import Schedule, Sequential, Sizes, plans

Algorithm = Callable[[Lanes], Pass]
Faults = Bool[AnyArray, " 2"]
"""Whether a plan underflowed, and whether it left a seam open."""

_SCALED, _LOGS, _MAX_PLUS = Scaled(), Logs(), MaxPlus()


class Found(NamedTuple):
    """Each sequence's log-likelihood, their `total`, and what the algorithm summed and kept.

    Sequences and steps are padded. A `windowed` result shows that the chain forgets its errors.
    """

    log_likelihood: Float[Array, " B"]
    total: Float[Array, ""]
    sums: PyTree
    per_step: PyTree
    seam_error: Float[Array, ""]
    handed_on: Float[Array, " K"] | None
    handed_back: Float[Array, " K"] | None
    windowed: Bool[Array, ""]


def run(
    algorithm: Algorithm,
    model: AbstractScores,
    steps: Steps,
    schedule: Schedule,
    mesh: Mesh | None,
    maximise: bool = False,
) -> Found:
    """The algorithm's result, differentiable to any order.

    The loop that repairs seams has no reverse mode, and it checks values, not derivatives. So
    derivatives come from the sequential plan in logarithms.
    """
    if not is_traced(algorithm, model, steps):
        with jax.core.eval_context():
            return first_sound(algorithm, model, steps, schedule, mesh, maximise)

    @eqx.filter_custom_jvp
    def fastest(problem: tuple) -> Found:
        return first_sound(*problem, schedule=schedule, mesh=mesh, maximise=maximise, plain=False)

    @fastest.def_jvp
    def fastest_jvp(primals: tuple, tangents: tuple) -> tuple[Found, Found]:
        plan = candidates(model, steps, Sequential(), None, maximise)[-1]
        return eqx.filter_jvp(
            lambda problem: attempt(*problem, plan=plan, mesh=None)[0], primals, tangents
        )

    return fastest((algorithm, model, steps))


def candidates(
    model: AbstractScores,
    steps: Steps,
    schedule: Schedule,
    mesh: Mesh | None,
    maximise: bool = False,
    plain: bool = True,
) -> tuple[Plan, ...]:
    """The plans for this problem, fastest first."""
    states = model.num_states
    width = max(states**2 if model.varies else states, *(x.shape[1] for x in steps.rows.values()))
    itemsize, devices = steps.rows["y"].dtype.itemsize, None if mesh is None else mesh.size
    sizes = Sizes(steps.size, states, width, itemsize, devices, plain)
    if maximise:
        return plans(schedule, sizes, (_MAX_PLUS,))
    sparse = states > 16 and sparse_sources(model.support) is not None
    return plans(schedule, sizes, (_LOGS,) if sparse else (_SCALED, _LOGS))


def futile(plan: Plan, seen: Faults) -> Bool[AnyArray, ""]:
    """Whether the plan is open to a fault that an earlier one has met."""
    return (seen[0] & isinstance(plan.arithmetic, Scaled)) | (seen[1] & plan.layout.windowed)


def first_sound(
    algorithm: Algorithm,
    model: AbstractScores,
    steps: Steps,
    schedule: Schedule,
    mesh: Mesh | None,
    maximise: bool = False,
    plain: bool = True,
) -> Found:
    """The result of the first plan with no fault. A `plain` call is in no transformation."""
    mesh = flatten_mesh(mesh)
    first, *fallbacks = candidates(model, steps, schedule, mesh, maximise, plain)
    try_plan = _attempt_on_one_core if plain and first.one_core else attempt
    found, faults = try_plan(algorithm, model, steps, first, mesh)
    if not fallbacks:
        return found
    known = not is_traced(faults)
    seen = latest = np.asarray(faults) if known else faults
    for plan in fallbacks:
        if known and not any(latest):
            break
        again = functools.partial(try_plan, algorithm, model, steps, plan, mesh)
        if not known:
            needed = latest.any() & ~futile(plan, seen)
            found, latest = jax.lax.cond(needed, again, lambda kept=(found, latest): kept)
        elif not futile(plan, seen):
            # Where the faults can be read, a plan is compiled only if it is needed.
            found, faults = again()
            latest = np.asarray(faults)
        seen = seen | latest
    return found


def marked_rows(model: AbstractScores, steps: Steps, size: int) -> dict:
    """All that the blocks are cut from, as `size` rows."""
    rows = jax.tree.map(lambda x: jnp.pad(x, [(0, size - len(x)), (0, 0)]), steps.rows)
    data = {"rows": rows, "marks": steps.marks(size)[:, None]}
    if model.varies:
        data["next_rows"] = jax.tree.map(lambda x: jnp.roll(x, -1, 0), rows)
    return data


def _attempt(
    algorithm: Algorithm,
    model: AbstractScores,
    steps: Steps,
    plan: Plan,
    mesh: Mesh | None,
    fetch: Fetch | None = None,
) -> tuple[Found, Faults]:
    """One plan's result, which holds unless it has faults. A loop may bring its own `fetch`."""
    mesh = mesh if plan.layout.spread else None
    data = marked_rows(model, steps, plan.layout.size * count_devices(mesh))
    edges, many = (steps.entry, steps.exit, steps.resumed), len(steps.lengths) > 1
    stand_in = {name: rows[:1].T for name, rows in steps.rows.items()}
    arrays, static = eqx.partition((algorithm, model, stand_in, edges), eqx.is_array)

    def on_device(arrays: PyTree, data: dict) -> tuple[Any, tuple]:
        algorithm, model, stand_in, edges = eqx.combine(arrays, static)
        reader = fetch or plan.layout.reader(data)
        found = algorithm(Lanes(model, reader, stand_in, edges, plan, many))
        found = found if mesh is None else across_devices(found)
        rows = found.log_increments, found.per_step
        return found._replace(log_increments=None, per_step=None), rows

    everywhere = on_device if mesh is None else shard(on_device, mesh)
    shared, (increments, per_step) = everywhere(arrays, data)
    lengths = jnp.asarray(steps.lengths)
    totals = sequence_sums(increments, lengths) if many else jnp.ravel(shared.log_likelihood)
    scaled = isinstance(plan.arithmetic, Scaled)
    underflow = anywhere(shared.underflow | jnp.isnan(totals + shared.seam_error)) & scaled
    open_seam = anywhere(shared.seam_error > 0) & ~underflow & (plan.repair.rounds > 1)
    per_step = jax.tree.map(lambda x: x[: steps.size], per_step)
    edges = shared.handed_on, shared.handed_back, jnp.array(plan.layout.windowed)
    found = Found(totals, totals.sum(), shared.sums, per_step, shared.seam_error, *edges)
    return found, jnp.stack([underflow, open_seam])


attempt, _attempt_on_one_core = compiled(_attempt), compiled(_attempt, one_core=True)
