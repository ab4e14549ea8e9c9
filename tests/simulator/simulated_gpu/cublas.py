"""cuBLAS's matrix products, by NumPy. Each `cublas*` function becomes part of libcublas."""

import ctypes
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import ml_dtypes
import numpy as np

from . import memory, streams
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

INVALID_VALUE, EXECUTION_FAILED, NOT_SUPPORTED = 7, 13, 15
TF32_MATH, MATH_MODE_BITS = 3, 0xF
WORKSPACE_ALIGNMENT = 256

R_32F, R_64F, R_16F, C_32F, C_64F, R_16BF = 0, 1, 2, 4, 5, 14
DTYPES = {R_32F: "f4", R_64F: "f8", R_16F: "f2", C_32F: "c8", C_64F: "c16"}
DTYPES = {code: np.dtype(name) for code, name in (DTYPES | {R_16BF: ml_dtypes.bfloat16}).items()}
COMPUTE_16F, COMPUTE_32F, COMPUTE_64F, PEDANTIC = 64, 68, 70, 1
FAST_MANTISSA_BITS = {74: 10, 75: 7, 77: 10}  # 32F_FAST_16F, 32F_FAST_16BF and 32F_FAST_TF32.

# By compute type, the types of A and B and of C that go together, and the type of the scalars.
SINGLE = {(R_32F, R_32F): R_32F, (C_32F, C_32F): C_32F}
MIXED = {(half, out): R_32F for half in (R_16F, R_16BF) for out in (half, R_32F)}
SCALAR_TYPES = {
    **{COMPUTE_16F + p: {(R_16F, R_16F): R_16F} for p in (0, PEDANTIC)},
    **{COMPUTE_32F + p: SINGLE | MIXED for p in (0, PEDANTIC)},
    **{COMPUTE_64F + p: {(R_64F, R_64F): R_64F, (C_64F, C_64F): C_64F} for p in (0, PEDANTIC)},
    **dict.fromkeys(FAST_MANTISSA_BITS, SINGLE),
}
# cuBLAS still takes a data type in place of a compute type, which is what CuPy 14.3 passes.
SCALAR_TYPES |= dict.fromkeys((R_32F, C_32F), SCALAR_TYPES[COMPUTE_32F])
SCALAR_TYPES |= dict.fromkeys((R_64F, C_64F), SCALAR_TYPES[COMPUTE_64F])


@dataclass
class Context:
    device: int
    stream: int = 0
    math_mode: int = 0
    workspace: tuple[int, int] = (0, 0)


class Matrix(NamedTuple):
    """A batch of column-major matrices. Without a stride, `address` holds a pointer to each."""

    address: int
    type: int
    leading: int
    stride: int | None = 0

    def views(self, batch: int, rows: int, columns: int, device: int) -> list[np.ndarray]:
        dtype, shape, steps = DTYPES[self.type], (rows, columns), (1, self.leading)
        if self.stride is None:
            starts = memory.view(self.address, np.dtype("u8"), (batch,), (1,), device).tolist()
            return [memory.view(start, dtype, (1, *shape), (0, *steps), device) for start in starts]
        return [memory.view(self.address, dtype, (batch, *shape), (self.stride, *steps), device)]

    def read(self, operation: int, batch: int, rows: int, columns: int, device: int) -> np.ndarray:
        if not operation:
            return np.concatenate(self.views(batch, rows, columns, device))
        transposed = np.concatenate(self.views(batch, columns, rows, device)).mT
        return transposed.conj() if operation == 2 and transposed.dtype.kind == "c" else transposed


def cublasCreate_v2(out: Pointer) -> None:
    streams.check_unsafe("cublasCreate")
    put(out, Handle, new_handle(Context(thread.device)))


def cublasDestroy_v2(handle: Handle) -> None:
    streams.finish_device(look_up(handle, Context).device)
    destroy(handle, Context)


def cublasGetVersion_v2(handle: Handle, out: Pointer) -> None:
    put(out, Int, 130000)


def cublasSetStream_v2(handle: Handle, stream: Handle) -> None:
    context = look_up(handle, Context)
    context.stream, context.workspace = stream, (0, 0)  # The real one drops the workspace too.


def cublasGetStream_v2(handle: Handle, out: Pointer) -> None:
    put(out, Handle, look_up(handle, Context).stream)


def cublasSetWorkspace_v2(handle: Handle, address: Pointer, size: Size) -> None:
    require(not address % WORKSPACE_ALIGNMENT, INVALID_VALUE, "the workspace is misaligned")
    look_up(handle, Context).workspace = address, size


def cublasSetMathMode(handle: Handle, mode: Int) -> None:
    look_up(handle, Context).math_mode = mode


def cublasGetMathMode(handle: Handle, out: Pointer) -> None:
    put(out, Int, look_up(handle, Context).math_mode)


def cublasSetPointerMode_v2(handle: Handle, mode: Int) -> None:
    require(not mode, NOT_SUPPORTED, "scalars on the device are not simulated")


def cublasGetPointerMode_v2(handle: Handle, out: Pointer) -> None:
    put(out, Int, 0)


def _scalar(address: int, dtype: np.dtype) -> np.generic:
    return np.frombuffer(ctypes.string_at(address, dtype.itemsize), dtype)[0]


def _geam(handle: int, m: int, n: int, terms: list[tuple[int, Matrix, int]], c: Matrix) -> None:
    """Add scaled matrices, which is how CuPy transposes into Fortran order."""
    stream = streams.local_stream(look_up(handle, Context).stream)
    scaled = [(_scalar(scale, DTYPES[c.type]), *rest) for scale, *rest in terms]

    @np.errstate(all="ignore")
    def run() -> None:
        parts = [scale * x.read(op, 1, m, n, stream.device) for scale, x, op in scaled if scale]
        c.views(1, m, n, stream.device)[0][...] = np.add.reduce(parts)

    stream.submit(run)


def _truncated(x: np.ndarray, mantissa_bits: int) -> np.ndarray:
    bits = np.ascontiguousarray(x).view(np.uint32) & np.uint32(2**32 - 2 ** (23 - mantissa_bits))
    return bits.view(x.dtype)


def _gemm(
    handle: int,
    operations: tuple[int, int],
    sizes: tuple[int, int, int, int],
    scalars: tuple[int, int],
    matrices: tuple[Matrix, Matrix, Matrix],
    compute: int,
) -> None:
    context, (m, n, k, batch), (a, b, c) = look_up(handle, Context), sizes, matrices
    device, workspace = context.device, context.workspace
    require(device == thread.device, EXECUTION_FAILED, "the handle is of another device")
    require(min(sizes) >= 0 and set(operations) <= {0, 1, 2}, INVALID_VALUE, "a size or operation")
    rows = (k if operations[0] else m, n if operations[1] else k, m)
    for name, matrix, least in zip(("lda", "ldb", "ldc"), matrices, rows, strict=True):
        cause = f"{name} is {matrix.leading} for {least} rows"
        require(matrix.leading >= max(least, 1), INVALID_VALUE, cause)
    require(all(scalars), INVALID_VALUE, "alpha or beta is a null pointer")
    scalar = SCALAR_TYPES.get(compute, {}).get((a.type, c.type))
    cause = f"types {a.type}, {b.type} and {c.type} do not go with compute type {compute}"
    require(scalar is not None and a.type == b.type, NOT_SUPPORTED, cause)
    if not (m and n and batch):
        return
    require(batch == 1 or c.stride != 0, INVALID_VALUE, "the results overlap")
    dtype = DTYPES[scalar]
    alpha, beta = (_scalar(p, dtype) for p in scalars)
    tf32 = context.math_mode & MATH_MODE_BITS == TF32_MATH and compute == COMPUTE_32F
    mantissa_bits = 10 if tf32 else FAST_MANTISSA_BITS.get(compute)

    @np.errstate(all="ignore")
    def run() -> None:
        memory.view(workspace[0], np.dtype("u1"), (workspace[1],), (1,), device)
        left = a.read(operations[0], batch, m, k, device).astype(dtype)
        right = b.read(operations[1], batch, k, n, device).astype(dtype)
        if mantissa_bits:
            left, right = _truncated(left, mantissa_bits), _truncated(right, mantissa_bits)
        result = left @ right if alpha == 1 else alpha * (left @ right)
        if beta:
            result += beta * c.read(0, batch, m, n, device).astype(dtype)
        targets = c.views(batch, m, n, device)
        for target, part in zip(targets, np.split(result, len(targets)), strict=True):
            target[...] = part

    stream = streams.local_stream(context.stream)
    stream.submit(run)
    details = {"stream": stream.handle, "captured": bool(stream.capture), "workspace": workspace[1]}
    log("gemm", m=m, n=n, k=k, batch=batch, dtype=DTYPES[a.type].name, compute=compute, **details)


# fmt: off
def cublasGemmStridedBatchedEx_64(
    handle: Handle, transa: Int, transb: Int, m: Long, n: Long, k: Long, alpha: Pointer,
    a: Pointer, a_type: Int, lda: Long, a_stride: Long,
    b: Pointer, b_type: Int, ldb: Long, b_stride: Long, beta: Pointer,
    c: Pointer, c_type: Int, ldc: Long, c_stride: Long, batch: Long, compute: Int,
) -> None:
    matrices = (
        Matrix(a, a_type, lda, a_stride),
        Matrix(b, b_type, ldb, b_stride),
        Matrix(c, c_type, ldc, c_stride),
    )
    _gemm(handle, (transa, transb), (m, n, k, batch), (alpha, beta), matrices, compute)


def cublasGemmStridedBatchedEx(
    handle: Handle, transa: Int, transb: Int, m: Int, n: Int, k: Int, alpha: Pointer,
    a: Pointer, a_type: Int, lda: Int, a_stride: Long,
    b: Pointer, b_type: Int, ldb: Int, b_stride: Long, beta: Pointer,
    c: Pointer, c_type: Int, ldc: Int, c_stride: Long, batch: Int, compute: Int,
) -> None:
    cublasGemmStridedBatchedEx_64(
        handle, transa, transb, m, n, k, alpha, a, a_type, lda, a_stride,
        b, b_type, ldb, b_stride, beta, c, c_type, ldc, c_stride, batch, compute,
    )


def cublasGemmEx(
    handle: Handle, transa: Int, transb: Int, m: Int, n: Int, k: Int, alpha: Pointer,
    a: Pointer, a_type: Int, lda: Int, b: Pointer, b_type: Int, ldb: Int, beta: Pointer,
    c: Pointer, c_type: Int, ldc: Int, compute: Int,
) -> None:
    matrices = Matrix(a, a_type, lda), Matrix(b, b_type, ldb), Matrix(c, c_type, ldc)
    _gemm(handle, (transa, transb), (m, n, k, 1), (alpha, beta), matrices, compute)


def _typed(letter: str, kind: int, compute: int) -> dict[str, Callable[..., None]]:
    """Make the functions that have their type in their name, which CuPy calls."""

    def strided(
        handle: Handle, transa: Int, transb: Int, m: Int, n: Int, k: Int, alpha: Pointer,
        a: Pointer, lda: Int, a_stride: Long, b: Pointer, ldb: Int, b_stride: Long, beta: Pointer,
        c: Pointer, ldc: Int, c_stride: Long, batch: Int,
    ) -> None:
        cublasGemmStridedBatchedEx_64(
            handle, transa, transb, m, n, k, alpha, a, kind, lda, a_stride,
            b, kind, ldb, b_stride, beta, c, kind, ldc, c_stride, batch, compute,
        )

    def batched(
        handle: Handle, transa: Int, transb: Int, m: Int, n: Int, k: Int, alpha: Pointer,
        a: Pointer, lda: Int, b: Pointer, ldb: Int, beta: Pointer, c: Pointer, ldc: Int, batch: Int,
    ) -> None:
        strided(handle, transa, transb, m, n, k, alpha, a, lda, None, b, ldb, None, beta,
                c, ldc, None, batch)

    def single(
        handle: Handle, transa: Int, transb: Int, m: Int, n: Int, k: Int, alpha: Pointer,
        a: Pointer, lda: Int, b: Pointer, ldb: Int, beta: Pointer, c: Pointer, ldc: Int,
    ) -> None:
        strided(handle, transa, transb, m, n, k, alpha, a, lda, 0, b, ldb, 0, beta, c, ldc, 0, 1)

    def add(
        handle: Handle, transa: Int, transb: Int, m: Int, n: Int, alpha: Pointer, a: Pointer,
        lda: Int, beta: Pointer, b: Pointer, ldb: Int, c: Pointer, ldc: Int,
    ) -> None:
        terms = [(alpha, Matrix(a, kind, lda), transa), (beta, Matrix(b, kind, ldb), transb)]
        _geam(handle, m, n, terms, Matrix(c, kind, ldc))

    forms = {"gemm_v2": single, "gemmBatched": batched, "gemmStridedBatched": strided, "geam": add}
    return {f"cublas{letter}{name}": function for name, function in forms.items()}
# fmt: on


TYPED = {
    **_typed("S", R_32F, COMPUTE_32F),
    **_typed("D", R_64F, COMPUTE_64F),
    **_typed("C", C_32F, COMPUTE_32F),
    **_typed("Z", C_64F, COMPUTE_64F),
}
