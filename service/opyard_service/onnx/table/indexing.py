"""Op types that choose elements by their position."""

from typing import Any

from numpy.lib.array_utils import normalize_axis_index

from opyard._array.array import Array
from opyard._array.symbol import xp
from opyard._core.errors import InvalidValue
from opyard_service.ir.inspection import constant_of
from opyard_service.onnx.table.common import adapts, along, on_axis


@adapts("Gather", to="take")
def gather(data: Array, indices: Array, *, axis: int = 0) -> Any:
    """A single constant index takes a view."""
    index = constant_of(indices)
    return xp.take(data, indices, axis=axis) if index is None else along(data, axis, index)


@adapts("GatherElements", to="take_along_axis")
def gather_elements(data: Array, indices: Array, *, axis: int = 0) -> Any:
    """On the other axes, `indices` may be shorter than `data`, and is not broadcast."""
    axis = normalize_axis_index(axis, data.ndim)
    lengths = list(enumerate(zip(indices.shape, data.shape, strict=True)))
    if any(wanted > length for at, (wanted, length) in lengths if at != axis):
        raise InvalidValue(f"Indices of shape {indices.shape} reach outside {data.shape}.")
    key = [slice(None if at == axis or a == b else a) for at, (a, b) in lengths]
    return xp.take_along_axis(data[tuple(key)], indices, axis=axis)


@adapts("GatherND", to="gather_nd")
def gather_nd(data: Array, indices: Array, *, batch_dims: int = 0) -> Any:
    return xp.gather_nd(data, indices, batch_dims)


@adapts("Trilu")
def triangle(x: Array, k: Array | None = None, *, upper: int = 1) -> Any:
    rows, columns = x.shape[-2:]
    diagonals, first = xp.arange(columns) - xp.arange(rows)[:, None], 0 if k is None else k
    is_kept = diagonals >= first if upper else diagonals <= first
    return xp.where(is_kept, x, xp.zeros((), x.dtype))


@adapts("ReverseSequence", to="take_along_axis")
def reverse_sequence(x: Array, lengths: Array, *, batch_axis: int = 1, time_axis: int = 0) -> Any:
    times = on_axis(xp.arange(x.shape[time_axis]), time_axis, x.ndim)
    ends = on_axis(lengths, batch_axis, x.ndim)
    sources = xp.where(times < ends, ends - 1 - times, times)
    return xp.take_along_axis(x, xp.broadcast_to(sources, x.shape), axis=time_axis)


@adapts("TopK", to="topk")
def top_k(x: Array, k: int, *, axis: int = -1, largest: int = 1, sorted: int = 1) -> Any:
    return xp.topk(x, k, axis=axis, largest=bool(largest))
