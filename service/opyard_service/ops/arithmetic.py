"""Arithmetic, rounding and extremes."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from opyard._array.array import Array
from opyard._array.symbol import xp
from opyard._core.dtypes import FLOAT16, INTEGERS, REALS, DType, kind_of
from opyard._core.spec import Spec
from opyard_service.ir.rules import each_part
from opyard_service.ops.common import (
    BUILTINS,
    broadcast,
    broadcast_axes,
    common_dtype,
    on_wide_floats,
    passed_on,
)
from opyard_service.ops.elementwise import elementwise
from opyard_service.registry.op import Sample, sample
from opyard_service.registry.signatures import Number

JOINTLY, EACH, ITSELF = ((0, 1),), ((0,), (1,)), ((0,),)

_DIVISION = {
    "i": "INTEGER_DIVISION(int64_t, signed_quotient)",
    "u": "INTEGER_DIVISION(uint64_t, unsigned_quotient)",
    "f": "FLOOR_DIVISION({real}, {f})",
}
_PRODUCT = (
    "{0.real} * {1.real} - {0.imag} * {1.imag}",
    "{0.real} * {1.imag} + {0.imag} * {1.real}",
)
_QUOTIENT = (
    "real_of_quotient{f}({0.real}, {0.imag}, {1.real}, {1.imag})",
    "real_of_quotient{f}({0.imag}, -{0.real}, {1.real}, {1.imag})",
)
# Of (a + bi) / (c + di). As in NumPy, it neither overflows early nor turns a zero divisor into NaN.
_SMITHS_METHOD = """
INLINE {real} real_of_quotient{f}({real} a, {real} b, {real} c, {real} d) {
  const int is_wide = fabs{f}(c) >= fabs{f}(d);
  const {real} large = choose{f}(is_wide, c, d), small = choose{f}(is_wide, d, c);
  const {real} ratio = small / large, scale = 1 / (large + small * ratio);
  const {real} sum = choose{f}(is_wide, a, b) + choose{f}(is_wide, b, a) * ratio;
  return choose{f}((c == 0) & (d == 0), a * INFINITY, sum * scale);
}
"""
# NumPy's method, which neither overflows nor underflows early. An infinity beats a NaN.
_MAGNITUDE = """
INLINE {real} magnitude{f}({real} real, {real} imag) {
  const {real} a = fabs{f}(real), b = fabs{f}(imag), large = choose{f}(a > b, a, b);
  const {real} ratio = choose{f}(a + b == 0, 0, choose{f}(a > b, b, a) / large);
  const {real} size = large * sqrt{f}(multiply_add{f}(ratio, ratio, 1));
  return choose{f}((a == INFINITY) | (b == INFINITY), INFINITY, size);
}
"""
_EUCLID = """
INLINE uint64_t euclid(uint64_t a, uint64_t b) {
  while (b) {
    const uint64_t rest = a % b;
    a = b;
    b = rest;
  }
  return a;
}
"""


def _to_the_winner(g: Array, is_tie: Any, *losers: Any) -> tuple[Any, ...]:
    share = xp.where(is_tie, g / 2, g)
    return tuple(xp.where(has_lost, 0, share) for has_lost in losers)


def _flat_for_reals(g: Array, out: Array, x: Array) -> None:
    """With `no_grad`, the gradient of a complex input would be taken for zero, and not refused."""


elementwise(
    "add",
    "x1 + x2.",
    np.add,
    {"iuf": "{0} + {1}", "b": "{0} | {1}", "c": each_part("{0.part} + {1.part}")},
    linear=JOINTLY,
    gradient=lambda g, *_: (g, g),
)
elementwise(
    "subtract",
    "x1 - x2.",
    np.subtract,
    {"iuf": "{0} - {1}", "c": each_part("{0.part} - {1.part}")},
    linear=JOINTLY,
    gradient=lambda g, *_: (g, -g),
)
elementwise(
    "multiply",
    "x1 * x2.",
    np.multiply,
    {"biuf": "{0} * {1}", "c": _PRODUCT},
    linear=EACH,
    gradient=on_wide_floats(lambda g, out, x1, x2: (g * x2, g * x1)),
)
elementwise(
    "divide",
    "x1 / x2, as floats.",
    np.divide,
    {"f": "{0} / {1}", "c": _QUOTIENT},
    helpers={"c": _SMITHS_METHOD},
    linear=ITSELF,
    gradient=on_wide_floats(lambda g, out, x1, x2: (g / x2, -g * (x1 / x2 / x2))),
)
elementwise(
    "negative",
    "-x.",
    np.negative,
    {"iuf": "-{0}", "c": each_part("-{0.part}")},
    linear=ITSELF,
    gradient=lambda g, *_: -g,
)
elementwise(
    "positive",
    "+x.",
    np.positive,
    {"iuf": "{0}", "c": each_part("{0.part}")},
    linear=ITSELF,
    gradient=passed_on,
)
elementwise(
    "square",
    "x * x.",
    np.square,
    {"iuf": "{0} * {0}", "c": tuple(each.replace("{1.", "{0.") for each in _PRODUCT)},
    gradient=on_wide_floats(lambda g, out, x: g * (2 * x)),
)
elementwise(
    "conj",
    "The complex conjugate.",
    np.conjugate,
    {"iuf": "{0}", "c": ("{0.real}", "-{0.imag}")},
    linear=ITSELF,
    gradient=passed_on,
)
elementwise(
    "reciprocal",
    "1 / x. Of an integer, the quotient rounded toward zero, and 0 for 0.",
    np.reciprocal,
    {"f": "1 / {0}", "i": "{0} == 1 || {0} == -1 ? {0} : 0", "u": "{0} == 1"},
    reference=lambda xp, x: (
        xp.reciprocal(x) if x.dtype.kind in "fc" else xp.where(abs(x) == 1, x, 0)
    ),
    gradient=on_wide_floats(lambda g, out, x: -g / x / x),
)
elementwise(
    "floor_divide",
    "x1 // x2, rounded toward negative infinity. An integer divided by zero is 0.",
    np.floor_divide,
    {
        "i": "signed_quotient({0}, {1})",
        "u": "unsigned_quotient({0}, {1})",
        "f": "floor_divide{f}({0}, {1})",
    },
    helpers=_DIVISION,
    costly=True,
    no_grad=True,
)
elementwise(
    "remainder",
    "x1 % x2, with the sign of x2. An integer modulo zero is 0.",
    np.remainder,
    {
        "i": "({0} - (uint64_t)signed_quotient({0}, {1}) * {1}) * ({1} != 0)",
        "u": "({0} - (uint64_t)unsigned_quotient({0}, {1}) * {1}) * ({1} != 0)",
        "f": "floor_remainder{f}({0}, {1})",
    },
    helpers=_DIVISION,
    costly=True,
    gradient=on_wide_floats(lambda g, out, x1, x2: (g, -g * (x1 // x2))),
)
elementwise(
    "gcd",
    "The greatest common divisor.",
    np.gcd,
    {
        "i": "euclid({0} < 0 ? -(uint64_t){0} : {0}, {1} < 0 ? -(uint64_t){1} : {1})",
        "u": "euclid({0}, {1})",
    },
    helpers=_EUCLID,
    dtypes=INTEGERS,
    costly=True,
    no_grad=True,
)
elementwise(
    "abs",
    "The magnitude.",
    np.absolute,
    {
        "bu": "{0}",
        "i": "{0} < 0 ? -{0} : {0}",
        "f": "fabs{f}({0})",
        "c": ("magnitude{f}({0.real}, {0.imag})",),
    },
    helpers={"c": _MAGNITUDE},
    gradient=lambda g, out, x: g * xp.sign(x),
)
elementwise(
    "sign",
    "-1, 0 or 1. NaN stays NaN.",
    np.sign,
    {"iu": "({0} > 0) - ({0} < 0)", "f": "{0} > 0 ? 1 : {0} < 0 ? -1 : {0} == 0 ? 0 : {0}"},
    gradient=_flat_for_reals,
)
elementwise(
    "copysign",
    "x1 with the sign of x2.",
    np.copysign,
    {"f": "copysign{f}({0}, {1})"},
    gradient=lambda g, out, x1, x2: (g * (xp.sign(x1) * xp.sign(out)), None),
)
nextafter = elementwise(
    "nextafter",
    "The float next to x1, on the side of x2.",
    np.nextafter,
    {},
    gradient=lambda g, out, x1, x2: (g, None),
)


@nextafter.reference
def nextafter_reference(xp: Any, x1: Any, x2: Any, *, out: Any) -> None:
    """A 16-bit float is not widened, since its neighbour is no neighbour in float32."""
    xp.nextafter(x1, x2, out=out)


elementwise(
    "maximum",
    "The larger of each pair. NaN wins.",
    np.maximum,
    {"biu": "{0} > {1} ? {0} : {1}", "f": "choose{f}(({0} > {1}) | ({0} != {0}), {0}, {1})"},
    gradient=lambda g, out, x1, x2: _to_the_winner(g, x1 == x2, x1 < x2, x2 < x1),
)
elementwise(
    "minimum",
    "The smaller of each pair. NaN wins.",
    np.minimum,
    {"biu": "{0} < {1} ? {0} : {1}", "f": "choose{f}(({0} < {1}) | ({0} != {0}), {0}, {1})"},
    gradient=lambda g, out, x1, x2: _to_the_winner(g, x1 == x2, x1 > x2, x2 > x1),
)
elementwise("floor", "Round down.", np.floor, {"biu": "{0}", "f": "floor{f}({0})"}, no_grad=True)
elementwise("ceil", "Round up.", np.ceil, {"biu": "{0}", "f": "ceil{f}({0})"}, no_grad=True)
elementwise(
    "trunc", "Round toward zero.", np.trunc, {"biu": "{0}", "f": "trunc{f}({0})"}, no_grad=True
)
elementwise(
    "round",
    "Round to the nearest integer, and a half to the even one.",
    np.positive,
    {"iu": "{0}", "f": "rint{f}({0})", "c": each_part("rint{f}({0.part})")},
    reference=lambda xp, x: xp.round(x),
    promote=lambda call: [FLOAT16 if kind_of(call[0].dtype) == "b" else call[0].dtype],
    no_grad=True,
)
# The parts of a complex number have the dtype of its magnitude.
elementwise(
    "real",
    "The real part.",
    np.absolute,
    {"biuf": "{0}", "c": ("{0.real}",)},
    reference=lambda xp, x: xp.real(x),
    gradient=passed_on,
)
elementwise(
    "imag",
    "The imaginary part.",
    np.absolute,
    {"biuf": "0", "c": ("{0.imag}",)},
    reference=lambda xp, x: xp.imag(x),
    gradient=_flat_for_reals,
)


@BUILTINS.op(dtypes=REALS, promote=common_dtype, axis_rule=broadcast_axes)
def clip(x: Spec, min: Spec | None = None, max: Spec | None = None) -> Spec:
    """Keep `x` between `min` and `max`. Where they cross, `max` wins. NaN stays NaN."""
    return Spec(broadcast(x, min, max), x.dtype)


@BUILTINS.function("clip")
def clip_to_numbers(x: Array, min: Number | None = None, max: Number | None = None) -> Any:
    """As in NumPy, an integer bound that lies outside the dtype bounds nothing."""
    if kind_of(x.dtype) in "iu":
        limits = np.iinfo(x.dtype)
        min = None if type(min) is int and min <= limits.min else min
        max = None if type(max) is int and max >= limits.max else max
    return xp[f"clip{clip.signature}"](x, min, max)


@BUILTINS.expander(clip)
def clip_by_extremes(x: Array, min: Array | None, max: Array | None) -> Any:
    raised = xp.copy(x) if min is None else xp.maximum(x, min)
    return raised if max is None else xp.minimum(raised, max)


@clip.gradient
def clip_gradient(g: Array, out: Array, x: Array, min: Array | None, max: Array | None) -> Any:
    """An element that is at a bound keeps its whole gradient."""
    of_min = of_max = None
    if max is not None:
        raised = x if min is None else xp.maximum(x, min)
        g, of_max = xp.where(raised <= max, g, 0), xp.where(raised > max, g, 0)
    if min is not None:
        g, of_min = xp.where(x >= min, g, 0), xp.where(x < min, g, 0)
    return g, of_min, of_max


@clip.samples
def clip_samples(dtype: DType) -> Iterator[Sample]:
    x = Spec((5, 67), dtype)
    yield sample(x, Spec((67,), dtype), Spec((5, 1), dtype))
    yield sample(x, 1, 3)
    yield sample(x, max=2)
    yield sample(x)
