"""The line and headers of a request, and of a reply."""

import contextlib
import email.utils
import functools
import time
import urllib.parse
from collections.abc import Mapping
from dataclasses import dataclass, field
from http import HTTPStatus

import httptools

from opyard._core.errors import LimitExceeded, Malformed
from opyard._core.wire.channel import Channel, Wait
from opyard_service.api.transports.access_log import offered_id

MAX_HEAD_BYTES = 128 * 1024

_END = b"\r\n\r\n"
_STATUS_LINES = {each.value: f"HTTP/1.1 {each.value} {each.phrase}\r\n" for each in HTTPStatus}


@dataclass(slots=True, kw_only=True)
class Head:
    text: bytes = b""
    """As it came."""
    method: str = ""
    path: str = ""
    """With its escapes decoded."""
    query: str = ""
    headers: Mapping[str, str] = field(default_factory=dict)
    """By their names in lower case. The values of one that is repeated are joined by commas."""
    offered_id: str | None = None
    length: int | None = 0
    """Of the body. None, if that comes in chunks."""
    expects_continue: bool = False
    takes_chunks: bool = False
    keeps_alive: bool = False


def unparsed(reason: object) -> Malformed:
    return Malformed(f"The request does not parse as HTTP: {reason!s:.200}.")


def receive_head(channel: Channel, wait: Wait, last: Head) -> Head:
    """A caller's loop sends the same head again and again, so `last` is not parsed again."""
    data = channel.receive_some(wait)
    if last.text and data.startswith(last.text):
        channel.put_back(len(data) - len(last.text))
        return last
    text, fields = bytearray(), _Fields()
    parser = httptools.HttpRequestParser(fields)
    while True:
        start = len(text)
        text += data
        if (end := text.find(_END, max(start - len(_END) + 1, 0))) >= 0:
            channel.put_back(len(text) - end - len(_END))
            del text[end + len(_END) :]
        if len(text) > MAX_HEAD_BYTES:
            detail = f"A request's line and headers have at most {MAX_HEAD_BYTES:,} bytes."
            raise LimitExceeded(detail, status=431)
        try:
            # An offer of another protocol is for the routes to take or to ignore.
            with contextlib.suppress(httptools.HttpParserUpgrade):
                parser.feed_data(text[start:])
            if fields.is_complete:
                return _head(bytes(text), parser, fields)
        except httptools.HttpParserError as error:
            raise unparsed(error) from None
        data = channel.receive_some("receiving")


class _Fields:
    """What the parser reports to."""

    def __init__(self) -> None:
        self.url = b""
        self.values: dict[bytes, list[bytes]] = {}
        self.is_complete = False

    def on_url(self, piece: bytes) -> None:
        self.url += piece

    def on_header(self, name: bytes, value: bytes) -> None:
        self.values.setdefault(name.lower(), []).append(value.rstrip(b" \t"))

    def on_headers_complete(self) -> None:
        self.is_complete = True


def _head(text: bytes, parser: httptools.HttpRequestParser, fields: _Fields) -> Head:
    url = httptools.parse_url(fields.url)
    headers = {
        name.decode("latin-1"): b", ".join(values).decode("latin-1")
        for name, values in fields.values.items()
    }
    coding = headers.get("transfer-encoding")
    if coding is not None and coding.lower() != "chunked":
        raise unparsed(f"the Transfer-Encoding {coding[:40]!r} is not supported")
    is_current = parser.get_http_version() == "1.1"
    return Head(
        text=text,
        method=parser.get_method().decode(),
        path=urllib.parse.unquote(url.path or b"/"),
        query=(url.query or b"").decode("latin-1"),
        headers=headers,
        offered_id=offered_id(headers),
        # The parser has checked that it is a number of 64 bits, which zeros may pad without end.
        length=None if coding else int(headers.get("content-length", "0")[-20:]),
        expects_continue=is_current and headers.get("expect", "").lower() == "100-continue",
        takes_chunks=is_current,
        keeps_alive=is_current and "close" not in headers.get("connection", "").lower(),
    )


def reply_head(status: int, headers: Mapping[str, object]) -> bytes:
    fields = "".join([f"{name}: {value}\r\n" for name, value in headers.items()])
    return f"{_STATUS_LINES[status]}Date: {_date(int(time.time()))}\r\n{fields}\r\n".encode()


@functools.lru_cache(maxsize=1)
def _date(seconds: int) -> str:
    return email.utils.formatdate(seconds, usegmt=True)
