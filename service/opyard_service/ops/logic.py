"""Comparisons, tests, logic, bits and `where`."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from opyard._array.array import Array
from opyard._array.symbol import xp
from opyard._core.dtypes import BOOL, DType, kind_of, result_type
from opyard._core.spec import Spec, promotable
from opyard_service.ir.rules import Code, Map, each_part
from opyard_service.ops.common import BUILTINS, broadcast, broadcast_axes, elementwise_workspace
from opyard_service.ops.elementwise import as_ufunc, elementwise
from opyard_service.registry.op import Call, Sample, sample


def _for_comparing(ufunc: np.ufunc, call: Call) -> Sequence[DType]:
    """NumPy compares with a Python int that the dtype cannot hold, so such an int stays wide."""
    dtypes = as_ufunc(ufunc, call)
    for spec, number, dtype in zip(call.given, call.scalars, dtypes, strict=True):
        if spec.weak and kind_of(dtype) in "iu":
            limits = np.iinfo(dtype)
            if not (isinstance(number, int) and limits.min <= number <= limits.max):
                return as_ufunc(ufunc, call, [Spec.of(each) for each in call.given])
    return dtypes


_OF_COMPLEXES: dict[str, Code] = {
    "==": {"c": ("({0.real} == {1.real}) & ({0.imag} == {1.imag})",)},
    "!=": {"c": ("({0.real} != {1.real}) | ({0.imag} != {1.imag})",)},
}

for _ufunc, _operator in (
    (np.equal, "=="),
    (np.not_equal, "!="),
    (np.less, "<"),
    (np.less_equal, "<="),
    (np.greater, ">"),
    (np.greater_equal, ">="),
):
    elementwise(
        _ufunc.__name__,
        f"x1 {_operator} x2.",
        _ufunc,
        {"biuf": f"{{0}} {_operator} {{1}}", **_OF_COMPLEXES.get(_operator, {})},
        promote=functools.partial(_for_comparing, _ufunc),
    )


def _test(integers: str, floats: str, joined_by: str) -> Code:
    parts = (f"({each})" for each in each_part(floats.replace("{0}", "{0.part}")))
    return {"biu": integers, "f": floats, "c": (f" {joined_by} ".join(parts),)}


elementwise("isnan", "Whether x is NaN.", np.isnan, _test("0", "{0} != {0}", "|"))
elementwise(
    "isinf", "Whether x is infinite.", np.isinf, _test("0", "fabs{f}({0}) == INFINITY", "|")
)
elementwise(
    "isfinite", "Whether x is finite.", np.isfinite, _test("1", "fabs{f}({0}) < INFINITY", "&")
)
elementwise(
    "signbit", "Whether the sign bit is set.", np.signbit, {"f": "copysign{f}(1.0{f}, {0}) < 0"}
)


def _as_bools(call: Call) -> list[DType]:
    return [BOOL] * len(call.inputs)


for _logical, _doc, _code in (
    (np.logical_and, "Whether both are nonzero.", "{0} & {1}"),
    (np.logical_or, "Whether either is nonzero.", "{0} | {1}"),
    (np.logical_xor, "Whether just one is nonzero.", "{0} ^ {1}"),
    (np.logical_not, "Whether x is zero.", "{0} ^ 1"),
):
    elementwise(_logical.__name__, _doc, _logical, {"b": _code}, promote=_as_bools)

elementwise("bitwise_and", "x1 & x2.", np.bitwise_and, {"biu": "{0} & {1}"})
elementwise("bitwise_or", "x1 | x2.", np.bitwise_or, {"biu": "{0} | {1}"})
elementwise("bitwise_xor", "x1 ^ x2.", np.bitwise_xor, {"biu": "{0} ^ {1}"})
elementwise("bitwise_invert", "~x.", np.invert, {"iu": "~{0}", "b": "{0} ^ 1"})
# C leaves a shift by the width or more undefined. NumPy shifts every bit out.
elementwise(
    "bitwise_left_shift",
    "x1 << x2.",
    np.left_shift,
    {"iu": "(uint64_t){1} < {bits} ? (uint64_t){0} << {1} : 0"},
)
elementwise(
    "bitwise_right_shift",
    "x1 >> x2.",
    np.right_shift,
    {"iu": "(uint64_t){1} < {bits} ? {0} >> {1} : {0} < 0 ? -1 : 0"},
)


def _condition_and_choices(call: Call) -> list[DType]:
    dtype = result_type(promotable(call[1]), promotable(call[2]))
    return [BOOL, dtype, dtype]


@BUILTINS.op(
    promote=_condition_and_choices,
    typed_by=1,
    non_contiguous=True,
    folds_lengths=True,
    workspace_rule=elementwise_workspace,
    axis_rule=functools.partial(broadcast_axes, linear=((1, 2),)),
)
def where(condition: Spec, x1: Spec, x2: Spec) -> Spec:
    """`x1` where `condition` holds, and `x2` elsewhere."""
    return Spec(broadcast(condition, x1, x2), x1.dtype)


@where.reference
def where_reference(xp: Any, condition: Any, x1: Any, x2: Any, *, out: Any) -> None:
    out[...] = xp.where(condition, x1, x2)


@where.loop
def where_loop(call: Call) -> Map:
    """With `?:`, the compiler moves a choice's calls into a branch, where they do not vectorise."""
    if kind_of(call.out.dtype) == "c":
        return Map(each_part("choose{f}({0}, {1.part}, {2.part})"))
    if kind_of(call.out.dtype) == "f":
        return Map("choose{f}({0}, {1}, {2})")
    return Map("{2} ^ (({1} ^ {2}) & -{0})")


@where.gradient
def where_gradient(g: Array, out: Array, condition: Array, x1: Array, x2: Array) -> Any:
    return None, xp.where(condition, g, 0), xp.where(condition, 0, g)


@where.samples
def where_samples(dtype: DType) -> Iterator[Sample]:
    yield sample(Spec((5, 67), BOOL), Spec((5, 67), dtype), Spec((67,), dtype))
    yield sample(Spec((4, 1), BOOL), Spec((3, 1, 19), dtype), 1)
    yield sample(Spec((0,), BOOL), Spec((), dtype), Spec((), dtype))
