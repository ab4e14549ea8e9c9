"""`np.indices`, and NumPy's objects that make an array of an index: mgrid, ogrid, r_ and c_."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from opyard._array.number import type_of
from opyard._array.symbol import as_variable, is_number, xp
from opyard._core.errors import InvalidType
from opyard._core.lengths import most
from opyard._tracing.substitutes.creation import arange, count_of
from opyard._tracing.substitutes.table import SUBSTITUTES, Function, substitutes
from opyard._tracing.substitutes.values import (
    as_length,
    as_number,
    as_shape,
    new_array,
    sample_of,
)


def _grid(lines: Sequence[Any], *, sparse: bool) -> Any:
    """Each vector along its own axis."""
    axes = range(len(lines))
    spread = [
        x[tuple(slice(None) if at == own else None for at in axes)] for own, x in enumerate(lines)
    ]
    if sparse:
        return tuple(as_variable(xp.copy(each)) for each in spread)
    shape = [each.shape[0] for each in lines]
    return as_variable(xp.stack([xp.broadcast_to(each, shape) for each in spread]))


@substitutes(np.indices)
def _indices(_: Function, dimensions: Any, dtype: Any = int, sparse: bool = False) -> Any:
    lines = [xp.astype(xp.arange(as_length(n)), np.dtype(dtype)) for n in as_shape(dimensions)]
    return _grid(lines, sparse=sparse)


@substitutes(np.fromfunction)
def _fromfunction(
    _: Function, function: Function, shape: Any, *, dtype: Any = float, **kwargs: Any
) -> Any:
    return function(*SUBSTITUTES[id(np.indices)](shape, dtype), **kwargs)


def _bounds(part: slice) -> tuple[Any, Any, Any]:
    return 0 if part.start is None else part.start, part.stop, 1 if part.step is None else part.step


def _point_count(step: Any) -> Any:
    """What an imaginary step stands for. None for a real one."""
    is_imaginary = type_of(step) is complex or isinstance(step, np.complexfloating)
    return as_length(math.trunc(abs(as_number(step)))) if is_imaginary else None


def _line(part: slice, dtype: Any) -> Any:
    start, stop, step = _bounds(part)
    if (count := _point_count(step)) is None:
        count = count_of(start, stop, step)
    else:
        step = (stop - start) / most(count - 1, 1)
    return xp.astype(xp.astype(xp.arange(count), dtype) * step + start, dtype)


@substitutes(type(np.mgrid).__getitem__)
def _mesh(_: Function, grid: Any, key: Any) -> Any:
    parts = [key] if isinstance(key, slice) else key
    samples = (sample_of(bound) for each in parts for bound in _bounds(each))
    dtype = np.result_type(0, *(abs(x) if np.iscomplexobj(x) else x for x in samples))
    if not isinstance(key, slice):
        return _grid([_line(each, dtype) for each in parts], sparse=grid.sparse)
    if _point_count(key.step) is None:
        return arange(np.arange, *_bounds(key))
    return as_variable(_line(key, dtype))


def _range(part: slice) -> Any:
    start, stop, step = _bounds(part)
    if (count := _point_count(step)) is None:
        return SUBSTITUTES[id(np.arange)](start, stop, step)
    return SUBSTITUTES[id(np.linspace)](start, stop, count)


@substitutes(type(np.r_).__getitem__)
def _joined(_: Function, joiner: Any, key: Any) -> Any:
    items = list(key) if isinstance(key, tuple) else [key]
    settings = [joiner.axis, joiner.ndmin, joiner.trans1d]
    if isinstance(items[0], str):
        if items[0] in ("r", "c"):
            raise InvalidType("A traced array cannot be an np.matrix. Reshape it instead.")
        given = list(map(int, items.pop(0).split(",")))
        settings[: len(given)] = given
    axis, ndmin, first = settings
    arrays = [new_array(_range(x) if isinstance(x, slice) else x) for x in items]
    kinds = (sample_of(x) if is_number(x) else y.dtype for x, y in zip(items, arrays, strict=True))
    dtype = np.result_type(*kinds)
    parts = [_raised(each, ndmin, first).astype(dtype) for each in arrays]
    return as_variable(xp.concat(parts, axis=axis))


def _raised(x: Any, ndmin: int, first: int) -> Any:
    """With at least `ndmin` axes. Its own then start at `first`."""
    if (added := ndmin - x.ndim) <= 0:
        return x
    before = first + added + 1 if first < 0 else first
    return x[(*[None] * before, ..., *[None] * (added - before))]
