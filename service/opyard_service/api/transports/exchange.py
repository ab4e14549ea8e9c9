"""One HTTP request from end to end: its id, its line in the log, and its connection's state."""

import asyncio
import time

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from opyard_service.api.transports.access_log import AccessLog, Entry, offered_id
from opyard_service.api.transports.http_connection import HttpConnection


def watched(app: ASGIApp, access_log: AccessLog) -> ASGIApp:
    """`app`, with each request's `Entry` as `scope["entry"]`."""

    async def serve(scope: Scope, receive: Receive, send: Send) -> None:
        connection: HttpConnection = scope["state"]["connection"]
        headers = Headers(scope=scope)
        connection.requests += 1
        connection.open_requests += 1
        connection.undelivered = 0
        entry = Entry(offered_id(headers) or connection.request_id, connection, time.monotonic())
        scope["entry"] = entry
        exchange = _Exchange(connection, entry, headers, receive, send)
        try:
            await app(scope, exchange.receive, exchange.send)
        except asyncio.CancelledError:
            return  # only the server's exit does this, once it has hung up
        finally:
            connection.open_requests -= 1
            access_log.record(entry)

    return serve


class _Exchange:
    def __init__(
        self,
        connection: HttpConnection,
        entry: Entry,
        headers: Headers,
        receive: Receive,
        send: Send,
    ) -> None:
        self._connection, self._entry, self._receive, self._send = connection, entry, receive, send
        has_body = "transfer-encoding" in headers or headers.get("content-length", "0") != "0"
        self._expects_body = connection.expects_body = has_body

    async def receive(self) -> Message:
        message = await self._receive()
        self._connection.undelivered = 0
        if self._expects_body and not message.get("more_body"):
            self._expects_body = self._connection.expects_body = False
        return message

    async def send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self._entry.status = message["status"]
            headers = [*message["headers"], (b"x-request-id", self._entry.id.encode())]
            await self._send({**message, "headers": headers})
            return
        if self._expects_body and not message.get("more_body"):
            # A refusal goes out at once. Closing on the unread body would reset the connection, and
            # the caller might never see why, so the exchange ends only when the body has.
            await self._send({**message, "more_body": True})
            while self._expects_body:
                await self.receive()
            await self._send({"type": "http.response.body"})
        else:
            await self._send(message)
        self._connection.sent += len(message.get("body", b""))
