"""The loop that owns the step limit, the finiteness check and the reason for stopping."""

import enum
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import PyTree

from jaxhmm.runtime.arrays import float_dtype, is_traced, namespace


class Status(enum.IntEnum):
    RUNNING = 0
    CONVERGED = 1
    STALLED = 2
    STEP_LIMIT = 3
    DIVERGED = 4


class Iterate(NamedTuple):
    """A loop's state, with its error, the least error so far, and the turns since that."""

    state: PyTree
    steps: Any
    error: Any
    best: Any
    idle: Any

    @classmethod
    def start(cls, state: PyTree) -> "Iterate":
        unknown, zero = np.asarray(np.inf, float_dtype()), np.zeros((), np.int32)
        return cls(state, zero, unknown, unknown, zero)

    def after(self, state: PyTree, steps: Any, error: Any) -> "Iterate":
        """The loop once `steps` more steps have led to `state`."""
        xp = namespace(self[1:], steps, error)
        steps, error = xp.asarray(steps, np.int32), xp.asarray(error, float_dtype())
        idle = xp.where(error < self.best, 0, self.idle + 1).astype(np.int32)
        return Iterate(state, self.steps + steps, error, xp.minimum(error, self.best), idle)


class Limits(NamedTuple):
    """When to stop. A tolerance of zero asks for every step.

    Attributes:
        patience: how many turns may pass without a new least error.
    """

    tol: Any
    max_steps: Any
    patience: int

    def status(self, loop: Iterate) -> Any:
        xp = namespace(self, loop[1:])
        status = xp.where(loop.steps >= self.max_steps, Status.STEP_LIMIT, Status.RUNNING)
        status = xp.where((loop.idle >= self.patience) & (self.tol > 0), Status.STALLED, status)
        status = xp.where((loop.error <= self.tol) & (self.tol > 0), Status.CONVERGED, status)
        return xp.where(xp.isnan(loop.error), Status.DIVERGED, status)


def iterate(
    turn: Callable[[Iterate], Iterate], loop: Iterate, limits: Limits, compiled: bool = True
) -> Iterate:
    """Takes turns until a limit is met: in one program, or in Python, where a turn may do I/O."""

    def running(loop: Iterate) -> Any:
        return limits.status(loop) == Status.RUNNING.value

    if compiled:
        return jax.lax.while_loop(running, turn, loop)
    while running(loop):
        loop = turn(loop)
    return loop


def when(needed: Any, compute: Callable[[], Any], otherwise: Any) -> Any:
    """`compute()` if `needed`. If that is known to be false, nothing is even compiled."""
    if is_traced(needed):
        return jax.lax.cond(needed, compute, lambda: otherwise)
    return compute() if needed else otherwise
