"""A device's allocator. Fresh memory costs more than arithmetic, so blocks are used again."""

import collections
import math
import threading
import time
from collections.abc import Callable, Sized
from typing import Any, Generic, Self, TypeVar

from opyard._core.errors import LimitExceeded
from opyard_service.devices.queue.device_queue import NoRoom

Block = TypeVar("Block", bound=Sized)
AnyPool = TypeVar("AnyPool", bound="Pool[Any]")

_IDLE_SECONDS = 5.0
_IDLE_SHARE = 4  # at most a quarter of the limit lies idle
_ROUNDED_SHARE = 64  # of the limit, up to which a size that varies becomes a power of two
_MOST_SLACK = 8  # how many times too large an idle block may be, for a size that varies
_TRY_AGAIN = "Free some arrays, or try again."


class Pool(Generic[Block]):
    """A block goes back to the system when the pool lets go of it. Its bytes are arbitrary."""

    def __init__(
        self,
        limit: int,
        *,
        obtain: Callable[[int], Block],
        reclaim: Callable[[], None],
        what: str,
        flag: str,
        unpooled: Callable[[], int] = lambda: 0,
    ) -> None:
        """`obtain` raises `MemoryError` if it has no block of that size to give. `reclaim` lets go
        of whatever is held only as a cache. Errors name `what` is limited, and by which `flag`.
        `unpooled` gives the bytes of arrays that are too small for a block, and count too."""
        self.limit, self._unpooled = limit, unpooled
        self._obtain, self._reclaim, self._what, self._flag = obtain, reclaim, what, flag
        self._live = self._idle_bytes = 0
        self._idle: dict[int, collections.deque[tuple[float, Block]]]
        self._idle = collections.defaultdict(collections.deque)
        # Finalisers run at any point in any thread, so they only append here.
        self._returned: collections.deque[tuple[float, Block]] = collections.deque()
        self._lock = threading.Lock()

    @property
    def used(self) -> int:
        with self._lock:
            self._collect()
            return self._live

    def require(self, nbytes: int) -> None:
        if nbytes > self.limit:
            raise LimitExceeded(
                f"This needs {nbytes:,} bytes of {self._what}, and the server's limit is "
                f"{self.limit:,}. Work in smaller pieces, or raise the server's {self._flag}."
            )

    def has_room(self, nbytes: int) -> bool:
        """Whether they can be had without reclaiming anything, which may wait for the device."""
        return nbytes <= self._room()

    def trim(self) -> None:
        """Return to the system what has lain idle for a while."""
        self._shrink(before=time.monotonic() - _IDLE_SECONDS)

    def take(self, nbytes: int, *, varies: bool = False) -> Block:
        """`varies` is for memory that one call has, and that the next will want in another size."""
        if not self.has_room(nbytes):
            self._make_room(nbytes)
        # Eight sizes for each power of two, so that shapes that are nearly equal share blocks.
        digits = 1 if varies and nbytes <= self.limit // _ROUNDED_SHARE else 4
        size = nbytes + -nbytes % (1 << max(nbytes.bit_length() - digits, 0))
        with self._lock:
            self._collect()
            if not self.has_room(nbytes):
                raise self._shortage(nbytes, self._live, _TRY_AGAIN)
            if varies:
                size = self._roomier(size)
            self._live += size
            if idle := self._idle.get(size):
                self._idle_bytes -= size
                return idle.pop()[1]
            is_crowded = self._idle_bytes > min(self.limit // _IDLE_SHARE, self._room())
        unused = size
        try:
            if is_crowded:
                self._shrink(before=math.inf)
            block = self._fresh(size, nbytes)
            unused -= len(block)
            return block
        finally:
            with self._lock:
                self._live -= unused

    def _roomier(self, size: int) -> int:
        """That of the smallest idle block that will do, since its pages need no faults. After a
        long call, a shorter one then needs no fresh memory."""
        most = min(size * _MOST_SLACK, self._room() // _IDLE_SHARE)
        fitting = (n for n, idle in self._idle.items() if idle and size <= n <= most)
        return min(fitting, default=size)

    def give_back(self, block: Block) -> None:
        self._returned.append((time.monotonic(), block))

    def charge(self, nbytes: int) -> None:
        """Count memory that something else is about to allocate, until it is refunded."""
        if not self.has_room(nbytes):
            self._make_room(nbytes)
        with self._lock:
            self._collect()
            if not self.has_room(nbytes):
                raise self._shortage(nbytes, self._live, _TRY_AGAIN)
            self._live += nbytes
            is_crowded = self._idle_bytes > self._room()
        if is_crowded:
            self._shrink(before=math.inf)

    def refund(self, nbytes: int) -> None:
        with self._lock:
            self._live -= nbytes

    def _room(self) -> int:
        return self.limit - self._live - self._unpooled()

    def _make_room(self, nbytes: int) -> None:
        self.require(nbytes)
        if self.used + self._unpooled() + nbytes > self.limit:
            self._reclaim()

    def _fresh(self, size: int, nbytes: int) -> Block:
        try:
            return self._obtain(size)
        except MemoryError:
            self._shrink(before=math.inf)
        try:
            return self._obtain(nbytes)
        except MemoryError as error:
            advice = f"The system would not give them: {error}."
            raise self._shortage(nbytes, self._live - size, advice) from None

    def _shortage(self, nbytes: int, used: int, advice: str) -> NoRoom:
        used += self._unpooled()
        return NoRoom(
            f"This needs {nbytes:,} more bytes of {self._what}, and {used:,} of the "
            f"server's {self.limit:,} are in use. {advice}"
        )

    def _collect(self) -> None:
        if not self._returned:
            return
        entries = [self._returned.popleft() for _ in range(len(self._returned))]
        # In a fixed order, a repeated call gets the same addresses, which a CUDA graph needs.
        if len(entries) > 1:
            entries.sort(key=lambda entry: id(entry[1]))
        for entry in entries:
            size = len(entry[1])
            self._idle[size].append(entry)
            self._live -= size
            self._idle_bytes += size

    def _shrink(self, *, before: float) -> None:
        expired = []
        with self._lock:
            self._collect()
            for size, idle in self._idle.items():
                while idle and idle[0][0] < before:
                    expired.append(idle.popleft()[1])
                    self._idle_bytes -= size
        # Freeing what a GPU knows of waits for its running kernel, so the lock is not held.
        expired.clear()


class Reservation(Generic[AnyPool]):
    """Room within a pool's limit for memory that NumPy, a library or a parser allocates."""

    def __init__(self, pool: AnyPool) -> None:
        self.pool = pool
        self.nbytes = 0

    def grow(self, nbytes: int) -> None:
        self.pool.require(self.nbytes + nbytes)
        self.pool.charge(nbytes)
        self.nbytes += nbytes

    def shrink(self, nbytes: int) -> None:
        if nbytes:
            self.pool.refund(nbytes)
            self.nbytes -= nbytes

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.shrink(self.nbytes)
