"""Sorting, searching, and the largest few. NaN sorts last, and equal elements keep their order."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from opyard._array.array import Array
from opyard._array.symbol import xp
from opyard._dtypes import INT64, REALS, DType, widened
from opyard._errors import InvalidValue
from opyard._spec import Spec
from opyard_service.ops.common import BUILTINS, common_dtype, other_axes
from opyard_service.registry.call import Call
from opyard_service.registry.op import Sample, sample
from opyard_service.registry.rules import MIXED, AxisRule, all_but
from opyard_service.registry.signatures import Axis


def _sort_samples(dtype: DType) -> Iterator[Sample]:
    yield sample(Spec((5, 67), dtype))
    yield sample(Spec((67, 5), dtype), axis=0, descending=True)
    yield sample(Spec((3, 0), dtype))


def _order(xp: Any, x: Any, axis: int, descending: bool) -> Any:
    x = x.astype(widened(x.dtype), copy=False)
    if not descending:
        return xp.argsort(x, axis=axis, stable=True)
    # Sorting the reversed row and reversing the result keeps equal elements in order.
    backwards = xp.argsort(xp.flip(x, axis), axis=axis, stable=True)
    return x.shape[axis] - 1 - xp.flip(backwards, axis)


@BUILTINS.op(axis_rule=other_axes, sample_rule=_sort_samples)
def sort(x: Spec, axis: Axis = -1, descending: bool = False, stable: bool = True) -> Spec:
    """Sort along `axis`. NaN is the largest value."""
    normalize_axis_index(axis, x.ndim)
    return Spec.of(x)


@sort.reference
def sort_reference(xp: Any, x: Any, *, out: Any, axis: int, descending: bool, stable: bool) -> None:
    ascending = xp.sort(x.astype(widened(x.dtype), copy=False), axis=axis)
    out[...] = xp.flip(ascending, axis) if descending else ascending


@sort.gradient
def sort_gradient(g: Array, out: Array, x: Array, *, axis: int, **order: Any) -> Any:
    return xp.scatter_along_axis(xp.zeros_like(x), xp.argsort(x, axis, **order), g, axis)


@BUILTINS.op(axis_rule=other_axes, sample_rule=_sort_samples)
def argsort(x: Spec, axis: Axis = -1, descending: bool = False, stable: bool = True) -> Spec:
    """The indices that would sort `x` along `axis`. Equal elements always keep their order."""
    normalize_axis_index(axis, x.ndim)
    return Spec(x.shape, INT64)


@argsort.reference
def argsort_reference(
    xp: Any, x: Any, *, out: Any, axis: int, descending: bool, stable: bool
) -> None:
    out[...] = _order(xp, x, axis, descending)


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
    rows = xp.moveaxis(x, axis, -1).astype(widened(x.dtype), copy=False)
    # Find the k-th value, and sort only what reaches it. Sorting whole rows costs far more.
    place = rows.shape[-1] - k if largest else k - 1
    bar = xp.partition(rows, place, axis=-1)[..., place, None]
    is_nan, bar_is_nan = rows != rows, bar != bar
    beats = (
        (rows > bar) | (is_nan & ~bar_is_nan) if largest else (rows < bar) | (~is_nan & bar_is_nan)
    )
    ties = (rows == bar) | (is_nan & bar_is_nan)
    chosen = beats | (ties & (xp.cumsum(ties, axis=-1) <= k - beats.sum(axis=-1, keepdims=True)))
    positions = xp.nonzero(chosen)[-1].reshape(values.shape)
    order = _order(xp, xp.take_along_axis(rows, positions, -1), -1, descending=largest)
    indices[...] = xp.take_along_axis(positions, order, -1)
    values[...] = xp.take_along_axis(rows, indices, -1)


@topk.gradient
def topk_gradient(g: list[Array], out: list[Array], x: Array, *, axis: int, **_: Any) -> Any:
    return xp.scatter_along_axis(xp.zeros_like(x), out[1], g[0], axis)


@topk.samples
def topk_samples(dtype: DType) -> Iterator[Sample]:
    yield sample(Spec((5, 67), dtype), 9)
    yield sample(Spec((67, 5), dtype), 60, axis=0, largest=False)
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


@searchsorted.axes
def searchsorted_axes(call: Call) -> AxisRule:
    return AxisRule(((MIXED,), all_but(call[1])))


@searchsorted.samples
def searchsorted_samples(dtype: DType) -> Iterator[Sample]:
    edges = np.array([0, 1, 1, 3, 7, 100]).astype(dtype)
    yield sample(edges, Spec((5, 67), dtype))
    yield sample(edges, Spec((67,), dtype), side="right")
    yield sample(edges[:0], Spec((), dtype))
