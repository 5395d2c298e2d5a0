"""The loop that owns the step limit, the finiteness check and the reason for stopping.

Its arithmetic takes the module `xp` to work with: `jax.numpy` in a program, and `numpy` on the
host, where that compiles nothing.
"""

import enum
from collections.abc import Callable
from types import ModuleType
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int, PyTree

Count = Int[Array | np.ndarray, ""]
Scalar = Float[Array | np.ndarray, ""]


class Status(enum.IntEnum):
    RUNNING = 0
    CONVERGED = 1
    STALLED = 2
    STEP_LIMIT = 3
    DIVERGED = 4


class Iterate(NamedTuple):
    """A loop's state, with its error, the least error so far, and the turns since that."""

    state: PyTree
    steps: Count
    error: Scalar
    best: Scalar
    idle: Count

    @classmethod
    def start(cls, state: PyTree) -> "Iterate":
        unknown, zero = np.asarray(np.inf, jnp.result_type(float)), np.zeros((), np.int32)
        return cls(state, zero, unknown, unknown, zero)

    def after(
        self, state: PyTree, steps: ArrayLike, error: ArrayLike, xp: ModuleType = jnp
    ) -> "Iterate":
        """The loop once `steps` more steps have led to `state`."""
        taken, latest = xp.asarray(steps, np.int32), xp.asarray(error, self.best.dtype)
        idle = xp.where(latest < self.best, 0, self.idle + 1).astype(np.int32)
        return Iterate(state, self.steps + taken, latest, xp.minimum(latest, self.best), idle)


class StoppingRule(NamedTuple):
    """When to stop. A tolerance of zero asks for every step.

    Attributes:
        patience: how many turns may pass without a new least error.
    """

    tol: Scalar | float
    max_steps: Count | int
    patience: int

    def status(self, loop: Iterate, xp: ModuleType = jnp) -> Count:
        status = xp.where(loop.steps >= self.max_steps, Status.STEP_LIMIT, Status.RUNNING)
        status = xp.where((loop.idle >= self.patience) & (self.tol > 0), Status.STALLED, status)
        status = xp.where((loop.error <= self.tol) & (self.tol > 0), Status.CONVERGED, status)
        return xp.where(xp.isnan(loop.error), Status.DIVERGED, status)

    def running(self, loop: Iterate, xp: ModuleType = jnp) -> Array | np.ndarray:
        return self.status(loop, xp) == Status.RUNNING.value


def iterate(turn: Callable[[Iterate], Iterate], loop: Iterate, rule: StoppingRule) -> Iterate:
    """Takes turns, in one program, until the rule stops them."""
    return jax.lax.while_loop(rule.running, turn, loop)
