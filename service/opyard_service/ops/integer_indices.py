"""`x[i, :, j]` and `x[i, 1:, j] = y`, where only the running call knows the integers."""

from typing import Any

from opyard._core.spec import Spec
from opyard_service.ir.rules import MIXED, AxisRule, Gather, Update
from opyard_service.ir.strides import Strided
from opyard_service.ops.common import BUILTINS, uncast
from opyard_service.ops.gathers import OUT_OF_BOUNDS, checked_indices
from opyard_service.registry.op import Call
from opyard_service.registry.signatures import Dims, Index


@BUILTINS.op(internal=True, non_contiguous=True, promote=uncast)
def take_at_integers(x: Spec, indices: list[Spec], axes: Dims) -> Spec:
    """`x` at one index on each of `axes`."""
    return Spec([n for axis, n in enumerate(x.shape) if axis not in axes], x.dtype)


@take_at_integers.loop
def take_at_integers_loop(call: Call) -> Gather:
    return Gather(tuple(call.attrs["axes"]), OUT_OF_BOUNDS)


@take_at_integers.axes
def take_at_integers_axes(call: Call) -> AxisRule:
    axes, kept = call.attrs["axes"], iter(range(call.out.ndim))
    of_x = tuple(MIXED if axis in axes else next(kept) for axis in range(call[0].ndim))
    return AxisRule((of_x, *[()] * len(axes)))


@take_at_integers.reference
def take_at_integers_reference(xp: Any, x: Any, indices: Any, *, out: Any, axes: Dims) -> None:
    out[...] = x[_with_integers([slice(None)] * x.ndim, x, indices, axes)]


@BUILTINS.op(internal=True, updates=True, non_contiguous=True, promote=uncast)
def update_at_integers(x: Spec, operands: list[Spec], key: Index, axes: Dims) -> Spec:
    """`update_slice` by the last operand, where `key` has an item for each axis. On `axes` that is
    0, and the other operands take its place."""
    return Spec.of(x)


@update_at_integers.loop
def update_at_integers_loop(call: Call) -> Update:
    part = Strided.dense(call[0]).sliced(call.attrs["key"])
    return Update(part, tuple(call.attrs["axes"]), OUT_OF_BOUNDS)


@update_at_integers.reference
def update_at_integers_reference(
    xp: Any, x: Any, operands: Any, *, out: Any, key: Index, axes: Dims
) -> None:
    *indices, values = operands
    out[...] = x  # which NumPy skips if they are the same memory
    out[_with_integers(key, x, indices, axes)] = values


def _with_integers(key: Any, x: Any, indices: Any, axes: Dims) -> tuple[Any, ...]:
    pairs = zip(axes, indices, strict=True)
    integers = {axis: int(checked_indices(index, x.shape[axis])) for axis, index in pairs}
    return (*(integers.get(axis, item) for axis, item in enumerate(key)), ...)
