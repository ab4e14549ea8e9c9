"""A running step's arrays as a check sees them: in the CPU's memory, with outputs of its own."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np

from opyard._core.dtypes import NDArray, bytes_of
from opyard._core.spec import Spec
from opyard_service.native.sandbox import Sandbox

_FENCE_BYTES = 4096
_FENCE, _POISON = 0xA5, 0xFF


class Memory(Protocol):
    """In which a kernel runs."""

    def empty(self, nbytes: int) -> Any: ...
    def read(self, array: Any) -> NDArray: ...
    def write(self, array: Any, values: NDArray) -> None: ...
    def placed(self, values: NDArray, like: Any) -> Any: ...
    def wait(self) -> None:
        """For the writes so far. A kernel on a GPU has a stream of its own, which would not."""


class SharedMemory:
    def __init__(self, sandbox: Sandbox) -> None:
        self._sandbox = sandbox

    def empty(self, nbytes: int) -> NDArray:
        return self._sandbox.shared(nbytes)[:nbytes]

    def read(self, array: NDArray) -> NDArray:
        return array

    def write(self, array: NDArray, values: NDArray) -> None:
        array[...] = values

    def placed(self, values: NDArray, like: NDArray) -> NDArray:
        return values

    def wait(self) -> None:
        pass


class GpuMemory:
    """Of the current GPU, on the stream of its step."""

    def __init__(self, sandbox: Sandbox) -> None:
        self._host = sandbox.cpu.pool

    def empty(self, nbytes: int) -> Any:
        import cupy

        return cupy.empty(nbytes, np.uint8)

    def read(self, array: Any) -> NDArray:
        if isinstance(array, np.ndarray):  # a host-memory input
            return array
        copy = self._host.empty(array.shape, array.dtype)
        _bytes_on_gpu(array).get(out=bytes_of(copy))
        return copy

    def write(self, array: Any, values: NDArray) -> None:
        _bytes_on_gpu(array).set(bytes_of(values))
        self.wait()  # before the pool lends the values' memory to another call

    def placed(self, values: NDArray, like: Any) -> Any:
        if isinstance(like, np.ndarray):
            return values
        self.write(array := self.empty(values.nbytes), values)
        return array

    def wait(self) -> None:
        import cupy

        cupy.cuda.get_current_stream().synchronize()


def run_fenced(
    kernel: Callable[..., None], inputs: Sequence[Any], outputs: Sequence[Spec], memory: Memory
) -> list[NDArray] | None:
    """None if it wrote outside its outputs. Those start out poisoned, since a pool's memory may
    well hold the right result of an earlier call."""
    buffers = [memory.empty(spec.nbytes + 2 * _FENCE_BYTES) for spec in outputs]
    inside = slice(_FENCE_BYTES, -_FENCE_BYTES)
    for each in buffers:
        each.fill(_FENCE)
        each[inside].fill(_POISON)
    memory.wait()
    kernel(*inputs, *(each[inside] for each in buffers))
    written = list(map(memory.read, buffers))
    fences = (fence for x in written for fence in (x[: inside.start], x[inside.stop :]))
    if any((each != _FENCE).any() for each in fences):
        return None
    pairs = zip(written, outputs, strict=True)
    return [each[inside].view(spec.dtype).reshape(spec.shape) for each, spec in pairs]


def _bytes_on_gpu(array: Any) -> Any:
    import cupy

    return cupy.ndarray((array.nbytes,), np.uint8, array.data)
