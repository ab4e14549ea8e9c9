"""The CPU's memory: large arrays are views of pooled mappings."""

import contextlib
import math
import mmap
import weakref
from collections.abc import Callable

import numpy as np

from opyard._dtypes import DType, NDArray
from opyard._spec import Shape
from opyard_service.devices.pool import Pool

_SMALLEST = 2**16  # below this, malloc already reuses memory
_HUGE_PAGE = 2**21


class Mapping(mmap.mmap):
    unpin: Callable[[], None] | None = None
    """Set once a GPU has locked these pages. They stay locked for the pool's later users."""

    def __del__(self) -> None:
        if self.unpin:
            self.unpin()


class HostPool(Pool[Mapping]):
    def __init__(self, limit: int, *, reclaim: Callable[[], None]) -> None:
        super().__init__(limit, obtain=_map, reclaim=reclaim, what="memory", flag="--memory-limit")

    def empty(self, shape: Shape, dtype: DType) -> NDArray:
        """Its memory comes back by itself once no array views it."""
        nbytes = math.prod(shape) * dtype.itemsize
        if nbytes < _SMALLEST:
            return np.empty(shape, dtype)
        block = self.take(nbytes)
        owner = np.frombuffer(block, np.uint8, nbytes)
        weakref.finalize(owner, self.give_back, block).atexit = False
        return owner.view(dtype).reshape(shape)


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
