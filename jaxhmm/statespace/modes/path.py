"""The most probable hidden path."""

import os
from typing import Any

import equinox as eqx
import jax
import numpy as np
import optax
from jax.sharding import Mesh
from jaxtyping import Array, Bool, Float, Int

from jaxhmm.core.arrays import float_dtype, is_traced, namespace
from jaxhmm.core.buckets import bucket, pad_rows, trim_rows
from jaxhmm.core.checkpoint import Checkpoint
from jaxhmm.core.iterate import Iterate, Limits, Status
from jaxhmm.core.notices import warn
from jaxhmm.core.windows import Windows
from jaxhmm.statespace.energy.hessian import with_derivatives
from jaxhmm.statespace.energy.problem import Problem, check_entries, read_problem
from jaxhmm.statespace.energy.window import Window
from jaxhmm.statespace.model import StateSpaceModel
from jaxhmm.statespace.modes.search import AUTOMATIC, Search, choose_strategy
from jaxhmm.statespace.solvers import AbstractSolver, Newton, Optimiser
from jaxhmm.statespace.windows.driver import Driver, require_room_on_host

_PATIENCE = 6


class MapPath(eqx.Module):
    """The result of `map_path`.

    Attributes:
        path: shape (n, d), or `Sequences` for many trials.
        converged: whether the error is within the tolerance.
        error_bound: a proved bound on the Euclidean distance to the exact MAP path, over all steps
            and trials, in the state's units. It is infinite where none is proved.
        error: the root-mean-square error in the units of `tol`: the proved one if that meets the
            tolerance, and otherwise an estimate that does not allow for the worst rounding.
        steps: the solver's steps, in the window that took most.
    """

    path: Any
    converged: Bool[Array, ""]
    error_bound: Float[Array, ""]
    error: Float[Array, ""]
    steps: Int[Array, ""]
    status: Int[Array, ""]

    @property
    def reason(self) -> str:
        """Why the search stopped."""
        return _REASONS[Status(int(self.status))]


_REASONS = {
    Status.CONVERGED: "the tolerance was met",
    Status.RUNNING: "the windows ran once without exchange; more overlap would lower the error",
    Status.STEP_LIMIT: "it reached max_steps; raise that, or use the default solver",
    Status.STALLED: (
        "the error stopped falling. Either tol is beyond this precision (see jax_enable_x64), the "
        "solver's step size is too large or too small, or the energy has no single minimum"
    ),
    Status.DIVERGED: (
        "the path is no longer finite. Lower the solver's step size, or check that the model's "
        "log-density is finite at init"
    ),
}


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
        tol: the root-mean-square error allowed, in units of the prior's stationary scale. Without
            one, the unit is the noise's scale or |x| / 100, whichever is larger. 0 never stops.
        solver: `Newton()` by default, `GradientDescent()`, `Accelerated()` or an optax optimiser.
        windows: how time is cut. `None` solves the path whole.
        init: the path to start from, by default zero.
        mesh: devices to spread the windows over. By default there is one.
        memory: a budget in bytes, beyond which the rows visit the device in groups.
        out: a NumPy array or memory map of shape (n, d) for the path.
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
    init = default_start(given) if init is None else given.read_path(init, "init")
    parts = (given, model.observation.for_data(given.rows.data.y), method, init)
    followed = is_traced(parts)
    problem, observation, method, init = _constant(parts) if followed else parts
    traced = is_traced(limits) or (followed and is_traced(problem, method, init))
    strategy = choose_strategy(problem, method, tol, windows, mesh, memory, traced)
    _check_files(given, out, checkpoint, traced or followed, mesh)
    check_entries(given)  # Last, so that a refusal need not wait for a pass over the data.
    layout = strategy.layout
    run = (model, problem.rows, type(method), method, init, tol, layout.cut, layout.span)
    file = None if checkpoint is None else Checkpoint(checkpoint, run)
    if file:
        file.found()  # Another run's file is refused before `out` is touched.
    driver = Driver(problem, layout)
    search = Search(driver, strategy, method.prepare(problem), observation, limits)
    loop = search.start(init, out)
    loop = search.run_traced(loop) if traced else search.run(loop, file, progress)

    path, status = driver.collect(loop.state.paths[0], out), limits.status(loop)
    if followed and is_traced(given):
        path = _differentiable(given, path)
    if not traced:
        _report(Status(int(status)), loop, tol)
    converged = status == Status.CONVERGED.value
    summary = (converged, loop.state.error_bound, loop.error, loop.steps, status)
    return MapPath(given.as_given(path), *summary)


def _differentiable(problem: Problem, mode: Any) -> Array:
    """The MAP path `mode`, as a function of the problem's parameters and data."""
    size = bucket(problem.steps)
    window = Window.whole(problem.shared, problem.padded(size))
    return trim_rows(with_derivatives(window, pad_rows(mode, size, float_dtype())), problem.steps)


def _report(status: Status, loop: Iterate, tol: float) -> None:
    stop = f"map_path stopped after {loop.steps} steps"
    if status == Status.DIVERGED:
        raise ValueError(f"{stop}: {_REASONS[status]}.")
    if status in (Status.STEP_LIMIT, Status.STALLED):
        message = f"{stop} with error {loop.error:.2g}, above tol={tol:g}: {_REASONS[status]}."
        warn(message, RuntimeWarning)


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
    """Zero, but a little off it for a non-convex energy, where symmetry can make zero a saddle."""
    if problem.convex:
        return None
    prior, xp = problem.shared.prior, namespace(problem.shared.prior)
    return xp.broadcast_to(xp.asarray(prior.noise.spread)[None] / 10, (problem.steps, problem.dim))


def _check_files(problem: Problem, out: Any, checkpoint: Any, traced: bool, mesh: Any) -> None:
    spread = isinstance(mesh, Mesh) and mesh.is_multi_process
    if (traced or spread) and (out is not None or checkpoint is not None):
        raise ValueError(
            "out and checkpoint cannot be used under jit, vmap or grad, or across processes."
        )
    shape, dtype = (problem.steps, problem.dim), float_dtype()
    if out is None:
        return None if spread else require_room_on_host(shape)
    if not (isinstance(out, np.ndarray) and out.flags.writeable and out.shape == shape):
        raise ValueError(f"out must be a writeable NumPy array or memory map of shape {shape}.")
    if out.dtype != dtype:
        raise ValueError(f"out has type {out.dtype}, but the path has type {dtype}.")
    if any(np.may_share_memory(out, part) for part in jax.tree.leaves(problem.rows.data)):
        raise ValueError("out shares memory with the data, which it would overwrite.")


def _constant(tree: Any) -> Any:
    return jax.tree.map(lambda leaf: jax.lax.stop_gradient(leaf) if is_traced(leaf) else leaf, tree)
