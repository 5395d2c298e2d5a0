"""The search for the MAP path: sweeps of a solver over the windows, each followed by a check."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxhmm.core.arrays import float_dtype, namespace
from jaxhmm.core.iterate import Iterate, Limits, known, when
from jaxhmm.statespace.algebra.matrices import Path, where_rows
from jaxhmm.statespace.energy.hessian import solve_hessian
from jaxhmm.statespace.energy.window import Window
from jaxhmm.statespace.modes import certificate
from jaxhmm.statespace.observations import AbstractObservation
from jaxhmm.statespace.solvers import AbstractSolver
from jaxhmm.statespace.windows.decay import safe_overlap
from jaxhmm.statespace.windows.driver import Driver

# Newton's step is within a few percent of a small error, and windows may hide a tenth of it.
_ESTIMATE_MARGIN = 1.25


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
    solver: AbstractSolver
    observation: AbstractObservation
    limits: Limits

    def turn(self, loop: Iterate, wide: bool = False) -> Iterate:
        """Moves the path on, if `wide` in the widest windows, and measures its error."""
        left = self.limits.max_steps - loop.steps
        if self.solver.reach_one and self.driver.layout.cut.frozen:
            paths, steps = self._march(loop.state.paths, loop.steps, left)
        else:
            paths, steps = self._solve_windows(loop.state.paths, left, wide)
        bound, error = self._measure(paths[0], (self.limits.tol > 0) | (steps >= left))
        return loop.after(Found(paths, bound), steps, error)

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
        layout = self.driver.layout
        limits = window_limits(self.limits.tol, left, 30 if self.driver.problem.separable else 5)
        cut = layout.widest if wide else layout.cut
        x, steps = self.driver.sweep(_solve_window, paths[0], (self.solver, limits), cut=cut)
        return (x, *paths[1:]), known(steps.max)

    def _estimate(self, x: Any, count: Any) -> Any:
        """The size of Newton's step, from windows that are wide whatever the solver's are."""
        layout, problem = self.driver.layout, self.driver.problem
        cut, alone = layout.widest, layout.widest.length >= problem.steps
        overlap = problem.steps if layout.whole else safe_overlap(problem)
        forgets = overlap < min(2 * layout.cut.length, layout.span, problem.steps)
        if forgets:
            cut = layout.cut._replace(overlap=overlap, frozen=True)
        _, totals = self.driver.sweep(_newton_squares, x, not (alone or forgets), cut=cut)
        squares = known(totals.sum)
        return _ESTIMATE_MARGIN * namespace(squares).sqrt(squares / count)

    def _measure(self, x: Any, wanted: Any) -> tuple[Any, Any]:
        """The proved bound, and the error in the units of the tolerance: proved, or estimated."""
        driver, unknown = self.driver, np.asarray(np.inf, float_dtype())
        problem, prior = driver.problem, driver.problem.shared.prior

        def prove() -> Any:
            cut = driver.layout.cut._replace(overlap=1, frozen=True)
            _, evidence = driver.sweep(certificate.gather_evidence, x, cut=cut)
            longest = np.asarray(problem.max_length, float_dtype())
            return certificate.error_bound(prior, self.observation, evidence, longest)

        bound, scale = known((when(problem.convex and wanted, prove, unknown), prior.least_scale))
        xp = namespace(bound, scale, problem.lengths)
        count = xp.asarray(problem.lengths).sum().astype(float_dtype())
        proved = bound / (scale * xp.sqrt(count * problem.dim))
        in_doubt = wanted & ~(proved <= self.limits.tol)
        estimated = when(in_doubt, lambda: self._estimate(x, count), unknown)
        return bound, xp.minimum(proved, estimated)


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


def _newton_squares(window: Window, x: Path, tied: bool, index: Array) -> tuple[None, Array]:
    """The squares of Newton's step in the core. If `tied`, the edges may hold it back."""
    step, exact = solve_hessian(window, x, window.gradient(x), 1e-3)
    rounding, scale = jnp.finfo(x.dtype).eps * jnp.abs(x), window.prior.scale(x)
    # No path is nearer than its own rounding.
    error = jnp.abs(step) + rounding / 4
    if tied:
        # If the core follows a share q of its neighbours' error, the step shows only 1 - q of it.
        _, pull = jax.jvp(lambda x: window.gradient(x), (x,), (where_rows(~window.free, scale),))
        followed = jnp.abs(solve_hessian(window, x, pull, 1e-2).value) / scale
        share = jnp.minimum(jnp.max(where_rows(window.core, followed)), 0.999)
        error += jnp.maximum(jnp.abs(step) - 2 * rounding, 0) * share / (1 - share)
    squares = window.squares(error, x, window.core)
    return None, jnp.where(exact | jnp.isnan(squares), squares, jnp.inf)
