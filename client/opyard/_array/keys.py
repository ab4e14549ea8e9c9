"""Reading the key of `x[key]` by NumPy's rules."""

import math
import operator
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from opyard._array.symbol import (
    RECORDING,
    Stored,
    Symbol,
    Tracer,
    is_traced_list,
    shape_of,
    stacked,
    value_of,
    xp,
)
from opyard._core.dlpack import imported
from opyard._core.dtypes import BOOL, INT64
from opyard._core.errors import InvalidIndex, InvalidValue
from opyard._core.lengths import as_int, is_supposed, is_symbolic, may_equal, same
from opyard._core.spec import Shape, broadcast_shapes

EVERYTHING = slice(None)


def is_array(item: Any) -> bool:
    return isinstance(item, Symbol | np.ndarray)


def is_mask(item: Any) -> bool:
    """An index of unknown dtype counts as integers, and `take` refuses a call where it isn't."""
    return is_array(item) and has_spec(item) and item.dtype == BOOL


def has_spec(array: Any) -> bool:
    trace = RECORDING.get() if isinstance(array, Symbol) else None
    return trace is None or not isinstance(trace, Tracer) or trace.has_specs


def items_of(key: Any) -> tuple[Any, ...]:
    return tuple(map(_item, key if isinstance(key, tuple) else (key,)))


def _item(item: Any) -> Any:
    if item is None or item is Ellipsis or isinstance(item, Symbol):
        return item
    if isinstance(item, slice):
        return slice(*map(_bound, (item.start, item.stop, item.step)))
    if is_traced_list(item):
        return stacked(item)
    if isinstance(item := imported(item), list | tuple | range | np.ndarray | bool | np.bool_):
        array = np.asarray(item)
        return array if array.size or array.dtype == bool else array.astype(INT64)
    if not hasattr(item, "__index__"):
        raise InvalidIndex(
            f"A {type(item).__name__} is not an index. "
            "Use integers, slices, ..., None, masks, or arrays of integers."
        )
    return as_int(item)


def _bound(bound: Any) -> Any:
    """A trace reads a resident array in each call, and anything else reads it now."""
    if not isinstance(bound, Symbol):
        return operator.index(bound) if isinstance(bound, np.ndarray) else bound
    if not isinstance(value_of(bound), Stored):
        return bound
    return xp.copy(bound) if RECORDING.get() else operator.index(bound)  # type: ignore[arg-type]


def is_whole(part: slice) -> bool:
    return part.start is None and part.stop is None and part.step is None


def has_traced_bounds(items: Iterable[Any]) -> bool:
    slices = (item for item in items if isinstance(item, slice))
    return any(is_array(bound) for each in slices for bound in (each.start, each.stop, each.step))


class Key(NamedTuple):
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
        lengths = [shape_of(index) for index in self.indices.values()]
        try:
            broadcast_shapes(*(tuple(1 if is_supposed(n) else n for n in x) for x in lengths))
        except InvalidValue:
            raise InvalidIndex(f"Indices of the shapes {lengths} do not broadcast.") from None
        terms = []
        for axis, index in self.indices.items():
            positions = _positions(x, index, self.shape[axis]) if axis in self.unchecked else index
            terms.append(positions if same(strides[axis], 1) else positions * strides[axis])
        return sum(terms[1:], terms[0])


def parsed(x: Any, items: tuple[Any, ...], count: int | None = None) -> Key:
    """`count` is how many elements a mask must select, if that is known."""
    left, spelled = list(x.shape), spelled_out(items, x.ndim)
    shape: list[int] = []
    basic: list[slice] = []
    indices, unchecked = {}, set()
    for item in (item for item in spelled if item is not Ellipsis):
        covered, left = tuple(left[: _axes_under(item)]), left[_axes_under(item) :]
        if is_mask(item):
            indices[len(shape)] = _selected(fitted(item, covered), count)
        elif is_array(item) or isinstance(item, int):
            indices[len(shape)] = item
            unchecked.add(len(shape))
        shape.append(math.prod(covered))
        basic.append(item if isinstance(item, slice) else EVERYTHING)
    advanced = [at for at, item in enumerate(spelled) if is_array(item) or isinstance(item, int)]
    are_adjacent = advanced[-1] - advanced[0] + 1 == len(advanced)
    return Key(tuple(shape), basic, indices, unchecked, min(indices) if are_adjacent else 0)


def _axes_under(item: Any) -> int:
    return int(item.ndim if is_mask(item) else item is not None and item is not Ellipsis)


def spelled_out(items: tuple[Any, ...], ndim: int) -> list[Any]:
    """The key with an item for every axis. Its ellipsis stays, since it separates index arrays."""
    used = sum(map(_axes_under, items))
    ellipses = [at for at, item in enumerate(items) if item is Ellipsis]
    if used > ndim:
        raise InvalidIndex(f"Too many indices: the array has {ndim} axes, and {used} were indexed.")
    if len(ellipses) > 1:
        raise InvalidIndex("An index can have only one ellipsis.")
    at = ellipses[0] if ellipses else len(items)
    return [*items[:at], *[EVERYTHING] * (ndim - used), *items[at:]]


def fitted(mask: Any, shape: Shape) -> Any:
    """The mask, once it is checked. As in NumPy, its axis of length zero fits any axis."""
    pairs = zip(mask.shape, shape, strict=False)
    if mask.ndim != len(shape) or not all(may_equal([a], [b]) or a == 0 for a, b in pairs):
        raise InvalidIndex(f"A mask of shape {mask.shape} does not match the axes {shape}.")
    if not is_supposed((mask.shape, shape)):
        return mask
    # The server checks, since only a mask of that shape both broadcasts to it and has its size.
    return xp.logical_and(xp.reshape(mask, shape), xp.broadcast_to(mask, shape))


def _selected(mask: Any, count: int | None) -> Any:
    if isinstance(mask, np.ndarray):
        return np.flatnonzero(mask)
    return xp.nonzero(mask if mask.ndim == 1 else xp.reshape(mask, mask.size), count)[0]


def range_beside(x: Any, *bounds: int) -> Any:
    return x.__array_namespace__().arange(*bounds, device=x.device)


def _positions(x: Any, index: Any, length: int) -> Any:
    """Check an index against its own axis, and wrap negative ones."""
    is_traced = isinstance(index, Symbol) or is_symbolic((index, length))
    if is_traced and RECORDING.get() is not None:
        # The table that checks it takes no memory, so a long axis costs nothing.
        zero = xp.take(xp.broadcast_to(0, (length,)), index)
        position = xp.astype(index, INT64)
        wrapped = xp.where(position < zero, position + length, position)
        return xp.maximum(xp.minimum(wrapped, length - 1), 0)  # so that no later check fails too
    if is_traced:
        return xp.take(range_beside(x, length), index)
    index = np.asarray(index)
    if index.dtype.kind not in "iu" or not np.all((-length <= index) & (index < length)):
        raise InvalidIndex(f"{index} does not index an axis of length {length}.")
    return index.astype(INT64) % max(length, 1)
