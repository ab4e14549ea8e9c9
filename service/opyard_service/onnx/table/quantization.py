"""Quantized tensors, and their products."""

from typing import Any

from opyard._array.array import Array
from opyard._array.symbol import xp
from opyard._core.dtypes import FLOAT32, FLOAT64, DType, kind_of, widened
from opyard_service.onnx.table.common import adapts, on_axis
from opyard_service.ops.common import cast
from opyard_service.ops.quantization import unblocked


def _spread(parameter: Array | None, x: Array, axis: int, block_size: int = 0) -> Any:
    """A scale or a zero point for the whole of `x`, for each place along `axis`, or for blocks."""
    if parameter is None or block_size:
        return parameter
    if parameter.size == 1:
        return parameter.reshape(())
    return on_axis(parameter, axis, x.ndim) if parameter.ndim == 1 else parameter


def _blocks(axis: int, block_size: int) -> dict[str, Any]:
    return {"axis": axis, "block_size": block_size} if block_size else {}


@adapts("QuantizeLinear", to="quantize")
def quantize_linear(
    x: Array,
    y_scale: Array,
    y_zero_point: Array | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: DType | None = None,
    precision: DType | None = None,
    saturate: int = 1,
) -> Any:
    precision = precision or (y_scale.dtype if kind_of(y_scale.dtype) == "f" else FLOAT64)
    scale, zero_point = (_spread(each, x, axis, block_size) for each in (y_scale, y_zero_point))
    x, scale = cast(x, precision), cast(scale, precision)
    if precision != widened(precision):
        # The standard rounds the quotient to 16 bits, and our op would not.
        x, scale = x / unblocked(scale, x, axis, block_size or None), 1.0
    return xp.quantize(x, scale, zero_point, output_dtype, **_blocks(axis, block_size))


@adapts("DequantizeLinear", to="dequantize")
def dequantize_linear(
    x: Array,
    x_scale: Array,
    x_zero_point: Array | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: DType | None = None,
) -> Any:
    scale, zero_point = (_spread(each, x, axis, block_size) for each in (x_scale, x_zero_point))
    y = xp.dequantize(x, cast(scale, widened(scale.dtype)), zero_point, **_blocks(axis, block_size))
    return cast(y, output_dtype or scale.dtype)


@adapts("MatMulInteger", to="quantized_matmul")
def matmul_integer(
    a: Array, b: Array, a_zero_point: Array | None = None, b_zero_point: Array | None = None
) -> Any:
    return xp.quantized_matmul(a, b, _spread(a_zero_point, a, -2), _spread(b_zero_point, b, -1))


@adapts("QLinearMatMul", to="quantized_matmul")
def quantized_matmul(
    a: Array,
    a_scale: Array,
    a_zero_point: Array,
    b: Array,
    b_scale: Array,
    b_zero_point: Array,
    y_scale: Array,
    y_zero_point: Array,
) -> Any:
    product = cast(matmul_integer(a, b, a_zero_point, b_zero_point), FLOAT32)
    scales = cast(_spread(a_scale, a, -2), FLOAT32) * _spread(b_scale, b, -1)
    levels = product * (scales / _spread(y_scale, product, -2))
    return xp.quantize(levels, 1.0, _spread(y_zero_point, product, -2))
