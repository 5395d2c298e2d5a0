"""How a call is timed."""

import time
from dataclasses import dataclass, field

import jax


@dataclass
class Row:
    """One cell of a benchmark: our warm time in seconds, and each peer's for the same work."""

    group: str
    case: str
    seconds: float
    first_call: float | None = None
    peers: dict[str, float] = field(default_factory=dict)
    note: str = ""

    @property
    def speed_up(self):
        """Against the fastest peer."""
        return min(self.peers.values()) / self.seconds if self.peers else None


def measure(call, budget=0.4):
    """The result of `call`, its median warm time, and the time of its first call.

    It is repeated for about `budget` seconds, and at least once.
    """
    result, first = _once(call)
    times = [_once(call)[1]]
    while sum(times) < budget and len(times) < 200:
        times.append(_once(call)[1])
    return result, sorted(times)[(len(times) - 1) // 2], first


def _once(call):
    start = time.perf_counter()
    result = jax.block_until_ready(call())
    return result, time.perf_counter() - start


def duration(seconds):
    if seconds is None:
        return ""
    units = (("s", 1), ("ms", 1e-3), ("µs", 1e-6), ("ns", 1e-9))
    unit, size = next((pair for pair in units if seconds >= pair[1]), units[-1])
    return f"{float(f'{seconds / size:.3g}'):g} {unit}"
