"""`numpy.linalg`, where it goes beyond the standard's extension or spells it differently."""

import functools
import math
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from opyard._array.functions.table import FUNCTIONS, implements
from opyard._array.namespace import linalg, products
from opyard._array.namespace.linalg import adjoint
from opyard._array.operands import as_arrays
from opyard._array.symbol import as_array, xp
from opyard._core.dtypes import FLOAT64, kind_of, result_type
from opyard._core.errors import InvalidMatrix, InvalidValue
from opyard._core.lengths import may_equal

_NOT_GIVEN: Any = object()


def _as_lower(a: Any, triangle: str) -> Any:
    if triangle.upper() not in ("L", "U"):
        raise InvalidValue(f"UPLO is 'L' or 'U', not {triangle!r}.")
    return a if triangle.upper() == "L" else adjoint(a)


def _filled_in(a: Any, hermitian: bool) -> Any:
    """Of a Hermitian matrix, NumPy reads only the lower triangle."""
    return np.tril(a) + adjoint(np.tril(a, -1)) if hermitian else a


@implements(np.linalg.qr)
def _qr(a: Any, mode: str = "reduced") -> Any:
    return linalg.qr(a).R if mode == "r" else linalg.qr(a, mode=mode)


@implements(np.linalg.svd)
def _svd(
    a: Any, full_matrices: bool = True, compute_uv: bool = True, hermitian: bool = False
) -> Any:
    a = _filled_in(a, hermitian)
    return linalg.svd(a, full_matrices=full_matrices) if compute_uv else linalg.svdvals(a)


@implements(np.linalg.pinv)
def _pinv(a: Any, rcond: Any = None, hermitian: bool = False, *, rtol: Any = _NOT_GIVEN) -> Any:
    if rtol is _NOT_GIVEN:
        rtol = 1e-15 if rcond is None else rcond
    elif rcond is not None:
        raise InvalidValue("Give rcond or rtol, not both.")
    return linalg.pinv(_filled_in(a, hermitian), rtol=rtol)


@implements(np.linalg.matrix_rank)
def _matrix_rank(A: Any, tol: Any = None, hermitian: bool = False, *, rtol: Any = None) -> Any:
    if tol is not None and rtol is not None:
        raise InvalidValue("Give tol or rtol, not both.")
    if A.ndim < 2:
        return xp.sum(xp.any(A))
    if tol is None:
        return linalg.matrix_rank(_filled_in(A, hermitian), rtol=rtol)
    return xp.sum(linalg.svdvals(_filled_in(A, hermitian)) > linalg.for_each_matrix(tol), axis=-1)


@implements(np.linalg.lstsq)
def _lstsq(a: Any, b: Any, rcond: float | None = None) -> Any:
    """The residuals' shape depends on the rank."""
    a, b = as_arrays(a, b)
    if a.ndim != 2 or b.ndim not in (1, 2) or not may_equal(a.shape[:1], b.shape[:1]):
        raise InvalidMatrix(f"The shapes {a.shape} and {b.shape} do not make a system.")
    dtype = result_type(*(x.dtype if kind_of(x.dtype) in "fc" else FLOAT64 for x in (a, b)))
    u, values, vh = linalg.svd(a.astype(dtype), full_matrices=False)
    if rcond is not None:  # which may be traced
        rcond = rcond * (rcond >= 0) + float(np.finfo(dtype).eps) * (rcond < 0)
    counted, columns = linalg.significant(a, values, rcond), b[:, None] if b.ndim == 1 else b
    x = adjoint(vh) / xp.where(counted, values, math.inf) @ (adjoint(u) @ columns)
    rank, residuals = xp.sum(counted, dtype="int32"), xp.sum(abs(columns - a @ x) ** 2, axis=0)
    has_residuals = (rank == a.shape[1]) & (a.shape[0] > a.shape[1])
    residuals = residuals[: xp.where(has_residuals, residuals.size, 0)]
    return x[:, 0] if b.ndim == 1 else x, residuals, rank, values


@implements(np.linalg.tensorinv)
def _tensorinv(a: Any, ind: int = 2) -> Any:
    if ind < 1:
        raise InvalidValue(f"ind must be positive, and is {ind}.")
    rows, columns = a.shape[:ind], a.shape[ind:]
    return linalg.inv(a.reshape(math.prod(columns), -1)).reshape(*columns, *rows)


@implements(np.linalg.tensorsolve)
def _tensorsolve(a: Any, b: Any, axes: Any = None) -> Any:
    a, b = as_arrays(a, b)
    if axes is not None:
        a = np.moveaxis(a, axes, range(-len(axes), 0))
    if a.size != (size := math.prod(shape := a.shape[b.ndim - a.ndim :])) ** 2:
        raise InvalidMatrix(f"The shapes {a.shape} and {b.shape} do not make a square system.")
    return linalg.solve(a.reshape(size, size), b.ravel()).reshape(shape)


@implements(np.linalg.norm)
def _norm(x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    if ord is None:
        return linalg.vector_norm(x, axis=axis, keepdims=keepdims)
    axes = normalize_axis_tuple(range(x.ndim) if axis is None else axis, x.ndim)
    if len(axes) == 1:
        return linalg.vector_norm(x, axis=axes, keepdims=keepdims, ord=ord)
    if len(axes) != 2:
        raise InvalidValue(f"A norm is over one axis or two, not {len(axes)}.")
    norm = linalg.matrix_norm(np.moveaxis(x, axes, (-2, -1)), ord=ord)
    return xp.expand_dims(norm, axes) if keepdims else norm


@implements(np.linalg.cond)
def _cond(x: Any, p: Any = None) -> Any:
    if not x.size:
        raise InvalidMatrix("An empty matrix has no condition number.")
    if p in (None, 2, -2):
        values = linalg.svdvals(x)
        ratio = values[..., -1] / values[..., 0] if p == -2 else values[..., 0] / values[..., -1]
        return xp.where(xp.isnan(ratio), math.inf, ratio)
    is_singular = linalg.slogdet(x).sign == 0
    inverse = linalg.inv(xp.where(is_singular[..., None, None], linalg.matrix_power(x, 0), x))
    product = linalg.matrix_norm(x, ord=p) * linalg.matrix_norm(inverse, ord=p)
    return xp.where(is_singular, math.inf, product)


@implements(np.linalg.multi_dot)
def _multi_dot(arrays: Any) -> Any:
    """In the order that takes the fewest multiplications."""
    arrays = list(map(as_array, arrays))
    if len(arrays) < 2 or any(each.ndim != 2 for each in arrays[1:-1]):
        raise InvalidValue("multi_dot takes two arrays or more, with only matrices between them.")
    first, *others = arrays
    lengths = [math.prod(first.shape[:-1]), *map(len, others), math.prod(others[-1].shape[1:])]

    @functools.cache
    def best(start: int, stop: int) -> tuple[int, int]:
        """The cost of a run of factors, and where to cut it."""
        outer, cuts = lengths[start] * lengths[stop], range(start + 1, stop)
        costs = [(best(start, at)[0] + best(at, stop)[0] + outer * lengths[at], at) for at in cuts]
        return min(costs, default=(0, start))

    def product(start: int, stop: int) -> Any:
        cut = best(start, stop)[1]
        return arrays[start] if cut == start else np.dot(product(start, cut), product(cut, stop))

    return product(0, len(arrays))


def _of_matrices(name: str, a: Any) -> Any:
    return getattr(linalg, name)(a)


for _module, _names in (
    (linalg, "cholesky svdvals matrix_norm vector_norm"),
    (linalg, "cross outer diagonal trace"),
    (products, "matmul matrix_transpose tensordot vecdot"),
):
    FUNCTIONS.update({getattr(np.linalg, name): getattr(_module, name) for name in _names.split()})
for _name in ("inv", "det", "slogdet", "eig", "eigvals"):
    FUNCTIONS[getattr(np.linalg, _name)] = functools.partial(_of_matrices, _name)
FUNCTIONS[np.linalg.eigh] = lambda a, UPLO="L": linalg.eigh(_as_lower(a, UPLO))
FUNCTIONS[np.linalg.eigvalsh] = lambda a, UPLO="L": linalg.eigvalsh(_as_lower(a, UPLO))
FUNCTIONS[np.linalg.matrix_power] = lambda a, n: linalg.matrix_power(a, n)
FUNCTIONS[np.linalg.solve] = lambda a, b: linalg.solve(a, b)
