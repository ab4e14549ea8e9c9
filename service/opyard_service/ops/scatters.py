"""Writing elements by index, or combining them with those that are there."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from opyard._array.array import Array
from opyard._array.symbol import xp
from opyard._core.dtypes import FLOATS, INT64, DType, kind_of, widened
from opyard._core.errors import InvalidType, InvalidValue
from opyard._core.spec import Shape, Spec, broadcast_shapes
from opyard_service.ir.rules import MIXED, AxisMapping, AxisRule, Summed, Update, broadcast_mappings
from opyard_service.ir.strides import Strided
from opyard_service.ops.common import BUILTINS, cast, on_wide_floats, one_of
from opyard_service.ops.gathers import (
    OUT_OF_BOUNDS,
    checked_indices,
    indexed_rank,
    numbered,
    require_integers,
    row_numbers,
    table_and_indices,
    take_along_axis,
)
from opyard_service.ops.reductions import accumulator
from opyard_service.registry.op import Call, Layout, Sample, sample
from opyard_service.registry.signatures import Axis, Dims

_UFUNCS = {"add": "add", "multiply": "multiply", "max": "maximum", "min": "minimum"}
_MOST_PLACES = 2**20


def _table_indices_and_values(call: Call) -> list[DType]:
    return [*table_and_indices(call), call[0].dtype]


scatter = functools.partial(
    BUILTINS.op, promote=_table_indices_and_values, non_contiguous=True, checked_input=1
)


def _scattered(x: Spec, values: Spec, written: Shape, reduce: str | None) -> Spec:
    if reduce is not None:
        one_of("reduce", reduce, _UFUNCS)
    if reduce in ("max", "min") and kind_of(x.dtype) == "c":
        raise InvalidType(f"Complex numbers have no {reduce}.")
    if broadcast_shapes(values.shape, written) != Spec(written, x.dtype).shape:
        raise InvalidValue(f"Values of shape {values.shape} do not broadcast to {written}.")
    return Spec.of(x)


def _parts(xp: Any, offsets: Sequence[Any], values: Any) -> Iterator[tuple[Any, Any]]:
    """A few places at a time, since operands that broadcast name more than any of them holds."""
    shape = broadcast_shapes(*(each.shape for each in offsets))
    if math.prod(shape) <= _MOST_PLACES:
        yield xp.asarray(sum(offsets)), xp.broadcast_to(values, shape)
        return
    axis = next(at for at, length in enumerate(shape) if length > 1) - len(shape)
    for half in (slice(shape[axis] // 2), slice(shape[axis] // 2, None)):
        key = (..., half, *[slice(None)] * (-axis - 1))
        cut = [x[key] if x.ndim >= -axis and x.shape[axis] > 1 else x for x in (*offsets, values)]
        yield from _parts(xp, cut[:-1], cut[-1])


def _combining_dtype(dtype: DType, reduce: str) -> DType:
    return widened(dtype) if reduce in ("max", "min") else accumulator(dtype)


def _write_bytes(out: Spec, places: int, reduce: str | None) -> int:
    """What `_write` allocates."""
    wide = _combining_dtype(out.dtype, reduce) if reduce else out.dtype
    totals = out.size * wide.itemsize if reduce else 0
    return totals + min(places, _MOST_PLACES) * (24 + 2 * wide.itemsize)


def _write(
    xp: Any, x: Any, offsets: Sequence[Any], values: Any, out: Any, reduce: str | None
) -> None:
    """`offsets` add up to places in the flattened `x`, which are written in C order."""
    parts = _parts(xp, offsets, values)
    if reduce is None:
        out[...] = x
        for places, part in parts:
            xp.put(out, places, part)
        return
    wide = _combining_dtype(x.dtype, reduce)
    totals = x.astype(wide, order="C")
    ufunc = getattr(xp, _UFUNCS[reduce])
    for places, part in parts:
        ufunc.at(totals.reshape(-1), places.ravel(), part.astype(wide).ravel())
    xp.copyto(out, totals, casting="unsafe")


def _linear(call: Call) -> tuple[tuple[int, ...], ...]:
    return ((0, 2),) * (call.attrs["reduce"] in (None, "add"))


@on_wide_floats
def _gradient(
    g: Array,
    x: Array,
    values: Array,
    turns: Array,
    write: Callable[..., Any],
    read: Callable[..., Any],
    reduce: str | None,
) -> Any:
    """Of a scatter, `write(x, values, reduce)`. `read` is the gather from the same places, and
    `turns` tells apart the values that may meet in one."""
    if reduce == "add":
        return g, None, read(g)
    if reduce is None:
        is_last = turns == read(write(xp.zeros_like(x, INT64), turns, None))
        return write(g, 0, None), None, xp.where(is_last, read(g), 0)
    if reduce != "multiply":
        out = write(x, values, reduce)
        x_wins, value_wins = cast(x == out, g.dtype), cast(values == read(out), g.dtype)
        share = g / write(x_wins, value_wins, "add")
        return x_wins * share, None, value_wins * read(share)
    # A zero cannot be divided out of a product, so the zeros are kept apart. Where there is just
    # one among the other factors, their sum is that factor, whose own gradient still matters.
    is_zero = values == 0
    factors, zeros = xp.where(is_zero, 1, values), xp.where(is_zero, values, 0)
    count, total = (
        read(write(xp.zeros_like(x), each, "add")) - each
        for each in (cast(is_zero, g.dtype), zeros)
    )
    other_zeros = xp.where(count == 0, 1, xp.where(count == 1, total, 0))
    others = read(write(x, factors, reduce)) / factors * other_zeros
    return write(g, values, reduce), None, read(g) * others


@scatter(updates=True, updates_at_offsets=True)
def update_at(x: Spec, indices: Spec, values: Spec) -> Spec:
    """A copy of `x` after `x.flat[indices] = values`. Where an index repeats, the last one wins."""
    require_integers(indices)
    if broadcast_shapes(values.shape, indices.shape) != indices.shape:
        raise InvalidValue("The values must broadcast to the shape of the indices.")
    return Spec.of(x)


@update_at.reference
def update_at_reference(xp: Any, x: Any, indices: Any, values: Any, *, out: Any) -> None:
    if out is not x:
        out[...] = x
    if indices.size:
        xp.put(out, checked_indices(indices, x.size), xp.broadcast_to(values, indices.shape))


@update_at.workspace
def update_at_workspace(call: Call, _: Layout) -> int:
    return (8 + call.out.dtype.itemsize) * call[1].size


@update_at.axes
def update_at_axes(call: Call) -> AxisRule:
    return AxisRule(tuple((MIXED,) * spec.ndim for spec in call.given), linear=((0, 2),))


@update_at.gradient
def update_at_gradient(g: Array, out: Array, x: Array, indices: Array, values: Array) -> Any:
    turns = numbered(indices.shape)
    last = xp.take(xp.update_at(xp.zeros_like(x, INT64), indices, turns), indices)
    return xp.update_at(g, indices, 0), None, xp.where(turns == last, xp.take(g, indices), 0)


@update_at.samples
def update_at_samples(dtype: DType) -> Iterator[Sample]:
    yield sample(Spec((5, 6), dtype), np.array([[4, 29], [-2, 4]]), Spec((2,), dtype))
    yield sample(Spec((5,), dtype), np.array(3, np.uint8), 1)
    yield sample(Spec((0,), dtype), np.zeros(0, np.int64), 1)


@scatter(updates=True)
def scatter_nd(x: Spec, indices: Spec, values: Spec, reduce: str | None = None) -> Spec:
    """A copy of `x` with `values` where `gather_nd` would read. The last of repeated indices wins.

    With `reduce`, which is "add", "multiply", "max" or "min", all the values for a place are
    combined in their order with what is there.
    """
    rank = indexed_rank(x, indices)
    return _scattered(x, values, indices.shape[:-1] + x.shape[rank:], reduce)


@scatter_nd.reference
def scatter_nd_reference(
    xp: Any, x: Any, indices: Any, values: Any, *, out: Any, reduce: str | None
) -> None:
    rank, row = indices.shape[-1], x.shape[indices.shape[-1] :]
    if not rank and math.prod(indices.shape[:-1]):
        indices, values = _without_repeats(xp, x, indices, values, reduce)
    rows = row_numbers(xp, indices, x.shape[:rank])
    if not (rows.size and x.size):
        out[...] = x
        return
    starts = xp.asarray(rows * math.prod(row)).reshape(rows.shape + (1,) * len(row))
    _write(xp, x, [starts, xp.arange(math.prod(row)).reshape(row)], values, out, reduce)


def _without_repeats(
    xp: Any, x: Any, indices: Any, values: Any, reduce: str | None
) -> tuple[Any, Any]:
    """Rows that name no axis hold no data, so they may be of any number, and all write the whole
    of `x`. One stands for those that bring the same values."""
    rows = indices.shape[:-1]
    distinct = ((1,) * (len(rows) + x.ndim - values.ndim) + values.shape)[: len(rows)]
    if reduce is not None:
        ufunc = getattr(xp, _UFUNCS[reduce])
        values = once = values.astype(_combining_dtype(x.dtype, reduce))
        for bit in f"{math.prod(rows) // math.prod(distinct):b}"[1:]:
            values = ufunc(values, values)
            values = ufunc(values, once) if bit == "1" else values
    return xp.empty((*distinct, 0), indices.dtype), xp.asarray(values)


@scatter_nd.workspace
def scatter_nd_workspace(call: Call, _: Layout) -> int:
    x, indices, values = call.given
    rank, reduce = indices.shape[-1], call.attrs["reduce"]
    row = math.prod(x.shape[rank:])
    rows = math.prod(indices.shape[:-1]) if rank else values.size // max(row, 1) + 1
    repeated = 48 * values.size if reduce and not rank else 0
    return 32 * rows + 8 * row + repeated + _write_bytes(x, rows * row, reduce)


@scatter_nd.axes
def scatter_nd_axes(call: Call) -> AxisRule:
    x, indices, values = call.given
    rank = indices.shape[-1]
    of_values: list[AxisMapping] = [
        axis if axis >= rank and length == x.shape[axis] else MIXED
        for axis, length in enumerate(values.shape, x.ndim - values.ndim)
    ]
    of_x: list[AxisMapping] = [*[MIXED] * rank, *range(rank, x.ndim)]
    return AxisRule((tuple(of_x), (MIXED,) * indices.ndim, tuple(of_values)), linear=_linear(call))


@scatter_nd.gradient
def scatter_nd_gradient(
    g: Array, out: Array, x: Array, indices: Array, values: Array, *, reduce: str | None
) -> Any:
    turns = numbered((*indices.shape[:-1], *[1] * (x.ndim - indices.shape[-1])))
    return _gradient(
        g,
        x,
        values,
        turns,
        lambda x, values, reduce: xp.scatter_nd(x, indices, values, reduce),
        lambda x: xp.gather_nd(x, indices),
        reduce,
    )


def _reductions(dtype: DType) -> list[str | None]:
    return [None, "add", "multiply", *["max", "min"] * (kind_of(dtype) != "c")]


@scatter_nd.samples
def scatter_nd_samples(dtype: DType) -> Iterator[Sample]:
    x, indices = Spec((4, 3, 5), dtype), np.array([[[3, 0], [1, -1]], [[-1, 0], [3, -3]]])
    for reduce in _reductions(dtype):
        yield sample(x, indices, Spec((2, 2, 5), dtype), reduce)
    yield sample(x, np.array([[2], [0]], np.uint8), Spec((3, 1), dtype))
    yield sample(x, np.array([1, 2, -2], np.int32), 1, "add")
    yield sample(x, np.zeros((0, 1), np.int64), 1)


@scatter(updates=True)
def scatter_along_axis(
    x: Spec, indices: Spec, values: Spec, axis: Axis = -1, reduce: str | None = None
) -> Spec:
    """A copy of `x` with `values` where `take_along_axis` would read. Repeated indices and
    `reduce` are as for `scatter_nd`."""
    written = take_along_axis.infer(x, indices, axis).shape
    axis = normalize_axis_index(axis, x.ndim)
    if any(written[at] != x.shape[at] for at in range(x.ndim) if at != axis):
        raise InvalidValue("indices must broadcast to the shape of x on the other axes.")
    return _scattered(x, values, written, reduce)


@scatter_along_axis.reference
def scatter_along_axis_reference(
    xp: Any, x: Any, indices: Any, values: Any, *, out: Any, axis: int, reduce: str | None
) -> None:
    axis %= x.ndim
    indices = checked_indices(indices, x.shape[axis])
    if not (indices.size and x.size):
        out[...] = x
        return
    _write(xp, x, _offsets_along(xp, x.shape, indices, axis), values, out, reduce)


def _offsets_along(xp: Any, shape: Shape, indices: Any, axis: int) -> list[Any]:
    """Where `take_along_axis` would read, in a flattened array of `shape`."""
    before, after = shape[:axis], shape[axis + 1 :]
    outer = xp.arange(math.prod(before)).reshape(before + (1,) * (len(shape) - axis))
    inner = xp.arange(math.prod(after)).reshape(after)
    return [outer * (shape[axis] * inner.size), indices % shape[axis] * inner.size, inner]


def _along_axis_bytes(call: Call, reduce: str | None) -> int:
    out, indices, axis = call.out, call[1], call.attrs["axis"] % call.out.ndim
    outer, inner = math.prod(out.shape[:axis]), math.prod(out.shape[axis + 1 :])
    places = outer * indices.shape[axis] * inner
    offsets = 8 * (2 * outer + 3 * indices.size + inner)
    return offsets + _write_bytes(out, places, reduce)


@scatter_along_axis.loop
def scatter_along_axis_loop(call: Call) -> Update | None:
    """With one index, no place is written twice."""
    if call.attrs["reduce"] is not None or call[1].size != 1:
        return None
    axis = call.attrs["axis"] % call.out.ndim
    part = Strided.dense(call[0]).sliced((*[slice(None)] * axis, slice(1)))
    return Update(part, (axis,), OUT_OF_BOUNDS)


@scatter_along_axis.workspace
def scatter_along_axis_workspace(call: Call, _: Layout) -> int:
    return _along_axis_bytes(call, call.attrs["reduce"])


@scatter_along_axis.axes
def scatter_along_axis_axes(call: Call) -> AxisRule:
    axis = call.attrs["axis"] % call.out.ndim
    mappings = (broadcast_mappings(spec, call.out.shape) for spec in call.given)
    others = tuple(
        tuple(MIXED if mapping == axis else mapping for mapping in each) for each in mappings
    )
    return AxisRule(others, linear=_linear(call))


@scatter_along_axis.gradient
def scatter_along_axis_gradient(
    g: Array, out: Array, x: Array, indices: Array, values: Array, *, axis: int, reduce: str | None
) -> Any:
    turns = numbered((indices.shape[axis], *[1] * (x.ndim - 1 - axis % x.ndim)))
    return _gradient(
        g,
        x,
        values,
        turns,
        lambda x, values, reduce: xp.scatter_along_axis(x, indices, values, axis, reduce),
        lambda x: xp.take_along_axis(x, indices, axis),
        reduce,
    )


@scatter_along_axis.samples
def scatter_along_axis_samples(dtype: DType) -> Iterator[Sample]:
    x, indices = Spec((3, 5), dtype), np.array([[4, -1, 0, 4], [1, 2, 3, 0], [2, 2, -3, 1]])
    for reduce in _reductions(dtype):
        yield sample(x, indices, Spec((3, 4), dtype), reduce=reduce)
    yield sample(x, np.array([[2], [0]], np.uint8), Spec((5,), dtype), axis=0)
    yield sample(x, np.array([[-2]]), Spec((3, 1), dtype))
    yield sample(x, np.zeros((3, 0), np.int32), 1)


@scatter(dtypes=FLOATS, promote=table_and_indices)
def sum_by_index(values: Spec, indices: Spec, shape: Dims, axis: Axis = -1) -> Spec:
    """Zeros of `shape`, to which each of `values` is added where `take_along_axis` would read it.

    This is the gradient of a gather.
    """
    totals = Spec(shape, values.dtype)
    taken = take_along_axis.infer(totals, indices, axis).shape
    if values.shape != taken:
        raise InvalidValue(f"values must have the shape {taken}, not {values.shape}.")
    return totals


@sum_by_index.reference
def sum_by_index_reference(
    xp: Any, values: Any, indices: Any, *, out: Any, shape: Dims, axis: int
) -> None:
    indices = checked_indices(indices, out.shape[axis])
    out[...] = 0
    if values.size:
        offsets = _offsets_along(xp, out.shape, indices, axis % out.ndim)
        _write(xp, out, offsets, values, out, "add")


@sum_by_index.workspace
def sum_by_index_workspace(call: Call, _: Layout) -> int:
    return _along_axis_bytes(call, "add")


@sum_by_index.axes
def sum_by_index_axes(call: Call) -> AxisRule:
    values, axis = call[0], call.attrs["axis"] % call.out.ndim

    of_values = tuple(
        at if at != axis and call.out.shape[at] == length else Summed(at)
        for at, length in enumerate(values.shape)
    )
    of_indices = tuple(
        MIXED if length != values.shape[at] else of_values[at]
        for at, length in enumerate(call[1].shape)
    )
    return AxisRule((of_values, of_indices), sized_by="shape", linear=((0,),))


@sum_by_index.gradient
def sum_by_index_gradient(
    g: Array, out: Array, values: Array, indices: Array, *, shape: Dims, axis: int
) -> Any:
    return xp.take_along_axis(g, indices, axis), None


@sum_by_index.samples
def sum_by_index_samples(dtype: DType) -> Iterator[Sample]:
    indices = np.array([[4, -1, 0, 4], [1, 2, 3, 0], [2, 2, -3, 1]])
    yield sample(Spec((3, 4), dtype), indices, (3, 5))
    yield sample(Spec((3, 4, 6), dtype), indices[..., None], (1, 5, 6), axis=1)
    yield sample(Spec((3, 0), dtype), np.zeros((1, 0), np.uint8), (3, 2))
