"""The SVD of a table with many more rows than columns, by matrix products.

LAPACK's reflections sweep the whole table for each few columns. Here the eigenvectors of x.T @ x
turn the columns until they are nearly orthogonal. From such columns, unlike from x, a Cholesky
factor gives a QR that loses no digits, and what is left is the SVD of the small R.

A table that is near singular gets its QR a block of rows at a time. Neither way copies it whole.
"""

import math
from collections.abc import Sequence
from typing import Any

from opyard._core.dtypes import FLOAT64
from opyard_service.ops.matrices import converging

_LEAST_SIZE, _LEAST_ROWS_PER_COLUMN = 2**18, 8
_ROWS_AT_ONCE = 4096
_BLOCKS_HELD, _SQUARES_HELD = 6, 16  # at once, in doubles
_LEAST_SQUARE = 1e-280  # of a column's length, whose terms then do not underflow
_MOST_OVERLAP = 0.5


def is_tall_skinny(x: Any) -> bool:
    """Of an array or a spec."""
    if x.ndim != 2 or x.dtype.kind != "f" or x.size < _LEAST_SIZE:
        return False
    return bool(x.shape[0] >= _LEAST_ROWS_PER_COLUMN * x.shape[1])


def tall_skinny_workspace(m: int, n: int) -> int:
    rows = min(m, max(_ROWS_AT_ONCE, math.isqrt(m * n)))
    return (_BLOCKS_HELD * rows + _SQUARES_HELD * n) * n * FLOAT64.itemsize


def tall_skinny_svd(xp: Any, x: Any, out: Sequence[Any]) -> None:
    """Writes the reduced SVD of a matrix that `is_tall_skinny`."""
    u, values, vh = out
    to_q, r = _qr_by_products(xp, x, u) or _qr_by_blocks(xp, x, u)
    with converging(xp, r, "SVD"):
        signs = _signs_of_reflections(xp, u[: len(r)] @ to_q)
        left, values[...], vh[...] = xp.linalg.svd(signs[:, None] * r)
    _multiply(u, (to_q * signs) @ left, out=u)


def _qr_by_products(xp: Any, x: Any, u: Any) -> tuple[Any, Any] | None:
    """Fills `u`, and gives R after what turns `u` into Q. Declines if x is near singular."""
    if not xp.isfinite(gram := _gram(x)).all():
        return None
    turn = xp.linalg.eigh(gram)[1]
    _multiply(x, turn, out=u)
    gram = _gram(u)
    lengths = xp.sqrt(gram.diagonal())
    cosines = gram / lengths / lengths[:, None]
    overlap = abs(cosines - xp.eye(len(gram))).sum(axis=0).max()
    if not (overlap < _MOST_OVERLAP and gram.diagonal().min() > _LEAST_SQUARE):
        return None
    factor = xp.linalg.cholesky(cosines).T
    q, r = xp.linalg.qr((factor * lengths) @ turn.T)
    return xp.linalg.inv(factor) @ q / lengths[:, None], r


def _qr_by_blocks(xp: Any, x: Any, u: Any) -> tuple[Any, Any]:
    """The same for any x, by TSQR: the QR of each block of rows, and then of their stacked Rs."""
    m, n = x.shape
    count = round(math.sqrt(m / n))  # so that the stack is as large as a block
    blocks = [slice(at * m // count, (at + 1) * m // count) for at in range(count)]
    stack = xp.empty((count, n, n))
    for at, rows in enumerate(blocks):
        u[rows], stack[at] = xp.linalg.qr(x[rows].astype(FLOAT64, copy=False))
    q, r = xp.linalg.qr(stack.reshape(count * n, n))
    for at, rows in enumerate(blocks):
        u[rows] = u[rows] @ q[at * n : (at + 1) * n]
    return xp.eye(n), r


def _gram(x: Any) -> Any:
    starts = range(0, len(x), _ROWS_AT_ONCE)
    parts = (x[at : at + _ROWS_AT_ONCE].astype(FLOAT64, copy=False) for at in starts)
    return sum(part.T @ part for part in parts)


def _multiply(x: Any, matrix: Any, *, out: Any) -> None:
    for at in range(0, len(x), _ROWS_AT_ONCE):
        out[at : at + _ROWS_AT_ONCE] = x[at : at + _ROWS_AT_ONCE] @ matrix


def _signs_of_reflections(xp: Any, top: Any) -> Any:
    """The signs that LAPACK's QR gives the columns of a Q, from the square at its top.

    With them the singular vectors get NumPy's signs, which show in a fitted model.
    """
    signs = xp.empty(len(top))
    for at in range(len(top)):
        signs[at] = -xp.copysign(1.0, top[at, at])
        multiples = top[at + 1 :, at] / (top[at, at] - signs[at])
        top[at + 1 :, at + 1 :] -= multiples[:, None] * top[at, at + 1 :]
    return signs
