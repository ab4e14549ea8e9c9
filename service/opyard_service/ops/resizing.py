"""Resampling, one axis at a time, by tables of indices and weights."""

import functools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from opyard._array.array import Array
from opyard._array.symbol import xp
from opyard._core.dtypes import FLOAT64, INT64, REALS, DType, widened
from opyard._core.errors import InvalidValue
from opyard._core.lengths import is_symbolic
from opyard._core.spec import Spec
from opyard_service.ir.rules import AxisRule, all_but
from opyard_service.ops.common import BUILTINS, cast, common_float, one_of, positions
from opyard_service.ops.pooling import MAX_UNROLLED, along, taken_rows
from opyard_service.registry.op import Call, Sample, sample
from opyard_service.registry.signatures import Dims


class Filter(NamedTuple):
    radius: int
    weight: Callable[[Any], Any]
    """Of an element, by its distance. It is zero from the radius on."""


LINEAR = Filter(1, lambda distance: np.maximum(1 - distance, 0))


def cubic(a: float) -> Filter:
    """Keys's filter, whose slope at distance 1 is `a`."""

    def weight(distance: Any) -> Any:
        d = np.minimum(distance, 2)
        return (d - 1) * np.where(d < 1, (a + 2) * d * d - d - 1, a * (d - 2) * (d - 2))

    return Filter(2, weight)


def nearest(x: Array, axis: int, whole_places: Any) -> Any:
    return xp.take(x, whole_places.clip(0, x.shape[axis] - 1).astype(INT64), axis=axis)


def interpolated(
    x: Array, axis: int, places: Any, by: Filter, *, stretch: float = 1, repeats_edges: bool = True
) -> Any:
    """`x` at fractional `places` along `axis`, seen through a filter made `stretch` times as wide.

    Past the ends it sees the edges again, or else nothing.
    """
    reach = math.ceil(by.radius * stretch)
    seen = np.floor(places)[:, None] + (positions(2 * reach) + (1 - reach))
    inside = seen.clip(0, x.shape[axis] - 1)
    weights = by.weight(abs(seen - places[:, None]) / stretch)
    if not repeats_edges:
        weights = weights * (seen == inside)
    weights = (weights / weights.sum(axis=1, keepdims=True)).astype(x.dtype)
    indices = inside.astype(INT64)
    if 2 * reach > MAX_UNROLLED:
        return xp.sum(taken_rows(x, axis, indices) * along(axis, x, weights), axis=-1)
    terms = (
        xp.take(x, column, axis=axis) * along(axis, x, weight)
        for column, weight in zip(indices.T, weights.T, strict=True)
    )
    return functools.reduce(xp.add, terms)


# Each divides last, so that a place which is a whole number or a half comes out as one.
PLACES: dict[str, Callable[[Any, float, float], Any]] = {
    "half_pixel": lambda at, old, new: (at + 0.5) * old / new - 0.5,
    "align_corners": lambda at, old, new: at.astype(FLOAT64) * (old - 1) / max(new - 1, 1),
    "asymmetric": lambda at, old, new: at.astype(FLOAT64) * old / new,
}
"""By convention, where the elements of a resized axis lie in the old one."""


def _floats_unless_nearest(call: Call) -> list[DType | None]:
    return [call[0].dtype] if call.attrs["mode"] == "nearest" else common_float(call)


@BUILTINS.op(dtypes=REALS, promote=_floats_unless_nearest)
def resize(
    x: Spec,
    size: Dims,
    mode: str = "nearest",
    coordinates: str = "half_pixel",
    antialias: bool = False,
) -> Spec:
    """Resample the last axes of `x` to the lengths `size`, as PyTorch's interpolate does.

    `mode` is "nearest", "linear" or "cubic". `coordinates` says what stays in place: the outer
    edges ("half_pixel"), the centres of the end elements ("align_corners"), or the first element,
    with "nearest" rounding down ("asymmetric"). `antialias` filters as Pillow does. With
    "align_corners" it keeps the corners aligned, as in ONNX, where PyTorch lets them drift.
    """
    one_of("mode", mode, ("nearest", "linear", "cubic"))
    one_of("coordinates", coordinates, PLACES)
    if antialias and mode == "nearest":
        raise InvalidValue("antialias needs the mode 'linear' or 'cubic'.")
    if len(size) > x.ndim:
        raise InvalidValue(f"size has {len(size)} lengths, and x has only {x.ndim} axes.")
    result = Spec((*x.shape[: x.ndim - len(size)], *size), x.dtype)
    if result.size and not x.size:
        raise InvalidValue("An axis of length zero has nothing to resample.")
    return result


@BUILTINS.expander(resize)
def resize_by_axes(x: Array, *, size: Dims, mode: str, coordinates: str, antialias: bool) -> Any:
    first, dtype = x.ndim - len(size), x.dtype
    if not math.prod(shape := (*x.shape[:first], *size)):
        return xp.zeros(shape, dtype)
    changed = [axis for axis in range(first, x.ndim) if shape[axis] != x.shape[axis]]
    for axis in resizing_order(changed, x.shape, shape):
        old, new = x.shape[axis], shape[axis]
        at = xp.arange(new) if is_symbolic(old) else positions(new)
        places = PLACES[coordinates](at, old, new)
        if mode == "nearest":
            x = nearest(x, axis, np.floor(places + 0.5 * (coordinates != "asymmetric")))
        else:
            by = LINEAR if mode == "linear" else cubic(-0.5 if antialias else -0.75)
            wide, stretch = cast(x, widened(dtype)), max(old / new, 1) if antialias else 1
            x = interpolated(wide, axis, places, by, stretch=stretch, repeats_edges=not antialias)
    return cast(x, dtype)


def resizing_order(axes: Iterable[int], old: Dims, new: Dims) -> list[int]:
    """Those that shrink come first, so that nothing between is larger than both ends. Reading along
    the last axis is slowest, so that is done when there is least."""
    return sorted(axes, key=lambda axis: (False, axis) if new[axis] < old[axis] else (True, -axis))


@resize.axes
def resize_axes(call: Call) -> AxisRule:
    resized = range(-len(call.attrs["size"]), 0)
    return AxisRule((all_but(call[0], *resized),), linear=((0,),))


@resize.samples
def resize_samples(dtype: DType) -> Iterator[Sample]:
    x = Spec((2, 3, 5, 21), dtype)
    yield sample(x, 34, "linear")
    yield sample(x, (8, 6))
    yield sample(x, (8, 6), coordinates="asymmetric")
    yield sample(x, (9, 21), "cubic", "align_corners")
    yield sample(x, 4, "cubic", antialias=True)
    yield sample(x, (0, 2))
