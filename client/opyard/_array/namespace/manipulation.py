"""Functions that reshape, join, split and rearrange."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from opyard._array.namespace.tables import MAIN
from opyard._array.operands import as_length
from opyard._array.symbol import Stored, Symbol, as_array, as_variable, is_view, xp
from opyard._core import spec
from opyard._core.dtypes import INT64, kind_of
from opyard._core.errors import InvalidType, InvalidValue
from opyard._core.lengths import as_int, may_equal, most
from opyard._core.spec import Shape


@MAIN.function
def reshape(x: Any, /, shape: Any, *, copy: bool | None = None) -> Any:
    """The same elements in another shape: a view, wherever NumPy would give one."""
    result = xp.reshape(x, shape)
    if copy is False and not is_view(result, exactly=True):
        raise InvalidValue(f"The shape {shape} needs a copy here, which copy=False forbids.")
    return as_variable(xp.copy(result)) if copy else result


@MAIN.function
def permute_dims(x: Any, /, axes: Any) -> Any:
    """A view with the axes in this order."""
    return xp.permute_dims(x, axes)


@MAIN.function
def moveaxis(x: Any, source: Any, destination: Any, /) -> Any:
    """A view with some axes moved, and the others in their order."""
    sources, places = (normalize_axis_tuple(axes, x.ndim) for axes in (source, destination))
    if len(sources) != len(places):
        raise InvalidValue(f"source names {len(sources)} axes, and destination {len(places)}.")
    moved = dict(zip(places, sources, strict=True))
    others = (axis for axis in range(x.ndim) if axis not in sources)
    return xp.permute_dims(x, [moved[at] if at in moved else next(others) for at in range(x.ndim)])


@MAIN.function
def expand_dims(x: Any, /, axis: Any) -> Any:
    """A view with new axes of length 1."""
    return xp.expand_dims(x, axis)


@MAIN.function
def squeeze(x: Any, /, axis: Any) -> Any:
    """A view without these axes, which have length 1."""
    return xp.squeeze(x, axis)


@MAIN.function
def flip(x: Any, /, *, axis: Any = None) -> Any:
    """A view that is reversed along these axes, or along all."""
    axes = range(x.ndim) if axis is None else normalize_axis_tuple(axis, x.ndim)
    return x[tuple(slice(None, None, -1 if each in axes else None) for each in range(x.ndim))]


@MAIN.function
def broadcast_shapes(*shapes: Shape) -> Shape:
    """The shape that arrays of these shapes broadcast to."""
    return spec.broadcast_shapes(*map(spec.as_shape, shapes))


@MAIN.function
def broadcast_to(x: Any, /, shape: Any) -> Any:
    """A read-only view that repeats `x` to fill `shape`."""
    return xp.broadcast_to(x, shape)


@MAIN.function
def broadcast_arrays(*arrays: Any) -> tuple[Any, ...]:
    """The arrays in their common shape. One that already has it is given back."""
    arrays = tuple(map(as_array, arrays))
    shape = broadcast_shapes(*(x.shape for x in arrays))
    return tuple(x if x.shape == shape else np.broadcast_to(x, shape) for x in arrays)


@MAIN.function
def concat(arrays: Sequence[Any], /, *, axis: int | None = 0) -> Any:
    """Join arrays along an axis that they have, or flattened if that is None."""
    if axis is None:
        return xp.concat([np.ravel(each) for each in arrays])
    return xp.concat(list(arrays), axis=axis)


@MAIN.function
def stack(arrays: Sequence[Any], /, *, axis: int = 0) -> Any:
    """Join arrays of one shape along a new axis."""
    return xp.stack(list(map(as_array, arrays)), axis=axis)


@MAIN.function
def unstack(x: Any, /, *, axis: int = 0) -> tuple[Any, ...]:
    """A view for each position along `axis`."""
    rows = moveaxis(x, axis, 0)
    return tuple(rows[at] for at in range(len(rows)))


@MAIN.function
def roll(x: Any, /, shift: Any, *, axis: Any = None) -> Any:
    """Shift elements along axes, or along the flattened `x`. What leaves comes back in."""
    if axis is None:
        return roll(x.ravel(), shift, axis=0).reshape(x.shape)
    result = x
    shifts = list(map(_signed, flattened(shift)))
    for by, along in np.broadcast(np.arange(len(shifts)), axis):
        length = x.shape[normalize_axis_index(along, x.ndim)]
        parts = xp.split(result, [-shifts[by] % most(length, 1)], axis=along)
        result = xp.concat(parts[::-1], axis=along)
    return xp.copy(x) if result is x else result


def _signed(shift: Any) -> Any:
    if isinstance(shift, Symbol):
        return xp.astype(shift, INT64)
    return shift if isinstance(shift, int) else int(shift)


def _is_traced(x: Any) -> bool:
    return isinstance(x, Symbol) and not isinstance(x._value, Stored)


def flattened(given: Any) -> list[Any]:
    """The numbers in nested lists or an array. Those that are symbolic or traced stay so."""
    if isinstance(given, tuple | list):
        return [number for each in given for number in flattened(each)]
    if isinstance(given, int) or (_is_traced(given) and not given.ndim):
        return [given]
    return list(np.asarray(given).ravel().tolist())


def shape_from(given: Any) -> Shape:
    """Of one length or several."""
    return spec.as_shape(list(map(as_length, flattened(given))))


def _repeated(x: Any, lengths: Shape, counts: Shape, *, whole: bool) -> Any:
    """Along each axis, repeat either the whole of it or each element in its place."""
    if min(counts, default=0) < 0:
        raise InvalidValue(f"An array cannot be repeated {min(counts)} times.")
    spaced: list[int] = []
    grown: list[int] = []
    for length, count in zip(lengths, counts, strict=True):
        spaced += [length] if count == 1 else [1, length] if whole else [length, 1]
        grown += [length] if count == 1 else [count, length] if whole else [length, count]
    result = xp.copy(xp.broadcast_to(xp.reshape(x, spaced), grown))
    return xp.reshape(result, [n * count for n, count in zip(lengths, counts, strict=True)])


@MAIN.function
def tile(x: Any, repetitions: Sequence[int], /) -> Any:
    """Repeat the whole of `x`, this many times along each of the last axes."""
    counts = tuple(map(as_int, repetitions))
    added = len(counts) - x.ndim
    return _repeated(x, (1,) * added + x.shape, (1,) * -added + counts, whole=True)


def counted_length(total: Any, counts: Any, refusal: str) -> Any:
    """`total` as a length: downloaded, or if traced, for the server to measure. A negative one of
    the `counts` that it comes from takes its place, so that either side refuses it."""
    least = counts.min(initial=0)
    length = np.where(least < 0, least, total)
    if _is_traced(length):
        return as_length(length)
    if (length := int(length)) < 0:
        raise InvalidValue(refusal.format(length))
    return length


@MAIN.function
def repeat(x: Any, repeats: Any, /, *, axis: int | None = None) -> Any:
    """Repeat each element in its place."""
    if axis is None:
        x, axis = x.reshape(-1), 0
    axis = normalize_axis_index(axis, x.ndim)
    if isinstance(repeats, int):
        counts = tuple(+repeats if at == axis else 1 for at in range(x.ndim))
        return _repeated(x, x.shape, counts, whole=False)
    repeats = as_array(repeats)
    if kind_of(repeats.dtype) not in "biu" and repeats.size:
        raise InvalidType(f"repeats must be integers, not {repeats.dtype}.")
    if not any(may_equal(repeats.shape, each) for each in ((), (x.shape[axis],), (1,))):
        raise InvalidValue(f"repeats has the shape {repeats.shape}, for {x.shape[axis]} elements.")
    if not _is_traced(repeats) and repeats.size == 1:
        return repeat(x, int(repeats.item()), axis=axis)
    repeats = np.broadcast_to(repeats.astype(INT64), x.shape[axis])
    total = counted_length(repeats.sum(), repeats, "An element cannot be repeated {} times.")
    beside: Any = x if isinstance(x, Symbol) else repeats
    places = beside.__array_namespace__().arange(total, device=beside.device)
    return xp.take(x, xp.searchsorted(repeats.cumsum(), places, "right"), axis=axis)
