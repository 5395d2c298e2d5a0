"""The search for the MAP path: sweeps of a solver over the windows, each followed by a check."""

import functools
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array

from jaxhmm.core.iterate import Iterate, Limits, Status, iterate
from jaxhmm.core.windows import Windows
from jaxhmm.runtime import devices
from jaxhmm.runtime.arrays import float_dtype, is_traced, known, namespace
from jaxhmm.runtime.checkpoint import Checkpoint
from jaxhmm.runtime.progress import progress_bar
from jaxhmm.statespace.algebra.matrices import Path
from jaxhmm.statespace.energy.problem import Problem
from jaxhmm.statespace.energy.window import Window
from jaxhmm.statespace.modes.error import measure_error
from jaxhmm.statespace.observations import AbstractObservation
from jaxhmm.statespace.solvers import AbstractSolver, Newton
from jaxhmm.statespace.solvers.opening import has_opening, open_window
from jaxhmm.statespace.windows.decay import choose_overlap
from jaxhmm.statespace.windows.driver import Driver
from jaxhmm.statespace.windows.layout import Layout, plan

AUTOMATIC = Windows()
# Long enough that swapping edges costs little beside the steps in between.
_MARCHING_OVERLAP = 31


class Strategy(NamedTuple):
    """How the search will go.

    Attributes:
        opening: the overlap for `open_window`, if that is to make the first pass.
        widen_after: the steps after which windows that are too narrow give way to the widest.
    """

    layout: Layout
    opening: int | None
    widen_after: int


def choose_strategy(
    problem: Problem,
    solver: AbstractSolver,
    tol: Any,
    windows: Windows | None,
    mesh: Mesh | None,
    memory: float | None,
    traced: bool,
) -> Strategy:
    @functools.cache
    def overlap() -> int:
        marching = solver.reach_one and (windows is None or windows.exchange)
        return _MARCHING_OVERLAP if marching else choose_overlap(problem, 3 * tol)

    ours = windows == AUTOMATIC
    opens = ours and isinstance(solver, Newton) and has_opening(problem)
    opens = opens and devices.on_cpu(devices.flatten_mesh(mesh))
    layout = plan(problem, windows, overlap, mesh, memory, 1 + solver.extra_paths, traced, opens)
    # Our windows widen at once, and the user's only in the end.
    widen_after = 1 if ours else solver.default_max_steps // 10
    return Strategy(layout, overlap() if opens else None, widen_after)


class Found(NamedTuple):
    """The paths of the solver's state, with the bound on the error of the first."""

    paths: tuple[Any, ...]
    error_bound: Any


class Search(NamedTuple):
    """One solver at work on one problem.

    Attributes:
        observation: as the model has it, with its tables.
    """

    driver: Driver
    strategy: Strategy
    solver: AbstractSolver
    observation: AbstractObservation
    limits: Limits

    def start(self, init: Any, out: np.ndarray | None) -> Iterate:
        place, zero = self.driver.place, (self.driver.problem.dim,)
        x = place(zero if init is None else init, out)
        paths = (x, *(place(zero) for _ in range(self.solver.extra_paths)))
        return Iterate.start(Found(paths, np.asarray(np.inf, float_dtype())))

    def run(self, loop: Iterate, file: Checkpoint | None, progress: bool | None) -> Iterate:
        """The search on known values, from Python: it shows its progress and saves it."""
        driver, limits, once = self.driver, self.limits, not self.driver.layout.cut.frozen
        loop = file.load(loop) if file else loop
        total = limits.max_steps if driver.layout.resident else driver.problem.steps
        with progress_bar(total, "MAP path", progress) as bar:

            def show_rows(done: int) -> None:
                bar.update(done - bar.n)

            def turn(loop: Iterate) -> Iterate:
                loop = self._turn(loop, wide=loop.steps >= self.strategy.widen_after)
                if driver.layout.resident:
                    bar.update(int(loop.steps) - bar.n)
                if file and not np.isnan(loop.error):
                    file.save(loop, force=once or limits.status(loop) != Status.RUNNING)
                return loop

            driver.on_rows = show_rows
            if once:
                return loop if loop.steps else turn(loop)
            return iterate(turn, loop, limits, compiled=False)

    def run_traced(self, loop: Iterate) -> Iterate:
        """The search in one program. Each width of window is compiled, so only ours widen."""
        layout, opening, widen_after = self.strategy
        if not layout.cut.frozen:
            return self._turn(loop, wide=False)
        widens = widen_after == 1 and (opening is not None or not layout.whole)
        if widens and not self.solver.reach_one:
            loop = self._turn(loop, wide=False)
        return iterate(lambda loop: self._turn(loop, widens), loop, self.limits)

    def _turn(self, loop: Iterate, wide: bool) -> Iterate:
        """Moves the path on, if `wide` in the widest windows, and measures its error."""
        tol, left = self.limits.tol, self.limits.max_steps - loop.steps
        if self.solver.reach_one and self.driver.layout.cut.frozen:
            paths, steps = self._march(loop.state.paths, loop.steps, left)
            wanted = (tol > 0) | (steps >= left)
        else:
            (paths, steps), wanted = self._solve_windows(loop.state.paths, left, wide), True
        bound, error = measure_error(self.driver, self.observation, paths[0], tol, wanted)
        # Read last, so that the check is sent off while the solver is still at work.
        return loop.after(Found(paths, bound), known(steps), error)

    def _march(self, paths: tuple, done: Any, left: Any) -> tuple[tuple, Any]:
        """Steps in unison. An edge's error moves one row a step, so a halo lasts for its width."""
        xp, layout = namespace(done, left), self.driver.layout
        steps = xp.maximum(self.solver.steps_per_check, done // 4)
        stride = steps if layout.whole else layout.cut.halo
        rounds = -(-xp.minimum(steps, left) // stride)
        steps = xp.minimum(rounds * stride, left)
        counts = tuple(xp.asarray(count, np.int32) for count in (done, stride, steps))
        return self.driver.sweep(_march, paths, (self.solver, *counts), rounds=rounds)[0], steps

    def _solve_windows(self, paths: tuple, left: Any, wide: bool) -> tuple[tuple, Any]:
        """Solves each window on its own. With frozen edges, this is Schwarz's iteration."""
        (layout, opening, _), driver, (x, *others) = self.strategy, self.driver, paths
        tol, steps = self.limits.tol, 0
        if opening is not None and not wide:
            # From a stationary start, an open edge has the right law, and is the better guess.
            cut = layout.cut._replace(frozen=not driver.problem.shared.prior.starts_stationary)
            limits = window_limits(tol, left, 5 if self.observation.quadratic else 100)
            x, totals = driver.sweep(open_window, x, (limits, opening), cut=cut)
            steps, gave_up = known(totals.max)
            if is_traced(gave_up) or not gave_up or steps >= left:
                return (x, *others), steps
        limits = window_limits(tol, left - steps, 30 if driver.problem.separable else 5)
        cut = layout.widest if wide else layout.cut
        x, totals = driver.sweep(_solve_window, x, (self.solver, limits), cut=cut)
        return (x, *others), steps + known(totals.max) if steps else totals.max


def window_limits(tol: Any, max_steps: Any, margin: float = 30) -> Limits:
    """Windows aim below the tolerance, so that the proved bound, which is looser, can meet it.

    Where states interact it seldom can, and each step costs more, so a small margin is better.
    """
    xp, dtype = namespace(tol, max_steps), float_dtype()
    aim = xp.where(tol > 0, xp.maximum(tol / margin, np.finfo(dtype).eps), 0)
    return Limits(aim.astype(dtype), xp.asarray(max_steps, np.int32), patience=25)


def _march(window: Window, paths: tuple, args: tuple, index: Array) -> tuple[tuple, None]:
    solver, done, stride, steps = args
    count = jnp.minimum(stride, steps - index * stride)
    return solver.run(window, paths, done + index * stride, count), None


def _solve_window(window: Window, x: Path, args: tuple, index: Array) -> tuple[Path, Array]:
    solver, limits = args
    loop = solver.minimise(window, x, limits)
    return loop.state[0], loop.steps
