"""What a sampler is: `init` and `step`, on whatever run of rows it is handed."""

import abc
import numbers
from collections.abc import Callable
from typing import ClassVar, NamedTuple, Self

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree

from jaxhmm.core.iterate import Scalar
from jaxhmm.statespace.algebra.matrices import Path
from jaxhmm.statespace.energy.window import WindowEnergy
from jaxhmm.statespace.sampling.noise import Noise

Measure = Callable[[WindowEnergy, Path, PyTree], PyTree]


class Survey(NamedTuple):
    """What a sampler may learn of a problem, to choose its settings.

    Attributes:
        steps, longest: the rows in all, and in the longest sequence.
        largest: takes `measure` and `args` to the largest `measure(window, mode, args)` of any
            window.
        readable: whether those results may decide static settings.
    """

    steps: int
    longest: int
    dim: int
    largest: Callable[[Measure, PyTree], PyTree]
    readable: bool


class AbstractSampler(eqx.Module):
    """A Markov kernel on paths. Its state is a path, and a pytree of arrays with time first.

    A new sampler gives `adjusted`, `reach` and `step`. It draws only from the `noise` that it is
    handed, and moves only the rows in `window.free`. Windows, devices and moments then follow.
    """

    # Whether a Metropolis test makes the posterior its exact stationary law.
    adjusted: eqx.AbstractClassVar[bool]
    # The arrays like the path that its state holds, roughly, for planning memory.
    copies: ClassVar[int] = 1

    @property
    def needs_mode(self) -> bool:
        """Whether `prepared` or `init` reads the MAP path, which must then be found."""
        return True

    @property
    @abc.abstractmethod
    def reach(self) -> int:
        """How many rows on each side one step reads, once prepared. A gradient reads one."""

    @abc.abstractmethod
    def step(
        self,
        window: WindowEnergy,
        x: Path,
        adaptation: PyTree,
        noise: Noise,
        rate: Float[Array, ""],
    ) -> tuple[Path, PyTree, Float[Array, "T #d"] | None]:
        """The next path, the adaptation updated at `rate`, and each row's chance of acceptance."""

    def prepared(self, survey: Survey) -> Self:
        """The sampler with every setting chosen that the user left open."""
        return self

    def init(self, window: WindowEnergy, mode: Path) -> PyTree:
        """What each row has adapted to at the start."""
        return None

    def demand(self, window: WindowEnergy, adaptation: PyTree) -> Float[Array, ""]:
        """A sum over the core's rows, from whose mean `retuned` sets what all rows share."""
        return jnp.zeros(())

    def retuned(self, demand: Scalar) -> Self:
        return self


def require_count(value: object, name: str, least: int) -> None:
    if not (isinstance(value, numbers.Integral) and least <= int(value) < 2**30):
        raise ValueError(f"{name} is {value!r}, but it must be a whole number from {least} to 2³⁰.")
