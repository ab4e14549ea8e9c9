"""The system's C compiler, with a cache of what it built on disk."""

import _ctypes
import contextlib
import ctypes
import functools
import os
import shlex
import signal
import subprocess
import threading
import weakref
from collections.abc import Container, Iterable
from pathlib import Path

from opyard._core.errors import KernelFailed
from opyard_service.devices.compiling.cache import DiskCache
from opyard_service.devices.compiling.compiles import MAX_LOADED_KERNELS, Compiles
from opyard_service.devices.compiling.environment import without_secrets
from opyard_service.devices.compiling.scratch import scratch_folder
from opyard_service.devices.cpu.health import CompilerFailed, CompilerHealth
from opyard_service.devices.cpu.machine import Registers
from opyard_service.devices.queue.call_context import CallContext

# Never -ffast-math. With contraction on, sqrt(a*a - b*b) at a == b is NaN half the time.
FLAGS = (
    *("-std=gnu11", "-O3", "-march=native", "-fopenmp-simd", "-pthread", "-fPIC", "-pipe"),
    *("-fno-math-errno", "-fno-trapping-math", "-ffp-contract=off", "-fwrapv"),
    "-Werror=implicit-function-declaration",
)
_TRIVIAL = "int opyard_probe;"
_TRIVIAL_SECONDS, _USUAL_SECONDS, _LONGEST_SECONDS = 10, 20, 300
_REGISTERS = {
    "__ARM_NEON": Registers(16, 32),
    "__AVX512F__": Registers(64, 32),
    "__AVX__": Registers(32, 16),
}


class _TimedOut(KernelFailed):
    pass


class _Hung(KernelFailed):
    """The compiler does not finish even a trivial library."""


class Toolchain:
    """Raises `KernelFailed` if `compiler` does not run."""

    def __init__(
        self, compiler: str, cache: DiskCache, *, jobs: int, most_loaded: int = MAX_LOADED_KERNELS
    ) -> None:
        try:
            self.command = [*shlex.split(compiler), *FLAGS]
        except ValueError as error:
            raise KernelFailed(f"The C compiler {compiler!r} is not a command: {error}.") from None
        self.cache = cache
        self.kernels = Compiles(self._recall, self._build, jobs=jobs, most_loaded=most_loaded)
        self.health = CompilerHealth()
        self._counting = threading.Lock()
        self.compiles = 0
        # The predefined macros name the compiler, its C library, and every feature of this CPU.
        macros = sorted(
            self._run(_USUAL_SECONDS, ["-dM", "-E"], "#include <stdint.h>").splitlines()
        )
        self.identity = "\n".join([*self.command, *macros])
        values = {name: value for _, name, value in (f"{line} ".split(" ", 2) for line in macros)}
        self.description = f"{compiler} " + values.get("__VERSION__", "").strip(' "')
        self.registers = _registers(values)

    def load(self, sources: Iterable[str], context: CallContext) -> dict[str, ctypes.CDLL]:
        """The library for each source, which stays loaded while anything holds it."""
        return self.kernels.load(sources, context)

    def load_at_start(self, source: str) -> ctypes.CDLL:
        """For the device's own use. If this fails, the device has no compiler."""
        return self._recall(source) or self._compile(source)

    def require_working(self) -> None:
        """Raises `CompilerFailed` if the compiler cannot build even a trivial library."""
        self._build(_TRIVIAL)

    def _path(self, source: str) -> Path:
        return self.cache.path(self.identity + source, ".so")

    def _recall(self, source: str) -> ctypes.CDLL | None:
        path = self._path(source)
        return self._opened(path) if self.cache.read(path) else None

    def _opened(self, path: Path) -> ctypes.CDLL | None:
        try:
            with self.cache.opened() as folder:
                return _library(folder / path.name)
        except OSError as error:  # as from a folder that is mounted noexec
            if path.exists():  # or else another process has just trimmed it
                self.cache.warn(error)
            return None

    def _build(self, source: str) -> ctypes.CDLL:
        if reason := self.health.hang:
            raise CompilerFailed(reason)
        return self._build_and_note(source)

    def _build_and_note(self, source: str) -> ctypes.CDLL:
        try:
            library = self._compile(source)
        except KernelFailed as error:
            reason, again = str(error).strip(), functools.partial(self._build_and_note, source)
            self.health.note_failure(reason, again, is_hung=isinstance(error, _Hung))
            raise CompilerFailed(reason) from None
        self.health.note_success()
        return library

    def _compile(self, source: str) -> ctypes.CDLL:
        """One that takes long gets more time, if a trivial one shows that the compiler answers."""
        with contextlib.suppress(_TimedOut):
            return self._compile_within(_USUAL_SECONDS, source)
        try:
            self._compile_within(_TRIVIAL_SECONDS, _TRIVIAL)
        except _TimedOut as error:
            raise _Hung(error.detail) from None
        return self._compile_within(_LONGEST_SECONDS, source)

    def _compile_within(self, seconds: float, source: str) -> ctypes.CDLL:
        path = self._path(source)
        try:
            with scratch_folder() as folder:
                built = Path(folder, path.name)
                self._run(seconds, ["-shared", "-o", str(built)], source, ["-lm"], TMPDIR=folder)
                with self._counting:
                    self.compiles += 1
                is_cached = self.cache.write(path, built.read_bytes())
                return (is_cached and self._opened(path)) or _from_memory(built)
        except OSError as error:
            raise KernelFailed(f"A kernel could not be built or loaded: {error}") from None

    def _run(
        self,
        seconds: float,
        options: list[str],
        source: str,
        libraries: Iterable[str] = (),
        **environment: str,
    ) -> str:
        name = f"The C compiler {self.command[0]}"
        try:
            compiler = subprocess.Popen(
                [*self.command, *options, "-x", "c", "-", *libraries],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                errors="replace",
                env=without_secrets() | environment,
                process_group=0,  # so that the programs that it runs can be ended with it
            )
        except OSError as error:
            raise KernelFailed(f"{name} did not run: {error}") from None
        with compiler:
            try:
                output, errors = compiler.communicate(source, seconds)
            except subprocess.TimeoutExpired:
                os.killpg(compiler.pid, signal.SIGKILL)
                raise _TimedOut(f"{name} did not finish within {seconds:g} s.") from None
        if compiler.returncode:
            reason = errors[-2000:] or f"its status was {compiler.returncode}."
            raise KernelFailed(f"{name} failed: {reason}")
        return output


def _registers(macros: Container[str]) -> Registers:
    registers = next((_REGISTERS[name] for name in _REGISTERS if name in macros), Registers())
    registers = registers._replace(has_bfloat16_dot="__AVX512BF16__" in macros)
    if "__ARM_FEATURE_DOTPROD" in macros:
        return registers._replace(byte_dot="signed")
    has_vnni = "__AVX512VNNI__" in macros or "__AVXVNNI__" in macros
    return registers._replace(byte_dot="mixed" if has_vnni else None)


def _library(path: Path) -> ctypes.CDLL:
    library = ctypes.CDLL(str(path))
    weakref.finalize(library, _ctypes.dlclose, library._handle).atexit = False
    return library


def _from_memory(built: Path) -> ctypes.CDLL:
    """Its folder may not allow execution. The loader takes a name that it has seen for the same
    library, and descriptors are used again, so the copy goes by the built file's own name."""
    with open(os.memfd_create("opyard-kernel"), "wb", buffering=0) as copy:
        copy.write(built.read_bytes())
        built.unlink()
        built.symlink_to(f"/proc/self/fd/{copy.fileno()}")
        return _library(built)
