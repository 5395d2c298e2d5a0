"""Columns of different families."""

import math
from collections.abc import Iterable, Iterator
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, PyTree

from jaxhmm.core.basis import Basis
from jaxhmm.core.names import within
from jaxhmm.emissions.base import (
    AbstractEmission,
    Block,
    Family,
    Frozen,
    HostRows,
    Imaginary,
    InputRows,
    Inputs,
    PerColumn,
    Rows,
    Rules,
    States,
    Weights,
    make_template,
)
from jaxhmm.runtime.arrays import namespace
from jaxhmm.runtime.buckets import stays_on_device


class Product(AbstractEmission):
    """p(y | state) = Π_i p(y_i | state), where each part reads the next of the columns.

    Args:
        parts: emissions with the same states. It costs what they do together.

    Raises:
        ValueError: if `parts` is empty, holds anything but emissions, or they differ in K.

    >>> from jaxhmm.emissions import Bernoulli, Normal
    >>> Product([Normal([5.5, 6.4], 0.2), Bernoulli([0.5, 0.9])])
    Product
      parts[0]: Normal
        mean: 5.5  6.4
        scale: 0.2  0.2
      parts[1]: Bernoulli
        probs: 0.5  0.9
    """

    parts: tuple[AbstractEmission, ...]

    def __init__(self, parts: Iterable[AbstractEmission]) -> None:
        self.parts = tuple(parts) if isinstance(parts, Iterable) else ()
        if not self.parts or not all(isinstance(part, AbstractEmission) for part in self.parts):
            raise ValueError("parts must be a list of emissions, like [Normal(...), Poisson(...)].")
        sizes = [part.num_states for part in self.parts]
        if len(set(sizes)) > 1:
            raise ValueError(f"parts must have the same number of states, but they have {sizes}.")

    @property
    def num_states(self) -> int:
        return self.parts[0].num_states

    @property
    def event_shape(self) -> tuple[int, ...]:
        return (sum(math.prod(part.event_shape) for part in self.parts),)

    @property
    def reads_inputs(self) -> bool:
        return any(part.reads_inputs for part in self.parts)

    def log_density(self, y: Block, inputs: Inputs = None) -> Float[Array, "K T"]:
        terms = [part.log_density(y[own], inputs) for part, own in self._columns()]
        return sum(terms[1:], terms[0])

    def rules(self, y: Float[np.ndarray, "N D"]) -> Rules:
        return [
            (
                np.pad(valid, ((0, 0), (own.start, y.shape[1] - own.stop)), constant_values=True),
                rule,
            )
            for part, own in self._columns()
            for valid, rule in part.rules(y[:, own])
        ]

    def sample(self, key: PRNGKeyArray, states: States, inputs: InputRows = None) -> Array:
        keys = jax.random.split(key, len(self.parts))
        draws = [part.sample(k, states, inputs) for part, k in zip(self.parts, keys, strict=True)]
        return jnp.column_stack(draws).astype(float)

    def cdf(self, y: Block, inputs: Inputs = None) -> tuple[PerColumn, PerColumn]:
        return _side_by_side([part.cdf(y[own], inputs) for part, own in self._columns()])

    def moments(self, inputs: Inputs = None) -> tuple[PerColumn, PerColumn]:
        return _side_by_side([part.moments(inputs) for part in self.parts])

    def statistics(self, y: Block, weights: Weights, inputs: Inputs = None) -> PyTree:
        return [part.statistics(y[own], weights, inputs) for part, own in self._columns()]

    def m_step(self, statistics: PyTree, frozen: Frozen = frozenset()) -> Self:
        return type(self)(
            part.m_step(statistics[i], within(frozen, f"parts.{i}"))
            for i, part in enumerate(self.parts)
        )

    def collapsed(self, statistics: PyTree) -> Bool[Array, " K"]:
        each = [part.collapsed(own) for part, own in zip(self.parts, statistics, strict=True)]
        return jnp.stack(each).any(0)

    def with_floor(self, statistics: PyTree, floor: Float[Array, " D"]) -> PyTree:
        pairs = zip(self._columns(), statistics, strict=True)
        return [part.with_floor(sums, floor[own]) for (part, own), sums in pairs]

    def condition(self, y: Rows, inputs: Rows | None) -> float:
        y = y if stays_on_device(y) else np.asarray(y)
        return max(part.condition(y[:, own], inputs) for part, own in self._columns())

    def rebased(self, basis: Basis) -> Self | None:
        parts = [new for part in self.parts if (new := part.rebased(basis)) is not None]
        return type(self)(parts) if len(parts) == len(self.parts) else None

    def pinned(self, frozen: Frozen) -> Self:
        return type(self)(p.pinned(within(frozen, f"parts.{i}")) for i, p in enumerate(self.parts))

    def seeded(self, key: PRNGKeyArray, y: Block, weights: Weights, inputs: Inputs) -> PyTree:
        return [part.seeded(key, y[own], weights, inputs) for part, own in self._columns()]

    def imaginary(self, sample: Imaginary) -> Imaginary:
        # Each part gets steps of its own, at which the other columns are missing.
        pieces, xp = [], namespace(sample)
        for part, own in self._columns():
            piece = part.imaginary(sample._replace(y=sample.y[own]))
            margins = ((own.start, len(sample.y) - own.stop), (0, 0))
            pieces.append(piece._replace(y=xp.pad(piece.y, margins, constant_values=np.nan)))
        return jax.tree.map(lambda *arrays: xp.concatenate(arrays, -1), *pieces)

    def embed(self, y: Float[np.ndarray, "N D"]) -> Float[np.ndarray, "N E"]:
        return np.hstack([part.embed(y[:, own]) for part, own in self._columns()])

    def sort_keys(self) -> Float[np.ndarray, "K N"]:
        return np.hstack([part.sort_keys() for part in self.parts])

    def reorder(self, order: Int[np.ndarray, " K"]) -> Self:
        return type(self)(part.reorder(order) for part in self.parts)

    @classmethod
    def template(
        cls,
        y: HostRows,
        num_states: int,
        inputs: HostRows | None,
        *families: "Family | tuple[Family, int]",
    ) -> Self:
        """Sizes each part from its own columns.

        Args:
            y: known data, of shape (N, D).
            num_states: K.
            inputs: its covariates, of shape (N, F), or `None`.
            *families: each takes one column, or as many as it is paired with: (Normal, 3).

        Returns:
            The product of the families' templates.

        Raises:
            ValueError: if the families do not cover the D columns, or one cannot be sized.

        >>> from jaxhmm.emissions import Normal, Poisson
        >>> product = Product.template(np.ones((5, 4)), 2, None, (Normal, 3), Poisson)
        >>> [part.event_shape for part in product.parts]
        [(3,), ()]
        """
        y, parts, start = y.reshape(len(y), -1), [], 0
        pairs = [family if isinstance(family, tuple) else (family, 1) for family in families]
        if sum(width for _, width in pairs) != y.shape[1]:
            raise ValueError(
                f"y has {y.shape[1]} columns, but the families cover {sum(w for _, w in pairs)}. "
                "List one for each column, like [Normal, Poisson], or with widths: [(Normal, 3)]."
            )
        for family, width in pairs:
            columns = y[:, start] if width == 1 else y[:, start : start + width]
            parts.append(make_template(family, columns, num_states, inputs))
            start += width
        return cls(parts)

    def _columns(self) -> Iterator[tuple[AbstractEmission, slice]]:
        start = 0
        for part in self.parts:
            yield part, slice(start, start := start + math.prod(part.event_shape))


def _side_by_side(pairs: list[tuple[PerColumn, PerColumn]]) -> tuple[PerColumn, PerColumn]:
    steps = max(array.shape[2] for pair in pairs for array in pair)
    first, second = (
        jnp.concatenate([jnp.broadcast_to(x, (*x.shape[:2], steps)) for x in side], 1)
        for side in zip(*pairs, strict=True)
    )
    return first, second
