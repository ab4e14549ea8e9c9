"""Starting CUDA, and setting CuPy up to compute what NumPy does."""

import os
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from opyard._errors import Unavailable
from opyard_service.devices.cpu.device import CpuDevice

if TYPE_CHECKING:
    from opyard_service.devices.cuda.device import CudaDevice


def open_gpus(
    host: CpuDevice,
    memory_limit: int | None,
    resident_quota: int | None,
    on_loss: Callable[[], None],
) -> list["CudaDevice"]:
    # CuPy reads these as it is imported. Its cache is ours alone, since its flags are changed.
    host.cache.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    os.environ["CUPY_CACHE_DIR"] = str(host.cache.folder / "cupy")
    os.environ.update(CUPY_ACCELERATORS="", CUPY_TF32="0")
    from cupy.cuda import runtime

    from opyard_service.devices.cuda.device import CudaDevice

    _compile_exactly()
    if not (count := runtime.getDeviceCount()):
        raise Unavailable("The driver finds no GPU.")
    return [CudaDevice(at, host, memory_limit, resident_quota, on_loss) for at in range(count)]


def _compile_exactly() -> None:
    """CuPy adds -ftz=true to every compile, with no setting for it, and NVRTC refuses a second."""
    from cupy.cuda import nvrtc

    compile_program = nvrtc.compileProgram

    def exactly(program: int, options: Sequence[str]) -> None:
        others = [each for each in options if not each.lstrip("-").startswith(("ftz=", "fmad="))]
        compile_program(program, [*others, "--ftz=false", "--fmad=false"])

    nvrtc.compileProgram = exactly
