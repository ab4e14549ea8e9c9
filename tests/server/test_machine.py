"""Threads and memory follow the cgroup, as a host and as a container see it."""

import os

import pytest

from opyard_service.devices.cpu.machine import usable_cores, usable_memory

CORES = 64
PHYSICAL = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
MIB = 2**20
UNLIMITED_IN_VERSION_1 = 2**63 - 4096
OTHER_MOUNTS = b"21 1 8:1 / / rw - ext4 /dev/sda1 rw\n22 21 0:5 / /caf\xe9 rw - tmpfs  rw\n"


@pytest.fixture(autouse=True)
def many_cores(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(CORES), raising=False)


def write(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{content}\n")


def join(root, membership, mounts):
    write(root, {"proc/self/cgroup": "\n".join(membership)})
    lines = "".join(f"30 21 0:26 {mount}\n" for mount in mounts)
    (root / "proc/self/mountinfo").write_bytes(OTHER_MOUNTS + lines.encode())


def version_2(root, ours, top, groups):
    join(root, [f"0::{ours}"], [f"{top} /sys/fs/cgroup rw shared:4 - cgroup2 cgroup2 rw"])
    for group, (cores, mib) in groups.items():
        quota = round(cores * 100_000) if cores else "max"
        files = {"cpu.max": f"{quota} 100000", "memory.max": mib * MIB if mib else "max"}
        write(root / "sys/fs/cgroup" / group, files)


def version_1(root, ours, top, groups):
    controllers = ["cpuset", "cpu,cpuacct", "memory"]
    membership = [f"{n}:{each}:{ours}" for n, each in enumerate(controllers, 1)]
    mounts = [f"{top} /sys/fs/cgroup/{each} ro - cgroup cgroup rw,{each}" for each in controllers]
    unified = "/ /sys/fs/cgroup/unified rw - cgroup2 cgroup2 rw"
    join(root, [*membership, "0::/"], [*mounts, unified])
    for group, (cores, mib) in groups.items():
        quota = round(cores * 50_000) if cores else -1
        files = {"cpu.cfs_quota_us": quota, "cpu.cfs_period_us": 50_000}
        write(root / "sys/fs/cgroup/cpu,cpuacct" / group, files)
        limit = mib * MIB if mib else UNLIMITED_IN_VERSION_1
        write(root / "sys/fs/cgroup/memory" / group, {"memory.limit_in_bytes": limit})


def usable(root):
    return usable_cores(root=root), usable_memory(root=root)


either_version = pytest.mark.parametrize("make", [version_1, version_2])

# Our group, the group at the top of the mount, and the cores and MiB of each folder in the mount.
LAYOUTS = {
    "host": ("/a/b", "/", {"a/b": (3, 256), "a/other": (1, 1)}),
    "limits-from-above": ("/a/b/c", "/", {"a": (3, 512), "a/b": (8, 256), "a/b/c": (None, None)}),
    "container-with-a-namespace": ("/", "/", {".": (3, 256)}),
    "container-without-one": ("/docker/1f", "/docker/1f", {".": (3, 256), "docker": (1, 1)}),
    "group-in-a-container": ("/docker/1f/a", "/docker/1f", {".": (8, 512), "a": (3, 256)}),
    "escaped-name": (r"/a\x2db:c d/e", r"/a\134x2db:c\040d", {"e": (3, 256)}),
    "group-outside-the-mount": ("/a", "/docker/1f", {".": (3, 256), "a": (1, 1)}),
    "group-outside-the-namespace": ("/../a", "/", {".": (3, 256), "../a": (1, 1)}),
}


@either_version
@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_tightest_limit_over_our_group_holds(tmp_path, make, layout):
    make(tmp_path, *LAYOUTS[layout])
    assert usable(tmp_path) == (3, 256 * MIB)


@either_version
@pytest.mark.parametrize("limits", [(None, None), (2 * CORES, 2 * PHYSICAL // MIB)])
def test_a_generous_group_gives_the_whole_machine(tmp_path, make, limits):
    make(tmp_path, "/", "/", {".": limits})
    assert usable(tmp_path) == (CORES, PHYSICAL)


@either_version
@pytest.mark.parametrize(("quota", "cores"), [(0.1, 1), (1.5, 2)])
def test_part_of_a_core_gets_a_thread(tmp_path, make, quota, cores):
    make(tmp_path, "/", "/", {".": (quota, None)})
    assert usable_cores(root=tmp_path) == cores


def test_version_1_tells_the_memory_limit_of_a_hidden_parent(tmp_path):
    version_1(tmp_path, "/task/1f", "/task/1f", {".": (None, None)})
    stat = f"cache 4096\nhierarchical_memory_limit {256 * MIB}\ntotal_cache 4096"
    write(tmp_path, {"sys/fs/cgroup/memory/memory.stat": stat})
    assert usable_memory(root=tmp_path) == 256 * MIB


def test_each_controller_has_its_own_group(tmp_path):
    version_1(tmp_path, "/", "/", {"a": (3, 1), "b": (1, 256), "c": (1, 1)})
    write(tmp_path, {"proc/self/cgroup": "3:memory:/b\n2:cpu,cpuacct:/a\n1:cpuset:/c"})
    assert usable(tmp_path) == (3, 256 * MIB)


def test_a_system_without_cgroups_gives_the_whole_machine(tmp_path):
    assert usable(tmp_path) == (CORES, PHYSICAL)
