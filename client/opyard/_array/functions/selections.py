"""NumPy's functions of sets, and others whose results have a shape that depends on data."""

from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from opyard._array.functions.table import FUNCTIONS, implements, one_of
from opyard._array.keys import range_beside
from opyard._array.namespace import sets
from opyard._array.operands import as_arrays, as_operand, as_rows, axes_of, cast, is_empty
from opyard._array.symbol import xp
from opyard._core.dtypes import result_type
from opyard._core.errors import InvalidValue


@implements(np.nonzero)
def _nonzero(a: Any) -> Any:
    return xp.nonzero(a)


@implements(np.flatnonzero)
def _flatnonzero(a: Any) -> Any:
    return xp.nonzero(xp.reshape(a, -1))[0]


@implements(np.argwhere)
def _argwhere(a: Any) -> Any:
    return xp.stack(xp.nonzero(a), axis=1) if a.ndim else _argwhere(a[None])[:, :0]


@implements(np.unique)
def _unique(
    ar: Any,
    return_index: bool = False,
    return_inverse: bool = False,
    return_counts: bool = False,
    axis: int | None = None,
    *,
    equal_nan: bool = True,
    sorted: bool = True,
) -> Any:
    """The values are always sorted, which satisfies any `sorted`."""
    if axis is not None and (axis := normalize_axis_index(axis, ar.ndim), ar.ndim) != (0, 1):
        values, *others = _unique_slices(ar, axis)
    elif return_index or return_inverse:
        values, *others = xp.unique_all(ar, equal_nan=bool(equal_nan))
    else:
        found = sets.counted(ar, equal_nan=bool(equal_nan))
        return tuple(found) if return_counts else found.values
    asked = zip(others, (return_index, return_inverse, return_counts), strict=True)
    extras = [each for each, is_asked in asked if is_asked]
    return (values, *extras) if extras else values


def _unique_slices(ar: Any, axis: int) -> tuple[Any, ...]:
    """Equal slices get one number, in the order of the slices, and those numbers are reduced."""
    rows = as_rows(ar, [at for at in range(ar.ndim) if at != axis])
    order = range_beside(ar, rows.shape[0]) if is_empty(rows.shape[1]) else np.lexsort(rows.T[::-1])
    ordered = xp.take(rows, order, axis=0)
    numbers = np.cumulative_sum((ordered[1:] != ordered[:-1]).any(axis=1), include_initial=True)
    _, firsts, inverse, counts = xp.unique_all(xp.update_at(order, order, numbers[: order.size]))
    values = xp.take(np.moveaxis(ar, axis, 0), firsts, axis=0)
    return np.moveaxis(values, 0, axis), firsts, inverse, counts


@implements(np.isin)
def _isin(
    element: Any,
    test_elements: Any,
    assume_unique: bool = False,
    invert: bool = False,
    *,
    kind: str | None = None,
) -> Any:
    return sets.isin(as_operand(element), as_operand(test_elements), invert=invert)


def _distinct(x: Any, assume_unique: bool) -> Any:
    return x.ravel() if assume_unique else np.unique(x)


@implements(np.intersect1d)
def _intersect1d(
    ar1: Any, ar2: Any, assume_unique: bool = False, return_indices: bool = False
) -> Any:
    pair = as_arrays(ar1, ar2)
    first, second = (cast(x, result_type(*(x.dtype for x in pair))) for x in pair)
    values, indices = np.unique(first, return_index=True)
    common = values[is_common := np.isin(values, second)]
    if not return_indices:
        return common
    others, places = np.unique(second, return_index=True)
    return common, indices[is_common], places[np.isin(others, common)]


@implements(np.setdiff1d)
def _setdiff1d(ar1: Any, ar2: Any, assume_unique: bool = False) -> Any:
    values = _distinct(as_arrays(ar1, ar2)[0], assume_unique)
    return values[np.isin(values, ar2, invert=True)]


@implements(np.setxor1d)
def _setxor1d(ar1: Any, ar2: Any, assume_unique: bool = False) -> Any:
    both = xp.concat([_distinct(each, assume_unique) for each in as_arrays(ar1, ar2)])
    values, counts = sets.counted(both, equal_nan=False)
    return values[counts == 1]


@implements(np.compress)
def _compress(condition: Any, a: Any, axis: int | None = None) -> Any:
    if (condition := as_operand(condition)).ndim != 1:
        raise InvalidValue(f"The condition is a vector, not of shape {condition.shape}.")
    return xp.take(a, np.flatnonzero(condition), axis=axis)


@implements(np.trim_zeros)
def _trim_zeros(filt: Any, trim: str = "fb", axis: Any = None) -> Any:
    trim = one_of("trim", trim.lower(), ["fb", "bf", "f", "b"])
    key = [slice(None)] * filt.ndim
    for at in axes_of(filt, axis):
        is_used = xp.any(filt, axis=[other for other in range(filt.ndim) if other != at])
        so_far = xp.cumulative_sum(is_used)
        start, before_last = xp.sum(so_far == 0), xp.sum(so_far < (count := xp.sum(is_used)))
        stop = before_last + (count > 0)
        key[at] = slice(start if "f" in trim else None, stop if "b" in trim else None)
    return filt[tuple(key)]


FUNCTIONS.update(
    {
        np.extract: lambda condition, arr: _compress(np.ravel(condition), arr),
        np.union1d: lambda ar1, ar2: np.unique(np.concatenate(as_arrays(ar1, ar2), axis=None)),
        np.unique_all: sets.unique_all,
        np.unique_counts: sets.unique_counts,
        np.unique_inverse: sets.unique_inverse,
        np.unique_values: sets.unique_values,
    }
)
