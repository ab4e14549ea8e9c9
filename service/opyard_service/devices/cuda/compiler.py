"""NVRTC, with a cache of what it built on disk. It needs no GPU."""

import threading
from collections.abc import Mapping
from pathlib import Path

from cupy.cuda import nvrtc

from opyard._core.errors import KernelFailed, Unavailable
from opyard_service.devices.compiling.cache import DiskCache

# With contraction on, sqrt(a*a - b*b) at a == b is NaN half the time.
FLAGS = ("--std=c++17", "--ftz=false", "--fmad=false")


class Compiler:
    def __init__(self, capability: int, cache: DiskCache) -> None:
        """`capability` is the GPU's, such as 90."""
        version, known = ".".join(map(str, nvrtc.getVersion())), nvrtc.getSupportedArchs()
        if capability < min(known):
            raise Unavailable(
                f"NVRTC {version} is too new for compute capability {capability / 10}. "
                "Install the extra cuda12."
            )
        # For a GPU that NVRTC does not know, the driver finishes the compile from PTX.
        self._is_native = capability in known
        nearest = max(each for each in known if each <= capability)
        target = f"{'sm' if self._is_native else 'compute'}_{nearest}"
        self._options = [*FLAGS, f"--gpu-architecture={target}"]
        self._cache = cache
        self._counting = threading.Lock()
        self.description = f"NVRTC {version}, for {target}"
        self.compiles = 0

    def build(self, source: str, headers: Mapping[str, str] | None = None) -> bytes:
        """`headers` has the text of each file that the source may include."""
        headers = headers or {}
        path = self._path(source, headers)
        if (binary := self._cache.read(path)) is None:
            self._cache.write(path, binary := self._compile(source, headers))
            with self._counting:
                self.compiles += 1
        return binary

    def recall(self, source: str) -> bytes | None:
        return self._cache.read(self._path(source, {}))

    def _path(self, source: str, headers: Mapping[str, str]) -> Path:
        identity = [self.description, *self._options, *headers.values(), source]
        return self._cache.path("\n".join(identity), ".cubin")

    def _compile(self, source: str, headers: Mapping[str, str]) -> bytes:
        texts, names = ([each.encode() for each in part] for part in (headers.values(), headers))
        program = nvrtc.createProgram(source, "kernel.cu", texts, names)
        try:
            nvrtc.compileProgram(program, self._options)
            return bytes((nvrtc.getCUBIN if self._is_native else nvrtc.getPTX)(program))
        except nvrtc.NVRTCError:
            raise KernelFailed(f"NVRTC failed: {nvrtc.getProgramLog(program)[:4000]}") from None
        finally:
            nvrtc.destroyProgram(program)
