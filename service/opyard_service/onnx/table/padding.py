"""Pad, whose negative widths crop."""

from collections.abc import Sequence
from typing import Any

from numpy.lib.array_utils import normalize_axis_tuple

from opyard._array.array import Array
from opyard._array.symbol import xp
from opyard._core.errors import InvalidValue
from opyard_service.ir.inspection import constant_of
from opyard_service.onnx.table.common import adapts, along, require_lengths
from opyard_service.ops.common import cast
from opyard_service.registry.signatures import Ints


@adapts("Pad", to="pad", when="mode in ('constant', 'edge', 'reflect', 'symmetric', 'wrap')")
def pad(
    data: Array,
    pads: Ints,
    value: Array | None = None,
    axes: Ints | None = None,
    *,
    mode: str = "constant",
) -> Any:
    axes = normalize_axis_tuple(range(data.ndim) if axes is None else axes, data.ndim)
    require_lengths(2 * len(axes), pads=pads)
    widths = [0, 0] * data.ndim
    for axis, before, after in zip(axes, pads, pads[len(axes) :], strict=False):
        old, new = data.shape[axis], before + data.shape[axis] + after
        if new < 0:
            raise InvalidValue(f"pads crop more than the {old} elements of axis {axis}.")
        if min(before, after) < 0:
            data = along(data, axis, slice(max(-before, 0), max(old + after, 0)))
        added = new - data.shape[axis]
        before = min(max(before, 0), added)
        widths[2 * axis : 2 * axis + 2] = before, added - before
    if not any(widths):
        return data
    if mode != "constant" or value is None or not value.size:
        return xp.pad(data, widths, mode)
    return _filled(data, widths, value)


def _filled(data: Array, widths: Sequence[int], value: Array) -> Any:
    if (number := constant_of(value.reshape(()))) is not None:
        return xp.pad(data, widths, constant_values=number)
    is_inside = xp.pad(xp.broadcast_to(True, data.shape), widths)
    return xp.where(is_inside, xp.pad(data, widths), cast(value, data.dtype).reshape(()))
