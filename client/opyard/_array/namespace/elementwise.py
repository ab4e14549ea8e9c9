"""Functions of single elements. Most are the op of the same name."""

import math
from typing import Any

import numpy as np

from opyard._array.namespace.dtypes import converted
from opyard._array.namespace.tables import MAIN
from opyard._array.symbol import Symbol, apply, detached, xp
from opyard._core.dtypes import DType, kind_of
from opyard._core.lengths import Length, is_supposed

_ARRAYS: tuple[type[Any], ...] = (Symbol, np.ndarray, np.generic)
_UNARY = """
    abs acos acosh asin asinh atan atanh bitwise_invert ceil conj cos cosh exp expm1 floor isfinite
    isinf isnan log log1p log2 log10 logical_not negative positive reciprocal round signbit
    sin sinh sqrt square tan tanh trunc
"""
_BINARY = """
    add atan2 bitwise_and bitwise_left_shift bitwise_or bitwise_right_shift bitwise_xor copysign
    divide equal floor_divide greater greater_equal hypot less less_equal logaddexp logical_and
    logical_or logical_xor maximum minimum multiply nextafter not_equal pow remainder subtract
"""


def _declare(op: str, *, is_unary: bool) -> None:
    def unary(x: Any, /) -> Any:
        return apply(op, x)

    def binary(x1: Any, x2: Any, /) -> Any:
        return apply(op, x1, x2)

    function: Any = unary if is_unary else binary
    function.__name__, function.__doc__ = op, f"The op `{op}`, element by element."
    MAIN.function(function)


for _op in _UNARY.split():
    _declare(_op, is_unary=True)
for _op in _BINARY.split():
    _declare(_op, is_unary=False)


@MAIN.function
def sign(x: Any, /) -> Any:
    """-1, 0 or 1, or x / abs(x). Unlike in NumPy, a complex infinity has no direction."""
    if kind_of(x.dtype) != "c":
        return xp.sign(x)
    return xp.where(xp.isfinite(x), xp.sign(x), complex(math.nan, math.nan))


@MAIN.function
def real(x: Any, /) -> Any:
    """The real part, which for real numbers is `x` itself."""
    return detached(xp.real(x), ".real") if kind_of(x.dtype) == "c" else x


@MAIN.function
def imag(x: Any, /) -> Any:
    """The imaginary part."""
    return detached(xp.imag(x), ".imag")


@MAIN.function
def clip(x: Any, /, min: Any = None, max: Any = None) -> Any:
    """Keep `x` between `min` and `max`. A bound of its own kind does not widen it."""
    min, max = effective_bounds(x, min, max)
    if not any(isinstance(bound, _ARRAYS) for bound in (min, max)):
        return xp.clip(x, min, max)
    result = xp.clip(x, _signed_as(x.dtype, min), _signed_as(x.dtype, max))
    is_same_kind = (kind_of(x.dtype) == "f") == (kind_of(result.dtype) == "f")
    return converted(result, x.dtype, None, copy=None) if is_same_kind else result


def effective_bounds(x: Any, min: Any, max: Any) -> tuple[Any, Any]:
    """An int beyond the dtype bounds nothing, which the server sees only of a constant."""
    is_min_open, is_max_open = (type(n) is Length and not is_supposed(n) for n in (min, max))
    if not (is_min_open or is_max_open) or kind_of(x.dtype) not in "iu":
        return min, max
    limits = np.iinfo(x.dtype)
    return (
        None if is_min_open and min < limits.min else min,
        None if is_max_open and max > limits.max else max,
    )


def _signed_as(dtype: DType, bound: Any) -> Any:
    """A signed integer and a uint64 would promote to float64, which loses digits."""
    if not isinstance(bound, _ARRAYS) or {kind_of(bound.dtype), kind_of(dtype)} != {"i", "u"}:
        return bound
    if kind_of(dtype) == "u":
        return np.maximum(bound, 0).astype(np.uint64)
    return np.minimum(bound.astype(np.uint64), np.iinfo(np.int64).max).astype(np.int64)
