"""`x[key]` and `x[key] = value`, spelled with ops."""

import math
import operator
from typing import Any

import numpy as np

from opyard._array.lenses import Lens
from opyard._array.symbol import (
    RECORDING,
    Symbol,
    View,
    create_beside,
    link,
    spec_of,
    writable_root,
    write,
    xp,
)
from opyard._dtypes import INT64, NDArray, kind_of
from opyard._errors import InvalidIndex

_EVERYTHING = slice(None)


def get_item(x: Any, key: Any) -> Any:
    items = _items(key)
    if not any(map(_is_array, items)):
        return xp.slice(x, items)
    result = _taken(x, items)
    if RECORDING.get() is not None:
        link(result, View(x, _taken, Lens(_view_at_integers, _put_at), (items,), {}, None))
    return result


def _view_at_integers(x: NDArray, items: tuple[Any, ...]) -> Any:
    """A traced index of no axes stands for an integer, with which NumPy takes a view."""
    arrays = [item for item in items if _is_array(item)]
    if not all(isinstance(item, Symbol) and spec_of(item).ndim == 0 for item in arrays):
        return None
    return x[tuple(0 if _is_array(item) else item for item in items)]


def _put_at(xp: Any, x: Any, value: Any, _: None, items: tuple[Any, ...]) -> Any:
    targets = _taken(create_beside(x, "arange", x.size).reshape(x.shape), items)
    values = xp.update_slice(xp.zeros_like(targets, dtype=x.dtype), value, ())
    return xp.update_at(x, targets, values)


def _taken(x: Any, items: tuple[Any, ...]) -> Any:
    if len(items) == 1 and not isinstance(items[0], np.ndarray):
        return xp.take(x, items[0], axis=0)
    return _gather(x, _spelled_out(items, x.ndim))


def set_item(x: Any, key: Any, value: Any) -> None:
    writable_root(x)
    items = _items(key)
    if not any(map(_is_array, items)):
        write(x, xp.update_slice(x, value, items))
    elif len(items) == 1 and kind_of(items[0].dtype) == "b" and np.ndim(value) == 0:
        mask = items[0]
        if mask.shape != x.shape[: mask.ndim]:
            raise InvalidIndex(f"A mask of shape {mask.shape} does not match the shape {x.shape}.")
        filled = xp.update_slice(x, value, ())
        write(x, xp.where(mask.reshape(mask.shape + (1,) * (x.ndim - mask.ndim)), filled, x))
    else:
        write(x, _put_at(xp, x, value, None, items))


def _is_array(item: Any) -> bool:
    return isinstance(item, Symbol | np.ndarray)


def _items(key: Any) -> tuple[Any, ...]:
    return tuple(map(_item, key if isinstance(key, tuple) else (key,)))


def _item(item: Any) -> Any:
    if isinstance(item, Symbol) and RECORDING.get() is None and spec_of(item).dtype == bool:
        return np.asarray(item)  # the result's shape depends on the mask's data
    if item is None or item is Ellipsis or isinstance(item, slice | Symbol):
        return item
    if isinstance(item, list | tuple | range | np.ndarray):
        array = np.asarray(item)
        return array if array.size or array.dtype == bool else array.astype(INT64)
    if isinstance(item, bool | np.bool_) or not hasattr(item, "__index__"):
        raise InvalidIndex(
            f"A {type(item).__name__} is not an index. "
            "Use integers, slices, ..., None, or arrays of integers."
        )
    return operator.index(item)


def _spelled_out(items: tuple[Any, ...], ndim: int) -> list[Any]:
    """The key with an item for every axis. Its ellipsis stays, since it separates index arrays."""
    is_mask = [isinstance(item, np.ndarray) and item.dtype == bool for item in items]
    used = sum(
        item.ndim if mask else item is not None and item is not Ellipsis
        for item, mask in zip(items, is_mask, strict=True)
    )
    ellipses = [at for at, item in enumerate(items) if item is Ellipsis]
    if used > ndim:
        raise InvalidIndex(f"Too many indices: the array has {ndim} axes, and {used} were indexed.")
    if len(ellipses) > 1:
        raise InvalidIndex("An index can have only one ellipsis.")
    at = ellipses[0] if ellipses else len(items)
    return [*items[:at], *[_EVERYTHING] * (ndim - used), *items[at:]]


def _gather(x: Any, items: list[Any]) -> Any:
    """NumPy's advanced indexing: slice first, then take from the indexed axes."""
    basic: list[Any] = []
    indices: dict[int, Any] = {}
    for item in items:
        if isinstance(item, np.ndarray) and item.dtype == bool:
            axis = sum(each is not None for each in basic)
            if item.shape != x.shape[axis : axis + item.ndim]:
                raise InvalidIndex(f"A mask of shape {item.shape} does not match {x.shape}.")
            arrays = list(item.nonzero())
        else:
            arrays = [item] if _is_array(item) or isinstance(item, int) else []
        for array in arrays:
            indices[len(basic)] = array
            basic.append(_EVERYTHING)
        if not arrays and item is not Ellipsis:
            basic.append(item)
    if any(item != _EVERYTHING for item in basic):
        x = xp.slice(x, basic)
    axes = list(indices)
    if len(axes) == 1:
        return xp.take(x, indices[axes[0]], axis=axes[0])

    advanced = [at for at, item in enumerate(items) if _is_array(item) or isinstance(item, int)]
    adjacent = advanced[-1] - advanced[0] + 1 == len(advanced)
    shape, first = spec_of(x).shape, axes[0] if adjacent else 0
    others = [axis for axis in range(len(shape)) if axis not in indices]
    lengths = [shape[axis] for axis in others]
    table = xp.reshape(
        xp.permute_dims(x, [*others[:first], *axes, *others[first:]]),
        [*lengths[:first], math.prod(shape[axis] for axis in axes), *lengths[first:]],
    )
    shapes = [np.shape(index) for index in indices.values()]
    try:
        np.broadcast_shapes(*shapes)
    except ValueError:
        raise InvalidIndex(f"Indices of the shapes {shapes} do not broadcast together.") from None
    flat = 0
    for axis in axes:
        flat = flat * shape[axis] + _positions(indices[axis], shape[axis])
    return xp.take(table, flat, axis=first)


def _positions(index: Any, length: int) -> Any:
    """Taking from a range checks an index against its own axis, and wraps negative ones."""
    if isinstance(index, Symbol):
        return xp.take(np.arange(length), index)
    try:
        return np.arange(length)[index]
    except IndexError:
        raise InvalidIndex(f"{index} does not index an axis of length {length}.") from None
