"""`Length`: a symbolic integer that behaves as the int it stands for."""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from opyard._core.lengths.guards import GUARDS
from opyard._core.lengths.polynomials import (
    Integer,
    Polynomial,
    add,
    floor_divide,
    multiply,
    terms_of,
)

_MOST_TERMS = 256
_MOST_DEPTH = 48
_MOST_DEGREE = 64
"""Past these an expression is replaced by its value, so that none grows without bound."""


def length_of(x: Integer) -> Any:
    """A `Length`, or an int for a constant."""
    if type(x) is not Polynomial:
        return x
    return Length(x) if x.depth <= _MOST_DEPTH else GUARDS.get().fix(x)


def structure(x: Any) -> Any:
    """`x` with polynomials in place of its lengths: a key that hashes without fixing them."""
    if type(x) is Length:
        return x.polynomial
    if isinstance(x, tuple | list):
        return getattr(x, "_make", tuple)([n if type(n) is int else structure(n) for n in x])
    return x


def _multiply(a: Integer, b: Integer) -> Integer:
    if type(a) is Polynomial and type(b) is Polynomial:
        degree = sum(max(map(len, terms_of(x))) for x in (a, b))
        if len(a.terms) * len(b.terms) > _MOST_TERMS or degree > _MOST_DEGREE:
            return GUARDS.get().fix(a) * GUARDS.get().fix(b)
    return multiply(a, b)


def _floor_divide(a: Integer, b: Integer) -> Integer:
    if not length_of(b):
        raise ZeroDivisionError("integer division or modulo by zero")
    return floor_divide(a, b)


def _is_natural(x: Integer) -> bool:
    return GUARDS.get().is_natural(x) if type(x) is Polynomial else x >= 0  # type: ignore[operator]


def _are_equal(a: Integer, b: Integer) -> bool:
    """Code compares with 0 or 1 to find a special case, and with another length to require it."""
    if type(gap := add(a, b, -1)) is not Polynomial:
        return gap == 0
    is_special = any(type(x) is int and x <= 1 for x in (a, b))
    return GUARDS.get().is_zero(gap, is_likely=not is_special)


def _operator(
    plain: Callable[[Any, Any], Any],
    symbolic: Callable[[Integer, Integer], Any] | None = None,
    *,
    reflected: bool = False,
) -> Callable[["Length", Any], Any]:
    """Beside another integer it is `symbolic`. Beside any other number, the length is fixed."""

    def method(self: "Length", other: Any) -> Any:
        if symbolic and type(other) in (int, Length, bool):
            pair = self.polynomial, structure(other) if type(other) is Length else int(other)
            return length_of(symbolic(*(pair[::-1] if reflected else pair)))
        if _takes_lengths(other) or other is None or other is ... or isinstance(other, str | slice):
            return plain(other, int(self)) if type(other) is str and reflected else NotImplemented
        is_infinite = type(other) is float and math.isinf(other) and plain in _COMPARISONS
        value = 0 if is_infinite else int(self)
        other = int(other) if type(other) is Length else other
        return plain(other, value) if reflected else plain(value, other)

    return method


def _operators(*functions: Any) -> tuple[Callable[["Length", Any], Any], ...]:
    return _operator(*functions), _operator(*functions, reflected=True)


def _takes_lengths(x: Any) -> bool:
    return getattr(type(x), "takes_lengths", False)


_COMPARISONS = (operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge)


class Length:
    """Sums, products and floor quotients stay symbolic. A comparison gives the hint's answer, and
    records a guard. Any other use **fixes** the length: it takes the hint, and guards that value.
    So code that was written for ints stays right, and only needs more plans.

    It is no subclass of int, or C code would read its value with no guard.
    """

    __slots__ = ("polynomial",)

    def __init__(self, polynomial: Polynomial) -> None:
        self.polynomial = polynomial

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """For `isinstance(length, int)`."""
        return int

    def __index__(self) -> int:
        return GUARDS.get().fix(self.polynomial)

    __int__ = __index__

    def __float__(self) -> float:
        return float(int(self))

    def __hash__(self) -> int:
        return hash(int(self))

    def __format__(self, spec: str) -> str:
        return format(int(self), spec)

    def __str__(self) -> str:
        return str(int(self))

    def __repr__(self) -> str:
        return repr(self.polynomial)

    def __reduce_ex__(self, _: object) -> tuple[Any, ...]:
        return int, (int(self),)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(int, name):
            raise AttributeError(f"'int' object has no attribute {name!r}")
        return getattr(int(self), name)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return np.array(int(self), dtype)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        """By way of `__array__` it would promote as an int64, and not as a Python int."""
        if any(map(_takes_lengths, inputs)):
            return NotImplemented
        plain = (int(x) if type(x) is Length else x for x in inputs)
        return getattr(ufunc, method)(*plain, **kwargs)

    def __bool__(self) -> bool:
        return not _are_equal(self.polynomial, 0)

    def __neg__(self) -> Any:
        return self * -1

    def __invert__(self) -> Any:
        return -1 - self

    def __abs__(self) -> Any:
        return self if self >= 0 else -self

    def __pos__(self) -> "Length":
        return self

    __trunc__ = __floor__ = __ceil__ = __pos__

    def __round__(self, digits: int | None = None) -> Any:
        return self if digits is None else round(int(self), digits)

    def __pow__(self, exponent: Any) -> Any:
        if type(exponent) is int and 0 <= exponent <= _MOST_DEGREE:
            return math.prod([self] * exponent)
        return _operator(operator.pow)(self, exponent)

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> tuple[Any, Any]:
        return other // self, other % self

    __add__, __radd__ = _operators(operator.add, add)
    __sub__, __rsub__ = _operators(operator.sub, lambda a, b: add(a, b, -1))
    __mul__, __rmul__ = _operators(operator.mul, _multiply)
    __floordiv__, __rfloordiv__ = _operators(operator.floordiv, _floor_divide)
    __mod__, __rmod__ = _operators(
        operator.mod, lambda a, b: add(a, _multiply(_floor_divide(a, b), b), -1)
    )
    __truediv__, __rtruediv__ = _operators(operator.truediv)
    __rpow__ = _operator(operator.pow, reflected=True)
    __lshift__, __rlshift__ = _operators(operator.lshift)
    __rshift__, __rrshift__ = _operators(operator.rshift)
    __and__, __rand__ = _operators(operator.and_)
    __or__, __ror__ = _operators(operator.or_)
    __xor__, __rxor__ = _operators(operator.xor)
    __eq__ = _operator(operator.eq, _are_equal)
    __ne__ = _operator(operator.ne, lambda a, b: not _are_equal(a, b))
    __ge__ = _operator(operator.ge, lambda a, b: _is_natural(add(a, b, -1)))
    __le__ = _operator(operator.le, lambda a, b: _is_natural(add(b, a, -1)))
    __gt__ = _operator(operator.gt, lambda a, b: not _is_natural(add(b, a, -1)))
    __lt__ = _operator(operator.lt, lambda a, b: not _is_natural(add(a, b, -1)))
