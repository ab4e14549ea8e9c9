"""NumPy's functions of single elements that are not ufuncs."""

from typing import Any

import numpy as np

from opyard._array.functions.table import FUNCTIONS, implements
from opyard._array.symbol import as_array, xp
from opyard._dtypes import as_dtype, kind_of


@implements(np.where)
def _where(condition: Any, x: Any, y: Any, /) -> Any:
    return xp.where(condition, x, y)


@implements(np.clip)
def _clip(a: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> Any:
    return xp.clip(a, min if a_min is None else a_min, max if a_max is None else a_max)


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


@implements(np.astype)
def _astype(x: Any, dtype: Any, /, *, copy: bool = True) -> Any:
    return x if not copy and x.dtype == as_dtype(dtype) else xp.astype(x, dtype)


FUNCTIONS.update(
    {
        np.real: lambda val: xp.real(val),
        np.imag: lambda val: xp.imag(val),
    }
)
