"""Joining tensors, cutting them apart, and replacing a part."""

import functools
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from opyard._array.array import Array
from opyard._array.symbol import xp
from opyard._core.dtypes import DType
from opyard._core.errors import InvalidValue, LimitExceeded
from opyard._core.spec import Spec
from opyard_service.ir.rules import MIXED, AxisMapping, AxisRule, Update, all_but
from opyard_service.ir.strides import Strided, is_whole, span
from opyard_service.ops.common import BUILTINS, common_dtype, other_axes
from opyard_service.ops.creation import blank_array
from opyard_service.ops.views import as_view_key, sliced_mappings
from opyard_service.registry.op import Call, Sample, sample
from opyard_service.registry.signatures import Axis, Index, Ints

MAX_PARTS = 65_536
_MOST_UPDATES = 64


def _first(arrays: list[Spec]) -> Spec:
    if not arrays:
        raise InvalidValue("There must be at least one array to join.")
    return arrays[0]


def _along(axis: int, part: slice) -> Index:
    return (*[slice(None)] * axis, part)


def _all_inputs(call: Call) -> tuple[tuple[int, ...], ...]:
    return (tuple(range(len(call.inputs))),)


@BUILTINS.op(promote=common_dtype, non_contiguous=True, folds_lengths=True)
def concat(arrays: list[Spec], axis: Axis = 0) -> Spec:
    """Join arrays along an axis that they have."""
    first = _first(arrays)
    axis = normalize_axis_index(axis, first.ndim)
    before, after = first.shape[:axis], first.shape[axis + 1 :]
    for x in arrays:
        if (x.ndim, x.shape[:axis], x.shape[axis + 1 :]) != (first.ndim, before, after):
            raise InvalidValue(f"{first} and {x} differ on an axis other than {axis}.")
    return Spec((*before, sum(x.shape[axis] for x in arrays), *after), first.dtype)


@concat.reference
def concat_reference(xp: Any, arrays: list[Any], *, out: Any, axis: int) -> None:
    xp.concatenate(arrays, axis=axis, out=out)


@concat.decomposes
def concat_by_updates(arrays: list[Array], *, axis: int) -> Any:
    """So each part is computed straight into its place."""
    if len(arrays) > _MOST_UPDATES:
        return ()
    first, axis = arrays[0], axis % arrays[0].ndim
    ends = list(itertools.accumulate((x.shape[axis] for x in arrays), initial=0))
    result = blank_array((*first.shape[:axis], ends[-1], *first.shape[axis + 1 :]), first.dtype)
    for x, part in zip(arrays, itertools.pairwise(ends), strict=True):
        result = xp.update_slice(result, x, _along(axis, slice(*part))) if x.size else result
    return result


@concat.axes
def concat_axes(call: Call) -> AxisRule:
    mappings = all_but(call.out, call.attrs["axis"])
    return AxisRule((mappings,) * len(call.inputs), linear=_all_inputs(call))


@concat.gradient
def concat_gradient(g: Array, out: Array, arrays: list[Array], *, axis: int) -> Any:
    ends = itertools.accumulate(x.shape[axis] for x in arrays)
    return [g[_along(axis % g.ndim, slice(*part))] for part in itertools.pairwise((0, *ends))]


@concat.samples
def concat_samples(dtype: DType) -> Iterator[Sample]:
    yield sample([Spec((3, 4), dtype), Spec((2, 4), dtype)])
    yield sample([Spec((3, 4), dtype), Spec((3, 0), dtype), Spec((3, 1), dtype)], axis=-1)


@BUILTINS.op(promote=common_dtype)
def stack(arrays: list[Spec], axis: int = 0) -> Spec:
    """Join arrays of one shape along a new axis."""
    first = _first(arrays)
    axis = normalize_axis_index(axis, first.ndim + 1)
    if other := next((x for x in arrays if x.shape != first.shape), None):
        raise InvalidValue(f"{first} and {other} differ in shape.")
    return Spec((*first.shape[:axis], len(arrays), *first.shape[axis:]), first.dtype)


@BUILTINS.expander(stack)
def stack_by_concat(arrays: list[Array], *, axis: int) -> Any:
    return xp.concat([xp.expand_dims(x, axis) for x in arrays], axis=axis)


@stack.axes
def stack_axes(call: Call) -> AxisRule:
    added = call.attrs["axis"] % call.out.ndim
    mappings = tuple(axis for axis in range(call.out.ndim) if axis != added)
    return AxisRule((mappings,) * len(call.inputs), linear=_all_inputs(call))


@stack.samples
def stack_samples(dtype: DType) -> Iterator[Sample]:
    yield sample([Spec((3, 4), dtype)] * 2)
    yield sample([Spec((3, 4), dtype)] * 3, axis=-1)
    yield sample([Spec((), dtype)] * 2)


def _check_parts(count: int) -> None:
    if count > MAX_PARTS:
        raise LimitExceeded(f"split makes at most {MAX_PARTS} parts, not {count}.")


def _parts(sections: Ints) -> list[slice]:
    _check_parts(len(sections) + 1)
    return [slice(start, stop) for start, stop in itertools.pairwise((0, *sections, None))]


@BUILTINS.op(variadic_output=True)
def split(x: Spec, sections: Ints, axis: Axis = 0) -> list[Spec]:
    """Cut `x` at the positions `sections`, or, given one integer, into that many equal parts."""
    axis = normalize_axis_index(axis, x.ndim)
    lengths = [span(part, x.shape[axis])[1] for part in _parts(sections)]
    return [Spec((*x.shape[:axis], n, *x.shape[axis + 1 :]), x.dtype) for n in lengths]


@BUILTINS.function("split")
def split_evenly(x: Array, sections: int, axis: Axis = 0) -> Any:
    length = x.shape[normalize_axis_index(axis, x.ndim)]
    if sections <= 0 or length % sections:
        raise InvalidValue(
            f"An axis of length {length} does not split into {sections} equal parts."
        )
    _check_parts(sections)
    return xp.split(x, [part * length // sections for part in range(1, sections)], axis=axis)


@BUILTINS.expander(split)
def split_by_slices(x: Array, *, sections: Ints, axis: int) -> list[Array]:
    return [x[_along(axis % x.ndim, part)] for part in _parts(sections)]


@split.axes
def split_axes(call: Call) -> AxisRule:
    return other_axes(call, linear=((0,),))


@split.gradient
def split_gradient(g: list[Array], out: list[Array], x: Array, *, sections: Ints, axis: int) -> Any:
    if sum(each.size for each in g) == x.size:
        return xp.concat(g, axis=axis)
    # Positions that go backwards make parts that overlap.
    keys = (_along(axis % x.ndim, part) for part in _parts(sections))
    placed = (xp.update_slice(xp.zeros_like(x), *each) for each in zip(g, keys, strict=True))
    return functools.reduce(xp.add, placed)


@split.samples
def split_samples(dtype: DType) -> Iterator[Sample]:
    yield sample(Spec((4, 6), dtype), [1, 4, 9], axis=-1)
    yield sample(Spec((4, 6), dtype), 2)
    yield sample(Spec((4, 6), dtype), [3, 1])


@BUILTINS.op(promote=lambda call: [call[0].dtype] * 2, non_contiguous=True, updates=True)
def update_slice(x: Spec, values: Spec, key: Index) -> Spec:
    """A copy of `x` after `x[key] = values`, where `key` is as for `slice`."""
    region = Strided.anywhere(x).sliced(key).shape
    extra = max(values.ndim - len(region), 0)
    padded = (1,) * extra + region
    lengths = zip(reversed(values.shape), reversed(padded), strict=False)
    if any(given not in (1, wanted) for given, wanted in lengths):
        raise InvalidValue(f"Values of shape {values.shape} do not broadcast to {region}.")
    return Spec.of(x)


@update_slice.reference
def update_slice_reference(xp: Any, x: Any, values: Any, *, out: Any, key: Index) -> None:
    if out is not x:
        out[...] = x
    out[as_view_key(key)] = values


@update_slice.loop
def update_slice_loop(call: Call) -> Update | None:
    part = Strided.dense(call[0]).sliced(call.attrs["key"])
    return Update(part) if all(part.shape) else None


@update_slice.decomposes
def whole_update(x: Array, values: Array, *, key: Index) -> Any:
    """One that replaces everything has no use for `x`."""
    if not all(item is ... or (isinstance(item, slice) and is_whole(item)) for item in key):
        return ()
    return xp.broadcast_to(values[(0,) * (values.ndim - x.ndim) + (...,)], x.shape)


@update_slice.axes
def update_slice_axes(call: Call) -> AxisRule:
    x, values = call.given
    region = Strided.anywhere(x).sliced(call.attrs["key"]).ndim
    in_region = sliced_mappings(x.ndim, call.attrs["key"])
    whole = {place: axis for axis, place in enumerate(in_region) if place is not MIXED}
    of_values: list[AxisMapping] = [
        whole[place] if place in whole and length == x.shape[whole[place]] else MIXED
        for place, length in enumerate(values.shape, region - values.ndim)
    ]
    of_x = tuple(axis if axis in whole.values() else MIXED for axis in range(x.ndim))
    return AxisRule((of_x, tuple(of_values)), linear=_all_inputs(call))


@update_slice.gradient
def update_slice_gradient(g: Array, out: Array, x: Array, values: Array, *, key: Index) -> Any:
    region = xp.slice(g, key)
    return xp.update_slice(g, 0, key), region[(None,) * (values.ndim - region.ndim)]


@update_slice.samples
def update_slice_samples(dtype: DType) -> Iterator[Sample]:
    x = Spec((3, 4, 6), dtype)
    yield sample(x, Spec((2, 4, 3), dtype), np.s_[1:, :, ::2])
    yield sample(x, Spec((6,), dtype), np.s_[:, -1])
    yield sample(x, 1, np.s_[0, 1, 2])
