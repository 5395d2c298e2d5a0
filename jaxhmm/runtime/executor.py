"""The one pool of threads. They run with the caller's JAX settings."""

import threading
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor, wait
from typing import TypeVar

from jaxhmm.runtime.settings import with_settings
from jaxhmm.runtime.tuning import tuning

Item = TypeVar("Item")
Result = TypeVar("Result")

# Threads start only when needed. They last, since a new one must fault in its memory afresh.
_POOL = ThreadPoolExecutor(256, "jaxhmm")
_thread = threading.local()


def parallel_map(
    function: Callable[[Item], Result], items: Iterable[Item], threads: int | None = None
) -> list[Result]:
    """`map` on so many threads, by default one for each core. The caller is one of them.

    Items are drawn in order, one at a time. A nested map gets its share of the cores, and the
    first error stops every thread after its current item.
    """
    cores = available_cores()
    threads = threads or cores
    if hasattr(items, "__len__"):
        threads = min(threads, len(items))  # pyright: ignore[reportArgumentType]
    if threads <= 1:
        return list(map(function, items))
    queue, lock, stop, results = enumerate(items), threading.Lock(), threading.Event(), {}

    def work() -> None:
        before, _thread.cores = getattr(_thread, "cores", None), max(cores // threads, 1)
        try:
            while not stop.is_set():
                with lock:
                    task = next(queue, None)
                if task is None:
                    break
                results[task[0]] = function(task[1])
        finally:
            stop.set()
            _thread.cores = before

    job = with_settings(work)
    helpers = [_POOL.submit(job) for _ in range(threads - 1)]
    try:
        work()
    finally:
        # Nobody waits for a thread that has not started, so a full pool cannot deadlock.
        started = [helper for helper in helpers if not helper.cancel()]
        wait(started)
    for helper in started:
        helper.result()
    return [results[index] for index in range(len(results))]


def in_background(job: Callable[[], Result]) -> Callable[[], Result]:
    """Starts `job`, so that its programs compile beside the caller's. Call the result to wait."""
    job = with_settings(job)
    future = _POOL.submit(job)
    return lambda: job() if future.cancel() else future.result()


def available_cores() -> int:
    """The cores that this thread may occupy."""
    return getattr(_thread, "cores", None) or tuning().cores
