"""Threads that keep JAX's settings, which are otherwise local to the caller's thread."""

import functools
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from jaxhmm.core.settings import with_settings

T = TypeVar("T")
R = TypeVar("R")

_MOST_JOBS = 8


def count_cores() -> int:
    """The cores that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def thread_map(function: Callable[[T], R], items: Iterable[T], threads: int) -> Iterator[R]:
    """`map`, on several threads. They are shared, so `function` must not wait for them itself."""
    if threads == 1:
        return map(function, items)
    return _pool(threads).map(with_settings(function), items)


def side_by_side(job: Callable[[T], R], items: Iterable[T], alone: bool) -> list[R]:
    """`map` for whole jobs, unless `alone`: the devices of a mesh need their programs in order."""
    if alone:
        return list(map(job, items))
    with ThreadPoolExecutor(min(count_cores(), _MOST_JOBS)) as pool:
        return list(pool.map(with_settings(job), items))


def meanwhile(job: Callable[[], R]) -> Future[R]:
    """Starts `job` on a thread of its own, so that its programs compile beside the caller's."""
    pool = ThreadPoolExecutor(1)
    future = pool.submit(with_settings(job))
    pool.shutdown(wait=False)
    return future


@functools.cache
def _pool(threads: int) -> ThreadPoolExecutor:
    """Threads that last, since a new one must fault in the memory that an old one reuses."""
    return ThreadPoolExecutor(threads, "jaxhmm")
