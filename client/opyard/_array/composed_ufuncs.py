"""The ufuncs that are no single op. Each gets operands of the dtypes of NumPy's loop."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from opyard._array.operands import cast
from opyard._array.symbol import xp
from opyard._core.dtypes import FLOAT16, FLOAT64, INT64, kind_of, widened
from opyard._core.errors import InvalidValue

_LOWEST_EXPONENT, _HIGHEST_EXPONENT = -1022, 1023  # of a normal float64


def _fmod(a: Any, b: Any) -> Any:
    if kind_of(a.dtype) == "f":
        return np.copysign(xp.remainder(abs(a), abs(b)), a)
    rest = xp.remainder(a, b)
    return xp.where((rest != 0) & ((a < 0) != (b < 0)), rest - b, rest)


def _modf(x: Any) -> tuple[Any, Any]:
    whole = xp.trunc(x)
    return xp.copysign(xp.where(xp.isinf(x), 0, x - whole), x), whole


def _ldexp(x: Any, exponent: Any) -> Any:
    """By three powers of two that a float64 holds. Only the last product can round."""
    left = cast(exponent, INT64)
    factors: list[Any] = []
    for _ in range(3):
        part = np.clip(left, _LOWEST_EXPONENT, _HIGHEST_EXPONENT)
        left, factors = left - part, [np.exp2(cast(part, FLOAT64)), *factors]
    return cast(math.prod(factors, start=cast(x, FLOAT64)), x.dtype)


def _frexp(x: Any) -> tuple[Any, Any]:
    """The logarithm may round across a power of two, which the fraction then shows."""
    wide, is_scaled = cast(x, FLOAT64), xp.isfinite(x) & (x != 0)
    guess = xp.astype(xp.where(is_scaled, xp.floor(xp.log2(abs(wide))) + 1, 0), np.intc)
    size = abs(_ldexp(wide, -guess))
    exponent = xp.where(is_scaled, guess + (size >= 1) - (size < 0.5), 0)
    return _ldexp(x, -exponent), exponent


def _spacing(x: Any) -> Any:
    """NumPy steps away from zero, but upward in float16."""
    end = math.inf if x.dtype == FLOAT16 else cast(xp.where(x < 0, -math.inf, math.inf), x.dtype)
    return xp.where(xp.isinf(x), math.nan, xp.nextafter(x, end) - x)


def _logaddexp2(a: Any, b: Any) -> Any:
    x, y = (cast(each, widened(a.dtype)) for each in (a, b))
    gap = xp.where(x == y, 0, -abs(x - y))  # equal infinities have no difference
    return cast(xp.maximum(x, y) + xp.log1p(xp.exp2(gap)) * math.log2(math.e), a.dtype)


def _lcm(a: Any, b: Any) -> Any:
    first, second = (cast(abs(each), f"uint{8 * a.itemsize}") for each in (a, b))
    return cast(first // xp.gcd(first, second) * second, a.dtype)


def _bitwise_count(x: Any) -> Any:
    """The counts of neighbouring bits are added in pairs, fours and eights, and then all bytes'."""
    bits = cast(cast(abs(x), f"uint{8 * x.itemsize}"), np.uint64)
    for width, mask in ((1, 0x5555555555555555), (2, 0x3333333333333333), (4, 0x0F0F0F0F0F0F0F0F)):
        bits = (bits & mask) + ((bits >> width) & mask)
    return xp.astype((bits * 0x0101010101010101) >> 56, np.uint8)


def _matrices(a: Any) -> Any:
    if a.ndim < 2:
        raise InvalidValue(f"An array of shape {a.shape} holds no matrices.")
    return a


COMPOSED: dict[str, Callable[..., Any]] = {
    "rint": xp.round,
    "fabs": xp.abs,
    "float_power": xp.pow,
    **dict.fromkeys(("deg2rad", "radians"), lambda x: x * (math.pi / 180)),
    **dict.fromkeys(("rad2deg", "degrees"), lambda x: x * (180 / math.pi)),
    "heaviside": lambda x, at_zero: xp.where(x == 0, at_zero, np.maximum(np.sign(x), 0)),
    "fmod": _fmod,
    "modf": _modf,
    "ldexp": _ldexp,
    "frexp": _frexp,
    "spacing": _spacing,
    "logaddexp2": _logaddexp2,
    "lcm": _lcm,
    "bitwise_count": _bitwise_count,
    "matvec": lambda a, x: xp.matmul(_matrices(a), x[..., None])[..., 0],
    "vecmat": lambda x, a: xp.matmul(x.conj()[..., None, :], _matrices(a))[..., 0, :],
}
