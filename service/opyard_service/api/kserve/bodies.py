"""The protocol's bodies: JSON, then any binary tensors, the whole perhaps compressed."""

import functools
import itertools
import re
from collections.abc import Iterable, Mapping, Sequence
from http import HTTPStatus
from typing import Any

import numpy as np
import orjson

from opyard._core.dtypes import NDArray
from opyard._core.errors import InvalidValue, Malformed
from opyard._core.wire.chunked import chunks
from opyard._core.wire.frames import Buffer, reserve_small
from opyard_service.api.formats.documents import JSON, buffer_of, encode_json
from opyard_service.api.formats.json_parsing import decode_json
from opyard_service.api.kserve.compression import CODINGS, Inflated, deflated
from opyard_service.api.kserve.messages import HEADER_LENGTH, InferenceRequest, RequestInput
from opyard_service.api.requests import parse
from opyard_service.api.routing import Context, Found, Outcome, Reply
from opyard_service.api.transports import bodies
from opyard_service.api.transports.bodies import Body, Bound, Dialect, Headers, Response, Room
from opyard_service.api.transports.prepared_calls import LONGEST_HEADER, PreparedCalls, key_of
from opyard_service.devices.memory.pool import Reservation

BINARY = "application/octet-stream"

_HEADER_LENGTH = HEADER_LENGTH.lower()
_BYTE = np.dtype(np.uint8)
_NUMBER = re.compile(r"[0-9]{1,18}")
_JSON = Bound("json_bytes", "The JSON of a request", "Send tensors as binary data.")
_COMPRESSED = Bound(
    "kserve_bytes", "A body that is compressed", "Send every tensor as binary data, uncompressed."
)


class KServe(Dialect):
    def __init__(self) -> None:
        self._prepared_calls = PreparedCalls()

    def run(self, context: Context, found: Found, headers: Headers, body: Body) -> Any:
        coding, json_bytes = bodies.coding(headers, CODINGS), _json_bytes(headers)
        if json_bytes is not None:
            if not coding and 0 < body.length < json_bytes:
                raise Malformed(f"The body is truncated: it is shorter than its {HEADER_LENGTH}.")
            _JSON.require(json_bytes)
        with Reservation(context.engine.host_pool) as room:
            if coding:
                body = Inflated(body.whole(_COMPRESSED, room.pool), coding)
            if json_bytes is None:
                route, parameters = found
                return route.answer(context, bodies.read_json(body, _JSON, room), parameters)
            return self._run_binary(context, found, body, json_bytes, room)

    def _run_binary(
        self, context: Context, found: Found, body: Body, json_bytes: int, room: Room
    ) -> Any:
        """The tensors go straight to their places. JSON that has been seen is not parsed again."""
        pool, (route, parameters) = room.pool, found
        text = pool.empty((json_bytes,), _BYTE).data
        body.fill(text, "request")
        # What is too long to be remembered is cut, which leaves it too long.
        header, path = bytes(text[: LONGEST_HEADER + 1]), (route.path, *parameters.values())
        key = key_of(context, header, path)
        if call := self._prepared_calls.get(key):
            tensors = list(itertools.starmap(pool.empty, call.layout))
            _fill(tensors, body, room)
            return call.answer(context, tensors)
        document = decode_json(text, room.grow)
        del text
        inputs = parse(InferenceRequest, document).inputs
        specs = {at: each.spec for at, each in enumerate(inputs) if _is_binary(each)}
        pool.require(sum(spec.nbytes for spec in specs.values()))
        tensors = [pool.empty(spec.shape, spec.dtype) for spec in specs.values()]
        _fill(tensors, body, room)
        for at, tensor in zip(specs, tensors, strict=True):
            document["inputs"][at]["data"] = tensor
        return self._prepared_calls.run(context, found, document, key, tensors)

    def respond(self, reply: Outcome, asked: Headers) -> Response:
        """An output's `binary_data` goes after the JSON."""
        text: Iterable[Buffer]
        if isinstance(reply, tuple):
            template, arrays = reply
            if template.texts is None:
                binary = _take_binary(written := template.write(arrays))
                template.texts = [b"".join(_json_of(written, len(binary)))]
            text, tensors = template.texts, list(map(buffer_of, arrays))
        elif "model_version" not in reply:
            # Triton's client can inflate only the reply to an inference.
            return bodies.response(encode_json(reply), JSON)
        else:
            tensors = _take_binary(reply)
            text = _json_of(reply, len(tensors))
        pieces: Iterable[Buffer]
        if isinstance(text, list):
            pieces = [*text, *tensors]
        else:
            # Encoding long JSON twice saves holding it.
            pieces = itertools.chain(encode_json(reply), tensors)
        headers = {}
        if tensors:
            headers[HEADER_LENGTH] = str(sum(map(len, text)))
        if coding := _best_coding(asked.get("accept-encoding", "")):
            headers["Content-Encoding"], pieces = coding, deflated(chunks(pieces), coding)
        response = bodies.response(pieces, BINARY if tensors else JSON)
        response.headers.update(headers)
        return response

    def refuse(self, problem: Mapping[str, Any]) -> Response:
        # The protocol, like Triton, has 400 for any bad call.
        status = 400 if problem["status"] == HTTPStatus.UNPROCESSABLE_ENTITY else problem["status"]
        return bodies.response(encode_json({"error": problem["detail"]}), JSON, status)


def _take_binary(reply: Reply) -> list[Buffer]:
    """The outputs are left with their sizes."""
    tensors = []
    for output in reply["outputs"]:
        if "binary_data" in output:
            tensors.append(raw_bytes(output.pop("binary_data")))
            output["parameters"] = {"binary_data_size": len(tensors[-1])}
    return tensors


def _json_of(reply: Reply, binary_outputs: int) -> Iterable[Buffer]:
    if binary_outputs == len(reply["outputs"]) and reply.get("id", "").isascii():
        return [orjson.dumps(reply)]  # which holds no numbers but lengths
    return encode_json(reply)


def _json_bytes(headers: Headers) -> int | None:
    if (text := headers.get(_HEADER_LENGTH)) is None:
        return None
    if not _NUMBER.fullmatch(text):
        raise Malformed(f"{HEADER_LENGTH} is a number of bytes, not {text[:40]!r}.")
    if not int(text):
        raise Malformed(f"A request with no JSON is not offered, and {HEADER_LENGTH} is 0.")
    return int(text)


def _fill(tensors: Sequence[NDArray], body: Body, room: Room) -> None:
    reserve_small(tensors, room.grow)
    body.fill_last(tensors, "request")


def _is_binary(tensor: RequestInput) -> bool:
    if tensor.parameters is None or (size := tensor.parameters.binary_data_size) is None:
        return False
    with tensor.blamed():
        if tensor.data is not None:
            raise InvalidValue("It has both data and a binary_data_size.")
        if size != (spec := tensor.spec).nbytes:
            raise InvalidValue(f"{spec} takes {spec.nbytes} bytes, not {size}.")
    return True


@functools.lru_cache(maxsize=32)
def _best_coding(accepted: str) -> str | None:
    offers = bodies.offers(accepted)
    weights = {each: offers.get(each, 0) for each in (*CODINGS, "identity")}
    coding = max(weights, key=weights.__getitem__)
    return coding if coding in CODINGS and weights[coding] > 0 else None


def raw_bytes(data: NDArray | list[str]) -> Buffer:
    if isinstance(data, list):
        return b"".join(len(each).to_bytes(4, "little") + each for each in map(str.encode, data))
    return buffer_of(data)
