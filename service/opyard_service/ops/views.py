"""Ops that read the same memory in another way. Each is declared by NumPy's own view."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from opyard._array.array import Array
from opyard._array.symbol import xp
from opyard._core.dtypes import DType, NDArray
from opyard._core.errors import InvalidValue
from opyard._core.spec import Spec, as_shape
from opyard_service.ir.rules import MIXED, AxisMapping, AxisRule, broadcast_mappings
from opyard_service.ops.common import BUILTINS, passed_on
from opyard_service.registry.op import Call, Op, Sample, sample
from opyard_service.registry.signatures import Axes, Dims, Index


def view(name: str | None = None, **rules: Any) -> Callable[[Callable[..., Any]], Op]:
    """The view family. The function also gives the shape, from an array with no memory."""

    def declare(numpy_view: Callable[..., Any]) -> Op:
        @functools.wraps(numpy_view)
        def infer(x: Spec, **attributes: Any) -> Spec:
            return Spec(numpy_view(np.broadcast_to(False, x.shape), **attributes).shape, x.dtype)

        def reference(xp: Any, x: Any, *, out: Any, **attributes: Any) -> None:
            out[...] = numpy_view(x.copy(), **attributes)

        return BUILTINS.op(
            name, view=numpy_view, reference_kernel=reference, non_contiguous=True, **rules
        )(infer)

    return declare


def _moved(
    mappings: list[AxisMapping] | tuple[AxisMapping, ...], sized_by: str | None = None
) -> AxisRule:
    return AxisRule((tuple(mappings),), sized_by, linear=((0,),))


def _in_the_old_shape(g: Array, out: Array, x: Array, **_: Any) -> Any:
    return xp.reshape(g, x.shape)


@view(gradient_rule=_in_the_old_shape)
def reshape(x: NDArray, shape: Dims) -> NDArray | None:
    """The same elements, in C order, in another shape. One length may be -1."""
    if min(shape, default=0) < -1:
        raise InvalidValue(f"The shape {shape} has a negative length other than -1.")
    shape = np.broadcast_to(False, x.shape).reshape(shape).shape
    try:
        return x.reshape(shape, copy=False)
    except ValueError:
        return None


@reshape.axes
def reshape_axes(call: Call) -> AxisRule:
    """An axis is kept where equal parts of it become equal parts of one axis of the result."""
    old, new = call[0].shape, call.out.shape
    starts = {math.prod(new[:axis]): axis for axis, length in enumerate(new) if length > 1}
    mappings: list[AxisMapping] = []
    for axis, length in enumerate(old):
        target = starts.get(math.prod(old[:axis])) if length > 1 and call.out.size else None
        mappings.append(
            target if target is not None and math.gcd(new[target], length) > 1 else MIXED
        )
    return _moved(mappings, sized_by="shape")


@reshape.samples
def reshape_samples(dtype: DType) -> Iterator[Sample]:
    for shape in ((12, 6), (3, 4, 2, -1), (3, 1, 24), (8, 9), -1):
        yield sample(Spec((3, 4, 6), dtype), shape)
    yield sample(Spec((0, 3), dtype), (3, 0, 2))
    yield sample(Spec((1,), dtype), ())


@view()
def permute_dims(x: NDArray, axes: Axes | None = None) -> NDArray:
    """Reorder the axes. With none given, reverse them."""
    return x.transpose(axes)


def _new_places(ndim: int, axes: Axes | None) -> list[int]:
    order = tuple(range(ndim))[::-1] if axes is None else normalize_axis_tuple(axes, ndim)
    return [order.index(axis) for axis in range(ndim)]


@permute_dims.axes
def permute_dims_axes(call: Call) -> AxisRule:
    return _moved(tuple(_new_places(call[0].ndim, call.attrs["axes"])))


@permute_dims.gradient
def permute_dims_gradient(g: Array, out: Array, x: Array, *, axes: Axes | None) -> Any:
    return xp.permute_dims(g, _new_places(x.ndim, axes))


@permute_dims.samples
def permute_dims_samples(dtype: DType) -> Iterator[Sample]:
    yield sample(Spec((3, 4, 6), dtype), (1, -1, 0))
    yield sample(Spec((3, 4, 6), dtype))
    yield sample(Spec((0, 3), dtype), (1, 0))


@view(gradient_rule=lambda g, *_: g.mT)
def matrix_transpose(x: NDArray) -> NDArray:
    """Swap the last two axes."""
    return x.mT


@matrix_transpose.axes
def matrix_transpose_axes(call: Call) -> AxisRule:
    ndim = call[0].ndim
    return _moved([*range(ndim - 2), ndim - 1, ndim - 2])


@matrix_transpose.samples
def matrix_transpose_samples(dtype: DType) -> Iterator[Sample]:
    yield sample(Spec((3, 4, 6), dtype))


@view(gradient_rule=passed_on)
def broadcast_to(x: NDArray, shape: Dims) -> NDArray:
    """Repeat `x` along new leading axes, and along its axes of length 1."""
    try:
        return np.broadcast_to(x, as_shape(shape))
    except ValueError:
        raise InvalidValue(f"The shape {x.shape} does not broadcast to {shape}.") from None


@broadcast_to.axes
def broadcast_to_axes(call: Call) -> AxisRule:
    return _moved(broadcast_mappings(call[0], call.out.shape), sized_by="shape")


@broadcast_to.samples
def broadcast_to_samples(dtype: DType) -> Iterator[Sample]:
    yield sample(Spec((4, 1), dtype), (3, 4, 6))
    yield sample(Spec((), dtype), (0, 2))


@view(gradient_rule=lambda g, out, x, axis: xp.squeeze(g, axis))
def expand_dims(x: NDArray, axis: Axes = 0) -> NDArray:  # type: ignore[assignment]
    """Insert axes of length 1."""
    return np.expand_dims(x, axis)


@expand_dims.axes
def expand_dims_axes(call: Call) -> AxisRule:
    added = normalize_axis_tuple(call.attrs["axis"], call.out.ndim)
    return _moved([axis for axis in range(call.out.ndim) if axis not in added])


@expand_dims.samples
def expand_dims_samples(dtype: DType) -> Iterator[Sample]:
    yield sample(Spec((3, 4), dtype))
    yield sample(Spec((3, 4), dtype), axis=(1, -1))


@view(gradient_rule=_in_the_old_shape)
def squeeze(x: NDArray, axis: Axes | None = None) -> NDArray:
    """Remove axes of length 1: those given, or else all."""
    return x.squeeze(axis)


@squeeze.axes
def squeeze_axes(call: Call) -> AxisRule:
    x, axis = call[0], call.attrs["axis"]
    if axis is None:
        # A piece of length 1 would lose the axis that it was cut along.
        return _moved([MIXED] * x.ndim)
    removed, kept = normalize_axis_tuple(axis, x.ndim), iter(range(x.ndim))
    return _moved([MIXED if at in removed else next(kept) for at in range(x.ndim)])


@squeeze.samples
def squeeze_samples(dtype: DType) -> Iterator[Sample]:
    yield sample(Spec((3, 1, 4, 1), dtype), axis=1)
    yield sample(Spec((3, 1, 4, 1), dtype))


def as_view_key(key: Index) -> Index:
    """With an ellipsis, NumPy gives a view even of a single element."""
    return key if any(item is Ellipsis for item in key) else (*key, ...)


@view("slice")
def slice_(x: NDArray, key: Index) -> NDArray:
    """NumPy's basic indexing. Each item of `key` is an integer, a slice, None or `...`."""
    return x[as_view_key(key)]


def sliced_mappings(ndim: int, key: Index) -> list[AxisMapping]:
    """The axes that `key` takes whole are kept."""
    key = as_view_key(key)
    whole = [slice(None)] * (ndim - sum(item is not None and item is not ... for item in key))
    mappings: list[AxisMapping] = []
    position = 0
    for item in (each for given in key for each in (whole if given is ... else [given])):
        if item is not None:
            mappings.append(position if item == slice(None) else MIXED)
        position += not isinstance(item, int)
    return mappings


@slice_.axes
def slice_axes(call: Call) -> AxisRule:
    return _moved(sliced_mappings(call[0].ndim, call.attrs["key"]))


@slice_.gradient
def slice_gradient(g: Array, out: Array, x: Array, *, key: Index) -> Any:
    if g.size == x.size and all(getattr(item, "step", None) is None for item in key):
        return xp.reshape(g, x.shape)
    return xp.update_slice(xp.zeros_like(x), g, key)


@slice_.samples
def slice_samples(dtype: DType) -> Iterator[Sample]:
    for key in (np.s_[1:, :, ::2], np.s_[-1, None], np.s_[..., ::-1], np.s_[2, 3, 4], np.s_[:, 9:]):
        yield sample(Spec((3, 4, 6), dtype), key)
