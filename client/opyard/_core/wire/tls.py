"""TLS over any socket that blocks, or seems to.

An `ssl.SSLSocket` makes two system calls to read each record, cannot be handed to an event loop,
and goes back to plain text if another thread shuts it down. Here OpenSSL sees only memory.
"""

import contextlib
import socket
import ssl
from typing import NamedTuple, Self

from opyard._core.wire.frames import Buffer

_STEP_BYTES = 2**16


class Session(NamedTuple):
    tls: ssl.SSLObject
    incoming: ssl.MemoryBIO
    outgoing: ssl.MemoryBIO

    @classmethod
    def of(cls, context: ssl.SSLContext, *, server_side: bool, host: str | None = None) -> Self:
        incoming, outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        return cls(context.wrap_bio(incoming, outgoing, server_side, host), incoming, outgoing)


class TlsSocket:
    """What a channel needs of a socket. On a server, the first read makes the handshake."""

    def __init__(self, under: socket.socket, session: Session) -> None:
        self.under, self.session = under, session
        self._tls, self._incoming, self._outgoing = session
        self.setsockopt, self.settimeout = under.setsockopt, under.settimeout
        self.fileno, self.shutdown, self.close = under.fileno, under.shutdown, under.close

    def handshake(self) -> None:
        while True:
            with contextlib.suppress(ssl.SSLWantReadError):
                self._tls.do_handshake()
                return
            self._flush()
            if not self._take_in():
                raise ConnectionResetError("the connection was closed during the TLS handshake")

    def send(self, data: Buffer) -> int:
        count = self._tls.write(data[:_STEP_BYTES])
        self._flush()
        return count

    def recv(self, most: int) -> bytes:
        while self._incoming.pending or self._tls.pending() or self._take_in():
            try:
                return self._tls.read(most)
            except ssl.SSLWantReadError:
                self._flush()
            except ssl.SSLError:
                self._flush()  # the alert that says why
                raise
        return b""

    def recv_into(self, buffer: memoryview) -> int:
        while self._incoming.pending or self._tls.pending() or self._take_in():
            try:
                count: int = self._tls.read(min(len(buffer), _STEP_BYTES), buffer)  # type: ignore[assignment]
                return count
            except ssl.SSLWantReadError:
                self._flush()
        return 0

    def _take_in(self) -> int:
        return self._incoming.write(self.under.recv(_STEP_BYTES))

    def _flush(self) -> None:
        records = memoryview(self._outgoing.read())
        while records:
            try:
                records = records[self.under.send(records) :]
            except BlockingIOError:  # nothing went within the socket's SO_SNDTIMEO
                continue
