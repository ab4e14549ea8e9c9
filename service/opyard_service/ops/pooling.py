"""Pools, which fold their windows one axis at a time."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from opyard._array.array import Array
from opyard._array.symbol import xp
from opyard._core.dtypes import FLOATS, INTEGERS, DType, kind_of
from opyard._core.spec import Shape, Spec
from opyard_service.ir.rules import AxisRule, all_but
from opyard_service.ops.common import BUILTINS, common_float, in_wide_floats, positions
from opyard_service.ops.gathers import numbered
from opyard_service.ops.windows import Window, spatial_shape, windows_over
from opyard_service.registry.op import Call, Sample, sample
from opyard_service.registry.signatures import Dims

MAX_UNROLLED = 8
"""The longest window whose elements get a node each."""


def along(axis: int, x: Array, table: Any) -> Any:
    """`table`, made to broadcast with `x` so that its first axis lies along `axis`."""
    return table.reshape(table.shape[0], *[1] * (x.ndim - 1 - axis), *table.shape[1:])


def taken_rows(x: Array, axis: int, places: Any) -> Any:
    """Row `i` of `places` is taken from `axis`, and lies at `i` along a new last axis."""
    return np.moveaxis(xp.take(x, places, axis=axis), axis + 1, -1)


def window_starts(window: Window) -> Any:
    """Where each window begins in the axis. The padding before it has negative places."""
    return positions(window.count) * window.stride - window.before


def inner_taps(window: Window, *, with_padding: bool = False) -> tuple[Any, Any]:
    """For each window, the range of its elements that lie in the axis: the starts and the stops."""
    bounds = -window.before * with_padding, window.length + window.after * with_padding
    starts = window_starts(window)
    first, stop = ((-((starts - at) // window.dilation)).clip(0, window.size) for at in bounds)
    return first, stop


def _folded_along(axis: int, x: Any, window: Window, pairwise: Callable[[Any, Any], Any]) -> Any:
    """Of an axis that has its padding. A long window is a window over the folds of short runs, so
    time and memory grow only with the logarithm of its size."""
    outer = [slice(None)] * axis
    runs = window.size // MAX_UNROLLED if window.size > MAX_UNROLLED else 0
    parts = [x[(*outer, window.tap(at))] for at in range(runs * MAX_UNROLLED, window.size)]
    if runs:
        gap = MAX_UNROLLED * window.dilation
        step = math.gcd(window.stride, gap)
        run = Window(x.shape[axis], MAX_UNROLLED, step, window.dilation)
        for each in (run, Window(run.count, runs, window.stride // step, gap // step)):
            x = _folded_along(axis, x, each, pairwise)
        parts.append(x[(*outer, slice(window.count))])
    return functools.reduce(pairwise, parts)


def _folded(
    x: Array,
    windows: Sequence[Window],
    first_axis: int,
    pairwise: Callable[[Any, Any], Any],
    fill: Any,
) -> Any:
    widths = [(0, 0)] * x.ndim
    for axis, window in enumerate(windows, first_axis):
        widths[axis] = (window.before, max(window.reach - window.before - window.length, 0))
    if any(map(any, widths)):
        x = xp.pad(x, [width for pair in widths for width in pair], constant_values=fill)
    for axis, window in enumerate(windows, first_axis):
        x = _folded_along(axis, x, window, pairwise)
    return x


def window_sums(x: Array, windows: Sequence[Window], first_axis: int = 2) -> Any:
    """Of floats, over the axes from `first_axis` on, padded with zeros."""
    return _folded(x, windows, first_axis, xp.add, 0.0)


def _windows(
    shape: Shape, kernel_size: Dims, stride: Dims | None, padding: Dims, dilation: Dims, ceil: bool
) -> tuple[Window, ...]:
    stride = kernel_size if stride is None else stride
    return windows_over(shape, kernel_size, stride, padding, dilation, ceil_mode=ceil)


def _pooled(x: Spec, *geometry: Any) -> Spec:
    counts = (window.count for window in _windows(spatial_shape(x), *geometry))
    return Spec((*x.shape[:2], *counts), x.dtype)


def _batch_and_channels(call: Call, *, linear: bool) -> AxisRule:
    return AxisRule((all_but(call[0], *range(2, call[0].ndim)),), linear=((0,),) * linear)


def _samples(dtype: DType) -> Iterator[Sample]:
    yield sample(Spec((2, 3, 19), dtype), 3, stride=2, padding=1)
    image = Spec((2, 3, 8, 21), dtype)
    yield sample(image, (3, 9), (2, 4), padding=(1, 0, 0, 3), dilation=(1, 2), ceil_mode=True)
    yield sample(Spec((2, 2, 4, 5, 6), dtype), 2)
    yield sample(Spec((0, 3, 4), dtype), 2)


@BUILTINS.op(
    dtypes=INTEGERS + FLOATS,
    axis_rule=functools.partial(_batch_and_channels, linear=False),
    sample_rule=_samples,
)
def max_pool(
    x: Spec,
    kernel_size: Dims,
    stride: Dims | None = None,
    padding: Dims = (0,),
    dilation: Dims = (1,),
    ceil_mode: bool = False,
) -> Spec:
    """The largest element of each window of `x`, which is [batch, channels, 1 to 3 more axes].

    `stride` is `kernel_size` by default. `padding` may list all the befores and then all the
    afters. NaN wins, and the padding is the lowest value of the dtype.
    """
    return _pooled(x, kernel_size, stride, padding, dilation, ceil_mode)


@BUILTINS.expander(max_pool)
def max_pool_by_axes(
    x: Array,
    *,
    kernel_size: Dims,
    stride: Dims | None,
    padding: Dims,
    dilation: Dims,
    ceil_mode: bool,
) -> Any:
    windows = _windows(x.shape[2:], kernel_size, stride, padding, dilation, ceil_mode)
    lowest = -np.inf if kind_of(x.dtype) == "f" else np.iinfo(x.dtype).min
    return _folded(x, windows, 2, xp.maximum, lowest)


def at_maxima(x: Any, numbers: Any, windows: Sequence[Window]) -> Any:
    """The element of `numbers` that lies where each window of `x` first has its maximum."""
    for axis, window in reversed(list(enumerate(windows, 2))):
        is_plain = (
            window.size <= MAX_UNROLLED and not window.before and window.reach <= window.length
        )
        x, numbers = (_by_slices if is_plain else _by_rows)(x, numbers, axis, window)
    return numbers


def _by_slices(x: Any, numbers: Any, axis: int, window: Window) -> list[Any]:
    """For short windows that meet no padding. This fuses, and is several times as fast."""
    keys = ((*[slice(None)] * axis, window.tap(at)) for at in range(window.size))
    best, *later = ([x[key], numbers[key]] for key in keys)
    for tap in later:
        stays = (tap[0] <= best[0]) | xp.isnan(best[0])
        best = [xp.where(stays, *pair) for pair in zip(best, tap, strict=True)]
    return best


def _by_rows(x: Any, numbers: Any, axis: int, window: Window) -> list[Any]:
    # A tap in the padding reads the window's nearest element again, so it never wins.
    first, stop = inner_taps(window)
    taps = xp.minimum(xp.maximum(xp.arange(window.size), first[:, None]), stop[:, None] - 1)
    places = xp.clip(taps * window.dilation + window_starts(window)[:, None], 0, window.length - 1)
    rows = [taken_rows(each, axis, places) for each in (x, numbers)]
    best = xp.argmax(rows[0], axis=-1, keepdims=True)
    return [xp.take_along_axis(each, best, axis=-1)[..., 0] for each in rows]


@max_pool.gradient
def max_pool_gradient(g: Array, out: Array, x: Array, *, ceil_mode: bool, **geometry: Any) -> Any:
    """It goes to the first of a window's largest elements."""
    if not x.size:
        return None
    windows = _windows(x.shape[2:], **geometry, ceil=ceil_mode)
    places = at_maxima(x, numbered((1, 1, *x.shape[2:])), windows)
    g = xp.where(out == -np.inf, 0, g)  # a window may hold nothing but padding
    rows = [each.reshape(*x.shape[:2], math.prod(g.shape[2:])) for each in (g, places)]
    return xp.sum_by_index(*rows, (*x.shape[:2], math.prod(x.shape[2:]))).reshape(x.shape)


@BUILTINS.op(
    dtypes=FLOATS,
    promote=common_float,
    axis_rule=functools.partial(_batch_and_channels, linear=True),
)
def avg_pool(
    x: Spec,
    kernel_size: Dims,
    stride: Dims | None = None,
    padding: Dims = (0,),
    dilation: Dims = (1,),
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Spec:
    """The mean of each window, which slides as that of `max_pool` does.

    The padding counts as zeros if `count_include_pad`. What `ceil_mode` adds to it never counts.
    """
    return _pooled(x, kernel_size, stride, padding, dilation, ceil_mode)


@BUILTINS.expander(avg_pool)
@in_wide_floats
def avg_pool_by_axes(
    x: Array,
    *,
    kernel_size: Dims,
    stride: Dims | None,
    padding: Dims,
    dilation: Dims,
    ceil_mode: bool,
    count_include_pad: bool,
) -> Any:
    windows = _windows(x.shape[2:], kernel_size, stride, padding, dilation, ceil_mode)
    ranges = (inner_taps(window, with_padding=count_include_pad) for window in windows)
    counts = [
        along(axis, x, (stop - first).astype(x.dtype))
        for axis, (first, stop) in enumerate(ranges, 2)
    ]
    return window_sums(x, windows) / functools.reduce(xp.multiply, counts)


@avg_pool.samples
def avg_pool_samples(dtype: DType) -> Iterator[Sample]:
    yield from _samples(dtype)
    yield sample(Spec((2, 3, 19), dtype), 3, stride=2, padding=1, count_include_pad=False)
