"""Tensors made from attributes and shapes."""

import math
from typing import Any

import numpy as np

from opyard._array.array import Array
from opyard._array.symbol import xp
from opyard._core.dtypes import FLOAT32, INT64, DType, kind_of
from opyard_service.ir.constants import as_objects
from opyard_service.ir.inspection import constant_of
from opyard_service.onnx.table.common import Header, Known, adapts, on_axis
from opyard_service.ops.common import cast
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
def range_(start: Known, limit: Number, delta: Number, *, stash_type: int = 1) -> Any:
    bounds = (constant_of(start.reshape(())), limit, delta)
    is_whole = kind_of(start.dtype) in "iu"
    return cast(xp.arange(*bounds, dtype=INT64 if is_whole else "float64"), start.dtype)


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
