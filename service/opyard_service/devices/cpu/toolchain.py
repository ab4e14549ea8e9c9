"""The system's C compiler, with a cache of what it built on disk."""

import contextlib
import ctypes
import hashlib
import logging
import os
import shlex
import subprocess
import tempfile
import threading
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from opyard._errors import KernelFailed

# Never -ffast-math. With contraction on, sqrt(a*a - b*b) at a == b is NaN half the time.
FLAGS = (
    *("-std=gnu11", "-O3", "-march=native", "-fopenmp", "-fPIC", "-pipe"),
    *("-fno-math-errno", "-fno-trapping-math", "-ffp-contract=off", "-fwrapv"),
    "-Werror=implicit-function-declaration",
)
_COMPILE_SECONDS = 300
_VECTOR_BYTES = {"__AVX512F__": 64, "__AVX__": 32}

_log = logging.getLogger("opyard")


class Toolchain:
    """Raises `KernelFailed` if `compiler` does not run."""

    def __init__(self, compiler: str, cache: Path, *, jobs: int) -> None:
        try:
            self._command = [*shlex.split(compiler), *FLAGS]
        except ValueError as error:
            raise KernelFailed(f"The C compiler {compiler!r} is not a command: {error}.") from None
        self._cache = cache
        self._jobs = jobs
        self._loaded: dict[str, ctypes.CDLL] = {}
        self._building = threading.Lock()
        self._counting = threading.Lock()
        self._has_warned = False
        self.compiles = 0
        # The predefined macros name the compiler, its C library, and every feature of this CPU.
        macros = sorted(self._run(["-dM", "-E"], "#include <stdint.h>").splitlines())
        self._identity = "\n".join([*self._command, *macros]).encode()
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
        path = self._cache / f"{hashlib.sha256(self._identity + source.encode()).hexdigest()}.so"
        with contextlib.suppress(OSError):
            if _is_intact(path):
                return ctypes.CDLL(str(path))
        try:
            with tempfile.TemporaryDirectory(prefix="opyard-") as folder:
                built = Path(folder, path.name)
                self._run(["-shared", "-o", str(built)], source, libraries=["-lm"])
                with self._counting:
                    self.compiles += 1
                return self._kept(built.read_bytes(), path) or ctypes.CDLL(str(built))
        except OSError as error:
            raise KernelFailed(f"A kernel could not be built or loaded: {error}") from None

    def _kept(self, library: bytes, path: Path) -> ctypes.CDLL | None:
        """Cache a library, and load it from there. A cache that fails costs only time."""
        try:
            self._cache.mkdir(mode=0o700, parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=self._cache) as folder:
                draft = Path(folder, path.name)
                draft.write_bytes(library + hashlib.sha256(library).digest())
                os.replace(draft, path)
            return ctypes.CDLL(str(path))
        except OSError as error:
            if not self._has_warned:
                self._has_warned = True
                _log.warning(
                    "warning: Kernels are not cached: %s. Choose another --data-dir.", error
                )
            return None

    def _run(self, options: list[str], source: str, libraries: Iterable[str] = ()) -> str:
        command = [*self._command, *options, "-x", "c", "-", *libraries]
        try:
            done = subprocess.run(
                command, input=source, capture_output=True, text=True, timeout=_COMPILE_SECONDS
            )
        except (OSError, subprocess.TimeoutExpired) as error:
            raise KernelFailed(f"The C compiler {command[0]} did not run: {error}") from None
        if done.returncode:
            raise KernelFailed(f"The C compiler {command[0]} failed: {done.stderr[-2000:]}")
        return done.stdout


def _is_intact(path: Path) -> bool:
    """Each file ends with the hash of the rest, since loading a cut one would kill the server."""
    content = path.read_bytes()
    return hashlib.sha256(content[:-32]).digest() == content[-32:]
