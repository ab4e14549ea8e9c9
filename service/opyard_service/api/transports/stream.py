"""The stream: after an HTTP upgrade, a connection's thread goes on to serve frames."""

import itertools
from collections.abc import Mapping
from typing import Any, TypeAlias

from opyard._core.dtypes import NDArray
from opyard._core.errors import Error, InvalidValue, Malformed
from opyard._core.limits import LIMITS
from opyard._core.wire import frames
from opyard_service.api.access import Access
from opyard_service.api.dispatch import Dispatcher, Exchange
from opyard_service.api.routing import Context, Found, Routes, frame_of
from opyard_service.api.transports.connections import SocketConnection
from opyard_service.api.transports.prepared_calls import Key, PreparedCall, PreparedCalls
from opyard_service.devices.memory.pool import Reservation
from opyard_service.publishing.principals import Principal

Frame: TypeAlias = tuple[list[frames.Piece], int]

_MAX_ROUTE_LENGTH = 1024


class _Stream(SocketConnection):
    transport_name = "stream"

    def __init__(self, id: str, upgraded: SocketConnection, caller: Principal) -> None:
        super().__init__(id, upgraded.address, upgraded.channel)
        self.caller = caller
        self.is_ended = False

    def end(self) -> None:
        """From any thread. A reply that is being made is still sent, and is the last."""
        self.is_ended = True
        self.channel.stop_receiving()


class _FrameExchange(Exchange[Frame]):
    connection: _Stream
    key: Key
    message: Any
    """As it was parsed, or else its prepared call."""
    tensors: list[NDArray]

    def __init__(self, stream: _Stream, streams: "Streams") -> None:
        self.connection, self._streams = stream, streams

    def authenticate(self, access: Access) -> Principal:
        """The upgrade was checked, and a stream is ended when its token no longer holds."""
        return self.connection.caller

    def find_route(self) -> Found:
        if type(message := self.message) is PreparedCall:
            return message.found
        text = message.pop("route", None) if isinstance(message, dict) else None
        if not isinstance(text, str):
            raise InvalidValue('A message is a map with a "route", such as "POST /v1/ops/add/run".')
        self._found = self._streams.find(text[:_MAX_ROUTE_LENGTH])
        return self._found

    def answer(self, context: Context) -> Frame:
        message, tensors = self.message, self.tensors
        if type(message) is PreparedCall:
            outcome = message.answer(context, tensors)
        else:
            calls = self._streams.prepared_calls
            outcome = calls.run(context, self._found, message, self.key, tensors)
        return frame_of(outcome)

    def refuse(self, problem: Mapping[str, Any]) -> Frame:
        return frames.encode({"error": problem})


class Streams:
    def __init__(self, dispatcher: Dispatcher, routes: Routes) -> None:
        self.prepared_calls, self.find = PreparedCalls(), routes.finder()
        self._dispatcher, self._connections = dispatcher, dispatcher.connections
        self._pool, self._registry = dispatcher.engine.host_pool, dispatcher.engine.registry

    def serve(self, upgraded: SocketConnection, id: str, caller: Principal, reply: bytes) -> None:
        """The stream takes the place of `upgraded`, sends the `reply` to its upgrade, and lasts
        until this returns."""
        stream, grant = _Stream(id, upgraded, caller), caller.grant
        self._connections.replace(upgraded, stream)
        grant.streams.add(stream.end)
        try:
            with Reservation(self._pool) as room:  # for a message's header, if that is long
                stream.channel.send([reply], len(reply))
                while not (stream.is_ended or grant.revocation) and self._exchange(stream, room):
                    if room.nbytes:
                        room.shrink(room.nbytes)
        finally:
            self._connections.remove(stream)
            grant.streams.remove(stream.end)

    def _exchange(self, stream: _Stream, room: Reservation[Any]) -> bool:
        """Answer one message. Its tensors are let go on return, before the wait for the next."""
        channel, connections = stream.channel, self._connections
        stream.requests += 1
        exchange = _FrameExchange(stream, self)
        try:
            self._receive(exchange, room)
        except frames.Refused as refused:
            channel.send(*self._dispatcher.refuse(exchange, refused.error))
            channel.skip(refused.unread)
            return not connections.is_draining
        except Malformed as error:
            # With no frame boundary to go on from, the connection is of no more use.
            channel.send(*self._dispatcher.refuse(exchange, error))
            return False
        # Set before the flags are read, and a stop sets those before it reads this.
        stream.is_answering = True
        if connections.is_closed:
            return False
        channel.send(*self._dispatcher.dispatch(exchange))
        stream.is_answering = False
        return not (connections.is_draining or connections.is_closed)

    def _receive(self, exchange: _FrameExchange, room: Reservation[Any]) -> None:
        channel, pool = exchange.connection.channel, self._pool
        header, payload = channel.receive_header(pool.limit, room.grow)
        reads = exchange.connection.caller.owner.reads
        exchange.key = key = (header, payload, self._registry.snapshot.generation, reads)
        if message := self.prepared_calls.get(key):
            try:
                tensors = list(itertools.starmap(pool.empty, message.layout))
            except Error as error:
                raise frames.Refused(error, payload) from None
        else:
            message, tensors = frames.parse(header, payload, pool.empty, LIMITS, room.grow)
        channel.receive_into(tensors)
        exchange.message, exchange.tensors = message, tensors
