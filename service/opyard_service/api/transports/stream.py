"""The stream: after an HTTP upgrade, a thread of its own serves a connection's frames."""

import contextlib
import itertools
import socket
import threading
import time
from collections.abc import Mapping
from typing import Any

from opyard._core.dtypes import NDArray
from opyard._core.errors import Error, InvalidValue, Malformed
from opyard._core.limits import LIMITS
from opyard._core.wire import frames
from opyard._core.wire.channel import Channel, Wait
from opyard._core.wire.unpacking import Reserve
from opyard_service.api.access import Access
from opyard_service.api.routing import Context, Found, Outcome, Prepared, Routes
from opyard_service.api.transports.access_log import AccessLog, Entry, offered_id
from opyard_service.api.transports.connections import Connection, Connections
from opyard_service.api.transports.prepared_calls import Key, PreparedCall, PreparedCalls
from opyard_service.devices.memory.pool import Reservation
from opyard_service.publishing.catalog import Catalog
from opyard_service.publishing.principals import Principal

_MAX_ROUTE_LENGTH = 1024
_SWITCHED = (
    "HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\n"
    f"Upgrade: {frames.UPGRADE}\r\nX-Request-Id: {{id}}\r\n\r\n"
)


class _Stream(Connection):
    transport_name = "stream"

    def __init__(self, id: str, address: str, channel: Channel, context: Context) -> None:
        super().__init__(id, address)
        self.channel, self.context = channel, context
        self.is_answering = self.is_ended = False
        self.room = Reservation(context.engine.host_pool)
        """For the present message's header, if that is long."""

    def end(self) -> None:
        """From any thread. A reply that is being made is still sent, and is the last."""
        self.is_ended = True
        self.channel.stop_receiving()

    def traffic(self) -> tuple[int, int]:
        return self.channel.received, self.channel.sent

    def waiting(self) -> Wait | None:
        return self.channel.waiting

    def finish(self) -> bool:
        return self.is_answering

    def drop(self) -> None:
        if self.channel.waiting == "idle":
            self.channel.stop_receiving()  # a message that comes just now still gets its reply
        else:
            self.channel.hang_up()

    def has_left(self) -> bool:
        return self.channel.peer_left()


class Streams:
    def __init__(
        self,
        catalog: Catalog,
        routes: Routes,
        access: Access,
        connections: Connections,
        access_log: AccessLog,
    ) -> None:
        self._catalog = catalog
        self._pool = catalog.engine.host_pool
        self._registry = catalog.engine.registry
        self._prepared_calls = PreparedCalls()
        self._find = routes.finder()
        self._access = access
        self._connections = connections
        self._access_log = access_log

    def caller_of(self, headers: Mapping[str, str], socket_inode: int) -> Principal | None:
        """None, if this is no upgrade that may be made."""
        try:
            caller = self._access.check(headers, socket_inode)
        except Error:
            return None
        return caller if headers.get("upgrade", "").lower() == frames.UPGRADE else None

    def take_over(
        self,
        replaced: Connection,
        connection: socket.socket,
        received: bytes,
        caller: Principal,
        headers: Mapping[str, str],
    ) -> None:
        """The stream takes the connection, and the place of `replaced` among those open."""
        with contextlib.ExitStack() as on_failure:
            on_failure.enter_context(connection)
            channel, catalog = Channel(connection, received), self._catalog
            channel.count_sent_every(self._connections.tick)
            context = Context(catalog.engine, catalog, caller, channel.peer_left, self._access)
            stream = _Stream(offered_id(headers) or replaced.id, replaced.address, channel, context)
            self._connections.replace(replaced, stream)
            on_failure.callback(self._connections.remove, stream)
            arguments = (stream, connection)
            threading.Thread(None, self._serve, "opyard-stream", arguments, daemon=True).start()
            on_failure.pop_all()

    def _serve(self, stream: _Stream, connection: socket.socket) -> None:
        channel, grant = stream.channel, stream.context.caller.grant
        with connection, stream.room as room, contextlib.suppress(OSError):
            grant.streams.add(stream.end)
            try:
                switched = _SWITCHED.format(id=stream.id).encode()
                channel.send([switched], len(switched))
                while not (stream.is_ended or grant.revocation) and self._exchange(stream):
                    if room.nbytes:
                        room.shrink(room.nbytes)
            finally:
                self._connections.remove(stream)
                grant.streams.remove(stream.end)

    def _exchange(self, stream: _Stream) -> bool:
        """Answer one message. Its tensors are let go on return, before the wait for the next."""
        channel, connections = stream.channel, self._connections
        stream.requests += 1
        try:
            key, message, tensors = self._receive(channel, stream.room.grow)
        except frames.Refused as refused:
            channel.send(*self._failure(_entry(stream), refused.error))
            channel.skip(refused.unread)
            return not connections.is_draining
        except Malformed as error:
            # With no frame boundary to go on from, the connection is of no more use.
            channel.send(*self._failure(_entry(stream), error))
            return False
        # Set before the flags are read, and a stop sets those before it reads this.
        stream.is_answering = True
        if connections.is_closed:
            return False
        channel.send(*self._reply(stream, key, message, tensors))
        stream.is_answering = False
        return not (connections.is_draining or connections.is_closed)

    def _receive(self, channel: Channel, reserve: Reserve) -> tuple[Key, Any, list[NDArray]]:
        """The next frame's key, its message or else its prepared call, and its tensors."""
        pool = self._pool
        header, payload = channel.receive_header(pool.limit, reserve)
        key = (header, payload, self._registry.snapshot.generation)
        if message := self._prepared_calls.get(key):
            try:
                tensors = list(itertools.starmap(pool.empty, message.layout))
            except Error as error:
                raise frames.Refused(error, payload) from None
        else:
            message, tensors = frames.parse(header, payload, pool.empty, LIMITS, reserve)
        channel.receive_into(tensors)
        return key, message, tensors

    def _reply(
        self, stream: _Stream, key: Key, message: Any, tensors: list[NDArray]
    ) -> tuple[list[frames.Piece], int]:
        """A call that succeeds makes no `Entry` and reads no clock, unless it is to be logged."""
        started = time.monotonic() if self._access_log.logs_every_request else None
        context, found, calls, outline = stream.context, None, self._prepared_calls, None
        try:
            if type(message) is dict and (outline := calls.outline(key, message, tensors)):
                message = calls.alike(key, outline, tensors) or message
            is_known = type(message) is PreparedCall
            route, parameters = found = message.found if is_known else self._route_of(message)
            if self._connections.is_draining:
                self._connections.require_room_for(stream)
            outcome: Outcome
            if is_known:
                context.caller.require(route.scopes)
                outcome = message.answer(context, tensors)
            elif isinstance(begun := route.begin(context, message, parameters), Prepared):
                calls.offer(key, outline, message, tensors, found, begun)
                outcome = begun.answer(context, begun.arrays)
            else:
                outcome = begun
            if isinstance(outcome, tuple):
                template, results = outcome
                reply: tuple[list[frames.Piece], int] = template.encode(results)
            else:
                reply = frames.encode(outcome)
        except Exception as error:
            return self._failure(_entry(stream, started, found), error)
        if started:
            self._access_log.record(_entry(stream, started, found))
        return reply

    def _route_of(self, message: Any) -> Found:
        text = message.pop("route", None) if isinstance(message, dict) else None
        if not isinstance(text, str):
            raise InvalidValue('A message is a map with a "route", such as "POST /v1/ops/add/run".')
        return self._find(text[:_MAX_ROUTE_LENGTH])

    def _failure(self, entry: Entry, error: Exception) -> tuple[list[frames.Piece], int]:
        problem = entry.fail(error)
        self._access_log.record(entry)
        return frames.encode({"error": problem})


def _entry(stream: _Stream, started: float | None = None, found: Found | None = None) -> Entry:
    return Entry(stream.request_id, stream, started, stream.context.caller, *(found or ()))
