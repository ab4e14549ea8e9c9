"""NumPy's functions that reduce along axes."""

import functools
import math
from typing import Any

import numpy as np

from opyard._array.functions.table import FUNCTIONS, implements, only_defaults
from opyard._array.symbol import xp
from opyard._dtypes import FLOAT64, as_dtype, kind_of, result_type, widened
from opyard._errors import InvalidType


def _accumulating(
    op: str, a: Any, axis: Any = None, dtype: Any = None, out: Any = None, keepdims: bool = False
) -> Any:
    only_defaults(op, out=(out, None))
    return xp[op](a, axis=axis, dtype=dtype, keepdims=keepdims)


def _selecting(op: str, a: Any, axis: Any = None, out: Any = None, keepdims: bool = False) -> Any:
    only_defaults(op, out=(out, None))
    return xp[op](a, axis=axis, keepdims=keepdims)


def _statistic(op: str, a: Any, dtype: Any, out: Any, **attributes: Any) -> Any:
    only_defaults(op, out=(out, None))
    if dtype is None:
        return xp[op](a, **attributes)
    wide = result_type(a.dtype, widened(as_dtype(dtype)))
    return xp.astype(xp[op](xp.astype(a, wide), **attributes), dtype)


@implements(np.mean)
def _mean(
    a: Any, axis: Any = None, dtype: Any = None, out: Any = None, keepdims: bool = False
) -> Any:
    return _statistic("mean", a, dtype, out, axis=axis, keepdims=keepdims)


def _spread(
    op: str,
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    out: Any = None,
    ddof: float = 0,
    keepdims: bool = False,
    *,
    correction: float = 0,
) -> Any:
    return _statistic(
        op, a, dtype, out, axis=axis, correction=ddof or correction, keepdims=keepdims
    )


for _shared, _ops in (
    (_accumulating, "sum prod"),
    (_selecting, "max min argmax argmin any all"),
    (_spread, "var std"),
):
    FUNCTIONS.update({getattr(np, op): functools.partial(_shared, op) for op in _ops.split()})
FUNCTIONS[np.amax], FUNCTIONS[np.amin] = FUNCTIONS[np.max], FUNCTIONS[np.min]


@implements(np.count_nonzero)
def _count_nonzero(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    return xp.sum(a != 0, axis=axis, keepdims=keepdims)


@implements(np.linalg.norm)
def _norm(x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    size = abs(x if kind_of(x.dtype) in "fc" else xp.astype(x, FLOAT64))
    wide, over = xp.astype(size, widened(size.dtype)), {"axis": axis, "keepdims": keepdims}
    of_vectors = (x.ndim if axis is None else np.size(axis)) == 1
    if ord is None or ord == (2 if of_vectors else "fro"):
        norm = xp.sqrt(xp.sum(wide * wide, **over))
    elif not of_vectors or isinstance(ord, str):
        raise InvalidType(f"numpy.linalg.norm(ord={ord!r}) is not supported for these axes.")
    elif math.isinf(ord):
        norm = (xp.max if ord > 0 else xp.min)(wide, **over)
    else:
        norm = xp.sum(wide ** float(ord), **over) ** (1 / ord) if ord else xp.sum(wide != 0, **over)
    return xp.astype(norm, size.dtype)
