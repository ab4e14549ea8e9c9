"""One GPU's streams, memory, queue and loaded kernels."""

import contextlib
import ctypes
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import cupy
from cupy.cuda import runtime

from opyard._core.dtypes import NDArray
from opyard._core.errors import Error, KernelFailed
from opyard_service.devices.compiling.compiles import Compiles
from opyard_service.devices.cpu.device import CpuDevice
from opyard_service.devices.cuda.blas import WORKSPACE_BYTES, Blas
from opyard_service.devices.cuda.compiler import Compiler
from opyard_service.devices.cuda.memory import Allocation, CudaTensor, DevicePool, Module, pin
from opyard_service.devices.cuda.releases import RELEASES
from opyard_service.devices.memory.storage import Quota, Storage, Tensor
from opyard_service.devices.meters import KernelMeters
from opyard_service.devices.queue.device_queue import DeviceQueue, MemoryAdmission
from opyard_service.devices.sections import GuardFailed
from opyard_service.ir.builder import MAX_VALUES

PAUSE = """extern "C" __global__ void kernel(const long long cycles) {
  for (const long long start = clock64(); clock64() - start < cycles;) continue;
}"""
_PAUSE_CYCLES = 200_000


class Gpu:
    """Kernels run on `stream`, in one call's turn at a time. Each direction of copying has a
    stream of its own and takes no turn, so one call's copies overlap with another's kernels."""

    kind = "cuda"

    def __init__(
        self,
        index: int,
        host: CpuDevice,
        memory_limit: int | None,
        resident_quota: int | None,
        on_loss: Callable[[], None],
    ) -> None:
        self.index, self.name, self.host = index, f"cuda:{index}", host
        self._on_loss = on_loss
        runtime.setDevice(index)
        self._properties = properties = runtime.getDeviceProperties(index)
        self.compiler = Compiler(10 * properties["major"] + properties["minor"], host.cache)
        self.stream, self.uploads, self._downloads = (
            cupy.cuda.Stream(non_blocking=True) for _ in range(3)
        )
        self._workspace = Allocation(WORKSPACE_BYTES)
        # Kernels write here directly, so a call with no fault pays for no copy.
        flags = runtime.hostAllocMapped | runtime.hostAllocPortable
        self.status = (ctypes.c_int32 * MAX_VALUES).from_address(
            runtime.hostAlloc(4 * MAX_VALUES, flags)
        )
        free, self._total = runtime.memGetInfo()
        limit = free * 9 // 10 if memory_limit is None else memory_limit
        quota = limit * 9 // 10 if resident_quota is None else resident_quota
        self.queue = DeviceQueue(host.queue.admission.capacity)
        self.meters = KernelMeters()
        self.quota = Quota(quota, self.name, self.queue.settle)
        self.pool = DevicePool(limit, index, reclaim=self.quota.reclaim)
        # The pool rounds sizes up by as much as an eighth.
        self.memory_admission = MemoryAdmission(
            lambda: (limit - self.quota.used) * 8 // 9, self.queue.admission
        )
        self.graph_launches = 0
        self._is_hung = False
        """Nothing but the end of this process stops a running kernel."""
        self.kernels = Compiles(
            self._recall, self._build, jobs=host.jobs, most_loaded=host.loaded_kernels
        )
        self._pause = self.kernels.load_apart(PAUSE)  # which also shows that kernels load

    @functools.cached_property
    def blas(self) -> Blas:
        return Blas(self.stream.ptr, self._workspace.address, self.kernels.load_apart)

    def describe(self) -> dict[str, Any]:
        properties = self._properties
        return {
            "threads": properties["multiProcessorCount"]
            * properties["maxThreadsPerMultiProcessor"],
            "waiting": self.queue.waiting,
            "model": properties["name"].decode(),
            "compute_capability": f"{properties['major']}.{properties['minor']}",
            "total_memory": self._total,
            "graph_launches": self.graph_launches,
        }

    def upload(self, array: NDArray) -> Tensor:
        self.quota.make_room(array.nbytes)
        with self.current():
            (copy,) = self.copies_in([array])
        return CudaTensor(copy.array, Storage(copy.array, self.quota))

    def download(self, tensor: Tensor) -> NDArray:
        with self.current():
            return self.copies_out([tensor.array])[0]

    def copies_in(self, arrays: Sequence[NDArray]) -> list[Tensor]:
        copies = [self.pool.empty(each.shape, each.dtype) for each in arrays]
        for array, copy in zip(arrays, copies, strict=True):
            pin(array)
            self.copy(copy.data.ptr, array.ctypes.data, array.nbytes, self.uploads)
        if arrays:
            self.uploads.synchronize()
        return list(map(CudaTensor, copies))

    def copies_out(self, arrays: Sequence[Any]) -> list[NDArray]:
        copies = [self.host.pool.empty(each.shape, each.dtype) for each in arrays]
        for array, copy in zip(arrays, copies, strict=True):
            pin(copy)
            self.copy(copy.ctypes.data, array.data.ptr, array.nbytes, self._downloads)
        self._downloads.synchronize()
        return copies

    def pause(self) -> None:
        """Keep the stream busy for about 0.1 ms, while more work is put on it."""
        self._pause.launch(1, 1, self.stream.ptr, [_PAUSE_CYCLES])

    @staticmethod
    def copy(target: int, source: int, nbytes: int, stream: Any) -> None:
        if nbytes:
            runtime.memcpyAsync(target, source, nbytes, runtime.memcpyDefault, stream.ptr)

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Around a kernel that may hang, which the block reports by a `TimeoutError`."""
        with RELEASES.postponed():
            try:
                yield
            except TimeoutError:
                self._is_hung = True
                RELEASES.abandon()
                raise

    def _recall(self, source: str) -> Module | None:
        binary = self.compiler.recall(source)
        return None if binary is None else Module(binary)

    def _build(self, source: str) -> Module:
        runtime.setDevice(self.index)
        return Module(self.compiler.build(source))

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        """Use this GPU in this thread, and turn CUDA's errors into ours."""
        try:
            if self._is_hung:
                raise KernelFailed(f"{self.name} is held by a kernel that does not end.")
            runtime.setDevice(self.index)
            yield
        except Exception as error:
            if loss := self._sticky_error():
                self._on_loss()
                cause = error if isinstance(error, Error) else f"{self.name} failed with {loss}."
                raise KernelFailed(
                    f"{cause} The server restarts, and its resident arrays are lost. "
                    "The next call will work."
                ) from error
            if isinstance(error, Error | MemoryError | GuardFailed):
                raise
            raise KernelFailed(f"{self.name} failed: {error}") from error

    def _sticky_error(self) -> str | None:
        """After an error such as an illegal access, every call of CUDA in this process fails."""
        if self._is_hung:
            return "a kernel that does not end"
        try:
            self.uploads.synchronize()
        except runtime.CUDARuntimeError as error:
            return str(error)
        return None
