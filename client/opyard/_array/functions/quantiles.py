"""Medians, quantiles and percentiles, and their twins that skip NaNs."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from opyard._array.functions.reductions import weights_for
from opyard._array.functions.table import FUNCTIONS, implements
from opyard._array.namespace import statistics
from opyard._array.operands import (
    as_arrays,
    as_operand,
    as_rows,
    axes_of,
    cast,
    first_array,
    inexact_dtype,
    is_empty,
    require,
    sample_of,
)
from opyard._array.symbol import as_array, is_number, xp
from opyard._core.dtypes import FLOAT64, INT64, kind_of, widened
from opyard._core.errors import InvalidValue
from opyard._core.lengths import may_equal


def _plotted(alpha: float, beta: float) -> Callable[[Any, Any], Any]:
    """Hyndman and Fan's continuous methods, by their two constants."""
    return lambda n, q: n * q + (alpha + q * (1 - alpha - beta)) - 1


def _averaged(n: Any, q: Any) -> Any:
    position = n * q - 1
    return np.where(position == np.floor(position), position + 0.5, np.ceil(position))


_POSITIONS: dict[str, Callable[[Any, Any], Any]] = {
    "linear": lambda n, q: (n - 1) * q,
    "midpoint": lambda n, q: (np.floor((n - 1) * q) + np.ceil((n - 1) * q)) / 2,
    "averaged_inverted_cdf": _averaged,
    "interpolated_inverted_cdf": _plotted(0, 1),
    "hazen": _plotted(0.5, 0.5),
    "weibull": _plotted(0, 0),
    "median_unbiased": _plotted(1 / 3, 1 / 3),
    "normal_unbiased": _plotted(3 / 8, 3 / 8),
}
_WHOLE_POSITIONS: dict[str, Callable[[Any, Any], Any]] = {
    "lower": lambda n, q: np.floor((n - 1) * q),
    "higher": lambda n, q: np.ceil((n - 1) * q),
    "nearest": lambda n, q: np.rint((n - 1) * q),
    "inverted_cdf": lambda n, q: np.ceil(n * q - 1),
    "closest_observation": lambda n, q: np.rint(n * q) - 1,
}
"""By method, where the quantile `q` lies among `n` sorted numbers."""


@implements(np.median)
def _median(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    return statistics.median(a, axis, keepdims=keepdims)


@implements(np.nanmedian)
def _nanmedian(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    if kind_of(a.dtype) not in "fc":
        return _median(a, axis, keepdims=keepdims)
    rows, count = _numbers_first(as_rows(a, axes := axes_of(a, axis)))
    low, high = (cast(_at(rows, x // 2, count), widened(a.dtype)) for x in (count - 1, count))
    middle = cast(xp.where(count % 2 == 1, low, (low + high) / 2), a.dtype)[..., 0]
    return xp.expand_dims(middle, axes) if keepdims else middle


def _numbers_first(rows: Any) -> tuple[Any, Any]:
    """The rows sorted, and how many of each are not NaN. An empty one gains a NaN."""
    if may_equal(rows.shape[-1:], [0]):
        widths = [*[0, 0] * (rows.ndim - 1), 0, 1]
        rows = xp.pad(cast(rows, inexact_dtype(rows.dtype)), widths, "constant", math.nan)
    return xp.sort(rows), xp.sum(~xp.isnan(rows), axis=-1, keepdims=True)


def _at(rows: Any, position: Any, count: Any) -> Any:
    index = cast(np.maximum(np.minimum(position, count - 1), 0), INT64)
    return xp.take(rows, index, axis=-1) if index.ndim == 1 else xp.take_along_axis(rows, index)


def _quantile(
    numpys: Callable[..., Any],
    a: Any,
    q: Any,
    axis: Any = None,
    *,
    method: str = "linear",
    keepdims: bool = False,
    weights: Any = None,
) -> Any:
    whole = 100 if numpys in (np.percentile, np.nanpercentile) else 1
    skips_nans = numpys in (np.nanquantile, np.nanpercentile)
    is_weak, q = is_number(q), as_operand(q)
    a, weights, _ = as_arrays(a, weights, first_array(q))
    own = None if weights is None else np.ones(1)
    like_q = sample_of(q).item() if is_weak else sample_of(q)
    dtype = numpys(np.ones(1, a.dtype), like_q, method=method, weights=own).dtype
    require((q >= 0) & (q <= whole), InvalidValue(f"q must be between 0 and {whole}."))
    fractions, rows = np.ravel(q / whole), as_rows(a, axes := axes_of(a, axis))
    if weights is not None:
        weights = as_rows(weights_for(a, weights, axis), axes)
        found = _weighted(rows, weights, fractions, skips_nans)
    elif skips_nans and (kind_of(a.dtype) == "f" or is_empty(a.size)):
        found = _interpolated(*_numbers_first(rows), fractions, method, dtype)
        dtype = found.dtype if is_empty(a.size) else dtype
    else:
        rows = xp.sort(rows)
        found = _interpolated(rows, as_array(rows.shape[-1]), fractions, method, dtype)
        found = _unless_nan(found, rows)
    kept = [1 if at in axes else n for at, n in enumerate(a.shape) if keepdims or at not in axes]
    return np.moveaxis(cast(found, dtype), -1, 0).reshape([*q.shape, *kept])


def _unless_nan(found: Any, ordered: Any) -> Any:
    last = ordered[..., -1:]  # NaN sorts last
    return xp.where(xp.isnan(last), last, found) if kind_of(last.dtype) == "f" else found


def _interpolated(rows: Any, count: Any, fractions: Any, method: str, dtype: Any) -> Any:
    position = (_POSITIONS | _WHOLE_POSITIONS)[method](cast(count, fractions.dtype), fractions)
    low = _at(rows, below := np.floor(position), count)
    if method in _WHOLE_POSITIONS or kind_of(dtype) != "f":
        return low
    high, share = _at(rows, below + 1, count), cast(position - below, dtype)
    gap = high - low
    return xp.where(share < 0.5, low + gap * share, high - gap * (1 - share))


def _weighted(rows: Any, weights: Any, fractions: Any, skips_nans: bool) -> Any:
    """The first element at which the share of the weight reaches each fraction, and is not zero."""
    require(weights >= 0, InvalidValue("Weights must not be negative."))
    order = xp.argsort(rows)
    rows, weights = xp.take_along_axis(rows, order), xp.take_along_axis(weights, order)
    is_skipped = xp.isnan(rows) & skips_nans
    totals = xp.cumulative_sum(xp.where(is_skipped, 0, weights), axis=-1, dtype=FLOAT64)
    shares = cast(totals / totals[..., -1:], fractions.dtype)[..., None, :]
    is_fine = ~xp.isnan(shares[..., -1]) | is_skipped[..., :1]
    require(is_fine, InvalidValue("The weights have a NaN or an infinity, or are all zero."))
    position = xp.sum((shares < fractions[:, None]) | (shares == 0), axis=-1)
    found = _at(rows, position, rows.shape[-1])
    return found if skips_nans else _unless_nan(found, rows)


for _function in (np.quantile, np.percentile, np.nanquantile, np.nanpercentile):
    FUNCTIONS[_function] = functools.partial(_quantile, _function)
