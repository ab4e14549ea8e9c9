"""Means, spreads and norms, which expand into reductions."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from opyard._array.array import Array
from opyard._array.symbol import xp
from opyard._core.dtypes import FLOAT64, DType, kind_of, widened
from opyard._core.spec import Spec
from opyard_service.ops.common import BUILTINS, cast, on_wide_floats
from opyard_service.ops.reductions import (
    extreme,
    extreme_gradient,
    reduced_count,
    reduced_shape,
    reduction,
    samples_with_one_axis,
    samples_with_several_axes,
    with_reduced_axes,
)
from opyard_service.registry.op import Call, Sample, sample
from opyard_service.registry.signatures import Axes


def _to_inexact(call: Call) -> list[DType]:
    return [call[0].dtype if kind_of(call[0].dtype) in "fc" else FLOAT64]


@reduction(promote=_to_inexact, linear=True)
def mean(x: Spec, axis: Axes | None = None, keepdims: bool = False) -> Spec:
    """The arithmetic mean. That of integers is float64."""
    return Spec(reduced_shape(x, axis, keepdims), x.dtype)


@BUILTINS.expander(mean)
def mean_from_sum(x: Array, *, axis: Axes | None, keepdims: bool) -> Any:
    total = xp.sum(x, axis=axis, dtype=widened(x.dtype), keepdims=keepdims)
    return cast(total / reduced_count(x, axis), x.dtype)


def _spread(
    x: Spec, axis: Axes | None = None, correction: float = 0.0, keepdims: bool = False
) -> Spec:
    dtype = np.finfo(x.dtype).dtype if kind_of(x.dtype) == "c" else x.dtype
    return Spec(reduced_shape(x, axis, keepdims), dtype)


def _spread_samples(dtype: DType) -> Iterator[Sample]:
    yield from samples_with_several_axes(dtype)
    yield sample(Spec((5, 67), dtype), axis=-1, correction=1)


_SPREAD: dict[str, Any] = {"promote": _to_inexact, "sample_rule": _spread_samples}
var = reduction(name="var", doc="The variance, over n - correction.", **_SPREAD)(_spread)
std = reduction(name="std", doc="The square root of the variance.", **_SPREAD)(_spread)


def _freedom(x: Array, axis: Axes | None, correction: float) -> float:
    # Taking a float from a symbolic length would fix it.
    taken = int(correction) if correction.is_integer() and abs(correction) < 2**53 else correction
    return max(reduced_count(x, axis) - taken, 0)


def _wide_variance(x: Array, axis: Axes | None, correction: float, keepdims: bool) -> Any:
    wide = cast(x, widened(x.dtype))
    # Two passes, since the mean of squares less the square of the mean cancels to nothing.
    centred = wide - xp.mean(wide, axis=axis, keepdims=True)
    squares = xp.square(abs(centred) if kind_of(x.dtype) == "c" else centred)
    return xp.sum(squares, axis=axis, keepdims=keepdims) / _freedom(x, axis, correction)


@BUILTINS.expander(var)
def var_in_two_passes(x: Array, **attributes: Any) -> Any:
    return cast(_wide_variance(x, **attributes), _spread(Spec.of(x)).dtype)


@BUILTINS.expander(std)
def std_in_two_passes(x: Array, **attributes: Any) -> Any:
    return cast(xp.sqrt(_wide_variance(x, **attributes)), _spread(Spec.of(x)).dtype)


@std.gradient
@on_wide_floats
def std_gradient(g: Array, out: Array, x: Array, *, correction: float, **over: Any) -> Any:
    """Zero where the elements are all equal."""
    freedom = _freedom(x, over["axis"], correction)
    share = xp.where(out == 0, 0, g / (xp.where(out == 0, 1, out) * freedom))
    centred = x - xp.mean(x, axis=over["axis"], keepdims=True)
    return centred * with_reduced_axes(share, x, **over)


@reduction(promote=_to_inexact)
def vector_norm(
    x: Spec, axis: Axes | None = None, keepdims: bool = False, ord: float = 2.0
) -> Spec:
    """sum(abs(x) ** ord) ** (1 / ord). An infinite `ord` gives an extreme, and 0 a count."""
    if math.isinf(ord):
        extreme(x, axis)
    return _spread(x, axis, keepdims=keepdims)


@BUILTINS.expander(vector_norm)
def vector_norm_from_sum(x: Array, *, ord: float, **over: Any) -> Any:
    size = abs(cast(x, widened(x.dtype)))
    if math.isinf(ord):
        norm = (xp.max if ord > 0 else xp.min)(size, **over)
    elif ord in (0, 1):
        norm = xp.sum(size if ord else size != 0, **over)
    else:
        norm = xp.sum(size**ord, **over) ** (1 / ord)
    return cast(norm, _spread(Spec.of(x)).dtype)


@vector_norm.gradient
@on_wide_floats
def vector_norm_gradient(g: Array, out: Array, x: Array, *, ord: float, **over: Any) -> Any:
    """Zero for an element that is zero, and wherever the norm is."""
    if ord == 0:
        return None
    if math.isinf(ord):
        return extreme_gradient(g, out, abs(x), **over) * xp.sign(x)
    g, norm = (with_reduced_axes(each, x, **over) for each in (g, out))
    ratios = x / xp.where(norm == 0, math.inf, norm)
    if ord in (1, 2):
        return g * (xp.sign(x) if ord == 1 else ratios)
    return g * (xp.sign(ratios) * abs(xp.where(ratios == 0, 1, ratios)) ** (ord - 1))


@vector_norm.samples
def vector_norm_samples(dtype: DType) -> Iterator[Sample]:
    yield from samples_with_one_axis(dtype)
    for ord in (0, 1, 4, math.inf, -math.inf):
        yield sample(Spec((5, 67), dtype), axis=-1, ord=ord)
