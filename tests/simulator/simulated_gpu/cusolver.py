"""cuSOLVER's dense routines and cuBLAS's batched LU, in doubles, by SciPy's LAPACK.

A `cusolver*` function becomes part of libcusolver, and so does each method of `Routines`, once
for each dtype. As on a card, a matrix that cannot be factored shows only in `info`.
"""

import ctypes
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from . import cublas, memory, streams
from .state import (
    Handle,
    Int,
    Long,
    Pointer,
    Size,
    destroy,
    log,
    look_up,
    new_handle,
    put,
    require,
    thread,
)

INVALID_VALUE, EXECUTION_FAILED, NOT_SUPPORTED = 3, 6, 9
LOWER = 0
WORK = 64
MOST_JACOBI_ROWS = 32
DOUBLE, INTEGER = np.dtype("f8"), np.dtype("i4")
Letter = ctypes.c_byte


@dataclass
class Settings:
    """Of an algorithm. None of them is simulated."""


def cusolverGetProperty(kind: Int, out: Pointer) -> None:
    put(out, Int, (12, 0, 0)[kind])


def cusolverDnCreate(out: Pointer) -> None:
    cublas.cublasCreate_v2(out)


def cusolverDnDestroy(handle: Handle) -> None:
    cublas.cublasDestroy_v2(handle)


def cusolverDnSetStream(handle: Handle, stream: Handle) -> None:
    cublas.cublasSetStream_v2(handle, stream)


def _create_settings(out: Pointer) -> None:
    put(out, Handle, new_handle(Settings()))


def _destroy_settings(handle: Handle) -> None:
    destroy(handle, Settings)


class Work:
    """One call, whose memory is read when its stream reaches it."""

    def __init__(self, handle: int, dtype: np.dtype) -> None:
        context = look_up(handle, cublas.Context)
        require(context.device == thread.device, EXECUTION_FAILED, "another device's handle")
        self.stream, self.dtype = streams.local_stream(context.stream), dtype

    def vector(self, address: int, length: int, dtype: np.dtype | None = None) -> np.ndarray:
        return memory.view(address, dtype or self.dtype, (length,), (1,), self.stream.device)

    def matrix(self, address: int, rows: int, columns: int, leading: int) -> np.ndarray:
        return self.stack(address, 1, rows, columns, leading)[0]

    def stack(self, address: int, count: int, rows: int, columns: int, leading: int) -> np.ndarray:
        require(leading >= rows, INVALID_VALUE, f"a leading dimension of {leading} for {rows} rows")
        shape, steps = (count, rows, columns), (leading * columns, 1, leading)
        return memory.view(address, self.dtype, shape, steps, self.stream.device)

    def pointed_to(self, pointers: int, count: int, *sizes: int) -> list[np.ndarray]:
        addresses = self.vector(pointers, count, np.dtype("u8")).tolist()
        return [self.matrix(address, *sizes) for address in addresses]

    def submit(self, name: str, run: Callable[[], Any], info: int = 0, count: int = 1) -> None:
        """`run` gives the status of each matrix, or None for success."""

        def action() -> None:
            with np.errstate(all="ignore"):
                status = run()
            if info:
                self.vector(info, count, INTEGER)[...] = status or 0

        self.stream.submit(action)
        log("factor", routine=name, batch=count, stream=self.stream.handle)


def _lapack(name: str, a: np.ndarray, *args: Any, **options: Any) -> Any:
    from scipy.linalg import get_lapack_funcs  # late, since few processes need it

    return get_lapack_funcs(name, [a])(a, *args, **options)


def _getrf(a: np.ndarray, pivots: np.ndarray) -> int:
    a[...], from_zero, status = _lapack("getrf", a)
    pivots[...] = from_zero + 1
    return status


def _getrs(lu: np.ndarray, pivots: np.ndarray, b: np.ndarray, operation: int) -> None:
    b[...] = _lapack("getrs", lu, pivots - 1, b, trans=operation)[0]


def _potrf(a: np.ndarray, fill: int) -> int:
    a[...], status = _lapack("potrf", a, lower=fill == LOWER, clean=False)
    return status


def _syevd(a: np.ndarray, values: np.ndarray, with_vectors: int, fill: int) -> None:
    """A vector's sign is open, so each has the other one than on the CPU."""
    values[...], vectors = np.linalg.eigh(a, "L" if fill == LOWER else "U")
    a[...] = -vectors if with_vectors else np.nan


def _svd(a: np.ndarray, *, full: bool) -> tuple[np.ndarray, ...]:
    u, values, vh = np.linalg.svd(a, full_matrices=full)
    a[...] = np.nan
    return -u, values, -vh


# fmt: off
def cusolverDnXsyevd(
    handle: Handle, params: Handle, job: Int, fill: Int, n: Long, a_type: Int, a: Pointer,
    lda: Long, w_type: Int, w: Pointer, compute: Int, on_device: Pointer, device_bytes: Size,
    on_host: Pointer, host_bytes: Size, info: Pointer,
) -> None:
    work = Work(handle, cublas.DTYPES[a_type])

    def run() -> None:
        _syevd(work.matrix(a, n, n, lda), work.vector(w, n, cublas.DTYPES[w_type]), job, fill)

    work.submit("syevd", run, info)


def cusolverDnXgeev(
    handle: Handle, params: Handle, left_job: Int, job: Int, n: Long, a_type: Int, a: Pointer,
    lda: Long, w_type: Int, w: Pointer, vl_type: Int, vl: Pointer, ldvl: Long, vr_type: Int,
    vr: Pointer, ldvr: Long, compute: Int, on_device: Pointer, device_bytes: Size,
    on_host: Pointer, host_bytes: Size, info: Pointer,
) -> None:
    require(not left_job and a_type == vr_type, NOT_SUPPORTED, "left vectors, or other types")
    work = Work(handle, cublas.DTYPES[a_type])

    def run() -> int:
        *parts, _, vectors, status = _lapack("geev", work.matrix(a, n, n, lda), compute_vl=False)
        values = parts[0] + 1j * parts[1] if len(parts) == 2 else parts[0]
        work.vector(w, n, cublas.DTYPES[w_type])[...] = values
        if job:
            work.matrix(vr, n, n, ldvr)[...] = vectors
        return status

    work.submit("geev", run, info)


@dataclass
class Routines:
    dtype: np.dtype

    def getrf(
        self, handle: Handle, m: Int, n: Int, a: Pointer, lda: Int, space: Pointer,
        pivots: Pointer, info: Pointer,
    ) -> None:
        work = Work(handle, self.dtype)

        def run() -> int:
            return _getrf(work.matrix(a, m, n, lda), work.vector(pivots, min(m, n), INTEGER))

        work.submit("getrf", run, info)

    def getrs(
        self, handle: Handle, operation: Int, n: Int, columns: Int, a: Pointer, lda: Int,
        pivots: Pointer, b: Pointer, ldb: Int, info: Pointer,
    ) -> None:
        work = Work(handle, self.dtype)

        def run() -> None:
            lu, right = work.matrix(a, n, n, lda), work.matrix(b, n, columns, ldb)
            _getrs(lu, work.vector(pivots, n, INTEGER), right, operation)

        work.submit("getrs", run, info)

    def getrfBatched(
        self, handle: Handle, n: Int, a: Pointer, lda: Int, pivots: Pointer, info: Pointer,
        count: Int,
    ) -> None:
        work = Work(handle, self.dtype)

        def run() -> list[int]:
            orders = work.vector(pivots, count * n, INTEGER).reshape(count, n)
            return list(map(_getrf, work.pointed_to(a, count, n, n, lda), orders))

        work.submit("getrf", run, info, count)

    def getrsBatched(
        self, handle: Handle, operation: Int, n: Int, columns: Int, a: Pointer, lda: Int,
        pivots: Pointer, b: Pointer, ldb: Int, host_info: Pointer, count: Int,
    ) -> None:
        work = Work(handle, self.dtype)

        def run() -> None:
            orders = work.vector(pivots, count * n, INTEGER).reshape(count, n)
            factors = work.pointed_to(a, count, n, n, lda)
            rights = work.pointed_to(b, count, n, columns, ldb)
            for each in zip(factors, orders, rights, strict=True):
                _getrs(*each, operation)

        put(host_info, Int, 0)
        work.submit("getrs", run, count=count)

    def potrf(
        self, handle: Handle, fill: Int, n: Int, a: Pointer, lda: Int, space: Pointer, size: Int,
        info: Pointer,
    ) -> None:
        work = Work(handle, self.dtype)
        work.submit("potrf", lambda: _potrf(work.matrix(a, n, n, lda), fill), info)

    def potrfBatched(
        self, handle: Handle, fill: Int, n: Int, a: Pointer, lda: Int, info: Pointer, count: Int
    ) -> None:
        work = Work(handle, self.dtype)

        def run() -> list[int]:
            return [_potrf(each, fill) for each in work.pointed_to(a, count, n, n, lda)]

        work.submit("potrf", run, info, count)

    def geqrf(
        self, handle: Handle, m: Int, n: Int, a: Pointer, lda: Int, tau: Pointer, space: Pointer,
        size: Int, info: Pointer,
    ) -> None:
        work = Work(handle, self.dtype)

        def run() -> None:
            matrix = work.matrix(a, m, n, lda)
            matrix[...], work.vector(tau, min(m, n))[...], *_ = _lapack("geqrf", matrix)

        work.submit("geqrf", run, info)

    def orgqr(
        self, handle: Handle, m: Int, n: Int, k: Int, a: Pointer, lda: Int, tau: Pointer,
        space: Pointer, size: Int, info: Pointer,
    ) -> None:
        work = Work(handle, self.dtype)

        def run() -> None:
            matrix = work.matrix(a, m, n, lda)
            matrix[...] = _lapack("orgqr", matrix, work.vector(tau, k))[0]

        work.submit("orgqr", run, info)

    def gesvd(
        self, handle: Handle, u_job: Letter, vh_job: Letter, m: Int, n: Int, a: Pointer, lda: Int,
        s: Pointer, u: Pointer, ldu: Int, vh: Pointer, ldvh: Int, space: Pointer, size: Int,
        real_space: Pointer, info: Pointer,
    ) -> None:
        require(m >= n, INVALID_VALUE, "gesvd takes no wide matrix")
        work = Work(handle, self.dtype)

        def run() -> None:
            left, values, right = _svd(work.matrix(a, m, n, lda), full=chr(u_job) == "A")
            work.vector(s, n, DOUBLE)[...] = values
            for job, factor, *place in ((u_job, left, u, ldu), (vh_job, right, vh, ldvh)):
                if chr(job) != "N":
                    address, leading = (a, lda) if chr(job) == "O" else place
                    work.matrix(address, *factor.shape, leading)[...] = factor

        work.submit("gesvd", run, info)

    def gesvdjBatched(
        self, handle: Handle, job: Int, m: Int, n: Int, a: Pointer, lda: Int, s: Pointer,
        u: Pointer, ldu: Int, v: Pointer, ldv: Int, space: Pointer, size: Int, info: Pointer,
        params: Handle, count: Int,
    ) -> None:
        require(max(m, n) <= MOST_JACOBI_ROWS, INVALID_VALUE, "the matrices are too large")
        work = Work(handle, self.dtype)

        def run() -> None:
            left, values, right = _svd(work.stack(a, count, m, n, lda), full=True)
            work.vector(s, values.size, DOUBLE)[...] = values.ravel()
            if job:
                work.stack(u, count, m, m, ldu)[...] = left
                work.stack(v, count, n, n, ldv)[...] = right.mT.conj()

        work.submit("gesvdj", run, info, count)

    def syevjBatched(
        self, handle: Handle, job: Int, fill: Int, n: Int, a: Pointer, lda: Int, w: Pointer,
        space: Pointer, size: Int, info: Pointer, params: Handle, count: Int,
    ) -> None:
        work = Work(handle, self.dtype)

        def run() -> None:
            values = work.vector(w, count * n, DOUBLE).reshape(count, n)
            _syevd(work.stack(a, count, n, n, lda), values, job, fill)

        work.submit("syevj", run, info, count)
# fmt: on


def _sizing(before: int, *kinds: type) -> Callable[..., None]:
    """A `_bufferSize` function, which writes sizes through the pointers after `before` others."""

    def size(*arguments: int) -> None:
        for address, kind in zip(arguments[before:], kinds, strict=True):
            put(address, kind, WORK)

    size.__annotations__ = dict.fromkeys(map(str, range(before + len(kinds))), Pointer)
    return size


_BEFORE_SIZE = {"getrf": 5, "potrf": 5, "geqrf": 5, "orgqr": 7, "gesvd": 3}
_BEFORE_SIZE |= {"gesvdjBatched": 11, "syevjBatched": 7}
_COMPLEX_NAMES = {"orgqr": "ungqr", "syevjBatched": "heevjBatched"}


def _typed(letter: str, dtype: str) -> dict[str, Callable[..., None]]:
    routines, functions = Routines(np.dtype(dtype)), {}
    for name in (*_BEFORE_SIZE, "getrs", "potrfBatched"):
        full = f"cusolverDn{letter}{_COMPLEX_NAMES.get(name, name) if letter == 'Z' else name}"
        functions[full] = getattr(routines, name)
        if name in _BEFORE_SIZE:
            functions[f"{full}_bufferSize"] = _sizing(_BEFORE_SIZE[name], Int)
    return functions


OTHERS = {
    **_typed("D", "f8"),
    **_typed("Z", "c16"),
    **{f"cusolverDnCreate{n}": _create_settings for n in ("Params", "SyevjInfo", "GesvdjInfo")},
    **{f"cusolverDnDestroy{n}": _destroy_settings for n in ("Params", "SyevjInfo", "GesvdjInfo")},
    "cusolverDnXsyevd_bufferSize": _sizing(11, Size, Size),
    "cusolverDnXgeev_bufferSize": _sizing(17, Size, Size),
}
IN_CUBLAS = {
    f"cublas{letter}{name}": getattr(Routines(np.dtype(dtype)), name)
    for letter, dtype in (("D", "f8"), ("Z", "c16"))
    for name in ("getrfBatched", "getrsBatched")
}
