"""Functions that take an array as a set. No NaN equals another."""

from typing import Any, NamedTuple

import numpy as np

from opyard._array.namespace.dtypes import result_type
from opyard._array.namespace.tables import MAIN
from opyard._array.symbol import as_array, is_number, xp
from opyard._core.dtypes import kind_of


class UniqueAll(NamedTuple):
    values: Any
    indices: Any
    inverse_indices: Any
    counts: Any


class UniqueCounts(NamedTuple):
    values: Any
    counts: Any


class UniqueInverse(NamedTuple):
    values: Any
    inverse_indices: Any


@MAIN.function
def unique_all(x: Any, /) -> UniqueAll:
    """The distinct values in order, where each first is, which each element is, and counts."""
    return UniqueAll(*xp.unique_all(x))


@MAIN.function
def unique_counts(x: Any, /) -> UniqueCounts:
    """The distinct values in order, and how often each occurs."""
    return counted(x, equal_nan=False)


@MAIN.function
def unique_inverse(x: Any, /) -> UniqueInverse:
    """The distinct values in order, and which of them each element is."""
    found = unique_all(x)
    return UniqueInverse(found.values, found.inverse_indices)


@MAIN.function
def unique_values(x: Any, /) -> Any:
    """The distinct values, in order."""
    return unique_counts(x).values


def counted(x: Any, *, equal_nan: bool) -> UniqueCounts:
    """With no positions to find, a plain sort will do."""
    return UniqueCounts(*xp.unique_consecutive(xp.sort(xp.reshape(x, -1)), equal_nan=equal_nan))


@MAIN.function
def isin(x1: Any, x2: Any, /, *, invert: bool = False) -> Any:
    """Whether each element of `x1` is among those of `x2`."""
    if is_number(x2):
        found = xp.equal(x1, x2)
    elif is_number(x1):
        found = xp.any(xp.equal(x1, x2))
    else:
        found = _among(as_array(x1), np.ravel(x2))
    return ~found if invert else found


def _among(x: Any, members: Any) -> Any:
    kinds = {kind_of(x.dtype), kind_of(members.dtype)}
    # A search needs an order, and uint64 beside a signed integer would be searched as floats.
    is_rounded = kinds == {"i", "u"} and kind_of(result_type(x, members)) == "f"
    if "c" in kinds or is_rounded:
        return xp.any(xp.equal(x[..., None], members), axis=-1)
    places = xp.searchsorted(members := np.sort(members), x)
    return (places < members.size) & xp.equal(xp.take(np.pad(members, (0, 1)), places), x)
