"""The `linalg` of the GPU's namespace: CuPy's, made to compute and to fail as NumPy's does."""

import functools
from typing import Any

import cupy
import cupyx
import numpy as np

from opyard._core.dtypes import FLOAT64

_LEAST_GAP = 1e-5  # as a share of the largest eigenvalue; a step's own error is then under an ulp


def __getattr__(name: str) -> Any:
    if name.startswith("_"):
        raise AttributeError(name)
    return functools.partial(_in_doubles, getattr(cupy.linalg, name))


def _in_doubles(function: Any, *matrices: Any, **options: Any) -> Any:
    """Unless it is told to raise, CuPy ignores cuSOLVER's status, and gives what was left."""
    wide = [x.astype(np.promote_types(x.dtype, FLOAT64), copy=False) for x in matrices]
    with cupyx.errstate(linalg="raise"):
        return function(*wide, **options)


def solve(a: Any, b: Any) -> Any:
    """CuPy's does not broadcast."""
    if b.ndim == 1:
        return solve(a, b[:, None])[..., 0]
    stack = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    a, b = (cupy.broadcast_to(x, (*stack, *x.shape[-2:])) for x in (a, b))
    return _in_doubles(cupy.linalg.solve, a, b)


def eigh(a: Any) -> Any:
    """A stack goes to Jacobi's method, whose vectors have ten times LAPACK's error. One step of
    Newton's method removes that, except between eigenvalues that are too close for it."""
    values, vectors = _in_doubles(cupy.linalg.eigh, a)
    if a.ndim == 2 or not a.size:
        return values, vectors
    lower, adjoint = cupy.tril(a.astype(vectors.dtype), -1), vectors.mT.conj()
    identity = cupy.eye(a.shape[-1])
    hermitian = lower + lower.mT.conj() + a.real * identity
    overlaps = adjoint @ vectors
    skew, gaps = (
        identity - (overlaps + overlaps.mT.conj()) / 2,
        values[..., None, :] - values[..., None],
    )
    is_apart = abs(gaps) > _LEAST_GAP * abs(values).max(-1)[..., None, None]
    nearly_diagonal = adjoint @ hermitian @ vectors
    # Made exactly Hermitian, so that dividing its rounding by a gap leaves the vectors orthogonal.
    nearly_diagonal = nearly_diagonal / 2 + nearly_diagonal.mT.conj() / 2
    turn = (nearly_diagonal + values[..., None, :] * skew) / gaps
    return values, vectors + vectors @ cupy.where(is_apart & cupy.isfinite(turn), turn, skew / 2)


def inv(a: Any) -> Any:
    return solve(a, cupy.eye(a.shape[-1], dtype=a.dtype))
