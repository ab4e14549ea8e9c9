"""Polynomials as vectors of coefficients, with the highest power first."""

from typing import Any

import numpy as np

from opyard._array.functions.table import FUNCTIONS, implements
from opyard._array.keys import range_beside
from opyard._array.operands import (
    as_arrays,
    as_operand,
    cast,
    decides_dtype,
    inexact_dtype,
    is_empty,
)
from opyard._array.symbol import xp
from opyard._core.dtypes import FLOAT64, INT64, kind_of, result_type
from opyard._core.errors import InvalidType, InvalidValue
from opyard._core.lengths import as_int, may_equal, most


@implements(np.vander)
def _vander(x: Any, N: int | None = None, increasing: bool = False) -> Any:
    if x.ndim != 1:
        raise InvalidValue(f"vander takes a vector, not the shape {x.shape}.")
    if (count := x.shape[0] if N is None else as_int(N)) < 0:
        raise InvalidValue(f"N must not be negative, and is {N}.")
    factors = xp.where(range_beside(x, count) > 0, cast(x, result_type(x.dtype, INT64))[:, None], 1)
    powers = xp.cumulative_prod(factors, axis=1)
    return powers if increasing else powers[:, ::-1]


@implements(np.polyval)
def _polyval(p: Any, x: Any) -> Any:
    p, x = as_operand(p), as_operand(x)
    y = np.zeros_like(x)
    for at in range(len(p)):
        y = y * x + p[at]
    return y


def _aligned(a1: Any, a2: Any) -> list[Any]:
    """With leading zeros, so that they have one length."""
    pair = [np.atleast_1d(each) for each in as_arrays(a1, a2)]
    length = most(*(each.shape[0] for each in pair))
    return [xp.pad(each, (length - each.shape[0], 0)) for each in pair]


@implements(np.polymul)
def _polymul(a1: Any, a2: Any) -> Any:
    """NumPy first drops the leading zeros of each, but for one."""
    pair = [np.atleast_1d(each) for each in as_arrays(a1, a2)]
    first, second = (xp.sum(xp.cumulative_sum(each[:-1] != 0) == 0) for each in pair)
    return np.convolve(pair[0], pair[1])[first + second :]


@implements(np.polydiv)
def _polydiv(u: Any, v: Any) -> Any:
    u, v = (np.atleast_1d(each) + 0.0 for each in as_arrays(u, v))
    rest, size = xp.astype(u, result_type(u.dtype, v.dtype)), len(v)
    quotient = np.zeros_like(rest, shape=max(len(u) - size + 1, 1))
    for at in range(len(u) - size + 1):
        quotient[at] = factor = 1 / v[0] * rest[at]
        rest[at : at + size] -= factor * v
    return quotient, rest[xp.sum(xp.cumulative_sum(~(abs(rest[:-1]) <= 1e-8)) == 0) :]


def _checked_order(m: Any) -> int:
    if (m := int(m)) < 0:
        raise InvalidValue(f"The order m must not be negative, and is {m}.")
    return int(m)


@implements(np.polyder)
def _polyder(p: Any, m: int = 1) -> Any:
    for _ in range(_checked_order(m)):
        p = p[:-1] * range_beside(p, p.shape[0] - 1, 0, -1)
    return p


@implements(np.polyint)
def _polyint(p: Any, m: int = 1, k: Any = None) -> Any:
    m, constants = _checked_order(m), np.atleast_1d(as_operand(0.0 if k is None else k))
    if len(constants) == 1 and m > 1:
        constants = constants * np.ones(m)
    if len(constants) < m:
        raise InvalidValue(f"k is one number, or {m} of them.")
    for at in range(m):
        p = xp.concat([p / range_beside(p, p.shape[0], 0, -1), constants[at : at + 1]])
    return p


@implements(np.polyfit)
def _polyfit(
    x: Any, y: Any, deg: int, rcond: Any = None, full: bool = False, w: Any = None, cov: Any = False
) -> Any:
    x, y, w = (each if each is None else each + 0.0 for each in as_arrays(x, y, w))
    if (terms := int(deg) + 1) < 1:
        raise InvalidValue(f"deg must not be negative, and is {deg}.")
    fits = may_equal(x.shape, y.shape[:1]) and (w is None or may_equal(x.shape, w.shape))
    if not fits or y.ndim > 2 or is_empty(x.size):
        raise InvalidType("x and w are vectors that are not empty, and y has a row for each of x.")
    rcond = x.shape[0] * float(np.finfo(x.dtype).eps) if rcond is None else rcond
    table, per_column = _vander(x, terms), (..., *[None] * (y.ndim - 1))
    if w is not None:
        table, y = table * w[:, None], y * w[per_column]
    scale = xp.sqrt((table * table).sum(axis=0))
    fitted, residuals, rank, values = np.linalg.lstsq(table := table / scale, y, rcond)
    fitted = fitted / scale[per_column]
    if full or not cov:
        return (fitted, residuals, rank, values, rcond) if full else fitted
    spread = np.linalg.inv(table.T @ table) / np.outer(scale, scale)
    if cov == "unscaled":
        return fitted, spread[per_column]
    if len(x) <= terms:
        raise InvalidValue("To scale the covariance, there must be more points than coefficients.")
    return fitted, spread[per_column] * (residuals / (len(x) - terms))


@implements(np.roots)
def _roots(p: Any) -> Any:
    """The eigenvalues of the companion matrix."""
    if (p := np.atleast_1d(p)).ndim != 1:
        raise InvalidValue(f"roots takes a vector, not the shape {p.shape}.")
    p = np.trim_zeros(cast(p, inexact_dtype(p.dtype)), "f")
    rows = range_beside(p, most(p.shape[0] - 1, 0))[:, None]
    roots = xp.eigvals(xp.where(rows == 0, -p[1:] / p[:1], rows == rows.T + 1))
    if kind_of(p.dtype) == "c":
        return roots
    is_complex = decides_dtype(roots.imag != 0, "roots", "Give it complex coefficients.")
    return roots if is_complex else xp.copy(roots.real)


@implements(np.poly)
def _poly(seq_of_zeros: Any) -> Any:
    zeros = np.atleast_1d(seq_of_zeros)
    is_real = kind_of(zeros.dtype) != "c"
    if zeros.ndim == 2 and zeros.shape[0] == zeros.shape[1] != 0:
        zeros = xp.eigvals(zeros)
    elif zeros.ndim != 1:
        raise InvalidValue("poly takes a vector, or a square matrix that is not empty.")
    dtype = zeros.dtype if zeros.dtype.char in "fdFD" else FLOAT64
    if not len(zeros := cast(zeros, dtype)):
        return 1.0
    p = np.ones_like(zeros, shape=1)
    for at in range(len(zeros)):
        p = xp.pad(p, (0, 1)) - zeros[at] * xp.pad(p, (1, 0))
    if is_real:
        return xp.copy(p.real)
    is_unpaired = np.sort(zeros) != np.sort(zeros.conj())
    advice = "Multiply the factors with np.convolve."
    return p if decides_dtype(is_unpaired, "poly of complex roots", advice) else xp.copy(p.real)


FUNCTIONS[np.polyadd] = lambda a1, a2: xp.add(*_aligned(a1, a2))
FUNCTIONS[np.polysub] = lambda a1, a2: xp.subtract(*_aligned(a1, a2))
