"""Where the arrays of a run live: on the devices, in memory, or in a folder of .npy files."""

import os
from collections.abc import Callable
from pathlib import Path

import jax
import numpy as np
from jaxtyping import PyTree

from jaxhmm.runtime import mapped
from jaxhmm.runtime.arrays import AnyArray, float_dtype
from jaxhmm.statespace.windows.driver import Driver


class Store:
    """Names each array of a run, and gives it a file if there is a folder."""

    def __init__(self, folder: str | os.PathLike | None, steps: int, reuse: bool) -> None:
        self.steps, self.files, self.folder = steps, {}, None
        if folder is None:
            return
        if not isinstance(folder, str | os.PathLike):
            raise ValueError("out must be the path of a folder, since there are several results.")
        self.folder = Path(folder)
        if self.folder.exists() and not reuse and (self.folder.is_file() or os.listdir(folder)):
            raise ValueError(f"out is {folder}, but it must be a new or empty folder.")
        self.folder.mkdir(parents=True, exist_ok=True)

    def file(self, name: str, shape: tuple[int, ...]) -> np.memmap | None:
        """The memory map of this name, for rows of this shape."""
        if self.folder is not None and name not in self.files:
            path, shape = self.folder / f"{name}.npy", (self.steps, *shape)
            self.files[name] = np.lib.format.open_memmap(path, "w+", float_dtype(), shape)
        return self.files.get(name)

    def place(self, driver: Driver, name: str, tree: PyTree) -> PyTree:
        """A state from arrays, and from `ShapeDtypeStruct`s that stand for zeros."""

        def place(leaf: AnyArray | jax.ShapeDtypeStruct, file: np.memmap | None) -> AnyArray:
            return driver.place(
                leaf.shape[1:] if isinstance(leaf, jax.ShapeDtypeStruct) else leaf, file
            )

        return self._map(place, name, tree)

    def collect(self, driver: Driver, name: str, tree: PyTree) -> PyTree:
        return self._map(driver.collect, name, tree)

    def scratch(self, shape: tuple[int, ...]) -> np.memmap | None:
        """Like `file`, but it leaves nothing in the folder."""
        return self.folder and mapped.scratch(self.folder, (self.steps, *shape), float_dtype())

    def _map(self, function: Callable, name: str, tree: PyTree) -> PyTree:
        def visit(place: tuple, leaf: AnyArray) -> AnyArray:
            parts = (name, jax.tree_util.keystr(place, simple=True, separator="-"))
            return function(leaf, self.file("-".join(filter(None, parts)), leaf.shape[1:]))

        return jax.tree.map_with_path(visit, tree)
