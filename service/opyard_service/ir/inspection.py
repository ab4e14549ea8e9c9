"""What array code may ask about its inputs: an expander's or an adaptation's."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from opyard._array.symbol import Symbol, value_of
from opyard_service.ir.builder import Builder, recording_builder


class Maker(NamedTuple):
    inputs: list[Any]
    attrs: Mapping[str, Any]


def maker_of(array: Symbol, op: str) -> Maker | None:
    """The call that gave an array, if that was a call of `op`."""
    builder = array._backend
    assert isinstance(builder, Builder)
    node = builder.maker(value_of(array))
    is_it = node and node.call.op.key == op
    return Maker(builder.as_arrays(node.inputs), node.call.attrs) if node and is_it else None


def constant_of(array: Symbol) -> Any:
    """The number that an input is known to hold, or None."""
    return value_of(array).scalar


def as_length(array: Symbol, reader: str) -> int:
    """The integer in a 0-d array that decides a shape of `reader`'s, measured if need be."""
    length: int = recording_builder().resolved(value_of(array), reader).scalar
    return length
