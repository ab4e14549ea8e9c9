"""NumPy's functions that make an array like another."""

import functools
from typing import Any

import numpy as np

from opyard._array.functions.table import FUNCTIONS, implements
from opyard._array.symbol import promotable_of, xp
from opyard._dtypes import result_type


@implements(np.full_like)
def _full_like(a: Any, fill_value: Any, dtype: Any = None, *, shape: Any = None) -> Any:
    if shape is None and isinstance(fill_value, int | float | complex):
        return xp.full_like(a, fill_value, dtype=dtype)
    dtype = a.dtype if dtype is None else dtype
    # Starting from `a` keeps the result where `a` is, whatever the fill value.
    zero = xp.astype(xp.any(a[None][:0]), dtype)
    return xp.update_slice(
        xp.broadcast_to(zero, a.shape if shape is None else shape), fill_value, ()
    )


def _filled_like(fill: int, a: Any, dtype: Any = None, *, shape: Any = None) -> Any:
    return _full_like(a, fill, dtype, shape=shape)


@implements(np.result_type)
def _result_type(*operands: Any) -> Any:
    return result_type(*map(promotable_of, operands))


FUNCTIONS.update(
    {
        np.copy: lambda a: xp.copy(a),
        np.zeros_like: functools.partial(_filled_like, 0),
        np.empty_like: functools.partial(_filled_like, 0),
        np.ones_like: functools.partial(_filled_like, 1),
    }
)
