"""A progress bar that appears only on long work, and only where someone is watching."""

import contextlib
import functools
import sys
import threading
from typing import Protocol


class Bar(Protocol):
    n: int

    def update(self, n: int = 1) -> object: ...


class _Hidden:
    n = 0

    def update(self, n: int = 1) -> None:
        pass


def progress_bar(
    total: int, description: str, show: bool | None = None
) -> contextlib.AbstractContextManager[Bar]:
    """A bar to use as a context manager. By default it shows after two seconds."""
    watched = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
    if not (watched if show is None else show):
        return contextlib.nullcontext(_Hidden())
    return _bar_class()(total=total, desc=description, delay=0 if show else 2, leave=False)


@functools.cache
def _bar_class() -> type:
    """tqdm is slow to import. Its own lock would fix the start method of `multiprocessing`."""
    from tqdm import tqdm

    class Bar(tqdm):
        monitor_interval = 0

    Bar.set_lock(threading.RLock())
    return Bar
