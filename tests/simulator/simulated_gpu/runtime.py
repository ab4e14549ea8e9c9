"""The CUDA runtime API. Each `cuda*` function replaces its namesake inside CuPy."""

import ctypes
import os
import struct
import time

from . import memory, streams
from .driver import MAX_BLOCK, MAX_GRID, MAX_SHARED, MAX_THREADS, PLAIN_SHARED
from .state import (
    LIBCUDA,
    Code,
    Failure,
    Handle,
    Int,
    Pointer,
    Process,
    Size,
    Unsigned,
    check_device,
    destroy,
    log,
    look_up,
    new_handle,
    put,
    require,
    thread,
)
from .streams import Event, Graph, Stream, stream_of

NON_BLOCKING, DISABLE_TIMING = 1, 2
INFERRED_DIRECTION = 4
PROPERTIES_BYTES = 1008

# Each row has a `cudaDeviceAttr`, the offset and format of its `cudaDeviceProp` field, and a value.
PROPERTIES = [
    (1, 320, "i", MAX_THREADS),
    *((2 + axis, 324 + 4 * axis, "i", MAX_BLOCK[axis]) for axis in range(3)),
    *((5 + axis, 336 + 4 * axis, "i", MAX_GRID[axis]) for axis in range(3)),
    (8, 296, "q", PLAIN_SHARED),
    (9, 352, "q", 65536),  # Constant memory.
    (10, 308, "i", 32),  # Warp size.
    (12, 304, "i", 65536),  # Registers of a block.
    (16, 384, "i", 4),  # Multiprocessors.
    (19, 392, "i", 1),  # Can map host memory.
    (31, 560, "i", 1),  # Concurrent kernels.
    (37, 592, "i", 5120),  # Width of the memory bus.
    (38, 596, "i", 50 << 20),  # L2 cache.
    (39, 604, "i", 2048),  # Threads of a multiprocessor.
    (40, 584, "i", 3),  # Copy engines.
    (41, 588, "i", 1),  # Unified addressing.
    (75, 360, "i", 9),  # Compute capability.
    (76, 364, "i", 0),
    (81, 624, "q", MAX_SHARED + 1024),  # Shared memory of a multiprocessor.
    (82, 632, "i", 65536),  # Registers of a multiprocessor.
    (91, 664, "i", 1),  # Registered memory keeps its host address.
    (97, 672, "q", MAX_SHARED),
    (99, 704, "i", 1),  # Can register host memory.
    (106, 688, "i", 32),  # Blocks of a multiprocessor.
]
CLOCKS_KHZ = {13: 1_980_000, 36: 2_619_000}

# Devices


def cudaDriverGetVersion(out: Pointer) -> None:
    LIBCUDA.cuDriverGetVersion(ctypes.c_void_p(out))


def cudaGetLastError() -> None:
    code, thread.last_error = thread.last_error, 0
    require(not code, code)


def cudaGetDeviceCount(out: Pointer) -> None:
    put(out, Int, Process.devices)


def cudaGetDevice(out: Pointer) -> None:
    put(out, Int, thread.device)


def cudaSetDevice(device: Int) -> None:
    check_device(device)
    if str(device) == os.environ.get("SIMULATED_GPU_TAKEN"):
        raise Failure(46, "another process has this card to itself")
    thread.device = device


def cudaDeviceGetAttribute(out: Pointer, attribute: Int, device: Int) -> None:
    check_device(device)
    values = CLOCKS_KHZ | {row[0]: row[3] for row in PROPERTIES}
    put(out, Int, values.get(attribute, 0))


def cudaGetDeviceProperties(out: Pointer, device: Int) -> None:
    check_device(device)
    fields = (ctypes.c_char * PROPERTIES_BYTES).from_address(out)
    fields.raw = b"Simulated GPU".ljust(PROPERTIES_BYTES, b"\0")
    struct.pack_into("16s16xq", fields, 256, b"simulated-gpu-%02d" % device, memory.CAPACITY)
    for _, offset, form, value in PROPERTIES:
        struct.pack_into(form, fields, offset, value)


def cudaDeviceCanAccessPeer(out: Pointer, device: Int, peer: Int) -> None:
    check_device(device)
    check_device(peer)
    put(out, Int, 0)


def cudaDeviceEnablePeerAccess(peer: Int, flags: Unsigned) -> None:
    raise Failure(Code.PEER_ACCESS_UNSUPPORTED)


def cudaDeviceSynchronize() -> None:
    streams.check_not_capturing(thread.device)
    log("synchronize", on="device")
    streams.finish_device(thread.device)


# Memory


def cudaMemGetInfo(free: Pointer, total: Pointer) -> None:
    put(free, Size, memory.CAPACITY - memory.used(thread.device))
    put(total, Size, memory.CAPACITY)


def cudaMalloc(out: Pointer, size: Size) -> None:
    streams.check_unsafe("cudaMalloc")
    put(out, Pointer, memory.allocate(size, thread.device))


def cudaHostAlloc(out: Pointer, size: Size, flags: Unsigned) -> None:
    streams.check_unsafe("cudaHostAlloc")
    put(out, Pointer, memory.allocate(size, None))


def cudaHostRegister(address: Pointer, size: Size, flags: Unsigned) -> None:
    streams.check_unsafe("cudaHostRegister")
    memory.register(address, size)


def cudaFree(address: Pointer) -> None:
    if address:
        _release(address, "device")


def cudaFreeHost(address: Pointer) -> None:
    if address:
        _release(address, "pinned")


def cudaHostUnregister(address: Pointer) -> None:
    require(memory.find(address), Code.NOT_REGISTERED)
    _release(address, "pinned", registered=True)


def _release(address: int, kind: str, *, registered: bool = False) -> None:
    streams.check_unsafe(f"freeing {kind} memory")
    region = memory.find(address)
    valid = region and (region.start, region.registered) == (address, registered)
    cause = f"{address:#x} is not the start of {kind} memory"
    require(valid and memory.kind_of(address) == kind, Code.INVALID_VALUE, cause)
    streams.finish_device(region.device)
    memory.release(region)


def cudaPointerGetAttributes(out: Pointer, address: Pointer) -> None:
    region = memory.find(address)
    if not region:
        fields = (0, -2, 0, address)
    elif region.device is None:
        fields = (1, thread.device, address, address)
    else:
        fields = (2, region.device, address, 0)
    ctypes.memmove(out, struct.pack("iiQQ", *fields), 24)


def cudaMemcpyAsync(to: Pointer, source: Pointer, size: Size, kind: Int, handle: Handle) -> None:
    _copy(to, source, size, kind, stream_of(handle), blocking=False)


def cudaMemcpy(to: Pointer, source: Pointer, size: Size, kind: Int) -> None:
    _copy(to, source, size, kind, stream_of(0), blocking=True)


def cudaMemcpyPeerAsync(
    to: Pointer, to_device: Int, source: Pointer, source_device: Int, size: Size, handle: Handle
) -> None:
    if size:
        memory.on_host(to, size, code=Code.INVALID_VALUE, device=to_device)
        memory.on_host(source, size, code=Code.INVALID_VALUE, device=source_device)
        cudaMemcpyAsync(to, source, size, INFERRED_DIRECTION, handle)


def cudaMemcpyPeer(
    to: Pointer, to_device: Int, source: Pointer, source_device: Int, size: Size
) -> None:
    streams.finish_device(source_device)
    cudaMemcpyPeerAsync(to, to_device, source, source_device, size, 0)
    streams.finish_device(thread.device)


def _copy(to: int, source: int, size: int, kind: int, stream: Stream, *, blocking: bool) -> None:
    if not size:
        return
    ends = memory.kind_of(source), memory.kind_of(to)
    direction = 2 * (ends[0] == "device") + (ends[1] == "device")
    cause = f"cudaMemcpyKind {kind} for a copy from {ends[0]} to {ends[1]} memory"
    require(to and source and kind in (direction, INFERRED_DIRECTION), Code.INVALID_VALUE, cause)
    if stream.capture and "pageable" in ends:
        stream.capture.refuse(Code.CAPTURE_UNSUPPORTED, "copying pageable memory")

    def locate(code: int) -> list[int]:
        pairs = zip((source, to), ends, strict=True)
        return [a if end == "pageable" else memory.on_host(a, size, code=code) for a, end in pairs]

    def run() -> None:
        origin, target = locate(Code.ILLEGAL_ADDRESS)
        ctypes.memmove(target, staged or origin, size)

    locate(Code.INVALID_VALUE)
    staged = ctypes.string_at(source, size) if ends == ("pageable", "device") else None
    details = {"stream": stream.handle, "captured": bool(stream.capture)}
    log("copy", source=ends[0], target=ends[1], bytes=size, **details)
    # Even cudaMemcpy returns before a staged copy, or one within the device, has landed.
    if blocking and staged:
        streams.finish(stream.last_work())
    stream.submit(run)
    if not staged and ("pageable" in ends or (blocking and "pinned" in ends)):
        streams.finish(stream.last_work())


def cudaMemsetAsync(to: Pointer, value: Int, size: Size, handle: Handle) -> None:
    if not size:
        return
    stream = stream_of(handle)
    memory.on_host(to, size, code=Code.INVALID_VALUE)
    stream.submit(
        lambda: ctypes.memset(memory.on_host(to, size, code=Code.ILLEGAL_ADDRESS), value, size)
    )
    log("memset", bytes=size, stream=stream.handle, captured=bool(stream.capture))


def cudaMemset(to: Pointer, value: Int, size: Size) -> None:
    cudaMemsetAsync(to, value, size, 0)


# Streams and events


def cudaStreamCreateWithFlags(out: Pointer, flags: Unsigned) -> None:
    stream = Stream(thread.device, blocking=not flags & NON_BLOCKING)
    stream.handle = new_handle(stream)
    put(out, Handle, stream.handle)


def cudaStreamCreateWithPriority(out: Pointer, flags: Unsigned, priority: Int) -> None:
    cudaStreamCreateWithFlags(out, flags)


def cudaStreamCreate(out: Pointer) -> None:
    cudaStreamCreateWithFlags(out, 0)


def cudaStreamGetFlags(handle: Handle, out: Pointer) -> None:
    put(out, Unsigned, 0 if stream_of(handle).blocking else NON_BLOCKING)


def cudaStreamDestroy(handle: Handle) -> None:
    destroy(handle, Stream)


def cudaStreamSynchronize(handle: Handle) -> None:
    log("synchronize", on="stream", stream=handle)
    streams.finish(stream_of(handle).last_work())


def cudaStreamQuery(handle: Handle) -> None:
    streams.poll(stream_of(handle).last_work())


def cudaStreamWaitEvent(handle: Handle, event: Handle, flags: Unsigned) -> None:
    stream_of(handle).wait_for(look_up(event, Event))


def cudaEventCreateWithFlags(out: Pointer, flags: Unsigned) -> None:
    put(out, Handle, new_handle(Event(thread.device, timed=not flags & DISABLE_TIMING)))


def cudaEventCreate(out: Pointer) -> None:
    cudaEventCreateWithFlags(out, 0)


def cudaEventDestroy(handle: Handle) -> None:
    destroy(handle, Event)


def cudaEventRecord(handle: Handle, stream_handle: Handle) -> None:
    event, stream = look_up(handle, Event), stream_of(stream_handle)
    cause = f"an event of device {event.device} is recorded on device {stream.device}"
    require(event.device == stream.device, Code.INVALID_HANDLE, cause)

    def stamp() -> None:
        if event.work is work:
            event.time = time.perf_counter()

    work = stream.submit(None if stream.capture else stamp)
    event.work, event.capture = work, stream.capture


def _recorded(handle: int) -> streams.Work:
    event = look_up(handle, Event)
    if event.capture:
        event.capture.refuse(Code.CAPTURED_EVENT, "waiting for a captured event")
    streams.check_unsafe("waiting for an event")
    return event.work or streams.Work(None, [])


def cudaEventSynchronize(handle: Handle) -> None:
    log("synchronize", on="event")
    streams.finish(_recorded(handle))


def cudaEventQuery(handle: Handle) -> None:
    streams.poll(_recorded(handle))


def cudaEventElapsedTime(out: Pointer, first: Handle, second: Handle) -> None:
    start, end = look_up(first, Event), look_up(second, Event)
    usable = all(event.timed and event.work and not event.capture for event in (start, end))
    require(usable and start.device == end.device, Code.INVALID_HANDLE, "events cannot be timed")
    require(start.work.done and end.work.done, Code.NOT_READY)
    put(out, ctypes.c_float, 1000 * (end.time - start.time))


# Graphs


def cudaStreamBeginCapture(handle: Handle, mode: Int) -> None:
    stream_of(handle).begin_capture(mode)


def cudaStreamEndCapture(handle: Handle, out: Pointer) -> None:
    put(out, Handle, 0)
    put(out, Handle, new_handle(stream_of(handle).end_capture()))


def cudaStreamIsCapturing(handle: Handle, out: Pointer) -> None:
    capture = stream_of(handle).capture
    put(out, Int, 1 + capture.invalid if capture else 0)


class GraphExec(Graph):
    """An instantiated graph, which outlives the graph that it was made from."""


def cudaGraphInstantiate(out: Pointer, handle: Handle) -> None:
    graph = look_up(handle, Graph)
    put(out, Handle, new_handle(GraphExec(graph.device, graph.actions)))


def cudaGraphUpload(handle: Handle, stream: Handle) -> None:
    look_up(handle, GraphExec)


def cudaGraphLaunch(handle: Handle, stream_handle: Handle) -> None:
    graph, stream = look_up(handle, GraphExec), streams.local_stream(stream_handle)
    require(graph.device == stream.device, Code.INVALID_VALUE, "the graph is of another device")
    if stream.capture:
        stream.capture.refuse(Code.CAPTURE_UNSUPPORTED, "launching a graph")
    for action in graph.actions:
        stream.submit(action)
    log("graph_launch", nodes=len(graph.actions), stream=stream.handle)


def cudaGraphDestroy(handle: Handle) -> None:
    destroy(handle, Graph)


def cudaGraphExecDestroy(handle: Handle) -> None:
    destroy(handle, GraphExec)
