"""Streamed moments of a chain, and the diagnostics that follow from them. All is entrywise."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float


class Moments(NamedTuple):
    """Welford's running mean and sum of squared deviations."""

    mean: Float[Array, "T d"]
    squares: Float[Array, "T d"]

    def add(self, draw: Float[Array, "T d"], count: ArrayLike) -> Self:
        """With the `count`-th draw."""
        weight, deviation = 1 / jnp.asarray(count, draw.dtype), draw - self.mean
        squares = self.squares + (1 - weight) * deviation * deviation
        return type(self)(self.mean + weight * deviation, squares)

    def merge(self, other: "Moments", before: ArrayLike, count: ArrayLike) -> Self:
        """With the moments of draws `before` + 1 to `count`. Draws before the first are ignored.

        Merging short runs keeps float32 right where single draws would vanish in the sums.
        """
        before, count = (jnp.maximum(n, 0).astype(self.mean.dtype) for n in (before, count))
        weight, gap = (count - before) / jnp.maximum(count, 1), other.mean - self.mean
        squares = jnp.sign(weight) * other.squares + before * weight * gap * gap
        return type(self)(self.mean + weight * gap, self.squares + squares)


class Batches(NamedTuple):
    """What the diagnostics need of consecutive batches of draws.

    Attributes:
        mean: the running mean when the last batch closed.
        between: Σ size · (batch mean - mean)² over the closed batches.
        early_mean: the running mean halfway through the run.
    """

    mean: Float[Array, "T d"]
    between: Float[Array, "T d"]
    early_mean: Float[Array, "T d"]

    def close(self, mean: Array, before: ArrayLike, count: ArrayLike, halfway: ArrayLike) -> Self:
        """With the batch of draws `before` + 1 to `count`, after which the mean is `mean`."""
        weight = jnp.asarray(before, mean.dtype) * count / jnp.subtract(count, before)
        between = self.between + weight * (mean - self.mean) ** 2
        return type(self)(mean, between, jnp.where(halfway, mean, self.early_mean))


def pool(chains: Sequence[Moments], count: ArrayLike) -> Moments:
    """The moments of all draws together, for chains of `count` draws each."""
    mean = sum(chain.mean for chain in chains) / len(chains)
    squares = sum(chain.squares + count * (chain.mean - mean) ** 2 for chain in chains)
    return Moments(jnp.asarray(mean), jnp.asarray(squares))


def effective_size(
    chains: Sequence[Moments], batches: Sequence[Batches], count: ArrayLike, num_batches: ArrayLike
) -> Float[Array, "T d"]:
    """The number of draws, times their mean square within batches over that between batches.

    Dividing by the variance within batches, and not by the whole, keeps the estimate honest for a
    chain that is slower than its batches: a random walk gets about one effective draw.
    """
    within = sum(
        chain.squares - batch.between for chain, batch in zip(chains, batches, strict=True)
    )
    between = pool([Moments(batch.mean, batch.between) for batch in batches], count).squares
    draws, groups = len(chains) * count, len(chains) * num_batches
    ratio = (jnp.maximum(within, 0) / (draws - groups)) / (between / (groups - 1))
    return jnp.where(between > 0, draws * ratio, 0)


def split_r_hat(
    chains: Sequence[Moments], batches: Sequence[Batches], count: Array, early: Array
) -> Float[Array, "T d"]:
    """Gelman and Rubin's R-hat, over the first `early` draws of each chain and the rest."""
    total, parts, size = pool(chains, count).squares, 2 * len(chains), count / 2
    within = sum(
        chain.squares - early / (count - early) * count * (chain.mean - batch.early_mean) ** 2
        for chain, batch in zip(chains, batches, strict=True)
    )
    ratio = ((total - within) / (parts - 1)) / (within / (parts * (size - 1)))
    return jnp.where(within > 0, jnp.sqrt((size - 1 + ratio) / size), jnp.inf)
