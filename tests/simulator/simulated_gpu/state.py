"""What the whole process shares: errors, handles, the current device and the log."""

import ctypes
import enum
import itertools
import json
import os
import sys
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeVar

NATIVE = Path(os.environ["SIMULATED_GPU_NATIVE"])
LIBCUDA = ctypes.CDLL(str(NATIVE / "libcuda.so.1"))

# A C function's annotations give its signature. It receives each of these as a Python integer.
Int = ctypes.c_int
Unsigned = ctypes.c_uint
Long = ctypes.c_int64
Size = Pointer = Handle = ctypes.c_uint64

T = TypeVar("T")


class Code(enum.IntEnum):
    """The error codes, on which the runtime and the driver agree."""

    INVALID_VALUE = 1
    OUT_OF_MEMORY = 2
    NOT_INITIALIZED = 3
    INVALID_DEVICE = 101
    INVALID_IMAGE = 200
    INVALID_CONTEXT = 201
    PEER_ACCESS_UNSUPPORTED = 217
    INVALID_PTX = 218
    INVALID_HANDLE = 400
    ILLEGAL_STATE = 401
    NOT_FOUND = 500
    NOT_READY = 600
    ILLEGAL_ADDRESS = 700
    ALREADY_REGISTERED = 712
    NOT_REGISTERED = 713
    MISALIGNED_ADDRESS = 716
    NOT_SUPPORTED = 801
    CAPTURE_UNSUPPORTED = 900
    CAPTURE_INVALIDATED = 901
    CAPTURE_MERGE = 902
    CAPTURE_UNMATCHED = 903
    CAPTURE_UNJOINED = 904
    CAPTURE_ISOLATION = 905
    CAPTURE_IMPLICIT = 906
    CAPTURED_EVENT = 907
    CAPTURE_WRONG_THREAD = 908
    UNKNOWN = 999


class Failure(Exception):
    """Ends a call with a status. The cause, if any, is printed and logged."""

    def __init__(self, code: int, cause: str = "") -> None:
        super().__init__(cause)
        self.code, self.cause = code, cause


class Process:
    """The state of CUDA in this process."""

    lock = threading.RLock()
    devices = 0  # Until the first call.
    sticky_error = 0


class ThisThread(threading.local):
    device = 0
    has_context = False
    last_error = 0


thread = ThisThread()
_objects: dict[int, Any] = {}
_handles: Iterator[int] = itertools.count(0x10000, 16)


def require(condition: object, code: int, cause: str = "") -> None:
    if not condition:
        raise Failure(code, cause)


def check_health() -> None:
    """Start the driver if need be, and fail if it cannot start or a kernel has faulted."""
    if not Process.devices:
        status, count = LIBCUDA.cuInit(0), Int()
        require(not status, status)
        LIBCUDA.cuDeviceGetCount(ctypes.byref(count))
        Process.devices = count.value
    require(not Process.sticky_error, Process.sticky_error)


def check_device(device: int) -> None:
    require(0 <= device < Process.devices, Code.INVALID_DEVICE)


def new_handle(value: object) -> int:
    handle = next(_handles)
    _objects[handle] = value
    return handle


def look_up(handle: int, kind: type[T]) -> T:
    value = _objects.get(handle)
    require(isinstance(value, kind), Code.INVALID_HANDLE, f"{handle:#x} is no {kind.__name__}")
    return value


def destroy(handle: int, kind: type) -> None:
    look_up(handle, kind)
    del _objects[handle]


def put(address: int, kind: type, value: float) -> None:
    """Write a result through a pointer."""
    kind.from_address(address).value = value


def log(call: str, **details: object) -> None:
    if path := os.environ.get("SIMULATED_GPU_LOG"):
        line = json.dumps({"call": call, "pid": os.getpid(), "device": thread.device, **details})
        with open(path, "ab", buffering=0) as file:
            file.write(f"{line}\n".encode())


def report(failure: Failure) -> None:
    if failure.cause:
        print(f"simulated GPU: error {failure.code:d}: {failure.cause}", file=sys.stderr)
        log("error", code=failure.code, cause=failure.cause)


def _after_fork() -> None:
    Process.lock = threading.RLock()
    if Process.devices:
        Process.sticky_error = Code.NOT_INITIALIZED


os.register_at_fork(after_in_child=_after_fork)
