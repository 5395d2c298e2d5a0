"""The most probable hidden path."""

import os
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import optax
from jax.sharding import Mesh
from jaxtyping import Array

from jaxhmm.core.iterate import Limits, Status
from jaxhmm.core.windows import Windows
from jaxhmm.runtime import devices, mapped, precision
from jaxhmm.runtime.arrays import float_dtype, is_traced, namespace
from jaxhmm.runtime.buckets import bucket, pad_rows, trim_rows
from jaxhmm.runtime.checkpoint import Checkpoint
from jaxhmm.runtime.identity import program
from jaxhmm.runtime.settings import entry_point
from jaxhmm.statespace.energy.conditioning import needs_float64
from jaxhmm.statespace.energy.hessian import with_derivatives
from jaxhmm.statespace.energy.problem import Problem, Rows, Shared, check_entries, read_problem
from jaxhmm.statespace.energy.window import Window
from jaxhmm.statespace.model import StateSpaceModel
from jaxhmm.statespace.modes.result import MapPath, reported, rounded
from jaxhmm.statespace.modes.search import AUTOMATIC, Search, choose_strategy
from jaxhmm.statespace.solvers import AbstractSolver, Newton, Optimiser
from jaxhmm.statespace.windows.decay import typical_spread
from jaxhmm.statespace.windows.driver import Driver, require_room_on_host

_PATIENCE = 6


@entry_point
def map_path(
    model: StateSpaceModel,
    y: Any,
    tol: float = 1e-4,
    *,
    solver: AbstractSolver | optax.GradientTransformation | None = None,
    max_steps: int | None = None,
    windows: Windows | None = AUTOMATIC,
    inputs: Any = None,
    init: Any = None,
    mesh: Mesh | None = None,
    memory: float | None = None,
    out: np.ndarray | None = None,
    checkpoint: str | os.PathLike | None = None,
    progress: bool | None = None,
) -> MapPath:
    """The path that minimises `model.energy`, in time and memory linear in its length.

    It works under `jit` and `vmap`, and `grad` reaches the model, `y` and `inputs` by implicit
    differentiation.

    Args:
        y: one sequence of shape (n,) or (n, N), or many. NaN is missing.
        tol: the root-mean-square error allowed, in posterior standard deviations. 0 never stops.
        solver: `Newton()` by default, `GradientDescent()`, `Accelerated()` or an optax optimiser.
        windows: how time is cut. `None` solves the path whole.
        init: the path to start from, by default zero.
        mesh: devices to spread the windows over. By default there is one.
        memory: a budget in bytes, beyond which the rows visit the device in groups.
        out: a NumPy array or memory map of shape (n, d) for the path, in float32 or float64.
        checkpoint: a file that the search is saved to as it goes, and resumes from.
        progress: whether to show a bar. By default, on long work in a terminal or notebook.

    >>> from jaxhmm import dynamics, observations
    >>> model = StateSpaceModel(dynamics.LinearGaussian(0.9, 0.19), observations.Poisson())
    >>> result = map_path(model, [0, 1, 3, 0, 2])
    >>> print(np.round(result.path[:, 0], 3), result.converged)
    [-0.087  0.096  0.303  0.165  0.277] True
    """
    given, method = read_problem(model.dynamics, model.observation, y, inputs), _read_solver(solver)
    limits = _read_limits(tol, method.default_max_steps if max_steps is None else max_steps)
    init = None if init is None else given.read_path(init, "init")
    request = _Request(method, limits, init, windows, mesh, memory, progress)
    plain = not is_traced(given, method, limits, init)
    _check_files(given, out, checkpoint, not plain, mesh)
    if not plain:
        return _search(model, given, request, None, None)
    file = None if checkpoint is None else Checkpoint(checkpoint, _identity(model, given, request))

    # A float64 array, as `out` or in the checkpoint, asks for that precision too.
    types = [part.dtype for part in (out, *(file.arrays()[:1] if file else ())) if part is not None]
    wide = needs_float64(model, given) or any(kind != float_dtype() for kind in types)
    if not wide:
        found = _search(model, given, request, out, file)
        # A step size of the user's choosing would diverge in any precision.
        failures = (Status.STALLED, Status.DIVERGED)[: 1 + isinstance(method, Newton)]
        if int(found.status) not in failures or not precision.in_float32():
            return reported(found, tol)
        if file:
            file.found = False
    with precision.float64():
        problem = read_problem(model.dynamics, model.observation, y, inputs)
        room = out if out is None or out.dtype == np.float64 else _scratch_like(out)
        found = _search(precision.cast(model), problem, precision.cast(request), room, file)
        path = found.path.values if problem.many else found.path
        spread = np.asarray(typical_spread(problem, path))
    return reported(rounded(found, problem, spread, tol, out), tol)


class _Request(NamedTuple):
    solver: AbstractSolver
    limits: Limits
    init: Any
    windows: Windows | None
    mesh: Mesh | None
    memory: float | None
    progress: bool | None


def _search(
    model: StateSpaceModel,
    given: Problem,
    request: _Request,
    out: np.ndarray | None,
    file: Checkpoint | None,
) -> MapPath:
    """The search, in the precision that is set."""
    method, limits, init, windows, mesh, memory, progress = request
    observation = precision.cast(model.observation).for_data(given.rows.data.y)
    parts = (given, observation, method, default_start(given) if init is None else init)
    followed = is_traced(parts)
    problem, observation, method, init = _constant(parts) if followed else parts
    traced = is_traced(limits) or (followed and is_traced(problem, method, init))
    strategy = choose_strategy(problem, method, limits.tol, windows, mesh, memory, traced)
    if out is None and not getattr(mesh, "is_multi_process", False):
        require_room_on_host((given.steps, given.dim))
    check_entries(given)  # Last, so that a refusal need not wait for a pass over the data.
    driver = Driver(problem, strategy.layout)
    search = Search(driver, strategy, method.prepare(problem), observation, limits)
    loop = search.start(init, out)
    loop = search.run_traced(loop) if traced else search.run(loop, file, progress)

    path, status = driver.collect(loop.state.paths[0], out), limits.status(loop)
    if followed and is_traced(given):
        path = _differentiable(given, path)
    converged = status == Status.CONVERGED.value
    summary = (converged, loop.state.error_bound, loop.error, loop.steps, status)
    result = MapPath(given.as_given(path), *summary)
    return reported(result, limits.tol) if followed and not traced else result


def _identity(model: StateSpaceModel, problem: Problem, request: _Request) -> tuple:
    """All that decides the result, but for `max_steps`, which may be raised."""

    def one_step(solver: AbstractSolver, shared: Shared, rows: Rows, x: Array) -> tuple:
        window = Window.whole(shared, rows)
        return window.terms(x), solver.step(window, solver.init(window, x), jax.numpy.int32(0))

    rows, solver = problem.first_rows(), request.solver
    x = np.zeros((len(rows.position), problem.dim), float_dtype())
    code = program(one_step, solver.prepare(problem), problem.shared, rows, x)
    layout = request.windows, request.memory, len(devices.workers(request.mesh))
    terms = request.init, request.limits.tol
    return model, problem.shared, problem.rows, solver, terms, layout, code


def _scratch_like(out: np.ndarray) -> np.ndarray:
    """Room for a float64 path, beside `out` if that is a file."""
    if isinstance(out, np.memmap) and out.filename:
        return mapped.scratch(Path(out.filename).parent, out.shape, np.dtype(np.float64))
    return np.empty(out.shape)


def _differentiable(problem: Problem, mode: Any) -> Array:
    """The MAP path `mode`, as a function of the problem's parameters and data."""
    size = bucket(problem.steps)
    window = Window.whole(problem.shared, problem.padded(size))
    return trim_rows(with_derivatives(window, pad_rows(mode, size, float_dtype())), problem.steps)


def _read_solver(solver: Any) -> AbstractSolver:
    if isinstance(solver, optax.GradientTransformation):
        return Optimiser(solver)
    if not isinstance(solver, AbstractSolver | None):
        raise ValueError(
            f"solver is {solver!r}, but it must be Newton(), GradientDescent(), Accelerated() or "
            "an optax optimiser."
        )
    return Newton() if solver is None else solver


def _read_limits(tol: Any, max_steps: Any) -> Limits:
    if not (is_traced(tol) or (np.ndim(tol) == 0 and 0 <= tol < np.inf)):
        raise ValueError(f"tol is {tol!r}, but it must be a number of at least 0.")
    if not (is_traced(max_steps) or (isinstance(max_steps, int | np.integer) and max_steps >= 1)):
        raise ValueError(f"max_steps is {max_steps!r}, but it must be a whole number above 0.")
    return Limits(tol, namespace(max_steps).minimum(max_steps, 2**30), _PATIENCE)


def default_start(problem: Problem) -> Any:
    """Zero, or for a non-convex energy a little off the start's mean, which may be a saddle."""
    if problem.convex:
        return None
    prior, xp = problem.shared.prior, namespace(problem.shared.prior)
    mean = getattr(prior.start, "mean", None)
    level = xp.asarray(prior.noise.spread) / 10 + (0 if mean is None else xp.asarray(mean))
    return xp.broadcast_to(level[None], (problem.steps, problem.dim))


def _check_files(problem: Problem, out: Any, checkpoint: Any, traced: bool, mesh: Any) -> None:
    spread = isinstance(mesh, Mesh) and mesh.is_multi_process
    if (traced or spread) and (out is not None or checkpoint is not None):
        raise ValueError(
            "out and checkpoint cannot be used under jit, vmap or grad, or across processes."
        )
    shape, dtype = (problem.steps, problem.dim), float_dtype()
    if out is None:
        return
    if not (isinstance(out, np.ndarray) and out.flags.writeable and out.shape == shape):
        raise ValueError(f"out must be a writeable NumPy array or memory map of shape {shape}.")
    if out.dtype != dtype and not (out.dtype == np.float64 and precision.in_float32()):
        raise ValueError(f"out has type {out.dtype}, but the path has type {dtype}.")
    if any(np.may_share_memory(out, part) for part in jax.tree.leaves(problem.rows.data)):
        raise ValueError("out shares memory with the data, which it would overwrite.")


def _constant(tree: Any) -> Any:
    return jax.tree.map(lambda leaf: jax.lax.stop_gradient(leaf) if is_traced(leaf) else leaf, tree)
