"""What all views of a client share: its transport, its lease and its counters."""

import contextlib
import itertools
import os
import threading
import time
import weakref
from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple, TypeAlias

import httpx

from opyard._client import results
from opyard._client.backoff import Backoff
from opyard._client.call_queue import CallQueue
from opyard._client.lease import Lease
from opyard._client.recovery import Recovery
from opyard._client.transports import Dropped, Exchange, Http, Stream, Verify
from opyard._core.errors import (
    ArrayLost,
    Error,
    InvalidValue,
    LimitExceeded,
    Timeout,
    Unauthorized,
    Unavailable,
)
from opyard._core.sbp import CLUSTER

Transport: TypeAlias = Literal["auto", "stream", "http"]
Attempt: TypeAlias = Callable[..., Exchange]
"""Sends a request once. Its last argument is the deadline."""

DEFAULT_URL = "http://127.0.0.1:8470"
_HOUSEKEEPING_SECONDS = 5.0


class Traffic(NamedTuple):
    """Totals so far, for calls and queries. Renewing the lease is not counted."""

    round_trips: int
    """The times that the client has waited for the server."""
    bytes_sent: int
    bytes_received: int


class Connection:
    """Everything above this does no I/O, and so serves a client that blocks and one that awaits."""

    def __init__(
        self,
        url: str | None,
        *,
        token: str | None,
        timeout: float | None,
        transport: Transport,
        verify: Verify,
        retry_seconds: float,
    ) -> None:
        token = (token or os.environ.get("OPYARD_TOKEN", "")).strip() or None
        if transport not in ("auto", "stream", "http"):
            raise InvalidValue(f"transport is 'auto', 'stream' or 'http', not {transport!r}.")
        if token is not None and not (token.isascii() and token.isprintable()):
            raise InvalidValue("A token is printable ASCII.")
        if not (isinstance(retry_seconds, int | float) and retry_seconds >= 0):
            raise InvalidValue(f"retry_seconds is a number from 0 up, not {retry_seconds!r}.")
        address = _parsed(url or os.environ.get("OPYARD_URL") or DEFAULT_URL)
        self.url = str(address).rstrip("/")
        self._retry_seconds = retry_seconds
        self._counting = threading.Lock()
        self._round_trips = self._sent = self._received = 0
        self._request_ids = itertools.count()
        self._closed = False
        self.recovery = Recovery()
        self.on_close = contextlib.ExitStack()
        self._http, stream = self._transports(address, token, verify)
        self._transport: Http | Stream = self._http
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(self._http.close)
            server = self.query("/v1/server", timeout=timeout)
            if "lease_seconds" not in server.get("limits", ()):
                raise Unavailable(f"{self.url} answers, but not as an opyard server does.")
            if transport != "http":
                # The server has just answered, so it is only the stream that is refused.
                tolerated = (Unavailable, Unauthorized, LimitExceeded) * (transport == "auto")
                with contextlib.suppress(*tolerated):
                    self._transport = self._answer(stream.open, (), timeout)
            on_failure.pop_all()
        self.devices: tuple[str, ...] = tuple(each["name"] for each in server["devices"])
        self.devices += (CLUSTER,) * bool(server.get("cluster"))
        self.default_device: str = server["default_device"]
        self.lease = Lease(server["limits"]["lease_seconds"], self._renew)
        self.queue = CallQueue(self._send_batch, self.lease, self._request_ids, timeout)
        _CONNECTIONS.add(self)

    def _transports(self, url: httpx.URL, token: str | None, verify: Verify) -> tuple[Http, Stream]:
        http = Http(url, token, verify)
        return http, Stream(http)

    def _sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    @property
    def _renewals(self) -> Http | Stream:
        """What the lease's thread sends by."""
        return self._transport

    @property
    def transport(self) -> Transport:
        return "stream" if isinstance(self._transport, Stream) else "http"

    @property
    def traffic(self) -> Traffic:
        with self._counting:
            return Traffic(self._round_trips + self.queue.waits, self._sent, self._received)

    def request(
        self,
        route: str,
        body: dict[str, Any],
        timeout: float | None,
        *,
        keeps: bool = False,
        recovers: bool = True,
        names_arrays: bool = True,
    ) -> Any:
        """Send `body` to a route such as "POST /v1/tensors". `keeps` says that arrays result.

        With `recovers`, lost handles of stored arrays are got again, and it is sent once more.
        """
        lease, queue = self.lease, self.queue
        if queue.calls or queue.failures:
            (queue.flush if names_arrays else queue.flush_own)(timeout)
        if keeps:
            lease.use()
            # The id lets the server answer a repeat without making the arrays twice.
            body["lease"], body["request_id"] = lease.id, next(self._request_ids)
        if lease.collected and route.startswith("POST"):
            body["free"] = queue.free_now(lease.take_collected())
        try:
            return self._answer(self._transport.exchange, (route, body), timeout)
        except BaseException as error:
            lease.collected.extend(body.get("free", ()))
            is_lost = recovers and isinstance(error, ArrayLost)
            if not (is_lost and (renewed := self.recovery.renewed(route, body))):
                raise
        return self.request(*renewed, timeout, keeps=keeps, recovers=False)

    def _send_batch(self, body: dict[str, Any], timeout: float | None) -> Any:
        return self._answer(self._transport.exchange, ("POST /v1/calls", body), timeout, waits=0)

    def query(
        self, path: str, *, timeout: float | None, etag: str | None = None, **params: str | None
    ) -> Any:
        given = {name: value for name, value in params.items() if value is not None}
        return self._answer(self._http.query, (path, given, etag), timeout)

    def _answer(
        self, exchange: Attempt, request: tuple[Any, ...], timeout: float | None, waits: int = 1
    ) -> Any:
        """The reply, after as many attempts as a busy server asks for and there is time for."""
        deadline = None if timeout is None else time.monotonic() + timeout
        backoff: Backoff | None = None
        while True:
            try:
                reply, sent, received = self._attempt(exchange, request, timeout, deadline)
                with self._counting:
                    self._round_trips += waits
                    self._sent += sent
                    self._received += received
                if isinstance(reply, Error):
                    raise reply
                return reply
            except Error as error:
                reply = None  # or the error's traceback would keep the caller's arrays in a cycle
                backoff = backoff or Backoff(self._retry_seconds, deadline)
                if (pause := backoff.after(error)) is None:
                    raise
            self._sleep(pause)

    def _attempt(
        self,
        exchange: Attempt,
        request: tuple[Any, ...],
        timeout: float | None,
        deadline: float | None,
    ) -> Exchange:
        if self._closed:
            raise Unavailable("This client is closed.")
        try:
            try:
                return exchange(*request, deadline)
            except Dropped:
                return exchange(*request, deadline)
        except RuntimeError:
            # httpx's word for it, when another thread closes the client during an exchange.
            if self._closed:
                raise Unavailable("This client is closed.") from None
            raise
        except OSError as error:
            if deadline and isinstance(error, TimeoutError) and error.errno is None:
                raise Timeout(f"{self.url} did not answer within {timeout:g} s.") from None
            raise Unavailable(
                f"Cannot reach an opyard server at {self.url}: {error}. "
                "Start one with `opyard serve`, or check the URL."
            ) from None
        finally:
            if self._closed:  # meanwhile, so the connection that this had is still open
                self._transport.close()

    def _on_lease(self, transport: Http | Stream, method: str, body: Mapping[str, Any]) -> None:
        """Raises only what a later attempt may get past."""
        request = (f"{method} /v1/leases/{self.lease.id}", body)
        deadline = time.monotonic() + _HOUSEKEEPING_SECONDS
        try:
            reply, _, _ = self._attempt(
                transport.exchange, request, _HOUSEKEEPING_SECONDS, deadline
            )
        except Unavailable as error:
            if error.retry_after is None or not isinstance(transport, Stream):
                raise
            # A server with no room for another stream still takes this over HTTP.
            self._on_lease(self._http, method, body)
            return
        if isinstance(reply, Error) and reply.retry_after is not None:
            raise reply

    def _renew(self, collected: list[str]) -> None:
        collected = self.queue.free_now(collected)
        try:
            self._on_lease(self._renewals, "POST", {"free": collected})
        except Error:
            self.lease.collected.extend(collected)
            raise

    def close(self) -> None:
        with self.on_close:
            try:
                self.queue.close()
            finally:
                self._disconnect()

    def _disconnect(self) -> None:
        self.lease.ended.set()
        try:
            if self.lease.in_use:
                # If the server is out of reach, the lease runs out by itself.
                with contextlib.suppress(Error):
                    self._on_lease(self._transport, "DELETE", {})
        finally:
            self._closed = True
            self._transport.close()
            self._http.close()
            results.release()

    def leave_to_parent(self) -> None:
        """In a forked child: the sockets, the lease and a local server stay the parent's."""
        self._counting, self.on_close = threading.Lock(), contextlib.ExitStack()
        self.lease = Lease(self.lease.seconds, self._renew)
        self.queue = self.queue.for_child(self.lease)
        if not self._closed:
            self._transport.forget_sockets()


_CONNECTIONS: weakref.WeakSet[Connection] = weakref.WeakSet()


def _before_fork() -> None:
    for connection in list(_CONNECTIONS):
        connection.queue.before_fork()


def _after_fork() -> None:
    for connection in _CONNECTIONS:
        connection.leave_to_parent()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_child=_after_fork)


def _parsed(url: str) -> httpx.URL:
    try:
        parsed = httpx.URL(url.strip() if "://" in url else f"http://{url.strip()}")
    except httpx.InvalidURL as error:
        raise InvalidValue(f"{url!r} is not a URL: {error}") from None
    if parsed.scheme not in ("http", "https") or not parsed.host:
        raise InvalidValue(f"{url!r} is not a URL like http://127.0.0.1:8470.")
    return parsed
