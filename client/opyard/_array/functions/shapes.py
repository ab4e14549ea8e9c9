"""NumPy's functions that reshape, join, split and rearrange."""

import functools
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from opyard._array.functions.table import FUNCTIONS, implements, only_defaults
from opyard._array.symbol import as_array, xp
from opyard._dtypes import kind_of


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


@implements(np.tril)
def _tril(m: Any, k: int = 0) -> Any:
    return xp.where(np.tri(m.shape[-2], m.shape[-1], k=k, dtype=bool), m, np.zeros((), m.dtype))


@implements(np.triu)
def _triu(m: Any, k: int = 0) -> Any:
    return xp.where(np.tri(m.shape[-2], m.shape[-1], k=k - 1, dtype=bool), np.zeros((), m.dtype), m)


FUNCTIONS.update(
    {
        np.shape: lambda a: a.shape,
        np.ndim: lambda a: a.ndim,
        np.size: lambda a, axis=None: a.size if axis is None else a.shape[axis],
        np.ravel: lambda a: xp.reshape(a, -1),
        np.transpose: lambda a, axes=None: xp.permute_dims(a, axes),
        np.matrix_transpose: lambda x: xp.matrix_transpose(x),
        np.broadcast_to: lambda array, shape: xp.broadcast_to(array, shape),
        np.expand_dims: lambda a, axis: xp.expand_dims(a, axis),
        np.squeeze: lambda a, axis=None: xp.squeeze(a, axis),
        np.atleast_1d: functools.partial(_at_least, 1),
        np.atleast_2d: functools.partial(_at_least, 2),
        np.stack: lambda arrays, axis=0: xp.stack(list(arrays), axis=axis),
        np.vstack: lambda tup: xp.concat([_at_least(2, each) for each in tup]),
        np.split: lambda ary, indices_or_sections, axis=0: list(
            xp.split(ary, indices_or_sections, axis=axis)
        ),
    }
)
