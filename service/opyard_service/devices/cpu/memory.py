"""The CPU's memory: large arrays are views of pooled mappings."""

import contextlib
import ctypes
import math
import mmap
import os
import threading
import time
import weakref
from collections.abc import Callable

import numpy as np

from opyard._core.dtypes import DType, NDArray
from opyard._core.spec import Shape
from opyard_service.codegen.geometry import LINE_BYTES, round_up
from opyard_service.devices.memory.pool import Pool
from opyard_service.devices.memory.storage import SMALL_BYTES, address_of

_SMALLEST_ALIGNED = 2**11  # from which vectors that straddle cache lines cost more than aligning
_HUGE_PAGE = 2**21
_MAP_FIXED = 0x10
_M_ARENA_MAX = -8
_MALLOC_TRIM_SECONDS = 5
_LEAST_TRIMMED_BYTES = 2**22

_libc = ctypes.CDLL(None, use_errno=True)
_mmap = _libc.mmap
_mmap.restype = ctypes.c_void_p
_mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64]


class Mapping(mmap.mmap):
    address = file_offset = 0
    """Set if it is part of a file that other processes can map."""
    user: object = None
    """A weak reference to the array that has it, which gives it back."""
    unpin: Callable[["Mapping"], None] | None = None
    """Set once a GPU has locked these pages. They stay locked for the pool's later users."""

    def __del__(self) -> None:
        if self.unpin:
            self.unpin(self)
        if self.address:
            self.madvise(mmap.MADV_REMOVE)


class HostPool(Pool[Mapping]):
    def __init__(
        self,
        limit: int,
        *,
        reclaim: Callable[[], None],
        shared: bool,
        unpooled: Callable[[], int] = lambda: 0,
    ) -> None:
        """Shared memory has no huge pages, so a server takes it only if it has use for it."""
        obtain = self._map_shared if shared else _map
        super().__init__(
            limit,
            obtain=obtain,
            reclaim=reclaim,
            what="memory",
            flag="--memory-limit",
            unpooled=unpooled,
        )
        self.file = os.memfd_create("opyard") if shared else None
        """The descriptor of a sparse file, in which each block has a place that no other had."""
        self._file_bytes = 0
        self._growing = threading.Lock()
        self._trimmed = time.monotonic()
        self._in_malloc = 0
        """Small arrays and reservations since then: about the most that malloc may hold idle."""

    def trim(self) -> None:
        """Also what malloc holds idle."""
        super().trim()
        if time.monotonic() > self._trimmed + _MALLOC_TRIM_SECONDS:
            self._trim_malloc()

    def charge(self, nbytes: int) -> None:
        super().charge(nbytes)
        self._make_way()
        self._in_malloc += nbytes

    def refund(self, nbytes: int) -> None:
        super().refund(nbytes)
        self._in_malloc += nbytes

    def _fresh(self, size: int, nbytes: int) -> Mapping:
        self._make_way()
        return super()._fresh(size, nbytes)

    def _make_way(self) -> None:
        """Malloc keeps what is freed, which matters only near the limit."""
        if self._in_malloc > max(self._room() - self._idle_bytes, _LEAST_TRIMMED_BYTES):
            self._trim_malloc()

    def _trim_malloc(self) -> None:
        self._trimmed, self._in_malloc = time.monotonic(), 0
        if hasattr(_libc, "malloc_trim"):
            _libc.malloc_trim(0)

    def _map_shared(self, size: int) -> Mapping:
        assert self.file is not None
        block = _map(size)
        with self._growing:
            offset = self._file_bytes
            self._file_bytes += round_up(size, mmap.PAGESIZE)
            os.ftruncate(self.file, self._file_bytes)
        # Python's own mapping of a file would hold a descriptor for each block.
        address = ctypes.addressof(ctypes.c_char.from_buffer(block))
        access, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED | _MAP_FIXED
        if _mmap(address, size, access, flags, self.file, offset) != address:
            raise MemoryError(os.strerror(ctypes.get_errno()))
        block.address, block.file_offset = address, offset
        return block

    def empty(self, shape: Shape, dtype: DType, varies: bool = False) -> NDArray:
        """Its memory comes back by itself once no array views it."""
        nbytes = math.prod(shape) * dtype.itemsize
        if nbytes < _SMALLEST_ALIGNED:
            return np.empty(shape, dtype)
        if nbytes < SMALL_BYTES:
            self._in_malloc += nbytes
            room = np.empty(nbytes + LINE_BYTES, np.uint8)
            return np.ndarray(shape, dtype, room, -address_of(room) % LINE_BYTES)
        block = self.take(nbytes, varies=varies)
        owner: NDArray = np.ndarray(shape, dtype, block)
        block.user = weakref.ref(owner, lambda _: self.give_back(block))
        return owner


def use_one_arena() -> None:
    """glibc gives threads heaps of their own, which keep a burst's memory for good. Ours allocate
    under Python's lock, so they would not contend for one. Call it before any thread starts."""
    if hasattr(_libc, "mallopt"):
        _libc.mallopt(_M_ARENA_MAX, 1)


def mapping_of(array: NDArray) -> Mapping | None:
    base: object = array
    while isinstance(base, np.ndarray | memoryview):
        base = base.obj if isinstance(base, memoryview) else base.base
    return base if isinstance(base, Mapping) else None


def _map(size: int) -> Mapping:
    try:
        block = Mapping(-1, size, flags=mmap.MAP_PRIVATE)
    except OSError as error:
        raise MemoryError(error.strerror) from None
    if size >= _HUGE_PAGE:
        # Only advice, which not every system takes.
        with contextlib.suppress(AttributeError, OSError):
            block.madvise(mmap.MADV_HUGEPAGE)
    return block
