"""A GPU's memory, and the pinning of the CPU's."""

import array
import contextlib
import functools
import math
import threading
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Generic, TypeVar

import cupy
import numpy as np
from cupy.cuda import driver, runtime

from opyard._core.dtypes import DType, NDArray
from opyard._core.errors import LimitExceeded
from opyard._core.spec import Shape, Spec
from opyard_service.devices.cpu.memory import Mapping, mapping_of
from opyard_service.devices.cuda.releases import RELEASES
from opyard_service.devices.memory.pool import Pool
from opyard_service.devices.memory.storage import Tensor
from opyard_service.ir.strides import Strides

T = TypeVar("T")

_PINNING = threading.Lock()
_SMALLEST = 512
_MOST_SPENT_BYTES = 2**16  # beyond which a wait is better than holding on to them
_OUT_OF_MEMORY = 2  # cudaErrorMemoryAllocation
_PORTABLE = 1  # cudaHostRegisterPortable: pinned for every GPU


class Allocation:
    address = 0

    def __init__(self, nbytes: int) -> None:
        self._nbytes = nbytes
        self._device = runtime.getDevice()
        try:
            self.address = runtime.malloc(nbytes)
        except runtime.CUDARuntimeError as error:
            if error.status != _OUT_OF_MEMORY:
                raise
            raise MemoryError(f"the GPU has {runtime.memGetInfo()[0]:,} bytes free") from None

    def __len__(self) -> int:
        return self._nbytes

    def __del__(self) -> None:
        if self.address:
            _release(runtime.free, self.address, self._device)


class Module:
    """Compiled code on the current GPU, which stays loaded for as long as this lives."""

    handle = 0

    def __init__(self, binary: bytes) -> None:
        self._device = runtime.getDevice()
        self.handle = driver.moduleLoadData(binary)
        self.kernel: int = driver.moduleGetFunction(self.handle, "kernel")

    def launch(self, blocks: int, threads: int, stream: int, words: Sequence[int]) -> None:
        """The kernel's one argument is a struct of these 64-bit words."""
        struct = array.array("q", words)
        arguments = array.array("q", struct.buffer_info()[:1])
        shape = (blocks, 1, 1, threads, 1, 1, 0)
        driver.launchKernel(self.kernel, *shape, stream, arguments.buffer_info()[0], 0)

    def __del__(self) -> None:
        if self.handle:
            _release(driver.moduleUnload, self.handle, self._device)


class _Loan(Generic[T]):
    """Gives its block back when the last array that views it goes."""

    _blocks: ClassVar[dict[int, Any]] = {}
    """By their loans' ids. The collector finalises all that only garbage holds, so it would free a
    block that its loan held, although the loan gives that block back for another use."""

    def __init__(self, block: T, give_back: Callable[[T], None]) -> None:
        self._blocks[id(self)], self._give_back = block, give_back

    def __del__(self) -> None:
        self._give_back(self._blocks.pop(id(self)))


def _pointer(address: int, nbytes: int, loan: _Loan[Any], device: int) -> Any:
    return cupy.cuda.MemoryPointer(cupy.cuda.UnownedMemory(address, nbytes, loan, device), 0)


class DevicePool(Pool[Allocation]):
    """It knows nothing of streams, so all work on an array must be done before the array goes."""

    def __init__(self, limit: int, device: int, *, reclaim: Callable[[], None]) -> None:
        what = f"memory on cuda:{device}"
        super().__init__(
            limit, obtain=Allocation, reclaim=reclaim, what=what, flag="--gpu-memory-limit"
        )
        self._device = device

    def allocate(self, nbytes: int, varies: bool = False) -> Any:
        block = self.take(max(nbytes, _SMALLEST), varies=varies)
        return _pointer(block.address, nbytes, _Loan(block, self.give_back), self._device)

    def empty(self, shape: Shape, dtype: DType, varies: bool = False) -> Any:
        return cupy.ndarray(shape, dtype, self.allocate(math.prod(shape) * dtype.itemsize, varies))


class Temporaries:
    """Where CuPy allocates during one kernel. It frees an array while work on it is still queued,
    so the memory stays out of the pool until the stream is idle.

    A `cupy.cuda.MemoryPool` over ours would never let go of it: its free blocks and their arena
    hold each other, where the collector cannot see.
    """

    def __init__(self, pool: DevicePool, stream: Any) -> None:
        self._pool, self._stream = pool, stream
        self._spent: list[Any] = []
        self._shortage = ""

    def run(self, kernel: Callable[..., Any], *arrays: Any) -> None:
        with self._stream, cupy.cuda.using_allocator(self._allocate):
            try:
                kernel(*arrays)
            except MemoryError:
                if self._shortage:
                    raise LimitExceeded(self._shortage) from None
                raise
            finally:
                self._settle()

    def _allocate(self, nbytes: int) -> Any:
        spent = sum(max(each.mem.size, _SMALLEST) for each in self._spent)
        if spent > _MOST_SPENT_BYTES:
            self._settle()
        try:
            taken = self._pool.allocate(nbytes)
        except LimitExceeded as error:
            # A sort allocates from C++, which passes on only a MemoryError, and not its message.
            self._shortage = str(error)
            raise MemoryError from None
        return _pointer(taken.ptr, nbytes, _Loan(taken, self._spent.append), taken.device_id)

    def _settle(self) -> None:
        self._stream.synchronize()
        self._spent.clear()


class CudaTensor(Tensor):
    """Its array is CuPy's."""

    __slots__ = ()

    @property
    def address(self) -> int:
        return int(self.array.data.ptr)  # type: ignore[attr-defined]

    def view(self, offset: int, spec: Spec, strides: Strides) -> Any:
        steps = [stride * spec.dtype.itemsize for stride in strides] if spec.size else None
        return cupy.ndarray(spec.shape, spec.dtype, self.array.data + offset, steps)  # type: ignore[operator]


def pin(pooled: NDArray) -> None:
    """Lock a pooled array's pages, so that the GPU copies them directly. A small one has none."""
    if (mapping := mapping_of(pooled)) is None or mapping.unpin:
        return
    with _PINNING:
        if mapping.unpin:  # another thread was first
            return
        address = np.frombuffer(mapping, np.uint8).ctypes.data
        # Where the system will not lock that much, the driver copies through its own buffers.
        with contextlib.suppress(runtime.CUDARuntimeError):
            runtime.hostRegister(address, len(mapping), _PORTABLE)
            mapping.unpin = functools.partial(_unpin, address, runtime.getDevice())


def _unpin(address: int, device: int, mapping: Mapping) -> None:
    """It holds the mapping until it is done, or new pages at that address would pass for pinned."""

    def unregister(address: int) -> None:
        runtime.hostUnregister(address)
        mapping.unpin = None

    _release(unregister, address, device)


def _release(release: Callable[[int], None], address: int, device: int) -> None:
    def run() -> None:
        # It fails only on a GPU that is lost, whose memory goes with this process.
        failures = (runtime.CUDARuntimeError, driver.CUDADriverError)
        with contextlib.suppress(*failures), cupy.cuda.Device(device):
            release(address)

    RELEASES.submit(run)
