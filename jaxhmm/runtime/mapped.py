"""Reading and writing arrays block by block, so that a memory map is never in memory whole."""

import mmap
import os
import tempfile
from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxhmm.runtime.buckets import pad_rows

_BLOCK_ENTRIES = 2**18
_RELEASE_EVERY = 64


def release(array: object) -> None:
    """Lets the system take back the pages of a memory map. Their contents stay in the file."""
    while isinstance(array, np.ndarray) and isinstance(array.base, np.ndarray):
        array = array.base
    # A copy-on-write map keeps its changes nowhere else.
    if not isinstance(array, np.memmap) or array.mode == "c":
        return
    if isinstance(array.base, mmap.mmap) and hasattr(mmap, "MADV_DONTNEED"):
        array.base.madvise(mmap.MADV_DONTNEED)


def scratch(folder: str | os.PathLike, shape: tuple[int, ...], dtype: np.dtype) -> np.memmap:
    """A memory map of a file that the system deletes once the map is gone."""
    with tempfile.TemporaryFile(dir=folder) as file:
        return np.memmap(file, dtype, "w+", shape=shape)


def blocks(array: np.ndarray) -> Iterator[slice]:
    """Runs of rows that fit the cache. The pages of a memory map are released along the way."""
    rows = max(_BLOCK_ENTRIES * len(array) // max(array.size, 1), 1)
    for index, start in enumerate(range(0, len(array), rows), 1):
        yield slice(start, min(start + rows, len(array)))
        if index % _RELEASE_EVERY == 0:
            release(array)
    release(array)


def copy_into(target: np.ndarray, source: Any) -> None:
    """`target[...] = source` for an array of the same shape, or a number."""
    for rows in blocks(target):
        target[rows] = source[rows] if np.ndim(source) else source
        release(source)


def read_rows(values: np.ndarray, start: int, stop: int, dtype: np.dtype) -> np.ndarray:
    """A copy of rows `start` to `stop`, with zeros for those beyond either end."""
    rows = values[max(start, 0) : stop]
    if start < 0:
        rows = np.concatenate([np.zeros((-start, *values.shape[1:]), values.dtype), rows])
    rows = np.asarray(pad_rows(rows, stop - start, dtype))
    release(values)
    return rows
