"""Functions that reduce or scan along axes, with `median` and `bincount`, which libraries seek."""

import math
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from opyard._array.namespace.manipulation import counted_length
from opyard._array.namespace.tables import MAIN
from opyard._array.symbol import Symbol, as_array, xp
from opyard._core.dtypes import FLOAT64, INT64, kind_of
from opyard._core.errors import InvalidType, InvalidValue
from opyard._core.lengths import may_equal


@MAIN.function
def sum_(x: Any, /, *, axis: Any = None, dtype: Any = None, keepdims: bool = False) -> Any:
    """The sum. That of integers has 64 bits, unless `dtype` says otherwise."""
    return xp.sum(x, axis=axis, dtype=dtype, keepdims=keepdims)


@MAIN.function
def prod(x: Any, /, *, axis: Any = None, dtype: Any = None, keepdims: bool = False) -> Any:
    """The product. That of integers has 64 bits, unless `dtype` says otherwise."""
    return xp.prod(x, axis=axis, dtype=dtype, keepdims=keepdims)


@MAIN.function
def max_(x: Any, /, *, axis: Any = None, keepdims: bool = False) -> Any:
    """The largest element. NaN wins."""
    return xp.max(x, axis=axis, keepdims=keepdims)


@MAIN.function
def min_(x: Any, /, *, axis: Any = None, keepdims: bool = False) -> Any:
    """The smallest element. NaN wins."""
    return xp.min(x, axis=axis, keepdims=keepdims)


@MAIN.function
def all_(x: Any, /, *, axis: Any = None, keepdims: bool = False) -> Any:
    """Whether every element is nonzero."""
    return xp.all(x, axis=axis, keepdims=keepdims)


@MAIN.function
def any_(x: Any, /, *, axis: Any = None, keepdims: bool = False) -> Any:
    """Whether any element is nonzero."""
    return xp.any(x, axis=axis, keepdims=keepdims)


@MAIN.function
def mean(x: Any, /, *, axis: Any = None, keepdims: bool = False) -> Any:
    """The arithmetic mean."""
    return xp.mean(x, axis=axis, keepdims=keepdims)


@MAIN.function
def var(x: Any, /, *, axis: Any = None, correction: float = 0.0, keepdims: bool = False) -> Any:
    """The variance, over n - correction."""
    return xp.var(x, axis=axis, correction=correction, keepdims=keepdims)


@MAIN.function
def std(x: Any, /, *, axis: Any = None, correction: float = 0.0, keepdims: bool = False) -> Any:
    """The square root of the variance."""
    return xp.std(x, axis=axis, correction=correction, keepdims=keepdims)


@MAIN.function
def median(x: Any, /, axis: Any = None, *, keepdims: bool = False) -> Any:
    """As `numpy.median`."""
    axes = normalize_axis_tuple(range(x.ndim) if axis is None else axis, x.ndim)
    kept = [at for at in range(x.ndim) if at not in axes]
    count = math.prod(x.shape[at] for at in axes)
    rows = xp.sort(x.transpose([*kept, *axes]).reshape([*(x.shape[at] for at in kept), count]))
    middle = xp.mean(rows[..., (count - 1) // 2 : count // 2 + 1], axis=-1)
    middle = xp.where(xp.any(xp.isnan(rows[..., -1:]), axis=-1), math.nan, middle)  # NaN sorts last
    return xp.expand_dims(middle, axes) if keepdims else middle


@MAIN.function
def bincount(x: Any, /, weights: Any = None, minlength: int = 0) -> Any:
    """As `numpy.bincount`."""
    x, weights = as_array(x), None if weights is None else as_array(weights)
    if kind_of(x.dtype) not in "biu" or (weights is not None and kind_of(weights.dtype) == "c"):
        raise InvalidType("bincount takes integers, and weights that are real.")
    if x.ndim != 1 or not (weights is None or may_equal(weights.shape, x.shape)):
        raise InvalidValue("bincount takes a vector, and weights of the same shape.")
    refusal = "bincount takes no negative numbers, such as {}."
    if minlength < 0:
        raise InvalidValue(refusal.format(minlength))
    x = x.astype(INT64, copy=False)
    length = counted_length(x.max(initial=minlength - 1) + 1, x, refusal)
    beside: Any = x if isinstance(x, Symbol) else weights
    dtype, values = (INT64, 1) if weights is None else (FLOAT64, weights)
    bins = np.zeros_like(beside, dtype, shape=length)
    return xp.scatter_along_axis(bins, x, values, reduce="add")


def _scan(op: str, initial: int | None, x: Any, axis: int | None, dtype: Any) -> Any:
    result = xp[op](x, axis=axis, dtype=dtype)
    if initial is None:
        return result
    widths = np.zeros((x.ndim, 2), int)
    widths[axis or 0, 0] = 1
    return xp.pad(result, widths.ravel().tolist(), "constant", initial)


@MAIN.function
def cumulative_sum(
    x: Any, /, *, axis: int | None = None, dtype: Any = None, include_initial: bool = False
) -> Any:
    """The running sum, which with `include_initial` starts with 0."""
    return _scan("cumulative_sum", 0 if include_initial else None, x, axis, dtype)


@MAIN.function
def cumulative_prod(
    x: Any, /, *, axis: int | None = None, dtype: Any = None, include_initial: bool = False
) -> Any:
    """The running product, which with `include_initial` starts with 1."""
    return _scan("cumulative_prod", 1 if include_initial else None, x, axis, dtype)


@MAIN.function
def diff(x: Any, /, *, axis: int = -1, n: int = 1, prepend: Any = None, append: Any = None) -> Any:
    """The differences of neighbours, taken `n` times, after `prepend` and `append` are joined."""
    if n < 0:
        raise InvalidValue(f"n must not be negative, and is {n}.")
    x = as_array(x)
    axis = normalize_axis_index(axis, x.ndim)
    parts = [as_array(part) for part in (prepend, x, append) if part is not None]
    if n and len(parts) > 1:
        edge = (*x.shape[:axis], 1, *x.shape[axis + 1 :])
        x = xp.concat([p if p.ndim else np.broadcast_to(p, edge) for p in parts], axis=axis)
    before = (slice(None),) * axis
    differ = xp.not_equal if kind_of(x.dtype) == "b" else xp.subtract
    for _ in range(n):
        x = differ(x[(*before, slice(1, None))], x[(*before, slice(-1))])
    return x
