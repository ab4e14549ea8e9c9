"""Writing JSON and plain msgpack bodies. That goes piece by piece, so no tensor is held twice."""

import json
from collections.abc import Iterator
from typing import Any

import msgpack
import numpy as np

from opyard._core.dtypes import bytes_of
from opyard._core.errors import LimitExceeded
from opyard._core.wire.frames import MEDIA_TYPE, Buffer
from opyard._core.wire.tensors import to_number, to_numbers

JSON, MSGPACK = "application/json", "application/msgpack"
MAX_BIN_BYTES = 2**32 - 1
_JSON_PIECE = 2**15  # elements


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
