"""The elementwise family. One declaration gives an op its shape, axis, reference and loop rules."""

import functools
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from opyard._core.dtypes import FLOATS, NAMES, DType, kind_of, resolve, widened
from opyard._core.spec import Spec, promotable
from opyard_service.ir.rules import Code, Fault, Map
from opyard_service.ops.common import (
    BUILTINS,
    broadcast,
    broadcast_axes,
    common_float,
    elementwise_workspace,
    unary_samples,
    widened_bytes,
)
from opyard_service.registry.declarations import Library, origin_of_caller, overload_for_numbers
from opyard_service.registry.op import Call, Layout, Op, Promote, Sample, sample

T = TypeVar("T")

_ON_LENGTHS = {
    *(np.add, np.subtract, np.multiply, np.floor_divide, np.remainder, np.negative, np.positive),
    *(np.absolute, np.minimum, np.maximum, np.equal, np.not_equal),
    *(np.less, np.less_equal, np.greater, np.greater_equal),
}


def elementwise(
    name: str,
    doc: str,
    function: np.ufunc | Callable[..., Any],
    code: Code,
    *,
    helpers: str | Mapping[str, str] = "",
    reference: Callable[..., Any] | None = None,
    promote: Promote | None = None,
    dtypes: Sequence[str] = NAMES,
    costly: bool = False,
    faults: Mapping[str, Fault] | None = None,
    linear: tuple[tuple[int, ...], ...] = (),
    gradient: Callable[..., Any] | None = None,
    no_grad: bool = False,
    library: Library = BUILTINS,
) -> Op:
    """Declare an op of one or two inputs. `code` and `faults` are by the inputs' kind, and
    `helpers` may be.

    If `function` is one of NumPy's ufuncs, the op promotes as that does, and computes what it does
    unless there is a `reference`. Otherwise the op takes floats, and `function` is its reference.
    A reference takes a namespace and the inputs.
    """
    if isinstance(function, np.ufunc):
        ufunc = function
    else:
        is_unary = len(inspect.signature(function).parameters) == 2
        ufunc, reference = np.exp if is_unary else np.hypot, function
        promote, dtypes = promote or common_float, [each for each in dtypes if each in FLOATS]

    def unary(x: Spec) -> Spec:
        return Spec(x.shape, loop_dtypes(ufunc, [x])[-1])

    def binary(x1: Spec, x2: Spec) -> Spec:
        return Spec(broadcast(x1, x2), loop_dtypes(ufunc, [x1, x2])[-1])

    def kernel(xp: Any, *inputs: Any, out: Any) -> None:
        if inputs[0].dtype.itemsize == 2:
            inputs = tuple(x.astype(widened(x.dtype), copy=False) for x in inputs)
        if reference is None:
            getattr(xp, ufunc.__name__)(*inputs, out=out, casting="unsafe")
        else:
            out[...] = reference(xp, *inputs)

    def workspace(call: Call, layout: Layout) -> int:
        is_one_ufunc = reference is None and not widened_bytes(*call.given)
        return 0 if is_one_ufunc else elementwise_workspace(call, layout)

    def loop(call: Call) -> Map | None:
        kinds = {kind_of(spec.dtype) for spec in call.given}
        kind = kinds.pop() if len(kinds) == 1 else "?"
        if (found := _for_kind(code, kind)) is None:
            return None
        called = helpers if isinstance(helpers, str) else _for_kind(helpers, kind) or ""
        return Map(found, costly, (faults or {}).get(kind), called)

    op = library.op(
        name,
        doc=doc,
        origin=origin_of_caller(),
        dtypes=dtypes,
        promote=promote or functools.partial(as_ufunc, ufunc),
        non_contiguous=True,
        takes_lengths=True,
        folds_lengths=ufunc in _ON_LENGTHS,
        reference_kernel=kernel,
        workspace_rule=workspace,
        axis_rule=functools.partial(broadcast_axes, linear=linear),
        loop_rule=loop if code else None,
        gradient_rule=gradient,
        no_grad=no_grad,
        sample_rule=unary_samples if ufunc.nin == 1 else binary_samples,
    )(unary if ufunc.nin == 1 else binary)
    if ufunc.nin == 2:
        overload_for_numbers(library, op, "x2")
    return op


def _for_kind(by_kinds: Mapping[str, T], kind: str) -> T | None:
    return next((each for kinds, each in by_kinds.items() if kind in kinds), None)


def loop_dtypes(ufunc: np.ufunc, inputs: Sequence[Spec]) -> tuple[DType, ...]:
    """The dtypes of the loop that NumPy would choose: its inputs', then its output's."""
    all_weak = all(spec.weak for spec in inputs)
    operands = [spec.dtype if all_weak else promotable(spec) for spec in inputs]
    return resolve(operands, lambda types: ufunc.resolve_dtypes((*types, None)))


def as_ufunc(ufunc: np.ufunc, call: Call, inputs: Sequence[Spec] | None = None) -> Sequence[DType]:
    try:
        return loop_dtypes(ufunc, inputs or call.given)[:-1]
    except TypeError:
        raise call.unsupported("NumPy has no such loop either. Cast with astype.") from None


def binary_samples(dtype: DType) -> Iterator[Sample]:
    for first, second in (((5, 67), (5, 67)), ((3, 1, 19), (4, 1)), ((), ()), ((0, 3), (3,))):
        yield sample(Spec(first, dtype), Spec(second, dtype))
