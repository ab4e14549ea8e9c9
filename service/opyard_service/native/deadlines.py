"""The deadline of the client's kernel that runs on each GPU, in memory that a fork shares.

A kernel that hangs can block every thread of its process in the driver, so the supervisor keeps
these deadlines too.
"""

import contextlib
import mmap
import struct
import time
from collections.abc import Iterator

_SLOT = struct.Struct("d504s")  # a time of the monotonic clock or else 0, and the kernel's label
_MOST_GPUS = 128


class Deadlines:
    def __init__(self) -> None:
        self._slots = mmap.mmap(-1, _MOST_GPUS * _SLOT.size)

    @contextlib.contextmanager
    def running(self, gpu: int, label: str, seconds: float) -> Iterator[None]:
        """After a `TimeoutError` the kernel still runs, so its deadline stays."""
        _SLOT.pack_into(self._slots, gpu * _SLOT.size, time.monotonic() + seconds, label.encode())
        has_hung = False
        try:
            yield
        except TimeoutError:
            has_hung = True
            raise
        finally:
            if not has_hung:
                _SLOT.pack_into(self._slots, gpu * _SLOT.size, 0, b"")

    def overdue(self, by_seconds: float = 0) -> list[str]:
        """The labels of the kernels that should have ended that long ago."""
        then, slots = time.monotonic() - by_seconds, _SLOT.iter_unpack(self._slots)
        return [label.rstrip(b"\0").decode() for deadline, label in slots if 0 < deadline < then]
