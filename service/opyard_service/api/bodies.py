"""HTTP bodies: how any are read and sent, and those of /v1 in JSON, msgpack and frames."""

import itertools
import re
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, Protocol

from starlette.responses import Response, StreamingResponse

from opyard._errors import Malformed
from opyard._limits import LIMITS, exceeded
from opyard._wire import frames
from opyard._wire.chunked import Assembler, chunks
from opyard._wire.documents import JSON, MSGPACK, decode_json, encode_json, encode_msgpack
from opyard._wire.unpacking import unpack
from opyard_service.devices.cpu.memory import HostPool

PROBLEM = "application/problem+json"
FORMATS = (JSON, MSGPACK, frames.MEDIA_TYPE)

_BY_MEDIA_TYPE = {**{each: each for each in FORMATS}, "application/x-msgpack": MSGPACK}
_WEIGHT = re.compile(r";q=([01](?:\.\d*)?|\.\d+)", re.IGNORECASE)


class Reader(Protocol):
    def feed(self, chunk: bytes) -> None:
        """Called on the event loop, so it does little more than copy."""

    def finish(self) -> Any:
        """The request. Called off the event loop."""


class Dialect(NamedTuple):
    """How one family of routes writes its requests, replies and errors."""

    reader: Callable[[Mapping[str, str], HostPool], Reader]
    """From the request's headers."""
    respond: Callable[[Any, Mapping[str, str], Mapping[str, str]], Response]
    """From a reply, the request's headers, and headers to add."""
    refuse: Callable[[Mapping[str, Any], Mapping[str, str]], Response]
    """From an error, and headers to add."""


class Bound(NamedTuple):
    limit: str
    """A field of `Limits`."""
    what: str
    advice: str

    def require(self, length: int) -> None:
        if length > (most := getattr(LIMITS, self.limit)):
            raise exceeded(self.limit, f"{self.what} has at most {most:,} bytes. {self.advice}")


class Whole:
    """Reads a body that is parsed only once all of it is here."""

    def __init__(self, bound: Bound, length: int, parse: Callable[[bytearray], Any]) -> None:
        bound.require(length)
        self._bound, self._parse, self._body = bound, parse, bytearray()

    def feed(self, chunk: bytes) -> None:
        self._bound.require(len(self._body) + len(chunk))
        self._body += chunk

    def finish(self) -> Any:
        return self._parse(self._body) if self._body else {}


def length(headers: Mapping[str, str]) -> int:
    """As far as it is known before the body comes."""
    return int(headers.get("content-length", 0))


def coding(headers: Mapping[str, str], supported: Container[str] = ()) -> str | None:
    name = headers.get("content-encoding", "identity").lower()
    if name != "identity" and name not in supported:
        raise Malformed(f"The Content-Encoding {name[:40]!r} is not supported.")
    return None if name == "identity" else name


def offers(accepted: str) -> dict[str, float]:
    """What a header such as Accept names, with the weight of each."""
    return {_bare(each): _weight(each) for each in accepted.replace(" ", "").split(",")}


def request_format(headers: Mapping[str, str]) -> str:
    return _BY_MEDIA_TYPE.get(_bare(headers.get("content-type", "")), JSON)


def reply_format(headers: Mapping[str, str]) -> str:
    """The best of ours that Accept names, or else the request's own."""
    offered = offers(headers.get("accept", "")).items()
    weights = {_BY_MEDIA_TYPE[name]: weight for name, weight in offered if name in _BY_MEDIA_TYPE}
    own = request_format(headers)
    return max([own, *weights], key=lambda each: weights.get(each, 1e-6))


def _bare(media_type: str) -> str:
    return media_type.partition(";")[0].strip().lower()


def _weight(offer: str) -> float:
    return float(weight[1]) if (weight := _WEIGHT.search(offer)) else 1.0


class Chunked(StreamingResponse):
    chunks: Iterator[frames.Buffer]
    """Still to be encoded. A route has that done on its own threads, as Starlette's never end."""


def send(
    pieces: Iterable[frames.Buffer],
    media_type: str,
    status: int = 200,
    headers: Mapping[str, str] | None = None,
) -> Response:
    """A reply of one chunk is sent whole, and a longer one as it is encoded."""
    rest = chunks(pieces)
    start = list(itertools.islice(rest, 2))
    if len(start) == 1:
        return Response(start[0], status, headers, media_type)
    response = Chunked(whole := itertools.chain(start, rest), status, headers, media_type)
    response.chunks = whole
    return response


def _reader(headers: Mapping[str, str], pool: HostPool) -> Reader:
    coding(headers)
    media_type = request_format(headers)
    if media_type == frames.MEDIA_TYPE:
        return Assembler(pool.empty, pool.limit)
    limit, parse = ("json_bytes", decode_json) if media_type == JSON else ("msgpack_bytes", unpack)
    bound = Bound(limit, f"A body in {media_type}", f"Send {frames.MEDIA_TYPE}.")
    return Whole(bound, length(headers), parse)


def _respond(reply: Any, asked: Mapping[str, str], headers: Mapping[str, str]) -> Response:
    media_type = reply_format(asked)
    pieces: Iterable[frames.Buffer]
    if media_type == frames.MEDIA_TYPE:
        pieces = frames.encode(reply)[0]
    else:
        pieces = encode_msgpack(reply) if media_type == MSGPACK else encode_json(reply)
    return send(pieces, media_type, headers={"Vary": "Accept", **headers})


def _refuse(problem: Mapping[str, Any], headers: Mapping[str, str]) -> Response:
    return send(encode_json(problem), PROBLEM, problem["status"], headers)


NATIVE = Dialect(_reader, _respond, _refuse)
