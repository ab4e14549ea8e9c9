"""Calls that the stream has prepared, by the bytes of their frames' headers.

A header holds only the dtype and shape of each tensor, so a caller's loop sends the same one again
and again, or one that differs only in those. What is remembered follows from its bytes and the
registry alone. It holds no tensor and nothing of the caller, whose scopes and resident arrays are
looked at in each call.
"""

import operator
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

from opyard._core.cache import Cache
from opyard._core.dtypes import DType, NDArray
from opyard._core.spec import Shape
from opyard._core.wire import frames
from opyard_service.api.routing import Answer, Found, Prepared

Key: TypeAlias = tuple[bytes, int, int]
"""A header, the length of its tensors, and the registry's generation."""
Outline: TypeAlias = tuple[bytes, int]
"""A header less the dtypes and shapes of its tensors, and the registry's generation."""

CAPACITY = 2**17
LONGEST_HEADER = 2**12
_OVERHEAD = 256  # what an entry weighs beyond its header's bytes
_SENT_ONCE = frozenset({"request_id", "free"})
_LAYOUT = operator.attrgetter("shape", "dtype")


class PreparedCall(NamedTuple):
    found: Found
    answer: Answer
    layout: list[tuple[Shape, DType]]
    """Of the frame's tensors."""


class PreparedCalls(Cache[Key, PreparedCall]):
    def __init__(self) -> None:
        super().__init__(CAPACITY)
        self._by_outline: Cache[Outline, tuple[Found, Answer]] = Cache(CAPACITY)

    def outline(
        self, key: Key, message: dict[str, object], tensors: Sequence[NDArray]
    ) -> Outline | None:
        """Of a message that has just been parsed, if it may differ from another in its tensors."""
        if not (tensors and _may_be_kept(key, message)):
            return None
        try:
            packed, met = frames.outline(message)
        except ValueError:  # it nests deeper than any call
            return None
        return (packed, key[2]) if _are_same(tensors, met) else None

    def alike(self, key: Key, outline: Outline, tensors: Sequence[NDArray]) -> PreparedCall | None:
        """The call, if one that differs only in its tensors' dtypes and shapes was prepared."""
        known = self._by_outline.get(outline)
        return known and self._keep(key, *known, tensors)

    def offer(
        self,
        key: Key,
        outline: Outline | None,
        message: dict[str, object],
        tensors: Sequence[NDArray],
        found: Found,
        prepared: Prepared,
    ) -> None:
        """It is kept only if each of the frame's tensors is just an input. The values of one that
        decides a shape are part of what was prepared."""
        if _may_be_kept(key, message) and _are_same(tensors, prepared.arrays):
            self._keep(key, found, prepared.answer, tensors)
            if outline and prepared.takes_any_arrays:
                weight = len(key[0]) + _OVERHEAD
                self._by_outline.put(outline, (found, prepared.answer), weight=weight)

    def _keep(
        self, key: Key, found: Found, answer: Answer, tensors: Sequence[NDArray]
    ) -> PreparedCall:
        call = PreparedCall(found, answer, list(map(_LAYOUT, tensors)))
        return self.put(key, call, weight=len(key[0]) + _OVERHEAD)


def _may_be_kept(key: Key, message: dict[str, object]) -> bool:
    return len(key[0]) <= LONGEST_HEADER and _SENT_ONCE.isdisjoint(message)


def _are_same(tensors: Sequence[NDArray], others: Sequence[NDArray]) -> bool:
    return len(tensors) == len(others) and all(map(operator.is_, tensors, others))
