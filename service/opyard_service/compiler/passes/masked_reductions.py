"""Reductions of the elements of `x` under a mask, as array code that reads all of `x`."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from opyard._array.array import Array
from opyard._array.symbol import xp
from opyard._core.dtypes import kind_of, widened
from opyard_service.ir.builder import internal_call
from opyard_service.ops.common import cast
from opyard_service.ops.reductions import of_something


def _filled(op: str, identity: bool) -> Callable[..., Any]:
    def reduction(x: Array, mask: Array, **attributes: Any) -> Any:
        # Times 1 + 0j, an infinite part would make the other one NaN.
        if op == "prod" and kind_of(x.dtype) == "c":
            return None
        return xp[op](xp.where(mask, x, identity), **attributes | {"axis": None})

    return reduction


def _extreme(op: str) -> Callable[..., Any]:
    def reduction(x: Array, mask: Array, **_: Any) -> Any:
        if (kind := kind_of(x.dtype)) == "c":
            return None
        low, high = (False, True) if kind == "b" else (-math.inf, math.inf)
        if kind in "iu":
            low, high = np.iinfo(x.dtype).min, np.iinfo(x.dtype).max
        found = xp[op](xp.where(mask, x, np.array(low if op == "max" else high, x.dtype)))
        return internal_call(of_something, found, xp.any(mask))[0]

    return reduction


def _mean(x: Array, mask: Array, **_: Any) -> Any:
    total = xp.sum(xp.where(mask, x, False), dtype=widened(x.dtype))
    return total / cast(xp.sum(mask), total.dtype)


def _var(x: Array, mask: Array, *, correction: float, **_: Any) -> Any:
    wide = cast(x, widened(x.dtype))
    centred = xp.where(mask, wide - _mean(wide, mask), False)
    total = xp.sum(xp.square(abs(centred) if kind_of(x.dtype) == "c" else centred))
    return total / cast(xp.maximum(xp.sum(mask) - correction, 0), total.dtype)


def _std(x: Array, mask: Array, **attributes: Any) -> Any:
    """Its gradient is zero where the elements are all equal, as that of `std` is."""
    is_zero = (variance := _var(x, mask, **attributes)) == 0
    return xp.where(is_zero, 0, xp.sqrt(xp.where(is_zero, 1, variance)))


def _norm(x: Array, mask: Array, *, ord: float, **_: Any) -> Any:
    return xp.vector_norm(xp.where(mask, x, False), ord=ord) if 0 <= ord < math.inf else None


REDUCTIONS: dict[str, Callable[..., Any]] = {
    **{op: _filled(op, identity=op in ("prod", "all")) for op in ("sum", "prod", "any", "all")},
    **{op: _extreme(op) for op in ("max", "min")},
    "mean": _mean,
    "var": _var,
    "std": _std,
    "vector_norm": _norm,
}
"""Array code for all of `x`, as the op has promoted it, and the op's attributes. None declines."""
