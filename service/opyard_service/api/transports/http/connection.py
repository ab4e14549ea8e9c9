"""A connection, from its first byte until it closes or becomes a stream."""

import contextlib
import itertools
import os
import socket
import ssl
import time
from typing import cast

from opyard._core.errors import Error, Unavailable
from opyard._core.wire.channel import Channel, Wait
from opyard._core.wire.tls import Session, TlsSocket
from opyard_service.api.transports.bodies import Response
from opyard_service.api.transports.connections import SocketConnection
from opyard_service.api.transports.http.exchange import Endpoints, HttpExchange
from opyard_service.api.transports.http.framing import RequestBody
from opyard_service.api.transports.http.heads import Head, receive_head, reply_head
from opyard_service.api.transports.stream import Streams

_NO_HEAD = Head()
_LAST_CHUNK = b"0\r\n\r\n"
_WITHOUT_BODY = (101, 304)
_LINGER_SECONDS = 1.0


class HttpConnection(SocketConnection):
    transport_name = "http"

    def __init__(
        self,
        accepted: socket.socket,
        address: str,
        tls: ssl.SSLContext | None,
        endpoints: Endpoints,
        streams: Streams,
    ) -> None:
        self._endpoints, self._streams = endpoints, streams
        self._dispatcher = endpoints.dispatcher
        self._connections = connections = self._dispatcher.connections
        secured = tls and TlsSocket(accepted, Session.of(tls, server_side=True))
        channel = Channel(cast(socket.socket, secured or accepted))
        channel.count_sent_every(connections.tick)
        super().__init__(connections.new_id(), address, channel)
        self._socket, self._inode = accepted, os.fstat(accepted.fileno()).st_ino
        self._head = _NO_HEAD
        self._refusal: Unavailable | None = None
        self._awaits_head = True

    def turn_away(self, error: Unavailable) -> None:
        self._refusal = error
        if self._awaits_head:
            self.channel.stop_receiving()  # which wakes its thread, to tell it
        else:
            self.channel.hang_up()

    def serve(self) -> None:
        with self._socket, contextlib.suppress(OSError):
            try:
                while self._exchange():
                    pass
            finally:
                self._connections.remove(self)

    def _exchange(self) -> bool:
        """Answer one request, and say whether another may follow. Its tensors go on return."""
        channel, connections = self.channel, self._connections
        if (head := self._receive_head()) is None:
            return False
        # Set before the flags are read, and a stop sets those before it reads this.
        self.is_answering = True
        if connections.is_closed:
            return False
        body = RequestBody(channel, head)
        exchange = HttpExchange(self._endpoints, self, self._inode, head, body)
        response = self._dispatcher.dispatch(exchange)
        if response.status == 101:
            switched = reply_head(101, {**response.headers, "X-Request-Id": exchange.id})
            self._streams.serve(self, exchange.id, exchange.caller, switched)
            return False
        goes_on = head.keeps_alive and body.can_be_skipped and connections.has_room_for(self)
        self._send(response, head, exchange.id, goes_on=goes_on)
        self.is_answering = False
        # A refusal has gone out at once. Closing on the unread body would reset the connection,
        # and the caller might never see why, so the exchange ends only when the body has.
        if not body.skip_rest():
            self._linger()
            return False
        return goes_on and not (connections.is_draining or connections.is_closed)

    def _receive_head(self) -> Head | None:
        """None, if the peer has been told why there is none."""
        # Set before the refusal is read, and `turn_away` sets that before it reads this.
        self._awaits_head, error = True, None
        try:
            if not self._refusal:
                wait: Wait = "idle" if self.requests else "receiving"
                self._head = receive_head(self.channel, wait, self._head)
        except OSError:
            if not self._refusal:
                raise
        except Error as unparsed:
            error = unparsed.with_traceback(None)
        self._awaits_head = False
        self.requests += 1
        if (error := self._refusal or error) is None:
            return self._head
        body = RequestBody(self.channel, _NO_HEAD)
        exchange = HttpExchange(self._endpoints, self, self._inode, _NO_HEAD, body)
        self.channel.set_deadline(time.monotonic() + _LINGER_SECONDS)
        self._send(self._dispatcher.refuse(exchange, error), _NO_HEAD, exchange.id, goes_on=False)
        self._linger()
        return None

    def _send(self, response: Response, head: Head, id: str, *, goes_on: bool) -> None:
        status, headers, pieces, rest = response
        send, length = self.channel.send, sum(map(len, pieces))
        headers["X-Request-Id"] = id
        if not goes_on:
            headers["Connection"] = "close"
        if rest is None and status not in _WITHOUT_BODY:
            headers["Content-Length"] = str(length)
        if is_chunked := rest is not None and head.takes_chunks:
            headers["Transfer-Encoding"] = "chunked"
        start = reply_head(status, headers)
        if head.method == "HEAD":
            send([start], len(start))
        elif rest is None:
            send([start, *pieces], len(start) + length)
        else:
            send([start], len(start))
            for piece in filter(len, itertools.chain([b"".join(pieces)], rest)):
                chunk = [b"%x\r\n" % len(piece), piece, b"\r\n"] if is_chunked else [piece]
                send(chunk, sum(map(len, chunk)))
            if is_chunked:
                send([_LAST_CHUNK], len(_LAST_CHUNK))

    def _linger(self) -> None:
        """Read on for a moment, so that a peer which still sends gets its reply, and no reset."""
        self._socket.shutdown(socket.SHUT_WR)
        deadline = time.monotonic() + _LINGER_SECONDS
        self.channel.set_deadline(deadline)
        while time.monotonic() < deadline:
            self.channel.receive_some("receiving")
