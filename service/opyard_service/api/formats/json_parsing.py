"""Parsing JSON within limits.

A library's parser holds Python's lock until it is done, and its result can be many times the size
of the text. So a long text is cut at commas, and the memory for the result is reserved from what
the pieces hold. Each piece is then completed with brackets, parsed, and joined to those before it.

orjson parses. Whatever it refuses or might change goes to Python's own parser, which words the
errors, takes `NaN`, keeps integers past 64 bits, and shows a key that is given twice.
"""

import contextlib
import itertools
import json
import math
import re
import sys
import uuid
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import orjson

from opyard._core.errors import LimitExceeded, Malformed, OutOfRange
from opyard._core.limits import LIMITS, exceeded
from opyard._core.wire.unpacking import MAX_MAP_LENGTH, SHORT_BYTES, Body, Reserve

PIECE_BYTES = SHORT_BYTES
_LARGE_EXPONENT = re.compile(rb"[eE]\+?\d{3}")
_ALL_BUT_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))
_LIST, _OBJECT = b"[{"
_VECTOR_BYTES = 2**12

_UNSURE = object()
_CONTAINERS = (dict, list)
_DIGITS_ALIKE = re.sub(rb"\d", b"0", re.sub(rb"[^\d.]", b",", bytes(range(256))))
_LONG_INTEGER = b"," + b"0" * 19

# A placeholder stands for the items on the other side of a cut. No request has these keys.
_BEFORE, _AFTER = (f'"{uuid.uuid4()}":'.encode() for _ in range(2))
_REOPENED = {_LIST: b"[", _OBJECT: b"{" + _BEFORE}
_PLACEHOLDER = {_LIST: b"0", _OBJECT: _AFTER + b"0"}
_CLOSED = {_LIST: b"]", _OBJECT: b"}"}

# In CPython. An item has a place in its list, and in the flat list that is made of a tensor's.
_ITEM_BYTES, _NUMBER_BYTES = 17, 32
_LONG_ITEM_BYTES = 16
"""Items of so many characters are taken for numbers of many digits, whatever their spaces."""
_BYTES_PER_MARK = {b"[": 96, b"{": 192, b":": 48, b'"': 40}


class _Piece(NamedTuple):
    stop: int
    """The position of a comma, or the end of the text."""
    unclosed: bytes
    """The brackets that are open there."""
    parsed_bytes: int
    is_fractions: bool
    """It has no string, and each of its numbers has a point."""


def decode_json(body: Body, reserve: Reserve = lambda _: None) -> Any:
    try:
        if len(body) > PIECE_BYTES:
            return _decode_long(body, reserve)
        body = bytes(body)
        _require_containers(_count(body, b"[") + _count(body, b"{"))
        if (value := _quickly(body)) is not _UNSURE:
            return value
        text = body.decode(json.detect_encoding(body), "surrogatepass")
        return _loads(text, may_overflow=bool(_LARGE_EXPONENT.search(body)))
    except (OutOfRange, LimitExceeded):
        raise
    except (ValueError, RecursionError) as error:
        raise Malformed(f"The JSON does not parse: {error}.") from None


def _require_containers(count: int) -> None:
    if count > (most := LIMITS.json_containers):
        detail = f"A JSON body has at most {most:,} lists and objects. Write data flat."
        raise exceeded("json_containers", detail)


def _finite_float(text: str) -> float:
    if math.isinf(number := float(text)):
        raise OutOfRange(f'The value {text[:40]} does not fit in float64. Write "Infinity".')
    return number


def _without_repeats(pairs: Any, found: dict[str, Any] | None = None) -> dict[str, Any]:
    found = {} if found is None else found
    for key, value in pairs:
        if key in found:
            raise ValueError(f"the key {key!r} is given twice")
        found[key] = value
    return found


# Making a decoder leaves names in Python's caches, each of which would pin a megabyte of the heap.
_DECODER = json.JSONDecoder(object_pairs_hook=_without_repeats)
_CHECKING_DECODER = json.JSONDecoder(object_pairs_hook=_without_repeats, parse_float=_finite_float)


def _loads(text: str, *, may_overflow: bool) -> Any:
    """Checking each float is slow, and only one with a large exponent can overflow."""
    return (_CHECKING_DECODER if may_overflow else _DECODER).decode(text)


def _quickly(text: bytes, is_fractions: bool = False) -> Any:
    """The value, or `_UNSURE`."""
    with contextlib.suppress(orjson.JSONDecodeError):
        value = orjson.loads(text)
        if is_fractions or not (_may_have_long_integer(text) or _may_repeat_key(text, value)):
            return value
    return _UNSURE


def _may_have_long_integer(text: bytes) -> bool:
    return _LONG_INTEGER in b"," + text.translate(_DIGITS_ALIKE)


def _may_repeat_key(text: bytes, value: Any) -> bool:
    """Not if it has a key for each colon. Those are mostly found before any long list is read."""
    missing, level = _count(text, b":"), [value] if type(value) in _CONTAINERS else []
    while missing and level:
        if missing := missing - sum(len(each) for each in level if type(each) is dict):
            items = (each.values() if type(each) is dict else each for each in level)
            level = [x for x in itertools.chain.from_iterable(items) if type(x) in _CONTAINERS]
    return missing > 0


def _count(text: bytes, mark: bytes) -> int:
    """`bytes.count` looks at one byte at a time."""
    if len(text) < _VECTOR_BYTES:
        return text.count(mark)
    return int(np.count_nonzero(np.frombuffer(text, np.uint8) == mark[0]))


def _decode_long(body: Body, reserve: Reserve) -> Any:
    if (encoding := json.detect_encoding(bytes(body[:4]))) != "utf-8":
        reserve(5 * len(body))
        body = str(body, encoding, "surrogatepass").encode("utf-8", "surrogatepass")
    pieces = list(_pieces(body))
    # One piece at a time is also held as text.
    sizes = [piece.parsed_bytes for piece in pieces]
    reserve(sum(sizes) + max(sizes))
    root, start, unclosed = None, 0, b""
    path: list[Any] = []
    for piece in pieces:
        parsed = _parse_piece(body, start, unclosed, piece)
        root = _joined(path, parsed) if path else parsed
        start, unclosed = piece.stop, piece.unclosed
        path = _reopened(root, len(unclosed))
    return root


def _pieces(body: Body) -> Iterator[_Piece]:
    at, in_string, unclosed = 0, False, bytearray()
    containers = parsed_bytes = length = 0
    is_ascii = True
    while at < len(body):
        window = bytes(body[at : at + PIECE_BYTES])
        is_last = at + len(window) == len(body)
        syntax = _blanked(window, in_string, is_last)
        # Every piece but the first begins with its comma.
        comma = -1 if is_last else syntax.rfind(b",", 1)
        syntax = syntax[:comma] if comma > 0 else syntax
        at, length = at + len(syntax), length + len(syntax)
        in_string ^= _count(syntax, b'"') % 2 == 1
        is_ascii = is_ascii and window.isascii() and not (b"\\" in window and b"\\u" in window)
        containers += _follow_brackets(syntax, unclosed)
        _require_containers(containers)
        parsed_bytes += _parsed_bytes(syntax, items := _count(syntax, b","))
        if comma > 0 or is_last:
            text_bytes = length if is_ascii else 4 * length
            has_text = length > PIECE_BYTES or b'"' in syntax
            brackets = b"" if is_last else bytes(unclosed)
            # After a cut, each number follows a comma.
            is_fractions = syntax[:1] == b"," and not has_text and _count(syntax, b".") == items
            yield _Piece(at, brackets, parsed_bytes + has_text * text_bytes, is_fractions)
            parsed_bytes, length, is_ascii = 0, 0, True


def _blanked(window: bytes, in_string: bool, is_last: bool) -> bytes:
    """With zeros for what is inside strings. An escape that is cut short is left off."""
    if not (in_string or b'"' in window):
        return window
    window = window.replace(b"\\\\", b"__").replace(b'\\"', b"__")
    parts = (window if is_last else window.removesuffix(b"\\")).split(b'"')
    strings = slice(not in_string, None, 2)
    parts[strings] = map(bytes, map(len, parts[strings]))
    return b'"'.join(parts)


def _follow_brackets(syntax: bytes, unclosed: bytearray) -> int:
    """Gives how many were opened. It is for the parser to find those that do not match."""
    if not any(map(syntax.__contains__, b"[]{}")):
        return 0
    brackets = syntax.translate(None, _ALL_BUT_BRACKETS)
    for bracket in brackets:
        if bracket in _CLOSED:
            unclosed.append(bracket)
        else:
            del unclosed[-1:]
    if len(unclosed) > sys.getrecursionlimit():
        raise ValueError("it nests too deep")
    return brackets.count(_LIST) + brackets.count(_OBJECT)


def _parsed_bytes(syntax: bytes, items: int) -> int:
    """Apart from the characters of strings. Python shares its integers of one digit."""
    spaces = _count(syntax, b" ") if len(syntax) < _LONG_ITEM_BYTES * items else 0
    numbers = min(items, max(len(syntax) - spaces - 2 * items, 0))
    marks = sum(_count(syntax, k) * nbytes for k, nbytes in _BYTES_PER_MARK.items() if k in syntax)
    return items * _ITEM_BYTES + numbers * _NUMBER_BYTES + marks


def _parse_piece(body: Body, start: int, unclosed: bytes, piece: _Piece) -> Any:
    before = b"".join(_REOPENED[each] for each in unclosed) + b"0" * bool(unclosed)
    after = b"," * (piece.stop < len(body))
    after += b"".join(_PLACEHOLDER[each] for each in piece.unclosed[-1:])
    after += b"".join(_CLOSED[each] for each in reversed(piece.unclosed))
    own = memoryview(body)[start : piece.stop]
    # orjson takes working memory of a dozen times its text, which for a long string is too much.
    is_short = len(own) <= PIECE_BYTES
    parts = (before, own, after)
    if is_short and (value := _quickly(b"".join(parts), piece.is_fractions)) is not _UNSURE:
        return value
    may_overflow = not is_short or bool(_LARGE_EXPONENT.search(own))
    try:
        text = b"".join(parts).decode("utf-8", "surrogatepass")
        return _loads(text, may_overflow=may_overflow)
    except UnicodeDecodeError as error:
        reason, offset = f"It is not UTF-8 ({error.reason})", error.start
    except json.JSONDecodeError as error:
        reason, offset = error.msg, len(text[: error.pos].encode("utf-8", "surrogatepass"))
    raise ValueError(f"{reason}: {_place(body, start + offset - len(before))}")


def _place(body: Body, at: int) -> str:
    """As the library words it."""
    line, line_start = 1, 0
    for start in range(0, at, PIECE_BYTES):
        window = bytes(body[start : min(start + PIECE_BYTES, at)])
        if breaks := window.count(b"\n"):
            line, line_start = line + breaks, start + window.rfind(b"\n") + 1
    return f"line {line} column {at - line_start + 1} (char {at})"


def _joined(path: list[Any], parsed: Any) -> Any:
    """Add a piece to the containers that were open at its start. Gives the outermost."""
    for container in path:
        if isinstance(container, list):
            inner = parsed.pop(0)
            container += parsed
            parsed = inner
        else:
            (_, parsed), *pairs = parsed.items()
            if len(_without_repeats(pairs, container)) > MAX_MAP_LENGTH:
                raise LimitExceeded(f"A JSON object has at most {MAX_MAP_LENGTH:,} keys.")
    return path[0]


def _reopened(root: Any, depth: int) -> list[Any]:
    """The containers that the next piece goes on with, less the placeholder for it."""
    path: list[Any] = []
    for _ in range(depth):
        path.append(root)
        root = root[-1] if isinstance(root, list) else next(reversed(root.values()))
    for innermost in path[-1:]:
        del innermost[-1 if isinstance(innermost, list) else next(reversed(innermost))]
    return path
