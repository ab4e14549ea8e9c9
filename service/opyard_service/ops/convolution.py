"""Convolutions over one to three spatial axes, with the channels first, as in PyTorch."""

import functools
import itertools
import math
import operator
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from opyard._array.array import Array
from opyard._array.symbol import xp
from opyard._core.dtypes import FLOAT64, FLOATS, INTEGERS, DType, kind_of, widened
from opyard._core.errors import InvalidValue
from opyard._core.spec import Shape, Spec
from opyard_service.ir.rules import MIXED, AxisMapping, AxisRule
from opyard_service.ops.common import BUILTINS, cast, common_dtype, in_wide_floats
from opyard_service.ops.windows import (
    MAX_SPATIAL_AXES,
    Window,
    overlaps,
    padding_per_side,
    per_axis,
    spatial_shape,
    windows_over,
)
from opyard_service.registry.op import Call, Layout, Sample, sample
from opyard_service.registry.signatures import Dims

_MOST_CONVOLUTIONS = 9
"""That one transposed convolution expands into: one large, and the others for its borders."""

of_floats = functools.partial(BUILTINS.op, dtypes=FLOATS, promote=common_dtype)


def windows_of(lengths: Shape, sizes: Shape, attrs: Mapping[str, Any]) -> tuple[Window, ...]:
    return windows_over(lengths, sizes, attrs["stride"], attrs["padding"], attrs["dilation"])


def _only(mapping: AxisMapping, axis: int, spec: Spec | None) -> tuple[AxisMapping, ...]:
    """One axis has a mapping, and the others are mixed."""
    return tuple(mapping if at == axis else MIXED for at in range(spec.ndim if spec else 0))


def _batch_axis(call: Call) -> AxisRule:
    return AxisRule((_only(0, 0, call[0]),), linear=((0,),))


@BUILTINS.op(dtypes=INTEGERS + FLOATS, axis_rule=_batch_axis)
def unfold(
    x: Spec, kernel_size: Dims, dilation: Dims = (1,), padding: Dims = (0,), stride: Dims = (1,)
) -> Spec:
    """Each window of `x` as a column, in the shape [batch, channels * window's size, windows]."""
    windows = windows_over(spatial_shape(x), kernel_size, stride, padding, dilation)
    rows = x.shape[1] * math.prod(w.size for w in windows)
    return Spec((x.shape[0], rows, math.prod(w.count for w in windows)), x.dtype)


@unfold.reference
def unfold_reference(xp: Any, x: Any, *, out: Any, kernel_size: Dims, **attrs: Any) -> None:
    windows = windows_of(x.shape[2:], kernel_size, attrs)
    out[...] = 0
    for part, of_x in overlaps(out, windows):
        part[...] = x[of_x]


@unfold.gradient
def unfold_gradient(g: Array, out: Array, x: Array, **attrs: Any) -> Any:
    return xp.fold(g, x.shape[2:], **attrs)


@unfold.samples
def unfold_samples(dtype: DType) -> Iterator[Sample]:
    yield sample(Spec((2, 3, 6, 7), dtype), (2, 3), padding=(1, 0, 0, 2), stride=(1, 2))
    yield sample(Spec((2, 2, 9), dtype), 3, dilation=2)
    yield sample(Spec((1, 2, 3, 4, 5), dtype), 2, padding=1, stride=2)
    yield sample(Spec((0, 2, 4), dtype), 2)


@BUILTINS.op(dtypes=INTEGERS + FLOATS, axis_rule=_batch_axis)
def fold(
    x: Spec,
    output_size: Dims,
    kernel_size: Dims,
    dilation: Dims = (1,),
    padding: Dims = (0,),
    stride: Dims = (1,),
) -> Spec:
    """Put the columns that `unfold` gives back in their windows, and add where those overlap.

    `output_size` has a length for each spatial axis.
    """
    if x.ndim != 3:
        raise InvalidValue(f"x has the shape [batch, rows, windows], not {x.shape}.")
    if not 1 <= len(output_size) <= MAX_SPATIAL_AXES:
        raise InvalidValue(f"output_size has 1 to {MAX_SPATIAL_AXES} lengths.")
    lengths = per_axis("output_size", output_size, len(output_size), least=0)
    windows = windows_over(lengths, kernel_size, stride, padding, dilation)
    size, count = math.prod(w.size for w in windows), math.prod(w.count for w in windows)
    if x.shape[1] % size or x.shape[2] != count:
        raise InvalidValue(f"x must have a multiple of {size} rows, and {count} columns.")
    return Spec((x.shape[0], x.shape[1] // size, *lengths), x.dtype)


@fold.reference
def fold_reference(
    xp: Any, x: Any, *, out: Any, output_size: Dims, kernel_size: Dims, **attrs: Any
) -> None:
    windows = windows_of(output_size, kernel_size, attrs)
    total = xp.zeros(out.shape, FLOAT64 if kind_of(x.dtype) == "f" else x.dtype)
    for part, of_total in overlaps(x, windows):
        total[of_total] += part.astype(widened(x.dtype), copy=False)
    xp.copyto(out, total, casting="unsafe")


@fold.workspace
def fold_workspace(call: Call, _: Layout) -> int:
    return (max(call.out.dtype.itemsize, 8) + 4) * call.out.size


@fold.gradient
def fold_gradient(g: Array, out: Array, x: Array, *, output_size: Dims, **attrs: Any) -> Any:
    return xp.unfold(g, **attrs)


@fold.samples
def fold_samples(dtype: DType) -> Iterator[Sample]:
    yield sample(Spec((2, 18, 24), dtype), (6, 7), (2, 3), padding=(1, 0, 0, 2), stride=(1, 2))
    yield sample(Spec((2, 6, 5), dtype), 9, 3, dilation=2)
    yield sample(Spec((1, 16, 18), dtype), (3, 4, 5), 2, padding=1, stride=2)
    yield sample(Spec((0, 4, 3), dtype), 4, 2)


def _check_filters(x: Spec, weight: Spec, groups: int) -> None:
    spatial_shape(x)
    if weight.ndim != x.ndim:
        raise InvalidValue(f"weight must have {x.ndim} axes, as x has.")
    if groups < 1 or weight.shape[0] % groups or groups > max(weight.shape[0], 1):
        raise InvalidValue(
            f"groups must divide weight's first length, {weight.shape[0]}, and {groups} does not."
        )


def _check_channels(count: int, **vectors: Spec | None) -> None:
    for name, spec in vectors.items():
        if spec is not None and spec.shape != (count,):
            raise InvalidValue(f"{name} must have the shape {(count,)}, not {spec.shape}.")


def _filter_axes(call: Call, outputs: int) -> AxisRule:
    """`outputs` is the weight's axis of output channels."""
    x, weight, bias = call.inputs
    channels = 1 if call.attrs["groups"] == 1 else MIXED
    mappings = (_only(0, 0, x), _only(channels, outputs, weight), _only(channels, 0, bias))
    return AxisRule(mappings, linear=((0, 2), (1, 2)) if bias else ((0,), (1,)))


def _along_channels(vector: Any, x: Any) -> Any:
    return xp.reshape(vector, (vector.size, *[1] * (x.ndim - 2)))


@of_floats(
    axis_rule=lambda call: _filter_axes(call, 0),
    non_contiguous=True,
    dimensions={
        "k": lambda call: math.prod(call[1].shape[1:]),
        "spacing": lambda call: max(*call.attrs["stride"], *call.attrs["dilation"]),
    },
)
def conv(
    x: Spec,
    weight: Spec,
    bias: Spec | None = None,
    stride: Dims = (1,),
    padding: Dims = (0,),
    dilation: Dims = (1,),
    groups: int = 1,
) -> Spec:
    """Correlate x, [batch, channels, ...], with weight, [outputs, channels / groups, ...].

    `stride` and `dilation` are one integer, or one for each spatial axis. So is `padding`, or it
    lists all the befores and then all the afters. 16-bit floats accumulate in float32.
    """
    _check_filters(x, weight, groups)
    if x.shape[1] != weight.shape[1] * groups:
        raise InvalidValue(
            f"x has {x.shape[1]} channels, and weight takes {weight.shape[1]} in each of "
            f"{groups} groups."
        )
    _check_channels(weight.shape[0], bias=bias)
    windows = windows_over(x.shape[2:], weight.shape[2:], stride, padding, dilation)
    return Spec((x.shape[0], weight.shape[0], *(w.count for w in windows)), x.dtype)


@BUILTINS.expander(conv)
def conv_from_matmul(
    x: Array, weight: Array, bias: Array | None, *, groups: int, **attrs: Any
) -> Any:
    (batch, *_), (outputs, *each), dtype = x.shape, weight.shape, x.dtype
    if bias is not None:
        # The sum is rounded once, with its bias.
        x, weight, bias = (cast(value, widened(dtype)) for value in (x, weight, bias))
    windows = windows_of(x.shape[2:], weight.shape[2:], attrs)
    counts = [w.count for w in windows]
    is_pointwise = all(w.size == w.stride == 1 and w.count == w.length for w in windows)
    columns = x if is_pointwise else xp.unfold(x, weight.shape[2:], **attrs)
    columns = xp.reshape(columns, (batch, groups, math.prod(each), math.prod(counts)))
    filters = xp.reshape(weight, (groups, outputs // groups, math.prod(each)))
    y = xp.reshape(filters @ columns, (batch, outputs, *counts))
    return y if bias is None else cast(y + _along_channels(bias, y), dtype)


@conv.samples
def conv_samples(dtype: DType) -> Iterator[Sample]:
    def of(*shapes: Shape, **attrs: Any) -> Sample:
        return sample(*(Spec(shape, dtype) for shape in shapes), **attrs)

    yield of((2, 3, 9, 11), (7, 3, 3, 3), (7,), padding=1)
    yield of((3, 4, 7, 9), (6, 2, 2, 3), stride=(1, 2), padding=(1, 0, 0, 2), groups=2)
    yield of((2, 5, 6, 7), (5, 1, 3, 3), (5,), padding=1, groups=5)
    yield of((2, 9, 4, 5), (8, 9, 1, 1))
    yield of((2, 3, 41), (4, 3, 5), stride=3, dilation=2)
    yield of((1, 2, 4, 5, 6), (3, 2, 2, 3, 2), padding=(1, 0, 1))
    yield of((0, 3, 4), (2, 3, 2))
    yield of((2, 0, 4), (3, 0, 2), (3,))


def _transposed_windows(
    lengths: Shape, sizes: Shape, stride: Dims, padding: Dims, extra: Dims, dilation: Dims
) -> Iterator[tuple[Window, int]]:
    """For each axis, the windows over the part of the output that they reach, and its length."""
    rank = len(lengths)
    for count, size, step, spacing, before, after, more in zip(
        per_axis("A spatial length", lengths, rank),
        per_axis("The kernel's size", sizes, rank),
        per_axis("stride", stride, rank),
        per_axis("dilation", dilation, rank),
        *padding_per_side(padding, rank),
        per_axis("output_padding", extra, rank, least=0),
        strict=True,
    ):
        window = Window(0, size, step, spacing)
        whole = (count - 1) * step + window.span
        length, skipped = whole - before - after + more, min(before, whole)
        if length < 1:
            raise InvalidValue(f"The padding leaves nothing of an axis of length {whole + more}.")
        part = min(length, whole - skipped)
        yield replace(window, length=part, before=skipped, after=whole - skipped - part), length


@of_floats(axis_rule=lambda call: _filter_axes(call, 1))
def conv_transpose(
    x: Spec,
    weight: Spec,
    bias: Spec | None = None,
    stride: Dims = (1,),
    padding: Dims = (0,),
    output_padding: Dims = (0,),
    groups: int = 1,
    dilation: Dims = (1,),
) -> Spec:
    """The adjoint of `conv`, with weight of the shape [channels, outputs / groups, ...].

    `padding` is cut from the result, and `output_padding` lengthens the end of each axis.
    """
    _check_filters(x, weight, groups)
    if x.shape[1] != weight.shape[0]:
        raise InvalidValue(f"x has {x.shape[1]} channels, and weight takes {weight.shape[0]}.")
    _check_channels(outputs := weight.shape[1] * groups, bias=bias)
    axes = _transposed_windows(
        x.shape[2:], weight.shape[2:], stride, padding, output_padding, dilation
    )
    return Spec((x.shape[0], outputs, *(length for _, length in axes)), x.dtype)


@BUILTINS.expander(conv_transpose)
@in_wide_floats
def conv_transpose_from_products(
    x: Array,
    weight: Array,
    bias: Array | None,
    *,
    stride: Dims,
    padding: Dims,
    output_padding: Dims,
    groups: int,
    dilation: Dims,
) -> Any:
    axes = _transposed_windows(
        x.shape[2:], weight.shape[2:], stride, padding, output_padding, dilation
    )
    windows, lengths = zip(*axes, strict=True)
    reached = tuple(w.length for w in windows)
    if x.size and weight.size and reached == lengths and _has_phases(x.shape[2:], windows):
        return _by_phases(x, weight, bias, windows, groups)
    y = _by_folding(x, weight, windows, groups)
    if reached != lengths:
        whole = xp.zeros((*y.shape[:2], *lengths), dtype=y.dtype)
        y = xp.update_slice(whole, y, (..., *map(slice, reached)))
    return y if bias is None else y + _along_channels(bias, y)


def _has_phases(counts: Shape, windows: Sequence[Window]) -> bool:
    taps = [w.size // w.stride for w in windows]
    return (
        all(w.dilation == 1 and w.size % w.stride == 0 for w in windows)
        and math.prod(2 * n - 1 for n in taps) <= _MOST_CONVOLUTIONS
        and all(n - 1 <= count for n, count in zip(taps, counts, strict=True))
    )


def _by_phases(
    x: Array, weight: Array, bias: Array | None, windows: Sequence[Window], groups: int
) -> Any:
    """The outputs that lie a stride apart are a convolution with the taps that lie a stride apart.
    So one convolution makes each such phase as a channel, and the phases are then interleaved."""
    (channels, outputs, *_), rank = weight.shape, len(windows)
    strides, taps = [w.stride for w in windows], [w.size // w.stride for w in windows]
    pairs = itertools.chain(*zip(taps, strides, strict=True))
    split = xp.reshape(weight, (groups, channels // groups, outputs, *pairs))
    of_taps, of_phases = range(3, split.ndim, 2), range(4, split.ndim, 2)
    # A copy is made once for a model's weights, and a view would be copied at each call.
    filters = xp.copy(np.flip(split, tuple(of_taps)).transpose(0, 2, *of_phases, 1, *of_taps))
    filters = xp.reshape(filters, (-1, channels // groups, *taps))
    phases = _full_conv(x, filters, groups)

    leading, counts = (x.shape[0], groups * outputs), phases.shape[2:]
    order = itertools.chain(*((2 + rank + at, 2 + at) for at in range(rank)))
    y = xp.reshape(phases, (*leading, *strides, *counts)).transpose(0, 1, *order)
    y = y if bias is None else y + _along_channels(bias, y)
    y = xp.reshape(y, (*leading, *map(operator.mul, counts, strides)))
    return y[(..., *(slice(w.before, w.before + w.length) for w in windows))]


def _full_conv(x: Any, filters: Any, groups: int, padding: Dims = ()) -> Any:
    """At every place where the filters overlap `x`. An infinite tap times the padding would be NaN,
    so each place near an end comes from just the taps that overlap. `padding` is for the first
    axes, which are done."""
    if (axis := 2 + len(padding)) == x.ndim:
        return xp.conv(x, filters, padding=padding, groups=groups)
    taps, leading = filters.shape[axis], [slice(None)] * axis
    y = _full_conv(x, filters, groups, (*padding, taps - 1))
    places = xp.reshape(xp.arange(y.shape[axis]), (-1, *[1] * (x.ndim - 1 - axis)))
    for n in range(1, taps):
        first, last = (*leading, slice(n)), (*leading, slice(-n, None))
        for place, of_x, of_filters in ((n - 1, first, last), (y.shape[axis] - n, last, first)):
            end = _full_conv(x[of_x], filters[of_filters], groups, (*padding, 0))
            y = xp.where(places == place, end, y)
    return y


def _by_folding(x: Array, weight: Array, windows: Sequence[Window], groups: int) -> Any:
    """Each position of `x` gives a window's worth of products, which add up where they overlap."""
    batch, channels, *counts = x.shape
    rows, count = math.prod(weight.shape[1:]), math.prod(counts)
    filters = xp.reshape(weight, (groups, channels // groups, rows))
    columns = filters.mT @ xp.reshape(x, (batch, groups, channels // groups, count))
    return xp.fold(
        xp.reshape(columns, (batch, groups * rows, count)),
        [w.length for w in windows],
        weight.shape[2:],
        [w.dilation for w in windows],
        [*(w.before for w in windows), *(w.after for w in windows)],
        [w.stride for w in windows],
    )


@conv_transpose.samples
def conv_transpose_samples(dtype: DType) -> Iterator[Sample]:
    def of(*shapes: Shape, **attrs: Any) -> Sample:
        return sample(*(Spec(shape, dtype) for shape in shapes), **attrs)

    yield of((2, 3, 4, 5), (3, 4, 3, 3), (4,), stride=2, padding=1, output_padding=1)
    yield of((2, 4, 3, 4), (4, 3, 2, 3), padding=(1, 0, 0, 2), groups=2, dilation=(2, 1))
    yield of((2, 3, 7), (3, 2, 2), stride=3, output_padding=2)
    yield of((1, 2, 2, 3, 4), (2, 3, 2, 1, 2), stride=(1, 2, 1))
    yield of((2, 4, 3, 5), (4, 3, 4, 6), (6,), stride=(2, 3), padding=(1, 2, 0, 1), groups=2)
    yield of((0, 3, 4), (3, 2, 2))


@of_floats()
def batch_norm(
    x: Spec,
    running_mean: Spec,
    running_var: Spec,
    weight: Spec | None = None,
    bias: Spec | None = None,
    eps: float = 1e-5,
) -> Spec:
    """Normalise each channel, axis 1, by the given statistics, then scale and shift it."""
    if x.ndim < 2:
        raise InvalidValue(f"x has the shape [batch, channels, ...], not {x.shape}.")
    _check_channels(
        x.shape[1], running_mean=running_mean, running_var=running_var, weight=weight, bias=bias
    )
    return x


@BUILTINS.expander(batch_norm)
@in_wide_floats
def batch_norm_as_scale_and_shift(
    x: Array, mean: Array, var: Array, weight: Array | None, bias: Array | None, *, eps: float
) -> Any:
    scale = (1 if weight is None else weight) / xp.sqrt(var + eps)
    shift = (0 if bias is None else bias) - mean * scale
    return x * _along_channels(scale, x) + _along_channels(shift, x)


@batch_norm.axes
def batch_norm_axes(call: Call) -> AxisRule:
    return AxisRule((tuple(range(call[0].ndim)), *(_only(1, 0, each) for each in call.inputs[1:])))


@batch_norm.samples
def batch_norm_samples(dtype: DType) -> Iterator[Sample]:
    mean, var, weight = np.array([[0, 3, 1, 2, 1], [1, 2, 9, 4, 7], [2, 1, 3, 5, 1]]).astype(dtype)
    yield sample(Spec((2, 5, 3, 7), dtype), mean, var, weight, Spec((5,), dtype))
    yield sample(Spec((3, 5), dtype), mean, var, eps=0.1)
    yield sample(Spec((0, 5, 3), dtype), mean, var)
