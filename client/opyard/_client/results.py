"""Memory for results. Fresh pages can cost more than the transfer that fills them, so the memory
of a large result that is no longer in use is kept for the next one of its size."""

import collections
import ctypes
import math
import weakref
from typing import Any

import numpy as np

from opyard._core.dtypes import DType, NDArray
from opyard._core.spec import Shape

_SMALLEST = 2**25  # below this, malloc reuses memory itself
_LARGEST = 2**28

_idle: collections.deque[NDArray] = collections.deque(maxlen=1)


def empty(shape: Shape, dtype: DType) -> NDArray:
    nbytes = math.prod(shape) * dtype.itemsize
    if not _SMALLEST <= nbytes <= _LARGEST:
        return np.empty(shape, dtype)
    block = _take_idle()
    if block is None or block.nbytes != nbytes:
        del block  # first, so that both are never held at once
        block = np.empty(nbytes, np.uint8)
    # NumPy's views skip any array between them and the memory's owner, but they all hold this.
    owner: Any = (ctypes.c_char * nbytes).from_buffer(block.data)
    weakref.finalize(owner, _idle.append, block).atexit = False
    return np.ndarray(shape, dtype, owner)


def release() -> None:
    _idle.clear()


def _take_idle() -> NDArray | None:
    try:
        return _idle.pop()
    except IndexError:
        return None
