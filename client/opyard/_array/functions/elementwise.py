"""NumPy's functions of single elements that are not ufuncs."""

import functools
import math
from typing import Any

import numpy as np

from opyard._array.functions.table import FUNCTIONS, implements, only_defaults
from opyard._array.namespace import dtypes, elementwise
from opyard._array.symbol import as_array, as_variable, copied_from, xp
from opyard._core.dtypes import kind_of
from opyard._core.errors import InvalidType


@implements(np.where)
def _where(condition: Any, /, *choices: Any) -> Any:
    return as_variable(xp.where(condition, *choices)) if choices else xp.nonzero(condition)


@implements(np.clip)
def _clip(a: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> Any:
    bounds = min if a_min is None else a_min, max if a_max is None else a_max
    return xp.clip(a, *elementwise.effective_bounds(a, *bounds))


@implements(np.round, np.around)
def _round(a: Any, decimals: int = 0) -> Any:
    if decimals == 0 or (decimals > 0 and kind_of(a.dtype) in "iu"):
        return xp.round(a)
    scale = 10.0 ** abs(decimals)
    if decimals > 0:
        return xp.round(a * scale) / scale
    return xp.astype(xp.round(a / scale) * scale, a.dtype)


@implements(np.isclose)
def _isclose(a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False) -> Any:
    b = (b if isinstance(b, int | float | complex) else as_array(b)) * 1.0
    close = ((abs(a - b) <= atol + rtol * abs(b)) & np.isfinite(b)) | (a == b)
    return close | (np.isnan(a) & np.isnan(b)) if equal_nan else close


@implements(np.allclose)
def _allclose(a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False) -> Any:
    return xp.all(_isclose(a, b, rtol, atol, equal_nan))


@implements(np.array_equal)
def _array_equal(a1: Any, a2: Any, equal_nan: bool = False) -> Any:
    if np.shape(a1) != np.shape(a2):
        return False
    same = xp.equal(a1, a2)
    return xp.all(same | (np.isnan(a1) & np.isnan(a2)) if equal_nan else same)


@implements(np.nan_to_num)
def _nan_to_num(
    x: Any, copy: bool = True, nan: Any = 0.0, posinf: Any = None, neginf: Any = None
) -> Any:
    only_defaults("nan_to_num", copy=(copy, True))
    if kind_of(x.dtype) == "c":
        raise InvalidType("numpy.nan_to_num is not supported on a complex opyard.Array.")
    if kind_of(x.dtype) != "f":
        return xp.copy(x)
    largest = dtypes.finfo(x).max
    result = xp.where(xp.isnan(x), nan, x)
    result = xp.where(x == math.inf, largest if posinf is None else posinf, result)
    return xp.astype(
        xp.where(x == -math.inf, -largest if neginf is None else neginf, result), x.dtype
    )


@functools.wraps(dtypes.astype)
def _astype(x: Any, /, *args: Any, **kwargs: Any) -> Any:
    return copied_from(x, dtypes.astype(x, *args, **kwargs))


FUNCTIONS.update(
    {
        np.astype: _astype,
        np.real: lambda val: elementwise.real(val),
        np.imag: lambda val: elementwise.imag(val),
        np.iscomplexobj: lambda x: kind_of(x.dtype) == "c",
        np.isrealobj: lambda x: kind_of(x.dtype) != "c",
    }
)
