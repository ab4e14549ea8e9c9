"""NumPy's functions whose results have a shape that depends on data."""

from typing import Any

import numpy as np

from opyard._array.functions.table import FUNCTIONS, implements, only_defaults
from opyard._array.namespace import sets
from opyard._array.symbol import xp


@implements(np.nonzero)
def _nonzero(a: Any) -> Any:
    return xp.nonzero(a)


@implements(np.flatnonzero)
def _flatnonzero(a: Any) -> Any:
    return xp.nonzero(xp.reshape(a, -1))[0]


@implements(np.argwhere)
def _argwhere(a: Any) -> Any:
    return xp.stack(xp.nonzero(a), axis=1) if a.ndim else _argwhere(a[None])[:, :0]


@implements(np.unique)
def _unique(
    ar: Any,
    return_index: bool = False,
    return_inverse: bool = False,
    return_counts: bool = False,
    axis: int | None = None,
    *,
    equal_nan: bool = True,
    sorted: bool = True,
) -> Any:
    """The values are always sorted, which satisfies any `sorted`."""
    if not (axis in (0, -1) and ar.ndim == 1):
        only_defaults("numpy.unique", axis=(axis, None))
    if not (return_index or return_inverse):
        found = sets.counted(ar, equal_nan=bool(equal_nan))
        return tuple(found) if return_counts else found.values
    values, *others = xp.unique_all(ar, equal_nan=bool(equal_nan))
    asked = zip(others, (return_index, return_inverse, return_counts), strict=True)
    return values, *(each for each, is_asked in asked if is_asked)


FUNCTIONS.update(
    {
        np.unique_all: sets.unique_all,
        np.unique_counts: sets.unique_counts,
        np.unique_inverse: sets.unique_inverse,
        np.unique_values: sets.unique_values,
    }
)
