"""Op types that write elements by their position."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from opyard._array.array import Array
from opyard._array.symbol import xp
from opyard._core.dtypes import FLOAT64, kind_of
from opyard._core.errors import InvalidType, InvalidValue
from opyard_service.onnx.table.common import adapts, along, on_axis
from opyard_service.ops.common import cast

_OURS = {"none": None, "add": "add", "mul": "multiply", "max": "max", "min": "min"}
_REDUCTIONS = f"reduction in {(*_OURS, 'mean')}"


def _scattered(
    scatter: Callable[..., Any],
    gather: Callable[..., Any],
    data: Array,
    indices: Array,
    updates: Array,
    reduction: str,
) -> Any:
    """A mean adds up shares, since the sum of the values themselves may overflow."""
    if reduction != "mean":
        return scatter(data, indices, updates, reduce=_OURS[reduction])
    if kind_of(data.dtype) not in "iuf":
        raise InvalidType(f"A mean needs integers or floats, not {data.dtype}.")
    wide = np.dtype(f"{kind_of(data.dtype)}8")
    counts = scatter(xp.ones(data.shape, wide), indices, 1, reduce="add")

    def total(part: Callable[[Any, Any], Any]) -> Any:
        parts = part(cast(updates, wide), gather(counts, indices))
        return scatter(part(cast(data, wide), counts), indices, parts, reduce="add")

    if wide == FLOAT64:
        return cast(total(xp.divide), data.dtype)
    return cast(total(xp.floor_divide) + total(xp.remainder) // counts, data.dtype)


@adapts("ScatterND", to="scatter_nd", when=_REDUCTIONS)
def scatter_nd(data: Array, indices: Array, updates: Array, *, reduction: str = "none") -> Any:
    return _scattered(xp.scatter_nd, xp.gather_nd, data, indices, updates, reduction)


@adapts("Scatter", to="scatter_along_axis", when=_REDUCTIONS)
@adapts("ScatterElements", to="scatter_along_axis", when=_REDUCTIONS)
def scatter_elements(
    data: Array, indices: Array, updates: Array, *, axis: int = 0, reduction: str = "none"
) -> Any:
    """On the other axes, `indices` may be shorter than `data`, and is not broadcast."""
    axis = normalize_axis_index(axis, data.ndim)
    if indices.ndim != data.ndim or updates.shape != indices.shape:
        raise InvalidValue(
            f"indices and updates have one shape, of {data.ndim} axes. "
            f"They have {indices.shape} and {updates.shape}."
        )
    for at, length in enumerate(indices.shape):
        if at != axis and length < data.shape[at]:
            reached, rest = along(data, at, slice(length)), along(data, at, slice(length, None))
            reached = scatter_elements(reached, indices, updates, axis=axis, reduction=reduction)
            return xp.concat([reached, rest], axis=at)
    scatter, gather = (
        functools.partial(op, axis=axis) for op in (xp.scatter_along_axis, xp.take_along_axis)
    )
    return _scattered(scatter, gather, data, indices, updates, reduction)


@adapts("TensorScatter", to="scatter_along_axis", when="mode in ('linear', 'circular')")
def tensor_scatter(
    past_cache: Array,
    update: Array,
    write_indices: Array | None = None,
    *,
    axis: int = -2,
    mode: str = "linear",
) -> Any:
    places = on_axis(xp.arange(update.shape[axis]), axis, update.ndim)
    places = xp.reshape(places, (1,) * (update.ndim - places.ndim) + places.shape)
    if write_indices is not None:
        places = places + on_axis(write_indices, 0, update.ndim)
    if mode == "circular":
        places = places % past_cache.shape[axis]
    return xp.scatter_along_axis(past_cache, places, update, axis=axis)
