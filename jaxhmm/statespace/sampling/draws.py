"""The request to keep draws, beside the moments that are always kept."""

from collections.abc import Callable
from dataclasses import dataclass

import jax
import numpy as np
from jaxtyping import PyTree

from jaxhmm.core.sequences import PerStep
from jaxhmm.runtime import devices
from jaxhmm.runtime.arrays import AnyArray, float_dtype
from jaxhmm.runtime.hardware import host_memory
from jaxhmm.runtime.programs import compiled
from jaxhmm.statespace.energy.problem import Problem
from jaxhmm.statespace.sampling.base import require_count


@dataclass(frozen=True)
class Draws:
    """Keep every `every`-th path after burn-in, or only what `function` makes of it.

    Args:
        every: the iterations from one kept draw to the next.
        function: takes a path of shape (n, d), or `Sequences`, to a pytree of arrays. It is
            compiled with `jit`.

    Raises:
        ValueError: unless `every` is a whole number of at least 1, and `function` is callable.

    >>> peaks = Draws(every=10, function=lambda path: path.max(0))
    >>> peaks.function(np.array([[1.0], [3.0]]))
    array([3.])
    """

    every: int = 1
    function: Callable[[PerStep], PyTree] | None = None

    def __post_init__(self) -> None:
        require_count(self.every, "every", 1)
        if not (self.function is None or callable(self.function)):
            raise ValueError(f"function must take a path, but it is {self.function!r}.")

    def of(self, problem: Problem, path: AnyArray) -> PyTree:
        # What is kept of one path.
        return path if self.function is None else _apply(self.function, problem.as_given(path))

    def allocate(self, problem: Problem, chains: int, num_steps: int) -> PyTree:
        # Room for all that a run keeps, with chains and then draws first.
        path = jax.ShapeDtypeStruct((problem.steps, problem.dim), float_dtype())
        one, count = jax.eval_shape(lambda x: self.of(problem, x), path), num_steps // self.every
        size = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(one))
        remedy = "Keep fewer with Draws(every=...), or a summary with Draws(function=...)."
        what, limit = f"Keeping {chains * count:,} draws", host_memory() // 2
        devices.require_memory(chains * count * size, what, remedy, limit)
        return jax.tree.map(lambda leaf: np.zeros((chains, count, *leaf.shape), leaf.dtype), one)

    def as_given(self, problem: Problem, draws: PyTree, chains: int) -> PyTree:
        # Without an axis for a single chain, and with one array for each of many trials.
        draws = jax.tree.map(lambda leaf: leaf[0] if chains == 1 else leaf, draws)
        if self.function is not None or not problem.many:
            return draws
        ends = np.cumsum(problem.lengths)
        pairs = zip(ends - problem.lengths, ends, strict=True)
        return [draws[..., start:end, :] for start, end in pairs]


@compiled
def _apply(function: Callable, path: PerStep) -> PyTree:
    return jax.tree.map(jax.numpy.asarray, function(path))
