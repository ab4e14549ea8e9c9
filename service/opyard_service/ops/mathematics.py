"""Roots, exponentials, logarithms, trigonometry and the error function."""

import math
from typing import Any

import numpy as np

from opyard._dtypes import FLOAT64, FLOATS
from opyard_service.ops.elementwise import elementwise

# Each of these is the C library's function of the same name.
for _name, _ufunc, _doc in (
    ("sqrt", np.sqrt, "The square root."),
    ("cbrt", np.cbrt, "The cube root."),
    ("exp2", np.exp2, "2 to the power x."),
    ("expm1", np.expm1, "exp(x) - 1, accurate near zero."),
    ("log", np.log, "The natural logarithm."),
    ("log2", np.log2, "The logarithm to base 2."),
    ("log10", np.log10, "The logarithm to base 10."),
    ("log1p", np.log1p, "log(1 + x), accurate near zero."),
    ("sin", np.sin, "The sine."),
    ("cos", np.cos, "The cosine."),
    ("tan", np.tan, "The tangent."),
    ("asin", np.arcsin, "The inverse sine."),
    ("acos", np.arccos, "The inverse cosine."),
    ("atan", np.arctan, "The inverse tangent."),
    ("sinh", np.sinh, "The hyperbolic sine."),
    ("cosh", np.cosh, "The hyperbolic cosine."),
    ("tanh", np.tanh, "The hyperbolic tangent."),
    ("asinh", np.arcsinh, "The inverse hyperbolic sine."),
    ("acosh", np.arccosh, "The inverse hyperbolic cosine."),
    ("atanh", np.arctanh, "The inverse hyperbolic tangent."),
    ("atan2", np.arctan2, "The angle of the point (x2, x1)."),
    ("hypot", np.hypot, "sqrt(x1**2 + x2**2), without overflow."),
):
    _arguments = "{0}" if _ufunc.nin == 1 else "{0}, {1}"
    elementwise(_name, _doc, _ufunc, {"f": f"{_name}{{f}}({_arguments})"}, costly=True)

elementwise("exp", "e to the power x.", np.exp, {"f": "inline_exp{f}({0})"}, costly=True)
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
)
elementwise(
    "rsqrt",
    "1 / sqrt(x).",
    np.sqrt,
    {"f": "1 / sqrt{f}({0})"},
    reference=lambda xp, x: 1 / xp.sqrt(x),
    costly=True,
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
    np.exp,
    {"f": "inline_erf{f}({0})"},
    reference=lambda xp, x: _special(xp).erf(x),
    dtypes=FLOATS,
    costly=True,
)
elementwise(
    "erfc",
    "1 - erf(x), accurate for large x.",
    np.exp,
    {"f": "erfc{f}({0})"},
    reference=_erfc,
    dtypes=FLOATS,
    costly=True,
)
