"""`math` and `cmath`, which give Python's numbers, and raise where NumPy would give NaN."""

import cmath
import functools
import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from opyard._array.array import Array
from opyard._array.number import Number, complex_of, converted
from opyard._array.symbol import xp
from opyard._core.dtypes import FLOAT64
from opyard._core.errors import InvalidValue
from opyard._tracing.control_nodes import scan
from opyard._tracing.substitutes import special
from opyard._tracing.substitutes.table import Function, substitutes
from opyard._tracing.substitutes.values import (
    any_traced,
    as_integer,
    as_scalar,
    holds_traced,
    is_data,
    new_array,
    of_lengths,
    require,
    sample_of,
)


def _in_domain(flag: Any) -> None:
    require(flag, ValueError("math domain error"))


def _in_range(result: Any, *operands: Any) -> Any:
    """An infinity from finite operands is an overflow."""
    overflows = functools.reduce(xp.logical_and, map(xp.isfinite, operands), xp.isinf(result))
    require(~overflows, OverflowError("math range error"))
    return result


def _declare(dtype: Any, gives: Any, original: Function, code: Function) -> None:
    """`code` is array code for operands of `dtype`. It `gives` a Python type, or several."""

    @substitutes(original, when=any_traced)
    def call(_: Function, *args: Any, **kwargs: Any) -> Any:
        if not kwargs and not any(map(is_data, args)) and gives in (bool, float):
            return of_lengths(original, *args)
        _check_types(original, args, kwargs)
        result = code(*(xp.astype(as_scalar(x), dtype) for x in args), **kwargs)
        if isinstance(result, tuple):
            return tuple(map(_as_python, result, gives))
        return _as_python(result, gives)


def _check_types(original: Function, args: Iterable[Any], kwargs: Any) -> None:
    """The samples may lie outside its domain, or make a result of the plain operands overflow."""
    try:
        original(*map(sample_of, args), **{name: sample_of(x) for name, x in kwargs.items()})
    except (ValueError, ArithmeticError):
        return


def _as_python(result: Any, python_type: type) -> Number:
    if python_type is int:
        return converted("trunc", result)
    return converted(python_type.__name__, result)


def _checked(op: str, outside: Callable[[Any], Any]) -> Function:
    def function(x: Any) -> Any:
        _in_domain(~outside(x))
        return xp[op](x)

    return function


def _growing(op: str) -> Function:
    return lambda x: _in_range(xp[op](x), x)


_OUTSIDE: dict[str, Callable[[Any], Any]] = {
    "sqrt": lambda x: x < 0,
    **dict.fromkeys(("log2", "log10"), lambda x: x <= 0),
    "log1p": lambda x: x <= -1,
    **dict.fromkeys(("sin", "cos", "tan"), xp.isinf),
    **dict.fromkeys(("asin", "acos"), lambda x: abs(x) > 1),
    "acosh": lambda x: x < 1,
    "atanh": lambda x: abs(x) >= 1,
}
_ln = _checked("log", lambda x: x <= 0)


def _log(x: Any, base: Any = None) -> Any:
    if base is None:
        return _ln(x)
    logarithm, unit = _ln(x), _ln(base)
    require(unit != 0, ZeroDivisionError("float division by zero"))
    return logarithm / unit


def _pow(x: Any, y: Any) -> Any:
    is_fraction = y % 1 > 0
    is_pole = (x == 0) & (y < 0) & xp.isfinite(y)
    _in_domain(~(is_pole | (is_fraction & (x < 0) & xp.isfinite(x))))
    return _in_range(xp.where(is_fraction, abs(x), x) ** y, x, y)


def _divides(x: Any, y: Any) -> None:
    _in_domain(~(xp.isinf(x) | (y == 0)) | xp.isnan(x) | xp.isnan(y))


def _fmod(x: Any, y: Any) -> Any:
    _divides(x, y)
    return xp.copysign(abs(x) % abs(y), x)


def _remainder(x: Any, y: Any) -> Any:
    """From the nearest multiple, and in a tie from the even one."""
    _divides(x, y)
    size, step = abs(x), abs(y)
    rest = size % step
    is_odd = (size - rest) / 2 % step != 0
    goes_up = (rest > step - rest) | ((rest == step - rest) & is_odd)
    return xp.where(goes_up, rest - step, rest) * xp.copysign(1.0, x)


def _hypot(*coordinates: Any) -> Any:
    return functools.reduce(xp.hypot, coordinates[1:], abs(coordinates[0]))


def _is_close(a: Any, b: Any, *, rel_tol: Any = 1e-9, abs_tol: Any = 0.0) -> Any:
    for each in (rel_tol, abs_tol):
        require((each < 0) ^ True, ValueError("tolerances must be non-negative"))
    allowed = xp.maximum(xp.maximum(abs(a), abs(b)) * rel_tol, abs_tol)
    return (a == b) | (xp.isfinite(a) & xp.isfinite(b) & (abs(a - b) <= allowed))


def _ulp(x: Any) -> Any:
    size = abs(x)
    above = xp.nextafter(size, math.inf)
    step = xp.where(xp.isinf(above), size - xp.nextafter(size, 0.0), above - size)
    return xp.where(xp.isinf(size), size, step)


def _gamma(x: Any) -> Any:
    _in_domain(~((x <= 0) & (x == xp.floor(x))))
    return _in_range(special.gamma(x), x)


def _lgamma(x: Any) -> Any:
    _in_domain(~((x <= 0) & (x == xp.floor(x)) & xp.isfinite(x)))
    return _in_range(special.log_gamma(x), x)


_TOTAL = ("atan", "atan2", "asinh", "tanh", "cbrt", "erf", "erfc", "copysign", "nextafter")
_TESTS = ("isnan", "isinf", "isfinite")
_REAL: dict[str, Function] = {
    **{name: xp[name] for name in _TOTAL},
    **{name: _checked(name, outside) for name, outside in _OUTSIDE.items()},
    **{name: _growing(name) for name in ("exp", "exp2", "expm1", "sinh", "cosh")},
    "fabs": xp.abs,
    "degrees": lambda x: x * (180 / math.pi),
    "radians": lambda x: x * (math.pi / 180),
    "log": _log,
    "pow": _pow,
    "fmod": _fmod,
    "remainder": _remainder,
    "hypot": _hypot,
    "ulp": _ulp,
    "gamma": _gamma,
    "lgamma": _lgamma,
}
for _name, _code in _REAL.items():
    _declare(float, float, getattr(math, _name), _code)
_declare(float, (float, float), math.modf, np.modf)
_declare(float, (float, int), math.frexp, np.frexp)


@substitutes(math.ldexp, when=any_traced)
def _ldexp(original: Function, x: Any, i: Any, /) -> Any:
    _check_types(original, (x, i), {})
    x = xp.astype(as_scalar(x), FLOAT64)
    return converted("float", _in_range(np.ldexp(x, xp.copy(as_integer(i))), x))


@substitutes(math.dist)
def _dist(_: Function, p: Any, q: Any, /) -> Any:
    p, q = (new_array(x if isinstance(x, Array) else list(x), FLOAT64) for x in (p, q))
    require(p.shape[0] == q.shape[0], ValueError("both points must have the same dimensions"))
    largest = xp.max(gaps := abs(p - q))
    scale = xp.where((largest > 0) & xp.isfinite(largest), largest, 1.0)
    length = xp.sqrt(xp.sum(xp.square(gaps / scale))) * scale
    return converted("float", xp.where(xp.any(xp.isinf(gaps)), math.inf, length))


def _two_sum(a: Any, b: Any) -> tuple[Any, Any]:
    """The rounded sum, and what it lost."""
    share = (total := a + b) - a
    return total, (a - (total - share)) + (b - share)


@substitutes(math.fsum, when=lambda _: True)
def _fsum(original: Function, terms: Any, /) -> Any:
    """In three floats. What even they lose is counted, so a result that needs more is refused."""
    terms = terms if isinstance(terms, Array) else list(terms)
    if not holds_traced([terms]):
        return original(terms)
    terms = new_array(terms, FLOAT64)

    def step(state: Any, term: Any) -> Any:
        high, error = _two_sum(state[0], term)
        middle, error = _two_sum(state[1], error)
        low, error = _two_sum(state[2], error)
        return (high, middle, low, state[3] + abs(error)), None

    are_finite = xp.isfinite(terms)
    (high, middle, low, lost), _ = scan(step, (0.0,) * 4, xp.where(are_finite, terms, 0.0))
    others = xp.sum(xp.where(are_finite, 0.0, terms))
    require(xp.isfinite(high), OverflowError("intermediate overflow in fsum"))
    require(~xp.isnan(others) | xp.any(xp.isnan(terms)), ValueError("-inf + inf in fsum"))
    high, error = _two_sum(high, middle)
    total = high + (error + low) + others
    require(
        ~(lost > abs(total) * math.ulp(1.0)),
        InvalidValue("The terms of this fsum cancel over more digits than a trace keeps."),
    )
    return converted("float", total)


def _complex_function(op: str) -> Function:
    """Where its result is not finite for a finite operand, it has a pole or has overflowed."""

    def function(z: Any) -> Any:
        result = xp[op](z)
        if op in ("exp", "sin", "cos", "sinh", "cosh"):
            return _in_range(result, z)
        _in_domain(xp.isfinite(result) | ~xp.isfinite(z))
        return result

    return function


def _complex_log(z: Any, base: Any = None) -> Any:
    log = _complex_function("log")
    if base is None:
        return log(z)
    _in_domain(base != 1)
    return log(z) / log(base)


def _phase(z: Any) -> Any:
    return xp.atan2(xp.imag(z), xp.real(z))


def _rect(r: Any, phi: Any) -> Any:
    _in_domain(~xp.isinf(phi) | (r == 0) | xp.isnan(r))
    return complex_of(r * xp.cos(phi), xp.where(phi == 0, r * phi, r * xp.sin(phi)))


_TRIGONOMETRIC = [f"{a}{f}{h}" for a in ("", "a") for f in ("sin", "cos", "tan") for h in ("", "h")]
for _name in ("sqrt", "exp", "log10", *_TRIGONOMETRIC):
    _declare(complex, complex, getattr(cmath, _name), _complex_function(_name))
for _type, _module in ((float, math), (complex, cmath)):
    _declare(_type, bool, _module.isclose, _is_close)
    for _name in _TESTS:
        _declare(_type, bool, getattr(_module, _name), xp[_name])
_declare(complex, complex, cmath.log, _complex_log)
_declare(complex, float, cmath.phase, _phase)
_declare(complex, (float, float), cmath.polar, lambda z: (_in_range(abs(z), z), _phase(z)))
_declare(float, complex, cmath.rect, _rect)
