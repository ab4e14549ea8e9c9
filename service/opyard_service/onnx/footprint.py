"""How much memory an ONNX file will take once it is parsed, from a scan of its wire format.

A file's length does not tell: one byte may be an int64, and a dozen a whole node.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np
from google.protobuf.descriptor import FieldDescriptor

from opyard._core.onnx import onnx
from opyard._core.wire.unpacking import Reserve

_VARINT, _DELIMITED = 0, 2
_FIXED_LENGTHS = {1: 8, 5: 4}
_LONGEST_VARINT = 10

# These include what the conversion makes of each, and the spare room of an array that grows.
_NODE_BYTES, _MESSAGE_BYTES, _FIELD_BYTES = 4096, 512, 64
_INTEGER_BYTES = {
    FieldDescriptor.TYPE_INT32: 20,
    FieldDescriptor.TYPE_INT64: 40,
    FieldDescriptor.TYPE_UINT64: 40,
}
_STEP_BYTES = 2**20


def reserve_parsed(data: bytes, reserve: Reserve) -> None:
    """All but the text and the floats, which take the bytes that they have in the file.

    It reserves as it goes, so a file that is far too large is not scanned to its end.
    """
    owed = 0
    for nbytes in _sizes(memoryview(data)):
        if (owed := owed + nbytes) > _STEP_BYTES:
            reserve(owed)
            owed = 0
    reserve(owed)


def _sizes(model: memoryview) -> Iterator[int]:
    messages: list[tuple[memoryview, Any]] = [(model, onnx.ModelProto.DESCRIPTOR)]
    while messages:
        data, descriptor = messages.pop()
        for number, payload in _fields(data):
            yield _FIELD_BYTES
            if payload is None or (field := descriptor.fields_by_number.get(number)) is None:
                continue
            if field.message_type:
                messages.append((payload, field.message_type))
                yield _NODE_BYTES if field.name == "node" else _MESSAGE_BYTES
            elif each := _INTEGER_BYTES.get(field.type):
                yield each * int(np.count_nonzero(np.frombuffer(payload, np.uint8) < 0x80))


def _fields(data: memoryview) -> Iterator[tuple[int, memoryview | None]]:
    """Each one's number, and its bytes if it has a length. It is for the parser to find damage."""
    at = 0
    with contextlib.suppress(IndexError):
        while at < len(data):
            key, at = _varint(data, at)
            number, wire_type = divmod(key, 8)
            payload = None
            if wire_type == _DELIMITED:
                length, at = _varint(data, at)
                payload, at = data[at : at + length], at + length
            elif wire_type == _VARINT:
                _, at = _varint(data, at)
            else:
                at += _FIXED_LENGTHS.get(wire_type, 0)
            yield number, payload


def _varint(data: memoryview, start: int) -> tuple[int, int]:
    """Its value, and where it ends."""
    value = 0
    for place in range(_LONGEST_VARINT):
        value |= ((byte := data[start + place]) & 0x7F) << 7 * place
        if byte < 0x80:
            break
    return value, start + place + 1
