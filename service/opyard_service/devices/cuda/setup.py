"""Starting CUDA, and setting CuPy up to compute what NumPy does."""

import logging
import os
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from opyard._core.errors import Error, Unavailable
from opyard_service.devices.compiling.cache import DiskCache
from opyard_service.devices.cpu.device import CpuDevice

if TYPE_CHECKING:
    from opyard_service.devices.cuda.device import CudaDevice

_INSUFFICIENT_DRIVER = 35  # cudaErrorInsufficientDriver


def open_gpus(
    host: CpuDevice,
    memory_limit: int | None,
    resident_quota: int | None,
    on_loss: Callable[[], None],
    only: int | None,
) -> list["CudaDevice"]:
    # CuPy reads these as it is imported, which fails unless its cache folder exists or can be made.
    # It never writes there, since its kernels go to our cache.
    os.environ.update(CUPY_ACCELERATORS="", CUPY_TF32="0", CUPY_CACHE_DIR=os.sep)
    from cupy.cuda import compiler, runtime

    from opyard_service.devices.cuda.device import CudaDevice

    _compile_exactly()
    compiler._set_kernel_cache_backend(_CupyCache(host.cache))
    try:
        count = runtime.getDeviceCount()
    except runtime.CUDARuntimeError as error:
        if error.status != _INSUFFICIENT_DRIVER:
            raise
        raise Unavailable(f"{error}. Update the driver, or install the extra cuda12.") from error
    if not count:
        raise Unavailable("The driver finds no GPU.")
    gpus, failures = [], {}
    first = (only or 0) % count
    for index in (*range(first, count), *range(first)):
        try:
            gpus.append(CudaDevice(index, host, memory_limit, resident_quota, on_loss))
        except (RuntimeError, MemoryError, Error) as error:  # it is taken, full or too old
            failures[index] = error
        if gpus and only is not None:
            break
    if not gpus:
        raise failures[first]
    for index, failure in failures.items():
        logging.getLogger("opyard").warning("cuda:%d is left out: %s", index, failure)
    return gpus


class _CupyCache:
    """CuPy's own cache fails a call if its folder is full, read-only or deleted. It would also mix
    our kernels with other programs', since its keys leave out the flags that we change."""

    def __init__(self, cache: DiskCache) -> None:
        self._cache = cache

    def load(self, name: str) -> bytes | None:
        return self._cache.read(self._cache.path(name, ".cupy"))

    def save(self, name: str, payload: bytes, source: str) -> None:
        self._cache.write(self._cache.path(name, ".cupy"), payload)


def _compile_exactly() -> None:
    """CuPy adds -ftz=true to every compile, with no setting for it, and NVRTC refuses a second."""
    from cupy.cuda import nvrtc

    compile_program = nvrtc.compileProgram

    def exactly(program: int, options: Sequence[str]) -> None:
        others = [each for each in options if not each.lstrip("-").startswith(("ftz=", "fmad="))]
        compile_program(program, [*others, "--ftz=false", "--fmad=false"])

    nvrtc.compileProgram = exactly
