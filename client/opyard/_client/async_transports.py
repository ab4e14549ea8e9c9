"""The connection of an `AsyncClient`: the same transports, whose waiting is the event loop's."""

import asyncio
import contextlib
import socket
import time
from collections.abc import (
    AsyncIterator,
    Awaitable,
    Callable,
    Iterable,
    Iterator,
    Mapping,
    Sequence,
)
from typing import Any, cast

import httpx

from opyard._client.awaiting import wait
from opyard._client.connection import Connection
from opyard._client.progress import LONG_BYTES, MeteredSocket
from opyard._client.transports import Exchange, Http, Stream, Verify, tls_context
from opyard._core.errors import InvalidValue
from opyard._core.wire.channel import SOCKET_OPTIONS, Channel, head_of, sender_of
from opyard._core.wire.frames import Piece

_TURN_BYTES = LONG_BYTES // 16


class AsyncConnection(Connection):
    def __init__(self, url: str | None, *, max_in_flight: int, **options: Any) -> None:
        if type(max_in_flight) is not int or max_in_flight < 1:
            raise InvalidValue(f"max_in_flight is a positive integer, not {max_in_flight!r}.")
        self._places = _Places(max_in_flight)
        super().__init__(url, **options)

    def _transports(self, url: httpx.URL, token: str | None, verify: Verify) -> tuple[Http, Stream]:
        def made() -> _Http:
            context = tls_context(url, verify)
            self._blocking = Http(url, token, context)
            return _Http(url, token, context, self._places)

        http = wait(asyncio.to_thread, made)  # which reads certificates and imports modules
        return http, _Stream(http)

    def _sleep(self, seconds: float) -> None:
        wait(asyncio.sleep, seconds)

    @property
    def _renewals(self) -> Http:
        """So neither a busy loop nor a line of calls can let the lease run out."""
        return self._blocking

    def close(self) -> None:
        with contextlib.closing(self._blocking):
            super().close()

    def leave_to_parent(self) -> None:
        super().leave_to_parent()
        self._places.reset()
        self._blocking.forget_sockets()


class _Places:
    """A call in flight takes a connection, and a thousand tasks must not open a thousand."""

    def __init__(self, count: int) -> None:
        self.count = count
        self.reset()

    def reset(self) -> None:
        self._free = asyncio.Semaphore(self.count)
        self._loop: asyncio.AbstractEventLoop | None = None

    @contextlib.contextmanager
    def taken(self, deadline: float | None) -> Iterator[None]:
        wait(self._take, deadline)
        try:
            yield
        finally:
            self._free.release()

    async def _take(self, deadline: float | None) -> None:
        self._loop = self._loop or asyncio.get_running_loop()
        if self._loop is not asyncio.get_running_loop():
            raise InvalidValue("An AsyncClient belongs to the event loop that connected it.")
        async with _before(deadline):
            await self._free.acquire()


def _before(deadline: float | None) -> asyncio.Timeout:
    return asyncio.timeout(None if deadline is None else deadline - time.monotonic())


class _Http(Http):
    def __init__(self, url: httpx.URL, token: str | None, verify: Verify, places: _Places) -> None:
        self.places = places
        super().__init__(url, token, verify)

    def _open_for_calls(self) -> httpx.Client:
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=None)
        direct = httpx.AsyncHTTPTransport(
            verify=self._verify, limits=limits, socket_options=SOCKET_OPTIONS
        )
        client = httpx.AsyncClient(
            verify=self._verify, limits=limits, transport=None if self._by_proxy else direct
        )
        return httpx.Client(base_url=self._url, headers=self._headers, transport=_Relay(client))

    def exchange(self, route: str, body: Mapping[str, Any], deadline: float | None) -> Exchange:
        with self.places.taken(deadline):
            return super().exchange(route, body, deadline)

    def query(
        self, path: str, params: Mapping[str, str], etag: str | None, deadline: float | None
    ) -> Exchange:
        with self.places.taken(deadline):
            return super().query(path, params, etag, deadline)

    def upgrade(self, deadline: float | None) -> Channel:
        connected = _Socket(wait(self._upgraded_in_a_thread, deadline))
        return Channel(cast(socket.socket, connected))

    async def _upgraded_in_a_thread(self, deadline: float | None) -> socket.socket:
        """httpx's asynchronous client shuts a socket down as it lets go of it."""
        upgrading = asyncio.get_running_loop().run_in_executor(None, self._upgraded, deadline)
        try:
            async with _before(deadline):
                return await asyncio.shield(upgrading)
        except BaseException:
            upgrading.add_done_callback(_close_unwanted)
            raise


def _close_unwanted(upgrading: asyncio.Future[socket.socket]) -> None:
    if upgrading.exception() is None:
        upgrading.result().close()


class _Stream(Stream):
    _http: _Http

    def exchange(self, route: str, body: Mapping[str, Any], deadline: float | None) -> Exchange:
        with self._http.places.taken(deadline):
            return super().exchange(route, body, deadline)


class _Socket:
    """To a channel, it acts as a blocking socket with a timeout does.

    It waits by the loop's `sock_` methods, since the loop of Windows cannot watch a descriptor.
    """

    def __init__(self, connected: socket.socket) -> None:
        self._socket = held = MeteredSocket(connected)
        held.setblocking(False)
        self.setsockopt, self.shutdown, self.close = held.setsockopt, held.shutdown, held.close
        self._send_some = sender_of(held)
        self._loop = asyncio.get_running_loop()
        self._timeout: float | None = None
        self._moved = 0

    def settimeout(self, value: float | None) -> None:
        self._timeout = value

    def sendmsg(self, buffers: Sequence[Piece]) -> int:
        try:
            return self._sharing_the_loop(self._send_some(buffers))
        except BlockingIOError:
            wait(self._in_time, self._loop.sock_sendall, head := head_of(buffers))
            return len(head)

    def recv(self, most: int) -> bytes:
        data: bytes = wait(self._in_time, self._loop.sock_recv, most)
        return data

    def recv_into(self, buffer: memoryview) -> int:
        return self._sharing_the_loop(wait(self._in_time, self._loop.sock_recv_into, buffer))

    def _sharing_the_loop(self, count: int) -> int:
        """A fast peer would otherwise keep the loop for a whole tensor."""
        self._moved += count
        if self._moved >= _TURN_BYTES:
            self._moved = 0
            wait(asyncio.sleep, 0)
        return count

    async def _in_time(
        self, move: Callable[[socket.socket, Any], Awaitable[Any]], what: Any
    ) -> Any:
        async with asyncio.timeout(self._timeout):
            return await move(self._socket, what)


class _Relay(httpx.BaseTransport):
    """Has an asynchronous client carry the requests of a blocking one."""

    def __init__(self, client: httpx.AsyncClient) -> None:
        self._client = client

    def handle_request(self, request: httpx.Request) -> httpx.Response:
        assert isinstance(request.stream, httpx.SyncByteStream)
        request.stream = _Sent(request.stream)
        response = wait(self._client.send, request, stream=True)
        return httpx.Response(
            response.status_code,
            headers=response.headers,
            stream=_Received(response),
            extensions=response.extensions,
        )

    def close(self) -> None:
        wait(self._client.aclose)


class _Sent(httpx.AsyncByteStream):
    def __init__(self, pieces: Iterable[bytes]) -> None:
        self._pieces = pieces

    async def __aiter__(self) -> AsyncIterator[bytes]:
        for piece in self._pieces:
            yield piece


class _Received(httpx.SyncByteStream):
    def __init__(self, response: httpx.Response) -> None:
        self._response = response

    def __iter__(self) -> Iterator[bytes]:
        pieces = self._response.aiter_raw()
        while (piece := wait(_next, pieces)) is not None:
            yield piece

    def close(self) -> None:
        wait(self._response.aclose)


async def _next(pieces: AsyncIterator[bytes]) -> bytes | None:
    return await anext(pieces, None)
