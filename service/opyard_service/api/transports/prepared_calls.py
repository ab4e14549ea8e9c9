"""Calls that the stream has prepared, by the bytes of their frames' headers.

A header holds only the dtype and shape of each tensor, so a caller's loop sends the same one again
and again. What is remembered follows from those bytes and the registry alone. It holds no tensor
and nothing of the caller, whose scopes and resident arrays are looked at in each call.
"""

import operator
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

from opyard._core.cache import Cache
from opyard._core.dtypes import DType, NDArray
from opyard._core.spec import Shape
from opyard_service.api.routing import Answer, Found, Prepared

Key: TypeAlias = tuple[bytes, int, int]
"""A header, the length of its tensors, and the registry's generation."""

CAPACITY = 2**17
LONGEST_HEADER = 2**12
_OVERHEAD = 256  # what an entry weighs beyond its header's bytes
_SENT_ONCE = frozenset({"request_id", "free"})


class PreparedCall(NamedTuple):
    found: Found
    answer: Answer
    layout: list[tuple[Shape, DType]]
    """Of the frame's tensors."""


class PreparedCalls(Cache[Key, PreparedCall]):
    def __init__(self) -> None:
        super().__init__(CAPACITY)

    def offer(
        self,
        key: Key,
        message: dict[str, object],
        tensors: Sequence[NDArray],
        found: Found,
        prepared: Prepared,
    ) -> None:
        """It is kept only if each of the frame's tensors is just an input. The values of one that
        decides a shape are part of what was prepared."""
        if len(key[0]) > LONGEST_HEADER or not _SENT_ONCE.isdisjoint(message):
            return
        if len(tensors) == len(prepared.arrays) and all(
            map(operator.is_, tensors, prepared.arrays)
        ):
            layout = [(each.shape, each.dtype) for each in tensors]
            call = PreparedCall(found, prepared.answer, layout)
            self.put(key, call, weight=len(key[0]) + _OVERHEAD)
