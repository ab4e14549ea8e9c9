"""What the evaluator has in place of a Python value that depends on data."""

from dataclasses import dataclass
from typing import Any, NoReturn

from opyard._array.symbol import Symbol
from opyard._core.errors import InvalidType
from opyard._core.lengths import Length, Real, is_supposed


class Refusal(InvalidType):
    """NumPy would run this code, and a trace cannot."""


class Retrial(BaseException):
    """A step appends or draws what its loop has not provided for, so that is traced again."""

    def __init__(self, source: object) -> None:
        self.source = source


@dataclass(frozen=True, eq=False)
class Either:
    """One of two values that no one array can stand for, such as None or an array. Code that uses
    it is traced for each, under the flag."""

    flag: Any
    if_true: Any
    if_false: Any

    @property
    def sides(self) -> tuple[Any, Any]:
        return self.if_true, self.if_false

    def may_be(self, value: Any) -> bool:
        return any(x.may_be(value) if type(x) is Either else x is value for x in self.sides)

    def __bool__(self) -> NoReturn:
        raise Undecided(self)


class Undecided(Refusal):
    def __init__(self, either: Either) -> None:
        super().__init__(
            "The type, the shape or the identity of a value here depends on data. Give it the same "
            "kind of value on every path, and before the loop that sets it."
        )
        self.either = either


def is_traced(value: Any) -> bool:
    """Whether only a call's data gives it."""
    return isinstance(value, Symbol) or (type(value) is Length and is_supposed(value))


def holds_traced(value: Any, *, or_symbolic: bool = False) -> bool:
    if isinstance(value, slice):
        value = value.start, value.stop, value.step
    elif isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, tuple | list):
        return any(holds_traced(each, or_symbolic=or_symbolic) for each in value)
    return is_traced(value) or (or_symbolic and type(value) in (Length, Real))
