"""Launching a client's CUDA kernel, in the server or in a verifying process."""

import array
import time
from collections.abc import Sequence
from typing import Any

import cupy
import numpy as np
from cupy.cuda import driver, runtime

from opyard_service.devices.cuda.memory import Module
from opyard_service.native.abi import TENSOR

_BUSY_SECONDS = 0.002  # before the wait for a kernel starts to sleep
_NOT_READY = 600  # cudaErrorNotReady
_MAX_DYNAMIC_SHARED = 8  # CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES


class CudaFunction:
    """Loaded on the current GPU."""

    def __init__(self, cubin: bytes) -> None:
        self._module = Module(cubin)
        self._function = self._module.kernel
        # A stream of its own, which nothing else would wait for if the kernel hung.
        self._stream = cupy.cuda.Stream(non_blocking=True)
        self._status = driver.moduleGetGlobal(self._module.handle, "opyard_status")

    def call(
        self,
        addresses: Sequence[int],
        inputs: int,
        descriptors: bytes,
        launch: Sequence[int],
        seconds: float,
    ) -> tuple[int, int]:
        """`addresses` are those of the tensors, and then the scratch. No work on them is queued.

        Gives the code of any `opyard_fail`, and nanoseconds. A hang is a `TimeoutError`.
        """
        stream, (*tensors, scratch) = self._stream, addresses
        if 0 in launch[:3]:
            return 0, 0
        words = np.frombuffer(descriptors, np.int64).copy()
        words[:: TENSOR.size // 8][: len(tensors)] = tensors
        memory = cupy.cuda.alloc(words.nbytes)
        _copy(memory.ptr, words.ctypes.data, words.nbytes, stream)
        runtime.memsetAsync(self._status, 0, 4, stream.ptr)
        starts = (memory.ptr + TENSOR.size * at for at in (0, inputs, len(tensors)))
        values = array.array("q", [*starts, scratch])
        arguments = array.array("q", [values.buffer_info()[0] + 8 * at for at in range(4)])
        if launch[6]:  # past 48 KiB, with the kernel's static share, it has to be asked for
            driver.funcSetAttribute(self._function, _MAX_DYNAMIC_SHARED, launch[6])
        start = stream.record(cupy.cuda.Event())
        driver.launchKernel(self._function, *launch, stream.ptr, arguments.buffer_info()[0], 0)
        end = stream.record(cupy.cuda.Event())
        _wait(end, seconds)
        status = np.zeros(1, np.int32)
        _copy(status.ctypes.data, self._status, 4, stream)
        stream.synchronize()
        return int(status[0]), int(cupy.cuda.get_elapsed_time(start, end) * 1e6)


def _copy(target: int, source: int, nbytes: int, stream: Any) -> None:
    runtime.memcpyAsync(target, source, nbytes, runtime.memcpyDefault, stream.ptr)


def _wait(event: Any, seconds: float) -> None:
    start = time.monotonic()
    while runtime.eventQuery(event.ptr) == _NOT_READY:
        if (waited := time.monotonic() - start) > seconds:
            raise TimeoutError
        if waited > _BUSY_SECONDS:
            time.sleep(waited / 100)
    event.synchronize()  # raises what the kernel did wrong
