"""Tensors made from attributes and shapes."""

import math
from typing import Any

import numpy as np

from opyard._array.array import Array
from opyard._array.symbol import xp
from opyard._core.dtypes import FLOAT32, FLOAT64, INT64, DType, kind_of, name_of
from opyard._core.errors import InvalidValue
from opyard._core.spec import MAX_ELEMENTS
from opyard_service.ir.constants import as_objects
from opyard_service.ir.inspection import as_length, constant_of, maker_of
from opyard_service.onnx.table.common import Header, Sizing, adapts, on_axis
from opyard_service.ops.common import cast
from opyard_service.ops.random import PRECISION
from opyard_service.registry.signatures import Ints, Number, Numbers


@adapts("Constant")
def constant(*, dtype: DType, shape: Ints, values: Numbers) -> Any:
    """Every small tensor of a model comes as one of these. A larger one is a stored weight."""
    return np.array(values, dtype).reshape(shape)


@adapts("Shape")
def shape_of(data: Header, *, start: int = 0, end: int | None = None) -> Any:
    return as_objects(data.shape[start:end])


@adapts("Size")
def size_of(data: Header) -> Any:
    return as_objects(data.size)


@adapts("ConstantOfShape", to="broadcast_to")
def constant_of_shape(shape: Ints, value: Array | None = None) -> Any:
    return xp.broadcast_to(np.zeros((), FLOAT32) if value is None else value.reshape(()), shape)


@adapts("Range", to="arange")
def range_(start: Sizing, limit: Sizing, delta: Sizing, *, stash_type: int = 1) -> Any:
    bounds = [each.reshape(()) if each.ndim else each for each in (start, limit, delta)]
    numbers = list(map(_exact_number, bounds))
    if all(each is not None for each in numbers):
        is_whole = all(isinstance(each, int) for each in numbers)
        return cast(xp.arange(*numbers, dtype=INT64 if is_whole else FLOAT64), start.dtype)
    first, end, step = (cast(each, FLOAT64) for each in bounds)
    steps = xp.ceil((end - first) / step)
    counted = xp.where(xp.isfinite(steps), xp.clip(steps, 0, MAX_ELEMENTS + 1), -1)
    if (count := as_length(cast(counted, INT64), "Range")) < 0:
        raise InvalidValue("The bounds must be finite, and the step must not be zero.")
    return cast(first + xp.arange(count) * step, start.dtype)


def _exact_number(bound: Array) -> Any:
    """A constant, or a length even if it was cast to a float. None for any other float."""
    if kind_of(bound.dtype) in "iu":
        return as_length(bound, "Range")
    if (number := constant_of(bound)) is not None:
        return int(number) if abs(number) < 2**53 and number == int(number) else number
    if (made := maker_of(bound, "astype")) and kind_of(made.inputs[0].dtype) in "iu":
        length = as_length(made.inputs[0], "Range")
        return length if abs(length) <= 2 ** PRECISION[name_of(bound.dtype)] else None
    return None


@adapts("EyeLike")
def eye_like(input: Header, *, dtype: DType | None = None, k: int = 0) -> Any:
    rows, columns = input.shape
    return cast(xp.arange(rows)[:, None] + k == xp.arange(columns), dtype or input.dtype)


@adapts("OneHot")
def one_hot(indices: Array, depth: Number, values: Array, *, axis: int = -1) -> Any:
    """An index that is out of range gives a row with nothing on."""
    count, wanted = math.trunc(depth.real), xp.expand_dims(cast(indices, INT64), axis)
    positions = on_axis(xp.arange(count), axis, wanted.ndim)
    return xp.where((wanted == positions) | (wanted + count == positions), values[1], values[0])
