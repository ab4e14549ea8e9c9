"""Functions that multiply and sum over axes."""

import math
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from opyard._array.namespace.tables import LINALG, MAIN
from opyard._array.symbol import as_array, xp
from opyard._core.errors import InvalidValue


@MAIN.function
@LINALG.function
def matmul(x1: Any, x2: Any, /) -> Any:
    """The matrix product, batched over leading axes."""
    return xp.matmul(x1, x2)


@MAIN.function
@LINALG.function
def matrix_transpose(x: Any, /) -> Any:
    """A view with the last two axes swapped."""
    return xp.matrix_transpose(x)


@MAIN.function
@LINALG.function
def tensordot(x1: Any, x2: Any, /, *, axes: Any = 2) -> Any:
    """Sum products over pairs of axes, or over the last `axes` of `x1` and the first of `x2`."""
    a, b = as_array(x1), as_array(x2)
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


@MAIN.function
@LINALG.function
def vecdot(x1: Any, x2: Any, /, *, axis: int = -1) -> Any:
    """The dot products of the vectors along `axis`, with `x1` conjugated."""
    a, b = (as_array(x) if axis == -1 else np.moveaxis(x, axis, -1) for x in (x1, x2))
    a = a.conj() if a.dtype.kind == "c" else a
    if a.ndim == b.ndim == 1:
        return xp.matmul(a, b)
    if not (a.ndim and b.ndim):
        raise InvalidValue("A 0-d array holds no vectors. Use multiply.")
    return xp.matmul(a[..., None, :], b[..., None])[..., 0, 0]
