"""Taking elements by index."""

import functools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from opyard._array.array import Array
from opyard._array.symbol import xp
from opyard._core.dtypes import INT64, DType, kind_of
from opyard._core.errors import InvalidIndex, InvalidType, InvalidValue
from opyard._core.lengths import hint
from opyard._core.spec import Shape, Spec, broadcast_shapes
from opyard_service.ir.rules import MIXED, AxisMapping, AxisRule, Gather, broadcast_mappings
from opyard_service.ops.common import BUILTINS, copied_bytes, positions
from opyard_service.registry.op import Call, Layout, Sample, sample
from opyard_service.registry.signatures import Axis


def table_and_indices(call: Call) -> list[DType]:
    table, indices = call.given[:2]
    # NumPy reads the empty list as floats.
    untyped = (indices.weak or not indices.size) and kind_of(indices.dtype) != "b"
    return [table.dtype, INT64 if untyped else indices.dtype]


def require_integers(indices: Spec) -> None:
    if kind_of(indices.dtype) == "b":
        raise InvalidType("Indices are integers, not bools. For a mask, use nonzero or np.where.")
    if kind_of(indices.dtype) not in "iu":
        raise InvalidIndex(f"Indices must be integers, not {indices}.")


OUT_OF_BOUNDS = "An index is out of bounds for an axis of length {length}."


def checked_indices(indices: Any, length: int) -> Any:
    """Not every array library checks indices, and NumPy wraps a huge uint64."""
    if indices.size and not -length <= int(indices.min()) <= int(indices.max()) < length:
        raise InvalidIndex(OUT_OF_BOUNDS.format(length=length))
    return indices.astype(INT64, copy=False)


def _gather_loop(call: Call) -> Gather | None:
    table, axis = call[0], call.attrs["axis"]
    if axis is None and table.ndim != 1:
        return None
    axis = (axis or 0) % table.ndim
    return Gather((axis,), OUT_OF_BOUNDS)


gather = functools.partial(
    BUILTINS.op,
    promote=table_and_indices,
    non_contiguous=True,
    checked_input=1,
    loop_rule=_gather_loop,
)


@gather(folds_lengths=True)
def take(x: Spec, indices: Spec, axis: Axis | None = None) -> Spec:
    """The entries of `x` at `indices` along `axis`, or of the flattened `x` if that is None.

    A negative index counts from the end. One out of bounds is an error.
    """
    require_integers(indices)
    if axis is None:
        return Spec(indices.shape, x.dtype)
    axis = normalize_axis_index(axis, x.ndim)
    return Spec((*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]), x.dtype)


@take.reference
def take_reference(xp: Any, x: Any, indices: Any, *, out: Any, axis: int | None) -> None:
    indices = checked_indices(indices, x.size if axis is None else x.shape[axis])
    if out.size:
        xp.take(x, indices, axis=axis, out=out, mode="wrap")


@take.workspace
def take_workspace(call: Call, layout: Layout) -> int:
    return copied_bytes(call[0], layout[0]) + 16 * call[1].size


@take.axes
def take_axes(call: Call) -> AxisRule:
    x, indices = call.given
    if call.attrs["axis"] is None:
        return AxisRule(((MIXED,) * x.ndim, tuple(range(indices.ndim))), linear=((0,),))
    axis = call.attrs["axis"] % x.ndim
    of_x: tuple[AxisMapping, ...] = (
        *range(axis),
        MIXED,
        *range(axis + indices.ndim, call.out.ndim),
    )
    return AxisRule((of_x, tuple(range(axis, axis + indices.ndim))), linear=((0,),))


@take.gradient
def take_gradient(g: Array, out: Array, x: Array, indices: Array, *, axis: int | None) -> Any:
    shape = (x.size,) if axis is None else x.shape
    axis = (axis or 0) % len(shape)
    return untaken(g, indices[(None,) * axis], shape, axis).reshape(x.shape), None


def untaken(g: Any, indices: Any, shape: Shape, axis: int) -> Any:
    """The gradient of a table whose `axis` was replaced by the axes of `indices` from there on."""
    if indices.ndim == axis:
        g, indices = xp.expand_dims(g, axis), indices[..., None]
    before, rest = shape[:axis], shape[axis:]
    spread = (*before, *[1] * (indices.ndim - axis - 1), *rest)
    places = indices[(..., *[None] * (len(rest) - 1))]
    return xp.sum_by_index(g, places, spread, axis=indices.ndim - 1)


@take.samples
def take_samples(dtype: DType) -> Iterator[Sample]:
    yield sample(Spec((5, 67), dtype), np.array([[4, 0, -1], [2, 2, -5]]), axis=0)
    yield sample(Spec((5, 67), dtype), np.arange(66, 0, -2, dtype=np.uint8), axis=-1)
    yield sample(Spec((5, 67), dtype), np.array([334, -335, 7], np.int32))
    yield sample(Spec((5,), dtype), np.array(3))
    yield sample(Spec((5, 3), dtype), np.zeros(0, np.int64), axis=0)


def _with_length(spec: Spec, axis: int, length: int) -> tuple[int, ...]:
    return (*spec.shape[:axis], length, *spec.shape[axis + 1 :])


@gather()
def take_along_axis(x: Spec, indices: Spec, axis: Axis = -1) -> Spec:
    """For each row of `x` along `axis`, the entries at that row of `indices`."""
    require_integers(indices)
    axis = normalize_axis_index(axis, x.ndim)
    if indices.ndim != x.ndim:
        raise InvalidValue("x and indices must have the same number of axes.")
    try:
        return Spec(broadcast_shapes(_with_length(x, axis, 1), indices.shape), x.dtype)
    except ValueError:
        raise InvalidIndex("x and indices must broadcast on the other axes.") from None


@take_along_axis.reference
def take_along_axis_reference(xp: Any, x: Any, indices: Any, *, out: Any, axis: int) -> None:
    indices = checked_indices(indices, x.shape[axis])
    if out.size:
        out[...] = xp.take_along_axis(x, indices, axis=axis)


@take_along_axis.workspace
def take_along_axis_workspace(call: Call, _: Layout) -> int:
    return call.out.nbytes + 8 * (call[1].size + sum(call.out.shape))


@take_along_axis.axes
def take_along_axis_axes(call: Call) -> AxisRule:
    of_x, of_indices = (broadcast_mappings(spec, call.out.shape) for spec in call.given)
    axis = call.attrs["axis"] % call.out.ndim
    return AxisRule(((*of_x[:axis], MIXED, *of_x[axis + 1 :]), of_indices), linear=((0,),))


@take_along_axis.gradient
def take_along_axis_gradient(g: Array, out: Array, x: Array, indices: Array, *, axis: int) -> Any:
    if indices.shape[axis] != 1 or out.size > math.prod(x.shape) // max(x.shape[axis], 1):
        return xp.sum_by_index(g, indices, x.shape, axis=axis), None
    # One element of each row, as a loss takes, needs no scatter, and so fuses.
    places = positions(x.shape[axis]).reshape(-1, *[1] * (x.ndim - 1 - axis % x.ndim))
    places = places[(None,) * (axis % x.ndim)]
    return xp.where(xp.take_along_axis(places, indices, axis) == places, g, 0), None


@take_along_axis.samples
def take_along_axis_samples(dtype: DType) -> Iterator[Sample]:
    yield sample(Spec((5, 67), dtype), np.arange(-60, 65).reshape(5, 25))
    yield sample(Spec((5, 67), dtype), np.array([[4], [0], [-2]], np.int16), axis=0)
    yield sample(Spec((2, 1, 5), dtype), np.array([[[4, 4], [0, -1], [1, 0]]]))


def indexed_rank(x: Spec, indices: Spec, batch_dims: int = 0) -> int:
    """How many axes of `x` the batch and the last axis of `indices` stand for."""
    require_integers(indices)
    if not 0 <= batch_dims < indices.ndim:
        raise InvalidValue(f"{indices} has no last axis after {batch_dims} batch axes.")
    if x.shape[:batch_dims] != indices.shape[:batch_dims]:
        raise InvalidValue(f"x and indices differ on their first {batch_dims} axes.")
    if batch_dims + indices.shape[-1] > x.ndim:
        raise InvalidIndex(f"x has too few axes for indices that name {indices.shape[-1]}.")
    return batch_dims + indices.shape[-1]


def row_numbers(xp: Any, indices: Any, lengths: Shape) -> Any:
    """Which element of an array of the shape `lengths` each row of `indices` names, in C order."""
    numbers = xp.zeros(indices.shape[:-1], INT64)
    for axis, length in enumerate(lengths if numbers.size else ()):
        numbers = numbers * length + checked_indices(indices[..., axis], length) % length
    return numbers


@gather(loop_rule=None)
def gather_nd(x: Spec, indices: Spec, batch_dims: int = 0) -> Spec:
    """The entries of `x` that the rows of `indices` name, each with an index for its first axes.

    `x` and `indices` share their first `batch_dims` axes, which the rows then leave out.
    """
    rank = indexed_rank(x, indices, batch_dims)
    return Spec(indices.shape[:-1] + x.shape[rank:], x.dtype)


@gather_nd.reference
def gather_nd_reference(xp: Any, x: Any, indices: Any, *, out: Any, batch_dims: int) -> None:
    rank = batch_dims + indices.shape[-1]
    batch, indexed = x.shape[:batch_dims], x.shape[batch_dims:rank]
    rows = row_numbers(xp, indices, indexed)
    if out.size:
        firsts = xp.arange(math.prod(batch)) * math.prod(indexed)
        rows = rows + firsts.reshape(batch + (1,) * (rows.ndim - batch_dims))
        xp.take(x.reshape(-1, *x.shape[rank:]), xp.asarray(rows), axis=0, out=out, mode="wrap")


@gather_nd.decomposes
def gather_nd_by_takes(x: Array, indices: Array, *, batch_dims: int) -> Any:
    """Each index is checked as it looks up its part of the row's number."""
    rank = indices.shape[-1]
    if batch_dims or not rank or not x.size:
        return ()
    if rank == 1:
        return xp.take(x, indices[..., 0], axis=0)
    lengths = x.shape[:rank]
    if hint(sum(lengths)) > hint(indices.size):
        return ()
    rows = xp.take(xp.arange(lengths[0]), indices[..., 0])
    for axis, length in enumerate(lengths[1:], 1):
        rows = rows * length + xp.take(xp.arange(length), indices[..., axis])
    return xp.take(xp.reshape(x, (math.prod(lengths), *x.shape[rank:])), rows, axis=0)


@gather_nd.workspace
def gather_nd_workspace(call: Call, layout: Layout) -> int:
    return copied_bytes(call[0], layout[0]) + 32 * math.prod(call[1].shape[:-1])


@gather_nd.axes
def gather_nd_axes(call: Call) -> AxisRule:
    indices, batch = call[1], range(call.attrs["batch_dims"])
    of_x = (*batch, *[MIXED] * indices.shape[-1], *range(indices.ndim - 1, call.out.ndim))
    return AxisRule((of_x, (*range(indices.ndim - 1), MIXED)), linear=((0,),))


@gather_nd.gradient
def gather_nd_gradient(g: Array, out: Array, x: Array, indices: Array, *, batch_dims: int) -> Any:
    rank = batch_dims + indices.shape[-1]
    indexed = x.shape[batch_dims:rank]
    rows = xp.gather_nd(numbered(indexed), indices)
    shape = (*x.shape[:batch_dims], math.prod(indexed), *x.shape[rank:])
    return untaken(g, rows, shape, batch_dims).reshape(x.shape), None


def numbered(shape: Shape) -> Any:
    """Each element's place in C order."""
    return xp.reshape(xp.arange(math.prod(shape)), shape)


@gather_nd.samples
def gather_nd_samples(dtype: DType) -> Iterator[Sample]:
    x = Spec((2, 3, 5), dtype)
    yield sample(x, np.array([[[1, 0], [0, -1]], [[-2, 2], [1, 0]]]))
    yield sample(x, np.array([[[2], [0]], [[1], [1]]], np.uint8), batch_dims=1)
    yield sample(x, np.array([1, -1, 4], np.int32))
    yield sample(x, np.zeros((0, 2), np.int64))
