"""How many cores and how much memory this process may use, container limits included."""

import math
import os
from pathlib import Path

_CGROUP = Path("/sys/fs/cgroup")


def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    quotas = [math.ceil(quota / period) for quota, period in _limits("cpu.max")]
    return min([cores or 1, *quotas])


def usable_memory() -> int:
    physical = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return min([physical, *(limit for (limit,) in _limits("memory.max"))])


def _limits(name: str) -> list[list[int]]:
    """The numbers in a cgroup v2 file, for our own group and each above it that sets a limit."""
    membership = Path("/proc/self/cgroup")
    lines = membership.read_text().splitlines() if membership.exists() else []
    group = Path(next((line[4:] for line in lines if line.startswith("0::/")), ""))
    files = (_CGROUP / folder / name for folder in (group, *group.parents))
    fields = (file.read_text().split() for file in files if file.exists())
    return [list(map(int, each)) for each in fields if each[0] != "max"]
