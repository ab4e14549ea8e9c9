"""Python's arithmetic and conversions, as functions that give weak numbers.

An int is an int64, and a result that it cannot hold is an error. They are functions and not ops,
so that the lengths in `x[i : i + 3]` can be followed through what they are spelled in.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from opyard._array.array import Array
from opyard._array.symbol import spec_of, xp
from opyard._core.dtypes import BOOL, FLOAT64, INT64, kind_of
from opyard._core.errors import InvalidType, OutOfRange
from opyard._core.spec import Spec
from opyard_service.ir.builder import internal_call, recording_builder
from opyard_service.ir.inspection import constant_of
from opyard_service.ir.rules import Fault, Map
from opyard_service.ops.common import BUILTINS, broadcast, broadcast_axes, cast, one_of, uncast
from opyard_service.registry.op import Call

_COMPLEX128 = np.dtype("complex128")
_DTYPES = {"b": BOOL, "i": INT64, "u": INT64, "f": FLOAT64, "c": _COMPLEX128}
_EDGE = 2**63
_EXACT_IN_A_FLOAT = 2**53
_OVERFLOW = "A traced Python int is an int64, which cannot hold this result. Use a float."
_NEGATIVE_POWER = (
    "An int to a negative power is a float, so the type of this power would depend on data. "
    "Make its base a float, as in 2.0 ** n."
)
_COMPLEX_POWER = (
    "A negative number to a fractional power is complex, so the type of this power would depend "
    "on data. Make its base complex, as in complex(x) ** 0.5."
)

_OVERFLOWS = """
#ifdef __CUDACC__
INLINE int add_overflows(int64_t a, int64_t b) { const int64_t r = (uint64_t)a + b; return ((a ^ r) & (b ^ r)) < 0; }
INLINE int sub_overflows(int64_t a, int64_t b) { const int64_t r = (uint64_t)a - b; return ((a ^ b) & (a ^ r)) < 0; }
INLINE int mul_overflows(int64_t a, int64_t b) { return __mul64hi(a, b) != (int64_t)((uint64_t)a * b) >> 63; }
#else
INLINE int add_overflows(int64_t a, int64_t b) { return __builtin_add_overflow(a, b, &a); }
INLINE int sub_overflows(int64_t a, int64_t b) { return __builtin_sub_overflow(a, b, &a); }
INLINE int mul_overflows(int64_t a, int64_t b) { return __builtin_mul_overflow(a, b, &a); }
#endif
"""  # noqa: E501
_SIGNS = {"add": "+", "sub": "-", "mul": "*"}
_UFUNCS = {"add": "add", "sub": "subtract", "mul": "multiply"}


@BUILTINS.op(
    internal=True,
    no_grad=True,
    folds_lengths=True,
    non_contiguous=True,
    promote=uncast,
    axis_rule=broadcast_axes,
)
def checked_arithmetic(x1: Spec, x2: Spec, name: str) -> Spec:
    """The sum, difference or product of int64s, which never wraps."""
    return Spec(broadcast(x1, x2), INT64, weak=True)


@checked_arithmetic.reference
def checked_reference(xp: Any, x1: Any, x2: Any, *, out: Any, name: str) -> None:
    ufunc = getattr(xp, _UFUNCS[name])
    if x1.dtype != object:  # lengths, which are only folded where they fit
        rough = ufunc(x1.astype(FLOAT64), x2.astype(FLOAT64))
        if (abs(rough - ufunc(x1, x2)) > _EDGE / 2).any():
            raise OutOfRange(_OVERFLOW)
    ufunc(x1, x2, out=out)


@checked_arithmetic.loop
def checked_loop(call: Call) -> Map:
    name = call.attrs["name"]
    fault = Fault(f"{name}_overflows({{0}}, {{1}})", OutOfRange, _OVERFLOW)
    return Map(f"{{0}} {_SIGNS[name]} {{1}}", fault=fault, helpers=_OVERFLOWS)


@BUILTINS.op(
    internal=True,
    non_contiguous=True,
    axis_rule=broadcast_axes,
    loop_rule=lambda _: Map(("{0}", "{1}")),
)
def from_parts(real: Spec, imag: Spec) -> Spec:
    """A complex128 of two float64s. Multiplying an infinite part by 1j would make a NaN."""
    return Spec(broadcast(real, imag), _COMPLEX128)


@from_parts.reference
def from_parts_reference(xp: Any, real: Any, imag: Any, *, out: Any) -> None:
    out.real[...], out.imag[...] = real, imag


def _require(condition: Any, kind: str, message: str) -> None:
    if constant_of(condition) is not True:
        xp.require(condition, message, kind)


def _kind(*numbers: Any) -> str:
    """Of the type that Python computes in: int, float or complex."""
    return max(("i", *(kind_of(x.dtype) for x in numbers)), key="buifc".index)


def _as(kind: str, x: Any) -> Any:
    if kind == "i" and kind_of(x.dtype) == "u" and x.itemsize == INT64.itemsize:
        _require(x < np.uint64(_EDGE), "overflow", _OVERFLOW)
    return cast(x, _DTYPES[kind])


def _alike(*numbers: Any, least: str = "i") -> list[Any]:
    kind = max(least, _kind(*numbers), key="ifc".index)
    return [_as(kind, x) for x in numbers]


def _weak(x: Any) -> Any:
    return x if spec_of(x).weak else xp.as_weak(x)


def _real(name: str, *numbers: Any, kinds: str = "if") -> list[Any]:
    if (kind := _kind(*numbers)) not in kinds:
        raise InvalidType(f"Python's {name} takes no {'float' if kind == 'f' else 'complex'}.")
    return _alike(*numbers)


def _ring(name: str, a: Any, b: Any) -> Any:
    a, b = _alike(*map(recording_builder().array, (a, b)))
    if a.dtype != INT64:
        return getattr(operator, name)(a, b)
    return internal_call(checked_arithmetic, a, b, name=name)[0]


def _truediv(a: Any, b: Any) -> Any:
    a, b = _alike(a, b, least="f")
    _require(b != 0, "division", "division by zero")
    return a / b


def _floordiv(a: Any, b: Any) -> Any:
    a, b = _real("//", a, b)
    _require(b != 0, "division", "division by zero")
    if a.dtype == INT64 and constant_of(b) in (None, -1):
        _require((a != -_EDGE) | (b != -1), "overflow", _OVERFLOW)
    return a // b


def _mod(a: Any, b: Any) -> Any:
    a, b = _real("%", a, b)
    _require(b != 0, "division", "modulo by zero")
    return a % b


def _shifted(is_left: bool, a: Any, b: Any) -> Any:
    a, b = _real("shift", a, b, kinds="i")
    _require(b >= 0, "value", "negative shift count")
    if not is_left:
        return a >> b
    _require((shifted := a << b) >> b == a, "overflow", _OVERFLOW)
    return shifted


def _bitwise(function: Callable[..., Any], a: Any, b: Any) -> Any:
    are_bools = a.dtype == b.dtype == BOOL
    return function(a, b) if are_bools else function(*_real("bit logic", a, b, kinds="i"))


def _compared(function: Callable[..., Any], a: Any, b: Any) -> Any:
    """An int and a float are compared exactly, even where the float would round the int."""
    if function not in (operator.eq, operator.ne):
        _real("order", a, b)
    if {kind_of(a.dtype), kind_of(b.dtype)} != {"i", "f"} or any(map(_is_small, (a, b))):
        return function(*_alike(a, b))
    x, y = _alike(a, b)
    exact = function(cast(a, INT64), cast(b, INT64))
    past_int64 = function(kind_of(a.dtype) == "f", kind_of(b.dtype) == "f")
    return xp.where(x == y, xp.where(x == float(_EDGE), past_int64, exact), function(x, y))


def _is_small(x: Any) -> bool:
    known = constant_of(x)
    return known is not None and abs(known) < _EXACT_IN_A_FLOAT


def _negated(x: Any) -> Any:
    return _ring("sub", 0, x) if _kind(x) == "i" else -x


def _magnitude(x: Any) -> Any:
    if _kind(x) == "i":
        return xp.maximum(_as("i", x), _negated(x))
    if _kind(x) == "c":
        _require(xp.isfinite(abs(x)) | ~xp.isfinite(x), "overflow", "absolute value too large")
    return abs(x)


def _to_int(rounding: Callable[..., Any], x: Any) -> Any:
    if _kind(x) == "i":
        return _as("i", x)
    (x,) = _real("int", x)
    _require(x == x, "value", "cannot convert float NaN to integer")
    whole = rounding(x)
    fits = (whole >= float(-_EDGE)) & (whole < float(_EDGE))
    _require(fits, "overflow", "This float is infinite, or too large for a traced Python int.")
    return cast(whole, INT64)


def _to_float(x: Any) -> Any:
    if _kind(x) == "c":
        raise InvalidType("float() takes no complex number. Take its real part.")
    return cast(x, FLOAT64)


def _to_complex(a: Any, b: Any) -> Any:
    real, imag = (cast(xp.real(x), FLOAT64) for x in (a, b))
    real = real - xp.imag(b) if _kind(b) == "c" else real
    imag = imag + xp.imag(a) if _kind(a) == "c" else imag
    return internal_call(from_parts, real, imag)[0]


def _item(x: Any) -> Any:
    return x if x.dtype == BOOL else _alike(x)[0]


def _is_integer(x: Any) -> Any:
    (x,) = _real("is_integer", x)
    return xp.isfinite(x) & (xp.floor(x) == x)


_UNARY: dict[str, Callable[..., Any]] = {
    "neg": _negated,
    "pos": lambda x: _alike(x)[0],
    "abs": _magnitude,
    "invert": lambda x: ~_real("~", x, kinds="i")[0],
    "real": lambda x: xp.real(*_alike(x)),
    "imag": lambda x: xp.imag(*_alike(x)),
    "conjugate": lambda x: xp.conj(*_alike(x)),
    "is_integer": _is_integer,
    "item": _item,
    "bool": lambda x: cast(x, BOOL),
    "float": _to_float,
    "complex": lambda x: cast(x, _COMPLEX128),
    **{x: functools.partial(_to_int, xp[x]) for x in ("trunc", "floor", "ceil", "round")},
}
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_BINARY: dict[str, Callable[..., Any]] = {
    **{name: functools.partial(_ring, name) for name in _SIGNS},
    "truediv": _truediv,
    "floordiv": _floordiv,
    "mod": _mod,
    "complex": _to_complex,
    "lshift": functools.partial(_shifted, True),
    "rshift": functools.partial(_shifted, False),
    **{x: functools.partial(_bitwise, getattr(operator, f"__{x}__")) for x in ("and", "or", "xor")},
    **{x: functools.partial(_compared, getattr(operator, x)) for x in _COMPARISONS},
}


@BUILTINS.function("python_operator")
def python_operator(x1: Array, x2: Array | None = None, *, name: str) -> Any:
    """Python's operator or conversion of this name, such as "floordiv", "neg" or "float"."""
    one_of("name", name, _UNARY if x2 is None else _BINARY)
    return _weak(_UNARY[name](x1) if x2 is None else _BINARY[name](x1, x2))


@BUILTINS.function("python_power")
def python_power(x1: Array, x2: Array, kind: str | None = None) -> Any:
    """Python's `**`, whose type may depend on the values. `kind` is the one that it must have, as
    NumPy's letter. By default constants decide, and otherwise it has its operands' type."""
    own, base, exponent = _kind(x1, x2), constant_of(x1), constant_of(x2)
    if kind is None and exponent is not None and own == "i":
        kind = "f" if exponent < 0 else "i"
    elif kind is None and own == "f" and None not in (base, exponent):
        kind = "c" if -np.inf < base < 0 and exponent % 1 > 0 else "f"
    one_of("kind", kind := kind or own, list("ifc"["ifc".index(own) :]))
    if own == "i" and kind != "i":
        _require(x2 <= 0, "value", _NEGATIVE_POWER)
    return _weak(_POWERS[kind](*_alike(x1, x2, least=kind)))


def _integer_power(base: Any, exponent: Any) -> Any:
    if constant_of(exponent) == 2:
        return _ring("mul", base, base)
    _require(exponent >= 0, "value", _NEGATIVE_POWER)
    result, rough = base**exponent, cast(base, FLOAT64) ** cast(exponent, FLOAT64)
    _require(abs(rough - result) < _EDGE / 2, "overflow", _OVERFLOW)
    return result


def _float_power(base: Any, exponent: Any) -> Any:
    known = constant_of(exponent)
    if known is None or known < 0:
        is_pole = (base == 0) & (exponent < 0) & xp.isfinite(exponent)
        _require(~is_pole, "division", "zero to a negative power")
    if known is None or known % 1:
        is_fraction = exponent % 1 > 0
        _require(~(is_fraction & (base < 0) & xp.isfinite(base)), "value", _COMPLEX_POWER)
        base = xp.where(is_fraction, abs(base), base)  # a square root would keep the sign of -0
    result = base**exponent
    if known is None or not 0 <= known <= 1:
        overflows = xp.isinf(result) & xp.isfinite(base) & xp.isfinite(exponent)
        _require(~overflows, "overflow", "Numerical result out of range")
    return result


def _complex_power(base: Any, exponent: Any) -> Any:
    is_pole = (base == 0) & ((xp.real(exponent) < 0) | (xp.imag(exponent) != 0))
    _require(~is_pole, "division", "zero to a negative or complex power")
    result = base**exponent
    overflows = xp.isinf(result) & xp.isfinite(base) & xp.isfinite(exponent)
    _require(~overflows, "overflow", "complex exponentiation")
    return result


_POWERS = {"i": _integer_power, "f": _float_power, "c": _complex_power}
_MOST_DIGITS = 308
_SPLITTER = 2.0**27 + 1


@BUILTINS.function("python_round")
def python_round(x: Array, digits: int) -> Any:
    """Python's `round(x, digits)`. A float is rounded by its exact value, so 0.285 goes down."""
    (x,), digits = _real("round", x), int(digits)
    if x.dtype == INT64:
        return _weak(x if digits >= 0 else _rounded_int(x, 10 ** min(-digits, 20)))
    if abs(digits) > _MOST_DIGITS:
        return _weak(x if digits > 0 else xp.where(xp.isfinite(x), x * 0.0, x))
    scale = 10.0 ** abs(digits)
    scaled = x * scale if digits >= 0 else x / scale
    excess = _excess(x, scale, scaled) if digits >= 0 else -_excess(scaled, scale, x)
    is_false_tie = (scaled % 1 == 0.5) & (excess != 0)
    whole = xp.where(is_false_tie, xp.floor(scaled) + (excess > 0), xp.round(scaled))
    rounded = xp.copysign(whole / scale if digits >= 0 else whole * scale, x)
    return _weak(xp.where(abs(scaled) < _EXACT_IN_A_FLOAT, rounded, x))


def _rounded_int(x: Any, unit: int) -> Any:
    if unit >= _EDGE:
        half = min(unit // 2, _EDGE - 1)
        _require((x <= half) & (x >= -half), "overflow", _OVERFLOW)
        return x * 0
    quotient, rest = x // unit, x % unit
    return _ring("mul", quotient + (rest + quotient % 2 > unit // 2), unit)


def _excess(a: Any, b: float, near: Any) -> Any:
    """`a * b - near`, with the bits that the product would round away, by Dekker's method."""
    (a_high, a_low), (b_high, b_low) = _halves(a), _halves(b)
    return a_high * b_high - near + a_high * b_low + a_low * b_high + a_low * b_low


def _halves(x: Any) -> tuple[Any, Any]:
    high = x * _SPLITTER - (x * _SPLITTER - x)
    return high, x - high
