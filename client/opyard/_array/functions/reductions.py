"""NumPy's functions that reduce along axes."""

import functools
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from opyard._array.functions.table import FUNCTIONS, implements, only_defaults
from opyard._array.namespace import searching, statistics
from opyard._array.symbol import as_array, xp
from opyard._core.dtypes import FLOAT64, INT64, as_dtype, kind_of, result_type, widened
from opyard._core.errors import InvalidValue
from opyard._core.lengths import may_equal


def _accumulating(
    op: str, a: Any, axis: Any = None, dtype: Any = None, out: Any = None, keepdims: bool = False
) -> Any:
    only_defaults(op, out=(out, None))
    return xp[op](a, axis=axis, dtype=dtype, keepdims=keepdims)


def _selecting(op: str, a: Any, axis: Any = None, out: Any = None, keepdims: bool = False) -> Any:
    only_defaults(op, out=(out, None))
    return xp[op](a, axis=axis, keepdims=keepdims)


def _extreme(
    op: str, a: Any, axis: Any = None, out: Any = None, keepdims: bool = False, initial: Any = None
) -> Any:
    if initial is None:
        return _selecting(op, a, axis, out, keepdims)
    initial = a.dtype.type(initial)
    axes = range(a.ndim) if axis is None else normalize_axis_tuple(axis, a.ndim)
    may_be_empty = [at in axes and may_equal([n], [0]) for at, n in enumerate(a.shape)]
    if any(may_be_empty):
        widths = [int(n) for each in may_be_empty for n in (0, each)]
        a = xp.pad(a, widths, "constant", initial.item())
    return xp[f"{op}imum"](_selecting(op, a, axis, out, keepdims), initial)


def _statistic(op: str, a: Any, dtype: Any, out: Any, **attributes: Any) -> Any:
    only_defaults(op, out=(out, None))
    if dtype is None:
        return xp[op](a, **attributes)
    if kind_of(as_dtype(dtype)) in "biu":
        return _statistic_in_integers(op, a, dtype, **attributes)
    wide = result_type(a.dtype, widened(as_dtype(dtype)))
    return xp.astype(xp[op](xp.astype(a, wide), **attributes), dtype)


def _statistic_in_integers(
    op: str, a: Any, dtype: Any, axis: Any, keepdims: bool, correction: float = 0
) -> Any:
    """NumPy casts each term before it sums, and truncates each quotient."""

    def mean(terms: Any, correction: float, keepdims: bool) -> Any:
        count = xp.sum(xp.ones_like(terms, dtype=INT64), axis=axis, keepdims=keepdims)
        total = xp.sum(terms, axis=axis, dtype=dtype, keepdims=keepdims)
        return xp.astype(total / xp.maximum(count - correction, 0), dtype)

    if op == "mean":
        return mean(a, 0, keepdims)
    variance = mean(xp.square(xp.abs(a - mean(a, 0, True))), correction, keepdims)
    return variance if op == "var" else xp.astype(xp.sqrt(variance), dtype)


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
    (_selecting, "argmax argmin any all"),
    (_extreme, "max min"),
    (_spread, "var std"),
):
    FUNCTIONS.update({getattr(np, op): functools.partial(_shared, op) for op in _ops.split()})
FUNCTIONS[np.amax], FUNCTIONS[np.amin] = FUNCTIONS[np.max], FUNCTIONS[np.min]


@implements(np.count_nonzero)
def _count_nonzero(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    return searching.count_nonzero(a, axis=axis, keepdims=keepdims)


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
    return statistics.median(a, axis, keepdims=keepdims)


@implements(np.histogram)
def _histogram(
    a: Any, bins: Any = 10, range: Any = None, density: Any = None, weights: Any = None
) -> Any:
    """The edges are NumPy's. With no `range`, it downloads the extremes of `a` to place them."""
    a, weights = as_array(a), None if weights is None else as_array(weights)
    if isinstance(bins, str):
        only_defaults("numpy.histogram", bins=(bins, None))
    if weights is not None and weights.shape != a.shape:
        raise InvalidValue("weights should have the same shape as a.")
    bins = np.asarray(bins)
    is_fitted = range is None and not bins.ndim and a.size
    extremes = np.asarray(np.stack([a.min(), a.max()])) if is_fitted else np.empty(0, a.dtype)
    edges, a = np.histogram_bin_edges(extremes, bins[()], range), a.ravel()
    # The last bin has both its edges, and there is one more on each side for what lies outside.
    places = np.searchsorted(edges, a, "right") - (a == edges[-1])
    totals = np.zeros_like(places if weights is None else weights, shape=len(edges) + 1)
    values = 1 if weights is None else weights.ravel()
    totals = xp.scatter_along_axis(totals, places, values, reduce="add")[1:-1]
    return totals / np.diff(edges).astype(FLOAT64) / totals.sum() if density else totals, edges


@implements(np.diff)
def _diff(a: Any, n: int = 1, axis: int = -1, prepend: Any = None, append: Any = None) -> Any:
    return statistics.diff(a, axis=axis, n=n, prepend=prepend, append=append)


def _running(op: str, a: Any, axis: int | None = None, dtype: Any = None) -> Any:
    return xp[op](a.ravel() if axis is None else a, axis=axis, dtype=dtype)


FUNCTIONS[np.cumsum] = functools.partial(_running, "cumulative_sum")
FUNCTIONS[np.cumprod] = functools.partial(_running, "cumulative_prod")
FUNCTIONS[np.cumulative_sum] = statistics.cumulative_sum
FUNCTIONS[np.cumulative_prod] = statistics.cumulative_prod
FUNCTIONS[np.bincount] = statistics.bincount
