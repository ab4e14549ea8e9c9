"""The floor for a remote add: a bare socket, a msgpack header, and no copy.

The server reuses its buffers, which are aligned to pages as ours are. The client makes a new array
for each result, as any client must.
"""

import math
import mmap
import socket

import msgpack
import numpy as np

_FIRST_READ = 4096
# On an EPYC, data that began 27 bytes into a message took over twice as long to arrive.
_HEAD_BYTES = 64


def send(connection: socket.socket, *arrays: np.ndarray) -> None:
    header = msgpack.packb([(array.dtype.str, array.shape) for array in arrays])
    head = (len(header).to_bytes(4, "little") + header).ljust(_HEAD_BYTES)
    buffers = [head, *(array.data.cast("B") for array in arrays)]
    sent = connection.sendmsg(buffers)
    for buffer in buffers:
        if sent < len(buffer):
            connection.sendall(memoryview(buffer)[sent:])
        sent = max(sent - len(buffer), 0)


def receive(connection: socket.socket, allocate) -> list[np.ndarray]:
    """One read brings a whole small message. The rest of a large one goes straight to its place."""
    first = memoryview(connection.recv(_FIRST_READ))
    header, end = first[4 : 4 + int.from_bytes(first[:4], "little")], _HEAD_BYTES
    described = msgpack.unpackb(header, use_list=False) if first else ()
    arrays = [allocate(index, shape, dtype) for index, (dtype, shape) in enumerate(described)]
    for array in arrays:
        target = array.data.cast("B")
        early = first[end : end + len(target)]
        target[: len(early)] = early
        end += len(early)
        target = target[len(early) :]
        while target:
            target = target[connection.recv_into(target) or len(target) :]
    return arrays


class Floor:
    def __init__(self, port: int) -> None:
        self._connection = socket.create_connection(("127.0.0.1", port))
        self._connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def add(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        send(self._connection, a, b)
        return receive(self._connection, lambda _, shape, dtype: np.empty(shape, dtype))[0]


def serve() -> None:
    buffers: dict[tuple, np.ndarray] = {}

    def reused(role, shape, dtype) -> np.ndarray:
        key = (role, shape, dtype)
        if key not in buffers:
            pages = mmap.mmap(-1, math.prod(shape) * np.dtype(dtype).itemsize, mmap.MAP_PRIVATE)
            pages.madvise(mmap.MADV_HUGEPAGE)
            buffers[key] = np.frombuffer(pages, dtype).reshape(shape)
        return buffers[key]

    with socket.create_server(("127.0.0.1", 0)) as listener:
        print(listener.getsockname()[1], flush=True)
        connection, _ = listener.accept()
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    while arrays := receive(connection, reused):
        a, b = arrays
        send(connection, np.add(a, b, out=reused("out", a.shape, a.dtype)))


if __name__ == "__main__":
    serve()
