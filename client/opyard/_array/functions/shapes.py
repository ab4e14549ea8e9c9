"""NumPy's functions that reshape, join, split and rearrange."""

import functools
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from opyard._array.functions.table import FUNCTIONS, implements, only_defaults
from opyard._array.lenses import RAVEL
from opyard._array.symbol import as_array, detached, with_lens, xp
from opyard._dtypes import kind_of
from opyard._errors import InvalidType, InvalidValue


@implements(np.reshape)
def _reshape(a: Any, /, shape: Any, order: str = "C") -> Any:
    only_defaults("reshape", order=(order, "C"))
    return xp.reshape(a, shape)


@implements(np.swapaxes)
def _swapaxes(a: Any, axis1: int, axis2: int) -> Any:
    if {axis1, axis2} == {-1, -2}:
        return xp.matrix_transpose(a)
    axes = list(range(a.ndim))
    first, second = normalize_axis_index(axis1, a.ndim), normalize_axis_index(axis2, a.ndim)
    axes[first], axes[second] = second, first
    return xp.permute_dims(a, axes)


@implements(np.moveaxis)
def _moveaxis(a: Any, source: Any, destination: Any) -> Any:
    sources, places = (normalize_axis_tuple(axes, a.ndim) for axes in (source, destination))
    moved = dict(zip(places, sources, strict=True))
    others = (axis for axis in range(a.ndim) if axis not in sources)
    return xp.permute_dims(a, [moved[at] if at in moved else next(others) for at in range(a.ndim)])


@implements(np.flip)
def _flip(m: Any, axis: Any = None) -> Any:
    axes = range(m.ndim) if axis is None else normalize_axis_tuple(axis, m.ndim)
    return m[tuple(slice(None, None, -1 if each in axes else 1) for each in range(m.ndim))]


def _at_least(ndim: int, a: Any) -> Any:
    a = as_array(a)
    return a if a.ndim >= ndim else a.reshape((1,) * (ndim - a.ndim) + a.shape)


@implements(np.concatenate)
def _concatenate(arrays: Any, /, axis: int | None = 0) -> Any:
    if axis is None:
        return xp.concat([np.ravel(each) for each in arrays])
    return xp.concat(list(arrays), axis=axis)


@implements(np.hstack)
def _hstack(tup: Any) -> Any:
    arrays = [_at_least(1, each) for each in tup]
    return xp.concat(arrays, axis=0 if arrays[0].ndim == 1 else 1)


@implements(np.column_stack)
def _column_stack(tup: Any) -> Any:
    arrays = map(as_array, tup)
    return xp.concat([a.reshape(-1, 1) if a.ndim < 2 else a for a in arrays], axis=1)


@implements(np.broadcast_arrays)
def _broadcast_arrays(*args: Any) -> Any:
    shape = np.broadcast_shapes(*map(np.shape, args))
    return tuple(np.broadcast_to(each, shape) for each in args)


@implements(np.pad)
def _pad(array: Any, pad_width: Any, mode: str = "constant", *, constant_values: Any = 0) -> Any:
    if mode not in ("constant", "edge", "reflect", "symmetric", "wrap"):
        raise InvalidType(f"numpy.pad(mode={mode!r}) is not supported on an opyard.Array.")
    widths = np.broadcast_to(pad_width, (array.ndim, 2))
    if widths.dtype.kind not in "iu" or (widths < 0).any():
        raise InvalidValue(f"pad_width takes integers that are not negative, not {pad_width!r}.")
    if np.isscalar(constant_values) or mode != "constant":
        fill = np.asarray(constant_values).astype(array.dtype).item() if mode == "constant" else 0
        return xp.pad(array, widths.ravel().tolist(), mode, fill)
    # The op takes one number, known when it is planned.
    fills = np.broadcast_to(as_array(constant_values), (array.ndim, 2))
    array = xp.copy(array)
    for axis in np.flatnonzero(widths.any(axis=1)).tolist():
        first, last = (
            np.full_like(array, fill, shape=(*array.shape[:axis], n, *array.shape[axis + 1 :]))
            for n, fill in zip(widths[axis], fills[axis], strict=True)
        )
        array = xp.concat([first, array, last], axis=axis)
    return array


@implements(np.array_split)
def _array_split(ary: Any, indices_or_sections: Any, axis: int = 0) -> Any:
    cuts = indices_or_sections
    if np.ndim(cuts) == 0:
        pieces = np.array_split(np.empty((ary.shape[axis], 0)), cuts)
        cuts = np.cumsum([len(piece) for piece in pieces])[:-1]
    return list(xp.split(ary, cuts, axis=axis))


@implements(np.tile)
def _tile(A: Any, reps: Any) -> Any:
    counts = np.atleast_1d(reps).tolist()
    a = _at_least(len(counts), A)
    pairs = list(zip([1] * (a.ndim - len(counts)) + counts, a.shape, strict=True))
    spaced = a.reshape([n for _, length in pairs for n in (1, length)])
    tiled = xp.copy(xp.broadcast_to(spaced, [n for pair in pairs for n in pair]))
    return tiled.reshape([count * length for count, length in pairs])


@implements(np.repeat)
def _repeat(a: Any, repeats: Any, axis: int | None = None) -> Any:
    length = a.size if axis is None else a.shape[normalize_axis_index(axis, a.ndim)]
    return xp.take(a, np.repeat(np.arange(length), repeats), axis=axis)


@implements(np.roll)
def _roll(a: Any, shift: Any, axis: Any = None) -> Any:
    if axis is None:
        return _roll(a.ravel(), shift, 0).reshape(a.shape)
    for by, along in np.broadcast(shift, axis):
        length = a.shape[normalize_axis_index(along, a.ndim)]
        a = xp.concat(xp.split(a, [-by % max(length, 1)], axis=along)[::-1], axis=along)
    return a


@implements(np.diff)
def _diff(a: Any, n: int = 1, axis: int = -1) -> Any:
    before = (slice(None),) * normalize_axis_index(axis, a.ndim)
    differ = xp.not_equal if kind_of(a.dtype) == "b" else xp.subtract
    for _ in range(n):
        a = differ(a[(*before, slice(1, None))], a[(*before, slice(-1))])
    return a


@implements(np.diagonal)
def _diagonal(a: Any, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Any:
    a = _moveaxis(a, (axis1, axis2), (-2, -1))[..., max(-offset, 0) :, max(offset, 0) :]
    positions = np.arange(min(a.shape[-2:]))
    return detached(a[..., positions, positions], "a diagonal")


@implements(np.trace)
def _trace(a: Any, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: Any = None) -> Any:
    return xp.sum(_diagonal(a, offset, axis1, axis2), axis=-1, dtype=dtype)


@implements(np.diag)
def _diag(v: Any, k: int = 0) -> Any:
    if v.ndim not in (1, 2):
        raise InvalidValue(f"diag takes a vector or a matrix, not the shape {v.shape}.")
    if v.ndim == 2:
        return _diagonal(v, k)
    row = _pad(v, (max(k, 0), max(-k, 0)))
    return xp.where(np.eye(len(row), k=k, dtype=bool), row, False)


def _lower(m: Any, k: int) -> Any:
    """As in NumPy, a vector stands for each row of a square matrix."""
    rows, columns = (m.shape * 2)[-2:]
    return np.tri(rows, columns, k=k, dtype=bool)


@implements(np.tril)
def _tril(m: Any, k: int = 0) -> Any:
    return xp.where(_lower(m, k), m, np.zeros((), m.dtype))


@implements(np.triu)
def _triu(m: Any, k: int = 0) -> Any:
    return xp.where(_lower(m, k - 1), np.zeros((), m.dtype), m)


FUNCTIONS.update(
    {
        np.shape: lambda a: a.shape,
        np.ndim: lambda a: a.ndim,
        np.size: lambda a, axis=None: a.size if axis is None else a.shape[axis],
        np.ravel: lambda a: with_lens(xp.reshape(a, -1), RAVEL),
        np.transpose: lambda a, axes=None: xp.permute_dims(a, axes),
        np.matrix_transpose: lambda x: xp.matrix_transpose(x),
        np.broadcast_to: lambda array, shape: xp.broadcast_to(array, shape),
        np.expand_dims: lambda a, axis: xp.expand_dims(a, axis),
        np.squeeze: lambda a, axis=None: xp.squeeze(a, axis),
        np.atleast_1d: functools.partial(_at_least, 1),
        np.atleast_2d: functools.partial(_at_least, 2),
        np.stack: lambda arrays, axis=0: xp.stack(list(map(as_array, arrays)), axis=axis),
        np.unstack: lambda x, axis=0: tuple(_moveaxis(x, axis, 0)),
        np.append: lambda arr, values, axis=None: _concatenate([arr, values], axis),
        np.vstack: lambda tup: xp.concat([_at_least(2, each) for each in tup]),
        np.split: lambda ary, indices_or_sections, axis=0: list(
            xp.split(ary, indices_or_sections, axis=axis)
        ),
    }
)
