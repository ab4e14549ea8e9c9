"""The protocol's bodies: JSON, then any binary tensors, the whole perhaps compressed."""

import functools
import itertools
import re
from collections.abc import Generator, Iterable, Mapping
from http import HTTPStatus
from typing import Any

import numpy as np
from starlette.responses import Response

from opyard._core.dtypes import NDArray, bytes_of
from opyard._core.errors import InvalidValue, Malformed
from opyard._core.wire.chunked import chunks, filling
from opyard._core.wire.documents import JSON, encode_json
from opyard._core.wire.frames import Buffer, reserve_small
from opyard_service.api.kserve.compression import CODINGS, deflated, inflated
from opyard_service.api.kserve.messages import HEADER_LENGTH, InferenceRequest, RequestInput
from opyard_service.api.requests import parse
from opyard_service.api.transports import bodies
from opyard_service.api.transports.bodies import Bound, Dialect, Direct, Reader, Room, Whole

BINARY = "application/octet-stream"

_LIGHT_JSON_BYTES = 2**14
_JSON = Bound("json_bytes", "The JSON of a request", "Send tensors as binary data.")
_HELD = Bound(
    "kserve_bytes",
    "A body that is compressed, or has much JSON,",
    "Send every tensor as binary data, uncompressed.",
)


def _reader(headers: Mapping[str, str], room: Room) -> Reader:
    """Binary tensors go straight to their places, unless there is heavy work to do first. Such a
    body is held as it came, to be read off the event loop."""
    coding, length = bodies.coding(headers, CODINGS), bodies.length(headers)
    json_bytes = _json_bytes(headers)
    if json_bytes is None:
        if coding:
            return Whole(_HELD, length, room.pool, lambda body: _inflate_json(body, coding, room))
        return _all_json(length, room)
    if not coding and 0 < length < json_bytes:
        raise Malformed(f"The body is truncated: it is shorter than its {HEADER_LENGTH}.")
    _JSON.require(json_bytes)
    if not coding and json_bytes <= _LIGHT_JSON_BYTES:
        return _with_tensors(json_bytes, length, room)

    def read(body: memoryview) -> Any:
        pieces = inflated(body, coding) if coding else [body]
        return _read(_with_tensors(json_bytes, length, room), pieces)

    return Whole(_HELD, length, room.pool, read)


def _json_bytes(headers: Mapping[str, str]) -> int | None:
    if (text := headers.get(HEADER_LENGTH)) is None:
        return None
    if not re.fullmatch(r"[0-9]{1,18}", text):
        raise Malformed(f"{HEADER_LENGTH} is a number of bytes, not {text[:40]!r}.")
    if not int(text):
        raise Malformed(f"A request with no JSON is not offered, and {HEADER_LENGTH} is 0.")
    return int(text)


def _read(reader: Reader, pieces: Iterable[Any]) -> Any:
    for piece in pieces:
        reader.feed(piece)
    return reader.finish()


def _all_json(length: int, room: Room) -> Reader:
    return Whole(_JSON, length, room.pool, functools.partial(bodies.read_json, room))


def _inflate_json(body: memoryview, coding: str, room: Room) -> Any:
    """Measured first, so that a small body which inflates past the limit costs no memory."""
    length = 0
    for length in itertools.accumulate(map(len, inflated(body, coding))):
        _JSON.require(length)
    return _read(_all_json(length, room), inflated(body, coding))


def _with_tensors(json_bytes: int, length: int, room: Room) -> Reader:
    return Direct(_decode(json_bytes, room), "request", length, room)


def _decode(json_bytes: int, room: Room) -> Generator[memoryview, None, Any]:
    """Yields each buffer to fill, and returns the request with its binary tensors as `data`."""
    pool = room.pool
    text = pool.empty((json_bytes,), np.dtype(np.uint8)).data
    yield text
    document = bodies.read_json(room, text)
    del text
    inputs = parse(InferenceRequest, document).inputs
    binary = {at: each for at, each in enumerate(inputs) if _is_binary(each)}
    pool.require(sum(each.spec.nbytes for each in binary.values()))
    arrays = {at: pool.empty(each.spec.shape, each.spec.dtype) for at, each in binary.items()}
    reserve_small(arrays.values(), room.grow)
    yield from filling(arrays.values())
    for at, array in arrays.items():
        document["inputs"][at]["data"] = array
    return document


def _is_binary(tensor: RequestInput) -> bool:
    if tensor.parameters is None or (size := tensor.parameters.binary_data_size) is None:
        return False
    with tensor.blamed():
        if tensor.data is not None:
            raise InvalidValue("It has both data and a binary_data_size.")
        if size != (spec := tensor.spec).nbytes:
            raise InvalidValue(f"{spec} takes {spec.nbytes} bytes, not {size}.")
    return True


def _respond(reply: Any, asked: Mapping[str, str], headers: Mapping[str, str]) -> Response:
    """An output's `binary_data` goes after the JSON."""
    if "model_version" not in reply:
        # Triton's client can inflate only the reply to an inference.
        return bodies.send(encode_json(reply), JSON, headers=headers)
    tensors, headers = [], {**headers, "Vary": "Accept-Encoding"}
    for output in reply["outputs"]:
        if "binary_data" in output:
            tensors.append(_bytes(output.pop("binary_data")))
            output["parameters"] = {"binary_data_size": len(tensors[-1])}
    pieces: Iterable[Buffer] = itertools.chain(encode_json(reply), tensors)
    offers = bodies.offers(asked.get("accept-encoding", ""))
    weights = {each: offers.get(each, 0) for each in (*CODINGS, "identity")}
    coding = max(weights, key=weights.__getitem__)
    if is_compressed := coding in CODINGS and weights[coding] > 0:
        headers["Content-Encoding"], pieces = coding, deflated(chunks(pieces), coding)
    if tensors:
        # Encoding the JSON twice saves holding it, and it is short unless it has data too.
        json_bytes = sum(map(len, encode_json(reply)))
        headers[HEADER_LENGTH] = str(json_bytes)
        if not is_compressed:
            headers["Content-Length"] = str(json_bytes + sum(map(len, tensors)))
    return bodies.send(pieces, BINARY if tensors else JSON, headers=headers)


def _bytes(data: NDArray | list[str]) -> Buffer:
    if isinstance(data, list):
        return b"".join(len(each).to_bytes(4, "little") + each for each in map(str.encode, data))
    return bytes_of(np.ascontiguousarray(data)).data


def _refuse(problem: Mapping[str, Any], headers: Mapping[str, str]) -> Response:
    # The protocol, like Triton, has 400 for any bad call.
    status = 400 if problem["status"] == HTTPStatus.UNPROCESSABLE_ENTITY else problem["status"]
    return bodies.send(encode_json({"error": problem["detail"]}), JSON, status, headers)


KSERVE = Dialect(_reader, _respond, _refuse)
