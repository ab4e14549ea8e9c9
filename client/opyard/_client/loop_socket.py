"""A socket whose waiting is an event loop's."""

import asyncio
import contextlib
import socket
from typing import Any, Self

from opyard._client.awaiting import wait
from opyard._core.wire.frames import Buffer

_READ_BYTES = 2**16
_MOST_UNREAD_BYTES = 2**18
_TURN_BYTES = 2**18


class LoopSocket(asyncio.BufferedProtocol):
    """To code under `awaitable`, it acts as a blocking socket with a timeout does.

    As a protocol, it works on every kind of loop, and is not registered again for each reply.
    """

    def __init__(self, connected: socket.socket) -> None:
        self.fileno = connected.fileno
        self._loop = asyncio.get_running_loop()
        self._timeout: float | None = None
        self._waiter: asyncio.Future[None] | None = None
        self._spare, self._unread = memoryview(bytearray(_READ_BYTES)), bytearray()
        self._target: memoryview | None = None
        """Where the next bytes go, if a reader waits with a buffer."""
        self._filled = self._sent = 0
        self._is_writing = False
        self._loss: Exception | None = None

    @classmethod
    async def over(cls, connected: socket.socket) -> Self:
        loop = asyncio.get_running_loop()
        return (await loop.create_connection(lambda: cls(connected), sock=connected))[1]

    # What the loop calls.

    def connection_made(self, transport: Any) -> None:
        self._transport: asyncio.Transport = transport
        self._transport.set_write_buffer_limits(0)
        self.setsockopt = transport.get_extra_info("socket").setsockopt

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._spare if self._target is None else self._target

    def buffer_updated(self, nbytes: int) -> None:
        if self._target is None:
            self._unread += self._spare[:nbytes]
            if len(self._unread) > _MOST_UNREAD_BYTES:
                self._transport.pause_reading()
        else:
            self._target, self._filled = None, nbytes
        self._wake()

    def pause_writing(self) -> None:
        self._is_writing = True

    def resume_writing(self) -> None:
        self._is_writing = False
        self._wake()

    def connection_lost(self, error: Exception | None) -> None:
        self._loss = error or ConnectionResetError("the connection was closed")
        self._wake()

    # What a channel calls.

    def settimeout(self, value: float | None) -> None:
        self._timeout = value

    def send(self, data: Buffer) -> int:
        if self._transport.is_closing():
            raise ConnectionResetError("the connection was closed")
        self._transport.write(data := data[:_TURN_BYTES])
        while self._is_writing:
            self._wait()
        self._sent += len(data)
        if self._sent >= _TURN_BYTES:  # a fast peer would keep the loop for a whole tensor
            self._sent = 0
            wait(asyncio.sleep, 0)
        return len(data)

    def recv(self, most: int) -> bytes:
        while not self._unread:
            self._wait()
        data = bytes(self._unread[:most])
        self._consume(most)
        return data

    def recv_into(self, buffer: memoryview) -> int:
        if count := min(len(self._unread), len(buffer)):
            buffer[:count] = self._unread[:count]
            self._consume(count)
            return count
        self._target = buffer
        try:
            while self._target is not None:
                self._wait()
        finally:
            self._target = None
        return self._filled

    def shutdown(self, how: int) -> None:
        self.close()

    def close(self) -> None:
        with contextlib.suppress(RuntimeError):  # its loop is closed
            self._transport.abort()

    def _consume(self, count: int) -> None:
        was_paused = len(self._unread) > _MOST_UNREAD_BYTES
        del self._unread[:count]
        if was_paused and len(self._unread) <= _MOST_UNREAD_BYTES:
            self._transport.resume_reading()

    def _wait(self) -> None:
        """Until the loop has called."""
        if self._loss:
            raise self._loss
        self._waiter = waiter = self._loop.create_future()
        if self._timeout is None:
            wait(lambda: waiter)
        else:
            wait(asyncio.wait_for, waiter, self._timeout)

    def _wake(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)
