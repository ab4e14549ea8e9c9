"""Parsing msgpack within limits.

One byte can become a list of some sixty, so bytes alone are no limit. The library's hooks would
come too late, since they see a list only once it has ended, so what it holds is counted first.
"""

import re
from collections.abc import Callable
from typing import Any

import msgpack

from opyard._errors import Error, LimitExceeded, Malformed
from opyard._limits import LIMITS, Limits, exceeded

MAX_MAP_LENGTH = 2**17
CONTAINER_WEIGHT = 8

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
_WIDTHS = {0xC4: 1, 0xC5: 2, 0xC6: 4, 0xD9: 1, 0xDA: 2, 0xDB: 4, **_CONTAINERS, **_EXTENSIONS}


def unpack(
    data: bytes | bytearray,
    ext_hook: Callable[[int, bytes], Any] = msgpack.ExtType,
    limits: Limits = LIMITS,
) -> Any:
    """Parse msgpack, with limits, since a short header can claim a huge length."""
    size, most = len(data), limits.msgpack_items
    # A short message cannot claim many, even if each list that is open claims its whole length.
    if size * _MSGPACK_DEPTH > most and _most_claimed(data) > most and holds_more_than(most, data):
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


def _most_claimed(data: bytes | bytearray) -> int:
    """Were each byte to begin a list, which claims 15 items at most unless a length follows."""
    with_lengths = sum(map(data.count, _CONTAINERS))
    return len(data) * (with_lengths + 15 + CONTAINER_WEIGHT)


def holds_more_than(most: int, data: bytes | bytearray) -> bool:
    """Each list or map counts as its length and `CONTAINER_WEIGHT`."""
    at = count = 0
    while count <= most:
        scalars = _SCALARS.match(data, at)
        assert scalars is not None
        if (at := scalars.end() + 1) > len(data) or (first := data[at - 1]) in _FIXED:
            return False  # it has ended, or is cut short
        width = _WIDTHS.get(first, 0)
        length = int.from_bytes(data[at : at + width], "big") if width else first & 0x0F
        at += width
        if first in _CONTAINERS or not width:
            count += length + CONTAINER_WEIGHT
        else:
            at += length + (first in _EXTENSIONS)
    return True
