"""The gzip and deflate codings of HTTP, a piece at a time."""

import itertools
import zlib
from collections.abc import Iterable, Iterator

from opyard._core.errors import Malformed
from opyard._core.wire.frames import Buffer
from opyard_service.api.transports.bodies import Body, Bound

CODINGS = {"gzip": 16 + zlib.MAX_WBITS, "deflate": zlib.MAX_WBITS}

_STEP = 2**14
_PIECE = 2**20


class Inflated(Body):
    def __init__(self, compressed: memoryview, coding: str) -> None:
        self._compressed, self._coding = compressed, coding
        self._pieces = filter(None, inflated(compressed, coding))
        self._piece = memoryview(b"")

    def limit(self, bound: Bound) -> None:
        """Measured first, so that a small body which inflates past the limit costs no memory."""
        for length in itertools.accumulate(map(len, inflated(self._compressed, self._coding))):
            bound.require(length)
            self.length = length

    def read_into(self, target: memoryview) -> int:
        done = 0
        while done < len(target) and (piece := self._piece or memoryview(next(self._pieces, b""))):
            count = min(len(piece), len(target) - done)
            target[done : done + count], self._piece = piece[:count], piece[count:]
            done += count
        return done


def inflated(body: memoryview, coding: str) -> Iterator[bytes]:
    """In small pieces, so that a reader can refuse the whole before it exists."""
    stream = zlib.decompressobj(CODINGS[coding])
    for start in range(0, len(body), _STEP):
        rest = bytes(body[start : start + _STEP])
        while rest:
            if stream.eof:  # gzip allows several members
                stream = zlib.decompressobj(CODINGS[coding])
            try:
                piece = stream.decompress(rest, _PIECE)
            except zlib.error as error:
                raise Malformed(f"The body is not valid {coding}: {error}.") from None
            yield piece
            rest = stream.unused_data if stream.eof else stream.unconsumed_tail
    if not stream.eof:
        raise Malformed(f"The body is truncated: its {coding} stream does not end.")


def deflated(pieces: Iterable[Buffer], coding: str) -> Iterator[bytes]:
    # Harder work gains little on tensors.
    stream = zlib.compressobj(zlib.Z_BEST_SPEED, wbits=CODINGS[coding])
    yield from map(stream.compress, pieces)
    yield stream.flush()
