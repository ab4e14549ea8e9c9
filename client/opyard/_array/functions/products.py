"""NumPy's functions that multiply and sum over axes."""

import math
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from opyard._array.functions.table import FUNCTIONS, implements
from opyard._array.symbol import as_array, detached, xp
from opyard._errors import InvalidType, InvalidValue


@implements(np.tensordot)
def _tensordot(a: Any, b: Any, axes: Any = 2) -> Any:
    a, b = as_array(a), as_array(b)
    pairs = (range(-axes, 0), range(axes)) if isinstance(axes, int | np.integer) else axes
    of_a, of_b = normalize_axis_tuple(pairs[0], a.ndim), normalize_axis_tuple(pairs[1], b.ndim)
    summed = [a.shape[axis] for axis in of_a]
    if summed != [b.shape[axis] for axis in of_b]:
        raise InvalidValue(f"The shapes {a.shape} and {b.shape} differ on the summed axes.")
    rows = {axis: n for axis, n in enumerate(a.shape) if axis not in of_a}
    columns = {axis: n for axis, n in enumerate(b.shape) if axis not in of_b}
    left = a.transpose([*rows, *of_a]).reshape(math.prod(rows.values()), math.prod(summed))
    right = b.transpose([*of_b, *columns]).reshape(math.prod(summed), math.prod(columns.values()))
    return xp.matmul(left, right).reshape([*rows.values(), *columns.values()])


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
    result = xp.einsum(list(map(as_array, operands)), subscripts)
    terms, arrow, output = subscripts.partition("->")
    letters = list(filter(str.isalpha, terms))
    sums_nothing = set(letters) <= set(output) if arrow else len(set(letters)) == len(letters)
    return detached(result, "this einsum") if len(operands) == 1 and sums_nothing else result


FUNCTIONS.update(
    {
        np.inner: lambda a, b: _tensordot(a, b, (-1, -1) if np.ndim(a) and np.ndim(b) else 0),
        np.vdot: lambda a, b: np.vecdot(np.ravel(a), np.ravel(b)),
        np.outer: lambda a, b: xp.multiply(np.reshape(a, (-1, 1)), np.ravel(b)),
    }
)
