"""`x[key]` and `x[key] = value`, spelled with ops."""

import math
import operator
from typing import Any, NamedTuple

import numpy as np

from opyard._array.lenses import Lens
from opyard._array.symbol import (
    RECORDING,
    Stored,
    Symbol,
    Tracer,
    View,
    as_array,
    is_scalar,
    link,
    spec_of,
    value_of,
    write,
    writing,
    xp,
)
from opyard._dlpack import imported
from opyard._dtypes import BOOL, INT64, NDArray, kind_of
from opyard._errors import NUMPY_ERRORS, InvalidIndex, from_numpy
from opyard._spec import Shape, lengths_of

_EVERYTHING = slice(None)
_FLATTENED_FOR_NOTHING = 4096  # elements; a longer view would cost more to copy than to plan for


def get_item(x: Any, key: Any) -> Any:
    items = _items(key)
    if (offset := _offset_of_element(x, items)) is not None:
        return xp.take(x, np.array(offset))
    if not any(map(_is_array, items)):
        return xp.slice(x, items)
    result = _taken(x, items)
    if _takes_a_view(x, items):
        # The index may be written to later, which must not move the view.
        fixed = tuple(xp.copy(item) if _is_array(item) else item for item in items)
        link(result, View(x, _taken, Lens(_view_at_integers, _put_at), (fixed,), {}, None))
    return result


def set_item(x: Any, key: Any, value: Any) -> None:
    with writing(x):
        items, value = _items(key), _assignable(x, imported(value))
        if not any(map(_is_array, items)):
            write(x, xp.update_slice(x, value, items))
        elif len(items) == 1 and _is_mask(items[0]):
            write(x, _put_where(x, items[0], value))
        else:
            write(x, _put_at(xp, x, value, None, items))


def _assignable(x: Any, value: Any) -> Any:
    """As NumPy converts Python's own values: straight to the dtype of `x`, or with an error."""
    is_inexact = type(value) in (float, complex)
    if not (is_inexact or isinstance(value, list | tuple | range)) or not _has_spec(x):
        return value
    if is_inexact and kind_of(x.dtype) in ("fc" if type(value) is float else "c"):
        return value
    try:
        array = np.asarray(value, x.dtype)
    except NUMPY_ERRORS as error:
        raise from_numpy(error) from None
    return array.item() if is_inexact else array


def _offset_of_element(x: Any, items: tuple[Any, ...]) -> int | None:
    """Taking an element by its offset reuses one plan, where each slice would need its own."""
    if RECORDING.get() is not None or any(type(item) is not int for item in items):
        return None
    if len(items) != x.ndim or (x._view is not None and x.size > _FLATTENED_FOR_NOTHING):
        return None
    offset = 0
    for index, length in zip(items, x.shape, strict=True):
        if not -length <= index < length:
            return None
        offset = offset * length + index % length
    return offset


def _is_array(item: Any) -> bool:
    return isinstance(item, Symbol | np.ndarray)


def _is_mask(item: Any) -> bool:
    """An index of unknown dtype counts as integers, and `take` refuses a call where it isn't."""
    return _is_array(item) and _has_spec(item) and item.dtype == BOOL


def _has_spec(array: Any) -> bool:
    trace = RECORDING.get() if isinstance(array, Symbol) else None
    return trace is None or not isinstance(trace, Tracer) or trace.has_specs


def _lengths(array: Any) -> tuple[int | None, ...]:
    return lengths_of(spec_of(array)) if isinstance(array, Symbol) else np.shape(array)


def _items(key: Any) -> tuple[Any, ...]:
    return tuple(map(_item, key if isinstance(key, tuple) else (key,)))


def _item(item: Any) -> Any:
    if item is None or item is Ellipsis or isinstance(item, Symbol):
        return item
    if isinstance(item, slice):
        return slice(*map(_bound, (item.start, item.stop, item.step)))
    if isinstance(item := imported(item), list | tuple | range | np.ndarray | bool | np.bool_):
        array = np.asarray(item)
        return array if array.size or array.dtype == bool else array.astype(INT64)
    if not hasattr(item, "__index__"):
        raise InvalidIndex(
            f"A {type(item).__name__} is not an index. "
            "Use integers, slices, ..., None, masks, or arrays of integers."
        )
    return operator.index(item)


def _bound(bound: Any) -> Any:
    """An array's value is read now, since a view is taken again later, when it may have changed."""
    is_traced = isinstance(bound, Symbol) and not isinstance(value_of(bound), Stored)
    return operator.index(bound) if _is_array(bound) and not is_traced else bound


def _takes_a_view(x: Any, items: tuple[Any, ...]) -> bool:
    """A result of no axes is to NumPy an integer, with which it takes a view or an element."""
    arrays = [item for item in items if _is_array(item)]
    if any(isinstance(item, np.ndarray) or _is_mask(item) for item in arrays):
        return False
    if not _has_spec(x):
        return True  # it may, and so a write is refused
    if not all(map(is_scalar, arrays)):
        return False
    return len(items) != x.ndim or not all(_is_array(i) or isinstance(i, int) for i in items)


def _view_at_integers(x: NDArray, items: tuple[Any, ...]) -> Any:
    return x[tuple(0 if _is_array(item) else item for item in items)]


class _Key(NamedTuple):
    """An advanced index: reshape to `shape`, slice by `basic`, and then take at `indices`."""

    shape: Shape
    """The axes under a mask are one, and each None and 0-d mask has a new one."""
    basic: list[slice]
    indices: dict[int, Any]
    """By axis."""
    unchecked: set[int]
    """The axes whose indices are the caller's, and so may be negative or out of bounds."""
    first: int
    """Where the indices' axes go among the others."""

    @property
    def others(self) -> list[int]:
        return [axis for axis in range(len(self.shape)) if axis not in self.indices]

    def offsets(self, x: Any, strides: dict[int, int]) -> Any:
        """The sum of the indices, each times the stride of its axis."""
        lengths = [_lengths(index) for index in self.indices.values()]
        try:
            np.broadcast_shapes(*([1 if n is None else n for n in each] for each in lengths))
        except ValueError:
            raise InvalidIndex(f"Indices of the shapes {lengths} do not broadcast.") from None
        terms = []
        for axis, index in self.indices.items():
            positions = _positions(x, index, self.shape[axis]) if axis in self.unchecked else index
            terms.append(positions if strides[axis] == 1 else positions * strides[axis])
        return sum(terms[1:], terms[0])


def _parsed(x: Any, items: tuple[Any, ...], count: int | None = None) -> _Key:
    """`count` is how many elements a mask must select, if that is known."""
    left, spelled = list(x.shape), _spelled_out(items, x.ndim)
    shape: list[int] = []
    basic: list[slice] = []
    indices, unchecked = {}, set()
    for item in (item for item in spelled if item is not Ellipsis):
        covered, left = tuple(left[: _axes_under(item)]), left[_axes_under(item) :]
        if _is_mask(item):
            _require_fit(item, covered)
            indices[len(shape)] = _selected(item, count)
        elif _is_array(item) or isinstance(item, int):
            indices[len(shape)] = item
            unchecked.add(len(shape))
        shape.append(math.prod(covered))
        basic.append(item if isinstance(item, slice) else _EVERYTHING)
    advanced = [at for at, item in enumerate(spelled) if _is_array(item) or isinstance(item, int)]
    are_adjacent = advanced[-1] - advanced[0] + 1 == len(advanced)
    return _Key(tuple(shape), basic, indices, unchecked, min(indices) if are_adjacent else 0)


def _axes_under(item: Any) -> int:
    return int(item.ndim if _is_mask(item) else item is not None and item is not Ellipsis)


def _spelled_out(items: tuple[Any, ...], ndim: int) -> list[Any]:
    """The key with an item for every axis. Its ellipsis stays, since it separates index arrays."""
    used = sum(map(_axes_under, items))
    ellipses = [at for at, item in enumerate(items) if item is Ellipsis]
    if used > ndim:
        raise InvalidIndex(f"Too many indices: the array has {ndim} axes, and {used} were indexed.")
    if len(ellipses) > 1:
        raise InvalidIndex("An index can have only one ellipsis.")
    at = ellipses[0] if ellipses else len(items)
    return [*items[:at], *[_EVERYTHING] * (ndim - used), *items[at:]]


def _require_fit(mask: Any, shape: Shape) -> None:
    """As in NumPy, a mask's axis of length zero fits any axis."""
    pairs = zip(mask.shape, shape, strict=False)
    if mask.ndim != len(shape) or any(ours not in (0, theirs) for ours, theirs in pairs):
        raise InvalidIndex(f"A mask of shape {mask.shape} does not match the axes {shape}.")


def _selected(mask: Any, count: int | None) -> Any:
    if isinstance(mask, np.ndarray):
        return np.flatnonzero(mask)
    return xp.nonzero(mask if mask.ndim == 1 else xp.reshape(mask, mask.size), count)[0]


def _range_beside(x: Any, *bounds: int) -> Any:
    return x.__array_namespace__().arange(*bounds, device=x.device)


def _positions(x: Any, index: Any, length: int) -> Any:
    """Check an index against its own axis, and wrap negative ones."""
    if isinstance(index, Symbol):
        return xp.take(_range_beside(x, length), index)
    index = np.asarray(index)
    if index.dtype.kind not in "iu" or not np.all((-length <= index) & (index < length)):
        raise InvalidIndex(f"{index} does not index an axis of length {length}.")
    return index.astype(INT64) % max(length, 1)


def _taken(x: Any, items: tuple[Any, ...]) -> Any:
    """NumPy's advanced indexing: slice first, then take from the indexed axes."""
    if len(items) == 1 and isinstance(items[0], Symbol) and not _is_mask(items[0]):
        return xp.take(x, items[0], axis=0)
    if _picks_one_of_each_row(x, items):
        return xp.take_along_axis(x, items[-1][..., None], axis=-1)[..., 0]
    key = _parsed(x, items)
    table = x if key.shape == x.shape else xp.reshape(x, key.shape)
    if any(item != _EVERYTHING for item in key.basic):
        table = xp.slice(table, key.basic)
    axes, others, first = list(key.indices), key.others, key.first
    if len(axes) == 1:
        return xp.take(table, key.indices[axes[0]], axis=axes[0])
    lengths = [len(range(key.shape[axis])[key.basic[axis]]) for axis in others]
    indexed = [key.shape[axis] for axis in axes]
    table = xp.reshape(
        xp.permute_dims(table, [*others[:first], *axes, *others[first:]]),
        [*lengths[:first], math.prod(indexed), *lengths[first:]],
    )
    offsets = key.offsets(x, dict(zip(axes, _strides(indexed), strict=True)))
    return xp.take(table, offsets, axis=first)


def _picks_one_of_each_row(x: Any, items: tuple[Any, ...]) -> bool:
    """As in `x[np.arange(n), y]`. Flattening `x` would hide that its rows stay apart."""
    *grid, picks = items
    rows = _lengths(x)[:-1]
    if not (grid and _is_array(picks) and not _is_mask(picks)) or _lengths(picks) != rows:
        return False
    return len(grid) == len(rows) and all(map(_counts, grid, np.indices(x.shape[:-1], sparse=True)))


def _counts(item: Any, counting: NDArray) -> bool:
    if not _is_array(item) or item.dtype.kind not in "iu":
        return False
    if (1,) * (counting.ndim - item.ndim) + _lengths(item) != counting.shape:
        return False
    if isinstance(item, np.ndarray):
        return bool(np.all(item == counting))
    trace = RECORDING.get()
    is_wide = np.iinfo(item.dtype).max >= counting.size
    return isinstance(trace, Tracer) and is_wide and trace.is_range(value_of(item))


def _strides(shape: Any) -> list[int]:
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


def _put_where(x: Any, mask: Any, value: Any) -> Any:
    """The shapes stay fixed, unless the value's own depends on data."""
    _require_fit(mask, x.shape[: mask.ndim])
    lengths, rest = _lengths(value), x.ndim - mask.ndim
    if mask.shape != x.shape[: mask.ndim]:
        return _put_at(xp, x, value, None, (mask,))
    if len(lengths) > rest:
        count = lengths[-rest - 1]
        return _put_at(xp, x, value, None, (mask,), None if count == 1 else count)
    filled = xp.update_slice(x, value, ())
    return xp.where(mask[(..., *[None] * rest)] if rest else mask, filled, x)


def _put_at(
    xp: Any, x: Any, value: Any, _: None, items: tuple[Any, ...], count: int | None = None
) -> Any:
    targets = _targets(x, _parsed(x, items, count))
    # Assigning into a slice casts and broadcasts as NumPy does.
    if _lengths(value) and isinstance(targets, Symbol):
        blank = xp.zeros_like(targets, dtype=x.dtype)
    else:
        shape = np.shape(targets) if _lengths(value) else ()
        blank = x.__array_namespace__().zeros(shape, dtype=x.dtype, device=x.device)
    return xp.update_at(x, targets, xp.update_slice(blank, value, ()))


def _targets(x: Any, key: _Key) -> Any:
    """Where each element of `x[key]` is in the flattened `x`."""
    if len(key.shape) == 1:
        return key.indices[0]
    strides, others = dict(enumerate(_strides(key.shape))), key.others
    offsets = as_array(key.offsets(x, strides))
    targets = offsets[(..., *[None] * (len(others) - key.first))]
    for at, axis in enumerate(others):
        taken = range(key.shape[axis])[key.basic[axis]]
        bounds = (each * (strides[axis] or 1) for each in (taken.start, taken.stop, taken.step))
        after = len(others) - at - 1 + (offsets.ndim if at < key.first else 0)
        targets = targets + _range_beside(x, *bounds)[(..., *[None] * after)]
    return targets
