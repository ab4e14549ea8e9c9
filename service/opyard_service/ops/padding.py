"""Borders around a tensor."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from opyard._array.array import Array
from opyard._array.symbol import xp
from opyard._core.dtypes import DType, kind_of, widened
from opyard._core.errors import InvalidValue
from opyard._core.spec import Spec
from opyard_service.ir.rules import AxisRule, all_but
from opyard_service.ops.common import BUILTINS, cast, one_of, positions
from opyard_service.ops.creation import as_element, blank_array, fill_dtype, on_device
from opyard_service.ops.gathers import untaken
from opyard_service.registry.op import Call, Layout, Sample, sample
from opyard_service.registry.signatures import Dims, Number


def mirrored(at: Any, period: int, offset: int = 0) -> Any:
    """Positions that run up and down again in each `period`. An `offset` of 1 repeats the ends."""
    phase = at % max(period, 1)
    return np.minimum(phase, period - offset - phase)


_SOURCES: dict[str, Callable[[Any, int], Any]] = {
    "edge": lambda at, length: at.clip(0, length - 1),
    "reflect": lambda at, length: mirrored(at, 2 * length - 2),
    "symmetric": lambda at, length: mirrored(at, 2 * length, 1),
    "wrap": lambda at, length: at % length,
}
"""By mode, where in an axis the positions outside it read from."""


def _sides(pad_width: Dims, ndim: int) -> list[tuple[int, int]]:
    if len(pad_width) not in (1, 2, 2 * ndim):
        raise InvalidValue(
            f"pad_width is one integer, one pair, or a before and an after for each of {ndim} axes "
            f"in turn. It is not {len(pad_width)} integers."
        )
    if min(pad_width, default=0) < 0:
        raise InvalidValue(f"pad_width is not negative, as {min(pad_width)} is. Slice to crop.")
    flat = (pad_width * 2 * ndim)[: 2 * ndim]
    return list(zip(flat[::2], flat[1::2], strict=True))


@BUILTINS.op(non_contiguous=True)
def pad(x: Spec, pad_width: Dims, mode: str = "constant", constant_values: Number = 0) -> Spec:
    """NumPy's pad, with `pad_width` flat: a before and an after for each axis in turn.

    `mode` is "constant", "edge", "reflect", "symmetric" or "wrap".
    """
    one_of("mode", mode, ["constant", *_SOURCES])
    fill_dtype(constant_values, x.dtype)
    added = list(map(sum, _sides(pad_width, x.ndim)))
    if mode != "constant" and any(n and not old for old, n in zip(x.shape, added, strict=True)):
        raise InvalidValue(f"An axis of length zero has nothing for the mode {mode!r} to repeat.")
    return Spec(map(sum, zip(x.shape, added, strict=True)), x.dtype)


@pad.reference
def pad_reference(
    xp: Any, x: Any, *, out: Any, pad_width: Dims, mode: str, constant_values: Number
) -> None:
    befores = [before for before, _ in _sides(pad_width, x.ndim)]
    inner = [slice(before, before + n) for before, n in zip(befores, x.shape, strict=True)]
    out[(*inner, ...)] = x
    fill = on_device(xp, as_element(constant_values, out.dtype))
    for axis, middle in enumerate(inner):
        # The earlier axes have their borders by now, so this fills the corners too.
        rows = xp.moveaxis(out[(..., *inner[axis + 1 :])], axis, 0)
        for start, stop in ((0, middle.start), (middle.stop, len(rows))):
            if start < stop and mode == "constant":
                rows[start:stop] = fill
            elif start < stop:
                outside = xp.arange(start, stop) - middle.start
                rows[start:stop] = rows[middle][_SOURCES[mode](outside, x.shape[axis])]


@pad.decomposes
def pad_by_updates(x: Array, *, pad_width: Dims, mode: str, constant_values: Number) -> Any:
    """Unless a border is so wide that it repeats the axis."""
    sides = _sides(pad_width, x.ndim)
    axes = [(before, n, after) for (before, after), n in zip(sides, x.shape, strict=True)]
    is_repeated = mode not in ("constant", "edge") and any(max(a, b) >= n for a, n, b in axes)
    if is_repeated or not (x.size and any(pad_width)):
        return ()
    inner = [slice(before, before + n) for before, n, _ in axes]
    result = xp.update_slice(blank_array(tuple(map(sum, axes)), x.dtype), x, tuple(inner))
    for axis, (before, n, after) in enumerate(axes):
        outer, rest = [slice(None)] * axis, inner[axis + 1 :]
        for start, width, is_after in ((0, before, False), (before + n, after, True)):
            if not width:
                continue
            if mode == "constant":
                border = as_element(constant_values, x.dtype)
            else:
                middle = result[(*outer, *inner[axis:])]
                border = _border(middle, axis, mode, width, is_after=is_after)
            result = xp.update_slice(result, border, (*outer, slice(start, start + width), *rest))
    return result


def _border(middle: Any, axis: int, mode: str, width: int, *, is_after: bool) -> Any:
    def taken(x: Any, *bounds: int | None) -> Any:
        return x[(*[slice(None)] * axis, slice(*bounds))]

    if mode == "edge":
        return taken(middle, -1, None) if is_after else taken(middle, 1)
    if mode == "wrap":
        return taken(middle, width) if is_after else taken(middle, -width, None)
    skipped = int(mode == "reflect")
    if is_after:
        return taken(middle, -1 - skipped, -1 - skipped - width, -1)
    return taken(taken(middle, skipped, skipped + width), None, None, -1)


@pad.workspace
def pad_workspace(call: Call, _: Layout) -> int:
    """A border is gathered, by a few vectors of indices, before it is written."""
    if call.attrs["mode"] == "constant":
        return 0
    return call.out.nbytes - call[0].nbytes + 40 * max(call.attrs["pad_width"], default=0)


@pad.axes
def pad_axes(call: Call) -> AxisRule:
    sides = _sides(call.attrs["pad_width"], call[0].ndim)
    mappings = all_but(call[0], *(axis for axis, pair in enumerate(sides) if any(pair)))
    is_linear = call.attrs["mode"] != "constant" or call.attrs["constant_values"] == 0
    return AxisRule((mappings,), linear=((0,),) * is_linear)


@pad.gradient
def pad_gradient(g: Array, out: Array, x: Array, *, pad_width: Dims, mode: str, **_: Any) -> Any:
    sides = _sides(pad_width, x.ndim)
    if mode == "constant":
        return g[tuple(slice(before or None, -after or None) for before, after in sides)]
    g = cast(g, widened(g.dtype))
    for axis, (before, after) in enumerate(sides):
        if before or after:
            sources = _SOURCES[mode](positions(g.shape[axis]) - before, x.shape[axis])
            g = untaken(
                g, sources[(None,) * axis], (*x.shape[: axis + 1], *g.shape[axis + 1 :]), axis
            )
    return g


@pad.samples
def pad_samples(dtype: DType) -> Iterator[Sample]:
    x = Spec((3, 4, 5), dtype)
    yield sample(x, (0, 0, 1, 2, 0, 3))
    yield sample(x, (2, 1), constant_values=1.5 if kind_of(dtype) == "f" else 1)
    for mode in _SOURCES:
        yield sample(x, (0, 0, 1, 0, 11, 2), mode)
    yield sample(Spec((1,), dtype), 2, "reflect")
    yield sample(Spec((0, 2), dtype), 1)
    yield sample(Spec((), dtype), 1)
