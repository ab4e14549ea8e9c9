"""The reduction family, and its primitives."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from opyard._array.array import Array
from opyard._array.symbol import xp
from opyard._core.dtypes import BOOL, FLOAT64, INT64, DType, kind_of, widened
from opyard._core.errors import InvalidValue
from opyard._core.spec import Shape, Spec
from opyard_service.ir.rules import MIXED, AxisMapping, AxisRule, Fault, Map, Reduce, Summed
from opyard_service.ops.common import (
    BUILTINS,
    broadcast_axes,
    cast,
    copied_bytes,
    on_wide_floats,
    widened_bytes,
)
from opyard_service.registry.op import Call, Layout, Op, Sample, sample
from opyard_service.registry.signatures import Axes, Axis

_OWN_DTYPE = {"b": INT64, "i": INT64, "u": np.dtype("uint64")}
_ACCUMULATORS = {"f": FLOAT64, "c": np.dtype("complex128")}
_SUMMED_AT_ONCE = 2048
_NO_EXTREME = "An axis of length zero has no largest or smallest element."
_COMBINED_BY: dict[str | None, str] = {
    "max": "maximum",
    "min": "minimum",
    "any": "logical_or",
    "all": "logical_and",
}


def total_dtype(dtype: DType) -> DType:
    """Of a sum or a product, unless the call names one."""
    return _OWN_DTYPE.get(kind_of(dtype), dtype)


def accumulator(dtype: DType) -> DType:
    return _ACCUMULATORS.get(kind_of(dtype), dtype)


def _reduced_axes(ndim: int, axis: Axes | int | None) -> tuple[int, ...]:
    return tuple(range(ndim)) if axis is None else normalize_axis_tuple(axis, ndim, "axis")


def reduced_shape(x: Spec, axis: Axes | int | None, keepdims: bool) -> Shape:
    axes = _reduced_axes(x.ndim, axis)
    return tuple(
        1 if at in axes else n for at, n in enumerate(x.shape) if keepdims or at not in axes
    )


def reduced_count(x: Spec | Array, axis: Axes | int | None) -> int:
    return math.prod(x.shape[at] for at in _reduced_axes(x.ndim, axis))


def _axis_rule(call: Call, *, fold: str | None, linear: bool) -> AxisRule:
    x = call[0]
    axes = _reduced_axes(x.ndim, call.attrs["axis"])
    adds = fold == "sum" and kind_of(call.out.dtype) != "b"
    mappings: list[AxisMapping] = [
        (Summed(at) if adds else MIXED)
        if at in axes
        else at - (0 if call.attrs["keepdims"] else len([axis for axis in axes if axis < at]))
        for at in range(x.ndim)
    ]
    is_linear = linear and x.dtype == call.out.dtype
    return AxisRule(
        (tuple(mappings),), linear=((0,),) if is_linear else (), combined_by=_COMBINED_BY.get(fold)
    )


def _loop_rule(kind: str, call: Call) -> Reduce | None:
    if kind in ("sum", "prod") and call.out.dtype == BOOL:
        return None
    return Reduce(kind, tuple(sorted(_reduced_axes(call[0].ndim, call.attrs["axis"]))))


def samples_with_one_axis(dtype: DType) -> Iterator[Sample]:
    yield sample(Spec((5, 67), dtype), axis=-1)
    yield sample(Spec((3, 4, 19), dtype), axis=1, keepdims=True)
    yield sample(Spec((3, 4, 19), dtype))
    yield sample(Spec((0, 3), dtype), axis=1)
    yield sample(Spec((), dtype))


def samples_with_several_axes(dtype: DType) -> Iterator[Sample]:
    yield from samples_with_one_axis(dtype)
    yield sample(Spec((3, 4, 19), dtype), axis=(1, 2), keepdims=True)
    yield sample(Spec((3, 4, 19), dtype), axis=(0, -1))


def _sum_samples(dtype: DType) -> Iterator[Sample]:
    yield from samples_with_several_axes(dtype)
    yield sample(Spec((7, 19), dtype), axis=0)


def reduction(
    *, fold: str | None = None, linear: bool = False, **rules: Any
) -> Callable[[Callable[..., Any]], Op]:
    """The reduction family. `fold` names the op's loop, if it has one."""
    defaults: dict[str, Any] = {
        "non_contiguous": True,
        "axis_rule": functools.partial(_axis_rule, fold=fold, linear=linear),
        "loop_rule": fold and functools.partial(_loop_rule, fold),
        "sample_rule": samples_with_several_axes,
    }
    return BUILTINS.op(**defaults | rules)


def to_requested_dtype(call: Call) -> list[DType]:
    return [call.attrs["dtype"] or call[0].dtype]


def _accumulate(name: str) -> Callable[..., None]:
    def reference(
        xp: Any, x: Any, *, out: Any, axis: Axes | None, dtype: DType | None, keepdims: bool
    ) -> None:
        # NumPy's own float sums drift along any axis but the last, and overflow in 16 bits.
        wide = accumulator(out.dtype)
        if name == "sum" and wide == out.dtype and kind_of(wide) in "fc":
            out[...] = _sum_by_halves(xp, x, _reduced_axes(x.ndim, axis), keepdims)
        else:
            out[...] = getattr(xp, name)(x, axis=axis, dtype=wide, keepdims=keepdims)

    return reference


def _sum_by_halves(xp: Any, x: Any, axes: tuple[int, ...], keepdims: bool) -> Any:
    """For floats that have no wider accumulator. NumPy does this itself only along memory."""
    is_along_memory = x.flags.c_contiguous and min(axes, default=x.ndim) == x.ndim - len(axes)
    at_once = getattr(xp, "SUMMED_AT_ONCE", _SUMMED_AT_ONCE)
    if is_along_memory or not x.size or reduced_count(x, axes) <= at_once:
        return xp.sum(x, axis=axes, keepdims=keepdims)
    longest = max(axes, key=lambda at: x.shape[at])
    before, half = (slice(None),) * longest, x.shape[longest] // 2
    first, second = x[(*before, slice(half))], x[(*before, slice(half, None))]
    return _sum_by_halves(xp, first, axes, keepdims) + _sum_by_halves(xp, second, axes, keepdims)


def _select(name: str) -> Callable[..., None]:
    def reference(xp: Any, x: Any, *, out: Any, axis: Axes | int | None, keepdims: bool) -> None:
        x = x.astype(widened(x.dtype), copy=False)
        out[...] = getattr(xp, name)(x, axis=axis, keepdims=keepdims)

    return reference


def _accumulate_workspace(call: Call, _: Layout) -> int:
    """A sum by halves holds a result at each depth."""
    wide, count = accumulator(call.out.dtype), reduced_count(call[0], call.attrs["axis"])
    is_by_halves = wide == call.out.dtype and kind_of(wide) in "fc" and count > _SUMMED_AT_ONCE
    results = 3 + (count // _SUMMED_AT_ONCE).bit_length() if is_by_halves else 1
    return results * wide.itemsize * call.out.size


def _select_workspace(call: Call, _: Layout) -> int:
    return widened_bytes(call[0], call.out) + call.out.nbytes


def _position_workspace(call: Call, layout: Layout) -> int:
    """NumPy searches only rows that are contiguous."""
    x, axis = call[0], call.attrs["axis"]
    is_last = axis is None or axis % x.ndim == x.ndim - 1
    rows = copied_bytes(x, layout[0]) if is_last else x.nbytes
    return widened_bytes(x) + rows * widened(x.dtype).itemsize // x.dtype.itemsize + call.out.nbytes


def _accumulated(
    x: Spec, axis: Axes | None = None, dtype: DType | None = None, keepdims: bool = False
) -> Spec:
    dtype = dtype or total_dtype(x.dtype)
    return Spec(reduced_shape(x, axis, keepdims), dtype)


def extreme(x: Spec, axis: Axes | None = None, keepdims: bool = False) -> Spec:
    if not reduced_count(x, axis):
        raise InvalidValue(_NO_EXTREME)
    return Spec(reduced_shape(x, axis, keepdims), x.dtype)


@BUILTINS.op(
    internal=True,
    non_contiguous=True,
    axis_rule=broadcast_axes,
    loop_rule=lambda _: Map("{0}", fault=Fault("!{1}", InvalidValue, _NO_EXTREME)),
    gradient_rule=lambda g, *_: (g, None),
)
def of_something(x: Spec, is_any: Spec) -> Spec:
    """The extreme `x` of a selection, or an error if nothing was selected."""
    return Spec.of(x)


@of_something.reference
def of_something_reference(xp: Any, x: Any, is_any: Any, *, out: Any) -> None:
    if not is_any.all():
        raise InvalidValue(_NO_EXTREME)
    out[...] = x


def _position(x: Spec, axis: Axis | None = None, keepdims: bool = False) -> Spec:
    return Spec(extreme(x, None if axis is None else (axis,), keepdims).shape, INT64)


def _truth(x: Spec, axis: Axes | None = None, keepdims: bool = False) -> Spec:
    return Spec(reduced_shape(x, axis, keepdims), BOOL)


def with_reduced_axes(result: Any, x: Array, axis: Axes | None, keepdims: bool) -> Any:
    """What has the shape of a reduction of `x`, made to broadcast with `x`."""
    return result if keepdims else xp.expand_dims(result, _reduced_axes(x.ndim, axis))


def _sum_gradient(g: Array, out: Array, x: Array, *, dtype: DType | None, **over: Any) -> Any:
    return with_reduced_axes(g, x, **over)


@on_wide_floats
def _prod_gradient(g: Array, out: Array, x: Array, *, dtype: DType | None, **over: Any) -> Any:
    """Each element's is the product of the others, found without dividing, since it may be 0."""
    g = with_reduced_axes(g, x, **over)
    axes = _reduced_axes(x.ndim, over["axis"])
    for axis in axes:
        backwards = np.flip(products_before(np.flip(x, axis), axis), axis)
        g = g * (products_before(x, axis) * backwards)
        x = xp.prod(x, axis=axis, keepdims=True)
    return g


def products_before(x: Any, axis: int) -> Any:
    """For each element, the product of those before it along `axis`."""
    outer = [slice(None)] * axis
    first, earlier = x[(*outer, slice(1))], x[(*outer, slice(-1))]
    return xp.concat([xp.ones_like(first), xp.cumulative_prod(earlier, axis=axis)], axis=axis)


def extreme_gradient(g: Array, out: Array, x: Array, **over: Any) -> Any:
    """Elements that tie share it equally."""
    is_extreme = cast(x == with_reduced_axes(out, x, **over), widened(x.dtype))
    count = xp.sum(is_extreme, axis=over["axis"], keepdims=True)
    return is_extreme * (with_reduced_axes(g, x, **over) / count)


_ACCUMULATING: dict[str, Any] = {
    "promote": to_requested_dtype,
    "workspace_rule": _accumulate_workspace,
}
_OF_BOOLS: dict[str, Any] = {"promote": lambda _: [BOOL], "workspace_rule": _select_workspace}
_ADDING = {**_ACCUMULATING, "fold": "sum", "linear": True, "gradient_rule": _sum_gradient}
_MULTIPLYING = {**_ACCUMULATING, "fold": "prod", "gradient_rule": _prod_gradient}
_EXTREME: dict[str, Any] = {"gradient_rule": extreme_gradient, "workspace_rule": _select_workspace}
_ONE_AXIS: dict[str, Any] = {
    "sample_rule": samples_with_one_axis,
    "workspace_rule": _position_workspace,
}

for _name, _infer, _doc, _rules in (
    ("sum", _accumulated, "The sum.", {**_ADDING, "sample_rule": _sum_samples}),
    ("prod", _accumulated, "The product.", _MULTIPLYING),
    ("max", extreme, "The largest element. NaN wins.", {**_EXTREME, "fold": "max"}),
    ("min", extreme, "The smallest element. NaN wins.", {**_EXTREME, "fold": "min"}),
    (
        "argmax",
        _position,
        "The index of the first largest element. NaN wins.",
        {**_ONE_AXIS, "fold": "argmax"},
    ),
    (
        "argmin",
        _position,
        "The index of the first smallest element. NaN wins.",
        {**_ONE_AXIS, "fold": "argmin"},
    ),
    ("any", _truth, "Whether any element is nonzero.", {**_OF_BOOLS, "fold": "any"}),
    ("all", _truth, "Whether every element is nonzero.", {**_OF_BOOLS, "fold": "all"}),
):
    _reference = (_accumulate if _infer is _accumulated else _select)(_name)
    reduction(name=_name, doc=_doc, reference_kernel=_reference, **_rules)(_infer)
