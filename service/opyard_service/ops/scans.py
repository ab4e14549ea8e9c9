"""Running sums and products."""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from opyard._array.array import Array
from opyard._array.symbol import xp
from opyard._core.dtypes import BOOL, INT64, DType
from opyard._core.errors import InvalidValue
from opyard._core.spec import Spec
from opyard._core.yielding import yielding
from opyard_service.ir.rules import Map, Scan
from opyard_service.ops.common import BUILTINS, on_wide_floats, other_axes
from opyard_service.ops.reductions import (
    accumulator,
    products_before,
    to_requested_dtype,
    total_dtype,
)
from opyard_service.registry.op import Call, Layout, Sample, sample
from opyard_service.registry.signatures import Axis

_SCANNED_AT_ONCE = 2**16


def _scanned(x: Spec, axis: Axis | None = None, dtype: DType | None = None) -> Spec:
    if axis is None and x.ndim != 1:
        raise InvalidValue("An axis must be given, unless x has just one.")
    normalize_axis_index(axis or 0, x.ndim)
    return Spec(x.shape, dtype or total_dtype(x.dtype))


def running_count(xp: Any, mask: Any) -> Any:
    """For a reference kernel: how many are true so far, along the last axis."""
    counts = xp.empty(mask.shape, INT64)
    _reference("cumsum", xp, mask, out=counts, axis=-1)
    return counts


def _reference(name: str, xp: Any, x: Any, *, out: Any, axis: int | None, **_: Any) -> None:
    """NumPy holds Python's lock while it scans, so it goes a block at a time. Each begins with the
    last one's total."""
    scan, wide = getattr(xp, name), accumulator(out.dtype)
    if xp is not np or x.size <= _SCANNED_AT_ONCE:
        out[...] = scan(x, axis=axis or 0, dtype=wide)
        return
    x, out = (np.moveaxis(each, axis or 0, 0) for each in (x, out))
    step, totals = max(_SCANNED_AT_ONCE // x[0].size, 1), x[:0]
    for start in yielding(range(0, len(x), step)):
        carried, block = totals[-1:], x[start : start + step]
        joined = np.concatenate([carried, block], dtype=wide, casting="unsafe")
        totals = scan(joined, axis=0, dtype=wide)[len(carried) :]
        out[start : start + step] = totals


def _workspace(call: Call, _: Layout) -> int:
    x = call[0]
    across = x.size // max(x.shape[call.attrs["axis"] or 0], 1)
    block = min(x.size, max(_SCANNED_AT_ONCE, across)) + across
    return 3 * accumulator(call.out.dtype).itemsize * block


def _loop_rule(kind: str, call: Call) -> Scan | Map | None:
    if call.out.dtype == BOOL:
        return None
    axis = (call.attrs["axis"] or 0) % call.out.ndim
    return Map("{0}") if call.out.shape[axis] == 1 else Scan(kind, axis)


def _samples(dtype: DType) -> Iterator[Sample]:
    yield sample(Spec((5, 19), dtype), axis=-1)
    yield sample(Spec((7, 4), dtype), axis=0)
    yield sample(Spec((9,), dtype))
    yield sample(Spec((3, 0), dtype), axis=1)


def _sum_gradient(g: Array, out: Array, x: Array, *, axis: int | None, **_: Any) -> Any:
    return np.flip(xp.cumulative_sum(np.flip(g, axis), axis=axis), axis)


@on_wide_floats
def _prod_gradient(g: Any, out: Any, x: Any, *, axis: int | None, **_: Any) -> Any:
    """It does not divide by `x`, which may hold zeros."""
    g, x = (np.moveaxis(each, axis or 0, -1) for each in (g, x))
    later = _nested_sums(g, x[..., 1:])
    return np.moveaxis(products_before(x, x.ndim - 1) * later, -1, axis or 0)


def _nested_sums(a: Any, b: Any) -> Any:
    """s[i] = a[i] + b[i] * s[i + 1] along the last axis, and the last s is the last a.

    The even places are the same problem at half the length, and the odd ones follow from them.
    """
    *rows, length = a.shape
    if length <= 1:
        return a
    half = length - length // 2

    def filled(x: Any) -> Any:
        missing = half - x.shape[-1]
        return xp.pad(x, [*[0, 0] * len(rows), 0, missing]) if missing else x

    a_even, a_odd, b_even, b_odd = (filled(each[..., at::2]) for each in (a, b) for at in (0, 1))
    even = _nested_sums(a_even + b_even * a_odd, b_even * b_odd)
    odd = a_odd + b_odd * filled(even[..., 1:])
    return xp.stack([even, odd], axis=-1).reshape(*rows, 2 * half)[..., :length]


for _name, _numpy, _doc, _gradient in (
    ("cumulative_sum", "cumsum", "The running sum along `axis`.", _sum_gradient),
    ("cumulative_prod", "cumprod", "The running product along `axis`.", _prod_gradient),
):
    BUILTINS.op(
        _name,
        doc=_doc,
        promote=to_requested_dtype,
        non_contiguous=True,
        reference_kernel=functools.partial(_reference, _numpy),
        workspace_rule=_workspace,
        axis_rule=other_axes,
        loop_rule=functools.partial(_loop_rule, _numpy.removeprefix("cum")),
        gradient_rule=_gradient,
        sample_rule=_samples,
    )(_scanned)
