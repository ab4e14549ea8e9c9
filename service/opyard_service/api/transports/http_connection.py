"""A new connection: it is handed to the stream, or else watched while uvicorn speaks HTTP on it."""

import asyncio
import json
import os
import socket
import sys
from http import HTTPStatus
from typing import Any

from uvicorn.protocols.http.h11_impl import H11Protocol
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from opyard._core.errors import Error, LimitExceeded, Malformed
from opyard._core.wire.channel import Wait
from opyard_service.api.transports.access_log import AccessLog, Entry
from opyard_service.api.transports.bodies import PROBLEM
from opyard_service.api.transports.connections import Connection, Connections
from opyard_service.api.transports.stream import Streams

MAX_HEAD_BYTES = 128 * 1024
"""httptools would keep headers without end. This is above the 64 KiB of body that uvicorn holds."""

_UPGRADE_LINE = b"GET /v1/stream "
_MAX_UPGRADE_BYTES = 16_384
_ADVICE = {
    401: {"WWW-Authenticate": "Bearer"},
    429: {"Retry-After": "1"},
    503: {"Retry-After": "1"},
}


def advice_for(status: int) -> dict[str, str]:
    """The headers that go with an error."""
    return _ADVICE.get(status, {})


class HttpConnection(asyncio.Protocol, Connection):
    """Each request has it as `scope["state"]["connection"]`, and `exchange` keeps it informed."""

    transport_name = "http"

    def __init__(
        self, connections: Connections, access_log: AccessLog, streams: Streams, **for_uvicorn: Any
    ) -> None:
        Connection.__init__(self, connections.new_id(), "")
        self._connections, self._access_log, self._streams = connections, access_log, streams
        self._for_uvicorn = for_uvicorn
        self._http: H11Protocol | HttpToolsProtocol | None = None
        self._start = b""
        self._is_upgraded = self._is_write_paused = False
        self._received = 0
        self.sent = 0
        self.undelivered = 0
        """Bytes that have come since the app was last given any."""
        self.open_requests = 0
        self.open_calls = 0
        """Of the open requests, those that were let in."""
        self.expects_body = False

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport: Any = transport
        self._is_tls = transport.get_extra_info("sslcontext") is not None
        host, port, *_ = transport.get_extra_info("peername") or ("", 0)
        self.address = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
        self.socket_inode = os.fstat(transport.get_extra_info("socket").fileno()).st_ino
        self._connections.add(self)

    def data_received(self, data: bytes) -> None:
        self._received += len(data)
        self.undelivered += len(data)
        if self._http:
            self._http.data_received(data)
        else:
            self._begin(data)
        if self.undelivered > MAX_HEAD_BYTES:
            # By then the app has taken whatever these bytes gave it.
            asyncio.get_running_loop().call_soon(self._limit_head)

    def connection_lost(self, error: Exception | None) -> None:
        if not self._is_upgraded:
            self._connections.remove(self)
        if http := self._http:
            self._http = None  # it refers back to this, and an idle server collects no cycles
            http.connection_lost(error)
            if http.timeout_keep_alive_task:  # which uvicorn leaves behind after a reset
                http.timeout_keep_alive_task.cancel()

    def pause_writing(self) -> None:
        self._is_write_paused = True
        if self._http:
            self._http.pause_writing()

    def resume_writing(self) -> None:
        self._is_write_paused = False
        if self._http:
            self._http.resume_writing()

    def traffic(self) -> tuple[int, int]:
        return self._received, self.sent

    def waiting(self) -> Wait | None:
        if self._is_write_paused or self._transport.get_write_buffer_size():
            return "sending"
        if self.open_requests:
            return "receiving" if self.expects_body else None
        return "receiving" if self.undelivered or not self.requests else "idle"

    def finish(self) -> bool:
        if not (self._http and (self.open_calls or self.waiting() == "sending")):
            return False
        self._http.shutdown()
        return True

    def drop(self) -> None:
        self._transport.abort()

    def turn_away(self, error: Error) -> None:
        if not (self.open_requests or self._transport.is_closing()):
            self._answer(error)
        self.drop()

    def _answer(self, error: Error) -> None:
        self.requests += 1
        entry = Entry(self.request_id, self)
        self._transport.write(_response(entry.fail(error)))
        self._access_log.record(entry)

    def _refuse_unparsed(self, msg: str) -> None:
        """In place of uvicorn's plain text. It calls this while it handles its parser's error."""
        error = sys.exception()
        cause = error and (error.__context__ or error)
        self._answer(Malformed(f"The request does not parse as HTTP: {cause!s:.200}."))
        self._transport.close()

    def _limit_head(self) -> None:
        # uvicorn stops reading when what it holds is a body, or a request that awaits its turn.
        if self.undelivered > MAX_HEAD_BYTES and self._http and self._transport.is_reading():
            detail = f"A request's line and headers have at most {MAX_HEAD_BYTES:,} bytes."
            self.turn_away(LimitExceeded(detail, status=431))

    def _begin(self, data: bytes) -> None:
        self._start = start = self._start + data
        # TLS keeps its state in the event loop, so no thread could take that socket over.
        if not self._is_tls and _UPGRADE_LINE.startswith(start[: len(_UPGRADE_LINE)]):
            head, ended, rest = start.partition(b"\r\n\r\n")
            if not ended and len(head) < _MAX_UPGRADE_BYTES:
                return
            if ended and self._upgrade(head, rest):
                return
        # httptools drops the body of a request that offers HTTP/2, as Java's client always does.
        offers_h2c = b"\nupgrade: h2c" in start[:_MAX_UPGRADE_BYTES].lower()
        protocol = H11Protocol if offers_h2c else HttpToolsProtocol
        self._start, self._http = b"", protocol(**self._for_uvicorn, app_state={"connection": self})
        self._http.send_400_response = self._refuse_unparsed  # type: ignore[method-assign]
        self._http.connection_made(self._transport)
        self._http.data_received(start)

    def _upgrade(self, head: bytes, rest: bytes) -> bool:
        """If it may not be made, HTTP's own checks then refuse it, with the reason."""
        fields = (line.partition(":") for line in head.decode("latin-1").split("\r\n")[1:])
        headers = {name.lower(): value.strip() for name, _, value in fields}
        caller = self._streams.caller_of(headers, self.socket_inode)
        if not (caller and self._connections.has_room_for(self)):
            return False
        # The event loop closes its own descriptor, and the connection lives on in this one.
        connection = socket.socket(fileno=os.dup(self._transport.get_extra_info("socket").fileno()))
        self._transport.abort()
        self._streams.take_over(self, connection, rest, caller, headers)
        self._is_upgraded = True
        return True


def _response(problem: dict[str, Any]) -> bytes:
    """For a peer whose request never reaches the app."""
    body, status = json.dumps(problem), HTTPStatus(problem["status"])
    headers = {"Content-Type": PROBLEM, "Content-Length": len(body), "Connection": "close"}
    headers |= {"X-Request-Id": problem["request_id"], **advice_for(status)}
    fields = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
    return f"HTTP/1.1 {status.value} {status.phrase}\r\n{fields}\r\n{body}".encode()
