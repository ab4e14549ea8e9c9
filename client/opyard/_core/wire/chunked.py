"""Frames and other bodies over HTTP, which carries them in chunks of any size."""

from collections.abc import Generator, Iterable, Iterator
from typing import Any

from opyard._core.dtypes import NDArray
from opyard._core.errors import Malformed
from opyard._core.limits import LIMITS, WIDEST
from opyard._core.wire.frames import (
    PREFIX,
    UNLIMITED,
    Allocator,
    Piece,
    Refused,
    clamp_bools,
    lengths,
    memory,
    parse,
)
from opyard._core.wire.unpacking import Reserve

_CHUNK_BYTES = 2**20


def chunks(pieces: Iterable[Piece]) -> Iterator[bytes]:
    """Regroup buffers into chunks of a size that HTTP libraries can copy cheaply."""
    pending: list[memoryview] = []
    size = 0
    for piece in map(memory, pieces):
        for start in range(0, len(piece), _CHUNK_BYTES):
            pending.append(piece[start : start + _CHUNK_BYTES])
            size += len(pending[-1])
            if size >= _CHUNK_BYTES:
                yield b"".join(pending)
                pending, size = [], 0
    if pending:
        yield b"".join(pending)


def truncated(what: str, missing: int) -> Malformed:
    return Malformed(f"The {what} is truncated: {missing} or more bytes are missing.")


def overlong(what: str) -> Malformed:
    return Malformed(f"The body goes on after its {what} has ended.")


class Assembler:
    """Decodes one frame from chunks of any size."""

    def __init__(self, allocate: Allocator, limit: int = UNLIMITED) -> None:
        self._decoder = decode_frame(allocate, limit)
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
            raise overlong("frame")

    def _advance(self) -> None:
        try:
            self._wanted = next(self._decoder)
        except StopIteration as finished:
            self._wanted, self._message = None, finished.value
        except Refused as refused:
            raise refused.error from None

    def finish(self) -> Any:
        if self._wanted is not None:
            raise truncated("frame", len(self._wanted))
        return self._message


def decode_frame(
    allocate: Allocator, limit: int, reserve: Reserve | None = None
) -> Generator[memoryview, None, Any]:
    """Read one frame: yields each buffer for the caller to fill, and returns the message."""
    prefix = bytearray(PREFIX.size)
    yield memoryview(prefix)
    header_bytes, payload = lengths(prefix, limit, reserve)
    header = bytearray(header_bytes)
    yield memoryview(header)
    limits = WIDEST if limit == UNLIMITED else LIMITS
    message, tensors = parse(header, payload, allocate, limits, reserve)
    yield from filling(tensors)
    return message


def filling(tensors: Iterable[NDArray]) -> Iterator[memoryview]:
    """The memory of each tensor in turn, for the caller to fill from the wire."""
    for array in tensors:
        yield memory(array)
        if array.dtype.kind == "b":
            clamp_bools(array)
