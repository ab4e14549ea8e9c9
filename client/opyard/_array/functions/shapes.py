"""NumPy's functions that reshape, join, split and rearrange."""

import functools
import math
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from opyard._array.functions.table import FUNCTIONS, checked_order, implements
from opyard._array.keys import range_beside
from opyard._array.lenses import RAVEL
from opyard._array.namespace import manipulation
from opyard._array.symbol import Symbol, as_array, following, is_view, lineage, with_lens, xp
from opyard._core.dtypes import NDArray
from opyard._core.errors import InvalidType, InvalidValue
from opyard._core.lengths import hint, least


@implements(np.reshape)
def _reshape(a: Any, /, shape: Any, order: str = "C", *, copy: bool | None = None) -> Any:
    if checked_order(order, "reshape", "CF") == "C":
        return manipulation.reshape(a, shape, copy=copy)
    backwards = shape[::-1] if isinstance(shape, tuple | list) else np.ravel(shape)[::-1]
    return xp.permute_dims(manipulation.reshape(xp.permute_dims(a), backwards, copy=copy))


@implements(np.ravel)
def _ravel(a: Any, order: str = "C") -> Any:
    ordered = a if checked_order(order, "ravel", "CF") == "C" else xp.permute_dims(a)
    return with_lens(xp.reshape(ordered, -1), RAVEL)


@implements(np.swapaxes)
def _swapaxes(a: Any, axis1: int, axis2: int) -> Any:
    if {axis1, axis2} == {-1, -2}:
        return xp.matrix_transpose(a)
    axes = list(range(a.ndim))
    first, second = normalize_axis_index(axis1, a.ndim), normalize_axis_index(axis2, a.ndim)
    axes[first], axes[second] = second, first
    return xp.permute_dims(a, axes)


def _at_least(ndim: int, a: Any) -> Any:
    a = as_array(a)
    return a if a.ndim >= ndim else a.reshape((1,) * (ndim - a.ndim) + a.shape)


@implements(np.hstack)
def _hstack(tup: Any) -> Any:
    arrays = [_at_least(1, each) for each in tup]
    return xp.concat(arrays, axis=0 if arrays[0].ndim == 1 else 1)


@implements(np.column_stack)
def _column_stack(tup: Any) -> Any:
    arrays = map(as_array, tup)
    return xp.concat([a.reshape(-1, 1) if a.ndim < 2 else a for a in arrays], axis=1)


def _pad_widths(given: Any, ndim: int) -> NDArray:
    """A pair for each axis. They are held as objects, since some may be symbolic."""
    places = np.broadcast_to(hint(given), (ndim, 2))
    flat = manipulation.flattened(given)
    if places.dtype.kind not in "iu" or any(each < 0 for each in flat):
        raise InvalidValue(f"pad_width takes integers that are not negative, not {given!r}.")
    widths = np.fromiter(flat, object).reshape(np.shape(hint(given)))
    return np.broadcast_to(widths, (ndim, 2))


@implements(np.pad)
def _pad(array: Any, pad_width: Any, mode: str = "constant", *, constant_values: Any = 0) -> Any:
    if mode not in ("constant", "edge", "reflect", "symmetric", "wrap"):
        raise InvalidType(f"numpy.pad(mode={mode!r}) is not supported on an opyard.Array.")
    widths = _pad_widths(pad_width, array.ndim)
    if np.isscalar(constant_values) or mode != "constant":
        fill = np.asarray(constant_values).astype(array.dtype).item() if mode == "constant" else 0
        return xp.pad(array, widths.ravel().tolist(), mode, fill)
    # The op takes one number, known when it is planned.
    fills = np.broadcast_to(as_array(constant_values), (array.ndim, 2))
    array = xp.copy(array)
    for axis in (at for at, pair in enumerate(widths) if any(pair)):
        first, last = (
            np.full_like(array, fill, shape=(*array.shape[:axis], n, *array.shape[axis + 1 :]))
            for n, fill in zip(widths[axis], fills[axis], strict=True)
        )
        array = xp.concat([first, array, last], axis=axis)
    return array


@implements(np.array_split)
def _array_split(ary: Any, indices_or_sections: Any, axis: int = 0) -> Any:
    cuts = indices_or_sections
    if not isinstance(cuts, tuple | list) and np.ndim(cuts) == 0:
        if (count := int(cuts)) < 1:
            raise InvalidValue(f"An array splits into at least one part, not {count}.")
        each, longer = divmod(ary.shape[axis], count)
        cuts = [at * each + least(at, longer) for at in range(1, count)]
    return list(xp.split(ary, cuts, axis=axis))


@implements(np.diagonal)
def _diagonal(a: Any, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Any:
    a = manipulation.moveaxis(a, (axis1, axis2), (-2, -1))[..., max(-offset, 0) :, max(offset, 0) :]
    return following("a diagonal", _main_diagonal, a)


def _main_diagonal(a: Any) -> Any:
    count = least(*np.shape(a)[-2:])
    positions = np.arange(count) if type(count) is int else range_beside(a, count)
    return a[..., positions, positions]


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
    diagonal = v.__array_namespace__().eye(row.shape[0], k=k, dtype=bool, device=v.device)
    return xp.where(diagonal, row, False)


def _size(a: Any, axis: Any = None) -> int:
    axes = normalize_axis_tuple(range(a.ndim) if axis is None else axis, a.ndim)
    return math.prod(a.shape[at] for at in axes)


@implements(np.may_share_memory)
def _may_share_memory(a: Any, b: Any, /) -> bool:
    if not (isinstance(a, Symbol) and isinstance(b, Symbol)):
        return False
    first, second = (lineage(x)[0] if is_view(x, exactly=True) else x for x in (a, b))
    return first is second


FUNCTIONS.update(
    {
        np.shape: lambda a: a.shape,
        np.ndim: lambda a: a.ndim,
        np.size: _size,
        np.transpose: lambda a, axes=None: xp.permute_dims(a, axes),
        np.matrix_transpose: lambda x: xp.matrix_transpose(x),
        np.broadcast_to: lambda array, shape: xp.broadcast_to(array, shape),
        np.expand_dims: lambda a, axis: xp.expand_dims(a, axis),
        np.squeeze: lambda a, axis=None: xp.squeeze(a, axis),
        np.atleast_1d: functools.partial(_at_least, 1),
        np.atleast_2d: functools.partial(_at_least, 2),
        np.moveaxis: lambda a, source, destination: manipulation.moveaxis(a, source, destination),
        np.flip: lambda m, axis=None: manipulation.flip(m, axis=axis),
        np.roll: lambda a, shift, axis=None: manipulation.roll(a, shift, axis=axis),
        np.tile: lambda A, reps: manipulation.tile(A, manipulation.flattened(reps)),
        np.repeat: lambda a, repeats, axis=None: manipulation.repeat(a, repeats, axis=axis),
        np.broadcast_arrays: manipulation.broadcast_arrays,
        np.concatenate: lambda arrays, /, axis=0: manipulation.concat(arrays, axis=axis),
        np.stack: lambda arrays, axis=0: manipulation.stack(arrays, axis=axis),
        np.unstack: manipulation.unstack,
        np.append: lambda arr, values, axis=None: manipulation.concat([arr, values], axis=axis),
        np.vstack: lambda tup: xp.concat([_at_least(2, each) for each in tup]),
        np.split: lambda ary, indices_or_sections, axis=0: list(
            xp.split(ary, indices_or_sections, axis=axis)
        ),
    }
)
