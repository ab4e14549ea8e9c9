"""Op types that read an image between its pixels, at places that are data."""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from opyard._array.array import Array
from opyard._array.symbol import xp
from opyard._core.dtypes import FLOAT32, INT64, result_type
from opyard._core.errors import InvalidValue
from opyard._core.spec import Shape, Spec
from opyard_service.ir.inspection import as_length
from opyard_service.onnx.table.common import adapts, along, on_axis
from opyard_service.ops.common import cast, in_wide_floats
from opyard_service.ops.padding import mirrored
from opyard_service.ops.resizing import LINEAR, Filter, cubic
from opyard_service.ops.windows import spatial_shape, windows_over
from opyard_service.registry.signatures import Ints

_FILTERS = {
    "nearest": None,
    "linear": LINEAR,
    "bilinear": LINEAR,
    "cubic": cubic(-0.75),
    "bicubic": cubic(-0.75),
}
_FARTHEST = 2.0**60
"""A place within this fits an int64, and so do those around it."""


class _Tap(NamedTuple):
    """For each place that is sampled, one of the pixels around it along one axis."""

    index: Any
    weight: Any


def _taps(places: Any, by: Filter | None) -> Iterator[_Tap]:
    """With no filter, the nearest pixel has all the weight."""
    places = xp.clip(places, -_FARTHEST, _FARTHEST)
    if by is None:
        yield _Tap(cast(xp.round(places), INT64), xp.ones((), "bool"))
        return
    below = xp.floor(places)
    for offset in range(1 - by.radius, 1 + by.radius):
        yield _Tap(cast(below, INT64) + offset, by.weight(abs(places - below - offset)))


def _confined(tap: _Tap, length: int, padding_mode: str, align_corners: int) -> _Tap:
    """The tap that stands for one which may lie outside its axis."""
    if padding_mode == "reflection":
        period, offset = (2 * length - 2, 0) if align_corners else (2 * length, 1)
        return _Tap(xp.maximum(mirrored(tap.index, period, offset), 0), tap.weight)
    index = xp.clip(tap.index, 0, length - 1)
    return _Tap(index, tap.weight * (index == tap.index) if padding_mode == "zeros" else tap.weight)


@adapts(
    "GridSample",
    when=f"mode in {tuple(_FILTERS)} and padding_mode in ('zeros', 'border', 'reflection')",
)
def grid_sample(
    x: Array,
    grid: Array,
    *,
    mode: str = "linear",
    padding_mode: str = "zeros",
    align_corners: int = 0,
) -> Any:
    """The last axis of `grid` has a coordinate from -1 to 1 for each axis, the last one's first."""
    lengths = spatial_shape(Spec(x.shape, x.dtype))
    if (grid.ndim, grid.shape[:1], grid.shape[-1:]) != (x.ndim, x.shape[:1], (len(lengths),)):
        raise InvalidValue(f"A grid of shape {grid.shape} does not fit an X of shape {x.shape}.")
    points = cast(grid, result_type(grid.dtype, FLOAT32))
    points = points.reshape(x.shape[0], 1, math.prod(grid.shape[1:-1]), len(lengths))
    by_axis = []
    for axis, length in enumerate(lengths):
        doubled = points[..., -1 - axis] + 1
        places = doubled / 2 * (length - 1) if align_corners else (doubled * length - 1) / 2
        taps = _taps(places, _FILTERS[mode])
        by_axis.append([_confined(tap, length, padding_mode, align_corners) for tap in taps])

    total = _interpolated(x.reshape(*x.shape[:2], math.prod(lengths)), lengths, by_axis)
    return cast(total, x.dtype).reshape(*x.shape[:2], *grid.shape[1:-1])


def _interpolated(pixels: Any, lengths: Shape, by_axis: Sequence[Sequence[_Tap]]) -> Any:
    """The last axis of `pixels` is an image of these lengths."""
    terms = []
    for corner in itertools.product(*by_axis):
        index, weight = corner[0]
        for tap, length in zip(corner[1:], lengths[1:], strict=True):
            index, weight = index * length + tap.index, weight * tap.weight
        terms.append(_weighted(xp.take_along_axis(pixels, index, axis=-1), weight))
    return functools.reduce(xp.add, terms)


def _weighted(pixels: Any, weight: Any) -> Any:
    """A pixel of no weight is not seen, even if it is infinite."""
    return xp.where(weight == 0, xp.zeros((), pixels.dtype), pixels) * weight


@adapts("DeformConv", to="matmul", when="group > 0 and offset_group > 0")
@in_wide_floats
def deformable_conv(
    x: Array,
    w: Array,
    offset: Array,
    b: Array | None = None,
    mask: Array | None = None,
    *,
    dilations: Ints = (1,),
    group: int = 1,
    kernel_shape: Ints | None = None,
    offset_group: int = 1,
    pads: Ints = (0,),
    strides: Ints = (1,),
) -> Any:
    """A convolution that moves each element of each window by its own offset."""
    lengths, (batch, channels, *_) = spatial_shape(Spec(x.shape, x.dtype)), x.shape
    if w.ndim != x.ndim or channels != w.shape[1] * group or channels % offset_group:
        raise InvalidValue(f"The shapes {x.shape} of X and {w.shape} of W do not fit its groups.")
    sizes, rank = w.shape[2:], len(lengths)
    windows = windows_over(lengths, sizes, strides, pads, dilations)
    counts, taps = tuple(each.count for each in windows), math.prod(sizes)
    for name, given, rows in (("offset", offset, taps * rank), ("mask", mask, taps)):
        if given is not None and given.shape != (wanted := (batch, offset_group * rows, *counts)):
            raise InvalidValue(f"{name} must have the shape {wanted}, not {given.shape}.")

    moves = offset.reshape(batch, offset_group, *sizes, rank, *counts)
    sampled = (batch, offset_group, 1, taps * math.prod(counts))
    by_axis = []
    for axis, each in enumerate(windows):
        starts = on_axis(xp.arange(each.count) * each.stride - each.before, axis, rank)
        inside = on_axis(xp.arange(each.size) * each.dilation, axis, 2 * rank)
        places = cast(starts + inside, x.dtype) + along(moves, 2 + rank, axis)
        around = _taps(places.reshape(sampled), LINEAR)
        by_axis.append([_confined(tap, each.length, "zeros", 0) for tap in around])
    pixels = x.reshape(batch, offset_group, channels // offset_group, math.prod(lengths))
    columns = _interpolated(pixels, lengths, by_axis)
    columns = columns if mask is None else columns * mask.reshape(sampled)
    columns = columns.reshape(batch, group, w.shape[1] * taps, math.prod(counts))
    y = (w.reshape(group, -1, w.shape[1] * taps) @ columns).reshape(batch, w.shape[0], *counts)
    return y if b is None else y + on_axis(b, 1, y.ndim)


@adapts(
    "RoiAlign",
    when="sampling_ratio >= 0 and output_height > 0 and output_width > 0 "
    "and mode in ('avg', 'max') "
    "and coordinate_transformation_mode in ('half_pixel', 'output_half_pixel')",
)
@in_wide_floats
def roi_align(
    x: Array,
    rois: Array,
    batch_indices: Array,
    *,
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
    coordinate_transformation_mode: str = "half_pixel",
    opset: int,
) -> Any:
    """With no `sampling_ratio`, a bin has a sample for each pixel. All bins then take as many as
    the largest, and leave out those that are not their own.

    "max" takes the largest weighted corner of any sample, as the standard does.
    """
    if x.ndim != 4 or batch_indices.ndim != 1 or rois.shape != (*batch_indices.shape, 4):
        raise InvalidValue(
            "X, rois and batch_indices have the shapes [batch, channels, height, width], [n, 4] "
            f"and [n], not {x.shape}, {rois.shape} and {batch_indices.shape}."
        )
    batch, channels, height, width = x.shape
    is_centred = opset >= 16 and coordinate_transformation_mode == "half_pixel"
    boxes = rois * spatial_scale - 0.5 * is_centred

    if not rois.size:
        return xp.zeros((0, channels, output_height, output_width), x.dtype)

    def taps(start: Any, end: Any, bins: int, length: int) -> tuple[list[_Tap], Any]:
        """Of the shape [boxes, bins, samples], and which of the samples count."""
        extent = end - start if is_centred else xp.maximum(end - start, 1)
        start, size = start[:, None, None], extent[:, None, None] / bins
        count = xp.full_like(size, sampling_ratio) if sampling_ratio else xp.ceil(size)
        most = sampling_ratio or as_length(xp.maximum(xp.max(cast(count, INT64)), 2), "RoiAlign")
        samples = xp.arange(most, dtype=x.dtype)
        steps = xp.arange(bins, dtype=x.dtype)[:, None] + (samples + 0.5) / xp.maximum(count, 1)
        places, is_own = start + steps * size, samples < count
        is_near = (places >= -1) & (places <= length) & is_own
        around = _taps(xp.clip(places, 0, length - 1), LINEAR)
        return [_Tap(xp.clip(at, 0, length - 1), weight * is_near) for at, weight in around], is_own

    rows, own_rows = taps(boxes[:, 1], boxes[:, 3], output_height, height)
    columns, own_columns = taps(boxes[:, 0], boxes[:, 2], output_width, width)
    pixels = x.transpose(0, 2, 3, 1).reshape(batch * height * width, channels)
    first_rows = xp.take(xp.arange(batch) * height, batch_indices)[:, None, None]
    terms = []
    for row, column in itertools.product(rows, columns):
        index = ((first_rows + row.index) * width)[..., None, None] + column.index[:, None, None]
        weight = row.weight[..., None, None] * column.weight[:, None, None]
        terms.append(_weighted(xp.take(pixels, index, axis=0), weight[..., None]))
    is_own = (own_rows[..., None, None] & own_columns[:, None, None])[..., None]
    count = cast(xp.sum(is_own, axis=(2, 4)), x.dtype)
    if mode == "avg":
        pooled = xp.sum(functools.reduce(xp.add, terms), axis=(2, 4)) / xp.maximum(count, 1)
    else:
        largest = xp.where(is_own, functools.reduce(xp.maximum, terms), -math.inf)
        pooled = xp.where(count > 0, xp.max(largest, axis=(2, 4)), 0)
    return pooled.transpose(0, 3, 1, 2)
