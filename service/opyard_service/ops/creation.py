"""Tensors made from attributes alone."""

import functools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from opyard._array.array import Array
from opyard._array.symbol import xp
from opyard._core.dtypes import FLOAT64, INT64, DType, kind_of, widened
from opyard._core.errors import InvalidType, InvalidValue
from opyard._core.lengths import is_supposed, is_symbolic, same, supposed_length
from opyard._core.spec import Shape, Spec
from opyard_service.ir.builder import internal_call, recording_builder
from opyard_service.ir.rules import AxisRule, Map
from opyard_service.ops.common import BUILTINS, broadcast_axes, cast, unary_samples
from opyard_service.registry.op import Call, Sample, sample
from opyard_service.registry.signatures import Dims, Header, Number

_MADE_AT_ONCE = 2**16
_SPACED = """
INLINE {real} spaced{f}({real} first, {real} second, {real} index) {
  const {real} later = first + index * (second - first);
  return choose{f}(index == 0, first, choose{f}(index == 1, second, later));
}
"""


def _any_piece(_: object) -> AxisRule:
    return AxisRule((), sized_by="shape")


def fill_dtype(fill_value: Number, dtype: DType | None) -> DType:
    """Also raises what NumPy does for a value that the dtype cannot hold."""
    if is_symbolic(fill_value) and kind_of(dtype or INT64) in "ifc":
        dtype = dtype or INT64
        if kind_of(dtype) != "i" or np.iinfo(dtype).min <= fill_value <= np.iinfo(dtype).max:  # type: ignore[operator]
            return dtype
    dtype = dtype or np.array(fill_value).dtype
    with np.errstate(all="ignore"):
        np.array(fill_value, widened(dtype))
    return dtype


@BUILTINS.op(axis_rule=_any_piece)
def full(shape: Dims, fill_value: Number, dtype: DType | None = None) -> Spec:
    """An array of one value, which also gives the dtype if none is given."""
    return Spec(shape, fill_dtype(fill_value, dtype))


@full.reference
def full_reference(xp: Any, *, out: Any, fill_value: Number, **_: Any) -> None:
    out[...] = on_device(xp, as_element(fill_value, out.dtype))


@full.decomposes
def by_broadcast(*, shape: Dims, fill_value: Number, dtype: DType | None) -> Any:
    """It then takes no memory, unless a kernel or the caller needs that."""
    return xp.broadcast_to(as_element(fill_value, fill_dtype(fill_value, dtype)), shape)


def on_device(xp: Any, element: Any) -> Any:
    """By way of a vector, since CuPy turns a lone -0.0 into 0.0."""
    return xp.asarray(element[None])[0, ...]


def as_element(value: Number, dtype: DType) -> Any:
    if is_symbolic(value):
        return xp.astype(value, dtype)
    with np.errstate(all="ignore"):
        return np.asarray(value).astype(dtype)


@BUILTINS.op(internal=True, axis_rule=_any_piece)
def blank(shape: Dims, dtype: DType) -> Spec:
    """Memory as it was found. Updates must replace all of it before anything else reads it."""
    return Spec(shape, dtype)


def blank_array(shape: Shape, dtype: DType) -> Any:
    return internal_call(blank, shape=shape, dtype=dtype)[0]


@full.samples
def full_samples(dtype: DType) -> Iterator[Sample]:
    yield sample((3, 4), 7, dtype)
    yield sample((), 2.5)


@BUILTINS.op(axis_rule=broadcast_axes)
def full_like(x: Header, fill_value: Number, dtype: DType | None = None) -> Spec:
    """An array of one value, with the shape of `x` and by default its dtype."""
    return Spec(x.shape, fill_dtype(fill_value, dtype or x.dtype))


@BUILTINS.expander(full_like)
def full_like_by_full(x: Array, *, fill_value: Number, dtype: DType | None) -> Any:
    return xp.full(x.shape, fill_value, dtype or x.dtype)


@full_like.samples
def full_like_samples(dtype: DType) -> Iterator[Sample]:
    yield sample(Spec((3, 4), dtype), 7)
    yield sample(Spec((3, 4), dtype), 2.5, "float32")


def _declare_filled(name: str, value: int) -> None:
    def filled(shape: Dims, dtype: DType | None = None) -> Spec:
        return Spec(shape, dtype or FLOAT64)

    def filled_like(x: Header, dtype: DType | None = None) -> Spec:
        return Spec(x.shape, dtype or x.dtype)

    def by_full(x: Array, *, dtype: DType | None) -> Any:
        return xp.full(x.shape, value, dtype or x.dtype)

    BUILTINS.op(
        name,
        doc=f"An array of {name}, float64 by default.",
        reference_kernel=functools.partial(full_reference, fill_value=value),
        decomposition=lambda shape, dtype: by_broadcast(
            shape=shape, fill_value=value, dtype=dtype or FLOAT64
        ),
        axis_rule=_any_piece,
        sample_rule=lambda dtype: [sample((3, 4), dtype), sample(0)],
    )(filled)
    like = BUILTINS.op(
        f"{name}_like",
        doc=f"An array of {name}, with the shape of `x` and by default its dtype.",
        axis_rule=broadcast_axes,
        sample_rule=unary_samples,
    )(filled_like)
    BUILTINS.expander(like)(by_full)


_declare_filled("zeros", 0)
_declare_filled("ones", 1)


@BUILTINS.op(axis_rule=lambda _: AxisRule(()))
def arange(
    start: Number, stop: Number | None = None, step: Number = 1, dtype: DType | None = None
) -> Spec:
    """From `start` up to `stop` in steps of `step`. Given one number, from 0 up to it."""
    bounds: tuple[Any, ...] = (0, start, step) if stop is None else (start, stop, step)
    if any(isinstance(each, complex) for each in bounds) or (dtype and kind_of(dtype) == "b"):
        raise InvalidType("arange does not take complex bounds, or make bool, on cpu or cuda.")
    if step == 0 or not all(isinstance(each, int) or math.isfinite(each) for each in bounds):
        raise InvalidValue("The bounds must be finite, and the step must not be zero.")
    first, end, stride = bounds
    is_whole = all(isinstance(each, int) for each in bounds)
    dtype = dtype or (INT64 if is_whole else FLOAT64)
    if is_supposed(bounds):
        return Spec((end if same((first, stride), (0, 1)) else supposed_length(),), dtype)
    count = max(-((first - end) // stride) if is_whole else math.ceil((end - first) / stride), 0)
    for early in [first, first + stride][: min(2, count)]:
        fill_dtype(early, dtype)
    return Spec((count,), dtype)


def _first_two(start: Any, stop: Any, step: Any, count: int, dtype: DType) -> list[Any]:
    """As in NumPy, these values, once rounded to the result's dtype, fix all the rest."""
    first = 0 if stop is None else start
    real = np.finfo(dtype).dtype if kind_of(dtype) == "c" else dtype
    return [as_element(each, real) for each in (first, first + step if count > 1 else first)]


@arange.reference
def arange_reference(
    xp: Any, *, out: Any, start: Any, stop: Any, step: Any, skipped: int = 0, **_: Any
) -> None:
    ends = _first_two(start, stop, step, skipped + out.size, out.dtype)
    progression_reference(xp, *(on_device(xp, x) for x in ends), out=out, skipped=skipped)


@arange.decomposes
def arange_by_index(*, start: Any, stop: Any, step: Any, dtype: DType | None) -> Any:
    """Its bounds become inputs, so that all share a kernel."""
    out, builder = arange.infer(start, stop, step, dtype), recording_builder()
    ends = map(builder.array, _first_two(start, stop, step, out.size, out.dtype))
    return cast(internal_call(progression, *ends, size=out.size)[0], out.dtype)


@BUILTINS.op(internal=True, non_contiguous=True, axis_rule=lambda _: AxisRule(((), ())))
def progression(first: Spec, second: Spec, size: int) -> Spec:
    """Evenly spaced numbers, of which these are the first two."""
    return Spec((size,), first.dtype)


@progression.reference
def progression_reference(
    xp: Any, first: Any, second: Any, *, out: Any, skipped: int = 0, **_: Any
) -> None:
    wide = widened(first.dtype)
    ends = xp.stack([first.astype(wide), second.astype(wide)])
    for at in range(0, out.size, _MADE_AT_ONCE):
        counts = (xp.arange(at, min(at + _MADE_AT_ONCE, out.size)) + skipped).astype(wide)
        values = counts * (ends[1:] - ends[:1]) + ends[:1]
        exact = ends[at + skipped :][: len(values)]
        values[: len(exact)] = exact
        xp.copyto(out[at : at + _MADE_AT_ONCE], values, casting="unsafe")


@progression.loop
def progression_loop(call: Call) -> Map:
    if kind_of(call.out.dtype) != "f":
        return Map("{0} + {2} * ((uint64_t){1} - {0})", counts=True)
    return Map("spaced{f}({0}, {1}, to_double({2}))", helpers=_SPACED, counts=True)


@BUILTINS.op(internal=True, reference_kernel=arange_reference)
def arange_part(
    start: Number, stop: Number | None, step: Number, dtype: DType, skipped: int, size: int
) -> Spec:
    """`size` of arange's numbers, after the first `skipped`."""
    return Spec((size,), dtype)


@arange.part
def arange_rows(call: Call, _: int, rows: range) -> Call:
    own = {"dtype": call.out.dtype, "skipped": rows.start, "size": len(rows)}
    return Call(arange_part, [], call.attrs | own)


@arange.samples
def arange_samples(dtype: DType) -> Iterator[Sample]:
    yield sample(2, 100, 7, dtype)
    yield sample(5)
    yield sample(1.0, -1.0, -0.25)
    yield sample(3, 3)
