"""NumPy's functions that call the user's own."""

import math
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from opyard._array.functions.table import implements
from opyard._array.operands import as_arrays, cast
from opyard._array.symbol import xp
from opyard._core.errors import InvalidValue


@implements(np.apply_along_axis)
def _apply_along_axis(func1d: Any, axis: int, arr: Any, *args: Any, **kwargs: Any) -> Any:
    rows = np.moveaxis(arr, axis := normalize_axis_index(axis, arr.ndim), -1)
    if not math.prod(others := rows.shape[:-1]):
        raise InvalidValue("apply_along_axis needs at least one row.")
    results = (func1d(rows[(*at, ...)], *args, **kwargs) for at in np.ndindex(others))
    _, first, *later = as_arrays(arr, *results)
    stacked = xp.stack([first, *(cast(each, first.dtype) for each in later)])
    own = range(len(others), len(others) + first.ndim)
    return np.moveaxis(stacked.reshape(others + first.shape), own, range(axis, axis + first.ndim))


@implements(np.apply_over_axes)
def _apply_over_axes(func: Any, a: Any, axes: Any) -> Any:
    for axis in np.ravel(axes).tolist():
        result = func(a, axis := normalize_axis_index(axis, a.ndim))
        if result.ndim not in (a.ndim, a.ndim - 1):
            raise InvalidValue("The function must keep the axis, or drop just that one.")
        a = result if result.ndim == a.ndim else np.expand_dims(result, axis)
    return a
