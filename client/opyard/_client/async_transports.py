"""The connection of an `AsyncClient`: the same transports, whose waiting is the event loop's."""

import asyncio
import contextlib
import time
from collections.abc import (
    AsyncIterator,
    Callable,
    Iterable,
    Iterator,
    Mapping,
)
from typing import Any

import httpx

from opyard._client.awaiting import wait
from opyard._client.connection import Connection
from opyard._client.loop_socket import LoopSocket
from opyard._client.transports import (
    Exchange,
    Http,
    Stream,
    Upgraded,
    Verify,
    channel_over,
    tls_context,
)
from opyard._core.errors import InvalidValue
from opyard._core.wire.channel import SOCKET_OPTIONS, Channel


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

    def within(self, exchange: Callable[..., Exchange], *request: Any) -> Exchange:
        """Make an exchange once there is a place. Its last argument is the deadline."""
        wait(self._take, request[-1])
        try:
            return exchange(*request)
        finally:
            self._free.release()

    async def _take(self, deadline: float | None) -> None:
        self._loop = self._loop or asyncio.get_running_loop()
        if self._loop is not asyncio.get_running_loop():
            raise InvalidValue("An AsyncClient belongs to the event loop that connected it.")
        if not self._free.locked():
            await self._free.acquire()
            return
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
        return self.places.within(super().exchange, route, body, deadline)

    def query(
        self, path: str, params: Mapping[str, str], etag: str | None, deadline: float | None
    ) -> Exchange:
        return self.places.within(super().query, path, params, etag, deadline)

    def upgrade(self, deadline: float | None) -> Channel:
        connected, session = wait(self._upgraded_in_a_thread, deadline)
        return channel_over(wait(LoopSocket.over, connected), session)

    async def _upgraded_in_a_thread(self, deadline: float | None) -> Upgraded:
        """httpx's asynchronous client shuts a socket down as it lets go of it."""
        upgrading = asyncio.get_running_loop().run_in_executor(None, self._upgraded, deadline)
        try:
            async with _before(deadline):
                return await asyncio.shield(upgrading)
        except BaseException:
            upgrading.add_done_callback(_close_unwanted)
            raise


def _close_unwanted(upgrading: asyncio.Future[Upgraded]) -> None:
    if upgrading.exception() is None:
        upgrading.result()[0].close()


class _Stream(Stream):
    _http: _Http

    def exchange(self, route: str, body: Mapping[str, Any], deadline: float | None) -> Exchange:
        return self._http.places.within(super().exchange, route, body, deadline)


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
