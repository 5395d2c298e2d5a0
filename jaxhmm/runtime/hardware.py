"""The cores and the memory that this process may use, within any container's limits."""

import math
import os
from pathlib import Path

_CGROUPS, _OWN_CGROUP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def count_cores() -> int:
    """The cores that the scheduler allows, or fewer if a cgroup rations their time."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    version_1 = zip(_limits("cpu/cpu.cfs_quota_us"), _limits("cpu/cpu.cfs_period_us"), strict=False)
    quotas = [*_limits("cpu.max"), *(quota + period for quota, period in version_1)]
    return min([cores or 1, *(math.ceil(quota / period) for quota, period in quotas)])


def host_memory() -> int:
    """The bytes of main memory."""
    if not hasattr(os, "sysconf"):
        return 2**62
    limits = _limits("memory.max") + _limits("memory/memory.limit_in_bytes")
    return min([os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"), *map(min, limits)])


def _limits(name: str) -> list[list[int]]:
    """The numbers in this file of our cgroup and of its ancestors, wherever it sets a limit."""
    lines = _OWN_CGROUP.read_text().splitlines() if _OWN_CGROUP.exists() else []
    own = Path(next((line[4:] for line in lines if line.startswith("0::/")), ""))
    files = [_CGROUPS / group / name for group in (own, *own.parents)]
    contents = [file.read_text().split() for file in files if file.exists()]
    # No limit is written as "max" or as -1.
    return [list(map(int, words)) for words in contents if words[0].isdigit()]
