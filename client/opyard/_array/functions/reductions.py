"""NumPy's functions that reduce along axes."""

import functools
import math
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from opyard._array.functions.table import FUNCTIONS, implements, only_defaults
from opyard._array.symbol import as_array, xp
from opyard._dtypes import FLOAT64, as_dtype, kind_of, result_type, widened
from opyard._errors import InvalidType, InvalidValue


def _accumulating(
    op: str, a: Any, axis: Any = None, dtype: Any = None, out: Any = None, keepdims: bool = False
) -> Any:
    only_defaults(op, out=(out, None))
    return xp[op](a, axis=axis, dtype=dtype, keepdims=keepdims)


def _selecting(op: str, a: Any, axis: Any = None, out: Any = None, keepdims: bool = False) -> Any:
    only_defaults(op, out=(out, None))
    return xp[op](a, axis=axis, keepdims=keepdims)


def _statistic(op: str, a: Any, dtype: Any, out: Any, **attributes: Any) -> Any:
    only_defaults(op, out=(out, None))
    if dtype is None:
        return xp[op](a, **attributes)
    wide = result_type(a.dtype, widened(as_dtype(dtype)))
    return xp.astype(xp[op](xp.astype(a, wide), **attributes), dtype)


@implements(np.mean)
def _mean(
    a: Any, axis: Any = None, dtype: Any = None, out: Any = None, keepdims: bool = False
) -> Any:
    return _statistic("mean", a, dtype, out, axis=axis, keepdims=keepdims)


def _spread(
    op: str,
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    out: Any = None,
    ddof: float = 0,
    keepdims: bool = False,
    *,
    correction: float = 0,
) -> Any:
    return _statistic(
        op, a, dtype, out, axis=axis, correction=ddof or correction, keepdims=keepdims
    )


for _shared, _ops in (
    (_accumulating, "sum prod"),
    (_selecting, "max min argmax argmin any all"),
    (_spread, "var std"),
):
    FUNCTIONS.update({getattr(np, op): functools.partial(_shared, op) for op in _ops.split()})
FUNCTIONS[np.amax], FUNCTIONS[np.amin] = FUNCTIONS[np.max], FUNCTIONS[np.min]


@implements(np.count_nonzero)
def _count_nonzero(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    return xp.sum(a != 0, axis=axis, keepdims=keepdims)


@implements(np.linalg.norm)
def _norm(x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    of_vectors = ord is not None and (x.ndim if axis is None else np.size(axis)) == 1
    if ord is None or (ord == "fro" and not of_vectors):
        return _vector_norm(x, axis=axis, keepdims=keepdims)
    if not of_vectors or isinstance(ord, str):
        raise InvalidType(f"numpy.linalg.norm(ord={ord!r}) is not supported for these axes.")
    return _vector_norm(x, axis=axis, keepdims=keepdims, ord=ord)


@implements(np.linalg.vector_norm)
def _vector_norm(x: Any, /, *, axis: Any = None, keepdims: bool = False, ord: Any = 2) -> Any:
    return xp.vector_norm(x, axis=axis, keepdims=keepdims, ord=ord)


@implements(np.ptp)
def _ptp(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    return xp.max(a, axis=axis, keepdims=keepdims) - xp.min(a, axis=axis, keepdims=keepdims)


@implements(np.nansum)
def _nansum(a: Any, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Any:
    return xp.sum(xp.where(xp.isnan(a), False, a), axis=axis, dtype=dtype, keepdims=keepdims)


@implements(np.nanmean)
def _nanmean(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    dtype = a.dtype if kind_of(a.dtype) in "fc" else FLOAT64
    count = xp.sum(~xp.isnan(a), axis=axis, keepdims=keepdims)
    return xp.astype(_nansum(a, axis, widened(dtype), keepdims=keepdims) / count, dtype)


@implements(np.average)
def _average(a: Any, axis: Any = None, weights: Any = None, *, keepdims: bool = False) -> Any:
    if weights is None:
        return xp.mean(a, axis=axis, keepdims=keepdims)
    a, weights = as_array(a), as_array(weights)
    if weights.shape != a.shape:
        along = None if axis is None else normalize_axis_index(axis, a.ndim)
        if along is None or weights.shape != (a.shape[along],):
            raise InvalidValue(f"Weights of shape {weights.shape} do not fit {a.shape} here.")
        weights = weights.reshape([-1] + [1] * (a.ndim - along - 1))
    dtype = result_type(a.dtype, weights.dtype, *[FLOAT64] * (kind_of(a.dtype) in "biu"))
    weights = np.broadcast_to(weights.astype(widened(dtype)), a.shape)
    total = (a * weights).sum(axis=axis, keepdims=keepdims)
    return xp.astype(total / weights.sum(axis=axis, keepdims=keepdims), dtype)


@implements(np.median)
def _median(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    axes = normalize_axis_tuple(range(a.ndim) if axis is None else axis, a.ndim)
    kept = [at for at in range(a.ndim) if at not in axes]
    count = math.prod(a.shape[at] for at in axes)
    rows = xp.sort(a.transpose([*kept, *axes]).reshape([*(a.shape[at] for at in kept), count]))
    median = xp.mean(rows[..., (count - 1) // 2 : count // 2 + 1], axis=-1)
    median = xp.where(xp.any(xp.isnan(rows[..., -1:]), axis=-1), math.nan, median)  # NaN sorts last
    return xp.expand_dims(median, axes) if keepdims else median


def _running(op: str, a: Any, axis: int | None = None, dtype: Any = None) -> Any:
    return xp[op](a.ravel() if axis is None else a, axis=axis, dtype=dtype)


FUNCTIONS[np.cumsum] = functools.partial(_running, "cumulative_sum")
FUNCTIONS[np.cumprod] = functools.partial(_running, "cumulative_prod")
