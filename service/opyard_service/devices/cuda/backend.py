"""Finding the GPUs, or saying why there are none."""

import ctypes
import importlib.util
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

from opyard_service.devices.cpu.device import CpuDevice
from opyard_service.devices.cuda.kernels import cuda_kernels
from opyard_service.devices.device import CompilerReport
from opyard_service.registry.declarations import Declaration, Library

if TYPE_CHECKING:
    from opyard_service.devices.cuda.device import CudaDevice


def has_driver() -> bool:
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    return True


def missing_software() -> str | None:
    """What keeps this machine from using a GPU, as far as that shows without starting CUDA."""
    if not has_driver():
        return "NVIDIA's driver is not installed (there is no libcuda.so.1)."
    if not all(map(importlib.util.find_spec, ("cupy", "nvmath"))):
        return "CuPy and nvmath are not installed. Install opyard with the extra cuda13 or cuda12."
    return None


class CudaBackend:
    """With no `gpus`, `absent` says why, and the kernels are listed as unavailable."""

    def __init__(self, absent: str | None) -> None:
        self.absent = absent
        self.gpus: list[CudaDevice] = []
        self.on_loss: Callable[[], None] = lambda: None
        """Called when an error has ended this process's use of a GPU for good."""

    @classmethod
    def start(
        cls,
        host: CpuDevice,
        *,
        memory_limit: int | None,
        resident_quota: int | None,
        only: int | None = None,
    ) -> "CudaBackend":
        """With `only`, it opens one card: the first that works, counting round from that number."""
        backend = cls(missing_software())
        if backend.absent:
            return backend
        try:
            from opyard_service.devices.cuda.setup import open_gpus

            backend.gpus = open_gpus(
                host, memory_limit, resident_quota, lambda: backend.on_loss(), only
            )
        except Exception as error:  # a broken driver or install may raise anything
            backend.absent = f"CUDA did not start: {' '.join(str(error).split())}"
        return backend

    def kernels(self, declarations: Iterable[Declaration]) -> Library:
        return cuda_kernels(declarations, unavailable=self.absent)

    def compiler(self) -> CompilerReport:
        if self.absent:
            return CompilerReport("cuda", False, self.absent)
        compiles = sum(gpu.compiler.compiles for gpu in self.gpus)
        return CompilerReport("cuda", True, self.gpus[0].compiler.description, compiles)
