"""HTTP bodies, in JSON, msgpack and frames."""

import itertools
import re
from collections.abc import Callable, Mapping
from typing import Any

from starlette.requests import Request
from starlette.responses import Response, StreamingResponse

from opyard._errors import Error, LimitExceeded, Malformed, to_problem
from opyard._wire import frames
from opyard._wire.channel import chunks
from opyard._wire.documents import JSON, MSGPACK, decode_json, encode_json, encode_msgpack
from opyard_service.devices.cpu.memory import HostPool

MAX_JSON_BYTES = 2**27
MAX_MSGPACK_BYTES = 2**30
PROBLEM = "application/problem+json"
FORMATS = (JSON, MSGPACK, frames.MEDIA_TYPE)

_BY_MEDIA_TYPE = {**{each: each for each in FORMATS}, "application/x-msgpack": MSGPACK}
_WEIGHT = re.compile(r";q=([01](?:\.\d*)?|\.\d+)", re.IGNORECASE)


def request_format(headers: Mapping[str, str]) -> str:
    return _BY_MEDIA_TYPE.get(_bare(headers.get("content-type", "")), JSON)


def reply_format(headers: Mapping[str, str]) -> str:
    """The best of ours that Accept names, or else the request's own."""
    offers = [each.replace(" ", "") for each in headers.get("accept", "").split(",")]
    weights = {_BY_MEDIA_TYPE[_bare(o)]: _weight(o) for o in offers if _bare(o) in _BY_MEDIA_TYPE}
    own = request_format(headers)
    return max([own, *weights], key=lambda each: weights.get(each, 1e-6))


def _bare(media_type: str) -> str:
    return media_type.partition(";")[0].strip().lower()


def _weight(offer: str) -> float:
    return float(weight[1]) if (weight := _WEIGHT.search(offer)) else 1.0


async def receive(request: Request, pool: HostPool) -> Callable[[], Any]:
    """Take in the body. The function that this gives finishes decoding it, off the event loop."""
    if (encoding := request.headers.get("content-encoding", "identity")) != "identity":
        raise Malformed(f"The Content-Encoding {encoding[:40]!r} is not supported.")
    media_type = request_format(request.headers)
    if media_type == frames.MEDIA_TYPE:
        assembler = frames.Assembler(pool.empty, pool.limit)
        async for chunk in request.stream():
            assembler.feed(chunk)
        return assembler.finish

    limit, parse = (
        (MAX_JSON_BYTES, decode_json) if media_type == JSON else (MAX_MSGPACK_BYTES, frames.unpack)
    )

    def require_room(length: int) -> None:
        if length > limit:
            raise LimitExceeded(
                f"A body in {media_type} has at most {limit:,} bytes. Send {frames.MEDIA_TYPE}."
            )

    require_room(int(request.headers.get("content-length", 0)))
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        require_room(len(body))
    return lambda: parse(body) if body else {}


def respond(
    reply: Any, media_type: str, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    """A reply of one chunk is sent whole, and a longer one as it is encoded."""
    if media_type == frames.MEDIA_TYPE:
        pieces = chunks(frames.encode(reply)[0])
    else:
        pieces = chunks(encode_msgpack(reply) if media_type == MSGPACK else encode_json(reply))
    start = list(itertools.islice(pieces, 2))
    if len(start) == 1:
        return Response(start[0], status, headers, media_type)
    return StreamingResponse(itertools.chain(start, pieces), status, headers, media_type)


def problem_response(error: Error, headers: Mapping[str, str] | None = None) -> Response:
    advice = {
        401: {"WWW-Authenticate": "Bearer"},
        429: {"Retry-After": "1"},
        503: {"Retry-After": "1"},
    }
    return respond(
        to_problem(error),
        PROBLEM,
        error.status,
        {**advice.get(error.status, {}), **(headers or {})},
    )
