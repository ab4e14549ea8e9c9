"""Op types that fold an axis, or run along one."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from opyard._array.array import Array
from opyard._array.symbol import xp
from opyard._core.dtypes import FLOAT64, DType, kind_of, widened
from opyard._core.schema import EXPANSION
from opyard_service.ir.inspection import maker_of
from opyard_service.onnx.table.common import adapts, along, distinct_axes
from opyard_service.ops.activations import log_of_sum
from opyard_service.ops.common import cast
from opyard_service.registry.signatures import Ints


def _bounds(dtype: DType) -> tuple[Any, Any]:
    if kind_of(dtype) in "iu":
        return np.iinfo(dtype).min, np.iinfo(dtype).max
    return (False, True) if kind_of(dtype) == "b" else (-math.inf, math.inf)


def _extreme(op: str) -> Callable[..., Any]:
    def reduce(x: Array, **over: Any) -> Any:
        """Of nothing, this is the value that any other would beat."""
        if x.size:
            return xp[op](x, **over)
        return xp.full(xp.sum(x, **over).shape, _bounds(x.dtype)[op == "min"], x.dtype)

    return reduce


def _floats(x: Array) -> Any:
    return cast(x, widened(x.dtype) if kind_of(x.dtype) == "f" else FLOAT64)


def log_sum_exp(x: Array, *, axis: Ints, keepdims: bool) -> Any:
    x = _floats(x)
    largest = _extreme("max")(x, axis=axis, keepdims=True)
    shift = xp.where(xp.isfinite(largest), largest, 0)
    result = log_of_sum(x - shift, axis) + shift
    return result if keepdims else xp.squeeze(result, axis)


def _sum_of_squares(x: Array, **over: Any) -> Any:
    return xp.sum(xp.square(cast(x, widened(x.dtype))), **over)


def _reduction(op_type: str, reduce: Callable[..., Any], to: str = EXPANSION) -> None:
    @adapts(op_type, to=to)
    def reduced(
        data: Array, axes: Ints = (), *, keepdims: int = 1, noop_with_empty_axes: int = 0
    ) -> Any:
        over = axes if axes or noop_with_empty_axes else range(data.ndim)
        axis = distinct_axes(over, data.ndim)
        return cast(reduce(data, axis=axis, keepdims=bool(keepdims)), data.dtype)


_reduction("ReduceSum", xp.sum, "sum")
_reduction("ReduceProd", xp.prod, "prod")
_reduction("ReduceMean", xp.mean, "mean")
_reduction("ReduceMax", _extreme("max"), "max")
_reduction("ReduceMin", _extreme("min"), "min")
_reduction("ReduceSumSquare", _sum_of_squares)
_reduction("ReduceLogSumExp", log_sum_exp)
_reduction("ReduceL1", lambda x, **over: xp.sum(abs(x), **over))
_reduction("ReduceL2", lambda x, **over: xp.vector_norm(_floats(x), **over))
_reduction("ReduceLogSum", lambda x, **over: xp.log(xp.sum(_floats(x), **over)))


@adapts("Log", to="log")
def log(x: Array) -> Any:
    """A sum of exponentials, as in an inlined LogSoftmax, has a better logarithm than its own."""
    total = maker_of(x, "sum")
    if total and total.attrs["axis"] and (power := maker_of(total.inputs[0], "exp")):
        over = {key: total.attrs[key] for key in ("axis", "keepdims")}
        return cast(log_sum_exp(power.inputs[0], **over), x.dtype)
    return xp.log(x)


def _position(op_type: str, op: str) -> None:
    @adapts(op_type, to=op)
    def position(
        data: Array, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
    ) -> Any:
        if not select_last_index:
            return xp[op](data, axis=axis, keepdims=bool(keepdims))
        from_end = xp[op](_reversed(data, axis), axis=axis, keepdims=bool(keepdims))
        return data.shape[axis] - 1 - from_end


_position("ArgMax", "argmax")
_position("ArgMin", "argmin")


def _reversed(x: Array, axis: int) -> Array:
    return along(x, axis, slice(None, None, -1))


def _scan(op_type: str, op: str, nothing: int) -> None:
    @adapts(op_type, to=op)
    def scan(x: Array, axis: int, *, exclusive: int = 0, reverse: int = 0) -> Any:
        x = _reversed(x, axis) if reverse else x
        if exclusive:
            first = xp.full(along(x, axis, slice(1)).shape, nothing, x.dtype)
            x = xp.concat([first, along(x, axis, slice(-1))], axis=axis)
        result = xp[op](x, axis=axis, dtype=x.dtype)
        return _reversed(result, axis) if reverse else result


_scan("CumSum", "cumulative_sum", 0)
_scan("CumProd", "cumulative_prod", 1)
