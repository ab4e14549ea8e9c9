"""`Length`: a symbolic integer that behaves as the int it stands for."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from opyard._core.lengths.guards import GUARDS, Guards
from opyard._core.lengths.owner import Owner, Unknown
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


def length_of(x: Integer, owner: Owner | None = None) -> Any:
    """A `Length`, or an int for a constant."""
    if type(x) is not Polynomial:
        return x
    length = Length(x, owner)
    return length if x.depth <= _MOST_DEPTH else int(length)


def structure(x: Any) -> Any:
    """`x` with polynomials in place of its lengths: a key that hashes without fixing them."""
    if type(x) is Length:
        return x.polynomial
    if isinstance(x, tuple | list):
        return getattr(x, "_make", tuple)([n if type(n) is int else structure(n) for n in x])
    return x


def _multiply(guards: Guards, a: Integer, b: Integer) -> Integer:
    if type(a) is Polynomial and type(b) is Polynomial:
        degree = sum(max(map(len, terms_of(x))) for x in (a, b))
        if len(a.terms) * len(b.terms) > _MOST_TERMS or degree > _MOST_DEGREE:
            return guards.fix(a) * guards.fix(b)
    return multiply(a, b)


def _floor_divide(guards: Guards, a: Integer, b: Integer) -> Integer:
    if _are_equal(guards, b, 0) if type(b) is Polynomial else not b:
        raise ZeroDivisionError("integer division or modulo by zero")
    return floor_divide(a, b)


def _remainder(guards: Guards, a: Integer, b: Integer) -> Integer:
    return add(a, _multiply(guards, _floor_divide(guards, a, b), b), -1)


def _is_at_least(guards: Guards, a: Integer, b: Integer) -> bool:
    gap = add(a, b, -1)
    return guards.is_natural(gap) if type(gap) is Polynomial else gap >= 0  # type: ignore[operator]


def _are_equal(guards: Guards, a: Integer, b: Integer) -> bool:
    """Code compares with 0 or 1 to find a special case, and with another length to require it."""
    if type(gap := add(a, b, -1)) is not Polynomial:
        return gap == 0
    is_special = any(type(x) is int and x <= 1 for x in (a, b))
    return guards.is_zero(gap, is_likely=not is_special)


def _operator(
    plain: Callable[[Any, Any], Any],
    symbolic: Callable[[Any, Integer, Integer], Any] | None = None,
    *,
    reflected: bool = False,
) -> Callable[["Length", Any], Any]:
    """Beside another integer it is `symbolic`. Beside any other number, the length is fixed."""

    def method(self: "Length", other: Any) -> Any:
        owner = self.owner
        is_alike = type(other) is Length and other.owner is owner
        if symbolic and (is_alike or type(other) in (int, bool)):
            pair = self.polynomial, other.polynomial if is_alike else int(other)
            guards = owner or GUARDS.get(None)  # which a sum can do without
            try:
                return length_of(symbolic(guards, *(pair[::-1] if reflected else pair)), owner)
            except Unknown:
                pass
        if takes_lengths(other) or other is None or other is ... or isinstance(other, str | slice):
            return plain(other, int(self)) if type(other) is str and reflected else NotImplemented
        if type(other) is float and math.isinf(other) and plain in _COMPARISONS:
            return plain(0, other)
        return self._evaluated(plain, *((other, self) if reflected else (self, other)))

    return method


def _operators(*functions: Any) -> tuple[Callable[["Length", Any], Any], ...]:
    return _operator(*functions), _operator(*functions, reflected=True)


def takes_lengths(x: Any) -> bool:
    """Whether a `Length` leaves its operators to it."""
    return getattr(type(x), "_takes_lengths", False)


_COMPARISONS = (operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge)


class Length:
    """Sums, products and floor quotients stay symbolic. A comparison gives the hint's answer, and
    records a guard. Any other use **fixes** the length: it takes the hint, and guards that value.
    So code that was written for ints stays right, and only needs more plans.

    It is no subclass of int, or C code would read its value with no guard.
    """

    __slots__ = ("owner", "polynomial")

    def __init__(self, polynomial: Polynomial, owner: Owner | None = None) -> None:
        """The server's have no owner, and use whichever guards are being recorded."""
        self.polynomial, self.owner = polynomial, owner

    @property
    def guards(self) -> Guards:
        return self.owner or GUARDS.get()

    def _evaluated(self, function: Callable[..., Any], *operands: Any) -> Any:
        if self.owner and (found := self.owner.evaluate(function, *operands)) is not NotImplemented:
            return found
        return function(*(int(x) if type(x) is Length else x for x in operands))

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """For `isinstance(length, int)`."""
        return int

    def __index__(self) -> int:
        return self.guards.fix(self.polynomial)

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
        """A user's code may compute with the text, so that must have the value."""
        has_value = self.owner and not self.owner.supposes(self.polynomial.symbols)
        return str(self) if has_value else repr(self.polynomial)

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
        if any(map(takes_lengths, inputs)):
            return NotImplemented
        return self._evaluated(functools.partial(getattr(ufunc, method), **kwargs), *inputs)

    def __bool__(self) -> bool:
        return not _are_equal(self.guards, self.polynomial, 0)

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

    __add__, __radd__ = _operators(operator.add, lambda _, a, b: add(a, b))
    __sub__, __rsub__ = _operators(operator.sub, lambda _, a, b: add(a, b, -1))
    __mul__, __rmul__ = _operators(operator.mul, _multiply)
    __floordiv__, __rfloordiv__ = _operators(operator.floordiv, _floor_divide)
    __mod__, __rmod__ = _operators(operator.mod, _remainder)
    __truediv__, __rtruediv__ = _operators(operator.truediv)
    __rpow__ = _operator(operator.pow, reflected=True)
    __lshift__, __rlshift__ = _operators(operator.lshift)
    __rshift__, __rrshift__ = _operators(operator.rshift)
    __and__, __rand__ = _operators(operator.and_)
    __or__, __ror__ = _operators(operator.or_)
    __xor__, __rxor__ = _operators(operator.xor)
    __eq__ = _operator(operator.eq, _are_equal)
    __ne__ = _operator(operator.ne, lambda guards, a, b: not _are_equal(guards, a, b))
    __ge__ = _operator(operator.ge, _is_at_least)
    __le__ = _operator(operator.le, lambda guards, a, b: _is_at_least(guards, b, a))
    __gt__ = _operator(operator.gt, lambda guards, a, b: not _is_at_least(guards, b, a))
    __lt__ = _operator(operator.lt, lambda guards, a, b: not _is_at_least(guards, a, b))
