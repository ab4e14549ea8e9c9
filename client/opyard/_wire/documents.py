"""JSON and plain msgpack bodies. Replies are written piece by piece, so no tensor is held twice."""

import json
import math
import re
from collections.abc import Iterator
from typing import Any

import msgpack
import numpy as np

from opyard._dtypes import bytes_of
from opyard._errors import LimitExceeded, Malformed, OutOfRange
from opyard._limits import LIMITS, exceeded
from opyard._wire.frames import MEDIA_TYPE, Buffer
from opyard._wire.tensors import to_number, to_numbers

JSON, MSGPACK = "application/json", "application/msgpack"
MAX_BIN_BYTES = 2**32 - 1
_JSON_PIECE = 2**15  # elements
_LARGE_EXPONENT = re.compile(rb"[eE]\+?\d{3}")


def decode_json(body: bytes | bytearray) -> Any:
    # Three bytes of JSON can become a list of some sixty, so bytes alone are no limit.
    if body.count(b"[") + body.count(b"{") > (most := LIMITS.json_containers):
        detail = f"A JSON body has at most {most:,} lists and objects. Write data flat."
        raise exceeded("json_containers", detail)
    # Checking each float is slow, and only one with a large exponent can overflow.
    parse_float = _finite_float if _LARGE_EXPONENT.search(body) else None
    try:
        return json.loads(body, object_pairs_hook=_without_repeats, parse_float=parse_float)
    except OutOfRange:
        raise
    except (ValueError, RecursionError) as error:
        raise Malformed(f"The JSON does not parse: {error}.") from None


def _finite_float(text: str) -> float:
    if math.isinf(number := float(text)):
        raise OutOfRange(f'The value {text[:40]} does not fit in float64. Write "Infinity".')
    return number


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise ValueError(f"the key {key!r} is given twice")
        found[key] = value
    return found


def encode_json(value: Any) -> Iterator[bytes]:
    if isinstance(value, np.ndarray):
        flat = value.reshape(-1)
        yield b"["
        for start in range(0, flat.size, _JSON_PIECE):
            numbers = json.dumps(to_numbers(flat[start : start + _JSON_PIECE]))[1:-1]
            yield f"{', ' if start else ''}{numbers}".encode()
        yield b"]"
    elif isinstance(value, dict):
        yield b"{"
        for index, (key, each) in enumerate(value.items()):
            yield f"{', ' if index else ''}{json.dumps(key)}: ".encode()
            yield from encode_json(each)
        yield b"}"
    elif isinstance(value, list | tuple):
        yield b"["
        for index, each in enumerate(value):
            yield b", " if index else b""
            yield from encode_json(each)
        yield b"]"
    else:
        yield json.dumps(to_number(value) if isinstance(value, float) else value).encode()


def encode_msgpack(value: Any) -> list[Buffer]:
    packer = msgpack.Packer()

    def pieces(value: Any) -> Iterator[Buffer]:
        if isinstance(value, np.ndarray):
            if value.nbytes > MAX_BIN_BYTES:
                raise LimitExceeded(f"A msgpack bin holds under 4 GiB. Accept {MEDIA_TYPE}.")
            # The bin 32 header, which the library only writes together with a copy of the data.
            yield b"\xc6" + value.nbytes.to_bytes(4, "big")
            yield bytes_of(np.ascontiguousarray(value)).data
        elif isinstance(value, dict):
            yield packer.pack_map_header(len(value))
            for key, each in value.items():
                yield packer.pack(key)
                yield from pieces(each)
        elif isinstance(value, list | tuple):
            yield packer.pack_array_header(len(value))
            for each in value:
                yield from pieces(each)
        else:
            yield packer.pack(value)

    return list(pieces(value))
