"""Pools over the axes that follow the batch and the channels."""

import math
from collections.abc import Callable
from typing import Any

from opyard._array.array import Array
from opyard._array.symbol import xp
from opyard._core.errors import InvalidValue
from opyard_service.onnx.table.common import adapts, require_lengths
from opyard_service.onnx.table.windows import AUTO_PADS, padding_for
from opyard_service.ops.common import in_wide_floats
from opyard_service.ops.pooling import at_maxima, window_sums
from opyard_service.ops.windows import padding_per_side, per_axis, windows_over
from opyard_service.registry.signatures import Ints


def _geometry(
    x: Array, kernel_shape: Ints, strides: Ints, dilations: Ints, pads: Ints, auto_pad: str
) -> tuple[Ints, Ints, Ints, Ints]:
    """The size, stride, padding and dilation, in the order in which our pools take them."""
    if x.ndim < 3:
        raise InvalidValue(f"X has the shape [batch, channels, length, ...], not {x.shape}.")
    padding = padding_for(x.shape[2:], kernel_shape, strides, dilations, pads, auto_pad)
    return kernel_shape, strides, padding, dilations


@adapts("MaxPool", to="max_pool", when=AUTO_PADS)
def max_pool(
    x: Array,
    *,
    kernel_shape: Ints,
    strides: Ints = (1,),
    dilations: Ints = (1,),
    pads: Ints = (0,),
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    storage_order: int = 0,
    outputs: int,
) -> Any:
    geometry = _geometry(x, kernel_shape, strides, dilations, pads, auto_pad)
    largest = xp.max_pool(x, *geometry, bool(ceil_mode))
    if outputs == 1:
        return largest
    numbers = xp.arange(x.size).reshape(x.shape)
    if storage_order:
        backwards = (0, 1, *range(x.ndim - 1, 1, -1))
        numbers = numbers.reshape([x.shape[axis] for axis in backwards]).transpose(backwards)
    windows = windows_over(x.shape[2:], *geometry, ceil_mode=bool(ceil_mode))
    return largest, at_maxima(x, numbers, windows)


@adapts("MaxUnpool", to="update_at")
def max_unpool(
    x: Array,
    indices: Array,
    output_shape: Ints | None = None,
    *,
    kernel_shape: Ints,
    strides: Ints = (1,),
    pads: Ints = (0,),
) -> Any:
    rank = x.ndim - 2
    require_lengths(rank, kernel_shape=kernel_shape)
    if indices.shape != x.shape:
        raise InvalidValue(f"I has the shape of X, {x.shape}, not {indices.shape}.")
    steps, sides = per_axis("strides", strides, rank), padding_per_side(pads, rank)
    columns = zip(x.shape[2:], kernel_shape, steps, *sides, strict=True)
    lengths = [(n - 1) * step + size - before - after for n, size, step, before, after in columns]
    return xp.update_at(xp.zeros(output_shape or (*x.shape[:2], *lengths), x.dtype), indices, x)


@adapts("AveragePool", to="avg_pool", when=AUTO_PADS)
def average_pool(
    x: Array,
    *,
    kernel_shape: Ints,
    strides: Ints = (1,),
    dilations: Ints = (1,),
    pads: Ints = (0,),
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
) -> Any:
    """What `ceil_mode` adds to the padding is not counted, as in PyTorch and ONNX Runtime. The
    standard counts it in a dilated pool, which PyTorch does not have, so there it is refused."""
    geometry = _geometry(x, kernel_shape, strides, dilations, pads, auto_pad)
    for w in windows_over(x.shape[2:], *geometry, ceil_mode=bool(ceil_mode)):
        if count_include_pad and w.dilation > 1 and w.reach > w.before + w.length + w.after:
            raise InvalidValue(
                "The standard and ONNX Runtime disagree on count_include_pad for a dilated window "
                "that overhangs its pads. Lengthen the pads in place of ceil_mode."
            )
    return xp.avg_pool(x, *geometry, bool(ceil_mode), bool(count_include_pad))


@in_wide_floats
def _norm(x: Array, p: int, total: Callable[[Array], Any]) -> Any:
    return total(abs(x) ** p) ** (1 / p)


@adapts("LpPool", when=f"{AUTO_PADS} and p > 0")
def lp_pool(
    x: Array,
    *,
    kernel_shape: Ints,
    strides: Ints = (1,),
    dilations: Ints = (1,),
    pads: Ints = (0,),
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    p: int = 2,
) -> Any:
    geometry = _geometry(x, kernel_shape, strides, dilations, pads, auto_pad)
    windows = windows_over(x.shape[2:], *geometry, ceil_mode=bool(ceil_mode))
    return _norm(x, p, lambda powers: window_sums(powers, windows))


def _over_space(reduction: Callable[..., Any], x: Array) -> Any:
    rows = x.reshape(*x.shape[:2], math.prod(x.shape[2:]))
    return reduction(rows, axis=-1).reshape(*x.shape[:2], *[1] * (x.ndim - 2))


@adapts("GlobalAveragePool", to="mean")
def global_average_pool(x: Array) -> Any:
    return _over_space(xp.mean, x)


@adapts("GlobalMaxPool", to="max")
def global_max_pool(x: Array) -> Any:
    return _over_space(xp.max, x)


@adapts("GlobalLpPool", when="p > 0")
def global_lp_pool(x: Array, *, p: int = 2) -> Any:
    return _norm(x, p, lambda powers: _over_space(xp.sum, powers))
