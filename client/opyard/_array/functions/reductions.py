"""NumPy's functions that reduce or scan along axes, and their twins that skip NaNs."""

import functools
import math
from typing import Any

import numpy as np

from opyard._array.functions.table import FUNCTIONS, implements
from opyard._array.keys import has_spec
from opyard._array.namespace import searching, statistics
from opyard._array.operands import as_arrays, as_operand, axes_of, cast, inexact_dtype, require
from opyard._array.outputs import as_mask
from opyard._array.symbol import xp
from opyard._array.ufunc_methods import reduce
from opyard._core.dtypes import FLOAT64, as_dtype, kind_of, result_type, widened
from opyard._core.errors import DivisionByZero, InvalidType, InvalidValue
from opyard._core.lengths import may_equal


def _has_nans(a: Any) -> bool:
    return kind_of(a.dtype) in "fc"


def _filled(a: Any, fill: Any) -> Any:
    return np.where(np.isnan(a), fill, a) if not has_spec(a) or _has_nans(a) else a


def _reduction(ufunc: np.ufunc, a: Any, axis: Any = None, dtype: Any = None, **options: Any) -> Any:
    return reduce(ufunc, a, axis, dtype, **options)


def _without_nans(ufunc: np.ufunc, a: Any, *args: Any, **options: Any) -> Any:
    return _reduction(ufunc, _filled(as_operand(a), bool(ufunc.identity)), *args, **options)


def _position(op: str, a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    return xp[op](a, axis=axis, keepdims=keepdims)


def _position_of_number(op: str, a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    if _has_nans(a):
        require(xp.any(~xp.isnan(a), axis=axis), InvalidValue(f"nan{op} met a slice of only NaNs."))
    return xp[op](_filled(a, math.inf if op == "argmin" else -math.inf), axis, keepdims)


def _statistic(
    op: str,
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    *,
    keepdims: bool = False,
    where: Any = True,
    ddof: float = 0,
    correction: float = 0,
    mean: Any = None,
) -> Any:
    if ddof and correction:
        raise InvalidValue("Give ddof or correction, not both.")
    options = {"axis": axis, "keepdims": keepdims}
    options |= {} if op == "mean" else {"correction": ddof or correction}
    dtype = None if dtype is None else as_dtype(dtype)
    if where is not True or mean is not None or (dtype and kind_of(dtype) in "biu"):
        a, mask, mean = as_arrays(a, None if where is True else as_mask(where), mean)
        where = True if mask is None else xp.broadcast_to(mask, a.shape)
        return _statistic_by_sums(op, a, where, mean, dtype, **options)
    if dtype is None:
        return xp[op](a, **options)
    return xp.astype(xp[op](xp.astype(a, result_type(a.dtype, widened(dtype))), **options), dtype)


def _statistic_by_sums(
    op: str,
    a: Any,
    where: Any,
    mean: Any,
    dtype: Any,
    axis: Any,
    keepdims: bool,
    correction: float = 0,
) -> Any:
    """With an integer `dtype`, NumPy casts each term before it sums, and truncates quotients."""
    counted = xp.ones_like(a, dtype=bool) if where is True else where
    own = dtype or inexact_dtype(a.dtype)

    def average(terms: Any, correction: float, keepdims: bool) -> Any:
        count = xp.sum(counted, axis=axis, keepdims=keepdims)
        total = reduce(np.add, terms, axis, widened(own), keepdims, where=where)
        return xp.astype(total / xp.maximum(count - correction, 0), widened(own))

    if op == "mean":
        return xp.astype(average(a, 0, keepdims), own)
    squares = xp.square(xp.abs(a - (average(a, 0, True) if mean is None else mean)))
    if dtype is None and kind_of(own) == "c":
        own = np.finfo(own).dtype
    variance = average(squares, correction, keepdims)
    return xp.astype(variance if op == "var" else xp.sqrt(variance), own)


def _statistic_of_numbers(
    op: str, a: Any, axis: Any = None, dtype: Any = None, *, where: Any = True, **options: Any
) -> Any:
    if not _has_nans(a := as_operand(a)):
        return _statistic(op, a, axis, dtype, where=where, **options)
    if dtype is not None and kind_of(as_dtype(dtype)) not in "fc":
        raise InvalidType(f"nan{op} of floats gives floats, and not {as_dtype(dtype)}.")
    where = ~np.isnan(a) if where is True else ~np.isnan(a) & as_mask(where)
    result = _statistic(op, a, axis, dtype, where=where, **options)
    if not (correction := options.get("ddof") or options.get("correction")):
        return result
    count = np.sum(where, axis, keepdims=options.get("keepdims", False))
    return xp.where(count > correction, result, math.nan)


def _running(op: str, a: Any, axis: int | None = None, dtype: Any = None) -> Any:
    return xp[op](a.ravel() if axis is None else a, axis=axis, dtype=dtype)


def _running_without_nans(op: str, a: Any, axis: int | None = None, dtype: Any = None) -> Any:
    return _running(op, _filled(a, op == "cumulative_prod"), axis, dtype)


for _shared, _by_name in (
    (_reduction, {"sum": np.add, "prod": np.multiply, "any": np.logical_or, "all": np.logical_and}),
    (_reduction, {"max": np.maximum, "amax": np.maximum, "min": np.minimum, "amin": np.minimum}),
    (_reduction, {"nanmax": np.fmax, "nanmin": np.fmin}),
    (_without_nans, {"nansum": np.add, "nanprod": np.multiply}),
    (_position, {"argmax": "argmax", "argmin": "argmin"}),
    (_position_of_number, {"nanargmax": "argmax", "nanargmin": "argmin"}),
    (_statistic, {"mean": "mean", "var": "var", "std": "std"}),
    (_statistic_of_numbers, {"nanmean": "mean", "nanvar": "var", "nanstd": "std"}),
    (_running, {"cumsum": "cumulative_sum", "cumprod": "cumulative_prod"}),
    (_running_without_nans, {"nancumsum": "cumulative_sum", "nancumprod": "cumulative_prod"}),
):
    for _name, _kind in _by_name.items():
        FUNCTIONS[getattr(np, _name)] = functools.partial(_shared, _kind)  # type: ignore[arg-type]
FUNCTIONS[np.cumulative_sum] = statistics.cumulative_sum
FUNCTIONS[np.cumulative_prod] = statistics.cumulative_prod


@implements(np.count_nonzero)
def _count_nonzero(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    return searching.count_nonzero(a, axis=axis, keepdims=keepdims)


@implements(np.ptp)
def _ptp(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    return xp.max(a, axis=axis, keepdims=keepdims) - xp.min(a, axis=axis, keepdims=keepdims)


def weights_for(a: Any, weights: Any, axis: Any) -> Any:
    """They have the shape of `a`, or that of its axes `axis`. The result has the first."""
    if may_equal(weights.shape, a.shape):
        return weights
    if axis is None:
        raise InvalidType("Weights of another shape than the array's need an axis.")
    axes = axes_of(a, axis)
    if not may_equal(weights.shape, [a.shape[at] for at in axes]):
        raise InvalidValue(f"Weights of shape {weights.shape} do not fit {a.shape} here.")
    others = [at for at in range(a.ndim) if at not in axes]
    return np.broadcast_to(np.expand_dims(weights.transpose(np.argsort(axes)), others), a.shape)


@implements(np.average)
def _average(
    a: Any, axis: Any = None, weights: Any = None, returned: bool = False, *, keepdims: bool = False
) -> Any:
    if weights is None:
        mean = xp.mean(a, axis=axis, keepdims=keepdims)
        if not returned:
            return mean
        return mean, np.full_like(mean, math.prod(a.shape[at] for at in axes_of(a, axis)))
    a, weights = as_arrays(a, weights)
    dtype = result_type(a.dtype, weights.dtype, *[FLOAT64] * (kind_of(a.dtype) in "biu"))
    weights = weights_for(a, cast(weights, widened(dtype)), axis)
    total = weights.sum(axis=axis, keepdims=keepdims)
    require(total != 0, DivisionByZero("The weights sum to zero."))
    mean = cast((a * weights).sum(axis=axis, keepdims=keepdims) / total, dtype)
    return (mean, cast(total, dtype)) if returned else mean
