"""Build the simulated GPU and give the environment that puts a child process on it.

`simulated_gpu/__init__.py` says what is simulated and how a test observes it.
"""

import hashlib
import importlib.metadata
import json
import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
PACKAGE = HERE / "simulated_gpu"
NATIVE = PACKAGE / "native"
# The version of each, CuPy's binding of it, and its status for what is not supported.
LIBRARIES = {
    "cublas": (13, "libs/cublas.*.so", 15),
    "cusolver": (12, "libs/cusolver.*.so", 9),
    "cufft": (12, "../../cupy/cuda/cufft.*.so", 16),
}
# nvmath calls these for the message of an error.
GIVING_TEXT = {"cublasGetStatusName", "cublasGetStatusString"}
STATUS_TEXT = """const char *{}(int status) {{
    return status == 7 ? "CUBLAS_STATUS_INVALID_VALUE"
        : status == 15 ? "CUBLAS_STATUS_NOT_SUPPORTED" : "CUBLAS_STATUS_EXECUTION_FAILED";
}}
"""


def simulated(cache_dir: str | Path, gpus: int = 1, memory: int = 2**31) -> dict[str, str]:
    """Return the variables to add to `os.environ` for a process with `gpus` simulated cards.

    Each card has `memory` bytes. Native code and compiled kernels are kept under `cache_dir`,
    which processes may share.
    """
    cache = Path(cache_dir).resolve()
    native = _built(cache)
    return {
        "PYTHONPATH": _prepended(HERE, "PYTHONPATH"),
        "LD_LIBRARY_PATH": _prepended(native, "LD_LIBRARY_PATH"),
        "SIMULATED_GPU_NATIVE": str(native),
        "SIMULATED_GPU_COUNT": str(gpus),
        "SIMULATED_GPU_MEMORY": str(memory),
        "CUPY_ACCELERATORS": "",
        # The "cubins" here are PTX, and must stay out of the cache that a real card reads.
        "CUPY_CACHE_DIR": str(cache / "cupy"),
        "CUDA_CACHE_DISABLE": "1",
    }


def _prepended(folder: Path, variable: str) -> str:
    return os.pathsep.join(filter(None, [str(folder), os.environ.get(variable)]))


def _built(cache: Path) -> Path:
    cupy = importlib.metadata.distribution("cupy-cuda13x")
    backends = Path(cupy.locate_file("cupy_backends/cuda"))
    digest = hashlib.sha256(cupy.read_text("WHEEL").encode() + cupy.version.encode())
    for source in sorted([Path(__file__), *PACKAGE.glob("*.py"), *NATIVE.iterdir()]):
        digest.update(source.read_bytes())
    native = cache / f"native-{digest.hexdigest()[:16]}"
    if native.exists():
        return native
    cache.mkdir(parents=True, exist_ok=True)
    scratch = Path(tempfile.mkdtemp(dir=cache))
    try:
        _build(scratch, backends)
        scratch.rename(native)
    except OSError:
        if not native.exists():  # Otherwise another process finished first.
            raise
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
    return native


def _build(folder: Path, backends: Path) -> None:
    (folder / "kernels").mkdir()
    _link(folder / "executor.so", "", NATIVE / "executor.c", NATIVE / "arithmetic.c", "-lm")
    _link(folder / "libcuda.so.1", _stubs(_defined("driver.py"), 801), NATIVE / "driver.c")

    for name, (version, binding, not_supported) in LIBRARIES.items():
        wanted = _symbols(backends, binding, rf" U ({name}\w+)", "-D")
        names = {*wanted, *_looked_up_by_nvmath(name), *_defined(f"{name}.py")}
        stubs = _stubs(names - GIVING_TEXT, not_supported)
        stubs += "".join(map(STATUS_TEXT.format, sorted(names & GIVING_TEXT)))
        _link(folder / f"lib{name}.so.{version}", stubs, "-Wl,--default-symver")
    _link(folder / "libcublasLt.so.13", "")

    # CuPy links the CUDA runtime statically, so its functions are found by their offsets.
    found = _symbols(backends, "api/runtime.*.so", r"(\w+) [tT] (cuda[A-Z]\w+|PyInit_runtime)\n")
    offsets = {name: int(offset, 16) for offset, name in found}
    (folder / "cudart.json").write_text(json.dumps(offsets))


def _looked_up_by_nvmath(library: str) -> set[str]:
    """From 14.3 on, CuPy calls cuBLAS and cuSOLVER through nvmath, which finds them by name."""
    folder = importlib.metadata.distribution("nvmath-python").locate_file("nvmath/bindings")
    binaries = (path.read_bytes() for path in Path(folder).glob(f"_internal/{library}*.so"))
    pattern = rf"(?<=\0){library}[A-Z]\w+(?=\0)".encode()
    return {name.decode() for binary in binaries for name in re.findall(pattern, binary)}


def _defined(module: str) -> list[str]:
    return re.findall(r'^(?:def |    ")(cu\w+)', (PACKAGE / module).read_text(), re.MULTILINE)


def _symbols(folder: Path, library: str, pattern: str, *options: str) -> list:
    (path,) = folder.glob(library)
    return re.findall(pattern, subprocess.check_output(["nm", *options, path], text=True))


def _stubs(names: set[str] | list[str], not_supported: int) -> str:
    """Write functions that refuse, each with room for the jump that `attach` writes over it."""
    stub = 'int {}(void) {{ __asm__(".nops 16"); return {}; }}\n'
    return "".join(stub.format(name, not_supported) for name in sorted(names))


def _link(library: Path, source: str, *arguments: str | Path) -> None:
    options = ["-O2", "-shared", "-fPIC", "-fno-strict-aliasing", f"-Wl,-soname,{library.name}"]
    command = ["gcc", *options, "-o", library, "-xc", "-", *arguments]
    subprocess.run(command, input=source, text=True, check=True)
