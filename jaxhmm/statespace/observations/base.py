"""What the algorithms need from an observation family."""

import abc
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from jaxhmm.core.parts import AbstractReplaceable
from jaxhmm.core.summary import describe
from jaxhmm.runtime.arrays import AnyArray
from jaxhmm.statespace.algebra import matrices
from jaxhmm.statespace.algebra.matrices import Path, Stack
from jaxhmm.statespace.algebra.sizes import DENSE_LIMIT


class Data(NamedTuple):
    """What is known at a run of steps.

    Attributes:
        y: the observations, with NaN where they are missing.
        inputs: the covariates, if there are any.
        tables: the parameters that `AbstractObservation.split` set apart, cut to these steps.

    >>> Data(np.zeros((100, 3)), None, {}).y.shape
    (100, 3)
    """

    y: Float[AnyArray, "T N"]
    inputs: Float[AnyArray, "T p"] | None
    tables: dict[str, Float[AnyArray, "#T #N"]]


class AbstractObservation(AbstractReplaceable):
    """p(y_t | x_t). Methods take many steps at once, and derivatives are with respect to x.

    A family needs only `energy`, `state_dim`, `num_channels` and `sample`. The rest have
    defaults, which a closed form may replace.

    >>> from jaxhmm import observations
    >>> observations.Poisson().convex, observations.Poisson().quadratic
    (True, False)
    """

    def __repr__(self) -> str:
        return describe(self)

    @abc.abstractmethod
    def energy(self, x: Path, data: Data) -> Float[Array, "T #N"]:
        """Terms whose sum along row t is -log p(y_t | x_t). A missing entry adds nothing.

        Args:
            x: the states, of shape (T, d).
            data: the `Data` of those steps.

        Returns:
            Shape (T, N), or (T, 1) if the channels are not independent.
        """

    @abc.abstractmethod
    def state_dim(self, channels: int) -> int | None:
        """d for observations of so many channels, or `None` if any will do.

        Args:
            channels: N, the columns of y.

        Returns:
            The number of states that the family reads.
        """

    @abc.abstractmethod
    def num_channels(self, dim: int | None, steps: int) -> int:
        """N for a simulation of so many steps, given d if the dynamics or the user fix it.

        Args:
            dim: d, or `None`.
            steps: the length of the simulation.

        Returns:
            The columns of y.
        """

    @abc.abstractmethod
    def sample(self, key: PRNGKeyArray, x: Path, data: Data) -> Array:
        """Observations of shape (T, N). Only the shape of `data.y` has meaning.

        Args:
            key: the source of randomness.
            x: the states, of shape (T, d).
            data: the `Data` of those steps.

        Returns:
            One draw for each step.
        """

    @property
    def convex(self) -> bool:
        """Whether the energy is convex in x. Error bounds rest on this."""
        return False

    @property
    def quadratic(self) -> bool:
        """Whether the energy is quadratic in x."""
        return False

    @property
    def separable(self) -> bool:
        """Whether channel j depends on state j alone."""
        return False

    def for_data(self, y: Float[AnyArray, "T N"]) -> Self:
        """The family for these observations, if what it can promise depends on them.

        Args:
            y: all the observations, of shape (T, N).

        Returns:
            By default, this one.
        """
        return self

    def split(self, steps: int, channels: int, inputs: int) -> tuple[Self, dict[str, AnyArray]]:
        """Checks the sizes, and sets apart as tables the parameters that may vary in time.

        Args:
            steps, channels, inputs: T, N, and the number of covariates.

        Returns:
            The family without those parameters, and a table of shape (T or 1, N or 1) for each.
        """
        return self, {}

    def check(self, data: Data, dim: int) -> tuple[Bool[np.ndarray, "T N"] | bool, str]:
        """Which entries of a block of NumPy data are possible, and the rule that they follow.

        Args:
            data: a block of steps.
            dim: d.

        Returns:
            Flags of shape (T, N), or `True` for all; and the rule in words.
        """
        return data.y.dtype.kind != "f" or ~np.isinf(data.y), "it must be finite, or NaN if missing"

    def gradient(self, x: Path, data: Data) -> Path:
        return jax.grad(lambda x: jnp.sum(self.energy(x, data)))(x)

    def curvature(self, x: Path, data: Data, dense: bool) -> Stack:
        """The Hessian of each step if `dense`, and otherwise its diagonal, or an estimate.

        Args:
            x: the states, of shape (T, d).
            data: the `Data` of those steps.
            dense: whether the whole Hessian is wanted.

        Returns:
            Shape (T, d, d), or (T, d).
        """
        stack = matrices.row_jacobians(lambda x: self.gradient(x, data), x, dense)
        return stack if dense or x.shape[1] == 1 else jnp.abs(stack)

    def stiffness(self, x: Path, data: Data) -> Float[Array, "#T #d"]:
        """A diagonal above the Hessian, between x and the state that fits the data best.

        Args:
            x: the states, of shape (T, d).
            data: the `Data` of those steps.

        Returns:
            An array that broadcasts to (T, d).
        """
        if x.shape[1] <= DENSE_LIMIT:
            return 2 * jnp.sum(jnp.abs(self.curvature(x, data, dense=True)), -1)
        # The trace is above every eigenvalue of a convex term.
        return 2 * jnp.sum(self.curvature(x, data, dense=False), -1, keepdims=True)

    def least_curvature(self, complete: Bool[Array, " N"]) -> Float[Array, " #d"]:
        """λ_y: a diagonal below the Hessian everywhere, given the channels with nothing missing.

        Args:
            complete: for each channel, whether nothing is missing.

        Returns:
            Shape (d,) or (1,).
        """
        return jnp.zeros(1)

    def rounding(self, x: Path, data: Data) -> Path:
        """The size of the terms in the gradient, whose rounding error is a few ε times this.

        Args:
            x: the states, of shape (T, d).
            data: the `Data` of those steps.

        Returns:
            Shape (T, d).
        """
        return jnp.abs(self.gradient(x, data)) + self.stiffness(x, data) * (1 + jnp.abs(x))

    def newton_is_safe(self, step: Path) -> Bool[Array, ""]:
        """Whether the curvature changes so little over Newton's step that the energy must fall.

        Args:
            step: the change in the states, of shape (T, d).

        Returns:
            One flag. If it is false, the solver searches along the step.
        """
        return jnp.asarray(self.quadratic)
