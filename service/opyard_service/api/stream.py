"""The stream door: after an HTTP upgrade, a thread of its own serves a connection's frames."""

import asyncio
import contextlib
import os
import socket
import threading
from typing import Any

from uvicorn.protocols.http.h11_impl import H11Protocol
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from opyard._errors import Error, InvalidValue, Malformed, to_problem
from opyard._wire import frames
from opyard._wire.channel import Channel
from opyard_service.api.access import Access
from opyard_service.api.routing import Context, Reply, Routes, as_error
from opyard_service.publishing.catalog import Catalog
from opyard_service.publishing.principals import Principal

_PATH = "/v1/stream"
_REQUEST_LINE = f"GET {_PATH} ".encode()
_MAX_HEAD_BYTES = 16_384
_MAX_ROUTE_LENGTH = 1024
_SWITCHED = (
    f"HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: {frames.UPGRADE}\r\n\r\n"
).encode()


class Streams:
    def __init__(self, catalog: Catalog, routes: Routes, access: Access) -> None:
        self._catalog = catalog
        self._pool = catalog.engine.host_pool
        self._find = routes.finder()
        self._access = access
        self.closing = False
        """From then on, a new message gets no answer, and its sender tries another connection."""
        self.busy: set[Channel] = set()

    def protocol(self) -> type[asyncio.Protocol]:
        """The class for uvicorn to give each new connection to."""
        return type("Door", (_Door,), {"streams": self})

    def caller_of(self, head: bytes) -> Principal | None:
        """None, if this is no upgrade that may be made."""
        fields = (line.partition(":") for line in head.decode("latin-1").split("\r\n")[1:])
        headers = {name.lower(): value.strip() for name, _, value in fields}
        try:
            caller = self._access.check(headers)
        except Error:
            return None  # HTTP's own check then refuses it, with the reason
        return caller if headers.get("upgrade", "").lower() == frames.UPGRADE else None

    def serve(self, connection: socket.socket, received: bytes, caller: Principal) -> None:
        with connection, contextlib.suppress(OSError):
            channel = Channel(connection, received)
            catalog = self._catalog
            context = Context(catalog.engine, catalog, caller, channel.peer_left, self._access)
            caller.streams.add(channel.stop_receiving)
            try:
                channel.send([_SWITCHED], len(_SWITCHED))
                while not caller.is_revoked and self._exchange(channel, context):
                    pass
            finally:
                caller.streams.remove(channel.stop_receiving)

    def _exchange(self, channel: Channel, context: Context) -> bool:
        """Answer one message. Its tensors are let go on return, before the wait for the next."""
        try:
            message, _ = channel.receive(self._pool.empty, self._pool.limit)
        except frames.Refused as refused:
            channel.send(*frames.encode({"error": to_problem(refused.error)}))
            channel.skip(refused.unread)
            return True
        except Malformed as error:
            # With no frame boundary to go on from, the connection is of no more use.
            channel.send(*frames.encode({"error": to_problem(error)}))
            return False
        self.busy.add(channel)
        try:
            if not self.closing:
                channel.send(*self._reply(context, message))
        finally:
            self.busy.remove(channel)
        return not self.closing

    def _reply(self, context: Context, message: Any) -> tuple[list[frames.Buffer], int]:
        try:
            return frames.encode(self._answer(context, message))
        except Exception as error:
            return frames.encode({"error": to_problem(as_error(error))})

    def _answer(self, context: Context, message: Any) -> Reply:
        text = message.pop("route", None) if isinstance(message, dict) else None
        if not isinstance(text, str):
            raise InvalidValue('A message is a map with a "route", such as "POST /v1/ops/add/run".')
        route, parameters = self._find(text[:_MAX_ROUTE_LENGTH])
        return route.answer(context, message, parameters)


class _Door(asyncio.Protocol):
    """Reads a connection's first request line, and hands it to the stream or to uvicorn."""

    streams: Streams

    def __init__(self, **for_uvicorn: Any) -> None:
        self._for_uvicorn = for_uvicorn
        self._received = b""

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport: Any = transport

    def data_received(self, data: bytes) -> None:
        self._received += data
        if _REQUEST_LINE.startswith(self._received[: len(_REQUEST_LINE)]):
            head, ended, rest = self._received.partition(b"\r\n\r\n")
            if not ended and len(head) < _MAX_HEAD_BYTES:
                return
            if ended and (caller := self.streams.caller_of(head)):
                self._upgrade(rest, caller)
                return
        # httptools drops the body of a request that offers HTTP/2, as Java's client always does.
        offers_h2c = b"\nupgrade: h2c" in self._received[:_MAX_HEAD_BYTES].lower()
        http = (H11Protocol if offers_h2c else HttpToolsProtocol)(**self._for_uvicorn)
        self._transport.set_protocol(http)
        http.connection_made(self._transport)
        http.data_received(self._received)

    def _upgrade(self, received: bytes, caller: Principal) -> None:
        # The event loop closes its own descriptor, and the connection lives on in this one.
        connection = socket.socket(fileno=os.dup(self._transport.get_extra_info("socket").fileno()))
        self._transport.abort()
        threading.Thread(
            target=self.streams.serve,
            args=(connection, received, caller),
            name="opyard-stream",
            daemon=True,
        ).start()
