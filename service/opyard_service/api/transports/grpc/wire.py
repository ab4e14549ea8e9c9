"""Protobuf's wire format, as far as it takes to move tensors without the library's copies."""

from collections.abc import Iterator
from typing import Any

from google.protobuf.message import DecodeError

from opyard._core.errors import LimitExceeded, Malformed
from opyard._core.limits import LIMITS, exceeded
from opyard._core.wire.unpacking import Reserve

MAX_FIELDS = 2**17

_DELIMITED = 2
_FIXED_BYTES = {1: 8, 5: 4}
_LIGHT_BYTES = 2**12
_PARSED_BYTES = 48
"""For each byte of a message. Two bytes are a whole entry of a map, and one is an int64."""
_DAMAGED = "The message is truncated, or is not this method's protobuf."


def parsed(kind: Any, data: bytes, reserve: Reserve) -> Any:
    if len(data) > (most := LIMITS.json_bytes):
        detail = f"A message has at most {most:,} bytes besides its raw_input_contents."
        raise exceeded("json_bytes", detail)
    if len(data) > _LIGHT_BYTES:
        reserve(_PARSED_BYTES * len(data))
    try:
        return kind.FromString(data)
    except (DecodeError, UnicodeDecodeError):
        raise Malformed(_DAMAGED) from None


def delimited_fields(data: bytes) -> Iterator[tuple[int, int, int, int]]:
    """Of each string or message: its number, where it and its value start, and where it ends."""
    at = 0
    for _ in range(MAX_FIELDS):
        if (start := at) == len(data):
            return
        tag, at = _varint(data, at)
        if (kind := tag & 7) == _DELIMITED:
            length, value = _varint(data, at)
            at = value + length
        elif kind in _FIXED_BYTES:
            at += _FIXED_BYTES[kind]
        elif kind == 0:
            _, at = _varint(data, at)
        else:
            raise Malformed(_DAMAGED)
        if at > len(data):
            raise Malformed(_DAMAGED)
        if kind == _DELIMITED:
            yield tag >> 3, start, value, at
    raise LimitExceeded(f"A message has fewer than {MAX_FIELDS:,} fields.")


def field_head(number: int, length: int) -> bytes:
    """What goes before a string or a message. `number` is under 16."""
    head = [number << 3 | _DELIMITED]
    while length > 127:
        head.append(length & 127 | 128)
        length >>= 7
    return bytes([*head, length])


def _varint(data: bytes, at: int) -> tuple[int, int]:
    """Its value, and where it ends."""
    value = shift = 0
    for byte in data[at : at + 10]:
        value |= (byte & 127) << shift
        at, shift = at + 1, shift + 7
        if byte < 128:
            return value, at
    raise Malformed(_DAMAGED)
