"""The CUDA driver API: modules and launches. Each `cu*` function becomes part of libcuda."""

import ctypes
import hashlib
import json
import math
import os
import subprocess
from dataclasses import dataclass
from pathlib import Path

from . import memory, ptx, streams
from .instructions import Untranslatable, identifier
from .state import (
    NATIVE,
    Code,
    Failure,
    Handle,
    Int,
    Pointer,
    Size,
    Unsigned,
    destroy,
    log,
    look_up,
    new_handle,
    put,
    require,
    thread,
)

MAX_THREADS = 1024
MAX_BLOCK = (1024, 1024, 64)
MAX_GRID = (2**31 - 1, 65535, 65535)
PLAIN_SHARED = 48 * 1024
MAX_SHARED = 227 * 1024
MAX_DYNAMIC_SHARED_ATTRIBUTE, CARVEOUT_ATTRIBUTE = 8, 9

# Without optimisation gcc is quickest, and keeps each operation within its rounding mode.
GCC = (
    "gcc -O0 -pipe -w -shared -fPIC -nostdlib -fwrapv -frounding-math -ffp-contract=off"
    " -fno-math-errno -fno-plt -fno-stack-protector -fno-asynchronous-unwind-tables -Wl,-Bsymbolic"
)

executor = ctypes.CDLL(str(NATIVE / "executor.so"), ctypes.RTLD_GLOBAL)
executor.sim_launch.argtypes = [*[ctypes.c_void_p] * 3, *[Unsigned] * 3, ctypes.c_void_p, Unsigned]


@dataclass
class Function:
    name: str
    device: int
    entry: int
    parameters: list[tuple[int, int]]  # The offset and size of each.
    static_shared: int
    max_threads: int
    max_dynamic_shared: int


@dataclass
class Module:
    functions: dict[str, int]
    library: ctypes.CDLL


def _compiled(source: bytes) -> ctypes.CDLL:
    library = NATIVE / "kernels" / f"{hashlib.sha256(source).hexdigest()[:32]}.so"
    if not library.exists():
        scratch = library.with_suffix(f".{os.getpid()}")
        command = [*GCC.split(), f"-I{Path(__file__).parent / 'native'}", "-xc", "-", "-o", scratch]
        try:
            code = ptx.to_c(source.decode())
        except Untranslatable as error:
            raise Failure(Code.INVALID_PTX, str(error)) from error
        done = subprocess.run(command, input=code, text=True, capture_output=True)
        require(not done.returncode, Code.INVALID_PTX, done.stderr[:2000])
        scratch.replace(library)
    try:
        return ctypes.CDLL(str(library))
    except OSError as error:  # The kernel calls a function that is not simulated.
        raise Failure(Code.INVALID_PTX, str(error)) from error


def _require_context() -> None:
    require(thread.has_context, Code.INVALID_CONTEXT, "this thread has not set a device")


def cuCtxGetCurrent(out: Pointer) -> None:
    put(out, Handle, thread.device + 1 if thread.has_context else 0)


def cuCtxSetCurrent(context: Handle) -> None:
    thread.device, thread.has_context = max(context - 1, 0), bool(context)


def cuCtxGetDevice(out: Pointer) -> None:
    _require_context()
    put(out, Int, thread.device)


def cuStreamGetCtx(stream: Handle, out: Pointer) -> None:
    put(out, Handle, streams.stream_of(stream).device + 1)


def cuModuleLoadData(out: Pointer, image: Pointer) -> None:
    _require_context()
    source = ctypes.string_at(image)
    require(b"\n.target sm_" in source, Code.INVALID_IMAGE, "the image is not PTX")
    library, functions = _compiled(source), {}
    for name, facts in json.loads(ctypes.c_char_p.in_dll(library, "kernels").value).items():
        entry = ctypes.cast(library[identifier(name)], ctypes.c_void_p).value
        spare = PLAIN_SHARED - facts["static_shared"]
        function = Function(name, thread.device, entry, max_dynamic_shared=spare, **facts)
        functions[name] = new_handle(function)
    put(out, Handle, new_handle(Module(functions, library)))
    log("module", kernels=list(functions))


def cuModuleUnload(handle: Handle) -> None:
    for function in look_up(handle, Module).functions.values():
        destroy(function, Function)
    destroy(handle, Module)


def cuModuleGetFunction(out: Pointer, module: Handle, name: Pointer) -> None:
    function = look_up(module, Module).functions.get(ctypes.string_at(name).decode())
    require(function, Code.NOT_FOUND)
    put(out, Handle, function)


def cuModuleGetGlobal_v2(out: Pointer, out_size: Pointer, module: Handle, name: Pointer) -> None:
    library, symbol = look_up(module, Module).library, identifier(ctypes.string_at(name).decode())
    require(hasattr(library, f"size_of_{symbol}"), Code.NOT_FOUND)
    size = Size.in_dll(library, f"size_of_{symbol}").value
    host = ctypes.addressof(ctypes.c_char.in_dll(library, symbol))
    put(out, Pointer, memory.expose(host, size, thread.device))
    put(out_size, Size, size)


def cuFuncGetAttribute(out: Pointer, attribute: Int, handle: Handle) -> None:
    function = look_up(handle, Function)
    values = [function.max_threads, function.static_shared, 0, 0, 32, 90, 90, 0]
    put(out, Int, [*values, function.max_dynamic_shared, -1][attribute])


def cuFuncSetAttribute(handle: Handle, attribute: Int, value: Int) -> None:
    function = look_up(handle, Function)
    if attribute != CARVEOUT_ATTRIBUTE:
        require(attribute == MAX_DYNAMIC_SHARED_ATTRIBUTE, Code.INVALID_VALUE)
        fits = 0 <= value <= MAX_SHARED - function.static_shared
        require(fits, Code.INVALID_VALUE, f"{value} bytes of dynamic shared memory do not fit")
        function.max_dynamic_shared = value


def cuOccupancyMaxActiveBlocksPerMultiprocessor(
    out: Pointer, handle: Handle, threads: Int, dynamic_shared: Size
) -> None:
    shared = look_up(handle, Function).static_shared + dynamic_shared
    put(out, Int, min(32, 2048 // threads, MAX_SHARED // max(shared, 1)))


def cuLaunchKernel(
    handle: Handle,
    grid_x: Unsigned,
    grid_y: Unsigned,
    grid_z: Unsigned,
    block_x: Unsigned,
    block_y: Unsigned,
    block_z: Unsigned,
    shared: Unsigned,
    stream_handle: Handle,
    arguments: Pointer,
    extra: Pointer,
) -> None:
    function, stream = look_up(handle, Function), streams.local_stream(stream_handle)
    name, grid, block = function.name, (grid_x, grid_y, grid_z), (block_x, block_y, block_z)
    if not stream.handle:
        _require_context()
    cause = f"{name} was loaded on device {function.device} and launched on {thread.device}"
    require(function.device == thread.device, Code.INVALID_HANDLE, cause)
    fits = all(0 < n <= most for n, most in zip(grid + block, MAX_GRID + MAX_BLOCK, strict=True))
    fits &= math.prod(block) <= function.max_threads and shared <= function.max_dynamic_shared
    cause = f"{name} cannot have grid {grid}, block {block} and {shared} bytes of shared memory"
    require(fits, Code.INVALID_VALUE, cause)
    require(not extra, Code.NOT_SUPPORTED, "the `extra` argument is not simulated")
    require(arguments or not function.parameters, Code.INVALID_VALUE, f"{name} needs arguments")

    packed = b""
    for index, (offset, size) in enumerate(function.parameters):
        address = Pointer.from_address(arguments + 8 * index).value
        packed = packed.ljust(offset, b"\0") + ctypes.string_at(address, size)
    work = stream.submit(lambda: _run(function, grid + block, packed, shared))
    work.hangs = _is_requested("SIMULATED_GPU_HANG")
    details = {"stream": stream.handle, "captured": bool(stream.capture)}
    log("launch", kernel=name, grid=grid, block=block, shared=shared, **details)


def _run(function: Function, shape: tuple[int, ...], parameters: bytes, shared: int) -> None:
    cause = f"{function.name}: the requested fault"
    require(not _is_requested("SIMULATED_GPU_FAULT"), Code.ILLEGAL_ADDRESS, cause)
    regions = memory.reachable(function.device)
    status = executor.sim_launch(
        function.entry,
        (Unsigned * 6)(*shape),
        parameters,
        len(parameters),
        function.static_shared,
        shared,
        regions.ctypes.data,
        len(regions),
    )
    if status:
        cause = (ctypes.c_char * 512).in_dll(executor, "sim_cause").value.decode()
        raise Failure(status, f"{function.name}: {cause}")


def _is_requested(variable: str) -> bool:
    try:
        os.unlink(os.environ[variable])
    except (KeyError, FileNotFoundError):
        return False
    return True
