"""`Real`: a float that a traced function has computed from its lengths, such as `1 / n`."""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from opyard._core.lengths.length import Length, takes_lengths
from opyard._core.lengths.owner import Owner
from opyard._core.lengths.polynomials import Applied, of_atom


def _fixing(function: Any) -> Callable[..., Any]:
    return lambda self, *others: function(float(self), *others)


def _operator(function: Callable[[Any, Any], Any], *, reflected: bool = False) -> Any:
    def method(self: "Real", other: Any) -> Any:
        if takes_lengths(other) and type(other) is not Real:
            return NotImplemented
        pair = (other, self) if reflected else (self, other)
        result = self.owner.evaluate(function, *pair)
        return function(*map(plain, pair)) if result is NotImplemented else result

    return method


def _operators(function: Callable[[Any, Any], Any]) -> tuple[Any, Any]:
    return _operator(function), _operator(function, reflected=True)


class Real:
    """Arithmetic gives another, and beside an array it is an input, which the client computes for
    each call. Any other use fixes the lengths that it came from."""

    __slots__ = ("atom", "owner")
    _takes_lengths = True

    def __init__(self, atom: Applied, owner: Owner) -> None:
        self.atom, self.owner = atom, owner

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """For `isinstance(real, float)`."""
        return float

    def __float__(self) -> float:
        for symbol in self.atom.symbols:
            self.owner.fix(of_atom(symbol))  # type: ignore[arg-type]
        value: float = self.owner.hints[self.atom]
        return value

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(float, name):
            raise AttributeError(f"'float' object has no attribute {name!r}")
        return getattr(float(self), name)

    def __reduce_ex__(self, _: object) -> tuple[Any, ...]:
        return float, (float(self),)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return np.array(float(self), dtype)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        """By way of `__array__` it would promote as a float64, and not as a Python float."""
        if any(takes_lengths(x) and type(x) is not Real for x in inputs):
            return NotImplemented
        return getattr(ufunc, method)(*map(plain, inputs), **kwargs)

    def __neg__(self) -> Any:
        return self * -1.0

    def __pos__(self) -> "Real":
        return self

    __add__, __radd__ = _operators(operator.add)
    __sub__, __rsub__ = _operators(operator.sub)
    __mul__, __rmul__ = _operators(operator.mul)
    __truediv__, __rtruediv__ = _operators(operator.truediv)
    __floordiv__, __rfloordiv__ = _operators(operator.floordiv)
    __mod__, __rmod__ = _operators(operator.mod)
    __pow__, __rpow__ = _operators(operator.pow)
    __divmod__, __rdivmod__ = _operators(divmod)
    __eq__, __ne__ = _operator(operator.eq), _operator(operator.ne)
    __lt__, __le__ = _operator(operator.lt), _operator(operator.le)
    __gt__, __ge__ = _operator(operator.gt), _operator(operator.ge)
    __abs__, __bool__, __int__, __hash__ = map(_fixing, (abs, bool, int, hash))
    __round__, __format__, __repr__ = map(_fixing, (round, format, repr))
    __trunc__, __floor__, __ceil__ = map(_fixing, (math.trunc, math.floor, math.ceil))


def plain(x: Any) -> Any:
    """Python's own number in place of a symbolic one, which is then fixed."""
    return x.__class__(x) if type(x) in (Length, Real) else x
