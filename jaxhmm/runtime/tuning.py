"""Every constant that depends on the hardware, in one object that a test or a user can replace."""

import dataclasses
import functools
from contextlib import AbstractContextManager
from dataclasses import dataclass

import jax

from jaxhmm.runtime import hardware


@dataclass(frozen=True)
class Tuning:
    """What suits a machine. It changes the speed of a call, and its result only by rounding.

    Attributes:
        cpu: whether to lay work out for a CPU, or else for an accelerator.
        cores: the threads that may work at once.
        memory: the bytes of one device.
        work_per_visit: the numbers that a long loop handles between visits to the host.
    """

    cpu: bool
    cores: int
    memory: int
    work_per_visit: int

    # Discrete states.

    # Continuous states.


CPU = Tuning(
    cpu=True,
    cores=1,
    memory=2**34,
    work_per_visit=2**26,
    # Discrete states.
    # Continuous states.
)
ACCELERATOR = Tuning(
    cpu=False,
    cores=1,
    memory=2**34,
    work_per_visit=2**30,
    # Discrete states.
    # Continuous states.
)

# JAX keeps this for each thread, and makes it part of the key of every compiled program.
OVERRIDE = jax.make_user_context(None)


def tuning() -> Tuning:
    """The constants in force: those given to `tuned`, or else those of the default device."""
    return OVERRIDE.value or _detected(jax.default_backend())


def tuned(base: Tuning | None = None, **changes: object) -> AbstractContextManager:
    """A context in which this thread uses `base`, or the current constants, with some changes."""
    return OVERRIDE(dataclasses.replace(base or tuning(), **changes))


@functools.cache
def _detected(platform: str) -> Tuning:
    memory = (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit")
    return dataclasses.replace(
        CPU if platform == "cpu" else ACCELERATOR,
        cores=hardware.count_cores(),
        memory=memory or hardware.host_memory(),
    )
