"""Sorting, searching, and the largest few. NaN sorts last, and equal elements keep their order."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from opyard._array.array import Array
from opyard._array.symbol import xp
from opyard._core.dtypes import INT64, REALS, DType, widened
from opyard._core.errors import InvalidValue
from opyard._core.spec import Spec
from opyard_service.ir.rules import MIXED, AxisRule, all_but
from opyard_service.ops.common import BUILTINS, common_dtype, other_axes, widened_bytes
from opyard_service.ops.scans import running_count
from opyard_service.ops.sorting import order_bytes, sort_in_place, stable_order
from opyard_service.registry.op import Call, Layout, Sample, sample
from opyard_service.registry.signatures import Axis

_SEARCHED_AT_ONCE = 2**16


def _sort_samples(dtype: DType) -> Iterator[Sample]:
    yield sample(Spec((5, 67), dtype))
    yield sample(Spec((67, 5), dtype), axis=0, descending=True)
    yield sample(Spec((3, 0), dtype))


def _checked_axis(x: Spec, axis: int, kth: int | None) -> None:
    length = x.shape[normalize_axis_index(axis, x.ndim)]
    if kth is not None and not -length <= kth < length:
        raise InvalidValue(f"kth={kth} is out of bounds for an axis of length {length}.")


@BUILTINS.op(axis_rule=other_axes, sample_rule=_sort_samples)
def sort(
    x: Spec, axis: Axis = -1, descending: bool = False, stable: bool = True, kth: int | None = None
) -> Spec:
    """Sort along `axis`. NaN is the largest value.

    With `kth` it may stop at a partition: that position holds what it would in a sorted row, and
    the elements on each side of it are in any order.
    """
    _checked_axis(x, axis, kth)
    return Spec.of(x)


@sort.reference
def sort_reference(
    xp: Any, x: Any, *, out: Any, axis: int, descending: bool, stable: bool, kth: int | None
) -> None:
    ascending = xp.flip(out, axis) if descending else out
    if xp is np and widened(x.dtype) == x.dtype:
        ascending[...] = x
        if kth is None or descending:
            sort_in_place(ascending, axis)
        else:
            ascending.partition(kth, axis)
    else:
        ascending[...] = xp.sort(x.astype(widened(x.dtype), copy=False), axis=axis)


def _buffered_row(call: Call) -> int:
    """NumPy sorts a row that is strided or reversed in a buffer of so many elements."""
    x, axis = call[0], int(call.attrs["axis"])
    is_dense = math.prod(x.shape[axis:][1:]) == 1 and not call.attrs["descending"]
    return 0 if is_dense else x.shape[axis]


@sort.workspace
def sort_workspace(call: Call, _: Layout) -> int:
    return 2 * widened_bytes(call[0]) + widened(call[0].dtype).itemsize * _buffered_row(call)


@sort.gradient
def sort_gradient(
    g: Array, out: Array, x: Array, *, axis: int, kth: int | None, **order: Any
) -> Any:
    if kth is not None:
        g = xp.take_along_axis(g, xp.argsort(out, axis, **order), axis)
    return xp.scatter_along_axis(xp.zeros_like(x), xp.argsort(x, axis, **order), g, axis)


@BUILTINS.op(axis_rule=other_axes, sample_rule=_sort_samples)
def argsort(
    x: Spec, axis: Axis = -1, descending: bool = False, stable: bool = True, kth: int | None = None
) -> Spec:
    """The indices that would sort `x` along `axis`. Equal elements always keep their order.

    With `kth` it may stop at a partition, as `sort` does, and then they may not.
    """
    _checked_axis(x, axis, kth)
    return Spec(x.shape, INT64)


@argsort.reference
def argsort_reference(
    xp: Any, x: Any, *, out: Any, axis: int, descending: bool, stable: bool, kth: int | None
) -> None:
    if xp is np and kth is not None and not descending:
        out[...] = np.argpartition(x.astype(widened(x.dtype), copy=False), kth, axis)
    else:
        stable_order(xp, x, out, axis, descending=descending)


@argsort.workspace
def argsort_workspace(call: Call, _: Layout) -> int:
    x = call[0]
    length = x.shape[int(call.attrs["axis"])]
    return order_bytes(x, length) + (8 + widened(x.dtype).itemsize) * _buffered_row(call)


@BUILTINS.op(outputs=("values", "indices"), dtypes=REALS, axis_rule=other_axes)
def topk(x: Spec, k: int, axis: Axis = -1, largest: bool = True) -> tuple[Spec, Spec]:
    """The `k` largest or smallest elements along `axis`, sorted, and their indices.

    NaN is the largest value, and a tie goes to the lower index.
    """
    axis = normalize_axis_index(axis, x.ndim)
    if not 0 <= k <= x.shape[axis]:
        raise InvalidValue(f"k is {k}, but the axis has {x.shape[axis]} elements.")
    shape = (*x.shape[:axis], k, *x.shape[axis + 1 :])
    return Spec(shape, x.dtype), Spec(shape, INT64)


@topk.reference
def topk_reference(xp: Any, x: Any, *, out: Any, k: int, axis: int, largest: bool) -> None:
    values, indices = (xp.moveaxis(each, axis, -1) for each in out)
    if not values.size:
        return
    rows = xp.moveaxis(x, axis, -1)
    # NumPy goes a block at a time, in which the best so far compete again.
    step = _block_length(k) if xp is np else rows.shape[-1]
    positions = _leading(xp, rows[..., :step], k, largest)
    for start in range(step, rows.shape[-1], step):
        best = xp.take_along_axis(rows, positions, -1)
        block = xp.concatenate([best, rows[..., start : start + step]], -1)
        found = _leading(xp, block, k, largest)
        earlier = xp.take_along_axis(positions, xp.minimum(found, k - 1), -1)
        positions = xp.where(found < k, earlier, found + (start - k))
    order = xp.empty(positions.shape, INT64)
    stable_order(xp, xp.take_along_axis(rows, positions, -1), order, -1, descending=largest)
    indices[...] = xp.take_along_axis(positions, order, -1)
    values[...] = xp.take_along_axis(rows, indices, -1)


def _block_length(k: int) -> int:
    return max(_SEARCHED_AT_ONCE, 2 * k)


def _leading(xp: Any, rows: Any, k: int, largest: bool) -> Any:
    """The positions of each row's top `k`, ascending. Finding the k-th value, and taking what
    reaches it, costs far less than a sort."""
    rows = xp.ascontiguousarray(rows, widened(rows.dtype))
    place = rows.shape[-1] - k if largest else k - 1
    bar = xp.partition(rows, place, axis=-1)[..., place, None]
    chosen = ~(rows < bar if largest else rows > bar)
    if int(xp.count_nonzero(chosen)) > k * bar.size:
        chosen = _without_surplus(xp, rows, bar, k, largest)
    places = xp.flatnonzero(chosen).reshape(-1, k)
    starts = xp.arange(0, rows.size, rows.shape[-1])
    return (places - starts[:, None]).reshape(*rows.shape[:-1], k)


def _without_surplus(xp: Any, rows: Any, bar: Any, k: int, largest: bool) -> Any:
    """Those that beat the k-th value, and the first of those that tie with it."""
    is_nan, bar_is_nan = rows != rows, bar != bar
    beats = (
        (rows > bar) | (is_nan & ~bar_is_nan) if largest else (rows < bar) | (~is_nan & bar_is_nan)
    )
    ties = (rows == bar) | (is_nan & bar_is_nan)
    return beats | (ties & (running_count(xp, ties) <= k - beats.sum(axis=-1, keepdims=True)))


@topk.workspace
def topk_workspace(call: Call, _: Layout) -> int:
    x, k = call[0], int(call.attrs["k"])
    length = x.shape[int(call.attrs["axis"])]
    searched = x.size // max(length, 1) * min(length, k + _block_length(k))
    return (24 + 2 * widened(x.dtype).itemsize) * searched + (72 + 8 * x.ndim) * call.out.size


@topk.gradient
def topk_gradient(g: list[Array], out: list[Array], x: Array, *, axis: int, **_: Any) -> Any:
    return xp.scatter_along_axis(xp.zeros_like(x), out[1], g[0], axis)


@topk.samples
def topk_samples(dtype: DType) -> Iterator[Sample]:
    yield sample(Spec((5, 67), dtype), 9)
    yield sample(Spec((67, 5), dtype), 60, axis=0, largest=False)
    yield sample(Spec((67, 5), dtype), 2, axis=0)
    yield sample(Spec((5, 3), dtype), 3)
    yield sample(Spec((5, 3), dtype), 0)


@BUILTINS.op(promote=common_dtype, dtypes=REALS)
def searchsorted(x1: Spec, x2: Spec, side: str = "left") -> Spec:
    """Where each of `x2` would go in the sorted vector `x1`: "left" or "right" of its equals."""
    if x1.ndim != 1 or side not in ("left", "right"):
        raise InvalidValue("x1 must have one axis, and side must be 'left' or 'right'.")
    return Spec(x2.shape, INT64)


@searchsorted.reference
def searchsorted_reference(xp: Any, x1: Any, x2: Any, *, out: Any, side: str) -> None:
    out[...] = xp.searchsorted(*(x.astype(widened(x.dtype), copy=False) for x in (x1, x2)), side)


@searchsorted.workspace
def searchsorted_workspace(call: Call, _: Layout) -> int:
    return widened_bytes(*call.given) + call.out.nbytes


@searchsorted.axes
def searchsorted_axes(call: Call) -> AxisRule:
    return AxisRule(((MIXED,), all_but(call[1])))


@searchsorted.samples
def searchsorted_samples(dtype: DType) -> Iterator[Sample]:
    edges = np.array([0, 1, 1, 3, 7, 100]).astype(dtype)
    yield sample(edges, Spec((5, 67), dtype))
    yield sample(edges, Spec((67,), dtype), side="right")
    yield sample(edges[:0], Spec((), dtype))
