"""Ops that read the same memory in another way. Each is declared by the strides that it gives."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple
from numpy.lib.stride_tricks import as_strided

from opyard._array.array import Array
from opyard._array.symbol import xp
from opyard._core.dtypes import DType
from opyard._core.errors import InvalidValue
from opyard._core.lengths import GUARDS, divides, is_supposed, is_symbolic, same, structure
from opyard._core.spec import Spec, as_shape
from opyard_service.ir.rules import MIXED, AxisMapping, AxisRule, broadcast_mappings
from opyard_service.ir.strides import Strided, is_whole, spelled_out
from opyard_service.ops.common import BUILTINS, passed_on
from opyard_service.registry.op import Call, Op, Sample, sample
from opyard_service.registry.signatures import Axes, Dims, Index


def view(name: str | None = None, **rules: Any) -> Callable[[Callable[..., Any]], Op]:
    """The view family. The function also gives the shape and the reference kernel."""

    def declare(strided: Callable[..., Any]) -> Op:
        @functools.wraps(strided)
        def infer(x: Spec, **attributes: Any) -> Spec:
            return Spec(strided(Strided.anywhere(x), **attributes).shape, x.dtype)

        def reference(xp: Any, x: Any, *, out: Any, **attributes: Any) -> None:
            dense = Strided.dense(Spec(x.shape, bool))
            shape, strides, offset = strided(dense, **attributes)
            out[...] = as_strided(x.ravel()[offset:], shape, [n * x.itemsize for n in strides])

        options = {"non_contiguous": True, "folds_lengths": True, **rules}
        return BUILTINS.op(name, view=strided, reference_kernel=reference, **options)(infer)

    return declare


def _moved(
    mappings: list[AxisMapping] | tuple[AxisMapping, ...], sized_by: str | None = None
) -> AxisRule:
    return AxisRule((tuple(mappings),), sized_by, linear=((0,),))


def _in_the_old_shape(g: Array, out: Array, x: Array, **_: Any) -> Any:
    return xp.reshape(g, x.shape)


@view(gradient_rule=_in_the_old_shape)
def reshape(x: Strided, shape: Dims) -> Strided | None:
    """The same elements, in C order, in another shape. One length may be -1."""
    given = [length for length in shape if length != -1]
    if any(length < 0 for length in given):
        raise InvalidValue(f"The shape {shape} has a negative length other than -1.")
    if len(shape) - len(given) > 1:
        raise InvalidValue(f"The shape {shape} can only specify one unknown dimension.")
    size, known = math.prod(x.shape), math.prod(given)
    if len(given) < len(shape) and known:
        shape = tuple(size // known if length == -1 else length for length in shape)
    if -1 in shape or math.prod(shape) != size:
        raise InvalidValue(f"Cannot reshape an array of size {size} into the shape {shape}.")
    return x.reshaped(as_shape(shape))


@reshape.axes
def reshape_axes(call: Call) -> AxisRule:
    """An axis is kept where equal parts of it become equal parts of one axis of the result."""
    old, new = call[0].shape, call.out.shape
    starts = {structure(math.prod(new[:axis])): axis for axis, n in enumerate(new) if n > 1}
    mappings: list[AxisMapping] = []
    for axis, length in enumerate(old):
        target = starts.get(structure(math.prod(old[:axis])))
        is_kept = target is not None and call.out.size and _share_a_factor(new[target], length)
        mappings.append(target if is_kept else MIXED)
    return _moved(mappings, sized_by="shape")


def _share_a_factor(a: int, b: int) -> bool:
    if is_symbolic((a, b)):
        return not same(b, 1) and (divides(a, b) or divides(b, a))
    return math.gcd(a, b) > 1


@reshape.samples
def reshape_samples(dtype: DType) -> Iterator[Sample]:
    for shape in ((12, 6), (3, 4, 2, -1), (3, 1, 24), (8, 9), -1):
        yield sample(Spec((3, 4, 6), dtype), shape)
    yield sample(Spec((0, 3), dtype), (3, 0, 2))
    yield sample(Spec((1,), dtype), ())


def _order(ndim: int, axes: Axes | None) -> tuple[int, ...]:
    if axes is not None and len(axes) != ndim:
        raise InvalidValue(f"The axes {axes} don't match an array of {ndim} axes.")
    return tuple(range(ndim))[::-1] if axes is None else normalize_axis_tuple(axes, ndim)


@view()
def permute_dims(x: Strided, axes: Axes | None = None) -> Strided:
    """Reorder the axes. With none given, reverse them."""
    return x.with_axes(list(map(x.axes.__getitem__, _order(x.ndim, axes))))


def _new_places(ndim: int, axes: Axes | None) -> list[int]:
    return list(map(_order(ndim, axes).index, range(ndim)))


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
def matrix_transpose(x: Strided) -> Strided:
    """Swap the last two axes."""
    if x.ndim < 2:
        raise InvalidValue(f"A matrix transpose needs at least 2 axes, not {x.ndim}.")
    *batch, rows, columns = x.axes
    return x.with_axes([*batch, columns, rows])


@matrix_transpose.axes
def matrix_transpose_axes(call: Call) -> AxisRule:
    ndim = call[0].ndim
    return _moved([*range(ndim - 2), ndim - 1, ndim - 2])


@matrix_transpose.samples
def matrix_transpose_samples(dtype: DType) -> Iterator[Sample]:
    yield sample(Spec((3, 4, 6), dtype))


@view(gradient_rule=passed_on)
def broadcast_to(x: Strided, shape: Dims) -> Strided:
    """Repeat `x` along new leading axes, and along its axes of length 1."""
    shape = as_shape(shape)
    axes = list(zip([(1, 0)] * (len(shape) - x.ndim) + x.axes, shape, strict=False))
    if x.ndim > len(shape) or any(old != 1 and old != new for (old, _), new in axes):
        raise InvalidValue(f"The shape {x.shape} does not broadcast to {shape}.")
    return x.with_axes([(new, stride) for (_, stride), new in axes])


@broadcast_to.axes
def broadcast_to_axes(call: Call) -> AxisRule:
    return _moved(broadcast_mappings(call[0], call.out.shape), sized_by="shape")


@broadcast_to.samples
def broadcast_to_samples(dtype: DType) -> Iterator[Sample]:
    yield sample(Spec((4, 1), dtype), (3, 4, 6))
    yield sample(Spec((), dtype), (0, 2))


@view(gradient_rule=lambda g, out, x, axis: xp.squeeze(g, axis))
def expand_dims(x: Strided, axis: Axes = 0) -> Strided:  # type: ignore[assignment]
    """Insert axes of length 1."""
    ndim, old = x.ndim + len(axis), iter(x.axes)
    added = normalize_axis_tuple(axis, ndim)
    return x.with_axes([(1, 0) if at in added else next(old) for at in range(ndim)])


@expand_dims.axes
def expand_dims_axes(call: Call) -> AxisRule:
    added = normalize_axis_tuple(call.attrs["axis"], call.out.ndim)
    return _moved([axis for axis in range(call.out.ndim) if axis not in added])


@expand_dims.samples
def expand_dims_samples(dtype: DType) -> Iterator[Sample]:
    yield sample(Spec((3, 4), dtype))
    yield sample(Spec((3, 4), dtype), axis=(1, -1))


@view(gradient_rule=_in_the_old_shape)
def squeeze(x: Strided, axis: Axes | None = None) -> Strided:
    """Remove axes of length 1: those given, or else all."""
    if axis is None:
        if is_supposed(x.shape):
            GUARDS.get().doubts += 1
        return x.with_axes([each for each in x.axes if each[0] != 1])
    # NumPy lets a 0-d array lose its first or last axis.
    removed = () if not x.ndim and axis in ((0,), (-1,)) else normalize_axis_tuple(axis, x.ndim)
    if any(not is_supposed(x.shape[at]) and x.shape[at] != 1 for at in removed):
        raise InvalidValue(f"Cannot squeeze the axes {axis} of {x.shape}: a length is not one.")
    return x.with_axes([each for at, each in enumerate(x.axes) if at not in removed])


@squeeze.axes
def squeeze_axes(call: Call) -> AxisRule:
    x, axis = call[0], call.attrs["axis"]
    if axis is None or not x.ndim:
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
def slice_(x: Strided, key: Index) -> Strided:
    """NumPy's basic indexing. Each item of `key` is an integer, a slice, None or `...`."""
    return x.sliced(key)


def sliced_mappings(ndim: int, key: Index) -> list[AxisMapping]:
    """The axes that `key` takes whole are kept."""
    mappings: list[AxisMapping] = []
    position = 0
    for item in spelled_out(key, ndim):
        if item is not None:
            mappings.append(position if isinstance(item, slice) and is_whole(item) else MIXED)
        position += not isinstance(item, int)
    return mappings


@slice_.axes
def slice_axes(call: Call) -> AxisRule:
    return _moved(sliced_mappings(call[0].ndim, call.attrs["key"]))


@slice_.gradient
def slice_gradient(g: Array, out: Array, x: Array, *, key: Index) -> Any:
    if same(g.size, x.size) and all(getattr(item, "step", None) is None for item in key):
        return xp.reshape(g, x.shape)
    return xp.update_slice(xp.zeros_like(x), g, key)


@slice_.samples
def slice_samples(dtype: DType) -> Iterator[Sample]:
    for key in (np.s_[1:, :, ::2], np.s_[-1, None], np.s_[..., ::-1], np.s_[2, 3, 4], np.s_[:, 9:]):
        yield sample(Spec((3, 4, 6), dtype), key)
