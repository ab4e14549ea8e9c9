"""Writing JSON and plain msgpack bodies. That goes piece by piece, so no tensor is held twice."""

import json
import secrets
from collections.abc import Iterator, Sequence
from typing import Any

import msgpack
import numpy as np
import orjson

from opyard._core.dtypes import NDArray, bytes_of, kind_of
from opyard._core.errors import LimitExceeded
from opyard._core.wire.frames import FIRST_BUFFER_BYTES, MEDIA_TYPE, Buffer, Template
from opyard._core.wire.tensors import to_number, to_numbers

JSON, MSGPACK = "application/json", "application/msgpack"
MAX_BIN_BYTES = 2**32 - 1
_JSON_PIECE = 2**13  # elements
_INLINE_ELEMENTS = 2**8
_COPIED_BYTES = 2**10
_BIN_32 = b"\xc6"

_MARK = secrets.token_hex(12)
"""Holds a tensor's place while the rest is written. No caller learns it, so no text has it."""
_JSON_MARK, _MSGPACK_MARK = json.dumps(_MARK).encode(), msgpack.packb(_MARK)


def encode_json(value: Any) -> list[Buffer] | Iterator[Buffer]:
    """A list, unless the value holds many numbers."""
    arrays: list[NDArray] = []
    room = _INLINE_ELEMENTS

    def written(array: NDArray) -> Any:
        nonlocal room
        if array.size <= room:
            room -= array.size
            return to_numbers(array.reshape(-1))
        arrays.append(array)
        return _MARK

    try:
        text = json.dumps(value, default=written, allow_nan=False).encode()
    except ValueError:
        return encode_json(_with_words(value))
    return _with_numbers(text.split(_JSON_MARK), arrays) if arrays else [text]


def _with_words(value: Any) -> Any:
    """In place of the floats that are not finite."""
    if isinstance(value, dict):
        return {key: _with_words(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_with_words, value))
    return to_number(value) if isinstance(value, float) else value


def _with_numbers(texts: list[bytes], arrays: list[NDArray]) -> Iterator[Buffer]:
    for text, array in zip(texts, arrays, strict=False):
        flat = array.reshape(-1)
        yield text + b"["
        for start in range(0, flat.size, _JSON_PIECE):
            numbers = memoryview(_listed(flat[start : start + _JSON_PIECE]))[1:-1]
            yield b"".join((b",", numbers)) if start else numbers
        yield b"]"
    yield texts[-1]


def _listed(flat: NDArray) -> bytes:
    """A float has the digits of a double, so that a reader of doubles gets its exact value."""
    if (kind := kind_of(flat.dtype)) == "f":
        with np.errstate(invalid="ignore"):  # of a signalling NaN
            flat = flat.astype(np.float64)
    if kind == "c" or not np.isfinite(flat).all():
        return orjson.dumps(to_numbers(flat))
    return orjson.dumps(np.ascontiguousarray(flat), option=orjson.OPT_SERIALIZE_NUMPY)


def encode_msgpack(value: Any) -> list[Buffer]:
    return _with_bytes(*_msgpack_texts(value))


def encode_msgpack_by(template: Template, arrays: Sequence[NDArray]) -> list[Buffer]:
    if template.texts is None:
        template.texts = _msgpack_texts(template.write(arrays))[0]
    return _with_bytes(template.texts, arrays)


def _msgpack_texts(value: Any) -> tuple[list[bytes], list[NDArray]]:
    """The library writes a bin only with a copy of its data, so it is given a mark for each."""
    arrays: list[NDArray] = []

    def marked(array: NDArray) -> str:
        if array.nbytes > MAX_BIN_BYTES:
            raise LimitExceeded(f"A msgpack bin holds under 4 GiB. Accept {MEDIA_TYPE}.")
        arrays.append(array)
        return _MARK

    packed = msgpack.Packer(default=marked, buf_size=FIRST_BUFFER_BYTES).pack(value)
    texts: list[bytes] = packed.split(_MSGPACK_MARK)
    for at, array in enumerate(arrays):
        texts[at] += _BIN_32 + array.nbytes.to_bytes(4, "big")
    return texts, arrays


def _with_bytes(texts: list[bytes], arrays: Sequence[NDArray]) -> list[Buffer]:
    pieces: list[Buffer] = [texts[0]]
    for at, array in enumerate(arrays, 1):
        pieces += buffer_of(array), texts[at]
    return pieces


def buffer_of(array: NDArray) -> Buffer:
    """Its bytes in C order. A few are copied sooner than they are viewed."""
    if array.nbytes <= _COPIED_BYTES:
        return array.tobytes()
    return bytes_of(np.ascontiguousarray(array)).data
