"""The library of built-in ops, and the rules that several families share."""

import functools
from collections.abc import Callable, Collection, Iterator
from typing import Any

import numpy as np

from opyard._array.array import Array
from opyard._array.symbol import xp
from opyard._core.dtypes import FLOAT16, DType, kind_of, result_type, widened
from opyard._core.errors import InvalidValue
from opyard._core.spec import Spec, broadcast_shapes, promotable
from opyard_service.ir.rules import AxisRule, all_but, broadcast_mappings
from opyard_service.ir.strides import Strides, is_contiguous
from opyard_service.registry.declarations import Library
from opyard_service.registry.op import Call, Layout, Sample, sample

BUILTINS = Library(takes_lengths=True, checks_data=lambda _: False)
MAX_TABLE_LENGTH = 2048


def common_dtype(call: Call) -> list[DType | None]:
    """Promote all the inputs together, as NumPy does."""
    dtype = result_type(*map(promotable, call.given)) if call.given else None
    return [dtype if spec else None for spec in call.inputs]


def common_float(call: Call) -> list[DType | None]:
    """Like `common_dtype`, and integers become the float that NumPy's `exp` would give."""
    return [dtype and as_float(dtype) for dtype in common_dtype(call)]


def uncast(call: Call) -> list[None]:
    """Leave every input as it is, even a Python number."""
    return [None] * len(call.inputs)


def as_float(dtype: DType) -> DType:
    return dtype if kind_of(dtype) in "fc" else result_type(dtype, FLOAT16)


def broadcast(*specs: Spec | None) -> tuple[int, ...]:
    return broadcast_shapes(*(spec.shape for spec in specs if spec is not None))


def broadcast_axes(call: Call, linear: tuple[tuple[int, ...], ...] = ()) -> AxisRule:
    return AxisRule(
        tuple(broadcast_mappings(x, call.out.shape) for x in call.inputs), linear=linear
    )


def other_axes(call: Call, linear: tuple[tuple[int, ...], ...] = ()) -> AxisRule:
    """The rule of an op that mixes only its `axis`. That is None only for a vector."""
    return AxisRule((all_but(call[0], call.attrs["axis"] or 0),), linear=linear)


def elementwise_workspace(call: Call, _: Layout) -> int:
    """Enough for the temporaries of any formula. Such a call is cut until this is small."""
    return 128 * call.out.size


def widened_bytes(*specs: Spec) -> int:
    """Of the copies in which reference kernels read 16-bit floats."""
    return sum(2 * spec.nbytes for spec in specs if widened(spec.dtype) != spec.dtype)


def copied_bytes(spec: Spec, strides: Strides) -> int:
    """Of the copy that a NumPy routine makes, if it takes only contiguous arrays."""
    return 0 if is_contiguous(spec, strides) else spec.nbytes


def unary_samples(dtype: DType) -> Iterator[Sample]:
    for shape in ((5, 67), (), (0, 3)):
        yield sample(Spec(shape, dtype))


def one_of(name: str, value: str, choices: Collection[str]) -> None:
    if value not in choices:
        raise InvalidValue(f"{name} is one of {', '.join(map(repr, choices))}, not {value[:40]!r}.")


def positions(count: int) -> Any:
    """0 to `count`, from which an expander computes tables in NumPy's spelling.

    Short tables become constants. The plan computes long ones, within its memory limit, and those
    of a symbolic length.
    """
    return (
        np.arange(count) if type(count) is int and count <= MAX_TABLE_LENGTH else xp.arange(count)
    )


def cast(x: Any, dtype: DType) -> Any:
    return x if x.dtype == dtype else xp.astype(x, dtype)


def on_wide_floats(code: Callable[..., Any]) -> Callable[..., Any]:
    """Give array code its 16-bit floats in float32."""

    def widen(value: Any) -> Any:
        return cast(value, widened(value.dtype)) if isinstance(value, Array) else value

    @functools.wraps(code)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return code(*map(widen, args), **{name: widen(x) for name, x in kwargs.items()})

    return wrapped


def in_wide_floats(expander: Callable[..., Any]) -> Callable[..., Any]:
    """Run an expander on 16-bit floats in float32, and round only its result."""

    @functools.wraps(expander)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        first, *_ = *args, *kwargs.values()
        return cast(on_wide_floats(expander)(*args, **kwargs), first.dtype)

    return wrapped


def passed_on(g: Array, *_: Any, **__: Any) -> Any:
    """The gradient rule of an op that only copies, casts or broadcasts its input."""
    return g
