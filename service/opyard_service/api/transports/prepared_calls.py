"""Calls that have been checked and bound, which a caller's loop then sends again and again.

One is found before any parsing by the bytes of its header, a frame's or KServe's, which holds only
the dtype and shape of each tensor. Otherwise it is found by its outline: the parsed message less
its tensors, its id and what it frees.

What is remembered follows from those bytes and the registry as the caller sees it. It holds no
tensor and nothing else of the caller, whose scopes and resident arrays are looked at in each call.
"""

import operator
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

import msgpack

from opyard._core.cache import Cache
from opyard._core.dtypes import DType, NDArray
from opyard._core.spec import Shape
from opyard._core.wire.frames import FIRST_BUFFER_BYTES
from opyard_service.api.requests import ENVELOPE, has_plain_envelope
from opyard_service.api.routing import Answer, Context, Found, Outcome, Prepared, Reply, is_tensor
from opyard_service.runtime.read_limit import ReadLimit

Key: TypeAlias = tuple[bytes, Hashable, int, ReadLimit | None]
"""A header or an outline, what else tells its call apart, the registry's generation, and how much
of that the caller sees."""

CAPACITY = 2**17
LONGEST_HEADER = 2**12
_OVERHEAD = 256  # what an entry weighs beyond its header's bytes
_SENT_ONCE = ENVELOPE | {"id"}
_ANY_TENSOR = msgpack.ExtType(0, b"")
_LAYOUT = operator.attrgetter("shape", "dtype")


def key_of(context: Context, text: bytes, rest: Hashable) -> Key:
    return text, rest, context.engine.registry.snapshot.generation, context.caller.owner.reads


class PreparedCall(NamedTuple):
    found: Found
    answer: Answer
    layout: list[tuple[Shape, DType]]
    """Of the message's tensors."""


class PreparedCalls(Cache[Key, PreparedCall]):
    def __init__(self) -> None:
        super().__init__(CAPACITY)
        self._by_outline: Cache[Key, tuple[Answer, bool]] = Cache(CAPACITY)
        """With whether the call is replayable."""

    def run(
        self,
        context: Context,
        found: Found,
        message: Any,
        key: Key | None = None,
        arrays: Sequence[NDArray] = (),
    ) -> Outcome:
        """Answer a message that has been parsed. `key` is its header's, and `arrays` followed that.

        A call is kept only if each of its tensors is just an input, since the values of one that
        decides a shape are part of what was prepared.
        """
        route, parameters = found
        if key and len(key[0]) > LONGEST_HEADER:
            return route.run(context, message, parameters, route.handler)
        outline, tensors = _outline(context, found, message)
        if known := outline and self._by_outline.get(outline):
            answer, is_replayable = known
            if ENVELOPE.isdisjoint(message):  # so nothing of it is left to check
                self._keep_header(key, message, found, Prepared(answer, tensors, True), arrays)
                return answer(context, tensors)
            if has_plain_envelope(message):
                return route.in_envelope(
                    context, message, parameters, answer, tensors, is_replayable
                )

        def handler(context: Context, request: Any, **parameters: str) -> Reply | Prepared:
            if known:
                return Prepared(known[0], tensors, True)
            if isinstance(begun := route.handler(context, request, **parameters), Prepared):
                self._keep_header(key, message, found, begun, arrays)
                if outline and begun.takes_any_tensors and _are_same(tensors, begun.tensors):
                    entry = begun.answer, request.is_replayable
                    self._by_outline.put(outline, entry, weight=len(outline[0]) + _OVERHEAD)
            return begun

        return route.run(context, message, parameters, handler)

    def _keep_header(
        self,
        key: Key | None,
        message: Any,
        found: Found,
        begun: Prepared,
        arrays: Sequence[NDArray],
    ) -> None:
        if key and _SENT_ONCE.isdisjoint(message) and _are_same(arrays, begun.tensors):
            call = PreparedCall(found, begun.answer, list(map(_LAYOUT, arrays)))
            self.put(key, call, weight=len(key[0]) + _OVERHEAD)


def _outline(context: Context, found: Found, message: Any) -> tuple[Key | None, list[Any]]:
    """Of a call that has one, and the tensors that it leaves out."""
    tensors: list[Any] = []
    if type(message) is not dict or not ("args" in message or "kwargs" in message):
        return None, tensors
    rest = message.copy()
    rest.pop("free", None)
    rest.pop("request_id", None)
    if type(args := rest.get("args")) is list:
        rest["args"] = _less_tensors(args, tensors)
    if type(kwargs := rest.get("kwargs")) is dict:
        rest["kwargs"] = dict(zip(kwargs, _less_tensors(kwargs.values(), tensors), strict=True))
    try:
        packed: bytes = msgpack.Packer(buf_size=FIRST_BUFFER_BYTES).pack(rest)
    except (TypeError, ValueError, OverflowError):  # it holds what no call does
        return None, tensors
    if len(packed) > LONGEST_HEADER:
        return None, tensors
    # The count tells a tensor from an extension that the caller wrote.
    place = (found[0].path, *found[1].values(), len(tensors))
    return key_of(context, packed, place), tensors


def _less_tensors(arguments: Iterable[Any], tensors: list[Any]) -> list[Any]:
    """Those go to `tensors`, also from a list of them."""
    rest: list[Any] = []
    for each in arguments:
        if is_tensor(each):
            tensors.append(each)
            rest.append(_ANY_TENSOR)
        elif type(each) is list and each and is_tensor(each[0]):
            tensors += filter(is_tensor, each)
            rest.append([_ANY_TENSOR if is_tensor(x) else x for x in each])
        else:
            rest.append(each)
    return rest


def _are_same(tensors: Sequence[Any], others: Sequence[Any]) -> bool:
    return len(tensors) == len(others) and all(map(operator.is_, tensors, others))
