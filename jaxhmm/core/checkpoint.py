"""The state of a long run, saved whole or not at all, and never held twice in memory."""

import hashlib
import os
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from jaxhmm.core import devices, mapped
from jaxhmm.core.files import atomic_write

_MAGIC = b"jaxhmm checkpoint 1\n"
# A run spends at most this share of its time in saving.
_SHARE_OF_TIME = 0.1


class Checkpoint:
    """A file that holds a pytree of arrays for one particular run.

    Args:
        run: a pytree of everything that decides the result. A file from another run is refused.
    """

    def __init__(self, path: str | os.PathLike, run: PyTree) -> None:
        if any(devices.spans_processes(leaf) for leaf in jax.tree.leaves(run)):
            raise ValueError("checkpoint serves one process: leave it out under jax.distributed.")
        self.path, self.header, self.due = Path(path), _MAGIC + _fingerprint(run), 0.0

    def save(self, state: PyTree, force: bool = False) -> None:
        """Replaces the file, unless the last save was too recent to be worth its cost."""
        began = time.monotonic()
        if began < self.due and not force:
            return
        with atomic_write(self.path) as file:
            file.write(self.header)
            for leaf in jax.tree.leaves(state):
                array = np.atleast_1d(np.asanyarray(leaf))
                for rows in mapped.blocks(array):
                    file.write(array[rows].tobytes())
        self.due = began + (time.monotonic() - began) / _SHARE_OF_TIME

    def found(self, size: int | None = None) -> bool:
        """Whether the file exists. One from another run, or not of this `size`, is refused."""
        if not self.path.exists():
            return False
        with self.path.open("rb") as file:
            header = file.read(len(self.header))
        if header != self.header or size not in (None, self.path.stat().st_size):
            raise ValueError(
                f"checkpoint is {self.path}, which is not from a run with this model, data and "
                "settings. Delete that file to start afresh, or name another."
            )
        return True

    def load(self, like: PyTree) -> PyTree | None:
        """The saved state, or `None` if there is no file yet.

        JAX arrays come back placed like those of `like`, and its NumPy arrays are filled in place.
        """
        leaves, structure = jax.tree.flatten(like)
        ends = np.cumsum([len(self.header)] + [leaf.nbytes for leaf in leaves])
        if not self.found(ends[-1]):
            return None
        for index, leaf in enumerate(leaves):
            saved = np.memmap(self.path, leaf.dtype, "r", int(ends[index]), leaf.shape or (1,))
            if leaf.ndim == 0:
                leaves[index] = np.array(saved[0])
            elif isinstance(leaf, jax.Array):
                leaves[index] = jax.device_put(np.array(saved), leaf.sharding)
            else:
                mapped.copy_into(leaf, saved)
        return jax.tree.unflatten(structure, leaves)


def _fingerprint(run: PyTree) -> bytes:
    digest = hashlib.sha256()
    for place, leaf in jax.tree.leaves_with_path(run):
        digest.update(jax.tree_util.keystr(place).encode())
        if isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
            leaf = jax.random.key_data(leaf)
        if not isinstance(leaf, jax.Array | np.ndarray):
            # A function's repr holds its address, which differs from one process to the next.
            digest.update(getattr(leaf, "__qualname__", repr(leaf)).encode())
            continue
        array = np.atleast_1d(np.asanyarray(leaf))
        digest.update(f"{array.dtype}{array.shape}".encode())
        for rows in mapped.blocks(array):
            digest.update(array[rows].tobytes())
    return digest.digest()
