"""How the steps are dealt into lanes, and how a block of them is read and written."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int, PyTree, Shaped

from jaxhmm.core.devices import device_index, on_cpu, shift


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

    def split(self, rows: Shaped[Array, "N C"]) -> Shaped[Array, "L blocks S*C"]:
        return rows.reshape(self.lanes, self.blocks, -1)

    def read(self, data: PyTree, block: Int[Array, ""]) -> PyTree:
        """One block of `split` data, with time last: step s of lane l is column s·L + l."""
        pieces = jax.tree.map(lambda x: jax.lax.dynamic_index_in_dim(x, block, 1, False), data)
        flat = self._turn(pieces, block, (self.lanes, self.steps, -1))
        return jax.tree.map(lambda x: x.reshape(-1, self.steps * self.lanes), flat)

    def write(self, data: PyTree, block: Int[Array, ""], columns: PyTree) -> PyTree:
        """The reverse of `read`."""

        def update(whole: Array, piece: Array) -> Array:
            piece = piece.reshape(self.lanes, -1)
            return jax.lax.dynamic_update_index_in_dim(whole, piece, block, 1)

        flat = self._turn(columns, block, (-1, self.steps, self.lanes))
        return jax.tree.map(update, data, flat)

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

    def _turn(self, tree: PyTree, block: Int[Array, ""], shape: tuple[int, ...]) -> PyTree:
        """Reverses the axes of each leaf, taken to have `shape`, and flattens it."""

        def turn(tree: PyTree) -> PyTree:
            return jax.tree.map(lambda x: x.reshape(shape).T.ravel(), tree)

        def never(tree: PyTree) -> PyTree:
            return jax.tree.map(jnp.zeros_like, tree)

        flat = jax.tree.map(jnp.ravel, tree)
        if self.lanes == 1 or not on_cpu() or not jax.tree.leaves(tree):
            return turn(flat)
        # XLA on the CPU fuses a transpose into its neighbours, which then stop vectorising.
        # It fuses nothing across a conditional, and cannot choose another layout for flat arrays.
        return jax.lax.cond(block >= 0, turn, never, flat)
