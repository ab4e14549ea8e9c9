"""Roots, exponentials, logarithms, trigonometry and the error function."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from opyard._array.array import Array
from opyard._array.symbol import xp
from opyard._core.dtypes import FLOAT32, FLOAT64
from opyard._core.spec import Spec
from opyard_service.ops.common import BUILTINS, broadcast_axes, on_wide_floats, unary_samples
from opyard_service.ops.elementwise import elementwise

_LN_2, _LN_10 = math.log(2), math.log(10)
# A part of a complex exponential, which may be finite where exp(x) is not. As in C, a factor of
# zero stays. If the angle is not finite, exp(-inf) gives 0, and exp(inf) gives `inf * unknown`.
_TIMES_EXP = """
INLINE {real} times_exp{f}({real} factor, {real} x, {real} unknown) {
  const int is_large = x > (sizeof x == 4 ? 88 : 709);
  const {real} size = inline_exp{f}(choose{f}(is_large, x / 2, x));
  const {real} product = factor * size * choose{f}(is_large, size, 1);
  const {real} limit = choose{f}(x < 0, 0, x * unknown);
  const int has_no_angle = (factor != factor) & (fabs{f}(x) == INFINITY);
  return choose{f}(factor == 0, factor, choose{f}(has_no_angle, limit, product));
}
"""


def _by_slopes(slopes: Callable[..., Any]) -> Callable[..., Any]:
    """The gradient rule, from the derivatives as a function of the result `y` and the inputs."""

    @on_wide_floats
    def rule(g: Array, y: Array, *inputs: Array) -> Any:
        found = slopes(y, *inputs)
        return tuple(g * each for each in found) if isinstance(found, tuple) else g * found

    return rule


def _one_less_square(x: Array) -> Any:
    """Accurate near 1."""
    return (1 - x) * (1 + x)


def _over_radius(radius: Any, *lengths: Any) -> tuple[Any, ...]:
    """Zeros at the origin."""
    return tuple(each / xp.where(radius == 0, math.inf, radius) for each in lengths)


def _atan2_slopes(y: Array, x1: Array, x2: Array) -> tuple[Any, ...]:
    radius = xp.hypot(x1, x2)
    return _over_radius(radius, *_over_radius(radius, x2, -x1))


def _erf_slope(y: Array, x: Array) -> Any:
    return 2 / math.sqrt(math.pi) * xp.exp(-x * x)


# Each of these is the C library's function of the same name.
for _name, _ufunc, _doc, _slopes in (
    ("sqrt", np.sqrt, "The square root.", lambda y, x: 0.5 / y),
    ("cbrt", np.cbrt, "The cube root.", lambda y, x: 1 / (3 * y * y)),
    ("exp2", np.exp2, "2 to the power x.", lambda y, x: y * _LN_2),
    ("expm1", np.expm1, "exp(x) - 1, accurate near zero.", lambda y, x: xp.exp(x)),
    ("log", np.log, "The natural logarithm.", lambda y, x: 1 / x),
    ("log2", np.log2, "The logarithm to base 2.", lambda y, x: 1 / _LN_2 / x),
    ("log10", np.log10, "The logarithm to base 10.", lambda y, x: 1 / _LN_10 / x),
    ("log1p", np.log1p, "log(1 + x), accurate near zero.", lambda y, x: 1 / (1 + x)),
    ("sin", np.sin, "The sine.", lambda y, x: xp.cos(x)),
    ("cos", np.cos, "The cosine.", lambda y, x: -xp.sin(x)),
    ("tan", np.tan, "The tangent.", lambda y, x: 1 + y * y),
    ("asin", np.arcsin, "The inverse sine.", lambda y, x: xp.rsqrt(_one_less_square(x))),
    ("acos", np.arccos, "The inverse cosine.", lambda y, x: -xp.rsqrt(_one_less_square(x))),
    ("atan", np.arctan, "The inverse tangent.", lambda y, x: 1 / (1 + x * x)),
    ("sinh", np.sinh, "The hyperbolic sine.", lambda y, x: xp.cosh(x)),
    ("cosh", np.cosh, "The hyperbolic cosine.", lambda y, x: xp.sinh(x)),
    ("asinh", np.arcsinh, "The inverse hyperbolic sine.", lambda y, x: 1 / xp.hypot(x, 1)),
    (
        "acosh",
        np.arccosh,
        "The inverse hyperbolic cosine.",
        lambda y, x: xp.rsqrt(x - 1) * xp.rsqrt(x + 1),
    ),
    ("atanh", np.arctanh, "The inverse hyperbolic tangent.", lambda y, x: 1 / _one_less_square(x)),
    ("atan2", np.arctan2, "The angle of the point (x2, x1).", _atan2_slopes),
    ("hypot", np.hypot, "sqrt(x1**2 + x2**2), without overflow.", _over_radius),
):
    _arguments = "{0}" if _ufunc.nin == 1 else "{0}, {1}"
    _code = {"f": f"{_name}{{f}}({_arguments})"}
    elementwise(_name, _doc, _ufunc, _code, costly=True, gradient=_by_slopes(_slopes))

elementwise(
    "exp",
    "e to the power x.",
    np.exp,
    {
        "f": "inline_exp{f}({0})",
        "c": (
            "times_exp{f}(cos{f}({0.imag}), {0.real}, 1)",
            "times_exp{f}(sin{f}({0.imag}), {0.real}, NAN)",
        ),
    },
    helpers={"c": _TIMES_EXP},
    costly=True,
    gradient=lambda g, out, x: g * out,
)
elementwise(
    "tanh",
    "The hyperbolic tangent.",
    np.tanh,
    {"f": "inline_tanh{f}({0})"},
    costly=True,
    gradient=_by_slopes(lambda y, x: _one_less_square(y)),
)
elementwise(
    "logaddexp",
    "log(exp(x1) + exp(x2)), without overflow.",
    np.logaddexp,
    # Equal infinities have no difference.
    {
        "f": "({0} > {1} ? {0} : {1})"
        " + log1p{f}(inline_exp{f}({0} == {1} ? 0 : -fabs{f}({0} - {1})))"
    },
    costly=True,
    gradient=_by_slopes(lambda y, x1, x2: (xp.sigmoid(x1 - x2), xp.sigmoid(x2 - x1))),
)
elementwise(
    "rsqrt",
    "1 / sqrt(x).",
    np.sqrt,
    {"f": "1 / sqrt{f}({0})"},
    reference=lambda xp, x: 1 / xp.sqrt(x),
    costly=True,
    gradient=_by_slopes(lambda y, x: -0.5 * y * y * y),
)


def _special(xp: Any) -> Any:
    """NumPy has no error function. SciPy is slow to import, and most servers never need it."""
    if xp is not np:
        return xp
    import scipy.special

    return scipy.special


def _erfc(xp: Any, x: Any) -> Any:
    """SciPy's loses hundreds of a float64's ulps in the tail, where the C library's loses few."""
    if xp is np and x.dtype == FLOAT64:
        return np.frompyfunc(math.erfc, 1, 1)(x)
    return _special(xp).erfc(x)


elementwise(
    "erf",
    "The error function.",
    lambda xp, x: _special(xp).erf(x),
    {"f": "inline_erf{f}({0})"},
    costly=True,
    gradient=_by_slopes(_erf_slope),
)
elementwise(
    "erfc",
    "1 - erf(x), accurate for large x.",
    _erfc,
    {"f": "erfc{f}({0})"},
    costly=True,
    gradient=_by_slopes(lambda y, x: -_erf_slope(y, x)),
)


@BUILTINS.op(promote=lambda _: [None], axis_rule=broadcast_axes, sample_rule=unary_samples)
def as_float(x: Spec) -> Spec:
    """Cast as `scipy.special` does: float32 and complex numbers stay, and all else is float64."""
    return Spec(x.shape, x.dtype if x.dtype == FLOAT32 or x.dtype.kind == "c" else FLOAT64)


@BUILTINS.expander(as_float)
def as_float_by_astype(x: Array) -> Any:
    return xp.astype(x, as_float.infer(Spec.of(x)).dtype)
