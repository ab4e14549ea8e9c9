"""Calls that have been prepared, by the bytes of their headers: a frame's, or KServe's JSON.

A header holds only the dtype and shape of each tensor, so a caller's loop sends the same one again
and again, or one that differs only in those. What is remembered follows from its bytes and the
registry alone. It holds no tensor and nothing of the caller, whose scopes and resident arrays are
looked at in each call.
"""

import operator
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple, TypeAlias

from opyard._core.cache import Cache
from opyard._core.dtypes import DType, NDArray
from opyard._core.spec import Shape
from opyard._core.wire import frames
from opyard_service.api.routing import Answer, Context, Found, Outcome, Prepared

Key: TypeAlias = tuple[bytes, Hashable, int]
"""A header, what else tells its call apart, and the registry's generation."""
Outline: TypeAlias = tuple[bytes, int]
"""A header less the dtypes and shapes of its tensors, and the registry's generation."""

CAPACITY = 2**17
LONGEST_HEADER = 2**12
_OVERHEAD = 256  # what an entry weighs beyond its header's bytes
_SENT_ONCE = frozenset({"request_id", "free", "id"})
_LAYOUT = operator.attrgetter("shape", "dtype")


class PreparedCall(NamedTuple):
    found: Found
    answer: Answer
    layout: list[tuple[Shape, DType]]
    """Of the message's tensors."""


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

    def begin(
        self,
        context: Context,
        found: Found,
        key: Key,
        message: Any,
        tensors: Sequence[NDArray],
        outline: Outline | None = None,
    ) -> Outcome:
        """Answer a message that is not known. Its call is kept only if each of its tensors is just
        an input, since the values of one that decides a shape are part of what was prepared."""
        route, parameters = found
        if not isinstance(begun := route.begin(context, message, parameters), Prepared):
            return begun
        if _may_be_kept(key, message) and _are_same(tensors, begun.arrays):
            self._keep(key, found, begun.answer, tensors)
            if outline and begun.takes_any_arrays:
                self._by_outline.put(outline, (found, begun.answer), weight=len(key[0]) + _OVERHEAD)
        return begun.answer(context, begun.arrays)

    def _keep(
        self, key: Key, found: Found, answer: Answer, tensors: Sequence[NDArray]
    ) -> PreparedCall:
        call = PreparedCall(found, answer, list(map(_LAYOUT, tensors)))
        return self.put(key, call, weight=len(key[0]) + _OVERHEAD)


def _may_be_kept(key: Key, message: dict[str, object]) -> bool:
    return len(key[0]) <= LONGEST_HEADER and _SENT_ONCE.isdisjoint(message)


def _are_same(tensors: Sequence[NDArray], others: Sequence[NDArray]) -> bool:
    return len(tensors) == len(others) and all(map(operator.is_, tensors, others))
