"""Oracles for transforms and matrices. Factors are not unique, so their equations are checked."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import scipy.linalg

from support.ops_values import HALVES, kind, ordinary, several, wide

ULPS = 32  # of the largest term: a sample's condition is under 4, and it has up to 7 rows


def _fourier(x, n, axis, norm, *, sign):
    """By the definition, as a product with a matrix."""
    rows = np.moveaxis(x.astype(complex), axis, -1)[..., :n]
    # An angle within half a turn of zero is rounded least.
    turns = ((np.outer(range(rows.shape[-1]), range(n)) + n // 2) % n - n // 2) / n
    divisor = {"ortho": np.sqrt(n), "forward" if sign < 0 else "backward": n}.get(norm, 1)
    return np.moveaxis(rows @ np.exp(sign * 2j * np.pi * turns) / divisor, -1, axis)


def _complex_for(x):
    is_single = kind(x.dtype) in "fc" and x.real.dtype.itemsize <= 4
    return np.dtype(np.complex64 if is_single else complex)


def fft(x, n=None, axis=-1, norm="backward"):
    return _fourier(x, n or x.shape[axis], axis, norm, sign=-1).astype(_complex_for(x))


def ifft(x, n=None, axis=-1, norm="backward"):
    return _fourier(x, n or x.shape[axis], axis, norm, sign=1).astype(_complex_for(x))


def rfft(x, n=None, axis=-1, norm="backward"):
    whole = fft(x, n, axis, norm)
    return np.take(whole, range(whole.shape[axis] // 2 + 1), axis)


def irfft(x, n=None, axis=-1, norm="backward"):
    n = n or 2 * (x.shape[axis] - 1)
    half = np.moveaxis(x.astype(complex), axis, -1)[..., : n // 2 + 1]
    # A term counts for its mirror image too, unless it is its own.
    counted = half * np.where(2 * np.arange(half.shape[-1]) % n, 2, 1)
    signal = _fourier(np.moveaxis(counted, -1, axis), n, axis, norm, sign=1)
    return signal.astype(_complex_for(x)).real


def transform_terms(x, n=None, axis=-1, norm="backward"):
    return np.sum(np.abs(1.0 * x), axis, keepdims=True)


def inverse_terms(x, n=None, axis=-1, norm="backward"):
    terms = transform_terms(x, n, axis)
    return terms / (n or x.shape[axis]) if norm == "backward" else terms


@dataclass(frozen=True)
class MatrixOracle:
    numpy: Callable
    """Gives the shapes and dtypes."""
    equations: Callable
    """`(*results, *args, **kwargs)`, in doubles, gives pairs that should be equal."""

    def takes(self, dtype, args, kwargs):
        return dtype not in HALVES

    def fills(self, dtype):
        return [ordinary]

    def dtypes(self, args, kwargs):
        return [each.dtype for each in several(self.numpy(*args, **kwargs))]

    def check(self, actual, args, kwargs, note=""):
        actual, expected = several(actual), several(self.numpy(*args, **kwargs))
        assert [(x.shape, x.dtype) for x in actual] == [(x.shape, x.dtype) for x in expected], note
        doubles = [wide(x) * 1.0 for x in (*actual, *args)]
        for found, wanted in self.equations(*doubles, **kwargs):
            wanted = np.broadcast_to(wanted, found.shape)
            allowed = ULPS * np.finfo(actual[0].dtype).eps * np.abs(wanted).max(initial=0)
            np.testing.assert_allclose(found, wanted, rtol=0, atol=allowed, err_msg=note)


def _adjoint(x):
    return x.mT.conj()


def _orthonormal(columns):
    return _adjoint(columns) @ columns, np.eye(columns.shape[-1])


def _each(function, x):
    """SciPy's answer for each matrix of a stack, if it has anything to answer."""
    return function(x) if x.size else 0


def _solve(solution, a, b):
    yield (np.matvec(a, solution) if b.ndim == 1 else a @ solution), b


def _inv(inverse, x):
    yield x @ inverse, np.eye(x.shape[-1])


def _det(determinant, x):
    yield determinant, scipy.linalg.det(x)


def _slogdet(sign, logarithm, x):
    determinant = scipy.linalg.det(x)
    yield sign, determinant / np.abs(determinant)
    yield logarithm, np.log(np.abs(determinant))


def _cholesky(factor, x, upper=False):
    lower = _adjoint(factor) if upper else factor
    yield lower @ _adjoint(lower), x
    yield np.triu(lower, 1), 0
    yield np.linalg.diagonal(lower), np.abs(np.linalg.diagonal(lower))


def _qr(q, r, x, mode=None):
    yield q @ r, x
    yield _orthonormal(q)
    yield np.tril(r, -1), 0


def _svdvals(values, x):
    yield values, _each(scipy.linalg.svdvals, x)


def _svd(u, values, vh, x, full_matrices=None):
    k = values.shape[-1]
    yield u[..., :k] * values[..., None, :] @ vh[..., :k, :], x
    yield from (_orthonormal(u), _orthonormal(vh.mT), *_svdvals(values, x))


def _eigvalsh(values, x):
    yield values, _each(scipy.linalg.eigvalsh, x)


def _eigh(values, vectors, x):
    yield vectors * values[..., None, :], x @ vectors
    yield from (_orthonormal(vectors), *_eigvalsh(values, x))


def _eigvals(values, x):
    """They may come in any order, so each of SciPy's is compared with the nearest."""
    if x.size:
        wanted = scipy.linalg.eigvals(x)
        nearest = np.abs(wanted[..., None] - values[..., None, :]).argmin(axis=-1)
        yield np.take_along_axis(values, nearest, -1), wanted


def _eig(values, vectors, x):
    yield vectors * values[..., None, :], x @ vectors
    yield np.linalg.vector_norm(vectors, axis=-2), 1
    yield from _eigvals(values, x)


def _always_complex(function):
    return lambda x: [each.astype(_complex_for(x)) for each in several(function(x))]


MATRIX_ORACLES = {
    "solve": MatrixOracle(np.linalg.solve, _solve),
    "inv": MatrixOracle(np.linalg.inv, _inv),
    "det": MatrixOracle(np.linalg.det, _det),
    "slogdet": MatrixOracle(np.linalg.slogdet, _slogdet),
    "cholesky": MatrixOracle(np.linalg.cholesky, _cholesky),
    "qr": MatrixOracle(np.linalg.qr, _qr),
    "svd": MatrixOracle(np.linalg.svd, _svd),
    "svdvals": MatrixOracle(np.linalg.svdvals, _svdvals),
    "eigh": MatrixOracle(np.linalg.eigh, _eigh),
    "eigvalsh": MatrixOracle(np.linalg.eigvalsh, _eigvalsh),
    "eig": MatrixOracle(_always_complex(np.linalg.eig), _eig),
    "eigvals": MatrixOracle(_always_complex(np.linalg.eigvals), _eigvals),
}
