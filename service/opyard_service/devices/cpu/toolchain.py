"""The system's C compiler, with a cache of what it built on disk."""

import ctypes
import shlex
import subprocess
import tempfile
import threading
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from opyard._errors import KernelFailed
from opyard_service.devices.cache import DiskCache
from opyard_service.devices.environment import without_secrets

# Never -ffast-math. With contraction on, sqrt(a*a - b*b) at a == b is NaN half the time.
FLAGS = (
    *("-std=gnu11", "-O3", "-march=native", "-fopenmp-simd", "-pthread", "-fPIC", "-pipe"),
    *("-fno-math-errno", "-fno-trapping-math", "-ffp-contract=off", "-fwrapv"),
    "-Werror=implicit-function-declaration",
)
_COMPILE_SECONDS = 300
_VECTOR_BYTES = {"__AVX512F__": 64, "__AVX__": 32}


class Toolchain:
    """Raises `KernelFailed` if `compiler` does not run."""

    def __init__(self, compiler: str, cache: DiskCache, *, jobs: int) -> None:
        try:
            self.command = [*shlex.split(compiler), *FLAGS]
        except ValueError as error:
            raise KernelFailed(f"The C compiler {compiler!r} is not a command: {error}.") from None
        self.cache = cache
        self._jobs = jobs
        self._loaded: dict[str, ctypes.CDLL] = {}
        self._building = threading.Lock()
        self._counting = threading.Lock()
        self.compiles = 0
        # The predefined macros name the compiler, its C library, and every feature of this CPU.
        macros = sorted(self._run(["-dM", "-E"], "#include <stdint.h>").splitlines())
        self.identity = "\n".join([*self.command, *macros])
        values = {name: value for _, name, value in (f"{line} ".split(" ", 2) for line in macros)}
        self.description = f"{compiler} " + values.get("__VERSION__", "").strip(' "')
        self.vector_bytes = next((n for macro, n in _VECTOR_BYTES.items() if macro in values), 16)

    def load(self, sources: Iterable[str]) -> dict[str, ctypes.CDLL]:
        """The library for each source. Those that no cache holds are compiled side by side."""
        wanted = set(sources)
        if not wanted <= self._loaded.keys():
            with self._building, ThreadPoolExecutor(self._jobs) as pool:
                missing = sorted(wanted - self._loaded.keys(), key=len, reverse=True)
                self._loaded.update(zip(missing, pool.map(self._open, missing), strict=True))
        return {source: self._loaded[source] for source in wanted}

    def _open(self, source: str) -> ctypes.CDLL:
        path = self.cache.path(self.identity + source, ".so")
        if cached := self._cached(path):
            return cached
        try:
            with tempfile.TemporaryDirectory(prefix="opyard-") as folder:
                built = Path(folder, path.name)
                self._run(["-shared", "-o", str(built)], source, libraries=["-lm"])
                with self._counting:
                    self.compiles += 1
                self.cache.write(path, built.read_bytes())
                return self._cached(path) or ctypes.CDLL(str(built))
        except OSError as error:
            raise KernelFailed(f"A kernel could not be built or loaded: {error}") from None

    def _cached(self, path: Path) -> ctypes.CDLL | None:
        try:
            return ctypes.CDLL(str(path)) if self.cache.read(path) else None
        except OSError as error:  # as from a folder that is mounted noexec
            self.cache.warn(error)
            return None

    def _run(self, options: list[str], source: str, libraries: Iterable[str] = ()) -> str:
        command = [*self.command, *options, "-x", "c", "-", *libraries]
        try:
            done = subprocess.run(
                command,
                input=source,
                capture_output=True,
                text=True,
                timeout=_COMPILE_SECONDS,
                env=without_secrets(),
            )
        except (OSError, subprocess.TimeoutExpired) as error:
            raise KernelFailed(f"The C compiler {command[0]} did not run: {error}") from None
        if done.returncode:
            raise KernelFailed(f"The C compiler {command[0]} failed: {done.stderr[-2000:]}")
        return done.stdout
