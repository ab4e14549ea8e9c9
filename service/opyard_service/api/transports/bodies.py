"""HTTP bodies: how any are read and sent, and those of /v1 in JSON, msgpack and frames."""

import abc
import functools
import re
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from opyard._core.dtypes import NDArray
from opyard._core.errors import Malformed
from opyard._core.limits import LIMITS, exceeded
from opyard._core.wire import frames
from opyard._core.wire.chunked import decode_frame, filling, overlong, truncated
from opyard._core.wire.frames import Buffer
from opyard._core.wire.unpacking import SHORT_BYTES, unpack, unpack_from
from opyard_service.api.formats.documents import (
    JSON,
    MSGPACK,
    encode_json,
    encode_msgpack,
    encode_msgpack_by,
)
from opyard_service.api.formats.json_parsing import decode_json
from opyard_service.api.routing import Context, Found, Outcome, frame_of, reply_of
from opyard_service.api.transports.prepared_calls import PreparedCalls
from opyard_service.devices.cpu.memory import HostPool
from opyard_service.devices.memory.pool import Reservation

Room: TypeAlias = Reservation[HostPool]
Headers: TypeAlias = Mapping[str, str]
"""A request's, by their names in lower case."""

PROBLEM = "application/problem+json"
FORMATS = (JSON, MSGPACK, frames.MEDIA_TYPE)

_BY_MEDIA_TYPE = {**{each: each for each in FORMATS}, "application/x-msgpack": MSGPACK}
_WEIGHT = re.compile(r";q=([01](?:\.\d*)?|\.\d+)", re.IGNORECASE)
_GATHERED_BYTES = 2**20
_LONGEST_OUTLINED = 2**14
"""Beside a longer body, preparing its call takes no time to speak of."""
_BYTE = np.dtype(np.uint8)


class Bound(NamedTuple):
    limit: str
    """A field of `Limits`."""
    what: str
    advice: str

    @property
    def most(self) -> int:
        most: int = getattr(LIMITS, self.limit)
        return most

    def require(self, length: int) -> None:
        if length > (most := self.most):
            raise exceeded(self.limit, f"{self.what} has at most {most:,} bytes. {self.advice}")


class Body(abc.ABC):
    """A request's, which is read once and in order."""

    length = 0
    """If it is known before the body comes."""

    @abc.abstractmethod
    def read_into(self, target: memoryview) -> int:
        """The count, which is short of `target` only if the body has ended."""

    def limit(self, bound: Bound) -> None:
        """Refuse the body once it is known to be longer."""
        bound.require(self.length)

    def fill(self, target: memoryview, what: str) -> None:
        """`what` is the whole that `target` is a part of."""
        if missing := len(target) - self.read_into(target):
            raise truncated(what, missing)

    def fill_last(self, tensors: Sequence[NDArray], what: str) -> None:
        """With all that is left of the body."""
        for target in filling(tensors):
            self.fill(target, what)
        self.require_end(what)

    def require_end(self, what: str) -> None:
        if self.read_into(memoryview(bytearray(1))):
            raise overlong(what)

    def whole(self, bound: Bound, pool: HostPool) -> memoryview:
        self.limit(bound)
        buffer = pool.empty((self.length or SHORT_BYTES // 2,), _BYTE).data
        size = self.read_into(buffer)
        while size == len(buffer) and not self.length:
            larger = pool.empty((size + size // 2,), _BYTE)
            larger[:size] = buffer
            buffer = larger.data
            size += self.read_into(buffer[size:])
        return buffer[:size]


class Response(NamedTuple):
    status: int
    headers: dict[str, str]
    pieces: list[Buffer]
    rest: Iterator[Buffer] | None = None
    """Of a long body, which is encoded as it is sent."""


class Dialect(abc.ABC):
    """How one family of routes writes its requests, replies and errors."""

    @abc.abstractmethod
    def run(self, context: Context, found: Found, headers: Headers, body: Body) -> Any:
        """Read the request, and give its route's reply."""

    @abc.abstractmethod
    def respond(self, reply: Any, asked: Headers) -> Response: ...

    @abc.abstractmethod
    def refuse(self, problem: Mapping[str, Any]) -> Response: ...


def response(pieces: Iterable[Buffer], media_type: str, status: int = 200) -> Response:
    """A list is sent as it is. Other pieces are made only as they are sent, unless they are few."""
    headers = {"Content-Type": media_type}
    if isinstance(pieces, list):
        return Response(status, headers, pieces)
    start, rest, size = [], iter(pieces), 0
    for piece in rest:
        start.append(piece)
        if (size := size + len(piece)) > _GATHERED_BYTES:
            return Response(status, headers, start, rest)
    return Response(status, headers, start)


def coding(headers: Headers, supported: Container[str] = ()) -> str | None:
    name = headers.get("content-encoding", "identity").lower()
    if name != "identity" and name not in supported:
        raise Malformed(f"The Content-Encoding {name[:40]!r} is not supported.")
    return None if name == "identity" else name


def offers(accepted: str) -> dict[str, float]:
    """What a header such as Accept names, with the weight of each."""
    return {_bare(each): _weight(each) for each in accepted.replace(" ", "").split(",")}


def reply_format(headers: Headers) -> str:
    return _best_format(headers.get("accept", ""), headers.get("content-type", ""))


@functools.lru_cache(maxsize=32)
def _format(content_type: str) -> str:
    return _BY_MEDIA_TYPE.get(_bare(content_type), JSON)


@functools.lru_cache(maxsize=32)
def _best_format(accepted: str, content_type: str) -> str:
    """The best of ours that Accept names, or else the request's own."""
    offered = offers(accepted).items()
    weights = {_BY_MEDIA_TYPE[name]: weight for name, weight in offered if name in _BY_MEDIA_TYPE}
    return max([_format(content_type), *weights], key=lambda each: weights.get(each, 1e-6))


def _bare(media_type: str) -> str:
    return media_type.partition(";")[0].strip().lower()


def _weight(offer: str) -> float:
    return float(weight[1]) if (weight := _WEIGHT.search(offer)) else 1.0


def read_json(body: Body, bound: Bound, room: Room) -> Any:
    text = body.whole(bound, room.pool)
    return decode_json(text, room.grow) if text else {}


_JSON = Bound("json_bytes", f"A body in {JSON}", f"Send {frames.MEDIA_TYPE}.")
_MSGPACK = Bound("msgpack_bytes", f"A body in {MSGPACK}", f"Send {frames.MEDIA_TYPE}.")


def _read_msgpack(body: Body, room: Room) -> Any:
    if 0 < body.length <= SHORT_BYTES:
        return unpack(body.whole(_MSGPACK, room.pool))
    body.limit(_MSGPACK)
    room.pool.require(body.length)
    return unpack_from(body.read_into, body.length or _MSGPACK.most, room.grow, room.pool.empty)


def _read_frame(body: Body, room: Room) -> Any:
    decoder = decode_frame(room.pool.empty, room.pool.limit, room.grow)
    try:
        while True:
            body.fill(next(decoder), "frame")
    except frames.Refused as refused:
        raise refused.error from None
    except StopIteration as finished:
        message = finished.value
    body.require_end("frame")
    return message


_READERS = {
    JSON: lambda body, room: read_json(body, _JSON, room),
    MSGPACK: _read_msgpack,
    frames.MEDIA_TYPE: _read_frame,
}


class Native(Dialect):
    def __init__(self) -> None:
        self._prepared_calls = PreparedCalls()

    def run(self, context: Context, found: Found, headers: Headers, body: Body) -> Outcome:
        coding(headers)
        (route, parameters), read = found, _READERS[_format(headers.get("content-type", ""))]
        with Reservation(context.engine.host_pool) as room:
            if 0 < body.length <= _LONGEST_OUTLINED:
                return self._prepared_calls.run(context, found, read(body, room))
            return route.run(context, read(body, room), parameters, route.handler)

    def respond(self, reply: Outcome, asked: Headers) -> Response:
        media_type = reply_format(asked)
        if media_type == JSON:
            return response(encode_json(reply_of(reply)), JSON)
        if media_type == MSGPACK:
            pieces = encode_msgpack_by(*reply) if type(reply) is tuple else encode_msgpack(reply)
        else:
            pieces = list(map(frames.memory, frame_of(reply)[0]))
        return response(pieces, media_type)

    def refuse(self, problem: Mapping[str, Any]) -> Response:
        return response(encode_json(problem), PROBLEM, problem["status"])
