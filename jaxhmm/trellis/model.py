"""What a driver asks of a chain, beyond the potentials that the kernels read."""

import abc
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from jaxhmm.core.reader import Data
from jaxhmm.core.sequences import Sequences
from jaxhmm.runtime.arrays import AnyArray, is_traced, namespace
from jaxhmm.trellis.kernels.potentials import AbstractPotentials


class Zeros(NamedTuple):
    """What is known of the forbidden transitions before a program runs.

    Attributes:
        present: whether there are any, or `None` if that is not known.
        underflow: whether they make plain numbers underflow, or leave those nothing to gain.
        remember: whether they keep the chain from forgetting, so that windows would be no use.
    """

    present: bool | None = False
    underflow: bool = False
    remember: bool = False

    @classmethod
    def of(cls, support: Bool[AnyArray, "K K"], sparse: bool) -> "Zeros":
        if sparse or is_traced(support):
            return cls(sparse or None, sparse)
        if support.all():
            return cls()
        # In a chain that never goes back, or one with few ways on, some states soon fade.
        one_way = not np.tril(support, -1).any()
        return cls(True, one_way or bool(4 * support.sum() <= support.size), one_way)


class StayLengths(NamedTuple):
    """What is known of a semi-Markov chain's stays before a program runs.

    Attributes:
        usual: a length that few exceed, unless their law is traced.
        longest: one that none exceeds.
        laws: 2 if a sequence's first stay has a law of its own, and otherwise 1.
        spent: the ages of a filter that is resumed.
    """

    usual: float | None
    longest: float
    laws: int = 1
    spent: int = 0


class AbstractTrellis(AbstractPotentials):
    """A hidden chain. Only its `zeros` and `stay_lengths` are asked for under a transformation."""

    @property
    def allows_nan(self) -> bool:
        """Whether invalid values give NaN in a plain call too, as a loss should, and no error."""
        return False

    @abc.abstractmethod
    def zeros(self) -> Zeros: ...

    def stay_lengths(self) -> StayLengths | None:
        """`None` for a Markov chain."""
        return None

    @abc.abstractmethod
    def mixing_rate(self) -> float:
        """A lower bound on the share of its past that the chain forgets at each step."""

    @abc.abstractmethod
    def needs_float64(self, data: Data) -> bool:
        """Whether float32 would spoil the result."""

    @abc.abstractmethod
    def check(self, data: Data) -> None:
        """Raises `ValueError` for invalid data. That always gives NaN, and is sought only then."""

    def why_impossible(self, data: Data) -> str:
        """What makes a log-likelihood -inf, if that can be said."""
        return ""


def doeblin(matrix: Float[np.ndarray, "K K"]) -> float:
    """Doeblin's coefficient: the share of a transition that does not depend on its source."""
    return float(matrix.min(0).sum())


def matrices_by_step(matrices: Float[AnyArray, "T K K"], y: Sequences) -> Sequences:
    """A row for each step of `y`, with the matrix that leads into it. Sequences start at time 0."""
    unused = y.max_length - len(matrices)
    if unused not in (0, 1):
        raise ValueError(
            f"transition has {len(matrices)} matrices, but the longest sequence has "
            f"{y.max_length} steps: give one for each step, or for each step but the first."
        )
    xp, width = namespace(matrices, y.lengths), matrices.shape[-1] ** 2
    starts, steps = xp.cumsum(y.lengths) - y.lengths, xp.arange(len(y.values))
    times = steps - starts[xp.searchsorted(starts, steps, side="right") - 1]
    rows = xp.concatenate([xp.ones((unused, width)), xp.asarray(matrices).reshape(-1, width)])
    return y.with_values(rows[xp.minimum(times, len(rows) - 1)])
