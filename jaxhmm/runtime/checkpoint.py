"""The state of a long run, saved whole or not at all, and never held twice in memory.

The file has a line that names the format, the run's fingerprint, a line of JSON with each array's
type and shape, the arrays' bytes, and the SHA-256 of all that.
"""

import hashlib
import json
import math
import os
import time
from pathlib import Path
from typing import NoReturn

import jax
import numpy as np
from jaxtyping import PyTree

from jaxhmm.runtime import devices, mapped
from jaxhmm.runtime.arrays import float_dtype
from jaxhmm.runtime.files import atomic_write
from jaxhmm.runtime.identity import fingerprint

_MAGIC = b"jaxhmm checkpoint 2\n"
_CHECKSUM_BYTES, _READ_BYTES = 32, 2**22
# A run spends at most this share of its time in saving.
_SHARE_OF_TIME = 0.1


class Checkpoint:
    """A file that holds a pytree of arrays for one particular run.

    Args:
        run: a pytree of everything that decides the result, as for `fingerprint`.

    Raises:
        ValueError: if the file exists, and is damaged or cannot be shown to be this run's.
    """

    def __init__(self, path: str | os.PathLike, run: PyTree) -> None:
        if any(devices.spans_processes(leaf) for leaf in jax.tree.leaves(run)):
            raise ValueError("checkpoint serves one process: leave it out under jax.distributed.")
        self.path, self._due = Path(path), 0.0
        self._header = _MAGIC + fingerprint((run, float_dtype()))
        self.found = self.path.exists()
        if self.found:
            self._verify()

    def save(self, state: PyTree, force: bool = False) -> None:
        """Replaces the file, unless the last save was too recent to be worth its cost."""
        began = time.monotonic()
        if began < self._due and not force:
            return
        arrays, checksum = [np.asanyarray(x) for x in jax.tree.leaves(state)], hashlib.sha256()
        contents = json.dumps([(array.dtype.name, array.shape) for array in arrays])
        with atomic_write(self.path) as file:

            def write(data: bytes) -> None:
                checksum.update(data)
                file.write(data)

            write(self._header + contents.encode() + b"\n")
            for array in map(np.atleast_1d, arrays):
                for rows in mapped.blocks(array):
                    write(array[rows].tobytes())
            file.write(checksum.digest())
        self._due = began + (time.monotonic() - began) / _SHARE_OF_TIME

    def arrays(self) -> list[np.ndarray]:
        """The saved leaves, as views of the file. Drop them before the next `save`."""
        if not self.found:
            return []
        with self.path.open("rb") as file:
            file.seek(len(self._header))
            contents, start = json.loads(file.readline()), file.tell()
        whole, arrays = np.memmap(self.path, np.uint8, "r"), []
        for name, shape in contents:
            stop = start + math.prod(shape) * np.dtype(name).itemsize
            arrays.append(whole[start:stop].view(name).reshape(shape))
            start = stop
        return arrays

    def load(self, like: PyTree, skip: int = 0, in_place: bool = True) -> PyTree:
        """The saved state that follows the first `skip` arrays, or `like` if there is none.

        JAX arrays come back placed like those of `like`. Its NumPy arrays may be filled `in_place`.
        """
        leaves, structure = jax.tree.flatten(like)
        arrays = self.arrays()[skip : skip + len(leaves)]
        if not arrays:
            return like
        if [np.shape(leaf) for leaf in leaves] != [array.shape for array in arrays]:
            self._refuse()
        for index, (leaf, saved) in enumerate(zip(leaves, arrays, strict=True)):
            if saved.ndim and isinstance(leaf, jax.Array):
                leaves[index] = jax.device_put(np.array(saved), leaf.sharding)
            elif saved.ndim and in_place:
                mapped.copy_into(leaf, saved)
            else:
                leaves[index] = np.array(saved)
        return jax.tree.unflatten(structure, leaves)

    def _verify(self) -> None:
        with self.path.open("rb") as file:
            if file.read(len(self._header)) != self._header:
                self._refuse()
            checksum = hashlib.sha256(self._header)
            end = self.path.stat().st_size - _CHECKSUM_BYTES
            while file.tell() < end:
                checksum.update(file.read(min(_READ_BYTES, end - file.tell())))
            if file.read() != checksum.digest():
                self._refuse("is damaged")

    def _refuse(
        self, reason: str = "is not from a run with this model, data, settings and version"
    ) -> NoReturn:
        raise ValueError(
            f"checkpoint is {self.path}, which {reason}. Delete that file to start afresh, or name "
            "another."
        )
