"""The CPU's allocator. Fresh pages cost more than arithmetic, so large buffers are used again."""

import collections
import contextlib
import math
import mmap
import threading
import time
import weakref
from collections.abc import Callable

import numpy as np

from opyard._dtypes import DType, NDArray
from opyard._errors import LimitExceeded
from opyard._spec import Shape
from opyard_service.codegen.geometry import round_up

_SMALLEST = 2**16  # below this, malloc already reuses memory
_HUGE_PAGE = 2**21
_IDLE_SECONDS = 5.0
_IDLE_SHARE = 4  # at most a quarter of the limit lies idle


class Pool:
    """A buffer comes back by itself once no array views it. Its bytes are then arbitrary."""

    def __init__(self, limit: int, *, reclaim: Callable[[], None]) -> None:
        """`reclaim` lets go of whatever is held only as a cache."""
        self.limit = limit
        self._reclaim = reclaim
        self._live = self._idle_bytes = 0
        self._idle: dict[int, collections.deque[tuple[float, mmap.mmap]]] = {}
        # Finalisers run at any point in any thread, so they only append here.
        self._returned: collections.deque[tuple[float, mmap.mmap]] = collections.deque()
        self._lock = threading.Lock()

    @property
    def used(self) -> int:
        with self._lock:
            self._collect()
            return self._live

    def require(self, nbytes: int) -> None:
        if nbytes > self.limit:
            raise LimitExceeded(
                f"This needs {nbytes:,} bytes of memory, and the server's limit is {self.limit:,}. "
                "Work in smaller pieces, or raise the server's --memory-limit."
            )

    def empty(self, shape: Shape, dtype: DType) -> NDArray:
        nbytes = math.prod(shape) * dtype.itemsize
        if nbytes < _SMALLEST:
            return np.empty(shape, dtype)
        block = self._take(nbytes)
        owner = np.frombuffer(block, np.uint8, nbytes)
        weakref.finalize(owner, self._give_back, block).atexit = False
        return owner.view(dtype).reshape(shape)

    def trim(self) -> None:
        """Return to the system what has lain idle for a while."""
        with self._lock:
            self._collect()
            self._shrink(before=time.monotonic() - _IDLE_SECONDS)

    def _take(self, nbytes: int) -> mmap.mmap:
        self.require(nbytes)
        if self.used + nbytes > self.limit:
            self._reclaim()
        # Eight sizes for each power of two, so that shapes that are nearly equal share buffers.
        unit = 1 << (nbytes.bit_length() - 4)
        size = round_up(nbytes, unit)
        with self._lock:
            self._collect()
            if self._live + nbytes > self.limit:
                raise LimitExceeded(
                    f"This needs {nbytes:,} more bytes of memory, and {self._live:,} of the "
                    f"server's {self.limit:,} are in use. Free some arrays, or try again."
                )
            if idle := self._idle.get(size):
                block = idle.pop()[1]
                self._idle_bytes -= size
            else:
                if self._idle_bytes > min(
                    self.limit // _IDLE_SHARE, self.limit - self._live - size
                ):
                    self._shrink(before=math.inf)
                block = _map(size)
            self._live += size
            return block

    def _give_back(self, block: mmap.mmap) -> None:
        self._returned.append((time.monotonic(), block))

    def _collect(self) -> None:
        while self._returned:
            entry = self._returned.popleft()
            size = len(entry[1])
            self._idle.setdefault(size, collections.deque()).append(entry)
            self._live -= size
            self._idle_bytes += size

    def _shrink(self, *, before: float) -> None:
        for size, idle in self._idle.items():
            while idle and idle[0][0] < before:
                idle.popleft()
                self._idle_bytes -= size


def _map(size: int) -> mmap.mmap:
    try:
        block = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    except OSError as error:
        raise LimitExceeded(f"The system would not give {size:,} bytes: {error}") from None
    if size >= _HUGE_PAGE:
        # Only advice, which not every system takes.
        with contextlib.suppress(AttributeError, OSError):
            block.madvise(mmap.MADV_HUGEPAGE)
    return block
