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
    # XLA does not optimise a program that handles at most so many numbers in a run.
    least_compile_work: int
    # Its quicker code generator serves for many passes over at most so many entries.
    light_compile_entries: int
    # The steps of a path up to which cutting it costs more than it saves.
    short_path_steps: int
    # The entries of one array of the windows in work, so that a few such arrays fit the cache.
    window_cache_entries: int
    # The entries of a group of windows that is worth a call from Python.
    window_group_entries: int
    # The bytes of the groups that two cores hold at once, unless `memory=` is given.
    window_group_bytes: int
    # The least windows that run side by side, for separate coordinates and for coupled ones.
    window_lanes: tuple[int, int]
    # The entries of a window of Newton's warm start, or 0 to do without the warm start.
    warm_start_entries: int
    # The columns that it folds a narrow path into, so that a turn of a loop does enough work.
    warm_start_columns: int
    # The entries of a sampler's window.
    sampler_window_entries: int
    # The entries of a tile that stays in the cache for many gradient steps, or 0 for no tiles.
    path_tile_entries: int
    # The rows that one turn of a scalar recursion takes. An accelerator launches a kernel a turn.
    path_unroll: int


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
    least_compile_work=2**13,
    light_compile_entries=2**13,
    short_path_steps=2048,
    window_cache_entries=2**16,
    window_group_entries=2**19,
    window_group_bytes=2**28,
    window_lanes=(1, 64),
    warm_start_entries=2**18,
    warm_start_columns=256,
    sampler_window_entries=2**19,
    path_tile_entries=2**16,
    path_unroll=1,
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
    least_compile_work=2**13,
    light_compile_entries=2**13,
    short_path_steps=2048,
    window_cache_entries=2**16,
    window_group_entries=2**19,
    window_group_bytes=2**28,
    window_lanes=(1024, 1024),
    warm_start_entries=0,
    warm_start_columns=256,
    sampler_window_entries=2**24,
    path_tile_entries=0,
    path_unroll=16,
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
