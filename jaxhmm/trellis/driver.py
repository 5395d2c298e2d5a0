"""Runs an algorithm by the fastest plan that proves its own result."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jaxtyping import Array, Bool, Float, PyTree

from jaxhmm.core.arrays import is_traced
from jaxhmm.core.devices import flatten_mesh, shard
from jaxhmm.core.transforms import anywhere, compiled
from jaxhmm.trellis.arithmetic import AbstractArithmetic, Logs, MaxPlus, Scaled, sparse_sources
from jaxhmm.trellis.passes import Lanes, Pass, Plan, across_devices
from jaxhmm.trellis.problem import AbstractScores, Steps, sequence_sums
from jaxhmm.trellis.schedules import Schedule, Sizes, plans, sequential_plan

Algorithm = Callable[[Lanes], Pass]


class Found(NamedTuple):
    """Each sequence's log-likelihood, and what the algorithm summed and kept. All are padded."""

    log_likelihood: Float[Array, " B"]
    sums: PyTree
    per_step: PyTree
    seam_error: Float[Array, ""]
    handed_back: Float[Array, " K"] | None


def run(
    algorithm: Algorithm,
    model: AbstractScores,
    steps: Steps,
    schedule: Schedule,
    mesh: Mesh | None,
    maximise: bool = False,
    mapped: bool = False,
) -> Found:
    """The algorithm's result, differentiable to any order.

    If `mapped`, the model's arrays and the result's have a leading axis. That is `vmap`, but since
    nothing is traced, only the plans that are needed get compiled.

    The loop that repairs seams has no reverse mode, and it checks values, not derivatives. So
    derivatives come from the sequential plan in logarithms.
    """
    mesh = flatten_mesh(mesh)
    states = model.num_states
    width = max(states**2 if model.varies else states, *(x.shape[1] for x in steps.rows.values()))
    sizes = Sizes(steps.size, states, width, None if mesh is None else mesh.size)
    arithmetics: tuple[AbstractArithmetic, ...] = (Scaled(), Logs())
    if maximise:
        arithmetics = (MaxPlus(),)
    elif states > 16 and sparse_sources(model.support) is not None:
        arithmetics = (Logs(),)
    candidates = plans(schedule, sizes, arithmetics)
    attempt = functools.partial(_attempt_each if mapped else _attempt, mesh=mesh)
    if not is_traced(algorithm, model, steps):
        return _first_sound(candidates, functools.partial(attempt, algorithm, model, steps))

    @eqx.filter_custom_jvp
    def fastest(problem: tuple) -> Found:
        return _first_sound(candidates, functools.partial(attempt, *problem))

    @fastest.def_jvp
    def fastest_jvp(primals: tuple, tangents: tuple) -> tuple[Found, Found]:
        plan = sequential_plan(sizes, arithmetics[-1])
        return eqx.filter_jvp(lambda problem: attempt(*problem, plan)[0], primals, tangents)

    return fastest((algorithm, model, steps))


def _first_sound(candidates: list[Plan], attempt: Callable[[Plan], tuple]) -> Found:
    """Tries the plans in turn, but none that is open to a fault already seen."""
    found, faults = attempt(candidates[0])
    known = not is_traced(faults)
    seen = latest = jax.device_get(faults) if known else faults
    for plan in candidates[1:]:
        futile = (seen[0] & isinstance(plan.arithmetic, Scaled)) | (seen[1] & plan.layout.windowed)
        needed = (latest[0] | latest[1]) & ~futile
        if not known:
            again = functools.partial(attempt, plan)
            found, latest = jax.lax.cond(needed, again, lambda kept=(found, latest): kept)
        elif needed:
            # Outside a transformation, a plan is compiled only if it is needed.
            found, faults = attempt(plan)
            latest = jax.device_get(faults)
        seen = seen | latest
    return found


@compiled
def _attempt_each(
    algorithm: Algorithm, models: AbstractScores, steps: Steps, plan: Plan, mesh: Mesh | None
) -> tuple[Found, Bool[Array, " 2"]]:
    found, faults = eqx.filter_vmap(lambda one: _attempt(algorithm, one, steps, plan, mesh))(models)
    return found, faults[0]


@compiled
def _attempt(
    algorithm: Algorithm, model: AbstractScores, steps: Steps, plan: Plan, mesh: Mesh | None
) -> tuple[Found, Bool[Array, " 2"]]:
    """One plan's result, and whether it underflowed or else left a seam open."""
    mesh = mesh if plan.layout.spread else None
    size = plan.layout.size * (1 if mesh is None else mesh.size)
    rows = jax.tree.map(lambda x: jnp.pad(x, [(0, size - len(x)), (0, 0)]), steps.rows)
    data = {"rows": rows, "marks": steps.marks(size)[:, None]}
    if model.varies:
        data["next_rows"] = jax.tree.map(lambda x: jnp.roll(x, -1, 0), rows)
    arrays, static = eqx.partition((algorithm, model, steps.entry, steps.exit), eqx.is_array)

    def on_device(arrays: PyTree, data: dict) -> tuple[tuple, tuple]:
        algorithm, model, entry, exit = eqx.combine(arrays, static)
        found = algorithm(Lanes(model, data, entry, exit, plan))
        found = found if mesh is None else across_devices(found)
        shared = found.sums, found.seam_error, found.underflow, found.handed_back
        return shared, (found.log_increments, found.per_step)

    shared, (increments, per_step) = (on_device if mesh is None else shard(on_device, mesh))(
        arrays, data
    )
    sums, seam_error, underflow, handed_back = shared
    totals = sequence_sums(increments, steps.lengths)
    underflow = anywhere(underflow | jnp.isnan(totals)) & isinstance(plan.arithmetic, Scaled)
    open_seam = anywhere(seam_error > 0) & ~underflow & (plan.repair.rounds > 1)
    per_step = jax.tree.map(lambda x: x[: steps.size], per_step)
    return Found(totals, sums, per_step, seam_error, handed_back), jnp.stack([underflow, open_seam])
