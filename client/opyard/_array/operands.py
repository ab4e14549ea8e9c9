"""What array code does to its operands, which may be resident, traced or NumPy's."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from opyard._array.symbol import RECORDING, Symbol, as_array, numpy_layout, xp
from opyard._core.dtypes import FLOAT64, DType, NDArray, as_dtype, kind_of, name_of, widened
from opyard._core.errors import InvalidCall, InvalidType
from opyard._core.lengths import as_int, is_supposed


def first_array(nested: Any) -> Any:
    """The first Array in lists in lists, or None."""
    if not isinstance(nested, list | tuple):
        return nested if isinstance(nested, Symbol) else None
    others = (each for each in nested if isinstance(each, Symbol | list | tuple))
    return next((each for each in map(first_array, others) if each is not None), None)


def as_arrays(*given: Any) -> list[Any]:
    """Each as an Array, on the device of the first that is one. None stays None."""
    if (first := first_array(given)) is None:
        return [None if each is None else as_array(each) for each in given]

    def converted(value: Any) -> Any:
        if isinstance(value, Symbol):
            return as_array(value)
        return first.__array_namespace__().asarray(value, device=first.device)

    return [None if each is None else converted(each) for each in given]


def as_operand(value: Any) -> Any:
    """An Array if it is one or holds one, and otherwise a NumPy array."""
    return as_arrays(value)[0]


def listed(arrays: Any) -> list[Any]:
    """A sequence of arrays, for which one array may stand. Its elements stay on the server."""
    return [arrays[at] for at in range(len(arrays))] if is_ours(arrays) else list(arrays)


def is_ours(value: Any) -> bool:
    return isinstance(value, Symbol)


def as_length(count: Any) -> Any:
    """An integer as a length. The server measures a traced one."""
    if isinstance(count, Symbol) and RECORDING.get() is not None:
        return xp.broadcast_to(count, (count,)).shape[0]
    return as_int(count)


def inexact_dtype(dtype: DType) -> DType:
    return dtype if kind_of(dtype) in "fc" else FLOAT64


def cast(x: Any, dtype: Any, casting: Any = "unsafe") -> Any:
    """`x` itself, if it has that dtype."""
    require_castable(x.dtype, dtype := as_dtype(dtype), casting)
    if x.dtype == dtype:
        return x
    return xp.astype(x, dtype) if isinstance(x, Symbol) else x.astype(dtype)


def require_castable(source: DType, target: DType, casting: Any) -> None:
    # NumPy does not know that bfloat16 is a float.
    ours, theirs = map(widened, (source, target)) if casting == "same_kind" else (source, target)
    if not np.can_cast(ours, theirs, casting):
        raise InvalidType(
            f"Cannot cast {name_of(source)} to {name_of(target)} by the rule {casting!r}. "
            "Cast it with astype."
        )


def sample_of(x: Any) -> NDArray:
    """One element with the axes and dtype of `x`. On it, NumPy checks a call and picks dtypes."""
    return np.ones((1,) * x.ndim, x.dtype)


def is_empty(length: Any) -> bool:
    """Whether it is known to be zero. One that depends on data is not."""
    return not is_supposed(length) and bool(length == 0)


def along(axis: int, item: Any) -> tuple[Any, ...]:
    """The key that has `item` for an axis that is not negative."""
    return (*[slice(None)] * axis, item)


def with_length(shape: Sequence[int], axis: int, length: int) -> tuple[int, ...]:
    return (*shape[:axis], length, *shape[axis + 1 :])


def axes_of(x: Any, axis: Any) -> tuple[int, ...]:
    return normalize_axis_tuple(range(x.ndim) if axis is None else axis, x.ndim)


def memory_order(x: Symbol) -> tuple[int, ...]:
    """Its axes, from the one that NumPy would give the longest stride."""
    return layout.axes if (layout := numpy_layout(x)) else axes_of(x, None)


def as_rows(x: Any, axes: Sequence[int]) -> Any:
    """`x` with these axes as one, which is the last."""
    kept = [at for at in range(x.ndim) if at not in axes]
    if (order := [*kept, *axes]) != sorted(order):
        x = x.transpose(order)
    if len(axes) == 1:
        return x
    return x.reshape([*x.shape[: len(kept)], math.prod(x.shape[len(kept) :])])


def require(is_fine: Any, error: InvalidCall) -> None:
    """Raise unless all of `is_fine` is true. In a trace, each call is checked on the server."""
    if isinstance(is_fine, Symbol) and RECORDING.get() is not None:
        xp.require(is_fine, error.detail, error.kind)
    elif not np.all(is_fine):
        raise error


def decides_dtype(flag: Any, name: str, advice: str) -> bool:
    """Whether any of `flag` is true, for a function whose dtype NumPy picks by the data."""
    if isinstance(flag, Symbol) and RECORDING.get() is not None:
        raise InvalidType(f"The dtype of {name} depends on data, which a trace lacks. {advice}")
    return bool(np.any(flag))
