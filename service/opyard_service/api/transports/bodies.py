"""HTTP bodies: how any are read and sent, and those of /v1 in JSON, msgpack and frames."""

import functools
import itertools
import re
from collections.abc import Callable, Container, Generator, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np
from starlette.responses import Response, StreamingResponse

from opyard._core.errors import Malformed
from opyard._core.limits import LIMITS, exceeded
from opyard._core.wire import frames
from opyard._core.wire.chunked import Filler, chunks, decode_frame
from opyard._core.wire.documents import JSON, MSGPACK, encode_json, encode_msgpack
from opyard._core.wire.json_parsing import decode_json
from opyard._core.wire.unpacking import Body, unpack
from opyard_service.devices.cpu.memory import HostPool
from opyard_service.devices.memory.pool import Reservation

Room: TypeAlias = Reservation[HostPool]

PROBLEM = "application/problem+json"
FORMATS = (JSON, MSGPACK, frames.MEDIA_TYPE)

_BY_MEDIA_TYPE = {**{each: each for each in FORMATS}, "application/x-msgpack": MSGPACK}
_QUICK_BYTES = 2**20  # to copy or to parse, on the event loop
_WEIGHT = re.compile(r";q=([01](?:\.\d*)?|\.\d+)", re.IGNORECASE)


class Reader(Protocol):
    def may_block(self, chunk: bytes) -> bool:
        """Whether feeding it may take long, and so must be done off the event loop."""

    def feed(self, chunk: bytes) -> None: ...

    def finish(self) -> Any:
        """The request. Called off the event loop."""


class Dialect(NamedTuple):
    """How one family of routes writes its requests, replies and errors."""

    reader: Callable[[Mapping[str, str], Room], Reader]
    """From the request's headers, and what holds its memory until it has been answered."""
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

    def __init__(
        self, bound: Bound, length: int, pool: HostPool, parse: Callable[[memoryview], Any]
    ) -> None:
        bound.require(length)
        pool.require(length)
        self._bound, self._length, self._pool, self._parse = bound, length, pool, parse
        self._buffer, self._size = memoryview(bytearray()), 0

    def may_block(self, chunk: bytes) -> bool:
        if (size := self._size + len(chunk)) <= len(self._buffer):
            return False
        return self._size > _QUICK_BYTES or not self._pool.has_room(self._capacity_for(size))

    def feed(self, chunk: bytes) -> None:
        self._bound.require(size := self._size + len(chunk))
        if size > len(self._buffer):
            larger = self._pool.empty((self._capacity_for(size),), np.dtype(np.uint8))
            larger[: self._size] = self._buffer[: self._size]
            self._buffer = larger.data
        self._buffer[self._size : size], self._size = chunk, size

    def _capacity_for(self, size: int) -> int:
        return self._length if size <= self._length else size + size // 2

    def finish(self) -> Any:
        body, self._buffer = self._buffer[: self._size], memoryview(bytearray())
        return self._parse(body) if body else {}


class Direct(Filler):
    """Reads a body whose tensors go straight to their places, after a header that lists them."""

    def __init__(
        self, decoder: Generator[memoryview, None, Any], what: str, length: int, room: Room
    ) -> None:
        super().__init__(decoder, what)
        self._has_room = functools.partial(room.pool.has_room, length)

    def may_block(self, chunk: bytes) -> bool:
        """The end of a header is when it is parsed, and when its tensors are allocated."""
        completed = self.completed_by(chunk)
        return completed > _QUICK_BYTES or (completed > 0 and not self._has_room())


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


def read_json(room: Room, body: Body) -> Any:
    return decode_json(body, room.grow)


def _read_msgpack(room: Room, body: Body) -> Any:
    return unpack(body, reserve=room.grow, allocate=room.pool.empty)


def _reader(headers: Mapping[str, str], room: Room) -> Reader:
    coding(headers)
    media_type = request_format(headers)
    if media_type == frames.MEDIA_TYPE:
        decoder = decode_frame(room.pool.empty, room.pool.limit, room.grow)
        return Direct(decoder, "frame", length(headers), room)
    is_json = media_type == JSON
    limit, parse = ("json_bytes", read_json) if is_json else ("msgpack_bytes", _read_msgpack)
    bound = Bound(limit, f"A body in {media_type}", f"Send {frames.MEDIA_TYPE}.")
    return Whole(bound, length(headers), room.pool, functools.partial(parse, room))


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
