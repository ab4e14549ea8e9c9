"""NumPy's functions that multiply and sum over axes."""

from typing import Any

import numpy as np

from opyard._array.functions.table import FUNCTIONS, implements
from opyard._array.namespace import products
from opyard._array.symbol import as_array, following, xp
from opyard._core.errors import InvalidType


@implements(np.tensordot)
def _tensordot(a: Any, b: Any, axes: Any = 2) -> Any:
    return products.tensordot(a, b, axes=axes)


@implements(np.dot)
def _dot(a: Any, b: Any) -> Any:
    a, b = as_array(a), as_array(b)
    if a.ndim == 0 or b.ndim == 0:
        return xp.multiply(a, b)
    return xp.matmul(a, b) if b.ndim <= 2 else _tensordot(a, b, (-1, -2))


@implements(np.einsum)
def _einsum(subscripts: Any, /, *operands: Any, optimize: Any = False) -> Any:
    if not isinstance(subscripts, str):
        raise InvalidType("numpy.einsum on an opyard.Array takes its subscripts as a string.")
    terms, arrow, output = subscripts.partition("->")
    letters = list(filter(str.isalpha, terms))
    sums_nothing = set(letters) <= set(output) if arrow else len(set(letters)) == len(letters)
    arrays = list(map(as_array, operands))
    if len(arrays) == 1 and sums_nothing:
        return following("this einsum", _rearranged, arrays[0], subscripts)
    return xp.einsum(arrays, subscripts)


def _rearranged(a: Any, subscripts: str) -> Any:
    return xp.einsum([a], subscripts)


FUNCTIONS.update(
    {
        np.inner: lambda a, b: _tensordot(a, b, (-1, -1) if np.ndim(a) and np.ndim(b) else 0),
        np.vdot: lambda a, b: np.vecdot(np.ravel(a), np.ravel(b)),
        np.outer: lambda a, b: xp.multiply(np.reshape(a, (-1, 1)), np.ravel(b)),
    }
)
