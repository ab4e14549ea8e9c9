"""`reduce`, `accumulate`, `reduceat` and `at`, of any ufunc. NumPy's reductions call the first."""

import math
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from opyard._array.keys import is_array, is_mask, items_of, range_beside
from opyard._array.operands import (
    as_arrays,
    as_operand,
    as_rows,
    axes_of,
    cast,
    is_empty,
    is_ours,
    require,
    sample_of,
)
from opyard._array.outputs import as_mask
from opyard._array.symbol import Symbol, as_array, is_number, promotable_of, shape_of, xp
from opyard._array.writes import write, writing
from opyard._core.dtypes import BOOL, INT64, DType, kind_of, result_type
from opyard._core.errors import InvalidIndex, InvalidType, InvalidValue
from opyard._core.lengths import may_equal

REDUCTIONS: dict[np.ufunc, str] = {
    np.add: "sum",
    np.multiply: "prod",
    np.maximum: "max",
    np.minimum: "min",
    np.logical_and: "all",
    np.logical_or: "any",
}
_SKIPPING_NANS: dict[np.ufunc, np.ufunc] = {np.fmax: np.maximum, np.fmin: np.minimum}
_SCANS: dict[np.ufunc, str] = {np.add: "cumulative_sum", np.multiply: "cumulative_prod"}
_SCATTERS: dict[np.ufunc, str] = {
    np.add: "add",
    np.multiply: "multiply",
    np.maximum: "max",
    np.minimum: "min",
}
_ASSOCIATIVE = {
    *REDUCTIONS,
    *_SKIPPING_NANS,
    *(np.bitwise_and, np.bitwise_or, np.bitwise_xor, np.logical_xor),
    *(np.logaddexp, np.logaddexp2, np.hypot, np.gcd, np.lcm),
}


def reduce(
    ufunc: np.ufunc,
    array: Any,
    axis: Any = 0,
    dtype: Any = None,
    keepdims: bool = False,
    initial: Any = None,
    where: Any = True,
) -> Any:
    if where is not True:
        if initial is None and ufunc.identity is None:
            raise InvalidValue(f"{ufunc.__name__} has no identity, so `where` needs an `initial`.")
        array, where = as_arrays(array, as_mask(where))
        where = xp.broadcast_to(where, array.shape)
    if ufunc in _SKIPPING_NANS and kind_of(array.dtype) in "fc":
        return _extreme_of_numbers(ufunc, array, axis, dtype, keepdims, initial, where)
    if (op := REDUCTIONS.get(ufunc := _SKIPPING_NANS.get(ufunc, ufunc))) is None:
        return _folded(ufunc, array, axis, dtype, keepdims, initial, where)
    options = {"dtype": dtype} if ufunc in _SCANS else {}
    if dtype is not None and ufunc.identity is None:
        array = cast(array, dtype)
    if where is not True:
        array = xp.where(where, array, _neutral(ufunc, array.dtype))
    if initial is None:
        return xp[op](array, axis=axis, keepdims=keepdims, **options)
    if ufunc.identity is None:
        array = _never_empty(array, axes_of(array, axis), _neutral(ufunc, array.dtype))
    result = xp[op](array, axis=axis, keepdims=keepdims, **options)
    return ufunc(result, _element(initial, result.dtype))


def _element(initial: Any, dtype: DType) -> Any:
    if not isinstance(initial, Symbol):
        return np.asarray(initial, dtype).reshape(())
    return xp.astype(xp.reshape(initial, ()), dtype)


def _neutral(ufunc: np.ufunc, dtype: DType) -> Any:
    """A number that changes neither a result nor a dtype."""
    kind, is_highest = kind_of(dtype), ufunc is np.minimum
    if ufunc.identity is not None:
        return bool(ufunc.identity)
    if kind in "fc":
        end = math.inf if is_highest else -math.inf
        return complex(end, end) if kind == "c" else end
    return is_highest if kind == "b" else np.iinfo(dtype).max if is_highest else np.iinfo(dtype).min


def _never_empty(array: Any, axes: tuple[int, ...], fill: Any) -> Any:
    may_be_empty = [at in axes and may_equal([n], [0]) for at, n in enumerate(array.shape)]
    widths = [int(n) for each in may_be_empty for n in (0, each)]
    return xp.pad(array, widths, "constant", fill) if any(widths) else array


def _extreme_of_numbers(
    ufunc: np.ufunc, array: Any, axis: Any, dtype: Any, keepdims: bool, initial: Any, where: Any
) -> Any:
    plain, counts = _SKIPPING_NANS[ufunc], ~xp.isnan(array) & where
    neutral = _neutral(plain, array.dtype)
    numbers = xp.where(counts, array, neutral)
    found = reduce(plain, numbers, axis, dtype, keepdims, None if initial is None else neutral)
    found = xp.where(xp.any(counts, axis=axis, keepdims=keepdims), found, math.nan)
    return found if initial is None else ufunc(found, _element(initial, found.dtype))


def _folded(
    ufunc: np.ufunc, array: Any, axis: Any, dtype: Any, keepdims: bool, initial: Any, where: Any
) -> Any:
    dtype = ufunc.reduce(sample_of(array), axis, dtype).dtype
    axes = axes_of(array, axis)
    rows = as_rows(cast(array, dtype), axes)
    identity = None if ufunc.identity is None else np.asarray(ufunc.identity).astype(dtype)
    if where is not True and identity is not None:
        rows, where = xp.where(as_rows(where, axes), rows, identity), True
    if (first := identity if initial is None else _element(initial, dtype)) is not None:
        rows = xp.concat([np.full_like(rows, first, shape=(*rows.shape[:-1], 1)), rows], axis=-1)
    elif is_empty(rows.shape[-1]):
        raise InvalidValue(f"{ufunc.__name__} has no identity, so an empty axis needs an initial.")
    if where is True:
        result = xp.copy(_running(ufunc, rows)[..., -1])
    else:
        result, masks = xp.copy(rows[..., 0]), as_rows(where, axes)
        for at in range(masks.shape[-1]):
            result = xp.where(masks[..., at], ufunc(result, rows[..., at + 1]), result)
    return xp.expand_dims(result, axes) if keepdims else result


def accumulate(ufunc: np.ufunc, array: Any, axis: Any = 0, dtype: Any = None) -> Any:
    dtype = ufunc.accumulate(sample_of(array), axis, dtype).dtype
    (axis,) = axes_of(array, axis)
    if ufunc in _SCANS:
        return xp[_SCANS[ufunc]](array, axis=axis, dtype=dtype)
    return np.moveaxis(_running(ufunc, np.moveaxis(xp.astype(array, dtype), axis, -1)), -1, axis)


def _running(ufunc: np.ufunc, rows: Any) -> Any:
    """Along the last axis. The results at odd places are those of the pairs, which is the same
    problem at half the length, and those at even places follow from them."""
    if ufunc is np.subtract:
        terms = xp.concat([rows[..., :1], -rows[..., 1:]], axis=-1)
        return xp.cumulative_sum(terms, axis=-1, dtype=rows.dtype)
    if (length := rows.shape[-1]) < 2:
        return rows
    if ufunc not in _ASSOCIATIVE:
        results = [rows[..., 0]]
        for at in range(1, length):
            results.append(ufunc(results[-1], rows[..., at]))
        return xp.stack(results, axis=-1)
    odd = _running(ufunc, ufunc(rows[..., :-1:2], rows[..., 1::2]))
    even = ufunc(odd[..., : (length - 1) // 2], rows[..., 2::2])
    rows = xp.update_slice(rows, odd, (..., slice(1, None, 2)))
    return xp.update_slice(rows, even, (..., slice(2, None, 2)))


def reduceat(ufunc: np.ufunc, array: Any, indices: Any, axis: int = 0, dtype: Any = None) -> Any:
    """Each result starts as the first element of its run, and `at` brings in the others."""
    array, starts = as_arrays(array, indices)
    if ufunc not in _SCATTERS:  # `at` must then know how many elements it is given
        starts = as_operand(indices)
    dtype = ufunc.reduceat(sample_of(array), [0], axis, dtype).dtype
    axis = normalize_axis_index(axis, array.ndim)
    if starts.ndim != 1:
        raise InvalidValue(f"The indices of reduceat are a vector, not of shape {starts.shape}.")
    starts, length = (
        cast(starts, INT64, "same_kind" if starts.size else "unsafe"),
        array.shape[axis],
    )
    outside = InvalidIndex("An index of reduceat is negative, or past the end of its axis.")
    require((starts >= 0) & (starts < length), outside)
    others = np.maximum(np.diff(starts, append=length) - 1, 0)
    runs = np.repeat(np.cumsum(np.ones_like(starts)) - 1, others)
    shifts = starts + others - np.cumsum(others)
    rows = np.moveaxis(cast(array, dtype), axis, 0)
    result = xp.take(rows, starts, axis=0)
    sources = np.cumsum(np.ones_like(runs)) + np.take(shifts, runs)
    at(ufunc, result, runs, xp.take(rows, sources, axis=0))
    return np.moveaxis(result, 0, axis)


def at(ufunc: np.ufunc, a: Any, indices: Any, b: Any = None) -> None:
    if not is_ours(a):
        raise InvalidType(
            f"{ufunc.__name__}.at cannot write an opyard.Array to a NumPy array. "
            "Make the first argument with np.zeros_like of an Array."
        )
    with writing(a):
        write(a, xp.reshape(_applied_at(ufunc, a, items_of(indices), b), a.shape))


def _applied_at(ufunc: np.ufunc, a: Any, key: tuple[Any, ...], b: Any) -> Any:
    """The new value of `a`, flattened."""
    if b is None:
        return _in_rounds(ufunc, a, key)
    dtype = result_type(a.dtype, promotable_of(b if is_number(b) else (b := as_operand(b))))
    # NumPy rounds to the dtype of `a` in each step.
    is_rounded = kind_of(dtype).replace("u", "i") != kind_of(a.dtype).replace("u", "i")
    if ufunc is np.subtract and dtype != BOOL and not is_rounded:
        ufunc, b = np.add, np.negative(cast(as_array(b), dtype))
    if is_rounded or ufunc not in _ASSOCIATIVE:
        return _in_rounds(ufunc, a, key, b)
    is_scattered = ufunc in _SCANS or (ufunc in _SCATTERS and kind_of(dtype) != "c")
    if is_scattered and a.ndim == len(key) == 1 and is_array(key[0]) and not is_mask(key[0]):
        places = key[0]
    else:
        places = range_beside(a, a.size).reshape(a.shape)[key]
    flat, values = xp.reshape(a, a.size), cast(as_array(b), dtype)
    if values.ndim or not is_scattered:
        values = xp.broadcast_to(as_arrays(a, values)[1], places.shape).ravel()
    if not is_scattered:
        return _by_runs(ufunc, flat, places.ravel(), values)
    totals = xp.scatter_along_axis(cast(flat, dtype), places.ravel(), values, -1, _SCATTERS[ufunc])
    return cast(totals, a.dtype)


def _by_runs(ufunc: np.ufunc, flat: Any, places: Any, b: Any) -> Any:
    """Sorted by place, each value takes in all the earlier ones of its run, twice as many in each
    step. The last of a run is then written last."""
    order = xp.argsort(places)
    places, totals, step = xp.take(places, order), xp.take(b, order), 1
    while step < places.shape[0]:
        is_same, later = places[step:] == places[:-step], totals[step:]
        totals = xp.concat([totals[:step], xp.where(is_same, ufunc(totals[:-step], later), later)])
        step *= 2
    return xp.update_at(flat, places, cast(ufunc(xp.take(flat, places), totals), flat.dtype))


def _in_rounds(ufunc: np.ufunc, a: Any, key: tuple[Any, ...], b: Any = None) -> Any:
    """Round n has the nth visit to each place. The indices decide how many there are, so this
    reads them."""
    flat, places = a.flatten(), np.arange(a.size).reshape(a.shape)[key]
    if shape_of(b):
        b = np.broadcast_to(b, places.shape).ravel()
    order = np.argsort(places := places.ravel(), kind="stable")
    visits = np.arange(places.size) - np.searchsorted(places[order], places[order])
    for visit in range(visits.max(initial=-1) + 1):
        turn = order[visits == visit]
        others = [] if b is None else [b[turn] if shape_of(b) else b]
        new = ufunc(xp.take(flat, places[turn]), *others)
        flat = xp.update_at(flat, places[turn], cast(new, flat.dtype))
    return flat
