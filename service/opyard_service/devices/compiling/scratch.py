"""Where a compiler may write."""

import contextlib
import shutil
import tempfile

_IN_MEMORY = "/dev/shm"
_ROOM_BYTES = 2**24


def scratch_folder() -> "tempfile.TemporaryDirectory[str]":
    """A temporary folder, which is in memory if the usual place is full."""
    with contextlib.suppress(OSError):
        if shutil.disk_usage(tempfile.gettempdir()).free >= _ROOM_BYTES:
            return tempfile.TemporaryDirectory(prefix="opyard-")
    with contextlib.suppress(OSError):
        return tempfile.TemporaryDirectory(prefix="opyard-", dir=_IN_MEMORY)
    return tempfile.TemporaryDirectory(prefix="opyard-")
