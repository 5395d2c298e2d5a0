"""What a sampler is: `init` and `step`, on whatever run of rows it is handed."""

import abc
import copy
from collections.abc import Callable
from typing import Any, ClassVar, Self

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree

from jaxhmm.statespace.algebra.matrices import Path
from jaxhmm.statespace.energy.problem import Problem
from jaxhmm.statespace.energy.window import Window
from jaxhmm.statespace.sampling.noise import Noise

# `survey(measure, args)` is the largest `measure(window, mode, args)` over the whole path.
Survey = Callable[[Callable[[Window, Path, Any], PyTree], Any], PyTree]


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
        self, window: Window, x: Path, tuning: PyTree, noise: Noise, rate: Float[Array, ""]
    ) -> tuple[Path, PyTree, Float[Array, "T #d"] | None]:
        """The next path, the tuning adapted at `rate`, and each row's chance of acceptance."""

    def prepared(self, problem: Problem, survey: Survey) -> Self:
        """The sampler with every setting chosen that the user left open."""
        return self

    def init(self, window: Window, mode: Path) -> PyTree:
        """The tuning that each row starts with."""
        return None

    def demand(self, window: Window, tuning: PyTree) -> Float[Array, ""]:
        """A sum over the core's rows, from whose mean `retuned` sets what all rows share."""
        return jnp.zeros(())

    def retuned(self, demand: float | Array) -> Self:
        return self

    def replace(self, **fields: Any) -> Self:
        """A copy with other values in these fields, static ones included."""
        sampler = copy.copy(self)
        for name, value in fields.items():
            object.__setattr__(sampler, name, value)
        return sampler
