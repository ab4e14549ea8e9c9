"""The arithmetic of partial sums, which shards and micro-batches both give.

Partials can be far larger than their total: those of `[1e30, -1e30].sum()` are 1e30 and -1e30. So
an op that is linear on paper may be wrong on them. Times 1e9 they overflow, and add up to NaN.
"""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from opyard._core.dtypes import DType, kind_of, name_of, widened
from opyard._core.spec import Spec
from opyard_service.ir.value import Value
from opyard_service.ops.reductions import accumulator
from opyard_service.ops.wide_sums import wide_sum
from opyard_service.registry.op import Call

_AS_THEY_ARE = {
    *("copy", "as_weak", "positive", "where", "pad"),
    *("concat", "stack", "split", "update_slice", "update_row"),
    *("take", "take_along_axis", "gather_nd", "update_at"),
    "acc",  # it goes on with one sum or product, whose partials are already as wide as they need be
}
_SCATTERS = {"scatter_nd", "scatter_along_axis"}
_SUMS = {"add", "subtract", "sum", "sum_by_index"}


def held_dtype(dtype: DType, *, wide: bool) -> DType:
    """Partials have the dtype that one device would accumulate in: float64 for the `wide` ones of a
    sum, and at least float32 for those of a matrix product."""
    return accumulator(dtype) if wide else widened(dtype)


def can_be_wide(dtype: DType) -> bool:
    return held_dtype(dtype, wide=True) != held_dtype(dtype, wide=False)


def only_adds(call: Call) -> bool:
    return call.op.key in _SUMS or (call.op.key in _SCATTERS and call.attrs["reduce"] == "add")


def no_share(dtype: DType) -> Value:
    """The zero that changes no sum, which for floats is the negative one."""
    return Value("0", Spec((), dtype), np.negative(zero := np.zeros((), dtype), out=zero))


def partial_groups(call: Call) -> Iterator[list[int]]:
    """The groups of inputs on whose partials the call may run, to give partials of its outputs."""
    for group in call.axes.linear if call.axes else ():
        present = [at for at in group if call.inputs[at]]
        dtypes = {spec.dtype for spec in (*call.outputs, *(call[at] for at in present))}
        if len(dtypes) == 1 and kind_of(call.out.dtype) != "b" and _passes_partials(call, group):
            yield present


def _passes_partials(call: Call, group: tuple[int, ...]) -> bool:
    dtype, key = call.out.dtype, call.op.key
    if kind_of(dtype) in "iu":  # they wrap, in any order alike
        return True
    if call.op.view or key in _AS_THEY_ARE or (key in _SCATTERS and call.attrs["reduce"] is None):
        return True
    # A float16 total of ordinary numbers may overflow, which what follows from it must see.
    return name_of(dtype) != "float16" and (only_adds(call) or _shrinks(call, group))


def _shrinks(call: Call, group: tuple[int, ...]) -> bool:
    """By a constant, such as a mean's divisor. A negative one would lose the sign of a zero."""
    if call.op.key not in ("multiply", "divide") or (given := call.scalars[1 - group[0]]) is None:
        return False
    with np.errstate(all="ignore"):
        constant = complex(np.asarray(given).astype(call.out.dtype))
    if constant.imag:
        return False
    return 0 < constant.real <= 1 if call.op.key == "multiply" else 1 <= constant.real < math.inf


def computing_in(dtype: DType, call: Call, given: Sequence[Spec | None]) -> Call:
    """The call, with a result of `dtype`. `given` are the inputs at hand, some of which may be
    partials, and which must then be cast to the dtypes that the new call has."""
    own = call.out.dtype
    if dtype == own:
        return call
    if call.op.key == "sum":
        return Call(wide_sum, given, {key: call.attrs[key] for key in ("axis", "keepdims")})
    specs = [Spec(x.shape, dtype, weak=x.weak) if x and x.dtype == own else x for x in call.inputs]
    return Call(call.op, specs, call.attrs, call.scalars)
