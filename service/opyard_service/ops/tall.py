"""The SVD of a table with many more rows than columns, by matrix products.

LAPACK's reflections sweep the whole table for each few columns. Here the eigenvectors of x.T @ x
turn the columns until they are nearly orthogonal. From such columns, unlike from x, a Cholesky
factor gives a QR that loses no digits, and what is left is the SVD of the small R.
"""

from collections.abc import Sequence
from typing import Any

from opyard._dtypes import FLOAT64

_LEAST_SIZE, _LEAST_ROWS_PER_COLUMN = 2**18, 8
_ROWS_AT_ONCE = 4096
_LEAST_SQUARE = 1e-280  # of a column's length, whose terms then do not underflow
_MOST_OVERLAP = 0.5


def tall_svd(xp: Any, x: Any, out: Sequence[Any]) -> bool:
    """Writes the reduced SVD. Declines a matrix of another shape, or one that is near singular."""
    if x.ndim != 2 or x.dtype.kind != "f" or x.size < _LEAST_SIZE:
        return False
    (m, n), (u, values, vh) = x.shape, out
    if m < _LEAST_ROWS_PER_COLUMN * n or not xp.isfinite(gram := _gram(x)).all():
        return False
    turn = xp.linalg.eigh(gram)[1]
    _multiply(x, turn, out=u)
    gram = _gram(u)
    lengths = xp.sqrt(gram.diagonal())
    cosines = gram / lengths / lengths[:, None]
    overlap = abs(cosines - xp.eye(n)).sum(axis=0).max()
    if not (overlap < _MOST_OVERLAP and gram.diagonal().min() > _LEAST_SQUARE):
        return False
    factor = xp.linalg.cholesky(cosines).T
    q, r = xp.linalg.qr((factor * lengths) @ turn.T)
    to_q = xp.linalg.inv(factor) @ q / lengths[:, None]
    signs = _signs_of_reflections(xp, u[:n] @ to_q)
    left, values[...], vh[...] = xp.linalg.svd(signs[:, None] * r)
    _multiply(u, (to_q * signs) @ left, out=u)
    return True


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
