"""Device and pinned memory: which addresses exist, and where the host keeps their bytes."""

import bisect
import ctypes
import functools
import mmap
import os
from dataclasses import dataclass

import numpy as np

from .state import Code, Failure, log, require

CAPACITY = int(os.environ["SIMULATED_GPU_MEMORY"])
# No host mapping can have such an address.
DEVICE_ADDRESSES = range(1 << 56, 1 << 57)
ALIGNMENT = 512
GARBAGE_BYTES = 4 << 20
MAP_FIXED, MAP_NORESERVE = 0x10, 0x4000

libc = ctypes.CDLL(None)
libc.mmap.restype = ctypes.c_ssize_t
libc.mmap.argtypes = [ctypes.c_size_t] * 2 + [ctypes.c_int] * 3 + [ctypes.c_long]
libc.munmap.argtypes = [ctypes.c_size_t] * 2
libc.mprotect.argtypes = [ctypes.c_size_t, ctypes.c_size_t, ctypes.c_int]


@dataclass(frozen=True)
class Region:
    start: int
    size: int
    host: int
    device: int | None  # None for pinned memory, which every device reaches.
    registered: bool = False


_regions: dict[int, Region] = {}
_starts: list[int] = []
_next_address = DEVICE_ADDRESSES.start


@functools.cache
def _garbage_file() -> int:
    file = os.memfd_create("garbage")
    os.write(file, b"\xff\x7f" * (GARBAGE_BYTES // 2))  # NaN in every floating-point type.
    return file


def _map_garbage(size: int) -> int:
    """Map one file of garbage many times over, so that untouched memory costs nothing."""
    access, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | MAP_NORESERVE
    host = libc.mmap(0, size, access, flags | mmap.MAP_ANONYMOUS, -1, 0)
    require(host != -1, Code.OUT_OF_MEMORY)
    for offset in range(0, size, GARBAGE_BYTES):
        length = min(GARBAGE_BYTES, size - offset)
        libc.mmap(host + offset, length, access, flags | MAP_FIXED, _garbage_file(), 0)
    return host


def used(device: int) -> int:
    return sum(region.size for region in _regions.values() if region.device == device)


def allocate(size: int, device: int | None) -> int:
    """Allocate on a device, or pinned memory if `device` is None."""
    global _next_address
    if not size:
        return 0
    require(device is None or used(device) + size <= CAPACITY, Code.OUT_OF_MEMORY)
    start = host = _map_garbage(size)
    if device is not None:
        start = _next_address
        _next_address += (size // ALIGNMENT + 64) * ALIGNMENT
    _add(Region(start, size, host, device))
    return start


def expose(host: int, size: int, device: int) -> int:
    """Give a module's variable a device address."""
    global _next_address
    start, _next_address = _next_address, _next_address + (size // ALIGNMENT + 64) * ALIGNMENT
    _add(Region(start, size, host, device))
    return start


def register(start: int, size: int) -> None:
    require(start and size and start not in DEVICE_ADDRESSES, Code.INVALID_VALUE)
    overlaps = any(r.start < start + size and start < r.start + r.size for r in _regions.values())
    require(not overlaps, Code.ALREADY_REGISTERED)
    _add(Region(start, size, start, None, registered=True))


def _add(region: Region) -> None:
    _regions[region.start] = region
    bisect.insort(_starts, region.start)
    _changed(region, "pin" if region.device is None else "malloc")


def release(region: Region) -> None:
    del _regions[region.start]
    _starts.remove(region.start)
    if not region.registered:
        libc.munmap(region.host, region.size)
    _changed(region, "unpin" if region.device is None else "free")


def _changed(region: Region, call: str) -> None:
    reachable.cache_clear()
    log(call, bytes=region.size, **({} if region.device is None else {"device": region.device}))


@functools.cache
def reachable(device: int) -> np.ndarray:
    """List what a device's kernels may touch, as the executor's `Region`s."""
    rows = [(r.start, r.size, r.host) for r in _regions.values() if r.device in (device, None)]
    return np.array(rows, np.uint64)


def find(address: int) -> Region | None:
    index = bisect.bisect_right(_starts, address)
    region = _regions[_starts[index - 1]] if index else None
    return region if region and address < region.start + region.size else None


def kind_of(address: int) -> str:
    if address in DEVICE_ADDRESSES:
        return "device"
    return "pinned" if find(address) else "pageable"


def on_host(address: int, size: int, *, code: int, device: int | None = None) -> int:
    """Return where the bytes are kept, or fail with `code` unless one allocation has them all."""
    region = find(address)
    if not region or address + size > region.start + region.size:
        raise Failure(code, f"no allocation holds {size} bytes at {address:#x}")
    if device is not None and region.device not in (device, None):
        raise Failure(code, f"device {device} cannot reach memory of device {region.device}")
    return region.host + address - region.start


def view(
    address: int, dtype: np.dtype, shape: tuple[int, ...], steps: tuple[int, ...], device: int
) -> np.ndarray:
    """See memory as a kernel on `device` would, with its faults. `steps` are in elements."""
    if 0 in shape:
        return np.empty(shape, dtype)
    item = dtype.itemsize
    require(not address % item, Code.MISALIGNED_ADDRESS, f"{dtype} at {address:#x} is misaligned")
    spans = [(length - 1) * step * item for length, step in zip(shape, steps, strict=True)]
    before, size = -sum(span for span in spans if span < 0), sum(map(abs, spans)) + item
    host = on_host(address - before, size, code=Code.ILLEGAL_ADDRESS, device=device)
    buffer = (ctypes.c_char * size).from_address(host)
    return np.ndarray(shape, dtype, buffer, before, [step * item for step in steps])
