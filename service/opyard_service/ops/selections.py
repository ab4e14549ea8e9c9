"""Ops whose outputs have a length that depends on data."""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

from opyard._array.array import Array
from opyard._array.symbol import xp
from opyard._core.dtypes import BOOL, INT64, DType, kind_of, widened
from opyard._core.errors import InvalidValue
from opyard._core.spec import Spec
from opyard_service.ir.rules import MIXED, AxisRule
from opyard_service.ops.common import BUILTINS, widened_bytes
from opyard_service.ops.scans import running_count
from opyard_service.ops.sorting import order_bytes, stable_order
from opyard_service.registry.op import Call, Layout, Sample, sample


def _vector(size: int | None, dtype: DType = INT64) -> Spec:
    assert size is not None  # it has been measured
    return Spec((size,), dtype)


def _require_count(found: int, size: int, what: str) -> None:
    if found != size:
        raise InvalidValue(f"There are {found:,} {what}, and {size:,} were expected.")


def _all_mixed(call: Call) -> AxisRule:
    return AxisRule(((MIXED,) * call[0].ndim,))


selection = functools.partial(BUILTINS.op, axis_rule=_all_mixed, checked_input=0)


@selection(variadic_output=True, non_contiguous=True)
def nonzero(x: Spec, size: int | None = None) -> list[Spec]:
    """The indices of the elements that are not zero, in C order, as one vector for each axis.

    Their number depends on data. With `size` it is known, and any other number is an error.
    """
    if not x.shape:
        raise InvalidValue("A 0-d array has no indices. Give it an axis first.")
    return [_vector(size)] * x.ndim


@nonzero.measure
def count_nonzero(x: Array) -> Any:
    return xp.sum(xp.astype(x, BOOL))


@nonzero.reference
def nonzero_reference(xp: Any, x: Any, *, out: Any, size: int) -> None:
    found = xp.nonzero(x if x.dtype == BOOL else x != 0) if x.size else [[]] * x.ndim
    _require_count(len(found[0]), size, "true or nonzero elements")
    for indices, values in zip(out if size else (), found, strict=False):
        indices[...] = values


@nonzero.workspace
def nonzero_workspace(call: Call, _: Layout) -> int:
    return (call[0].dtype != BOOL) * call[0].size + sum(each.nbytes for each in call.outputs)


@BUILTINS.function("boolean_mask")
def boolean_mask(x: Array, mask: Array) -> Any:
    """`x[mask]`, for the body of an op, whose author does not know how many axes they have."""
    return x[xp.astype(mask, BOOL)]


_REPEATS = np.array([[3, 0, 1, 3, 7], [0, 0, 7, 3, 100]])


@nonzero.samples
def nonzero_samples(dtype: DType) -> Iterator[Sample]:
    yield sample(_REPEATS.astype(dtype), size=7)
    yield sample(np.zeros(5, dtype), size=0)
    yield sample(np.eye(256, dtype=dtype), size=256)
    yield sample(Spec((3, 0), dtype), size=0)


def _differs_from_last(ordered: Any, equal_nan: bool) -> Any:
    """For all but the first element of a vector."""
    last, this = ordered[:-1], ordered[1:]
    if equal_nan and kind_of(ordered.dtype) in "fc":
        return (this != last) & ((last == last) | (this == this))
    return this != last


def _runs(xp: Any, x: Any, counts: Any, equal_nan: bool) -> tuple[Any, Any]:
    """Where runs of equal elements begin, as a mask and as indices. `counts` gets their lengths."""
    is_first = xp.ones(x.size, BOOL)
    is_first[1:] = _differs_from_last(x, equal_nan)
    (starts,) = xp.nonzero(is_first)
    _require_count(len(starts), counts.size, "distinct values")
    xp.subtract(starts[1:], starts[:-1], out=counts[:-1])
    counts[-1:] = x.size - starts[-1:]
    return is_first, starts


@selection(outputs=("values", "counts"))
def unique_consecutive(x: Spec, size: int | None = None, equal_nan: bool = False) -> list[Spec]:
    """The value and the length of each run of equal elements in the flattened `x`. After a sort,
    they are the distinct values and their counts. `size` and `equal_nan` are as for `unique_all`.
    """
    return [_vector(size, x.dtype), _vector(size)]


@unique_consecutive.measure
def count_runs(x: Array, *, equal_nan: bool) -> Any:
    return xp.sum(_differs_from_last(xp.reshape(x, x.size), equal_nan)) + min(x.size, 1)


@unique_consecutive.reference
def unique_consecutive_reference(xp: Any, x: Any, *, out: Any, size: int, equal_nan: bool) -> None:
    if not x.size:
        _require_count(0, size, "distinct values")
        return
    values, counts = out
    _, starts = _runs(xp, x.reshape(-1).astype(widened(x.dtype), copy=False), counts, equal_nan)
    xp.take(x, starts, out=values, mode="wrap")


@unique_consecutive.workspace
def unique_consecutive_workspace(call: Call, _: Layout) -> int:
    return widened_bytes(call[0]) + 5 * call[0].size + 8 * call.out.size


@unique_consecutive.samples
def unique_consecutive_samples(dtype: DType) -> Iterator[Sample]:
    yield sample(_REPEATS.astype(dtype), size=5 if dtype == BOOL else 9)
    yield sample(Spec((), dtype), size=1)
    yield sample(Spec((3, 0), dtype), size=0)


@selection(outputs=("values", "indices", "inverse_indices", "counts"))
def unique_all(x: Spec, size: int | None = None, equal_nan: bool = False) -> list[Spec]:
    """The distinct values in order, where each first is in the flattened `x`, which of them each
    element is, and how often each occurs. NaNs are distinct, unless `equal_nan`.

    Their number depends on data. With `size` it is known, and any other number is an error.
    """
    return [_vector(size, x.dtype), _vector(size), Spec(x.shape, INT64), _vector(size)]


@unique_all.measure
def count_unique(x: Array, *, equal_nan: bool) -> Any:
    return count_runs(xp.sort(xp.reshape(x, x.size)), equal_nan=equal_nan)


@unique_all.reference
def unique_all_reference(xp: Any, x: Any, *, out: Any, size: int, equal_nan: bool) -> None:
    if not x.size:
        _require_count(0, size, "distinct values")
        return
    values, indices, inverse_indices, counts = out
    flat = x.reshape(-1).astype(widened(x.dtype), copy=False)
    stable_order(xp, flat, order := xp.empty(x.size, INT64), 0)
    is_first, starts = _runs(xp, flat[order], counts, equal_nan)
    indices[...] = order[starts]
    values[...] = flat[indices]
    inverse_indices.reshape(-1)[order] = running_count(xp, is_first) - 1


@unique_all.workspace
def unique_all_workspace(call: Call, _: Layout) -> int:
    x = call[0]
    numbering = 18 * x.size + max(x.nbytes - 12 * x.size, 0) + 16 * call.out.size
    return widened_bytes(x) + 8 * x.size + max(order_bytes(x, x.size), numbering)


@unique_all.samples
def unique_all_samples(dtype: DType) -> Iterator[Sample]:
    yield sample(_REPEATS.astype(dtype), size=2 if dtype == BOOL else 5)
    yield sample(Spec((), dtype), size=1)
    yield sample(Spec((3, 0), dtype), size=0)
