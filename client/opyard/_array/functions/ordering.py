"""NumPy's functions that sort and select."""

import functools
from typing import Any

import numpy as np

from opyard._array.functions.table import FUNCTIONS, implements
from opyard._array.namespace import searching, sets
from opyard._array.symbol import as_array, xp
from opyard._core.errors import InvalidValue


def _ordering(op: str, a: Any, axis: int | None = -1, kind: Any = None, stable: Any = None) -> Any:
    """Every sort is stable, which satisfies any `kind`."""
    return xp[op](a.ravel()) if axis is None else xp[op](a, axis=axis)


def _partitioning(op: str, a: Any, kth: Any, axis: int | None = -1) -> Any:
    """A sorted row is partitioned at every position, which serves a list of them."""
    if isinstance(kth, int | np.integer):
        return xp[op](a.ravel(), kth=kth) if axis is None else xp[op](a, axis=axis, kth=kth)
    ordered = _ordering(op, a, axis)
    length = ordered.shape[axis or 0]
    positions = np.atleast_1d(kth).tolist()
    if any(not -length <= each < length for each in positions):
        raise InvalidValue(f"kth={kth} is out of bounds for an axis of length {length}.")
    return ordered


@implements(np.take_along_axis)
def _take_along_axis(arr: Any, indices: Any, axis: int | None = -1) -> Any:
    if axis is None:
        return xp.take_along_axis(np.ravel(arr), indices)
    return xp.take_along_axis(arr, indices, axis=axis)


@implements(np.searchsorted)
def _searchsorted(a: Any, v: Any, side: str = "left", sorter: Any = None) -> Any:
    return searching.searchsorted(as_array(a), as_array(v), side=side, sorter=sorter)


@implements(np.isin)
def _isin(
    element: Any, test_elements: Any, assume_unique: bool = False, invert: bool = False
) -> Any:
    return sets.isin(as_array(element), as_array(test_elements), invert=invert)


FUNCTIONS.update(
    {
        np.take: lambda a, indices, axis=None: xp.take(a, indices, axis=axis),
        np.sort: functools.partial(_ordering, "sort"),
        np.argsort: functools.partial(_ordering, "argsort"),
        np.partition: functools.partial(_partitioning, "sort"),
        np.argpartition: functools.partial(_partitioning, "argsort"),
    }
)
