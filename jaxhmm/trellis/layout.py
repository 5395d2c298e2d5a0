"""How the steps are dealt into lanes, and how a block of them is read and written."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax.tree_util import Partial
from jaxtyping import Array, Int, PyTree, Shaped

from jaxhmm.runtime.devices import device_index, on_cpu, shift

Fetch = Callable[[Int[Array, ""]], PyTree]


@dataclass(frozen=True)
class Layout:
    """Each lane is a run of `blocks` × `steps` consecutive steps.

    A block is the same `steps` steps of every lane, and is sized to stay in the cache. With
    `spread`, each device of a mesh has `lanes` lanes.
    """

    lanes: int
    blocks: int
    steps: int
    spread: bool = False

    @property
    def size(self) -> int:
        return self.lanes * self.blocks * self.steps

    @property
    def windowed(self) -> bool:
        return self.lanes > 1 or self.spread

    def first_steps(self) -> Int[Array, " L"]:
        """The index in the whole data of each lane's first step."""
        lanes = jnp.arange(self.lanes) + (self.lanes * device_index() if self.spread else 0)
        return lanes * (self.blocks * self.steps)

    def reader(self, rows: PyTree) -> Fetch:
        """Fetches blocks of `rows`, with time last: step s of lane l is column s·L + l."""
        data = jax.tree.map(lambda x: x.reshape(self.lanes, self.blocks, -1), rows)

        def turn(piece: Array) -> Array:
            return piece.reshape(self.lanes, self.steps, -1).T.reshape(-1, self.steps * self.lanes)

        def read(block: Int[Array, ""]) -> PyTree:
            pieces = jax.tree.map(lambda x: jax.lax.dynamic_index_in_dim(x, block, 1, False), data)
            return self._unfused(turn, pieces, block)

        return read

    def rereader(self, rows: PyTree) -> Fetch:
        """A `reader` that turns every block now, for data that is read again and again."""
        blocks = jax.lax.map(self.reader(rows), jnp.arange(self.blocks))
        return Partial(self._reread, blocks)

    def write(self, data: PyTree, block: Int[Array, ""], columns: PyTree) -> PyTree:
        """The reverse of reading. Columns of several axes are flattened."""

        def turn(piece: Array) -> Array:
            return piece.reshape(-1, self.steps, self.lanes).T.reshape(self.lanes, -1)

        def update(whole: Array, piece: Array) -> Array:
            return jax.lax.dynamic_update_index_in_dim(whole, piece, block, 1)

        return jax.tree.map(update, data, self._unfused(turn, columns, block))

    def pass_on(
        self, values: Shaped[Array, "K L"], outside: Shaped[Array, " K"], reverse: bool
    ) -> Shaped[Array, "K L"]:
        """Gives each lane the value of the lane before it (or after), and `outside` to the end."""
        edge = outside
        if self.spread:
            sent = values[:, 0 if reverse else -1], jnp.array(1)
            received, has_neighbour = shift(sent, -1 if reverse else 1)
            edge = jnp.where(has_neighbour, received, outside)
        parts = [values[:, 1:], edge[:, None]] if reverse else [edge[:, None], values[:, :-1]]
        return jnp.concatenate(parts, 1)

    def _reread(self, blocks: PyTree, block: Int[Array, ""]) -> PyTree:
        return self._unfused(jnp.asarray, jax.tree.map(lambda x: x[block], blocks), block)

    def _unfused(self, turn: Callable[[Array], Array], tree: PyTree, block: Array) -> PyTree:
        """Applies `turn` to each leaf.

        XLA on the CPU fuses a transpose into its neighbours, which then stop vectorising. It fuses
        nothing across a conditional.
        """
        apply = functools.partial(jax.tree.map, turn)
        if self.size <= 2048 or not on_cpu():
            return apply(tree)
        return jax.lax.cond(
            block >= 0, apply, lambda x: jax.tree.map(jnp.zeros_like, apply(x)), tree
        )
