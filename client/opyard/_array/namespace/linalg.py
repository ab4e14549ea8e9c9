"""The `linalg` extension. Its factorings are ops, and the rest is spelled with them."""

import math
import operator
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from opyard._array.namespace.tables import LINALG
from opyard._array.symbol import as_array, xp
from opyard._core.dtypes import kind_of
from opyard._core.errors import InvalidMatrix, InvalidValue


class EigResult(NamedTuple):
    eigenvalues: Any
    eigenvectors: Any


class QRResult(NamedTuple):
    Q: Any
    R: Any


class SlogdetResult(NamedTuple):
    sign: Any
    logabsdet: Any


class SVDResult(NamedTuple):
    U: Any
    S: Any
    Vh: Any


@LINALG.function
def solve(x1: Any, x2: Any, /) -> Any:
    """The x for which `x1 @ x` is `x2`. Only an `x2` with one axis is a vector."""
    return xp.solve(as_array(x1), as_array(x2))


@LINALG.function
def inv(x: Any, /) -> Any:
    """The inverse of each matrix."""
    return xp.inv(x)


@LINALG.function
def det(x: Any, /) -> Any:
    """The determinant of each matrix."""
    return xp.det(x)


@LINALG.function
def slogdet(x: Any, /) -> SlogdetResult:
    """The sign of each determinant, and the logarithm of its size."""
    return SlogdetResult(*xp.slogdet(x))


@LINALG.function
def cholesky(x: Any, /, *, upper: bool = False) -> Any:
    """The triangular factor of each positive definite matrix."""
    return xp.cholesky(x, upper=upper)


@LINALG.function
def qr(x: Any, /, *, mode: str = "reduced") -> QRResult:
    """Orthonormal columns and an upper triangle, whose product is `x`."""
    return QRResult(*xp.qr(x, mode=mode))


@LINALG.function
def svd(x: Any, /, *, full_matrices: bool = True) -> SVDResult:
    """The singular value decomposition, with the largest value first."""
    return SVDResult(*xp.svd(x, full_matrices=bool(full_matrices)))


@LINALG.function
def svdvals(x: Any, /) -> Any:
    """The singular values, with the largest first."""
    return xp.svdvals(x)


@LINALG.function
def eigh(x: Any, /) -> EigResult:
    """A Hermitian matrix's eigenvalues, ascending, and its eigenvectors as columns."""
    return EigResult(*xp.eigh(x))


@LINALG.function
def eigvalsh(x: Any, /) -> Any:
    """A Hermitian matrix's eigenvalues, ascending."""
    return xp.eigvalsh(x)


@LINALG.function
def eig(x: Any, /) -> EigResult:
    """Eigenvalues in any order, and eigenvectors as columns. Both are always complex."""
    return EigResult(*xp.eig(x))


@LINALG.function
def eigvals(x: Any, /) -> Any:
    """Eigenvalues in any order. They are always complex."""
    return xp.eigvals(x)


def adjoint(x: Any) -> Any:
    return xp.conj(x).mT if kind_of(x.dtype) == "c" else x.mT


def for_each_matrix(number: Any) -> Any:
    """One number, or one for each matrix, made to broadcast with the singular values."""
    return as_array(number)[..., None] if np.ndim(number) else number


def significant(x: Any, values: Any, rtol: Any) -> Any:
    """Which of the singular values of `x` do not count as zero."""
    if rtol is None:
        rtol = max(x.shape[-2:]) * float(np.finfo(values.dtype).eps)
    return values > values[..., :1] * for_each_matrix(rtol)


@LINALG.function
def pinv(x: Any, /, *, rtol: Any = None) -> Any:
    """The pseudo-inverse, without the singular values up to `rtol` times the largest."""
    u, values, vh = svd(x, full_matrices=False)
    kept = xp.where(significant(x, values, rtol), values, math.inf)
    return adjoint(vh) / kept[..., None, :] @ adjoint(u)


@LINALG.function
def matrix_rank(x: Any, /, *, rtol: Any = None) -> Any:
    """How many singular values are over `rtol` times the largest."""
    return xp.sum(significant(x, svdvals(x), rtol), axis=-1)


@LINALG.function
def matrix_power(x: Any, n: int, /) -> Any:
    """The product of `n` copies of each matrix, or of its inverse if `n` is negative."""
    if x.ndim < 2 or x.shape[-2] != x.shape[-1]:
        raise InvalidMatrix(f"An array of shape {x.shape} does not hold square matrices.")
    if (n := operator.index(n)) == 0:
        return np.triu(np.tril(np.ones_like(x)))
    factor = result = inv(x) if n < 0 else xp.copy(x)
    for bit in f"{abs(n):b}"[1:]:
        result = result @ result @ factor if bit == "1" else result @ result
    return result


@LINALG.function
def matrix_norm(x: Any, /, *, keepdims: bool = False, ord: Any = "fro") -> Any:
    """`ord` is "fro", "nuc", or 1, 2 or infinity with either sign."""
    if ord in (None, "fro", "f"):
        return xp.vector_norm(x, axis=(-2, -1), keepdims=keepdims)
    if ord in (2, -2, "nuc"):
        sizes = svdvals(x)
    elif ord in (1, -1, math.inf, -math.inf):
        sizes = xp.vector_norm(x, axis=-2 if abs(ord) == 1 else -1, ord=1)
    else:
        raise InvalidValue(f"A matrix has no norm of the order {ord!r}.")
    norm = vector_norm(sizes, axis=-1, ord=1 if ord == "nuc" else ord * math.inf)
    return xp.expand_dims(norm, (-2, -1)) if keepdims else norm


@LINALG.function
def vector_norm(x: Any, /, *, axis: Any = None, keepdims: bool = False, ord: Any = 2) -> Any:
    """`sum(abs(x) ** ord) ** (1 / ord)`. An infinite `ord` gives an extreme, and 0 a count."""
    if isinstance(ord, str):
        raise InvalidValue(f"A vector has no norm of the order {ord!r}.")
    if ord == math.inf and not x.size:
        ord = 1  # which gives zeros, where there is no largest
    return xp.vector_norm(x, axis=axis, keepdims=keepdims, ord=2 if ord is None else ord)


@LINALG.function
def cross(x1: Any, x2: Any, /, *, axis: int = -1) -> Any:
    """The cross products of the vectors of three elements along `axis`."""
    x1, x2 = as_array(x1), as_array(x2)
    lengths = [x.shape[normalize_axis_index(axis, x.ndim)] for x in (x1, x2)]
    if lengths != [3, 3]:
        raise InvalidValue(f"A cross product takes vectors of 3 elements, not {lengths}.")
    a, b = (np.unstack(x, axis=axis) for x in (x1, x2))
    return xp.stack([a[i - 2] * b[i - 1] - a[i - 1] * b[i - 2] for i in range(3)], axis=axis)


@LINALG.function
def outer(x1: Any, x2: Any, /) -> Any:
    """The product of each element of one vector with each of another."""
    x1, x2 = as_array(x1), as_array(x2)
    if x1.ndim != 1 or x2.ndim != 1:
        raise InvalidValue(f"outer takes vectors, not the shapes {x1.shape} and {x2.shape}.")
    return xp.multiply(x1[:, None], x2)


@LINALG.function
def diagonal(x: Any, /, *, offset: int = 0) -> Any:
    """A diagonal of each matrix, which is read-only. A positive `offset` is above the main one."""
    return np.diagonal(x, offset, -2, -1)


@LINALG.function
def trace(x: Any, /, *, offset: int = 0, dtype: Any = None) -> Any:
    """The sum of a diagonal of each matrix."""
    return np.trace(x, offset, -2, -1, dtype)
