"""`special` is not in the standard. With SCIPY_ARRAY_API set, SciPy looks here for its ufuncs, and
converts the array to NumPy for one that it doesn't find."""

from typing import Any

import numpy as np

from opyard._array.layout_inference import with_layout
from opyard._array.namespace.tables import SPECIAL
from opyard._array.symbol import xp


def _as_in_scipy(op: str, x: Any) -> Any:
    return with_layout(xp[op](xp.as_float(x)), np.exp, (x,), {})


@SPECIAL.function
def erf(x: Any, /) -> Any:
    """The error function."""
    return _as_in_scipy("erf", x)


@SPECIAL.function
def erfc(x: Any, /) -> Any:
    """1 - erf(x), accurate where that is small."""
    return _as_in_scipy("erfc", x)


@SPECIAL.function
def expit(x: Any, /) -> Any:
    """The logistic sigmoid, 1 / (1 + exp(-x))."""
    return _as_in_scipy("sigmoid", x)
