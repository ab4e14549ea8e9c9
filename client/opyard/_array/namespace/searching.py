"""Functions that search, sort and select."""

from typing import Any

import numpy as np

from opyard._array.keys import has_spec
from opyard._array.namespace.tables import MAIN
from opyard._array.symbol import xp
from opyard._core.errors import InvalidValue
from opyard._core.lengths import may_equal


@MAIN.function
def argmax(x: Any, /, *, axis: int | None = None, keepdims: bool = False) -> Any:
    """The index of the first largest element."""
    return xp.argmax(x, axis=axis, keepdims=keepdims)


@MAIN.function
def argmin(x: Any, /, *, axis: int | None = None, keepdims: bool = False) -> Any:
    """The index of the first smallest element."""
    return xp.argmin(x, axis=axis, keepdims=keepdims)


@MAIN.function
def nonzero(x: Any, /) -> tuple[Any, ...]:
    """The indices of the nonzero elements, as an array for each axis."""
    return tuple(xp.nonzero(x))


@MAIN.function
def count_nonzero(x: Any, /, *, axis: Any = None, keepdims: bool = False) -> Any:
    """How many elements are nonzero."""
    return xp.sum(x != 0, axis=axis, keepdims=keepdims)


@MAIN.function
def searchsorted(x1: Any, x2: Any, /, *, side: str = "left", sorter: Any = None) -> Any:
    """Where each of `x2` would go in the vector `x1`, which is sorted, or which `sorter` sorts."""
    if sorter is None:
        return xp.searchsorted(x1, x2, side)
    if has_spec(x1) and not may_equal(ours := np.shape(x1), theirs := np.shape(sorter)):
        raise InvalidValue(f"A sorter of shape {theirs} cannot sort an array of shape {ours}.")
    return xp.searchsorted(xp.take(x1, sorter, axis=0), x2, side)


@MAIN.function
def where(condition: Any, x1: Any, x2: Any, /) -> Any:
    """`x1` where `condition` holds, and `x2` elsewhere."""
    return xp.where(condition, x1, x2)


@MAIN.function
def sort(x: Any, /, *, axis: int = -1, descending: bool = False, stable: bool = True) -> Any:
    """A sorted copy. NaN is the largest value."""
    return xp.sort(x, axis=axis, descending=descending)


@MAIN.function
def argsort(x: Any, /, *, axis: int = -1, descending: bool = False, stable: bool = True) -> Any:
    """The indices that would sort `x`. Equal elements always keep their order."""
    return xp.argsort(x, axis=axis, descending=descending)


@MAIN.function
def take(x: Any, indices: Any, /, *, axis: int | None = None) -> Any:
    """The entries at `indices` along `axis`. An index out of bounds is an error."""
    return xp.take(x, indices, axis=axis)


@MAIN.function
def take_along_axis(x: Any, indices: Any, /, *, axis: int = -1) -> Any:
    """For each row of `x` along `axis`, the entries at that row of `indices`."""
    return xp.take_along_axis(x, indices, axis=axis)
