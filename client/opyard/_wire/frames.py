"""The stream's framing: a prefix, a msgpack header, and then each tensor's bytes, uncopied.

In the header, a tensor is a msgpack extension that holds its dtype and shape. The bytes follow in
the order in which the extensions appear.
"""

import functools
import struct
import sys
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import Any, TypeAlias

import msgpack
import numpy as np

from opyard._dtypes import DType, NDArray, bytes_of, name_of
from opyard._errors import Error, LimitExceeded, Malformed
from opyard._limits import LIMITS, WIDEST, Limits, exceeded, require_rank
from opyard._spec import Shape, Spec
from opyard._wire.census import holds_more_than
from opyard._wire.literals import encode_complex

MEDIA_TYPE = "application/vnd.opyard.frames"
UPGRADE = "opyard-frames/1"
MAGIC = b"OPY1"
PREFIX = struct.Struct("<4sIQ")  # magic, header bytes, tensor bytes
TENSOR_EXTENSION = 1
MAX_MAP_LENGTH = 2**17
UNLIMITED = sys.maxsize

Allocator: TypeAlias = Callable[[Shape, DType], NDArray]
Buffer: TypeAlias = bytes | memoryview

_MSGPACK_DEPTH = 1024  # of the library's parser
_AS_BYTES = "Send tensors as bytes."
_UNWORDED = {msgpack.FormatError: "a byte is not valid", msgpack.StackError: "it nests too deep"}


class Refused(Exception):
    """A frame's header was refused. Skipping `unread` bytes reaches the next frame."""

    def __init__(self, error: Error, unread: int) -> None:
        self.error = error
        self.unread = unread


def encode(message: Any) -> tuple[list[Buffer], int]:
    """The buffers to send, and their total length."""
    buffers: list[Buffer] = [b""]

    def extension(value: Any) -> Any:
        if isinstance(value, complex):
            return encode_complex(value)
        if not isinstance(value, np.ndarray):
            raise TypeError(f"A {type(value).__name__} cannot be sent.")
        description = _describe(value.dtype, value.shape)  # which also checks the dtype
        if value.size:
            buffers.append(_memory(np.ascontiguousarray(value)))
        return description

    header = msgpack.Packer(default=extension, buf_size=1024).pack(message)
    payload = sum(map(len, buffers))
    buffers[0] = PREFIX.pack(MAGIC, len(header), payload) + header
    return buffers, PREFIX.size + len(header) + payload


def decode(allocate: Allocator, limit: int = UNLIMITED) -> Generator[memoryview, None, Any]:
    """Read one frame: yields each buffer for the caller to fill, and returns the message.

    `limit` is on the bytes of all its tensors, since an allocator sees only one at a time. A frame
    with none is a reply, and may be as large in every way as its server saw fit.
    """
    limits = WIDEST if limit == UNLIMITED else LIMITS
    prefix = bytearray(PREFIX.size)
    yield memoryview(prefix)
    magic, header_bytes, payload = PREFIX.unpack(prefix)
    if magic != MAGIC:
        raise Malformed(f"A frame starts with {MAGIC!r}, not {magic!r}.")
    if header_bytes > limits.frame_header_bytes:
        detail = f"A frame's header has at most {limits.frame_header_bytes:,} bytes."
        raise Refused(exceeded("frame_header_bytes", detail), header_bytes + payload)
    if payload > limit:
        detail = (
            f"The tensors need {payload:,} bytes of memory, "
            f"and the server's --memory-limit is {limit:,}."
        )
        raise Refused(LimitExceeded(detail), header_bytes + payload)
    header = bytearray(header_bytes)
    yield memoryview(header)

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
        tensors.append(allocate(shape, dtype))
        return tensors[-1]

    try:
        message = unpack(header, tensor, limits)
        if unclaimed:
            raise Malformed(f"The frame has {unclaimed} more bytes than its tensors' shapes take.")
    except Error as error:
        tensors.clear()
        raise Refused(error, payload) from None
    yield from filling(tensors)
    return message


def filling(tensors: Iterable[NDArray]) -> Iterator[memoryview]:
    """The memory of each tensor in turn, for the caller to fill from the wire."""
    for array in tensors:
        if array.size:
            yield _memory(array)
            if array.dtype.kind == "b":
                # Generated code takes a bool to be 0 or 1, and the wire may hold any byte.
                np.minimum(array.view(np.uint8), 1, out=array.view(np.uint8))


def unpack(
    data: bytes | bytearray,
    ext_hook: Callable[[int, bytes], Any] = msgpack.ExtType,
    limits: Limits = LIMITS,
) -> Any:
    """Parse msgpack, with limits, since a short header can claim a huge length."""
    size, most = len(data), limits.msgpack_items
    # A short message cannot claim many, even if each list that is open claims its whole length.
    if size * _MSGPACK_DEPTH > most and holds_more_than(most, data):
        detail = f"The message holds too many lists and items: over {most:,}. {_AS_BYTES}"
        raise exceeded("msgpack_items", detail)
    try:
        return msgpack.unpackb(
            data,
            ext_hook=ext_hook,
            max_array_len=min(size, limits.msgpack_list_length),
            max_map_len=min(size, MAX_MAP_LENGTH),
        )
    except Error:
        raise
    except MemoryError:  # which would end a stream without a word
        raise LimitExceeded("The message's lists need more memory than there is.") from None
    except (ValueError, TypeError) as error:
        if f"max_array_len({limits.msgpack_list_length})" in str(error):
            detail = f"A list has at most {limits.msgpack_list_length:,} items. {_AS_BYTES}"
            raise exceeded("msgpack_list_length", detail) from None
        reason = _UNWORDED.get(type(error), error)
        raise Malformed(f"The msgpack does not parse: {reason}.") from None


def _memory(array: NDArray) -> memoryview:
    return (array if array.dtype.isbuiltin == 1 else bytes_of(array)).data.cast("B")


@functools.lru_cache(maxsize=1024)
def _describe(dtype: DType, shape: Shape) -> msgpack.ExtType:
    return msgpack.ExtType(TENSOR_EXTENSION, msgpack.packb((name_of(dtype), shape)))


@functools.lru_cache(maxsize=1024)
def _read_description(code: int, description: bytes) -> tuple[Shape, DType, int]:
    match code, unpack(description):
        case 1, [str(dtype), list(shape)]:
            spec = Spec(shape, dtype)
            return spec.shape, spec.dtype, spec.nbytes
    raise Malformed("A tensor in a frame is msgpack extension 1, holding [dtype, shape].")


class Filler:
    """Fills the buffers that a decoder yields from chunks of any size, as HTTP brings them."""

    def __init__(self, decoder: Generator[memoryview, None, Any], what: str) -> None:
        self._decoder, self._what = decoder, what
        self._wanted: memoryview | None = next(self._decoder)
        self._message: Any = None

    def feed(self, chunk: bytes) -> None:
        rest = memoryview(chunk)
        while self._wanted is not None and (rest or not self._wanted):
            count = min(len(rest), len(self._wanted))
            self._wanted[:count] = rest[:count]
            self._wanted, rest = self._wanted[count:], rest[count:]
            if not self._wanted:
                self._advance()
        if rest:
            raise Malformed(f"The body goes on after its {self._what} has ended.")

    def _advance(self) -> None:
        try:
            self._wanted = next(self._decoder)
        except StopIteration as finished:
            self._wanted, self._message = None, finished.value
        except Refused as refused:
            raise refused.error from None

    def finish(self) -> Any:
        if self._wanted is not None:
            raise Malformed(
                f"The {self._what} is truncated: {len(self._wanted)} or more bytes are missing."
            )
        return self._message


class Assembler(Filler):
    """Decodes one frame."""

    def __init__(self, allocate: Allocator, limit: int = UNLIMITED) -> None:
        super().__init__(decode(allocate, limit), "frame")
