"""The two ways to carry a message to a route: the stream, and plain HTTP."""

import contextlib
import email.utils
import itertools
import os
import socket
import ssl
import time
import urllib.request
from collections.abc import Iterator, Mapping
from typing import Any, NoReturn, TypeAlias, cast

import httpx

from opyard._client import results
from opyard._client.backoff import REFUSALS
from opyard._client.progress import LONG_BYTES, MeteredSocket, is_watched, measured
from opyard._core.errors import (
    Error,
    InvalidValue,
    LimitExceeded,
    Unauthorized,
    Unavailable,
    from_problem,
)
from opyard._core.wire import frames
from opyard._core.wire.addresses import is_loopback
from opyard._core.wire.channel import SOCKET_OPTIONS, Channel
from opyard._core.wire.chunked import Assembler, chunks
from opyard._core.wire.tls import Session, TlsSocket

CONNECT_SECONDS = 10.0
_PIECE = 2**19
_TLS_PROXY = "The stream does not run through a proxy whose own URL is https. Use transport='http'."
_FOREIGN: dict[int, type[Error]] = {
    401: Unauthorized,
    403: Unauthorized,
    413: LimitExceeded,
    429: LimitExceeded,
}
"""For an answer that is no problem document, and so comes from something on the way."""

Verify: TypeAlias = bool | str | os.PathLike[str] | ssl.SSLContext
Upgraded: TypeAlias = tuple[socket.socket, Session | None]
"""A connection that now carries the stream, and its TLS if it has any."""
Exchange: TypeAlias = tuple[Any, int, int]
"""The answer, or the `Error` that the server gave instead, and the bytes sent and received."""


class Dropped(ConnectionError):
    """A connection that had been idle was closed, so a fresh one may well work."""


class Http:
    """Raises `OSError` for a lost connection, and `TimeoutError` once a deadline has passed."""

    def __init__(self, url: httpx.URL, token: str | None, verify: Verify) -> None:
        self._verify = tls_context(url, verify)
        self._url = url
        self._headers = {"Authorization": f"Bearer {token}"} if token else {}
        self._by_proxy = _goes_by_proxy(url)
        self.forget_sockets()

    def forget_sockets(self) -> None:
        """Use new connections from here on, and say nothing on the old ones."""
        self._client = self._open_for_calls()
        self._upgrades = self._open(cast(ssl.SSLContext, _TlsForStreams(self._verify)), keep=0)

    def _open_for_calls(self) -> httpx.Client:
        return self._open(self._verify, keep=32)

    def _open(self, verify: ssl.SSLContext, *, keep: int) -> httpx.Client:
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=keep)
        direct = httpx.HTTPTransport(verify=verify, limits=limits, socket_options=SOCKET_OPTIONS)
        return httpx.Client(
            base_url=self._url,
            headers=self._headers,
            verify=verify,
            limits=limits,
            transport=None if self._by_proxy else direct,
        )

    def exchange(self, route: str, body: Mapping[str, Any], deadline: float | None) -> Exchange:
        method, path = route.split(" ")
        headers = {"Accept": frames.MEDIA_TYPE}
        buffers, sent = frames.encode(body) if method in ("POST", "PUT") else ([], 0)
        if sent:
            headers |= {"Content-Type": frames.MEDIA_TYPE, "Content-Length": str(sent)}
        with _translated(), contextlib.ExitStack() as responding:
            with measured("sending", sent) as meter:
                content = _until(deadline, meter.counting(chunks(buffers))) if sent else None
                response = responding.enter_context(
                    self._client.stream(
                        method, path, headers=headers, content=content, timeout=_timeout(deadline)
                    )
                )
            if _media_type(response) != frames.MEDIA_TYPE:
                return _error_in(response), sent, len(response.content)
            reply = _assembled(_until(deadline, response.iter_bytes()))
            return reply, sent, response.num_bytes_downloaded

    def query(
        self, path: str, params: Mapping[str, str], etag: str | None, deadline: float | None
    ) -> Exchange:
        """GET a JSON document, with its ETag under "etag". None means that it has not changed."""
        headers = {"Accept": "application/json", **({"If-None-Match": etag} if etag else {})}
        with _translated():
            response = self._client.get(
                path, params=params, headers=headers, timeout=_timeout(deadline)
            )
        reply: Any = None
        if response.is_success and (document := _document(response, "application/json")):
            reply = {**document, "etag": response.headers.get("ETag")}
        elif response.status_code != httpx.codes.NOT_MODIFIED:
            reply = _error_in(response)
        return reply, 0, len(response.content)

    def upgrade(self, deadline: float | None) -> Channel:
        return channel_over(*self._upgraded(deadline))

    def _upgraded(self, deadline: float | None) -> Upgraded:
        headers = {"Connection": "Upgrade", "Upgrade": frames.UPGRADE}
        with (
            _translated(),
            self._upgrades.stream(
                "GET", "/v1/stream", headers=headers, timeout=_timeout(deadline)
            ) as response,
        ):
            if response.status_code == httpx.codes.SWITCHING_PROTOCOLS:
                held = response.extensions["network_stream"].get_extra_info("socket")
                if isinstance(held, TlsSocket):
                    return held.under.dup(), held.session
                if isinstance(held, ssl.SSLSocket):
                    raise Unavailable(_TLS_PROXY)
                return held.dup(), None
            error = _error_in(response)
        if isinstance(error, Unauthorized) or error.retry_after is not None:
            raise error
        raise Unavailable(f"The server did not upgrade to the stream. {error}")

    def close(self) -> None:
        self._client.close()
        self._upgrades.close()


class _TlsForStreams:
    """Takes the place of httpx's `SSLContext`, so that a session can outlive httpx's socket."""

    def __init__(self, context: ssl.SSLContext) -> None:
        self._context, self.set_alpn_protocols = context, context.set_alpn_protocols

    def wrap_socket(self, under: socket.socket, server_hostname: str | None) -> TlsSocket:
        session = Session.of(self._context, server_side=False, host=server_hostname)
        (secured := TlsSocket(under, session)).handshake()
        return secured

    def wrap_bio(self, *_: object, **__: object) -> NoReturn:
        """httpx asks for this within a proxy's own TLS."""
        raise Unavailable(_TLS_PROXY)


def channel_over(connected: Any, session: Session | None) -> Channel:
    """`connected` is a socket that blocks, or seems to."""
    secured: Any = TlsSocket(connected, session) if session else connected
    return Channel(cast(socket.socket, MeteredSocket(secured)))


class Stream:
    """One channel for each call in flight, kept for the next call."""

    def __init__(self, http: Http) -> None:
        self._http = http
        self._idle: list[Channel] = []

    def open(self, deadline: float | None) -> Exchange:
        """Make a channel ahead of the first call. The reply is this stream."""
        self._idle.append(self._http.upgrade(deadline))
        return self, 0, 0

    def exchange(self, route: str, body: Mapping[str, Any], deadline: float | None) -> Exchange:
        buffers, sent = frames.encode({"route": route, **body})
        try:
            channel, is_fresh = self._idle.pop(), False
        except IndexError:
            channel, is_fresh = self._http.upgrade(deadline), True
        while True:
            try:
                channel.set_deadline(deadline)
                if sent >= LONG_BYTES and is_watched():
                    _send_in_pieces(channel, buffers, sent)
                else:
                    channel.send(buffers, sent)
                reply, received = channel.receive(results.empty)
                break
            except BaseException as error:
                # Half a message may be on the wire, so the channel cannot carry another.
                channel.close()
                if is_fresh or not isinstance(error, ConnectionError):
                    raise
            # Other threads may yet put back channels as dead as this, so the next is fresh.
            self.close()
            channel, is_fresh = self._http.upgrade(deadline), True
        self._idle.append(channel)
        return _error_of(reply["error"]) if "error" in reply else reply, sent, received

    def forget_sockets(self) -> None:
        self._http.forget_sockets()
        self._idle = []

    def close(self) -> None:
        with contextlib.suppress(IndexError):
            while True:
                self._idle.pop().close()


def _send_in_pieces(channel: Channel, buffers: list[frames.Piece], total: int) -> None:
    """One send would return only at the end, with nothing to show meanwhile."""
    views = map(frames.memory, buffers)
    pieces = (each[at : at + _PIECE] for each in views for at in range(0, len(each), _PIECE))
    with measured("sending", total) as meter:
        for piece in meter.counting(pieces):
            channel.send([piece], len(piece))


def _assembled(pieces: Iterator[bytes]) -> Any:
    """A long reply has no Content-Length, but its frame starts with its lengths."""
    assembler, first = Assembler(results.empty), next(pieces, b"")
    lengths = frames.PREFIX.unpack_from(first)[1:] if len(first) >= frames.PREFIX.size else ()
    with measured("receiving", sum(lengths)) as meter:
        for piece in meter.counting(itertools.chain([first], pieces)):
            assembler.feed(piece)
    return assembler.finish()


def tls_context(url: httpx.URL, verify: Verify) -> ssl.SSLContext:
    # Loading certificates is slow, and plain HTTP has no use for them.
    verify = verify if url.scheme == "https" else False
    if isinstance(verify, bool | ssl.SSLContext):
        return httpx.create_ssl_context(verify)
    try:
        return ssl.create_default_context(cafile=verify)
    except (OSError, TypeError) as error:
        raise InvalidValue(
            f"verify is a bool, an ssl.SSLContext or a file of CA certificates, "
            f"and {verify!r} is none of them: {error}."
        ) from None


def _goes_by_proxy(url: httpx.URL) -> bool:
    """httpx would send even loopback traffic to the proxy that the environment names."""
    if is_loopback(url.host):
        return False
    return not {url.scheme, "all"}.isdisjoint(urllib.request.getproxies())


def _timeout(deadline: float | None) -> httpx.Timeout:
    if deadline is None:
        return httpx.Timeout(None, connect=CONNECT_SECONDS)
    return httpx.Timeout(max(deadline - time.monotonic(), 1e-6))


def _until(deadline: float | None, pieces: Iterator[bytes]) -> Iterator[bytes]:
    """httpx times each read and write, and a deadline is for them all."""
    for piece in pieces:
        if deadline is not None and time.monotonic() > deadline:
            raise TimeoutError
        yield piece


@contextlib.contextmanager
def _translated() -> Iterator[None]:
    try:
        yield
    except httpx.TimeoutException as error:
        raise TimeoutError(str(error)) from error
    except (httpx.ReadError, httpx.WriteError, httpx.RemoteProtocolError) as error:
        raise Dropped(str(error)) from error
    except httpx.TransportError as error:
        raise ConnectionError(str(error)) from error


def _media_type(response: httpx.Response) -> str:
    """Without the charset that a proxy may add."""
    header: str = response.headers.get("Content-Type", "")
    return header.partition(";")[0].strip().lower()


def _document(response: httpx.Response, media_type: str) -> dict[str, Any]:
    """The JSON object in the body. Empty, if the body is anything else."""
    with contextlib.suppress(ValueError):
        if _media_type(response) == media_type and isinstance(document := response.json(), dict):
            return document
    return {}


def _error_of(problem: Mapping[str, Any]) -> Error:
    error = from_problem(problem)
    if error.status in REFUSALS:
        error.retry_after = 0.0
    return error


def _error_in(response: httpx.Response) -> Error:
    response.read()
    problem = _document(response, "application/problem+json")
    if {"code", "detail", "status"} <= problem.keys():
        error = from_problem(problem)
    else:
        error = _FOREIGN.get(response.status_code, Unavailable)(
            f"{response.url} answered {response.status_code} {response.reason_phrase}, "
            "and not as an opyard server does. Check the URL, and any proxy on the way."
        )
    if response.status_code in REFUSALS:
        error.status, error.retry_after = response.status_code, _retry_after(response)
    return error


def _retry_after(response: httpx.Response) -> float:
    """The header holds seconds or a date. Anything else asks for no particular wait."""
    header = response.headers.get("Retry-After", "").strip()
    if header.isdecimal():
        return float(header)
    with contextlib.suppress(ValueError, OverflowError):
        if date := email.utils.parsedate_tz(header):
            return max(email.utils.mktime_tz(date) - time.time(), 0.0)
    return 0.0
