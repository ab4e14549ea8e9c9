"""Floats as small integers, with a scale and a zero point."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from opyard._array.array import Array
from opyard._array.symbol import xp
from opyard._core.dtypes import (
    FLOAT32,
    FLOAT64,
    FLOATS,
    INTEGERS,
    DType,
    kind_of,
    name_of,
    result_type,
    widened,
)
from opyard._core.errors import InvalidType, InvalidValue
from opyard._core.spec import Spec, promotable
from opyard_service.ir.builder import internal_call
from opyard_service.ir.rules import MIXED, AxisRule, Map, broadcast_mappings
from opyard_service.ops.common import (
    BUILTINS,
    as_float,
    broadcast_axes,
    cast,
    elementwise_workspace,
    one_of,
    positions,
)
from opyard_service.registry.op import Call, Sample, sample
from opyard_service.registry.signatures import Axis

_LEVELS = ("int8", "uint8", "int16", "uint16")
_UINT8 = np.dtype("uint8")
_SATURATED = """
/* From 2^23 on, the low bits of a float count in whole numbers. NaN gives `low`. */
INLINE int32_t saturated(float x, int32_t low, int32_t high) {
  const int32_t bits = bits_of(x + (0x1p23f - low)) & -(int32_t)(x > low);
  const int32_t top = 0x4b000000 + high - low;
  return ((bits < top ? bits : top) & 0xffff) + low;
}
"""


def _check_shapes(x: Spec, axis: int, block_size: int | None, **parameters: Spec | None) -> None:
    shape = list(x.shape)
    if block_size is not None:
        if block_size < 1:
            raise InvalidValue(f"block_size is at least 1, not {block_size}.")
        axis = normalize_axis_index(axis, x.ndim)
        shape[axis] = -(-shape[axis] // block_size)
    for name, spec in parameters.items():
        pairs = zip(reversed(spec.shape if spec else ()), reversed(shape), strict=False)
        if (spec and spec.ndim > x.ndim) or any(n not in (1, wanted) for n, wanted in pairs):
            raise InvalidValue(f"{name} must broadcast to {tuple(shape)}, and {spec} does not.")


def _axes(call: Call) -> AxisRule:
    x, is_blocked = call[0], call.attrs["block_size"] is not None
    blocked = call.attrs["axis"] % x.ndim if is_blocked else MIXED
    mappings = (broadcast_mappings(spec, x.shape) for spec in call.inputs)
    return AxisRule(
        tuple(tuple(MIXED if at == blocked else at for at in each) for each in mappings)
    )


def unblocked(parameter: Array, x: Array, axis: int, block_size: int | None) -> Any:
    """With each block's entry repeated, so that it broadcasts to `x`."""
    if block_size is None:
        return parameter
    axis = axis % x.ndim - x.ndim
    if parameter.ndim < -axis or parameter.shape[axis] == 1:
        return parameter
    return xp.take(parameter, positions(x.shape[axis]) // block_size, axis=axis)


def _floats_and_level(call: Call) -> list[DType | None]:
    zero_point = call.inputs[2]
    floats = as_float(result_type(promotable(call[0]), promotable(call[1])))
    scale = widened(floats) if call[1].weak else floats  # as `dequantize` reads a number
    if zero_point is None:
        return [floats, scale, None]
    if kind_of(zero_point.dtype) not in "iu":
        raise InvalidType(f"zero_point is an integer, not {zero_point}.")
    level = call.attrs["dtype"] or _UINT8
    return [floats, scale, level if zero_point.weak else zero_point.dtype]


@BUILTINS.op(dtypes=FLOATS, promote=_floats_and_level, axis_rule=_axes)
def quantize(
    x: Spec,
    scale: Spec,
    zero_point: Spec | None = None,
    dtype: DType | None = None,
    axis: Axis = -1,
    block_size: int | None = None,
) -> Spec:
    """round(x / scale) + zero_point. Halves round to even, the result saturates, and NaN gives 0.

    `dtype` has 8 or 16 bits, and is by default that of `zero_point`, or else uint8. `scale` and
    `zero_point` broadcast to `x`. Given `block_size`, each of their entries along `axis` serves
    that many elements.
    """
    _check_shapes(x, axis, block_size, scale=scale, zero_point=zero_point)
    dtype = dtype or (zero_point.dtype if zero_point else _UINT8)
    one_of("dtype", name_of(dtype), _LEVELS)
    return Spec(x.shape, dtype)


@BUILTINS.expander(quantize)
def quantize_by_rounding(
    x: Array,
    scale: Array,
    zero_point: Array | None,
    *,
    dtype: DType | None,
    axis: int,
    block_size: int | None,
) -> Any:
    wide = widened(x.dtype)
    levels = xp.round(cast(x, wide) / unblocked(cast(scale, wide), x, axis, block_size))
    if zero_point is not None:
        levels = levels + unblocked(cast(zero_point, wide), x, axis, block_size)
    dtype = dtype or (_UINT8 if zero_point is None else zero_point.dtype)
    return internal_call(saturate, levels, dtype=dtype)[0]


@BUILTINS.op(
    internal=True,
    no_grad=True,
    non_contiguous=True,
    axis_rule=broadcast_axes,
    workspace_rule=elementwise_workspace,
)
def saturate(x: Spec, dtype: DType) -> Spec:
    """Whole floats as the nearest of a narrow integer dtype, and NaN as 0. It takes half the
    instructions of `clip` and `astype`, which must keep NaN and check the range again."""
    return Spec(x.shape, dtype)


@saturate.reference
def saturate_reference(xp: Any, x: Any, *, out: Any, dtype: DType) -> None:
    limits = np.iinfo(dtype)
    xp.copyto(out, xp.where(x == x, xp.clip(x, limits.min, limits.max), 0), casting="unsafe")


@saturate.loop
def saturate_loop(call: Call) -> Map:
    limits = np.iinfo(call.out.dtype)
    number = "choose{f}({0} == {0}, {0}, 0)" if limits.min else "{0}"
    return Map(f"saturated({number}, {limits.min}, {limits.max})", helpers=_SATURATED)


@quantize.samples
def quantize_samples(dtype: DType) -> Iterator[Sample]:
    x = Spec((5, 67), dtype)
    yield sample(x, Spec((5, 1), dtype), Spec((5, 1), "int8"))
    yield sample(x, 0.015625, 128)
    yield sample(x, Spec((5, 5), dtype), dtype="int16", block_size=16)
    yield sample(Spec((0, 3), dtype), 2.0)


def _levels_and_scale(call: Call) -> list[DType | None]:
    x, scale, zero_point = call[0], call[1], call.inputs[2]
    if kind_of(scale.dtype) == "c" or (zero_point and kind_of(zero_point.dtype) not in "iu"):
        raise call.unsupported("scale is a float, and zero_point an integer.")
    floats = FLOAT32 if scale.weak else as_float(scale.dtype)
    if zero_point is None:
        return [x.dtype, floats, None]
    return [x.dtype, floats, x.dtype if zero_point.weak else zero_point.dtype]


@BUILTINS.op(dtypes=INTEGERS, promote=_levels_and_scale, axis_rule=_axes)
def dequantize(
    x: Spec,
    scale: Spec,
    zero_point: Spec | None = None,
    axis: Axis = -1,
    block_size: int | None = None,
) -> Spec:
    """(x - zero_point) * scale, which undoes `quantize`. The result has the dtype of `scale`, or
    is float32 if that is a number."""
    _check_shapes(x, axis, block_size, scale=scale, zero_point=zero_point)
    return Spec(x.shape, scale.dtype)


@BUILTINS.expander(dequantize)
def dequantize_by_scaling(
    x: Array, scale: Array, zero_point: Array | None, *, axis: int, block_size: int | None
) -> Any:
    is_narrow = all(each is None or each.itemsize <= 2 for each in (x, zero_point))
    wide = widened(scale.dtype) if is_narrow else FLOAT64
    levels = cast(x, wide)
    if zero_point is not None:
        levels = levels - unblocked(cast(zero_point, wide), x, axis, block_size)
    return cast(levels * unblocked(cast(scale, wide), x, axis, block_size), scale.dtype)


@dequantize.samples
def dequantize_samples(dtype: DType) -> Iterator[Sample]:
    x = Spec((5, 67), dtype)
    yield sample(x, Spec((67,), "float32"), Spec((67,), dtype))
    yield sample(x, 0.1, 3)
    yield sample(x, Spec((3, 67), "float16"), axis=0, block_size=2)
    yield sample(Spec((0, 3), dtype), 2.0)
