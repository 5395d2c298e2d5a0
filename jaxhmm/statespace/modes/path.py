"""The most probable hidden path."""

import os
from pathlib import Path
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array

from jaxhmm.core.iterate import Status, StoppingRule
from jaxhmm.core.reader import keeps_labels
from jaxhmm.core.types import Optimizer, Series
from jaxhmm.core.windows import Windows
from jaxhmm.runtime import mapped, precision
from jaxhmm.runtime.arrays import AnyArray, float_dtype, is_traced, known, namespace
from jaxhmm.runtime.buckets import bucket, pad_rows, trim_rows
from jaxhmm.runtime.identity import program
from jaxhmm.runtime.loop import Loop
from jaxhmm.runtime.programs import compiled_for
from jaxhmm.runtime.settings import entry_point
from jaxhmm.runtime.tuning import tuning
from jaxhmm.statespace.energy.conditioning import needs_float64
from jaxhmm.statespace.energy.hessian import with_derivatives
from jaxhmm.statespace.energy.problem import Dataset, Problem, check_entries, values_of
from jaxhmm.statespace.energy.window import Rows, Shared, WindowEnergy
from jaxhmm.statespace.kalman.posterior import is_stiff, posterior, rounded_beside
from jaxhmm.statespace.model import StateSpaceModel
from jaxhmm.statespace.modes.result import MapPath, reported, rounded
from jaxhmm.statespace.modes.search import Search, Strategy, choose_strategy
from jaxhmm.statespace.solvers import AbstractSolver, Newton, Optimiser
from jaxhmm.statespace.windows.decay import typical_condition, typical_spread
from jaxhmm.statespace.windows.driver import require_room_on_host
from jaxhmm.statespace.windows.plan import AUTOMATIC

Tree = TypeVar("Tree")
_PATIENCE = 6


@entry_point
@keeps_labels
def map_path(
    model: StateSpaceModel,
    y: Series,
    tol: float = 1e-4,
    *,
    solver: AbstractSolver | Optimizer | None = None,
    max_steps: int | None = None,
    windows: Windows | None = AUTOMATIC,
    inputs: Series | None = None,
    init: Series | None = None,
    mesh: Mesh | None = None,
    memory: float | None = None,
    out: np.ndarray | None = None,
    checkpoint: str | os.PathLike | None = None,
    progress: bool | None = None,
) -> MapPath:
    """The path ξ = argmin U(x), for U = -log p(x, y), in time and memory linear in its length.

    It works under `jit` and `vmap`, and `grad` reaches the model, `y` and `inputs` by implicit
    differentiation.

    Args:
        model: the dynamics and the observations.
        y: one sequence of shape (n,) or (n, N), or many. NaN is missing.
        tol: the root-mean-square error allowed, in posterior standard deviations. 0 never stops.
        solver: `Newton()` by default, `GradientDescent()`, `Accelerated()` or an optax optimiser.
        max_steps: the most steps of the solver. The default depends on the solver.
        windows: how time is cut. `None` solves the path whole.
        inputs: covariates of shape (n,) or (n, p), in sequences like those of `y`.
        init: the path to start from, by default zero.
        mesh: devices to spread the windows over. By default there is one.
        memory: a budget in bytes, beyond which the rows visit the device in groups.
        out: a NumPy array or memory map of shape (n, d) for the path, in float32 or float64.
        checkpoint: a file that the search is saved to as it goes, and resumes from.
        progress: whether to show a bar. By default, on long work in a terminal or notebook.

    Returns:
        A `MapPath`, whose `path` has shape (n, d). If the search stalls or reaches `max_steps`,
        `converged` is false, and a plain call gives a `RuntimeWarning`.

    Raises:
        ValueError: if the data or an option does not fit the model or the memory, if the
            checkpoint is another run's, or if the solver diverges in a plain call.

    >>> from jaxhmm import dynamics, observations
    >>> model = StateSpaceModel(dynamics.LinearGaussian(0.9, 0.19), observations.Poisson())
    >>> result = map_path(model, [0, 1, 3, 0, 2])
    >>> print(np.round(result.path, 3).T, result.converged)
    [[-0.087  0.096  0.303  0.165  0.277]] True
    """
    problem = Dataset.read(y, inputs).joined(model.dynamics, model.observation)
    request = read_request(problem, tol, init, solver, max_steps)._replace(
        windows=windows, mesh=mesh, memory=memory, out=out, checkpoint=checkpoint, progress=progress
    )
    _check_files(problem, request)
    options = mesh, memory, out, checkpoint
    usual = (
        isinstance(request.solver, Newton)
        and windows in (AUTOMATIC, None)
        and all(x is None for x in options)
    )
    if not usual:
        problem.shared.require_density("A solver, windows, mesh, memory, out or checkpoint")
    elif problem.shared.needs_kalman or is_stiff(problem):
        return _by_kalman(model, check_entries(problem), request.rule)
    return reported(find_path(model, problem, request._replace(checked=False)), tol)


class Request(NamedTuple):
    """The options of `map_path`, and whether the entries of the data have been `checked`."""

    solver: AbstractSolver
    rule: StoppingRule
    init: AnyArray | None
    windows: Windows | None = AUTOMATIC
    mesh: Mesh | None = None
    memory: float | None = None
    out: np.ndarray | None = None
    checkpoint: str | os.PathLike | None = None
    progress: bool | None = None
    checked: bool = True


def read_request(
    problem: Problem,
    tol: float,
    init: Series | None,
    solver: AbstractSolver | Optimizer | None = None,
    max_steps: int | None = None,
) -> Request:
    if isinstance(solver, Optimizer):
        solver = Optimiser(solver)
    if not isinstance(solver, AbstractSolver | None):
        raise ValueError(
            f"solver is {solver!r}, but it must be Newton(), GradientDescent(), Accelerated() or "
            "an optax optimiser."
        )
    solver = Newton() if solver is None else solver
    max_steps = solver.default_max_steps if max_steps is None else max_steps
    if not (is_traced(tol) or (np.ndim(tol) == 0 and 0 <= tol < np.inf)):
        raise ValueError(f"tol is {tol!r}, but it must be a number of at least 0.")
    if not (is_traced(max_steps) or (isinstance(max_steps, int | np.integer) and max_steps >= 1)):
        raise ValueError(f"max_steps is {max_steps!r}, but it must be a whole number above 0.")
    rule = StoppingRule(tol, namespace(max_steps).minimum(max_steps, 2**30), _PATIENCE)
    return Request(solver, rule, None if init is None else problem.read_path(init, "init"))


def find_path(model: StateSpaceModel, problem: Problem, request: Request) -> MapPath:
    """The search, in float64 where float32 would not do. It does not warn of a failure."""
    if is_traced(problem, request):
        return _search(problem, request, Loop(request.progress))
    out, file, single = request.out, request.checkpoint, precision.in_float32()

    def open_loop(problem: Problem) -> Loop:
        return Loop(request.progress, file, lambda: (single, _identity(model, problem, request)))

    if not (needs_float64(model, problem) or (out is not None and out.dtype != float_dtype())):
        try:
            host = open_loop(problem)
        except ValueError:
            # The file may be that of a search that turned to float64. If not, it is refused below.
            if not single:
                raise
        else:
            result = _search(problem, request, host)
            # A step size of the user's choosing would diverge in any precision.
            failures = (Status.STALLED, Status.DIVERGED)[: 1 + isinstance(request.solver, Newton)]
            if int(result.status) not in failures or not single:
                return result
            request = request._replace(checked=True)
            if file is not None:
                Path(file).unlink(missing_ok=True)
    with precision.float64():
        problem = problem.joined(model.dynamics, model.observation)
        host = open_loop(problem)
        room = out if out is None or out.dtype == np.float64 else _scratch_like(out)
        result = _search(problem, precision.cast(request._replace(out=room)), host)
        spread = np.asarray(typical_spread(problem, values_of(result.path)))
    return rounded(result, problem, spread, float(request.rule.tol), out)


def first_sweep(problem: Problem, request: Request, whole: bool) -> AnyArray | None:
    """The path after one sweep, unchecked, for a caller that can judge it at less cost.

    It is `None` if the path must be cut into windows, but was wanted `whole`.
    """
    strategy = _strategy(problem, request)
    if whole and not strategy.plan.whole:
        return None
    search = Search.of(problem, request.solver, request.rule, strategy)
    (x,) = search.start(_start(problem, request), None).state.paths
    xp = jnp if strategy.plan.traced else np
    return search.driver.collect(search.solve_windows(x, search.rule.max_steps, xp)[0])


def default_start(problem: Problem) -> AnyArray | None:
    """Zero, or for a non-convex energy a little off the start's mean, which may be a saddle."""
    if problem.shared.convex:
        return None
    prior, xp = problem.shared.prior, namespace(problem.shared.prior)
    mean = getattr(prior.start, "mean", None)
    level = xp.asarray(prior.noise.spread) / 10 + (0 if mean is None else xp.asarray(mean))
    return xp.broadcast_to(level[None], (problem.steps, problem.dim))


def _by_kalman(model: StateSpaceModel, problem: Problem, rule: StoppingRule) -> MapPath:
    """Newton's method on the path's noises, which proves no bound."""
    widened = precision.in_float32() and not is_traced(problem, rule)
    with precision.float64(widened):
        problem = problem.joined(model.dynamics, model.observation) if widened else problem
        found = known(posterior(problem, rule.tol, rule.max_steps))
        path, xp = trim_rows(found.mode, problem.steps), namespace(found)
    if widened:
        variances = np.diagonal(found.covariances[: problem.steps], axis1=1, axis2=2)
        path = rounded_beside(path, variances.clip(0) ** 0.5)[0]
    error = xp.where(xp.isfinite(found.terms).all(), found.error, np.nan)
    stopped = xp.where(found.steps < rule.max_steps, Status.STALLED, Status.STEP_LIMIT)
    status = xp.where(error <= rule.tol, Status.CONVERGED, stopped)
    return MapPath(
        problem.as_given(path), error <= rule.tol, xp.full((), np.inf), error, found.steps, status
    )


def _search(given: Problem, request: Request, host: Loop) -> MapPath:
    """The search, in the precision that is set."""
    # Under `grad` alone the values are known, and the search is that of a plain call.
    problem, request = _without_derivatives((given, request))
    strategy = _strategy(problem, request)
    # After the plan, so that a refusal need not wait for a pass over the data.
    if not request.checked:
        check_entries(given)
    search = Search.of(problem, request.solver, request.rule, strategy)
    loop = search.start(_start(problem, request), request.out)
    # Newton's method takes few turns, so an accelerator need not stop between them.
    unwatched = request.checkpoint is None and not request.progress and strategy.plan.resident
    traced = strategy.plan.traced
    at_once = traced or (unwatched and not tuning().cpu and isinstance(search.solver, Newton))
    loop = search.run(loop, None if at_once else host)

    path = search.driver.collect(loop.state.paths[0], request.out)
    if is_traced(given):
        window = WindowEnergy.whole(given.shared, given.padded())
        mode = pad_rows(path, bucket(given.steps), float_dtype())
        path = trim_rows(compiled_for(with_derivatives, given.entries)(window, mode), given.steps)
    status = search.rule.status(loop, jnp if traced else np)
    converged, bound = status == Status.CONVERGED.value, loop.state.error_bound
    return MapPath(given.as_given(path), converged, bound, loop.error, loop.steps, status)


def _strategy(problem: Problem, request: Request) -> Strategy:
    solver, rule, _, windows, mesh, memory, *_ = request
    strategy = choose_strategy(problem, solver, rule.tol, windows, mesh, memory, is_traced(request))
    if request.out is None and not getattr(mesh, "is_multi_process", False):
        require_room_on_host((problem.steps, problem.dim))
    return strategy


def _start(problem: Problem, request: Request) -> AnyArray | None:
    return default_start(problem) if request.init is None else request.init


def _identity(model: StateSpaceModel, problem: Problem, request: Request) -> tuple:
    """All that decides the result, but for `max_steps`, which may be raised."""

    def one_step(solver: AbstractSolver, shared: Shared, rows: Rows, x: Array) -> tuple:
        window = WindowEnergy.whole(shared, rows)
        return window.terms(x), solver.step(window, solver.init(window, x), jnp.int32(0))

    rows, solver = problem.first_rows(), request.solver
    x = np.zeros((len(rows.position), problem.dim), float_dtype())
    prepared = solver.prepared(lambda: typical_condition(problem))
    code = program(one_step, prepared, problem.shared, rows, x)
    layout = request.windows, request.memory, getattr(request.mesh, "size", tuning().cores)
    return model, problem.shared, problem.rows, solver, request.init, request.rule.tol, layout, code


def _scratch_like(out: np.ndarray) -> np.ndarray:
    """Room for a float64 path, beside `out` if that is a file."""
    if isinstance(out, np.memmap) and out.filename:
        return mapped.scratch(Path(out.filename).parent, out.shape, np.dtype(np.float64))
    return np.empty(out.shape)


def _check_files(problem: Problem, request: Request) -> None:
    out, shape, dtype = request.out, (problem.steps, problem.dim), float_dtype()
    elsewhere = is_traced(problem, request) or getattr(request.mesh, "is_multi_process", False)
    if elsewhere and (out is not None or request.checkpoint is not None):
        raise ValueError(
            "out and checkpoint cannot be used under jit, vmap or grad, or across processes."
        )
    if out is None:
        return
    if not (isinstance(out, np.ndarray) and out.flags.writeable and out.shape == shape):
        raise ValueError(f"out must be a writeable NumPy array or memory map of shape {shape}.")
    if out.dtype != dtype and not (out.dtype == np.float64 and precision.in_float32()):
        raise ValueError(f"out has type {out.dtype}, but the path has type {dtype}.")
    if any(np.may_share_memory(out, part) for part in jax.tree.leaves(problem.rows.data)):
        raise ValueError("out shares memory with the data, which it would overwrite.")


def _without_derivatives(tree: Tree) -> Tree:
    if not is_traced(tree):
        return tree
    return jax.tree.map(lambda leaf: jax.lax.stop_gradient(leaf) if is_traced(leaf) else leaf, tree)
