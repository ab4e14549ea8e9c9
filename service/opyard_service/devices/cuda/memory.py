"""A GPU's memory, and the pinning of the CPU's."""

import contextlib
import functools
import math
import threading
from collections.abc import Callable
from typing import Any

import cupy
import numpy as np
from cupy.cuda import runtime

from opyard._dtypes import DType, NDArray
from opyard._spec import Shape, Spec
from opyard_service.devices.cpu.memory import mapping_of
from opyard_service.devices.pool import Pool
from opyard_service.devices.storage import Tensor
from opyard_service.registry.launch import Strides

RECORDING = threading.RLock()
"""Held while a graph is recorded. Freeing memory waits for the GPU, which would spoil that."""

_SMALLEST = 512
_PORTABLE = 1  # cudaHostRegisterPortable: pinned for every GPU


class Allocation:
    address = 0

    def __init__(self, nbytes: int) -> None:
        self._nbytes = nbytes
        self._device = runtime.getDevice()
        try:
            self.address = runtime.malloc(nbytes)
        except runtime.CUDARuntimeError as error:
            if error.status != runtime.errorMemoryAllocation:
                raise
            raise MemoryError(f"the GPU has {runtime.memGetInfo()[0]:,} bytes free") from None

    def __len__(self) -> int:
        return self._nbytes

    def __del__(self) -> None:
        if self.address:
            _release(runtime.free, self.address, self._device)


class _Loan:
    """Gives its block back when the last array that views it goes."""

    def __init__(self, pool: Pool[Allocation], block: Allocation) -> None:
        self._pool, self._block = pool, block

    def __del__(self) -> None:
        self._pool.give_back(self._block)


class DevicePool(Pool[Allocation]):
    """It knows nothing of streams, so all work on an array must be done before the array goes."""

    def __init__(self, limit: int, device: int, *, reclaim: Callable[[], None]) -> None:
        what = f"memory on cuda:{device}"
        super().__init__(
            limit, obtain=Allocation, reclaim=reclaim, what=what, flag="--gpu-memory-limit"
        )
        self._device = device

    def allocate(self, nbytes: int) -> Any:
        """An allocator as CuPy has them."""
        block = self.take(max(nbytes, _SMALLEST))
        memory = cupy.cuda.UnownedMemory(block.address, nbytes, _Loan(self, block), self._device)
        return cupy.cuda.MemoryPointer(memory, 0)

    def empty(self, shape: Shape, dtype: DType) -> Any:
        return cupy.ndarray(shape, dtype, self.allocate(math.prod(shape) * dtype.itemsize))


class CudaTensor(Tensor):
    """Its array is CuPy's."""

    __slots__ = ()

    @property
    def address(self) -> int:
        return int(self.array.data.ptr)  # type: ignore[attr-defined]

    def view(self, offset: int, spec: Spec, strides: Strides) -> Any:
        steps = [stride * spec.dtype.itemsize for stride in strides] if spec.size else None
        return cupy.ndarray(spec.shape, spec.dtype, self.array.data + offset, steps)  # type: ignore[operator]


def pin(array: NDArray) -> None:
    """Lock a pooled array's pages, so that the GPU copies them directly. A small one has none."""
    with RECORDING:
        if (mapping := mapping_of(array)) is None or mapping.unpin:
            return
        address = np.frombuffer(mapping, np.uint8).ctypes.data
        # Where the system will not lock that much, the driver copies through its own buffers.
        with contextlib.suppress(runtime.CUDARuntimeError):
            runtime.hostRegister(address, len(mapping), _PORTABLE)
            unpin = functools.partial(_release, runtime.hostUnregister, address)
            mapping.unpin = functools.partial(unpin, runtime.getDevice())


def _release(release: Callable[[int], None], address: int, device: int) -> None:
    # It fails only on a GPU that is lost, whose memory goes with this process.
    with RECORDING, contextlib.suppress(runtime.CUDARuntimeError), cupy.cuda.Device(device):
        release(address)
