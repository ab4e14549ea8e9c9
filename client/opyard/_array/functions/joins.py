"""NumPy's functions that join arrays, and that insert and delete their parts."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from opyard._array.functions.shapes import at_least, at_least_3d
from opyard._array.functions.table import FUNCTIONS, implements
from opyard._array.keys import range_beside
from opyard._array.namespace import manipulation
from opyard._array.operands import (
    along,
    as_arrays,
    as_operand,
    cast,
    first_array,
    is_empty,
    listed,
    require,
    with_length,
)
from opyard._array.symbol import xp
from opyard._core.dtypes import BOOL, INT64, kind_of, result_type
from opyard._core.errors import InvalidIndex, InvalidType, InvalidValue


def _parts(arrays: Any, dtype: Any = None, casting: str = "same_kind") -> list[Any]:
    parts = listed(arrays)
    if dtype is None and casting == "same_kind":
        return parts
    parts = list(map(as_operand, parts))
    dtype = result_type(*(each.dtype for each in parts)) if dtype is None else dtype
    return [cast(each, dtype, casting) for each in parts]


@implements(np.concatenate)
def _concatenate(arrays: Any, /, axis: int | None = 0, **casts: Any) -> Any:
    parts = [
        x if not isinstance(x, list | tuple) else as_operand(x) for x in _parts(arrays, **casts)
    ]
    return manipulation.concat(parts, axis=axis)


@implements(np.stack)
def _stack(arrays: Any, axis: int = 0, **casts: Any) -> Any:
    return xp.stack(list(map(as_operand, _parts(arrays, **casts))), axis=axis)


@implements(np.hstack)
def _hstack(tup: Any, **casts: Any) -> Any:
    arrays = [at_least(1, each) for each in _parts(tup, **casts)]
    return xp.concat(arrays, axis=0 if arrays[0].ndim == 1 else 1)


@implements(np.column_stack)
def _column_stack(tup: Any) -> Any:
    arrays = map(as_operand, _parts(tup))
    return xp.concat([a.reshape(-1, 1) if a.ndim < 2 else a for a in arrays], axis=1)


@implements(np.block)
def _block(arrays: Any) -> Any:
    depths, ranks = set(), set()

    def parsed(nested: Any, depth: int) -> Callable[[], Any]:
        if isinstance(nested, tuple):
            raise InvalidType("Only lists arrange the blocks, and not tuples.")
        if not isinstance(nested, list):
            depths.add(depth)
            ranks.add((leaf := as_operand(nested)).ndim)
            return lambda: at_least(max(depths | ranks), leaf)
        inner = [parsed(each, depth + 1) for each in nested]
        return lambda: np.concatenate([each() for each in inner], axis=depth - max(depths))

    joined = parsed(arrays, 0)
    if len(depths) != 1:
        raise InvalidValue("The lists of blocks must all be equally deep.")
    return joined() if isinstance(arrays, list) else xp.copy(joined())


def _along_one_axis(arr: Any, axis: int | None, *others: Any) -> tuple[Any, int]:
    arr = as_arrays(arr, first_array(others))[0]
    return (arr.ravel(), 0) if axis is None else (arr, normalize_axis_index(axis, arr.ndim))


def _from_start(index: Any, length: int, most: int) -> Any:
    """It may be as large as `most`."""
    if kind_of(index.dtype) not in "iu" and index.size:
        raise InvalidIndex(f"Indices must be integers, not {index.dtype}.")
    index = cast(index, INT64)
    require((index >= -length) & (index <= most), InvalidIndex("An index is out of bounds."))
    return np.where(index < 0, index + length, index)


@implements(np.delete)
def _delete(arr: Any, obj: Any, axis: int | None = None) -> Any:
    arr, axis = _along_one_axis(arr, axis, obj)
    length = arr.shape[axis]
    if isinstance(obj, int) and not isinstance(obj, bool):
        require((obj >= -length) & (obj < length), InvalidIndex(f"{obj} is out of bounds."))
        after = slice(0) if obj == -1 else slice(obj + 1, None)
        return xp.concat([arr[along(axis, slice(obj))], arr[along(axis, after)]], axis=axis)
    if first_array(obj) is None:
        return xp.take(arr, np.delete(np.arange(length), obj), axis=axis)
    if (obj := as_operand(obj)).dtype == BOOL:
        if obj.shape != (length,):
            raise InvalidValue(f"A mask of shape {obj.shape} does not fit an axis of {length}.")
        return np.compress(~obj, arr, axis)
    obj = _from_start(obj, length, length - 1)
    if obj.ndim:
        return np.compress(
            xp.update_at(np.ones_like(obj, BOOL, shape=length), obj, False), arr, axis
        )
    places = range_beside(arr, length - 1)
    return xp.take(arr, places + (places >= obj), axis=axis)


@implements(np.insert)
def _insert(arr: Any, obj: Any, values: Any, axis: int | None = None) -> Any:
    arr, axis = _along_one_axis(arr, axis, obj, values)
    length, values = arr.shape[axis], cast(as_arrays(arr, values)[1], arr.dtype)
    index = np.arange(length)[obj] if isinstance(obj, slice) else as_operand(obj)
    if index.ndim > 1 or (index.dtype == BOOL and not index.ndim):
        raise InvalidValue("obj is an integer, a slice, or a vector of integers or bools.")
    index = np.flatnonzero(index) if index.dtype == BOOL else index
    if is_single := not index.ndim or is_empty(index.size - 1):
        values = at_least(arr.ndim, values)
        values = values if index.ndim else np.moveaxis(values, 0, axis)
    count = values.shape[axis] if is_single else index.size
    values = xp.broadcast_to(values, with_length(arr.shape, axis, count))
    if isinstance(obj, int) and -length <= obj <= length:
        before, after = arr[along(axis, slice(obj))], arr[along(axis, slice(obj, None))]
        return xp.concat([before, values, after], axis=axis)
    index = xp.broadcast_to(_from_start(as_arrays(arr, index)[1], length, length), (count,))
    # A stable sort puts each value before the element that it names, and keeps equals in order.
    order = xp.argsort(xp.concat([index, range_beside(arr, length)]))
    return xp.take(xp.concat([values, arr], axis=axis), order, axis=axis)


FUNCTIONS.update(
    {
        np.vstack: lambda tup, **casts: xp.concat([at_least(2, x) for x in _parts(tup, **casts)]),
        np.dstack: lambda tup: xp.concat(list(map(at_least_3d, _parts(tup))), axis=2),
        np.append: lambda arr, values, axis=None: _concatenate([arr, values], axis),
    }
)
