"""NumPy's functions that make indices, and that read and write by them."""

import functools
import math
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from opyard._array.functions.table import FUNCTIONS, checked_order, implements, one_of
from opyard._array.keys import range_beside
from opyard._array.namespace.manipulation import shape_from
from opyard._array.operands import (
    as_arrays,
    as_operand,
    cast,
    is_empty,
    listed,
    require,
    require_castable,
)
from opyard._array.outputs import as_mask
from opyard._array.symbol import Symbol, as_array, is_number, promotable_of, xp
from opyard._array.updates import deferring
from opyard._array.writes import write, writing
from opyard._core.dtypes import INT64, kind_of, result_type
from opyard._core.errors import InvalidIndex, InvalidType, InvalidValue
from opyard._core.lengths import least, may_equal, same

_MODES = ("raise", "wrap", "clip")


def _by_mode(indices: Any, length: int, mode: str) -> Any:
    indices = as_operand(indices)
    casting = "unsafe" if is_empty(indices.size) else "same_kind"
    indices = indices.astype(INT64, casting=casting, copy=False)
    if one_of("mode", mode, _MODES) == "raise":
        return indices
    return indices % length if mode == "wrap" else np.clip(indices, 0, length - 1)


def _counted_from_start(indices: Any, length: int, mode: str, name: str) -> Any:
    indices = _by_mode(indices, length, mode)
    if mode == "raise":
        refusal = InvalidValue(f"An index of {name} is negative, or out of bounds.")
        require((indices >= 0) & (indices < length), refusal)
    return indices


@implements(np.take)
def _take(a: Any, indices: Any, axis: int | None = None, *, mode: str = "raise") -> Any:
    if mode != "raise":
        length = a.size if axis is None else a.shape[normalize_axis_index(axis, a.ndim)]
        indices = _by_mode(indices, length, mode)
    return xp.take(a, indices, axis=axis)


@implements(np.take_along_axis)
def _take_along_axis(arr: Any, indices: Any, axis: int | None = -1) -> Any:
    if axis is None:
        return xp.take_along_axis(np.ravel(arr), indices)
    return xp.take_along_axis(arr, indices, axis=axis)


@implements(np.choose)
def _choose(a: Any, choices: Any, *, mode: str = "raise") -> Any:
    choices = [x if is_number(x) else as_operand(x) for x in listed(choices)]
    dtype = result_type(*map(promotable_of, choices))
    a, *choices = as_arrays(_counted_from_start(a, len(choices), mode, "choose"), *choices)
    a, *choices = np.broadcast_arrays(a, *(cast(each, dtype) for each in choices))
    return xp.take_along_axis(xp.stack(choices), a[None], axis=0)[0]


@implements(np.ravel_multi_index)
def _ravel_multi_index(multi_index: Any, dims: Any, mode: Any = "raise", order: str = "C") -> Any:
    dims = shape_from(dims)
    indices = listed(multi_index)
    modes = [mode] * len(dims) if isinstance(mode, str) else mode
    if not len(indices) == len(dims) == len(modes):
        raise InvalidValue(f"There must be an index and a mode for each of {len(dims)} axes.")
    axes, flat = list(zip(indices, dims, modes, strict=True)), 0
    for index, length, each in axes if checked_order(order, "CF") == "C" else axes[::-1]:
        flat = flat * length + _counted_from_start(index, length, each, "ravel_multi_index")
    return flat


@implements(np.unravel_index)
def _unravel_index(indices: Any, shape: Any, order: str = "C") -> Any:
    shape, is_c = shape_from(shape), checked_order(order, "CF") == "C"
    flat = _counted_from_start(indices, math.prod(shape), "raise", "unravel_index")
    strides = (math.prod(shape[at + 1 :] if is_c else shape[:at]) for at in range(len(shape)))
    return tuple(flat // stride % length for stride, length in zip(strides, shape, strict=True))


def _side(arr: Any) -> int:
    if arr.ndim < 2 or not may_equal(arr.shape[1:], arr.shape[:-1]):
        raise InvalidValue(f"This needs two axes or more, of one length, not {arr.shape}.")
    return arr.shape[0]  # type: ignore[no-any-return]


def _target(a: Any, name: str) -> Any:
    if not isinstance(a, Symbol):
        raise InvalidType(
            f"{name} cannot write an opyard.Array to a NumPy array. "
            "Make the first argument with np.zeros_like of an Array."
        )
    return a


def put_cycled(a: Any, places: Any, values: Any) -> None:
    """`a.flat[places] = values`, which repeats the values for as long as is needed."""
    with writing(a):
        values = cast(as_operand(values), a.dtype)
        if is_empty(values.size):
            return
        if values.ndim and not same(values.shape, places.shape):
            values = np.resize(as_arrays(a, values)[1], places.shape)
        write(a, deferring.update_at(a, places, values))


@implements(np.put)
def _put(a: Any, ind: Any, v: Any, mode: str = "raise") -> None:
    places = _by_mode(ind, _target(a, "put").size, mode)
    if is_empty(a.size) and not is_empty(places.size):
        raise InvalidIndex("An empty array has no elements to replace.")
    put_cycled(a, places, v)


def _mask_for(a: Any, mask: Any) -> Any:
    if not may_equal([(mask := as_operand(mask)).size], [a.size]):
        raise InvalidValue(f"A mask of {mask.size} elements does not fit an array of {a.size}.")
    return cast(mask, bool).reshape(a.shape)


def _values_for(a: Any, values: Any) -> Any:
    """An array must lose nothing, and Python's numbers are cast as they come."""
    casting = "safe" if hasattr(values, "dtype") and not is_number(values) else "unsafe"
    return cast(as_arrays(a, values)[1], a.dtype, casting)


@implements(np.putmask)
def _putmask(a: Any, /, mask: Any, values: Any) -> None:
    with writing(_target(a, "putmask")):
        mask, values = _mask_for(a, mask), _values_for(a, values)
        if not is_empty(values.size):
            is_ready = not values.ndim or same(values.shape, a.shape)
            write(a, xp.where(mask, values if is_ready else np.resize(values, a.shape), a))


@implements(np.place)
def _place(arr: Any, mask: Any, vals: Any) -> None:
    with writing(_target(arr, "place")):
        mask, values = _mask_for(arr, mask), _values_for(arr, vals)
        if is_empty(values.size):
            require(~mask, InvalidValue("There are no values to place."))
        else:
            turns = (np.cumsum(mask).reshape(arr.shape) - 1) % values.size
            write(arr, xp.where(mask, xp.take(values, turns), arr))


@implements(np.put_along_axis)
def _put_along_axis(arr: Any, indices: Any, values: Any, axis: int | None) -> None:
    with writing(_target(arr, "put_along_axis")):
        rows, values = arr.ravel() if axis is None else arr, cast(as_operand(values), arr.dtype)
        write(arr, xp.scatter_along_axis(rows, indices, values, axis or 0).reshape(arr.shape))


@implements(np.copyto)
def _copyto(dst: Any, src: Any, casting: str = "same_kind", where: Any = True) -> None:
    with writing(_target(dst, "copyto")):
        src = src if is_number(src) else as_operand(src)
        given = result_type(dst.dtype, promotable_of(src)) if is_number(src) else src.dtype
        require_castable(given, dst.dtype, casting)
        new = xp.update_slice(
            dst, src if given == dst.dtype else cast(as_array(src), dst.dtype), ()
        )
        if where is not True:
            new = xp.where(np.broadcast_to(as_arrays(dst, as_mask(where))[1], dst.shape), new, dst)
        write(dst, new)


@implements(np.fill_diagonal)
def _fill_diagonal(a: Any, val: Any, wrap: bool = False) -> None:
    if _target(a, "fill_diagonal").ndim == 2:
        step, end = a.shape[1] + 1, a.size if wrap else least(a.size, a.shape[1] ** 2)
    else:
        step, end = sum(map(pow, [_side(a)] * a.ndim, range(a.ndim))), a.size
    put_cycled(a, range_beside(a, 0, end, step), val)


@implements(np.packbits)
def _packbits(a: Any, /, axis: int | None = None, bitorder: str = "big") -> Any:
    if kind_of(a.dtype) not in "biu":
        raise InvalidType(f"packbits takes integers or bools, not {a.dtype}.")
    bits = np.moveaxis(a.ravel() if axis is None else np.atleast_1d(a), axis or 0, -1) != 0
    *rows, count = bits.shape
    bits = xp.pad(bits, [*[0, 0] * len(rows), 0, -count % 8]).reshape(*rows, (count + 7) // 8, 8)
    return np.moveaxis(xp.sum(bits * _values_of_bits(bitorder), -1, np.uint8), -1, axis or 0)


@implements(np.unpackbits)
def _unpackbits(
    a: Any, /, axis: int | None = None, count: int | None = None, bitorder: str = "big"
) -> Any:
    if a.dtype != np.uint8:
        raise InvalidType(f"unpackbits takes uint8, not {a.dtype}.")
    packed = np.moveaxis(a.ravel() if axis is None else np.atleast_1d(a), axis or 0, -1)
    *rows, length = packed.shape
    bits = xp.astype(packed[..., None] & _values_of_bits(bitorder) != 0, np.uint8)
    bits = bits.reshape(*rows, length := 8 * length)
    if count is not None and count < -length:
        raise InvalidValue(f"count={count} drops more than the {length} bits that there are.")
    if count is not None and count > length:
        bits = xp.pad(bits, [*[0, 0] * len(rows), 0, count - length])
    return np.moveaxis(bits[..., :count], -1, axis or 0)


def _values_of_bits(bitorder: str) -> Any:
    values = 1 << np.arange(8, dtype=np.uint8)
    return values if one_of("bitorder", bitorder, ["big", "little"]) == "little" else values[::-1]


def _triangle_from(indices: Any, arr: Any, k: int = 0) -> Any:
    if arr.ndim != 2:
        raise InvalidValue(f"This needs a matrix, not the shape {arr.shape}.")
    return tuple(as_arrays(arr, *indices(arr.shape[0], k, arr.shape[1]))[1:])


FUNCTIONS.update(
    {
        np.diag_indices_from: lambda arr: (range_beside(arr, _side(arr)),) * arr.ndim,
        np.tril_indices_from: functools.partial(_triangle_from, np.tril_indices),
        np.triu_indices_from: functools.partial(_triangle_from, np.triu_indices),
    }
)
