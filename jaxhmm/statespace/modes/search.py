"""The search for the MAP path: sweeps of a solver over the windows, each followed by a check."""

import dataclasses
import functools
import math
from collections.abc import Callable
from types import ModuleType
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Float, PyTree

from jaxhmm.core.batching import anywhere
from jaxhmm.core.iterate import Count, Iterate, Scalar, StoppingRule, iterate
from jaxhmm.core.records import record, replace
from jaxhmm.core.windows import Windows
from jaxhmm.runtime.arrays import AnyArray, float_dtype, is_traced, known, namespace
from jaxhmm.runtime.loop import Loop
from jaxhmm.runtime.programs import compiled_for
from jaxhmm.runtime.tuning import tuning
from jaxhmm.statespace.algebra.matrices import Path
from jaxhmm.statespace.energy.problem import Problem
from jaxhmm.statespace.energy.window import WindowEnergy
from jaxhmm.statespace.modes.certificate import certificate_sums
from jaxhmm.statespace.modes.error import newton_squares, proved_error
from jaxhmm.statespace.observations import AbstractObservation
from jaxhmm.statespace.solvers import AbstractSolver, Newton
from jaxhmm.statespace.solvers.base import window_rule
from jaxhmm.statespace.solvers.warm_start import suits_warm_start, warm_start
from jaxhmm.statespace.windows.decay import (
    RowSample,
    choose_overlap,
    safe_overlap,
    typical_condition,
)
from jaxhmm.statespace.windows.driver import Driver
from jaxhmm.statespace.windows.plan import AUTOMATIC, WindowPlan, plan_windows
from jaxhmm.statespace.windows.sweep import Cut

# Long enough that swapping edges costs little beside the steps in between.
_LOCKSTEP_OVERLAP = 31
# About the steps that Newton's method takes.
_NEWTON_PASSES = 5


class Strategy(NamedTuple):
    """How the search will go.

    Attributes:
        warm_overlap: the overlap for `warm_start`, if that is to make the first sweep.
        widen_after: the steps after which the windows give way to the widest.
        check: the windows in which Newton's step estimates the error.
        tied: whether those are so narrow that their edges may hide part of it.
    """

    plan: WindowPlan
    warm_overlap: int | None
    widen_after: int
    check: Cut
    tied: bool


def choose_strategy(
    problem: Problem,
    solver: AbstractSolver,
    tol: Scalar | float,
    windows: Windows | None,
    mesh: Mesh | None,
    memory: float | None,
    traced: bool,
) -> Strategy:
    @functools.cache
    def overlap() -> int:
        lockstep = solver.reach_one and (windows is None or windows.exchange)
        return _LOCKSTEP_OVERLAP if lockstep else choose_overlap(problem, 3 * tol)

    automatic = windows == AUTOMATIC
    warm = automatic and isinstance(solver, Newton) and tuning().warm_start_entries > 0
    warm = warm and suits_warm_start(problem.shared, problem.steps)
    copies = 1 + solver.extra_paths
    plan = plan_windows(problem, windows, overlap, mesh, memory, copies, traced, warm)
    # Automatic windows widen after one sweep. Those that the user chose get a fair trial first.
    widen_after = 1 if automatic else solver.default_max_steps // 10
    check, tied = plan.widest, plan.widest.length < problem.steps
    safe = problem.steps if plan.whole else safe_overlap(problem)
    if safe < min(2 * plan.cut.length, plan.span, problem.steps):
        check, tied = plan.cut._replace(overlap=safe, frozen=True), False
    return Strategy(plan, overlap() if warm else None, widen_after, check, tied)


class SearchState(NamedTuple):
    """The paths of the solver's state, with the bound on the error of the first."""

    paths: tuple[AnyArray, ...]
    error_bound: Scalar


@record
class Search:
    """One solver at work on one problem. It is a pytree, so all of it can be one program.

    Attributes:
        family: the observations for the certificate.
        sizes: the steps in all, and in the longest sequence.
    """

    driver: Driver
    solver: AbstractSolver
    family: AbstractObservation
    rule: StoppingRule
    sample: RowSample
    sizes: Float[AnyArray, "2"]
    strategy: Strategy = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(
        cls, problem: Problem, solver: AbstractSolver, rule: StoppingRule, strategy: Strategy
    ) -> Self:
        xp, dtype = namespace(problem.lengths, rule), float_dtype()
        sizes = xp.asarray([xp.asarray(problem.lengths).sum(), problem.max_length], dtype)
        tol, most = xp.asarray(rule.tol, dtype), xp.asarray(rule.max_steps, np.int32)
        return cls(
            Driver.of(problem, strategy.plan),
            solver.prepared(lambda: typical_condition(problem)),
            # Only normal observations bound the curvature by their tables, which may be large.
            problem.family if problem.shared.quadratic else problem.shared.observation,
            StoppingRule(tol, most, rule.patience),
            RowSample.of(problem),
            sizes,
            strategy,
        )

    def start(self, init: AnyArray | None, out: np.ndarray | None) -> Iterate:
        place, zero = self.driver.place, (self.driver.shared.prior.dim,)
        x = place(zero if init is None else init, out)
        paths = (x, *(place(zero) for _ in range(self.solver.extra_paths)))
        return Iterate.start(SearchState(paths, np.asarray(np.inf, float_dtype())))

    def run(self, loop: Iterate, host: Loop | None) -> Iterate:
        """The whole search: from the `host`, which shows and saves it, or else in one program."""
        if host is None:
            plan = self.driver.plan
            program = compiled_for(_in_one_program, plan.span * plan.row_entries, math.inf)
            loop = program(self, loop)
            return Iterate(loop.state, *known(loop[1:]))
        plan, search = self.driver.plan, self
        if not plan.resident:
            search = replace(self, driver=replace(self.driver, show=lambda rows: host.show(rows)))
        total = int(self.rule.max_steps if plan.resident else self.driver.steps)
        return host.run(
            lambda loop: search.turn(loop, loop.steps >= self.strategy.widen_after, np),
            loop,
            lambda loop: self.rule.running(loop, np) if plan.cut.frozen else loop.steps == 0,
            title="MAP path",
            total=total,
            done=lambda loop: int(loop.steps) if plan.resident else total,
            in_place=True,
            valid=lambda loop: not np.isnan(loop.error),
        )

    def turn(self, loop: Iterate, wide: AnyArray | bool, xp: ModuleType) -> Iterate:
        """Moves the path on, if `wide` in the widest windows, and measures its error."""
        (x, *others), left = loop.state.paths, self.rule.max_steps - loop.steps
        if self.solver.reach_one and self.driver.plan.cut.frozen:
            (x, *others), steps = self._lockstep(loop.state.paths, loop.steps, left, xp)
            wanted = (self.rule.tol > 0) | (steps >= left)
        else:
            solve = functools.partial(self.solve_windows, x, left, xp)
            (x, steps), wanted = _either(wide, lambda: solve(wide=True), solve), True
        bound, error = self._measure_error(x, wanted, xp)
        # Read last, so that the check is sent off while the solver is still at work.
        return loop.after(SearchState((x, *others), bound), known(steps), error, xp)

    def solve_windows(
        self, x: AnyArray, left: Count | int, xp: ModuleType, wide: bool = False
    ) -> tuple[AnyArray, Count]:
        """Solves each window on its own. With frozen edges, this is Schwarz's iteration."""
        driver, overlap, tol, steps = self.driver, self.strategy.warm_overlap, self.rule.tol, 0
        plan, shared = driver.plan, driver.shared
        if overlap is not None and not wide:
            # From a stationary start, an open edge has the right law, and is the better guess.
            cut = plan.cut._replace(frozen=not shared.prior.starts_stationary)
            rule = window_rule(tol, left, 5 if shared.quadratic else 100, xp)
            x, totals = driver.sweep(warm_start, x, (rule, overlap), cut=cut, passes=_NEWTON_PASSES)
            steps, gave_up = known(totals.max)
            if is_traced(gave_up) or not gave_up or steps >= left:
                return x, steps
        rule = window_rule(tol, left - steps, 30 if shared.separable else 5, xp)
        passes = _NEWTON_PASSES if isinstance(self.solver, Newton) else math.inf
        cut = plan.widest if wide else plan.cut
        x, totals = driver.sweep(_solve_window, x, (self.solver, rule), cut=cut, passes=passes)
        return x, steps + known(totals.max) if steps else totals.max

    def _lockstep(
        self, paths: tuple, done: Count, left: Count, xp: ModuleType
    ) -> tuple[tuple, Count]:
        """Steps in all windows at once. An edge's error moves one row a step, through the halo."""
        plan = self.driver.plan
        steps = xp.maximum(self.solver.steps_per_check, done // 4)
        stride = steps if plan.whole else plan.cut.halo
        rounds = -(-xp.minimum(steps, left) // stride)
        steps = xp.minimum(rounds * stride, left)
        args = self.solver, *(xp.asarray(count, np.int32) for count in (done, stride, steps))
        rounds = None if plan.whole else rounds
        return self.driver.sweep(_take_steps, paths, args, rounds=rounds, passes=math.inf)[0], steps

    def _measure_error(
        self, x: AnyArray, wanted: AnyArray | bool, xp: ModuleType
    ) -> tuple[Scalar, Scalar]:
        """The proved bound, and the error: proved if that meets the tolerance, or else estimated.

        Both are infinite unless `wanted`.
        """
        driver, shared, tol = self.driver, self.driver.shared, self.rule.tol
        unknown = np.full(2, np.inf, float_dtype())

        def prove() -> Array:
            cut = driver.plan.cut._replace(overlap=1, frozen=True)
            sums = driver.sweep(certificate_sums, x, cut=cut)[1].sum
            sample = self.sample.rows, self.sample.take(x)
            program = compiled_for(proved_error, self.sample.entries)
            return program(shared, self.family, sums, sample, self.sizes, tol)

        def estimate() -> Scalar:
            _, totals = driver.sweep(newton_squares, x, self.strategy.tied, cut=self.strategy.check)
            return xp.sqrt(known(totals.sum) / self.sizes[0])

        # From a flat start, only normal observations bound the curvature from below.
        provable = shared.quadratic or (shared.convex and not shared.prior.starts_flat)
        bound, error = known(_either(provable and wanted, prove, lambda: unknown))
        estimated = _either(wanted & ~(error <= tol), estimate, lambda: unknown[0])
        return bound, xp.minimum(error, estimated)


def _in_one_program(search: Search, loop: Iterate) -> Iterate:
    """Each width of window adds to the program, so here only automatic windows widen."""
    plan, warm_overlap, widen_after, *_ = search.strategy
    if not plan.cut.frozen:
        return search.turn(loop, False, jnp)
    widens = widen_after == 1 and (warm_overlap is not None or not plan.whole)
    return iterate(
        lambda loop: search.turn(loop, widens and anywhere(loop.steps > 0), jnp), loop, search.rule
    )


def _either(test: AnyArray | bool, then: Callable[[], PyTree], otherwise: Callable) -> PyTree:
    """A conditional. If the `test` is known, the branch that is not taken is not compiled."""
    if is_traced(test):
        return jax.lax.cond(test, then, otherwise)
    return then() if test else otherwise()


def _take_steps(
    window: WindowEnergy, paths: tuple, args: tuple, index: Array
) -> tuple[tuple, None]:
    solver, done, stride, steps = args
    count = jnp.minimum(stride, steps - index * stride)
    return solver.run(window, paths, done + index * stride, count), None


def _solve_window(window: WindowEnergy, x: Path, args: tuple, index: Array) -> tuple[Path, Count]:
    solver, rule = args
    loop = solver.minimise(window, x, rule)
    return loop.state[0], loop.steps
