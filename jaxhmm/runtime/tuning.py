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
    block_numbers: int  # in one array of a block
    shortest_lane: int  # in steps
    repair_rounds: int  # before a chain counts as one that does not forget
    kept_bytes: int  # of a filter that waits for the backward pass
    chunk_numbers: int  # in one array of a device's chunk
    chunk_overlap: int  # the steps in which most chains forget
    thread_steps: int  # the fewest steps that repay a thread
    thread_work: int  # and the fewest steps times states

    # Continuous states.


CPU = Tuning(
    cpu=True,
    cores=1,
    memory=2**34,
    work_per_visit=2**26,
    # Discrete states.
    block_numbers=2**16,  # a quarter of a core's cache
    shortest_lane=128,
    repair_rounds=8,
    kept_bytes=30_000_000,  # Beyond that, memory comes fresh from the system, which is slow.
    chunk_numbers=2**21,
    chunk_overlap=512,
    thread_steps=2**14,
    thread_work=2**18,
    # Continuous states.
)
ACCELERATOR = Tuning(
    cpu=False,
    cores=1,
    memory=2**34,
    work_per_visit=2**30,
    # Discrete states.
    block_numbers=2**25,
    shortest_lane=32,  # A turn of a loop takes microseconds however little it does.
    repair_rounds=64,
    kept_bytes=2**29,
    chunk_numbers=2**28,
    chunk_overlap=512,
    thread_steps=2**14,
    thread_work=2**18,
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
