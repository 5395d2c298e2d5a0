"""The unadjusted Langevin algorithm."""

import math
from typing import ClassVar, Self

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxhmm.core.checks import finite_array, require
from jaxhmm.core.records import replace
from jaxhmm.core.types import Numbers
from jaxhmm.statespace.algebra import matrices
from jaxhmm.statespace.algebra.matrices import Path, Stack, where_rows
from jaxhmm.statespace.algebra.tridiagonal import Curvature
from jaxhmm.statespace.energy.window import WindowEnergy
from jaxhmm.statespace.observations import Data
from jaxhmm.statespace.sampling.base import AbstractSampler, Survey
from jaxhmm.statespace.sampling.blocks import Blocks
from jaxhmm.statespace.sampling.metric import Metric, correlation_length
from jaxhmm.statespace.sampling.noise import Noise

# An eighth of the largest stable step. It widens the stiffest direction by 7%, and others by less.
_SAFE_STEP = 0.25


class ULA(AbstractSampler):
    """x ← x - hW∇U(x) + √(2h) N(0, W), in O(nd) a step. Its bias grows with h.

    Args:
        step_size: h, a scalar or (d,). By default it is a quarter of the reciprocal of each
            coordinate's largest curvature, at the MAP path where there is no global bound.
        leimkuhler_matthews: uses (Z_k + Z_{k+1}) / 2 in place of the noise Z_k, which removes all
            bias for a normal posterior and most of it for others.
        precondition: takes W = (J + c)⁻¹ and not I, for the prior's precision J and the
            observations' largest curvature c. Then any scalar h ≤ 1 is stable, however slow the
            dynamics.

    Raises:
        ValueError: unless `step_size` is positive.

    >>> print(ULA(step_size=0.25, leimkuhler_matthews=True).step_size)
    0.25
    """

    step_size: Float[Array | np.ndarray, "*d"] | None
    leimkuhler_matthews: bool = eqx.field(static=True)
    precondition: bool = eqx.field(static=True)
    _shift: Float[Array | np.ndarray, " #d"] | None = eqx.field(repr=False)
    _reach: int = eqx.field(static=True, repr=False)
    adjusted: ClassVar[bool] = False

    def __init__(
        self,
        step_size: Numbers | None = None,
        leimkuhler_matthews: bool = False,
        precondition: bool = False,
    ) -> None:
        self.step_size, self._shift, self._reach = None, None, 1
        if step_size is not None:
            step = finite_array(step_size, "step_size")
            require(step > 0, step, "step_size", "it must be positive")
            self.step_size = step.astype(jnp.result_type(float))
        self.leimkuhler_matthews, self.precondition = leimkuhler_matthews, precondition

    @property
    def needs_mode(self) -> bool:
        return self.step_size is None or self.precondition

    @property
    def reach(self) -> int:
        return self._reach

    def prepared(self, survey: Survey) -> Self:
        shapes = [()] if self.precondition else [(), (1,), (survey.dim,)]
        if self.step_size is not None and self.step_size.shape not in shapes:
            raise ValueError(
                f"step_size has shape {self.step_size.shape}, but it must be a scalar or, without "
                f"precondition, have one entry for each of the {survey.dim} states."
            )
        if not self.needs_mode:
            return self
        stiffness, shift = survey.largest(_largest_curvatures, None)
        step = np.array(_SAFE_STEP, shift.dtype) if self.precondition else _SAFE_STEP / stiffness
        sampler = replace(self, step_size=step) if self.step_size is None else self
        if not self.precondition:
            return sampler
        rows = survey.steps
        if survey.readable:
            # W's entries fall by e within this length, and the reach is where they meet rounding.
            rows = min(-math.log(jnp.finfo(shift.dtype).eps) * survey.largest(_memory, shift), rows)
        return replace(sampler, _shift=shift.copy(), _reach=1 << math.ceil(math.log2(rows)))

    def step(
        self, window: WindowEnergy, x: Path, adaptation: None, noise: Noise, rate: Float[Array, ""]
    ) -> tuple[Path, None, None]:
        assert self.step_size is not None
        normal = noise.normal(x.shape[1])
        if self.leimkuhler_matthews:
            normal = (normal + noise.following().normal(x.shape[1])) / 2
        h, gradient = jnp.reshape(self.step_size, (1, -1)), window.gradient(x)
        kick = jnp.sqrt(2 * h) * where_rows(window.free, normal)
        if self._shift is None:
            return x + (kick - h * gradient), None, None
        # The Cholesky factor filters the noise locally in time, which keeps windows coupled.
        rows = Blocks.at(window.times, None, noise.iteration)
        metric = Metric.of(_shifted_prior(window, self._shift), rows)
        return x + metric.colour(rows.cut(kick) - h[None] * metric.whiten(gradient)), None, None


def _largest_curvatures(window: WindowEnergy, mode: Path, args: None) -> tuple[Array, Array]:
    """For each coordinate: the largest curvature of the energy, and of the observations alone."""
    bounds = window.stiffness(mode), window.observation.stiffness(mode, window.data)
    whole, observed = (
        jnp.max(where_rows(window.core, jnp.broadcast_to(bound, mode.shape)), 0) for bound in bounds
    )
    return whole, observed


class _Shift(eqx.Module):
    """Stands in for the observations, with a constant curvature."""

    shift: Float[Array | np.ndarray, " d"]
    convex: ClassVar[bool] = True
    separable: ClassVar[bool] = True

    def curvature(self, x: Path, data: Data, dense: bool) -> Stack:
        return matrices.restack(jnp.broadcast_to(self.shift[None], x.shape), dense)


def _shifted_prior(window: WindowEnergy, shift: Float[Array | np.ndarray, " d"]) -> Curvature:
    """J + c. It is taken at zero, since a metric that moved with the path would add a bias."""
    shifted = replace(window, shared=window.shared._replace(observation=_Shift(shift)))
    return shifted.curvature(jnp.zeros((len(window.free), window.prior.dim)))


def _memory(
    window: WindowEnergy, mode: Path, shift: Float[Array | np.ndarray, " d"]
) -> Float[Array, ""]:
    return correlation_length(window, _shifted_prior(window, shift))
