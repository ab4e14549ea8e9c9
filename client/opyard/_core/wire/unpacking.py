"""Parsing msgpack within limits.

One byte can become a list of some sixty, so bytes alone are no limit. The library's hooks would
come too late, since they see a list only once it has ended, so what it holds is counted first.
"""

import re
import uuid
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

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


class _Contents(NamedTuple):
    items: int
    """Each list or map counts as its length and `CONTAINER_WEIGHT`."""
    parsed_bytes: int
    long_bins: list[tuple[int, slice]]
    """Where each begins, and where its data is."""


def unpack(
    data: Body,
    ext_hook: ExtHook = msgpack.ExtType,
    limits: Limits = LIMITS,
    reserve: Reserve | None = None,
    allocate: Allocator = np.empty,
) -> Any:
    """Parse msgpack, with limits, since a short header can claim a huge length.

    With `reserve`, a long bin comes as a memoryview of an array from `allocate`.
    """
    size, most = len(data), limits.msgpack_items
    if reserve and size > SHORT_BYTES:
        contents = _checked_contents(data, most)
        reserve(contents.parsed_bytes)
        data, ext_hook = _without_long_bins(data, contents.long_bins, ext_hook, allocate)
    # A short message cannot claim many, even if each list that is open claims its whole length.
    elif size * _MSGPACK_DEPTH > most and _most_claimed(bytes(data)) > most:
        _checked_contents(data, most)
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


def _checked_contents(data: Body, most: int) -> _Contents:
    if (contents := contents_of(data, most)).items > most:
        detail = f"The message holds too many lists and items: over {most:,}. {_AS_BYTES}"
        raise exceeded("msgpack_items", detail)
    return contents


def contents_of(data: Body, most: int) -> _Contents:
    """It reads no further than `most` items."""
    at = items = 0
    parsed_bytes = 2 * len(data)  # the copy that lacks the long bins, and the contents of the rest
    long_bins = []
    while items <= most:
        # In steps, since a match holds Python's lock.
        scalars = _SCALARS.match(data, at, at + SHORT_BYTES)
        assert scalars is not None
        if (start := scalars.end()) > at + SHORT_BYTES - _LONGEST_SCALAR:
            at = start
            continue
        if start >= len(data) or (first := data[start]) in _FIXED:
            break  # it has ended, or is cut short
        width = _WIDTHS.get(first, 0)
        at = start + 1 + width
        length = int.from_bytes(data[start + 1 : at], "big") if width else first & 0x0F
        if first in _CONTAINERS or not width:
            items += length + CONTAINER_WEIGHT
            parsed_bytes += _CONTAINER_BYTES + length * _ITEM_BYTES * (3 if first in _MAPS else 1)
            continue
        if first in _BINS and SHORT_BYTES < length <= len(data) - at:
            long_bins.append((start, slice(at, at + length)))
            parsed_bytes -= 2 * length
        elif first in _STRINGS:
            parsed_bytes += 3 * min(length, len(data) - at)  # one emoji widens every character
        at += length + (first in _EXTENSIONS)
    return _Contents(items, parsed_bytes, long_bins)


def _without_long_bins(
    data: Body, bins: list[tuple[int, slice]], ext_hook: ExtHook, allocate: Allocator
) -> tuple[Body, ExtHook]:
    """The library would copy them, holding Python's lock, and a tensor would be copied again. So
    each goes to its own array, and leaves an extension that no message has."""
    if not bins:
        return data, ext_hook
    whole, at = memoryview(data), 0
    rest: list[bytes | memoryview] = []
    arrays: dict[bytes, NDArray] = {}
    for start, span in bins:
        key = uuid.uuid4().bytes
        arrays[key] = array = allocate((span.stop - span.start,), np.dtype(np.uint8))
        array[...] = np.frombuffer(whole[span], np.uint8)
        rest += [whole[at:start], msgpack.packb(msgpack.ExtType(0, key))]
        at = span.stop

    def hook(code: int, key: bytes) -> Any:
        return arrays[key].data if key in arrays else ext_hook(code, key)

    return b"".join([*rest, whole[at:]]), hook
