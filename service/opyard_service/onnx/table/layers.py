"""Products, and the layers that work along the last axes."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from opyard._array.array import Array
from opyard._array.symbol import xp
from opyard._core.dtypes import FLOAT16, FLOAT32, FLOAT64, DType, kind_of, widened
from opyard._core.errors import InvalidValue
from opyard._core.schema import EXPANSION
from opyard_service.onnx.table.common import adapts, on_axis
from opyard_service.ops.common import cast


@adapts("MatMul", to="matmul")
def matmul(a: Array, b: Array) -> Any:
    return a @ b


@adapts("Gemm", to="matmul")
def gemm(
    a: Array,
    b: Array,
    c: Array | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Any:
    if b.ndim != 2:
        raise InvalidValue(f"B must be a matrix, not of shape {b.shape}.")

    def scaled(x: Array, factor: float) -> Any:
        return x if factor == 1 else cast(x, _wide_float(x.dtype)) * factor

    product = scaled((a.mT if transA and a.ndim > 1 else a) @ (b.mT if transB else b), alpha)
    return cast(product if c is None or not beta else product + scaled(c, beta), a.dtype)


@adapts("Einsum", to="einsum")
def einsum(inputs: list[Array], *, equation: str) -> Any:
    return xp.einsum(inputs, equation)


@adapts("Det", to="det")
def determinant(x: Array) -> Any:
    return cast(xp.det(cast(x, widened(x.dtype))), x.dtype)


def _wide_float(dtype: DType) -> DType:
    return widened(dtype) if kind_of(dtype) == "f" else FLOAT64


def _softmax(x: Array, axis: int) -> Any:
    """In float16 the standard rounds after each step, which is followed if no sum can overflow."""
    if x.dtype != FLOAT16 or not 0 < x.shape[axis] <= np.finfo(FLOAT16).max:
        return xp.softmax(x, axis=axis)
    weights = xp.exp(x - xp.max(x, axis=axis, keepdims=True))
    return weights / xp.sum(weights, axis=axis, keepdims=True)


def _hardmax(x: Array, axis: int) -> Any:
    if not x.size:
        return x
    positions = on_axis(xp.arange(x.shape[axis]), axis, x.ndim)
    return cast(xp.argmax(x, axis=axis, keepdims=True) == positions, x.dtype)


def _over_scores(op_type: str, function: Callable[..., Any], to: str) -> None:
    @adapts(op_type, to=to)
    def over_scores(x: Array, *, axis: int | None = None, opset: int) -> Any:
        """Before opset 13, all the axes from `axis` on count as one."""
        axis = normalize_axis_index((-1 if opset >= 13 else 1) if axis is None else axis, x.ndim)
        if opset >= 13 or axis == x.ndim - 1:
            return function(x, axis=axis)
        rows = x.reshape(*x.shape[:axis], math.prod(x.shape[axis:]))
        return function(rows, axis=axis).reshape(x.shape)


_over_scores("Softmax", _softmax, "softmax")
_over_scores("LogSoftmax", xp.log_softmax, "log_softmax")
_over_scores("Hardmax", _hardmax, EXPANSION)


@adapts("LayerNormalization", to="layer_norm")
def layer_normalization(
    x: Array,
    scale: Array,
    bias: Array | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: DType = FLOAT32,
    outputs: int,
) -> Any:
    axes = tuple(range(normalize_axis_index(axis, x.ndim), x.ndim))
    are_rows = all(each is None or each.shape == x.shape[-1:] for each in (scale, bias))
    if outputs == 1 and len(axes) == 1 and are_rows:
        return xp.layer_norm(x, scale, bias, eps=epsilon)
    wide = cast(x, widened(x.dtype))
    mean = xp.mean(wide, axis=axes, keepdims=True)
    inverse = xp.rsqrt(xp.mean(xp.square(wide - mean), axis=axes, keepdims=True) + epsilon)
    y = cast((wide - mean) * inverse, x.dtype) * scale
    return y if bias is None else y + bias, cast(mean, stash_type), cast(inverse, stash_type)
