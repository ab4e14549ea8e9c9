"""NumPy's functions that sort and search."""

import functools
from typing import Any

import numpy as np

from opyard._array.functions.table import FUNCTIONS, implements
from opyard._array.namespace import searching
from opyard._array.operands import as_arrays, as_operand, cast, listed, require, sample_of
from opyard._array.symbol import as_array, xp
from opyard._core.dtypes import INT64
from opyard._core.errors import InvalidType, InvalidValue
from opyard._core.lengths import may_equal


def _ordering(
    op: str,
    a: Any,
    axis: int | None = -1,
    kind: Any = None,
    *,
    order: Any = None,
    stable: Any = None,
) -> Any:
    """Every sort is stable, which satisfies any `kind`."""
    np.sort([], kind=kind, order=order, stable=stable)  # which checks them
    return xp[op](a.ravel()) if axis is None else xp[op](a, axis=axis)


def _partitioning(
    op: str,
    a: Any,
    kth: Any,
    axis: int | None = -1,
    kind: str = "introselect",
    *,
    order: Any = None,
) -> Any:
    """A sorted row is partitioned at every position, which serves a list of them."""
    np.partition([0], 0, kind=kind, order=order)  # type: ignore[call-overload]
    if isinstance(kth, int | np.integer):
        return xp[op](a.ravel(), kth=kth) if axis is None else xp[op](a, axis=axis, kth=kth)
    ordered, kth = _ordering(op, a, axis), as_operand(kth)
    length = ordered.shape[axis or 0]
    require((kth >= -length) & (kth < length), InvalidValue("kth is out of bounds for its axis."))
    return ordered


@implements(np.lexsort)
def _lexsort(keys: Any, axis: int = -1) -> Any:
    """Each sort is stable, so it leaves ties in the order of the keys before."""
    if not (keys := as_arrays(*listed(keys))):
        raise InvalidType("lexsort takes one key or more.")
    if not all(may_equal(each.shape, keys[0].shape) for each in keys):
        raise InvalidValue("The keys of lexsort have one shape.")
    if not keys[0].ndim:
        return xp.zeros_like(keys[0], dtype=INT64)
    order = xp.argsort(keys[0], axis)
    for key in keys[1:]:
        order = xp.take_along_axis(
            order, xp.argsort(xp.take_along_axis(key, order, axis), axis), axis
        )
    return order


@implements(np.sort_complex)
def _sort_complex(a: Any) -> Any:
    return cast(xp.sort(a), np.sort_complex(sample_of(a)).dtype)


@implements(np.searchsorted)
def _searchsorted(a: Any, v: Any, side: str = "left", sorter: Any = None) -> Any:
    return searching.searchsorted(as_array(a), as_array(v), side=side, sorter=sorter)


FUNCTIONS.update(
    {
        np.sort: functools.partial(_ordering, "sort"),
        np.argsort: functools.partial(_ordering, "argsort"),
        np.partition: functools.partial(_partitioning, "sort"),
        np.argpartition: functools.partial(_partitioning, "argsort"),
    }
)
