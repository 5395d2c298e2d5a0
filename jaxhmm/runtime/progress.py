"""A progress bar that appears only on long work, and only where someone is watching."""

import sys
import threading

from tqdm import tqdm


class _Bar(tqdm):
    """tqdm's own lock comes from `multiprocessing`, and making it fixes the start method."""

    monitor_interval = 0


_Bar.set_lock(threading.RLock())


def progress_bar(total: int, description: str, show: bool | None = None) -> tqdm:
    """A bar to use as a context manager. By default it shows after two seconds."""
    if show is None:
        watched = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
        return _Bar(total=total, desc=description, disable=not watched, delay=2, leave=False)
    return _Bar(total=total, desc=description, disable=not show, leave=False)
