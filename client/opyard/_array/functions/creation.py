"""NumPy's functions that make an array from others, or like another."""

import functools
import math
from typing import Any

import numpy as np

from opyard._array.functions.table import FUNCTIONS, checked_order, implements, one_of
from opyard._array.keys import range_beside
from opyard._array.namespace import creation, dtypes
from opyard._array.operands import (
    as_arrays,
    as_length,
    as_operand,
    cast,
    inexact_dtype,
    is_ours,
    memory_order,
    require,
)
from opyard._array.symbol import as_variable, is_number, shape_of, xp
from opyard._core.dtypes import FLOAT64, as_dtype, kind_of
from opyard._core.errors import InvalidValue
from opyard._core.lengths import is_supposed, most

_MADE_THERE = {np.zeros: 1, np.ones: 1, np.empty: 1, np.full: 2, np.arange: 3, np.eye: 2}
"""With how many positional parameters each shares with its namesake in the namespace."""
_CONVERSIONS = {
    np.array,
    np.asarray,
    np.asanyarray,
    np.ascontiguousarray,
    np.asfortranarray,
    np.require,
}
TAKING_LIKE = frozenset(
    {*_MADE_THERE, *_CONVERSIONS, np.identity, np.tri, np.fromfunction, np.fromiter}
    | {np.frombuffer, np.fromfile, np.fromstring, np.loadtxt, np.genfromtxt}
)


@implements(np.full_like)
def _full_like(
    a: Any,
    fill_value: Any,
    dtype: Any = None,
    *,
    order: str = "K",
    shape: Any = None,
    device: str | None = None,
) -> Any:
    checked_order(order)
    return creation.full_beside(a, shape, fill_value, dtype, device)


def _filled_like(
    fill: int,
    a: Any,
    dtype: Any = None,
    *,
    order: str = "K",
    shape: Any = None,
    device: str | None = None,
) -> Any:
    return _full_like(a, fill, dtype, order=order, shape=shape, device=device)


@implements(np.copy)
def _copy(a: Any, *, order: str = "K") -> Any:
    checked_order(order)
    return as_variable(xp.copy(a))


@implements(np.meshgrid)
def _meshgrid(*xi: Any, copy: bool = True, sparse: bool = False, indexing: str = "xy") -> Any:
    axes = list(range(len(xi)))
    if one_of("indexing", indexing, ["xy", "ij"]) == "xy":
        axes[:2] = axes[1::-1]
    lines = [_as_line(x, axis, len(xi)) for x, axis in zip(as_arrays(*xi), axes, strict=True)]
    grids = lines if sparse else np.broadcast_arrays(*lines)
    return tuple(each.copy() for each in grids) if copy else grids


def _as_line(x: Any, axis: int, ndim: int) -> Any:
    return x.reshape([x.size if at == axis else 1 for at in range(ndim)])


@implements(np.ix_)
def _ix(*args: Any) -> Any:
    vectors = as_arrays(*args)
    if any(x.ndim != 1 for x in vectors):
        raise InvalidValue("ix_ takes vectors.")
    indices = [np.flatnonzero(x) if x.dtype == bool else x for x in vectors]
    return tuple(_as_line(x, axis, len(args)) for axis, x in enumerate(indices))


def _ends(*given: Any) -> list[Any]:
    """In the float dtype that they promote to."""
    ends = [x if is_number(x) else as_operand(x) for x in given]
    dtype = inexact_dtype(dtypes.result_type(*ends))
    return [cast(each, dtype) for each in as_arrays(*ends)]


def _finished(points: Any, dtype: Any, axis: int) -> Any:
    points = points if dtype is None else cast(points, dtype)
    return np.moveaxis(points, 0, axis) if axis else points


@implements(np.linspace)
def _linspace(
    start: Any,
    stop: Any,
    num: Any = 50,
    endpoint: bool = True,
    retstep: bool = False,
    dtype: Any = None,
    axis: int = 0,
    *,
    device: str | None = None,
) -> Any:
    if not is_supposed(num := as_length(num)) and num < 0:
        raise InvalidValue(f"num must not be negative, and is {num}.")
    start, stop = _ends(start, stop)
    steps = most(num - bool(endpoint), 1)
    step = (stop - start) / steps
    counts = range_beside(start, num)[(..., *[None] * step.ndim)]
    points = cast(counts, step.dtype) * step + start
    if endpoint:
        points = xp.where(counts == steps, stop, points)
    if dtype is not None and kind_of(as_dtype(dtype)) in "iu":
        points = xp.floor(points)
    points = _finished(points, dtype, axis)
    return (points, step if num > endpoint else math.nan) if retstep else points


@implements(np.logspace)
def _logspace(
    start: Any,
    stop: Any,
    num: Any = 50,
    endpoint: bool = True,
    base: Any = 10.0,
    dtype: Any = None,
    axis: int = 0,
) -> Any:
    base = base if is_number(base) else as_operand(base)
    powers = np.linspace(start, stop, num, endpoint)
    powers = powers[(slice(None), *[None] * (len(shape_of(base)) + 1 - powers.ndim))]
    return _finished(base**powers, dtype, axis)


@implements(np.geomspace)
def _geomspace(
    start: Any, stop: Any, num: Any = 50, endpoint: bool = True, dtype: Any = None, axis: int = 0
) -> Any:
    start, stop = as_arrays(start, stop)
    require((start != 0) & (stop != 0), InvalidValue("A geometric sequence cannot include zero."))
    wide = dtypes.result_type(start, stop, FLOAT64 if dtype is None else dtype, FLOAT64)
    sign = np.sign(start := cast(start, wide))
    start, stop = start / sign, stop / sign
    points = 10.0 ** np.linspace(np.log10(start), np.log10(stop), num, endpoint)
    counts = range_beside(start, points.shape[0])[(..., *[None] * (points.ndim - 1))]
    points = xp.where(counts == points.shape[0] - bool(endpoint), stop, points)
    return _finished(xp.where(counts == 0, start, points) * sign, dtype, axis)


def made_like(like: Any, function: Any, args: Any, kwargs: Any) -> Any:
    """For `like=`. The server makes what it can, and NumPy the rest, which is then uploaded."""
    namespace, name = like.__array_namespace__(), function.__name__
    if function in _CONVERSIONS and args and is_ours(x := args[0]):
        ghost = np.empty((2,) * x.ndim, x.dtype).transpose(np.argsort(memory_order(x)))
        found = function(ghost, *args[1:], **kwargs)
        copy = x if np.shares_memory(found, ghost) else x.astype(found.dtype, _order_of(found))
        return copy[(None,) * (found.ndim - x.ndim)] if found.ndim > x.ndim else copy
    if 0 < len(args) <= _MADE_THERE.get(function, 0) and kwargs.keys() <= {"dtype"}:
        return getattr(namespace, name)(*args, **kwargs, device=like.device)
    return namespace.asarray(function(*args, **kwargs), device=like.device)


def _order_of(array: Any) -> str:
    return "C" if array.flags.c_contiguous else "F" if array.flags.f_contiguous else "K"


FUNCTIONS.update(
    {
        np.zeros_like: functools.partial(_filled_like, 0),
        np.empty_like: functools.partial(_filled_like, 0),
        np.ones_like: functools.partial(_filled_like, 1),
        np.tril: lambda m, k=0: creation.tril(m, k=k),
        np.triu: lambda m, k=0: creation.triu(m, k=k),
    }
)
