"""First-order solvers, whose windows reproduce the unwindowed iteration."""

from collections.abc import Callable
from typing import ClassVar, Self

import jax.numpy as jnp

from jaxhmm.core.checks import finite_array, require
from jaxhmm.core.iterate import Count, Scalar
from jaxhmm.core.records import replace
from jaxhmm.statespace.energy.window import WindowEnergy
from jaxhmm.statespace.solvers.base import AbstractSolver, SolverState


class GradientDescent(AbstractSolver):
    """x ← x - h ∇U(x), at O(n d) a step.

    Args:
        step_size: h. By default it is 1.8 / μ for a bound μ on the curvature. Where there is no
            global bound, as for counts, each entry uses the one that holds around it.

    Raises:
        ValueError: unless `step_size` is one positive number.

    >>> print(GradientDescent(step_size=0.25).step_size)
    0.25
    """

    step_size: Scalar | None
    reach_one: ClassVar[bool] = True

    def __init__(self, step_size: Scalar | float | None = None) -> None:
        self.step_size = _scalar(step_size, "step_size", 0, jnp.inf)

    def step(self, window: WindowEnergy, state: SolverState, count: Count) -> SolverState:
        (x,) = state
        size = 1.8 / window.stiffness(x) if self.step_size is None else self.step_size
        return (x - size * window.gradient(x),)


class Accelerated(AbstractSolver):
    """Nesterov's method, which needs about √κ steps where gradient descent needs κ = μ / λ.

    A step is v ← βv - h ∇U(x + βv) and x ← x + v, for the momentum β.

    Args:
        step_size: by default 1 / μ, with μ as for `GradientDescent`.
        momentum: the limit to which the momentum k / (k + 3) rises. By default it is
            (√κ - 1) / (√κ + 1) for an estimate of κ.

    Raises:
        ValueError: unless `step_size` is positive, and `momentum` lies between 0 and 1.

    >>> print(Accelerated(momentum=0.5).momentum)
    0.5
    """

    step_size: Scalar | None
    momentum: Scalar | None
    reach_one: ClassVar[bool] = True
    extra_paths: ClassVar[int] = 1

    def __init__(
        self, step_size: Scalar | float | None = None, momentum: Scalar | float | None = None
    ) -> None:
        self.step_size = _scalar(step_size, "step_size", 0, jnp.inf)
        self.momentum = _scalar(momentum, "momentum", 0, 1)

    def prepared(self, condition: Callable[[], Scalar]) -> Self:
        if self.momentum is not None:
            return self
        return replace(self, momentum=1 - 2 / (condition() ** 0.5 + 1))

    def step(self, window: WindowEnergy, state: SolverState, count: Count) -> SolverState:
        # x is the point looked ahead to, so that one gradient of reach one serves the whole step.
        x, velocity = state
        momentum = (count / (count + 3)).astype(x.dtype)
        if self.momentum is not None:
            momentum = jnp.minimum(momentum, self.momentum)
        size = 1 / window.stiffness(x) if self.step_size is None else self.step_size
        descent = size * window.gradient(x)
        velocity = jnp.where(window.free[:, None], velocity - descent, 0)
        return x - descent + momentum * velocity, momentum * velocity


def _scalar(value: Scalar | float | None, name: str, above: float, below: float) -> Scalar | None:
    if value is None:
        return None
    value = finite_array(value, name)
    if value.ndim:
        raise ValueError(f"{name} must be one number, but has shape {value.shape}.")
    require((value > above) & (value < below), value, name, f"it must lie in ({above}, {below})")
    return value.astype(jnp.result_type(float))
