"""`Number`: a Python number that a traced function gets at run time, with Python's arithmetic."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from opyard._array.array import Array
from opyard._array.symbol import RECORDING, Backend, Tracer, is_number, spec_of, xp
from opyard._core.dtypes import kind_of
from opyard._core.errors import InvalidType, OutOfRange
from opyard._core.lengths import is_supposed

TYPES: dict[str, type] = {"b": bool, "i": int, "u": int, "f": float, "c": complex}
"""By NumPy's letter for a kind."""
_CONVERSIONS = {"bool": bool, "float": float, "complex": complex}
_INT64 = range(-(2**63), 2**63)
_FAILURES: dict[str, tuple[type[Exception], ...]] = {
    **dict.fromkeys(("truediv", "floordiv", "mod"), (ZeroDivisionError,)),
    **dict.fromkeys(("lshift", "rshift"), (ValueError,)),
}
"""What Python raises for a second operand that is not positive."""


def type_of(x: Any) -> type | None:
    """The Python type of a number, or of an array's items. In the body of an op, only that of an
    attribute is known, and of what is computed from attributes."""
    if not isinstance(x, Array):
        return x.__class__  # type: ignore[no-any-return]
    if isinstance(x, Number) and x._type:
        return x._type if x._type in TYPES.values() else None
    has_spec = not isinstance(x._backend, Tracer) or x._backend.has_specs
    return TYPES[kind_of(spec_of(x).dtype)] if has_spec else None


def _recorded(
    function: str,
    operands: list[Any],
    python_type: type | None,
    failures: tuple[type[Exception], ...] = (),
    **attributes: Any,
) -> "Number":
    if not isinstance(trace := RECORDING.get(), Tracer):
        raise InvalidType("This number was traced, and is used after its function has returned.")
    value = trace.number(function, operands, attributes, python_type, failures)
    return Number(trace, value, python_type=python_type)


def _result_type(function: Callable[..., Any], *operands: Any) -> type | None:
    """Python itself says, or raises its TypeError, given a 1 of each operand's type."""
    types = list(map(type_of, operands))
    return type(function(*(each(1) for each in types if each))) if all(types) else None


def converted(name: str, x: Any) -> "Number":
    """A number, or an array of no axes, as "bool", "float", "complex" or "item" gives it. "trunc",
    "floor", "ceil" and "round" give an int."""
    if name in _CONVERSIONS or name == "item":
        return _recorded("python_operator", [x], _CONVERSIONS.get(name) or type_of(x), name=name)
    failures = () if type_of(x) in (bool, int) else (ValueError, OverflowError)
    return _recorded("python_operator", [x], int, failures, name=name)


def complex_of(real: Any, imag: Any) -> "Number":
    """As `complex(real, imag)`."""
    return _recorded("python_operator", [real, imag], complex, name="complex")


def _is_known(x: Any) -> bool:
    return not isinstance(x, Array) and not is_supposed(x)


def _sign(x: Any) -> int:
    """The one that it seems to be meant to have, if counts are positive. 0 is neither."""
    if isinstance(x, Number):
        return x._sign
    return (x > 0) - (x < 0) if type(x) in (bool, int) else 1


def _within_int64(x: Any, name: str, beside: Any) -> Any:
    """A larger int is a float beside a float, as in Python. An int64 compares with that too."""
    if type(x) is not int or x in _INT64:
        return x
    if type_of(beside) in (bool, int) and name not in ("truediv", *_COMPARISONS):
        raise OutOfRange("A traced Python int is an int64, and this operand does not fit in one.")
    return float(x)


def _binary(name: str, a: Any, b: Any) -> "Number":
    python_type = _result_type(getattr(operator, f"__{name}__"), a, b)
    a, b = _within_int64(a, name, b), _within_int64(b, name, a)
    if name == "pow":
        return _power(a, b, python_type)
    is_safe = type(b) in (int, float) and b > 0
    failures = () if is_safe else _FAILURES.get(name, ())
    result = _recorded("python_operator", [a, b], python_type, failures, name=name)
    if name == "mul":
        result._sign = _sign(a) * _sign(b)
    elif name in ("add", "sub"):
        total = _sign(a) + (_sign(b) if name == "add" else -_sign(b))
        result._sign = (total > 0) - (total < 0)
    return result


def _power(base: Any, exponent: Any, python_type: type | None) -> "Number":
    """Its type is settled now, and the call fails if the values turn out to need another. In the
    body of an op the server settles it, since it has the attributes' values."""
    failures = (ZeroDivisionError, OverflowError)
    if python_type is int and _is_known(exponent):
        python_type, failures = (float, failures) if exponent < 0 else (int, ())  # type: ignore[assignment]
    elif not getattr(RECORDING.get(), "has_specs", True):
        return _recorded("python_power", [base, exponent], None, failures)
    elif python_type is int and _sign(exponent) < 0:
        python_type = float
    kind = next(letter for letter, each in TYPES.items() if each is python_type)
    return _recorded("python_power", [base, exponent], python_type, failures, kind=kind)


def _operator(name: str, *, reflected: bool = False) -> Callable[..., Any]:
    beside_an_array = getattr(Array, f"__{'r' * reflected}{name}__")

    def method(self: "Number", other: Any) -> Any:
        if is_number(other):
            return _binary(name, other, self) if reflected else _binary(name, self, other)
        if other is None or isinstance(other, str | list | tuple):
            return NotImplemented
        return beside_an_array(self, other)

    return method


def _operators(name: str) -> tuple[Callable[..., Any], ...]:
    """A number never changes, so `+=` makes a new one."""
    return _operator(name), _operator(name, reflected=True), _operator(name)


def _unary(name: str, function: Callable[[Any], Any]) -> Callable[..., Any]:
    def method(self: "Number") -> "Number":
        result = _recorded("python_operator", [self], _result_type(function, self), name=name)
        result._sign = -self._sign if name in ("neg", "invert") else 1
        return result

    return method


def _conversion(name: str) -> Callable[..., Any]:
    return lambda self: converted(name, self)


_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")


class Number(Array):
    """Beside other Python numbers it computes as Python does, but an int is a checked int64.
    Beside NumPy's it is a weak scalar."""

    __slots__ = ("_sign", "_type")
    __hash__ = None

    _is_number = True

    def __init__(
        self,
        backend: Backend,
        value: Any,
        *,
        read_only: str | None = None,
        python_type: type | None = None,
    ) -> None:
        """With no `python_type`, its spec says."""
        super().__init__(backend, value, read_only=read_only)
        self._type, self._sign = python_type, 1

    __add__, __radd__, __iadd__ = _operators("add")
    __sub__, __rsub__, __isub__ = _operators("sub")
    __mul__, __rmul__, __imul__ = _operators("mul")
    __truediv__, __rtruediv__, __itruediv__ = _operators("truediv")
    __floordiv__, __rfloordiv__, __ifloordiv__ = _operators("floordiv")
    __mod__, __rmod__, __imod__ = _operators("mod")
    __pow__, __rpow__, __ipow__ = _operators("pow")
    __and__, __rand__, __iand__ = _operators("and")
    __or__, __ror__, __ior__ = _operators("or")
    __xor__, __rxor__, __ixor__ = _operators("xor")
    __lshift__, __rlshift__, __ilshift__ = _operators("lshift")
    __rshift__, __rrshift__, __irshift__ = _operators("rshift")
    __eq__, __ne__, __lt__, __le__, __gt__, __ge__ = map(_operator, _COMPARISONS)
    __neg__, __pos__ = _unary("neg", operator.neg), _unary("pos", operator.pos)
    __abs__ = _unary("abs", abs)
    __invert__ = _unary("invert", lambda x: ~(+x))
    __trunc__, __floor__, __ceil__ = map(_conversion, ("trunc", "floor", "ceil"))
    real = property(_unary("real", operator.attrgetter("real")))
    imag = property(_unary("imag", operator.attrgetter("imag")))
    conjugate = _unary("conjugate", operator.methodcaller("conjugate"))
    is_integer = _unary("is_integer", lambda x: (x * 1.0).is_integer())

    def __round__(self, digits: Any = None) -> Any:
        if digits is None:
            _result_type(round, self)
            return converted("round", self)
        return _recorded("python_round", [self], _result_type(round, self, digits), digits=digits)

    def bit_length(self) -> "Number":
        _result_type(operator.methodcaller("bit_length"), self)
        powers = xp.bitwise_left_shift(1, xp.arange(64, dtype="uint64"))
        return converted("item", xp.sum(self._magnitude() >= powers))

    def bit_count(self) -> "Number":
        _result_type(operator.methodcaller("bit_count"), self)
        return converted("item", np.bitwise_count(self._magnitude()))

    def _magnitude(self) -> Any:
        """As a uint64, which holds that of the least int64 too."""
        return xp.astype(xp.abs(+self), "uint64")

    def __copy__(self, _: object = None) -> Any:
        return self

    __deepcopy__ = __copy__
