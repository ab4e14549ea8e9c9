"""Where a request's body ends: after its Content-Length, or after its last chunk."""

import re
from collections.abc import Sequence

from opyard._core.dtypes import NDArray
from opyard._core.errors import Malformed
from opyard._core.wire.channel import Channel
from opyard_service.api.transports.bodies import Body, Bound
from opyard_service.api.transports.http.heads import MAX_HEAD_BYTES, Head, unparsed

_CONTINUE = b"HTTP/1.1 100 Continue\r\n\r\n"
_CHUNK_SIZE = re.compile(rb"([0-9A-Fa-f]{1,16})(?:[ \t]*;[^\r\n]*)?\r\n")
_LONGEST_LINE = 4096


class RequestBody(Body):
    """Its bytes go from the socket straight to where they are wanted."""

    def __init__(self, channel: Channel, head: Head) -> None:
        self._channel = channel
        self.length = self._left = head.length or 0
        """Of the body, or of the present chunk."""
        self._has_more_chunks = head.length is None
        self._chunked_bytes = 0
        self._bound: Bound | None = None
        self._is_held_back = head.expects_continue and head.length != 0
        self._is_broken = False

    @property
    def can_be_skipped(self) -> bool:
        """If not, nothing says where the next request begins."""
        return not (self._is_held_back or self._is_broken)

    def limit(self, bound: Bound) -> None:
        bound.require(self.length)
        self._bound = bound

    def read_into(self, target: memoryview) -> int:
        done = 0
        try:
            if self._is_held_back:
                self._is_held_back = False
                self._channel.send([_CONTINUE], len(_CONTINUE))
            while done < len(target) and (self._left or self._next_chunk()):
                part = target[done : done + self._left]
                self._channel.fill(part)
                self._left -= len(part)
                done += len(part)
        except OSError:
            raise self._truncated() from None
        return done

    def fill_last(self, tensors: Sequence[NDArray], what: str) -> None:
        nbytes = sum([each.nbytes for each in tensors])
        if self._has_more_chunks or self._is_held_back or nbytes != self._left:
            super().fill_last(tensors, what)
            return
        try:
            self._channel.receive_into(tensors)
        except OSError:
            raise self._truncated() from None
        self._left = 0

    def _truncated(self) -> Malformed:
        self._is_broken = True
        return Malformed("The body is truncated.")

    def skip_rest(self) -> bool:
        """Whether its end was found."""
        if not self.can_be_skipped:
            return False
        self._bound = None
        try:
            while self._left or self._next_chunk():
                self._channel.skip(self._left)
                self._left = 0
        except Malformed:
            return False
        return True

    def _next_chunk(self) -> bool:
        if not self._has_more_chunks:
            return False
        self._is_broken = True
        if self._chunked_bytes and self._line() != b"\r\n":
            raise unparsed("a chunk is longer than its chunk size")
        if not (size := _CHUNK_SIZE.fullmatch(self._line())):
            raise unparsed("a chunk size is not valid")
        self._left = int(size[1], 16)
        self._chunked_bytes += self._left
        if not self._left:
            self._has_more_chunks = False
            self._skip_trailers()
        self._is_broken = False
        if self._bound:
            self._bound.require(self._chunked_bytes)
        return self._has_more_chunks

    def _skip_trailers(self) -> None:
        room = MAX_HEAD_BYTES
        while (line := self._line()) != b"\r\n":
            room -= len(line)
            if room < 0 or not line.endswith(b"\r\n"):
                raise unparsed("the trailers after the last chunk are too long, or not valid")

    def _line(self) -> bytes:
        return self._channel.receive_line(_LONGEST_LINE)
