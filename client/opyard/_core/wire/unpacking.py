"""Parsing msgpack within limits.

One byte can become a list of some sixty, so bytes alone are no limit. The library's hooks would
come too late, since they see a list only once it has ended, so what it holds is counted first.
"""

import os
import re
from collections.abc import Callable
from typing import Any, TypeAlias

import msgpack
import numpy as np

from opyard._core.dtypes import DType, NDArray
from opyard._core.errors import Error, LimitExceeded, Malformed
from opyard._core.limits import LIMITS, Limits, exceeded
from opyard._core.spec import Shape

Body: TypeAlias = bytes | bytearray | memoryview
Allocator: TypeAlias = Callable[[Shape, DType], NDArray]
Reserve: TypeAlias = Callable[[int], None]
"""Is told of bytes that a parser is about to take, and raises if there is no room for them."""
ExtHook: TypeAlias = Callable[[int, bytes], Any]

SHORT_BYTES = 2**16
"""A message of no more is parsed at once, and reserves no memory, so that a full server can
still be asked to free some."""
MAX_MAP_LENGTH = 2**17
CONTAINER_WEIGHT = 8

_CONTAINER_BYTES, _ITEM_BYTES = 192, 80  # in CPython
_LONGEST_SCALAR = 32
_MSGPACK_DEPTH = 1024  # of the library's parser
_STEP = 2**14
_BIN_KEY, _EXTENSION_OF_16 = os.urandom(8), b"\xd8\0"
_AS_BYTES = "Send tensors as bytes."
_UNWORDED = {msgpack.FormatError: "a byte is not valid", msgpack.StackError: "it nests too deep"}

# By the first byte: how many more there are, if that is fixed.
_FIXED = {0xA0 + length: length for length in range(32)}
_FIXED |= {0xCA: 4, 0xCB: 8} | {0xCC + at: 2 ** (at % 4) for at in range(8)}
_FIXED |= {0xD4 + at: 1 + 2**at for at in range(5)}
_SCALARS = re.compile(
    rb"(?:[\x00-\x7f\xc0-\xc3\xe0-\xff]++|%b)*+"
    % b"|".join(rb"\x%02x.{%d}" % each for each in _FIXED.items()),
    re.DOTALL,
)
# By the first byte: the width of the length that follows it.
_CONTAINERS = {0xDC: 2, 0xDD: 4, 0xDE: 2, 0xDF: 4}
_EXTENSIONS = {0xC7: 1, 0xC8: 2, 0xC9: 4}
_BINS = {0xC4: 1, 0xC5: 2, 0xC6: 4}
_STRINGS = {0xD9: 1, 0xDA: 2, 0xDB: 4}
_WIDTHS = _BINS | _STRINGS | _CONTAINERS | _EXTENSIONS
_MAPS = {*range(0x80, 0x90), 0xDE, 0xDF}


class Census:
    """Counts what a message holds, as its bytes come."""

    def __init__(self, most: int) -> None:
        """It reads no further than `most` items."""
        self.items = 0
        """Each list or map counts as its length and `CONTAINER_WEIGHT`."""
        self.at = 0
        """Where the next item begins, which may be past the bytes that have come."""
        self._most = most
        self._object_bytes = self._text_bytes = 0

    def parsed_bytes(self, size: int) -> int:
        """Of a message of that size. One emoji widens every character of a string."""
        return size + self._object_bytes + 3 * min(self._text_bytes, size)

    def count(self, data: Body) -> None:
        while self.next_long_bin(data):
            pass

    def next_long_bin(self, data: Body) -> tuple[int, slice] | None:
        """Count on as far as one, and give where it begins and where its data is."""
        while self.at < len(data) and self.items <= self._most:
            # In steps, since a match holds Python's lock.
            scalars = _SCALARS.match(data, self.at, step := self.at + SHORT_BYTES)
            assert scalars is not None
            self.at = start = scalars.end()
            if start > step - _LONGEST_SCALAR:
                continue
            if start >= len(data) or (first := data[start]) in _FIXED:
                break  # it has ended, or is cut short
            width = _WIDTHS.get(first, 0)
            if (at := start + 1 + width) > len(data):
                break
            length = int.from_bytes(data[start + 1 : at], "big") if width else first & 0x0F
            if first in _CONTAINERS or not width:
                self.at = at
                self.items += length + CONTAINER_WEIGHT
                slots = 3 * length if first in _MAPS else length
                self._object_bytes += _CONTAINER_BYTES + slots * _ITEM_BYTES
                continue
            self.at = at + length + (first in _EXTENSIONS)
            if first in _STRINGS:
                self._text_bytes += length
            elif first in _BINS and length > SHORT_BYTES:
                return start, slice(at, self.at)
        return None

    def require_within_limit(self) -> None:
        if self.items > self._most:
            detail = f"The message holds too many lists and items: over {self._most:,}. {_AS_BYTES}"
            raise exceeded("msgpack_items", detail)


def unpack(
    data: Body,
    ext_hook: ExtHook = msgpack.ExtType,
    limits: Limits = LIMITS,
    reserve: Reserve | None = None,
) -> Any:
    """Parse msgpack, with limits, since a short header can claim a huge length."""
    size, most = len(data), limits.msgpack_items
    reserve = reserve if size > SHORT_BYTES else None
    # A short message cannot claim many, even if each list that is open claims its whole length.
    if reserve or (size * _MSGPACK_DEPTH > most and _most_claimed(bytes(data)) > most):
        (census := Census(most)).count(data)
        census.require_within_limit()
        if reserve:
            reserve(census.parsed_bytes(size))
    return _parsed(data, ext_hook, limits)


def unpack_from(
    read_into: Callable[[memoryview], int], most_bytes: int, reserve: Reserve, allocate: Allocator
) -> Any:
    """Parse a message of at most so many bytes as it is read. No bytes at all are an empty map.

    The library would copy a long bin, holding Python's lock, and a tensor would be copied again. So
    each is read into an array of its own, comes as a memoryview of that, and leaves the library an
    extension that no message has.
    """
    census, rest, step = Census(LIMITS.msgpack_items), bytearray(), memoryview(bytearray(_STEP))
    bins: dict[bytes, memoryview] = {}
    while count := read_into(step):
        if len(rest) > SHORT_BYTES:
            reserve(count + count // 8)  # by which a bytearray grows ahead
        rest += step[:count]
        while found := census.next_long_bin(rest):
            start, span = found
            if (length := span.stop - span.start) > most_bytes:
                continue  # it cannot end
            key = _BIN_KEY + len(bins).to_bytes(8)
            bins[key] = data = allocate((length,), np.dtype(np.uint8)).data
            early = rest[span]
            data[: len(early)] = early
            if len(early) + read_into(data[len(early) :]) < length:
                raise Malformed("The msgpack does not parse: it ends within a bin.")
            rest[start : span.stop] = extension = _EXTENSION_OF_16 + key
            census.at = start + len(extension)
        census.require_within_limit()
    if len(rest) > SHORT_BYTES:
        reserve(census.parsed_bytes(len(rest)))

    def hook(code: int, key: bytes) -> Any:
        return bins.pop(key) if key in bins else msgpack.ExtType(code, key)

    return _parsed(rest, hook, LIMITS) if rest else {}


def _parsed(data: Body, ext_hook: ExtHook, limits: Limits) -> Any:
    size = len(data)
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


def _most_claimed(data: bytes) -> int:
    """Were each byte to begin a list, which claims 15 items at most unless a length follows."""
    with_lengths = sum(map(data.count, _CONTAINERS))
    return len(data) * (with_lengths + 15 + CONTAINER_WEIGHT)
