"""NumPy's functions that reshape, split and rearrange."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from opyard._array.functions.table import FUNCTIONS, checked_order, implements
from opyard._array.keys import range_beside
from opyard._array.layouts import Layout
from opyard._array.lenses import RAVEL
from opyard._array.namespace import manipulation
from opyard._array.operands import as_operand, is_empty, memory_order
from opyard._array.symbol import following, ghost_of, with_lens, xp
from opyard._core.errors import InvalidAxis, InvalidValue
from opyard._core.lengths import is_supposed, least


def _in_order(a: Any, order: Any, taken: str) -> Any:
    """A view whose C order is this order of `a`."""
    if (order := checked_order(order, taken)) == "A":
        order = "F" if ghost_of(a).flags.fnc else "C"
    return a if order == "C" else xp.permute_dims(a, memory_order(a) if order == "K" else None)


@implements(np.reshape)
def _reshape(a: Any, /, shape: Any, order: Any = "C", *, copy: bool | None = None) -> Any:
    if (ordered := _in_order(a, order or "C", "CFA")) is a:
        return manipulation.reshape(a, shape, copy=copy)
    backwards = shape[::-1] if isinstance(shape, tuple | list) else np.ravel(shape)[::-1]
    return xp.permute_dims(manipulation.reshape(ordered, backwards, copy=copy))


@implements(np.ravel)
def _ravel(a: Any, order: Any = "C") -> Any:
    return with_lens(xp.reshape(_in_order(a, order or "C", "CFAK"), -1), RAVEL)


def flatten(a: Any, order: Any = "C") -> Any:
    return xp.reshape(xp.copy(_in_order(a, order or "C", "CFAK")), -1)


@implements(np.resize)
def _resize(a: Any, new_shape: Any) -> Any:
    if is_empty(a.size):
        return np.zeros_like(a, shape=new_shape)
    size = math.prod(shape := manipulation.shape_from(new_shape))
    return xp.take(a, range_beside(a, size) % a.size).reshape(shape)


@implements(np.rollaxis)
def _rollaxis(a: Any, axis: int, start: int = 0) -> Any:
    axis, start = normalize_axis_index(axis, a.ndim), start + a.ndim * (start < 0)
    if not 0 <= start <= a.ndim:
        raise InvalidAxis(f"start is out of bounds for an array of {a.ndim} axes.")
    return manipulation.moveaxis(a, axis, start - (axis < start))


@implements(np.rot90)
def _rot90(m: Any, k: int = 1, axes: Any = (0, 1)) -> Any:
    if len(axes := normalize_axis_tuple(axes, m.ndim)) != 2:
        raise InvalidValue(f"A rotation is in the plane of two axes, not {len(axes)}.")
    flipped = manipulation.flip(m, axis=[(), axes[1], axes, axes[0]][k % 4])
    return _swapaxes(flipped, *axes) if k % 2 else flipped


@implements(np.lib.stride_tricks.sliding_window_view)
def _sliding_window_view(
    x: Any, window_shape: Any, axis: Any = None, *, writeable: bool = False
) -> Any:
    sizes = manipulation.shape_from(window_shape)
    axes = normalize_axis_tuple(range(x.ndim) if axis is None else axis, x.ndim, None, True)
    if len(sizes) != len(axes):
        raise InvalidValue(f"window_shape has {len(sizes)} lengths, for {len(axes)} axes.")
    windows = following("a sliding window", _windows, x, tuple(zip(axes, sizes, strict=True)))
    # A window has the stride of its axis. They overlap, so that no reshape merges the two.
    rank = [memory_order(x).index(at) for at in (*range(x.ndim), *axes)]
    order = tuple(np.argsort(rank, kind="stable").tolist())
    windows._layout = Layout(order, order[-1:] if order == tuple(range(len(order))) else ())
    return windows


def _windows(x: Any, windows: Sequence[tuple[int, int]]) -> Any:
    for axis, size in windows:
        if not is_supposed(length := x.shape[axis]) and length < size:
            raise InvalidValue(f"A window of {size} does not fit in an axis of {length}.")
        places = range_beside(x, length - size + 1)[:, None] + range_beside(x, size)
        x = np.moveaxis(xp.take(x, places, axis=axis), axis + 1, -1)
    return x if windows else xp.copy(x)


@implements(np.swapaxes)
def _swapaxes(a: Any, axis1: int, axis2: int) -> Any:
    if {axis1, axis2} == {-1, -2}:
        return xp.matrix_transpose(a)
    axes = list(range(a.ndim))
    first, second = normalize_axis_index(axis1, a.ndim), normalize_axis_index(axis2, a.ndim)
    axes[first], axes[second] = second, first
    return xp.permute_dims(a, axes)


def at_least(ndim: int, a: Any) -> Any:
    """With new axes in front."""
    a = as_operand(a)
    return a if a.ndim >= ndim else a.reshape((1,) * (ndim - a.ndim) + a.shape)


def at_least_3d(a: Any) -> Any:
    return a if (a := as_operand(a)).ndim >= 3 else at_least(2, a)[..., None]


def _for_each(function: Callable[[Any], Any], *arys: Any) -> Any:
    return function(arys[0]) if len(arys) == 1 else tuple(map(function, arys))


@implements(np.hsplit)
def _hsplit(ary: Any, indices_or_sections: Any) -> Any:
    return np.split(ary, indices_or_sections, int(ary.ndim > 1))


@implements(np.vsplit)
def _vsplit(ary: Any, indices_or_sections: Any) -> Any:
    if ary.ndim < 2:
        raise InvalidValue(f"vsplit needs two axes or more, not the shape {ary.shape}.")
    return np.split(ary, indices_or_sections)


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
    row = np.pad(v, (max(k, 0), max(-k, 0)))
    diagonal = v.__array_namespace__().eye(row.shape[0], k=k, dtype=bool, device=v.device)
    return xp.where(diagonal, row, False)


FUNCTIONS.update(
    {
        np.transpose: lambda a, axes=None: xp.permute_dims(a, axes),
        np.matrix_transpose: lambda x: xp.matrix_transpose(x),
        np.broadcast_to: lambda array, shape: xp.broadcast_to(array, shape),
        np.expand_dims: lambda a, axis: xp.expand_dims(a, axis),
        np.squeeze: lambda a, axis=None: xp.squeeze(a, axis),
        np.atleast_1d: functools.partial(_for_each, functools.partial(at_least, 1)),
        np.atleast_2d: functools.partial(_for_each, functools.partial(at_least, 2)),
        np.atleast_3d: functools.partial(_for_each, at_least_3d),
        np.flipud: lambda m: manipulation.flip(m, axis=0),
        np.fliplr: lambda m: manipulation.flip(m, axis=1),
        np.diagflat: lambda v, k=0: _diag(v.ravel(), k),
        np.dsplit: lambda ary, indices_or_sections: np.split(ary, indices_or_sections, 2),
        np.moveaxis: lambda a, source, destination: manipulation.moveaxis(a, source, destination),
        np.flip: lambda m, axis=None: manipulation.flip(m, axis=axis),
        np.roll: lambda a, shift, axis=None: manipulation.roll(a, shift, axis=axis),
        np.tile: lambda A, reps: manipulation.tile(A, manipulation.flattened(reps)),
        np.repeat: lambda a, repeats, axis=None: manipulation.repeat(a, repeats, axis=axis),
        np.broadcast_arrays: manipulation.broadcast_arrays,
        np.unstack: manipulation.unstack,
        np.split: lambda ary, indices_or_sections, axis=0: list(
            xp.split(ary, indices_or_sections, axis=axis)
        ),
    }
)
