"""`Number`: a Python number that a traced function gets at run time."""

from collections.abc import Callable
from typing import Any

from opyard._array.array import Array
from opyard._array.symbol import is_number, xp


def _operator(name: str) -> Callable[..., Any]:
    """On Python's numbers it gives a Python number, which widens nothing."""

    def method(self: "Number", *others: Any) -> Any:
        if others and (others[0] is None or isinstance(others[0], str)):
            return NotImplemented
        result = getattr(Array, f"__{name}__")(self, *others)
        if not all(map(is_number, others)):
            return result
        weak = xp.as_weak(result)
        return Number(weak._backend, weak._value)

    return method


class Number(Array):
    __slots__ = ()
    _is_number = True


_BINARY = "add sub mul truediv floordiv mod pow and or xor lshift rshift".split()  # noqa: SIM905
_OTHERS = "eq ne lt le gt ge neg pos abs invert".split()  # noqa: SIM905
for _name in (*_BINARY, *(f"r{each}" for each in _BINARY), *_OTHERS):
    setattr(Number, f"__{_name}__", _operator(_name))
