"""Convolutions, of floats and of quantized integers, and the batch norm that follows them."""

from typing import Any

from opyard._array.array import Array
from opyard._array.symbol import xp
from opyard._core.dtypes import FLOAT32, widened
from opyard._core.errors import InvalidValue
from opyard_service.onnx.table.common import adapts, on_axis, require_lengths
from opyard_service.onnx.table.windows import AUTO_PADS, padding_for
from opyard_service.ops.common import cast
from opyard_service.ops.windows import per_axis
from opyard_service.registry.signatures import Ints


def _kernel_shape(w: Array, declared: Ints | None) -> Ints:
    if declared is not None and declared != w.shape[2:]:
        raise InvalidValue(f"kernel_shape is {declared}, and the weight's shape is {w.shape}.")
    return w.shape[2:]


@adapts("Conv", to="conv", when=AUTO_PADS)
def conv(
    x: Array,
    w: Array,
    b: Array | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = (1,),
    group: int = 1,
    kernel_shape: Ints | None = None,
    pads: Ints = (0,),
    strides: Ints = (1,),
) -> Any:
    sizes = _kernel_shape(w, kernel_shape)
    padding = padding_for(x.shape[2:], sizes, strides, dilations, pads, auto_pad)
    return xp.conv(x, w, b, strides, padding, dilations, group)


@adapts("ConvTranspose", to="conv_transpose", when=AUTO_PADS)
def conv_transpose(
    x: Array,
    w: Array,
    b: Array | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = (1,),
    group: int = 1,
    kernel_shape: Ints | None = None,
    output_padding: Ints = (0,),
    output_shape: Ints | None = None,
    pads: Ints = (0,),
    strides: Ints = (1,),
) -> Any:
    """`output_shape` or `auto_pad` fixes the result's lengths, and the padding then follows."""
    _kernel_shape(w, kernel_shape)
    if output_shape is None and not auto_pad.startswith("SAME"):
        padding = (0,) if auto_pad == "VALID" else pads
        return xp.conv_transpose(x, w, b, strides, padding, output_padding, group, dilations)

    lengths, rank = x.shape[2:], x.ndim - 2
    strides = per_axis("strides", strides, rank)
    # Some exporters put the batch and the channels in `output_shape` too.
    wanted = (output_shape or [n * step for n, step in zip(lengths, strides, strict=True)])[-rank:]
    require_lengths(rank, output_shape=wanted, kernel_shape=w.shape[2:])
    befores, afters, extras = [], [], []
    for length, size, stride, dilation, extra, target in zip(
        lengths,
        w.shape[2:],
        strides,
        per_axis("dilations", dilations, rank),
        per_axis("output_padding", output_padding, rank, least=0),
        wanted,
        strict=True,
    ):
        surplus = (length - 1) * stride + (size - 1) * dilation + 1 + extra - target
        cut = max(surplus, 0)
        befores.append((cut + (auto_pad != "SAME_UPPER")) // 2)
        afters.append(cut - befores[-1])
        extras.append(extra + cut - surplus)
    return xp.conv_transpose(x, w, b, strides, befores + afters, extras, group, dilations)


@adapts("ConvInteger", to="quantized_conv", when=AUTO_PADS)
def conv_integer(
    x: Array,
    w: Array,
    x_zero_point: Array | None = None,
    w_zero_point: Array | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = (1,),
    group: int = 1,
    kernel_shape: Ints | None = None,
    pads: Ints = (0,),
    strides: Ints = (1,),
) -> Any:
    sizes = _kernel_shape(w, kernel_shape)
    padding = padding_for(x.shape[2:], sizes, strides, dilations, pads, auto_pad)
    return xp.quantized_conv(x, w, x_zero_point, w_zero_point, strides, padding, dilations, group)


@adapts("QLinearConv", to="quantized_conv", when=AUTO_PADS)
def qlinear_conv(
    x: Array,
    x_scale: Array,
    x_zero_point: Array,
    w: Array,
    w_scale: Array,
    w_zero_point: Array,
    y_scale: Array,
    y_zero_point: Array,
    b: Array | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = (1,),
    group: int = 1,
    kernel_shape: Ints | None = None,
    pads: Ints = (0,),
    strides: Ints = (1,),
) -> Any:
    total = conv_integer(
        x,
        w,
        x_zero_point,
        w_zero_point,
        auto_pad=auto_pad,
        dilations=dilations,
        group=group,
        kernel_shape=kernel_shape,
        pads=pads,
        strides=strides,
    )
    if b is not None:
        total = total + on_axis(b, 1, x.ndim)
    scale = on_axis(x_scale * w_scale / y_scale, 1, x.ndim)
    return xp.quantize(cast(total, FLOAT32) * scale, 1.0, y_zero_point)


@adapts("Col2Im", to="fold")
def col2im(
    x: Array,
    image_shape: Ints,
    block_shape: Ints,
    *,
    dilations: Ints = (1,),
    pads: Ints = (0,),
    strides: Ints = (1,),
) -> Any:
    return xp.fold(x, image_shape, block_shape, dilations, pads, strides)


@adapts("BatchNormalization", to="batch_norm", when="outputs <= 3")
def batch_normalization(
    x: Array,
    scale: Array,
    b: Array,
    mean: Array,
    var: Array,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    training_mode: int = 0,
    outputs: int,
) -> Any:
    """Before opset 14, asking for the running statistics is what turns training on."""
    y = x
    if x.ndim == 1 or not spatial:
        y = x.reshape(x.shape[0], scale.size)
        scale, b, mean, var = (each.reshape(each.size) for each in (scale, b, mean, var))
    if not training_mode and outputs == 1:
        return cast(xp.batch_norm(y, mean, var, scale, b, epsilon), x.dtype).reshape(x.shape)

    wide, axes = cast(y, widened(y.dtype)), (0, *range(2, y.ndim))
    seen = xp.mean(wide, axis=axes), xp.var(wide, axis=axes)
    y = cast(xp.batch_norm(wide, *seen, scale, b, epsilon), x.dtype).reshape(x.shape)
    running = (
        cast(old * momentum + new * (1 - momentum), old.dtype)
        for old, new in zip((mean, var), seen, strict=True)
    )
    return y, *running
