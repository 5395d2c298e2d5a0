"""Threads that keep JAX's settings, which are otherwise local to the caller's thread."""

import functools
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import jax

T = TypeVar("T")
R = TypeVar("R")


def count_cores() -> int:
    """The cores that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def thread_map(function: Callable[[T], R], items: Iterable[T], threads: int) -> Iterator[R]:
    """`map`, on several threads."""
    if threads == 1:
        yield from map(function, items)
        return
    x64, device = jax.enable_x64.value, jax.default_device.value

    def call(item: T) -> R:
        with jax.enable_x64(x64), jax.default_device(device):
            return function(item)

    yield from _pool(threads).map(call, items)


@functools.cache
def _pool(threads: int) -> ThreadPoolExecutor:
    """Threads that last, since a new one must fault in the memory that an old one reuses."""
    return ThreadPoolExecutor(threads, "jaxhmm")
