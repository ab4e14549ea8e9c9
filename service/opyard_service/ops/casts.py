"""Copies and changes of dtype."""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

from opyard._core.dtypes import (
    FLOAT64,
    HALVES,
    INT64,
    DType,
    as_dtype,
    kind_of,
    name_of,
    widened,
)
from opyard._core.errors import InvalidValue, OutOfRange
from opyard._core.spec import Spec
from opyard._core.wire.tensors import fitted
from opyard_service.ir.rules import AxisRule, Fault, Map, all_but, each_part
from opyard_service.ops.common import (
    BUILTINS,
    broadcast_axes,
    elementwise_workspace,
    passed_on,
    unary_samples,
    uncast,
)
from opyard_service.registry.op import Call, Sample, sample


def _assign(xp: Any, x: Any, *, out: Any, **_: Any) -> None:
    out[...] = x


AS_IT_IS: dict[str, Any] = {
    "non_contiguous": True,
    "folds_lengths": True,
    "reference_kernel": _assign,
    "axis_rule": functools.partial(broadcast_axes, linear=((0,),)),
    "loop_rule": lambda call: Map(
        each_part("{0.part}") if kind_of(call.out.dtype) == "c" else "{0}"
    ),
    "gradient_rule": passed_on,
    "sample_rule": unary_samples,
}


@BUILTINS.op(**AS_IT_IS)
def copy(x: Spec) -> Spec:
    """A contiguous copy."""
    return Spec.of(x)


@BUILTINS.op(**AS_IT_IS, is_identity=lambda _: True)
def as_weak(x: Spec) -> Spec:
    """The same values, which from here on promote as a Python number does."""
    return Spec(x.shape, x.dtype, weak=True)


@BUILTINS.op(
    promote=uncast,
    non_contiguous=True,
    axis_rule=broadcast_axes,
    gradient_rule=passed_on,
    is_identity=lambda call: call[0].dtype == call.out.dtype,
    folds_lengths=True,
    workspace_rule=elementwise_workspace,
)
def astype(x: Spec, dtype: DType) -> Spec:
    """Cast to `dtype`. Floats round to the nearest, and toward zero when they become integers."""
    return Spec(x.shape, dtype)


def _integer_range(dtype: DType) -> tuple[str, float, float]:
    """A float becomes an integer by way of this dtype, if it lies within these bounds.

    C leaves other floats undefined. These are the results that NumPy gives on x86-64, and every
    kernel gives them: the lowest value of that dtype, wrapped to the target.
    """
    if name_of(dtype) == "uint64":
        return "int64", -(2.0**63), 2.0**64
    bits = 64 if name_of(dtype) in ("int64", "uint32") else 32
    return f"int{bits}", -(2.0 ** (bits - 1)), 2.0 ** (bits - 1)


@astype.reference
def astype_reference(xp: Any, x: Any, *, out: Any, dtype: DType) -> None:
    if x.dtype == object:  # lengths, which are only folded where they fit
        out[...] = x
        return
    if x.dtype.kind == "c" and kind_of(dtype) not in "bc":
        x = x.real
    if kind_of(x.dtype) == "f" and kind_of(dtype) in "iu":
        via, low, high = _integer_range(dtype)
        x = x.astype(FLOAT64)
        x = xp.where((x >= low) & (x < high), x, low)
        x = xp.where(x >= 2.0**63, x - 2.0**64, x).astype(via)
    xp.copyto(out, x.astype(widened(x.dtype), copy=False), casting="unsafe")


@astype.loop
def astype_loop(call: Call) -> Map:
    source, target = call[0].dtype, call.out.dtype
    if kind_of(source) != "c":
        is_complex = kind_of(target) == "c"
        return Map(
            (_cast(source, np.finfo(target).dtype), "0") if is_complex else _cast(source, target)
        )
    if kind_of(target) == "c":
        return Map(each_part("{0.part}"))
    if kind_of(target) == "b":
        return Map(("({0.real} != 0) | ({0.imag} != 0)",))
    return Map((_cast(np.finfo(source).dtype, target).replace("{0}", "{0.real}"),))


def _cast(source: DType, target: DType) -> str:
    """The scalar code, between real dtypes."""
    if kind_of(target) == "b":
        return "{0} != 0"
    if kind_of(source) == "f" and kind_of(target) in "iu":
        via, low, high = _integer_range(target)
        signed = f"({via}_t)(({{0}} >= {low!r}) & ({{0}} < {-low!r}) ? {{0}} : {low!r})"
        upper_half = f"{{0}} >= {-low!r} && {{0}} < {high!r} ? (uint64_t){{0}} : "
        return upper_half + signed if high > -low else signed
    if name_of(target) == "bfloat16" and name_of(source) in ("int64", "uint64"):
        # A double lacks the last 11 bits, so they are first folded into the bit above them.
        folded = "({0} | (({0} & 0x7ff) + 0x7ff)) & ~0x7ff"
        return f"to_odd_float(fabs((double){{0}}) < 0x1p53 ? {{0}} : {folded})"
    if name_of(target) in HALVES and source.itemsize >= 4 and source != np.float32:
        return "to_odd_float({0})"  # so that rounding twice is rounding once
    return "to_double({0})" if (source, target) == (INT64, FLOAT64) else "{0}"


@astype.samples
def astype_samples(dtype: DType) -> Iterator[Sample]:
    for target in ("float32", "bool", "int8", "uint32", "int64", "uint64", "float16", "complex64"):
        yield sample(Spec((5, 67), dtype), target)
    yield sample(Spec((5, 67), dtype), as_dtype("bfloat16"))
    yield sample(Spec((0, 3), dtype), "float64")


@BUILTINS.op(no_grad=True, workspace_rule=lambda call, _: call.out.size * (call.out.dtype == bool))
def bitcast(x: Spec, dtype: DType) -> Spec:
    """The same bytes as another dtype. If that has another width, the last axis gets another
    length. Any byte but 0 is a true bool."""
    if x.dtype.itemsize == dtype.itemsize:
        return Spec(x.shape, dtype)
    if not x.shape or (row := x.shape[-1] * x.dtype.itemsize) % dtype.itemsize:
        raise InvalidValue(f"The last axis of {x} is no whole number of {name_of(dtype)}.")
    return Spec((*x.shape[:-1], row // dtype.itemsize), dtype)


@bitcast.reference
def bitcast_reference(xp: Any, x: Any, *, out: Any, dtype: DType) -> None:
    if out.size:
        data = x.reshape(-1).view(np.uint8)
        out[...] = (data != 0 if kind_of(dtype) == "b" else data.view(dtype)).reshape(out.shape)


@bitcast.axes
def bitcast_axes(call: Call) -> AxisRule:
    x, is_resized = call[0], call[0].dtype.itemsize != call.out.dtype.itemsize
    return AxisRule((all_but(x, *[x.ndim - 1] * is_resized),))


@bitcast.samples
def bitcast_samples(dtype: DType) -> Iterator[Sample]:
    for target in ("uint8", "int32", "uint64"):
        yield sample(Spec((5, 24), dtype), target)
    yield sample(Spec((0, 8), dtype), "float32")


# Weak numbers come with the request, so they are checked before they go to a GPU.
@BUILTINS.op(
    internal=True,
    cpu_only=True,
    folds_lengths=True,
    checks_data=lambda call: bool(call[0].shape) or kind_of(call[0].dtype) not in "iu",
    promote=uncast,
    non_contiguous=True,
    axis_rule=broadcast_axes,
    gradient_rule=passed_on,
    workspace_rule=elementwise_workspace,
)
def fit(x: Spec, dtype: DType, in_region: bool = False) -> Spec:
    """Give weak numbers a dtype. A value that it cannot hold is an error."""
    return Spec(x.shape, dtype)


@fit.reference
def fit_reference(xp: Any, x: Any, *, out: Any, dtype: DType, in_region: bool) -> None:
    out[...] = x if x.dtype == object else fitted(x, dtype)


@fit.loop
def fit_loop(call: Call) -> Map | None:
    """Its error cannot name the value, so it serves only where Python would slow a loop."""
    if not call.attrs["in_region"] or call[0].dtype != INT64 or kind_of(call.out.dtype) not in "iu":
        return None
    limits = np.iinfo(call.out.dtype)
    when = f"({{0}} < {limits.min}) | ({{0}} > {min(limits.max, 2**63 - 1)})"
    message = f"A Python integer does not fit in {name_of(call.out.dtype)}."
    return Map("{0}", fault=Fault(when, OutOfRange, message))
