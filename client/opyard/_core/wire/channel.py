"""Frames over a connected socket, for both ends of the stream, and bytes for the server's HTTP."""

import contextlib
import ctypes
import functools
import io
import select
import socket
import struct
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, TypeAlias

from opyard._core.limits import WIDEST
from opyard._core.wire import frames
from opyard._core.wire.frames import PREFIX, UNLIMITED, Allocator, Buffer, Piece, memory
from opyard._core.wire.unpacking import Reserve

_READ_AHEAD = 16 * 1024
_MAX_BUFFERS = 1024  # what one sendmsg takes
_JOINED_BYTES = 2**16
_SINK_BYTES = 2**20
_CLOSED = "the connection was closed"

_KEEPALIVE = {"TCP_KEEPIDLE": 10, "TCP_KEEPINTVL": 5, "TCP_KEEPCNT": 4, "TCP_USER_TIMEOUT": 60_000}
SOCKET_OPTIONS = [
    (socket.IPPROTO_TCP, socket.TCP_NODELAY, 1),
    # Keep-alive probes notice a peer that vanished, however long its kernel may run.
    (socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1),
    *(
        (socket.IPPROTO_TCP, getattr(socket, k), v)
        for k, v in _KEEPALIVE.items()
        if hasattr(socket, k)
    ),
]

Wait: TypeAlias = Literal["idle", "receiving", "sending"]

_POLLED = struct.Struct("ihh")  # a descriptor, the events to look for, and those that are found


@functools.cache
def _libc() -> ctypes.PyDLL:
    """Its calls keep the GIL, which the head of a batch must not wait to win back."""
    return ctypes.PyDLL(None)


def _start_of(buffers: Sequence[Piece], total: int) -> Buffer:
    """Their first bytes as one buffer, so that a small message is still one packet."""
    if total <= _JOINED_BYTES:
        return b"".join(buffers)
    if len(first := memory(buffers[0])) >= _JOINED_BYTES:
        return first
    parts, room = list[memoryview](), _JOINED_BYTES
    for view in map(memory, buffers):
        parts.append(view[:room])
        if not (room := room - len(parts[-1])):
            break
    return b"".join(parts)


class Channel:
    """Raises `OSError` when the peer is gone, and `TimeoutError` once `deadline` has passed."""

    def __init__(self, connection: socket.socket) -> None:
        for option in SOCKET_OPTIONS:
            connection.setsockopt(*option)
        connection.settimeout(None)
        self._socket = connection
        self._sendmsg = getattr(connection, "sendmsg", None)  # which Windows and TLS lack
        self._ahead = io.BytesIO()
        self._deadline: float | None = None
        self.received = self.sent = 0
        self.waiting: Wait | None = None
        """What this end now waits for, if it waits for the other. Any thread may read it."""

    def count_sent_every(self, seconds: float) -> None:
        """Keep `sent` current during a long send, which would otherwise be one system call."""
        interval = struct.pack("ll", *divmod(round(seconds * 1e6), 10**6))
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, interval)

    def set_deadline(self, deadline: float | None) -> None:
        if deadline is None and self._deadline is not None:
            self._socket.settimeout(None)
        self._deadline = deadline

    def _arm(self, deadline: float) -> None:
        self._socket.settimeout(max(deadline - time.monotonic(), 1e-6))

    def send(self, buffers: Sequence[Piece], total: int) -> None:
        sendmsg, self.waiting = self._sendmsg, "sending"
        while True:
            if self._deadline is not None:
                self._arm(self._deadline)
            some = buffers[:_MAX_BUFFERS]
            try:
                sent = sendmsg(some) if sendmsg else self._socket.send(_start_of(some, total))
            except BlockingIOError:  # nothing went in a whole interval of count_sent_every
                continue
            self.sent += sent
            total -= sent
            if not total:
                self.waiting = None
                return
            first = 0
            while sent >= len(view := memory(buffers[first])):
                sent -= len(view)
                first += 1
            buffers = [view[sent:], *buffers[first + 1 :]]

    def receive(self, allocate: Allocator) -> tuple[Any, int]:
        """The next reply, and its length in bytes."""
        header, payload = self.receive_header(UNLIMITED)
        message, tensors = frames.parse(header, payload, allocate, WIDEST)
        self.receive_into(tensors)
        return message, PREFIX.size + len(header) + payload

    def receive_header(self, limit: int, reserve: Reserve | None = None) -> tuple[bytes, int]:
        """The next frame's header, and the length of its tensors, which is at most `limit`."""
        prefix = self._ahead.read(PREFIX.size) or self._read_ahead("idle").read(PREFIX.size)
        if len(prefix) < PREFIX.size:
            prefix = self._completed(prefix, PREFIX.size)
        length, payload = frames.lengths(prefix, limit, reserve)
        header = self._ahead.read(length)
        return header if len(header) == length else self._completed(header, length), payload

    def receive_into(self, tensors: Iterable[Any]) -> None:
        for array in tensors:
            if (count := self._ahead.readinto(array)) < array.nbytes:
                self._fill(memory(array)[count:])
            if array.dtype.kind == "b":
                frames.clamp_bools(array)

    def receive_some(self, wait: Wait) -> bytes:
        """Whatever has come, once anything has."""
        return self._ahead.read() or self._read_ahead(wait).read()

    def put_back(self, count: int) -> None:
        """The last bytes that `receive_some` gave are to be received again."""
        self._ahead.seek(-count, io.SEEK_CUR)

    def receive_line(self, most: int) -> bytes:
        line = self._ahead.readline(most)
        while len(line) < most and not line.endswith(b"\n"):
            line += self._read_ahead("receiving").readline(most - len(line))
        return line

    def fill(self, target: memoryview) -> None:
        if (count := self._ahead.readinto(target)) < len(target):
            self._fill(target[count:])

    def skip(self, count: int) -> None:
        sink = memoryview(bytearray(min(count, _SINK_BYTES)))
        for start in range(0, count, _SINK_BYTES):
            self.fill(sink[: count - start])

    def _read_ahead(self, wait: Wait) -> io.BytesIO:
        """One read brings a whole small message."""
        if self._deadline is not None:
            self._arm(self._deadline)
        self.waiting = wait
        data = self._socket.recv(_READ_AHEAD)
        self.waiting = None
        if not data:
            raise ConnectionResetError(_CLOSED)
        self.received += len(data)
        self._ahead = ahead = io.BytesIO(data)
        return ahead

    def _completed(self, start: bytes, length: int) -> bytes:
        rest = bytearray(length - len(start))
        self._fill(memoryview(rest))
        return start + rest

    def _fill(self, target: memoryview) -> None:
        """From the socket, once what was read ahead is used up. Much goes straight to its place."""
        while len(target) >= _READ_AHEAD:
            if self._deadline is not None:
                self._arm(self._deadline)
            self.waiting = "receiving"
            if not (count := self._socket.recv_into(target)):
                raise ConnectionResetError(_CLOSED)
            self.received += count
            target = target[count:]
        while target:
            target = target[self._read_ahead("receiving").readinto(target) :]
        self.waiting = None

    def peer_left(self) -> bool:
        """Whether the other end has closed, even if what it last sent, such as the alert that ends
        TLS, is still unread. Does not wait."""
        return self._socket.fileno() < 0 or self._poll_for_hang_up() > 0

    @functools.cached_property
    def _poll_for_hang_up(self) -> Callable[[], int]:
        polled = _POLLED.pack(self._socket.fileno(), select.POLLRDHUP, 0)
        return functools.partial(_libc().poll, ctypes.create_string_buffer(polled), 1, 0)

    def stop_receiving(self) -> None:
        """From any thread. A reply that is being made can still be sent."""
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RD)

    def hang_up(self) -> None:
        """From any thread. A send or a receive that waits then fails."""
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self.hang_up()
        self._socket.close()
