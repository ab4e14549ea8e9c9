"""A small file system that only the soak sees, so that filling it harms nothing."""

import contextlib
import errno
import os
import subprocess
import sys

BYTES = 64 * 2**20
_MARK = "SOAK_OUTER_MOUNTS"


def enter_own_mounts():
    """Start this program again in a mount namespace of its own, unless it is in one."""
    mounts = os.readlink("/proc/self/ns/mnt")
    if os.environ.get(_MARK, mounts) != mounts:
        return
    unshare = ["unshare", "--map-root-user", "--mount"]
    if subprocess.run([*unshare, "true"]).returncode:
        sys.exit("The soak needs user namespaces, for a small disk that it can fill.")
    os.execvpe("unshare", [*unshare, *sys.orig_argv], os.environ | {_MARK: mounts})


@contextlib.contextmanager
def mounted(folder):
    folder.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={BYTES}", "soak", folder], check=True)
    try:
        yield folder
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)


def fill(folder):
    """Take whatever room there is, and never more than the small disk has."""
    assert folder.is_mount()
    with open(folder / "filler", "ab", buffering=0) as filler:
        try:
            while filler.tell() <= BYTES:
                filler.write(bytes(2**20))
        except OSError as error:
            if error.errno == errno.ENOSPC:
                return
            raise
    raise RuntimeError(f"{folder} is not the soak's own disk.")


def empty(folder):
    (folder / "filler").unlink()
