"""A second thread. A command's time is mostly compilation, which two cores can share."""

from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import TypeVar

import jax

T = TypeVar("T")


@contextmanager
def meanwhile(work: Callable[[], T]) -> Iterator[Future[T]]:
    """Does `work` beside the block. It has its own thread, since it calls on the library's pool."""
    precise = jax.enable_x64.value

    def call() -> T:
        with jax.enable_x64(precise):  # JAX's settings belong to a thread.
            return work()

    with ThreadPoolExecutor(1) as pool:
        yield pool.submit(call)
