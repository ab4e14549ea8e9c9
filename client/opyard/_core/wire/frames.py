"""The stream's framing: a prefix, a msgpack header, and then each tensor's bytes, uncopied.

In the header, a tensor is a msgpack extension that holds its dtype and shape. The bytes follow in
the order in which the extensions appear.
"""

import functools
import math
import struct
import sys
from collections.abc import Callable, Collection, Sequence
from typing import Any, TypeAlias

import msgpack
import numpy as np

from opyard._core.dtypes import DType, NDArray, as_dtype, bytes_of, name_of
from opyard._core.errors import Error, LimitExceeded, Malformed
from opyard._core.limits import LIMITS, Limits, exceeded, require_rank
from opyard._core.spec import Shape, Spec, as_shape
from opyard._core.wire.literals import encode_complex
from opyard._core.wire.unpacking import SHORT_BYTES, Reserve, unpack
from opyard._core.wire.unpacking import Allocator as Allocator

MEDIA_TYPE = "application/vnd.opyard.frames"
UPGRADE = "opyard-frames/1"
MAGIC = b"OPY1"
PREFIX = struct.Struct("<4sIQ")  # magic, header bytes, tensor bytes
TENSOR_EXTENSION = 1
UNLIMITED = sys.maxsize
_FEW_TENSORS = 64
FIRST_BUFFER_BYTES = 1024  # of a packer, which would take 256 KiB

Buffer: TypeAlias = bytes | memoryview
Piece: TypeAlias = Any
"""A `Buffer` or a contiguous array. System calls take either, and `memory` gives its bytes."""


class Refused(Exception):
    """A frame's header was refused. Skipping `unread` bytes reaches the next frame."""

    def __init__(self, error: Error, unread: int) -> None:
        self.error = error
        self.unread = unread


def encode(message: Any) -> tuple[list[Piece], int]:
    """The buffers to send, and their total length."""
    buffers: list[Piece] = [b""]
    payload = 0

    def extension(value: Any) -> Any:
        nonlocal payload
        if isinstance(value, np.ndarray):
            description, dtype, nbytes = _describe(value.dtype, value.shape)
            buffers.append(np.ascontiguousarray(value, dtype))
            payload += nbytes
            return description
        if isinstance(value, complex):
            return encode_complex(value)
        raise TypeError(f"A {type(value).__name__} cannot be sent.")

    header = msgpack.Packer(default=extension, buf_size=FIRST_BUFFER_BYTES).pack(message)
    buffers[0] = head = PREFIX.pack(MAGIC, len(header), payload) + header
    return buffers, len(head) + payload


class Template:
    """Writes messages that differ only in their tensors' data, so their header is packed once."""

    def __init__(self, write: Callable[[Sequence[NDArray]], dict[str, Any]]) -> None:
        """`write` puts the tensors into a message, in order. Their specs must never change."""
        self.write = write
        self._packed: tuple[Piece, int] | None = None
        self.texts: list[bytes] | None = None
        """For plain msgpack or KServe: the bytes that go around those of its tensors."""

    def encode(self, tensors: Sequence[NDArray]) -> tuple[list[Piece], int]:
        if self._packed is None:
            buffers, total = encode(self.write(tensors))
            self._packed = buffers[0], total
        head, total = self._packed
        return [head, *map(np.ascontiguousarray, tensors)], total


def lengths(
    prefix: bytes | bytearray, limit: int, reserve: Reserve | None = None
) -> tuple[int, int]:
    """Of a frame's header, and of its tensors.

    `limit` is on the bytes of all its tensors, since an allocator sees only one at a time. A frame
    with none is a reply, and may be as large in every way as its server saw fit.
    """
    magic, header_bytes, payload = PREFIX.unpack(prefix)
    if magic != MAGIC:
        raise Malformed(f"A frame starts with {MAGIC!r}, not {magic!r}.")
    if header_bytes > LIMITS.frame_header_bytes and limit != UNLIMITED:
        detail = f"A frame's header has at most {LIMITS.frame_header_bytes:,} bytes."
        raise Refused(exceeded("frame_header_bytes", detail), header_bytes + payload)
    if payload > limit:
        detail = (
            f"The tensors need {payload:,} bytes of memory, "
            f"and the server's --memory-limit is {limit:,}."
        )
        raise Refused(LimitExceeded(detail), header_bytes + payload)
    if header_bytes > SHORT_BYTES and reserve:
        try:
            reserve(2 * header_bytes)  # it is gathered, and then joined
        except LimitExceeded as error:
            raise Refused(error, header_bytes + payload) from None
    return header_bytes, payload


def parse(
    header: bytes | bytearray,
    payload: int,
    allocate: Allocator,
    limits: Limits,
    reserve: Reserve | None = None,
) -> tuple[Any, list[NDArray]]:
    """The message, and the tensors in it, which are still to be filled."""
    tensors: list[NDArray] = []
    unclaimed = payload

    def tensor(code: int, description: bytes) -> NDArray:
        nonlocal unclaimed
        shape, dtype, nbytes = _read_description(code, description)
        if len(shape) > limits.rank:  # which spares each tensor a call
            require_rank(len(shape), limits)
        unclaimed -= nbytes
        if unclaimed < 0:
            raise Malformed(
                f"The frame has {payload} bytes of tensors, too few for {Spec(shape, dtype)}."
            )
        tensors.append(array := allocate(shape, dtype))
        return array

    try:
        message = unpack(header, tensor, limits, reserve)
        if unclaimed:
            raise Malformed(f"The frame has {unclaimed} more bytes than its tensors' shapes take.")
        if reserve:
            reserve_small(tensors, reserve)
    except Error as error:
        tensors.clear()
        raise Refused(error, payload) from None
    return message, tensors


def reserve_small(tensors: Collection[NDArray], reserve: Reserve) -> None:
    """A server's allocator counts no small tensor, but a message may have thousands."""
    if len(tensors) > _FEW_TENSORS:
        reserve(sum(each.nbytes for each in tensors if each.nbytes < SHORT_BYTES))


def clamp_bools(array: NDArray) -> None:
    """Generated code takes a bool to be 0 or 1, and the wire may hold any byte."""
    np.minimum(array.view(np.uint8), 1, out=array.view(np.uint8))


def memory(piece: Piece) -> memoryview:
    return bytes_of(piece).data if isinstance(piece, np.ndarray) else memoryview(piece)


@functools.lru_cache(maxsize=1024)
def _describe(dtype: DType, shape: Shape) -> tuple[msgpack.ExtType, DType, int]:
    """The extension, the dtype in native byte order, and the length in bytes."""
    name = name_of(dtype)
    packed = msgpack.Packer(buf_size=FIRST_BUFFER_BYTES).pack((name, shape))
    nbytes = math.prod(shape) * dtype.itemsize
    return msgpack.ExtType(TENSOR_EXTENSION, packed), as_dtype(name), nbytes


@functools.lru_cache(maxsize=1024)
def _read_description(code: int, description: bytes) -> tuple[Shape, DType, int]:
    pair = unpack(description)
    is_pair = code == TENSOR_EXTENSION and type(pair) is list and len(pair) == 2
    if is_pair and type(pair[0]) is str and type(pair[1]) is list:
        shape, dtype = as_shape(pair[1]), as_dtype(pair[0])
        return shape, dtype, math.prod(shape) * dtype.itemsize
    raise Malformed("A tensor in a frame is msgpack extension 1, holding [dtype, shape].")
