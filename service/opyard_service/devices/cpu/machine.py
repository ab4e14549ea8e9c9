"""How many cores and how much memory this process may use, container limits included."""

import math
import os
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Literal, NamedTuple


class Registers(NamedTuple):
    """A core's vector registers. The default is SSE's."""

    nbytes: int = 16
    number: int = 16
    byte_dot: Literal["mixed", "signed"] | None = None
    """The signs of the bytes in its dot product, if it has one."""
    has_bfloat16_dot: bool = False


class Cores(NamedTuple):
    """What a kernel is planned for."""

    threads: int
    registers: Registers = Registers()


def usable_cores(*, root: Path = Path("/")) -> int:
    """The cores of our affinity, or fewer under a cgroup's quota. `root` holds proc/ and sys/."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    limits = [cores or 1]
    for group in _groups("cpu", root):
        version_1 = _words(group / "cpu.cfs_quota_us") + _words(group / "cpu.cfs_period_us")
        match _words(group / "cpu.max") or version_1:
            # No quota is "max" in version 2, and -1 in version 1.
            case [quota, period] if quota.isdigit():
                limits.append(math.ceil(int(quota) / int(period)))
    return min(limits)


def usable_memory(*, root: Path = Path("/")) -> int:
    """The machine's bytes, or fewer under a cgroup's limit. `root` holds proc/ and sys/."""
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    for group in _groups("memory", root):
        words = _words(group / "memory.max") + _words(group / "memory.limit_in_bytes")
        # Version 1 also tells the limit of the groups above, which a container cannot see.
        words += re.findall(r"hierarchical_memory_limit (\d+)", _text(group / "memory.stat"))
        limits += [int(word) for word in words if word.isdigit()]
    return min(limits)


def _groups(controller: str, root: Path) -> Iterator[Path]:
    """The folders of our own cgroup and of each visible one above it, in either version."""
    for line in _text(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        ours = PurePosixPath(path)
        for top, folder in _mounts(controller if controllers else None, root):
            # A container's mount starts at its own group, though `ours` may be the host's path.
            is_inside = ours.is_relative_to(top) and ".." not in ours.parts
            below = ours.relative_to(top) if is_inside else PurePosixPath()
            yield from (folder / each for each in (below, *below.parents))


def _mounts(controller: str | None, root: Path) -> Iterator[tuple[str, Path]]:
    """The top group and the folder of each mount of a version 1 controller, or of version 2."""
    for line in _text(root / "proc/self/mountinfo").splitlines():
        mount, _, filesystem = line.partition(" - ")
        kind, _, rest = filesystem.partition(" ")
        options = rest.rpartition(" ")[2].split(",")
        if (kind == "cgroup" and controller in options) if controller else kind == "cgroup2":
            top, folder = map(_unescaped, mount.split(" ")[3:5])
            yield top, root / folder.lstrip("/")


def _unescaped(path: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda octal: chr(int(octal[1], 8)), path)


def _words(file: Path) -> list[str]:
    return _text(file).split()


def _text(file: Path) -> str:
    """Empty if the file cannot be read: which ones exist depends on the kernel and the runtime."""
    try:
        return os.fsdecode(file.read_bytes())
    except OSError:
        return ""
