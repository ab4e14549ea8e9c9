"""The factorings for which NumPy would stop every other thread of the server, or mostly copy.

NumPy lets go of Python's lock only for a result of over 500 elements. A determinant has one, and
the QR or the singular values of a long table begin with as few as it has columns. So a large matrix
goes to the same LAPACK routines by way of SciPy, which always lets go.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import threadpoolctl

from opyard._core.dtypes import FLOAT64, NDArray

FEW_RESULTS = 500
_BRIEF_WORK = 2**26  # about a tenth of a second
_MOST_SWEEPS = 64  # over the matrix. Past that many columns, LAPACK works in blocks.
_LARGE_SIDE = 1024  # NumPy's transposed copies then take longer than a Cholesky factoring


def would_hold_lock(xp: Any, x: Any, results: int) -> bool:
    work = x.size * min(*x.shape[-2:], _MOST_SWEEPS)
    return xp is np and results <= FEW_RESULTS and bool(work > _BRIEF_WORK)


def is_factored_in_place(xp: Any, out: Any) -> bool:
    is_large = xp is np and out.ndim == 2 and len(out) >= _LARGE_SIDE
    return is_large and out.dtype == _double(out) and bool(out.flags.forc)


def cholesky(x: NDArray, out: NDArray) -> None:
    """To LAPACK, a lower triangle in C order is an upper one."""
    out[...] = x
    is_lower = out.flags.f_contiguous
    with _scipy() as linalg:
        potrf = linalg.get_lapack_funcs("potrf", dtype=out.dtype)
        _, failure = potrf(out if is_lower else out.T, is_lower, overwrite_a=True)
    if failure:
        raise np.linalg.LinAlgError


def slogdet(x: NDArray) -> tuple[NDArray, NDArray]:
    """In doubles."""
    signs, logs = np.empty(x.shape[:-2], _double(x)), np.empty(x.shape[:-2])
    with _scipy() as linalg:
        getrf = linalg.get_lapack_funcs("getrf", dtype=signs.dtype)
        for at in np.ndindex(x.shape[:-2]):
            factors, pivots, zero_pivot = getrf(_for_lapack(x[at]), overwrite_a=True)
            diagonal, swaps = factors.diagonal().copy(), (pivots != np.arange(len(pivots))).sum()
            del factors
            signs[at] = 0 if zero_pivot else (-1) ** swaps * np.sign(diagonal).prod()
            logs[at] = -np.inf if zero_pivot else np.log(abs(diagonal)).sum()
    return signs, logs


def qr(x: NDArray, out: Sequence[NDArray], *, is_complete: bool) -> None:
    q, r = out
    mode = "full" if is_complete else "economic"
    with _scipy() as linalg:
        for at in np.ndindex(x.shape[:-2]):
            q[at], r[at] = linalg.qr(_for_lapack(x[at]), True, mode=mode, check_finite=False)


def svdvals(x: NDArray, out: NDArray) -> None:
    """They are those of a QR's small triangle."""
    tall = x if x.shape[-2] >= x.shape[-1] else x.mT
    with _scipy() as linalg:
        for at in np.ndindex(x.shape[:-2]):
            r = linalg.qr(_for_lapack(tall[at]), True, mode="raw", check_finite=False)[1]
            out[at] = np.linalg.svdvals(r)


def _double(x: NDArray) -> np.dtype[Any]:
    return np.promote_types(x.dtype, FLOAT64)


def _for_lapack(matrix: NDArray) -> NDArray:
    return matrix.astype(_double(matrix), order="F")


@contextlib.contextmanager
def _scipy() -> Iterator[Any]:
    """It is slow to import. It has a BLAS of its own, which gets as many threads as NumPy's."""
    import scipy.linalg

    libraries = threadpoolctl.ThreadpoolController().select(user_api="blas")
    with libraries.limit(limits=max((each["num_threads"] for each in libraries.info()), default=1)):
        yield scipy.linalg
