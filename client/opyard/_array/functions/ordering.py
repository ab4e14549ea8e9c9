"""NumPy's functions that sort and select."""

import functools
from typing import Any

import numpy as np

from opyard._array.functions.table import FUNCTIONS, implements
from opyard._array.symbol import xp


def _ordering(op: str, a: Any, axis: int | None = -1, kind: Any = None, stable: Any = None) -> Any:
    """Every sort is stable, which satisfies any `kind`."""
    return xp[op](a.ravel()) if axis is None else xp[op](a, axis=axis)


@implements(np.take_along_axis)
def _take_along_axis(arr: Any, indices: Any, axis: int | None = -1) -> Any:
    if axis is None:
        return xp.take_along_axis(np.ravel(arr), indices)
    return xp.take_along_axis(arr, indices, axis=axis)


FUNCTIONS.update(
    {
        np.take: lambda a, indices, axis=None: xp.take(a, indices, axis=axis),
        np.sort: functools.partial(_ordering, "sort"),
        np.argsort: functools.partial(_ordering, "argsort"),
    }
)
