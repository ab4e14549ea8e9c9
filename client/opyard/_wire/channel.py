"""Frames over a connected socket, for both ends of the stream."""

import contextlib
import ctypes
import errno
import functools
import io
import socket
import struct
import time
from collections.abc import Iterable, Iterator
from typing import Any, Literal, TypeAlias

from opyard._wire import frames
from opyard._wire.frames import Allocator, Buffer

_READ_AHEAD = 16 * 1024
_MAX_BUFFERS = 1024  # what one sendmsg takes
_HTTP_CHUNK = 2**20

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

_PEEKED = ctypes.create_string_buffer(1)


@functools.cache
def _libc() -> ctypes.PyDLL:
    """Its calls keep the GIL, which the head of a batch must not wait to win back."""
    return ctypes.PyDLL(None, use_errno=True)


class Channel:
    """Raises `OSError` when the peer is gone, and `TimeoutError` once `deadline` has passed."""

    def __init__(self, connection: socket.socket, received: bytes = b"") -> None:
        for option in SOCKET_OPTIONS:
            connection.setsockopt(*option)
        connection.settimeout(None)
        self._socket = connection
        self._ahead = io.BytesIO(received)
        self._deadline: float | None = None
        self.received, self.sent = len(received), 0
        self._ended = 0  # where the last message that was read or skipped ends
        self._blocked: Wait | None = None

    def waiting(self) -> Wait | None:
        """From any thread: what this end now waits for, if it waits for the other."""
        blocked = self._blocked
        return "idle" if blocked == "receiving" and self.received == self._ended else blocked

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

    def send(self, buffers: list[Buffer], total: int) -> None:
        first, self._blocked = 0, "sending"
        while True:
            if self._deadline is not None:
                self._arm(self._deadline)
            try:
                sent = self._socket.sendmsg(buffers[first : first + _MAX_BUFFERS])
            except BlockingIOError:  # nothing went in a whole interval of count_sent_every
                continue
            self.sent += sent
            total -= sent
            if not total:
                self._blocked = None
                return
            while sent >= len(buffers[first]):
                sent -= len(buffers[first])
                first += 1
            buffers, first = [memoryview(buffers[first])[sent:], *buffers[first + 1 :]], 0

    def receive(self, allocate: Allocator, limit: int = frames.UNLIMITED) -> tuple[Any, int]:
        """The next message, and its length in bytes."""
        decoder, total = frames.decode(allocate, limit), 0
        try:
            while True:
                target = next(decoder)
                total += len(target)
                if (count := self._ahead.readinto(target)) < len(target):
                    self._fill(target[count:])
        except StopIteration as finished:
            return finished.value, total
        finally:
            self._ended += total

    def _fill(self, target: memoryview) -> None:
        """From the socket, once what was read ahead is used up."""
        self._blocked = "receiving"
        while target:
            if self._deadline is not None:
                self._arm(self._deadline)
            # One read brings a whole small message. A large tensor goes straight to its place.
            if len(target) < _READ_AHEAD:
                self._ahead = io.BytesIO(data := self._socket.recv(_READ_AHEAD))
                self.received += len(data)
                count = self._ahead.readinto(target)
            else:
                count = self._socket.recv_into(target)
                self.received += count
            if not count:
                raise ConnectionResetError("the connection was closed")
            target = target[count:]
        self._blocked = None

    def skip(self, count: int) -> None:
        self._ended += count  # first, or a peer that sends none of them would seem idle
        sink = memoryview(bytearray(min(count, _HTTP_CHUNK)))
        for start in range(0, count, _HTTP_CHUNK):
            part = sink[: count - start]
            self._fill(part[self._ahead.readinto(part) :])

    def peer_left(self) -> bool:
        """Whether the other end has closed. Does not wait."""
        flags = socket.MSG_PEEK | socket.MSG_DONTWAIT
        count = _libc().recv(self._socket.fileno(), _PEEKED, 1, flags)
        return not count or (count < 0 and ctypes.get_errno() != errno.EAGAIN)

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


def chunks(pieces: Iterable[Buffer]) -> Iterator[bytes]:
    """Regroup buffers into chunks of a size that HTTP libraries can copy cheaply."""
    pending: list[Buffer] = []
    size = 0
    for piece in pieces:
        for start in range(0, len(piece), _HTTP_CHUNK):
            pending.append(memoryview(piece)[start : start + _HTTP_CHUNK])
            size += len(pending[-1])
            if size >= _HTTP_CHUNK:
                yield b"".join(pending)
                pending, size = [], 0
    if pending:
        yield b"".join(pending)
