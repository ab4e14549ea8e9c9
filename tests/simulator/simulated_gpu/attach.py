"""Redirect the C functions under CuPy and nvmath to the simulator, by writing a jump over each."""

import atexit
import ctypes
import functools
import gc
import json
import mmap
import re
import struct
import sys
import traceback
from collections.abc import Callable, Sequence
from types import ModuleType

from . import cublas, cufft, cusolver, driver, runtime, state, thrust
from .memory import libc
from .state import NATIVE, Code, Failure, Process, thread

JUMP = b"\x49\xbb%b\x41\xff\xe3"  # movabs r11, target; jmp r11
RETURN_ZERO = b"\x31\xc0\xc3"  # xor eax, eax; ret
WRITE_ZERO = b"\xc7\x07\0\0\0\0"  # mov dword [rdi], 0

LIBRARIES = {"cublas": cublas, "cusolver": cusolver, "cufft": cufft}
KEPT = {"cudaGetErrorName", "cudaGetErrorString", "cudaRuntimeGetVersion"}
# These answer after a fault, and do not give the calling thread a context.
WITHOUT_CONTEXT = {
    "cudaDriverGetVersion",
    "cudaGetDevice",
    "cudaGetDeviceCount",
    "cudaGetDeviceProperties",
    "cudaDeviceGetAttribute",
    "cuCtxGetCurrent",
}

_callbacks: dict[int, tuple[str, object]] = {}


def _call(name: str, function: Callable[..., None], arguments: Sequence[int]) -> None:
    try:
        state.check_health()
    except Failure as failure:
        is_fault = failure.code >= Code.ILLEGAL_ADDRESS and Process.devices
        if name != "cudaDriverGetVersion" and not (is_fault and name in WITHOUT_CONTEXT):
            raise
    if name.startswith(("cuda", *LIBRARIES)) and name not in WITHOUT_CONTEXT:
        thread.has_context = True
    function(*arguments)


def _status(name: str, function: Callable[..., None], *arguments: int) -> int:
    """Run one call as C sees it: alone, and with a status in place of an exception."""
    with Process.lock:
        # A collection would run CuPy's destructors, and so more calls, in the middle of this one.
        if collecting := gc.isenabled():
            gc.disable()
        try:
            _call(name, function, arguments)
            return 0
        except Failure as failure:
            state.report(Failure(failure.code, failure.cause and f"{name}: {failure.cause}"))
            code = failure.code
        except Exception:
            state.report(Failure(Code.UNKNOWN, traceback.format_exc()))
            code = Process.sticky_error = Code.UNKNOWN
        finally:
            if collecting:
                gc.enable()
    for prefix, library in LIBRARIES.items():
        if name.startswith(prefix):
            own = code in (library.INVALID_VALUE, library.NOT_SUPPORTED)
            return code if own else library.EXECUTION_FAILED
    if name.startswith("cuda") and name != "cudaGetLastError" and code != Code.NOT_READY:
        thread.last_error = code
    if name in thrust.BY_SYMBOL:  # They return nothing, so the next call has to tell.
        Process.sticky_error = code
    return code


def _overwrite(address: int, code: bytes) -> None:
    page = address - address % mmap.PAGESIZE
    access = mmap.PROT_READ | mmap.PROT_WRITE | mmap.PROT_EXEC
    if libc.mprotect(page, address + len(code) - page, access):
        raise OSError("The simulated GPU needs to write to code, which this system forbids.")
    ctypes.memmove(address, code, len(code))


def _address(function: object) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value


def _redirect(address: int, name: str, function: Callable[..., None]) -> None:
    types = [kind for key, kind in function.__annotations__.items() if key != "return"]
    callback = ctypes.CFUNCTYPE(ctypes.c_int, *types)(functools.partial(_status, name, function))
    _callbacks[address] = name, callback
    _overwrite(address, JUMP % struct.pack("Q", _address(callback)))


def _redirect_exports(library: ctypes.CDLL, functions: dict[str, Callable[..., None]]) -> None:
    for name, function in functions.items():
        _redirect(_address(library[name]), name, function)


def _c_functions(module: ModuleType) -> dict[str, Callable[..., None]]:
    members = vars(module).items()
    return {name: value for name, value in members if name.startswith("cu") and callable(value)}


@atexit.register
def _detach() -> None:
    """Let destructors succeed without Python, which is being torn down when they run."""
    with Process.lock:
        for address, (name, _) in _callbacks.items():
            _overwrite(address, WRITE_ZERO * (name == "cudaGetDevice") + RETURN_ZERO)


@functools.cache
def _attach_libraries_once() -> None:
    _redirect_exports(state.LIBCUDA, _c_functions(driver))
    # Whoever asks for these libraries by name from now on gets the ones that are loaded.
    ctypes.CDLL(str(NATIVE / "libcublasLt.so.13"))
    for name, functions in (
        ("libcublas.so.13", _c_functions(cublas) | cublas.TYPED | cusolver.IN_CUBLAS),
        ("libcusolver.so.12", _c_functions(cusolver) | cusolver.OTHERS),
        ("libcufft.so.12", _c_functions(cufft)),
    ):
        _redirect_exports(ctypes.CDLL(str(NATIVE / name)), functions)


def attach_libraries(module: ModuleType) -> None:
    with Process.lock:
        _attach_libraries_once()


def attach_runtime(module: ModuleType) -> None:
    def not_simulated() -> None:
        raise Failure(Code.NOT_SUPPORTED, "not simulated")

    attach_libraries(module)
    for name, address in _runtime_functions(module).items():
        if name not in KEPT:
            _redirect(address, name, getattr(runtime, name, not_simulated))


def _runtime_functions(module: ModuleType) -> dict[str, int]:
    """CuPy 14.2 has the CUDA runtime linked in. Later ones call that of cuda-bindings."""
    offsets = json.loads((NATIVE / "cudart.json").read_text())
    base = _address(ctypes.CDLL(module.__file__).PyInit_runtime) - offsets.pop("PyInit_runtime")
    if offsets:
        return {name: base + offset for name, offset in offsets.items()}
    api, capsules = ctypes.pythonapi, sys.modules["cuda.bindings.cyruntime"].__pyx_capi__
    signature = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", api))
    pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
        ("PyCapsule_GetPointer", api)
    )
    return {name: pointer(x, signature(x)) for name, x in capsules.items() if name[:4] == "cuda"}


def attach_thrust(module: ModuleType) -> None:
    _redirect_exports(ctypes.CDLL(module.__file__), thrust.BY_SYMBOL)


def attach_nvrtc(module: ModuleType) -> None:
    """Stop each compilation at PTX, and hand that out as the cubin."""
    compile_program, has_cubin = module.compileProgram, {}

    def compile_to_ptx(program: int, options: Sequence[str]) -> None:
        virtual = [re.sub(r"^(-arch=|--gpu-architecture=|)sm_", r"\1compute_", o) for o in options]
        has_cubin[program] = virtual != list(options)
        compile_program(program, virtual)

    module.compileProgram = compile_to_ptx
    module.getCUBIN = lambda program: module.getPTX(program) if has_cubin[program] else b""
