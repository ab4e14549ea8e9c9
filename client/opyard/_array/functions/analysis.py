"""Differences, integrals, interpolation, correlation and covariance."""

import math
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from opyard._array.functions.table import implements, one_of
from opyard._array.keys import range_beside
from opyard._array.namespace import statistics
from opyard._array.operands import (
    along,
    as_arrays,
    as_operand,
    axes_of,
    cast,
    first_array,
    inexact_dtype,
    is_empty,
    require,
)
from opyard._array.symbol import RECORDING, promotable_of, shape_of, xp
from opyard._core.dtypes import FLOAT64, kind_of, result_type, widened
from opyard._core.errors import InvalidType, InvalidValue
from opyard._core.lengths import is_supposed, may_equal, most

_MOST_FUSED_TAPS = 64


@implements(np.diff)
def _diff(a: Any, n: int = 1, axis: int = -1, prepend: Any = None, append: Any = None) -> Any:
    return statistics.diff(a, axis=axis, n=n, prepend=prepend, append=append)


@implements(np.ediff1d)
def _ediff1d(ary: Any, to_end: Any = None, to_begin: Any = None) -> Any:
    ary, *ends = (x if x is None else x.ravel() for x in as_arrays(ary, to_begin, to_end))
    first, last = ([] if x is None else [cast(x, ary.dtype, "same_kind")] for x in ends)
    return xp.concat([*first, ary[1:] - ary[:-1], *last])


@implements(np.gradient)
def _gradient(f: Any, *varargs: Any, axis: Any = None, edge_order: int = 1) -> Any:
    f = as_arrays(f, first_array(varargs))[0]
    axes, spacings = axes_of(f, axis), varargs or (1.0,)
    if len(spacings) == 1 and not shape_of(spacings[0]):
        spacings *= len(axes)
    if len(spacings) != len(axes):
        raise InvalidType(f"gradient takes one spacing, or one for each of {len(axes)} axes.")
    if edge_order > 2 or kind_of(f.dtype) == "b":
        kind = InvalidValue if edge_order > 2 else InvalidType
        raise kind("gradient takes numbers, and an edge_order of 1 or 2.")
    f, pairs = cast(f, inexact_dtype(f.dtype)), zip(axes, spacings, strict=True)
    slopes = tuple(_slopes(f, at, spacing, edge_order) for at, spacing in pairs)
    return slopes[0] if len(axes) == 1 else slopes


def _slopes(f: Any, axis: int, spacing: Any, edge_order: int) -> Any:
    """Those of the parabola through three neighbours, or at the ends of the line through two."""
    if not is_supposed(length := f.shape[axis]) and length <= edge_order:
        raise InvalidValue(f"gradient needs more than {edge_order} elements along each axis.")

    def part(x: Any, start: int | None, stop: int | None) -> Any:
        return x[along(axis, slice(start, stop))] if shape_of(x) else x

    steps = spacing
    if isinstance(spacing, list | tuple) or shape_of(spacing):
        if not may_equal((places := as_operand(spacing)).shape, [length]):
            raise InvalidValue(f"A spacing is a number, or has a place for each of {length}.")
        steps = np.diff(cast(places, inexact_dtype(places.dtype)))
        steps = steps[(*[None] * axis, ..., *[None] * (f.ndim - axis - 1))]

    before, after = part(steps, None, -1), part(steps, 1, None)
    inner = (part(f, 2, None) - part(f, None, -2)) / (before + after)
    if shape_of(steps):
        lines = (part(f, 1, None) - part(f, None, -1)) / steps
        uneven = (part(lines, None, -1) * after + part(lines, 1, None) * before) / (before + after)
        inner = xp.where(np.all(before == after), inner, uneven)
    first = (part(f, 1, 2) - part(f, 0, 1)) / part(steps, 0, 1)
    last = (part(f, -1, None) - part(f, -2, -1)) / part(steps, -1, None)
    if edge_order == 2:
        first, last = 2 * first - part(inner, None, 1), 2 * last - part(inner, -1, None)
    return xp.concat([cast(each, f.dtype) for each in (first, inner, last)], axis=axis)


@implements(np.trapezoid)
def _trapezoid(y: Any, x: Any = None, dx: Any = 1.0, axis: int = -1) -> Any:
    y = as_operand(y)
    at = normalize_axis_index(axis, y.ndim)
    if x is not None:
        x = as_operand(x)
        dx = (
            np.diff(x)[(..., *[None] * (y.ndim - at - 1))] if x.ndim == 1 else np.diff(x, axis=axis)
        )
    return np.sum(dx * (y[along(at, slice(1, None))] + y[along(at, slice(-1))]) / 2.0, axis)


@implements(np.unwrap)
def _unwrap(p: Any, discont: Any = None, axis: int = -1, *, period: Any = math.tau) -> Any:
    steps, axis = np.diff(p, axis=axis), normalize_axis_index(axis, p.ndim)
    dtype = result_type(steps.dtype, promotable_of(period))
    half = period // 2 if kind_of(dtype) in "iu" else period / 2
    wrapped = (steps + half) % period - half
    wrapped = xp.where((wrapped == -half) & (steps > 0) & (2 * half == period), half, wrapped)
    is_small = abs(steps) < (period / 2 if discont is None else discont)
    later = along(axis, slice(1, None))
    shifted = p[later] + np.cumsum(xp.where(is_small, 0, wrapped - steps), axis)
    return xp.update_slice(cast(p, dtype), shifted, later)


@implements(np.interp)
def _interp(
    x: Any, xp: Any, fp: Any, left: Any = None, right: Any = None, period: Any = None
) -> Any:
    x, places, values = as_arrays(x, xp, fp)
    if places.ndim != 1 or not may_equal(places.shape, values.shape) or is_empty(places.size):
        raise InvalidValue("xp and fp are vectors of one length, which is not zero.")
    x, places = (cast(each, FLOAT64, "safe") for each in (x, places))
    values = cast(values, result_type(values.dtype, FLOAT64))
    if period is not None:
        require(period != 0, InvalidValue("The period must not be zero."))
        period, left, right = abs(period), None, None
        order = np.argsort(places := places % period)
        x, places, values = x % period, places[order], values[order]
        places = np.concatenate([places[-1:] - period, places, places[:1] + period])
        values = np.concatenate([values[-1:], values, values[:1]])
    low = np.maximum(np.searchsorted(places, x, "right") - 1, 0)
    high = np.minimum(low + 1, places.shape[0] - 1)
    x0, x1, y0, y1 = (np.take(each, at) for each in (places, values) for at in (low, high))
    slope = (y1 - y0) / (x1 - x0)
    y = slope * (x - x0) + y0
    # An infinite end gives NaN from its own side.
    y = np.where(np.isnan(y), np.where((y0 == y1) & (x == x), y0, slope * (x - x1) + y1), y)
    y = np.where(x == x0, y0, y)
    y = np.where(x < places[0], values[0] if left is None else left, y)
    y = cast(np.where(x > places[-1], values[-1] if right is None else right, y), values.dtype)
    return y if x.ndim else y[()]


@implements(np.convolve)
def _convolve(a: Any, v: Any, mode: str = "full") -> Any:
    a, v = _signals(*map(np.atleast_1d, as_arrays(a, v)))
    a, v = (v, a) if _is_shorter(a, v) else (a, v)
    return _correlated(a, v[::-1], mode)


@implements(np.correlate)
def _correlate(a: Any, v: Any, mode: str = "valid") -> Any:
    a, v = _signals(*as_arrays(a, v))
    if _is_shorter(a, v):
        return xp.copy(_correlated(v.conj(), a, mode)[::-1])
    return _correlated(a, v.conj(), mode)


def _signals(a: Any, v: Any) -> tuple[Any, Any]:
    if a.ndim != 1 or v.ndim != 1 or is_empty(a.size) or is_empty(v.size):
        raise InvalidValue(f"Signals are vectors that are not empty, not {a.shape} and {v.shape}.")
    dtype = result_type(a.dtype, v.dtype)
    return cast(a, dtype), cast(v, dtype)


def _is_shorter(a: Any, v: Any) -> bool:
    if not is_supposed((a.size, v.size)):
        return bool(a.size < v.size)
    refusal = "Where data decides a length, the first signal must not be the shorter one."
    require(a.size >= v.size, InvalidValue(refusal))
    return False


def _correlated(a: Any, v: Any, mode: str) -> Any:
    """The products of `v` with each window of `a`, which is no shorter."""
    size = v.shape[0]
    borders = {"valid": (0, 0), "same": (size // 2, (size - 1) // 2), "full": (size - 1, size - 1)}
    before, after = borders[one_of("mode", mode, list(borders))]
    padded = a if mode == "valid" else xp.pad(a, (before, after))
    if mode == "valid" or kind_of(a.dtype) not in "fc":
        return _slid(padded, v)
    # A NaN in `v` must not spoil the windows in which it meets only the border.
    is_nan, starts = xp.isnan(v), before - range_beside(a, padded.shape[0] - size + 1)
    counts = np.cumulative_sum(is_nan, include_initial=True)
    first, last = (xp.take(counts, np.clip(starts + n, 0, size)) for n in (0, a.shape[0]))
    return xp.where(last > first, math.nan, _slid(padded, xp.where(is_nan, 0, v)))


def _slid(a: Any, v: Any) -> Any:
    """In a trace the windows are fused into their sum, which for a short `v` beats `conv`."""
    is_fused = RECORDING.get() is not None and type(v.size) is int and v.size <= _MOST_FUSED_TAPS
    if is_fused or kind_of(a.dtype) not in "fc":
        windows = np.lib.stride_tricks.sliding_window_view(cast(a, widened(a.dtype)), v.shape[0])
        return cast(xp.sum(windows * v, axis=-1, dtype=windows.dtype), a.dtype)
    if kind_of(a.dtype) == "f":
        return xp.conv(a[None, None], v[None, None])[0, 0]
    real, imag = (_slid(x, v.real) + 1j * _slid(x, v.imag) for x in (a.real, a.imag))
    return real + 1j * imag


@implements(np.cov)
def _cov(
    m: Any,
    y: Any = None,
    rowvar: bool = True,
    bias: bool = False,
    ddof: int | None = None,
    fweights: Any = None,
    aweights: Any = None,
    *,
    dtype: Any = None,
) -> Any:
    if ddof is not None and ddof != int(ddof):
        raise InvalidValue(f"ddof must be an integer, not {ddof}.")
    m, y, fweights, aweights = as_arrays(m, y, fweights, aweights)
    tables = [each for each in (m, y) if each is not None]
    if any(each.ndim > 2 for each in tables):
        raise InvalidValue("cov takes vectors and matrices.")
    dtype = dtype or result_type(*(each.dtype for each in tables), FLOAT64)
    rows = [np.atleast_2d(cast(x if rowvar else x.T, dtype)) for x in tables]
    x = rows[0] if y is None else xp.concat(rows)
    ddof = int(not bias) if ddof is None else int(ddof)
    if fweights is not None:
        require(fweights == np.round(fweights), InvalidType("fweights must be integers."))
    given = [_cov_weights(x, each) for each in (fweights, aweights) if each is not None]
    if given:
        weights = math.prod(given[1:], start=given[0])
        total = weights.sum()
        centred = cast(x - (x * weights).sum(axis=1, keepdims=True) / total, dtype)
        spent = ddof if aweights is None else ddof * (weights * aweights).sum() / total
        products, freedom = centred @ (centred * weights).T.conj(), np.maximum(total - spent, 0)
    else:
        centred = x - x.mean(axis=1, keepdims=True)
        products, freedom = centred @ centred.T.conj(), most(x.shape[1] - ddof, 0)
    return (products / freedom).squeeze()


def _cov_weights(x: Any, weights: Any) -> Any:
    if not may_equal(weights.shape, x.shape[1:]):
        raise InvalidValue(f"Weights of shape {weights.shape} do not fit {x.shape[1]} samples.")
    require(weights >= 0, InvalidValue("Weights must not be negative."))
    return cast(weights, FLOAT64)


@implements(np.corrcoef)
def _corrcoef(x: Any, y: Any = None, rowvar: bool = True, *, dtype: Any = None) -> Any:
    if not (c := _cov(x, y, rowvar, dtype=dtype)).ndim:
        return c / c
    spreads = xp.sqrt(np.diagonal(c).real)
    c = c / spreads[:, None] / spreads
    if kind_of(c.dtype) == "c":
        return xp.clip(c.real, -1, 1) + 1j * xp.clip(c.imag, -1, 1)
    return xp.clip(c, -1, 1)
