"""`special` is not in the standard. With SCIPY_ARRAY_API set, SciPy looks here for its ufuncs, and
converts the array to NumPy for one that it doesn't find."""

from typing import Any

from opyard._array.namespace.tables import SPECIAL
from opyard._array.symbol import xp


@SPECIAL.function
def erf(x: Any, /) -> Any:
    """The error function."""
    return xp.erf(x)


@SPECIAL.function
def erfc(x: Any, /) -> Any:
    """1 - erf(x), accurate where that is small."""
    return xp.erfc(x)


@SPECIAL.function
def expit(x: Any, /) -> Any:
    """The logistic sigmoid, 1 / (1 + exp(-x))."""
    return xp.sigmoid(x)
