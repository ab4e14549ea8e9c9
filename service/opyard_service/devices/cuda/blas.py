"""cuBLAS, through nvmath's bindings. CuPy's own calls cannot be recorded in a CUDA graph."""

import functools
from collections.abc import Callable

import numpy as np
from nvmath import CudaDataType
from nvmath.bindings import cublas

from opyard_service.codegen.cuda import PRELUDE
from opyard_service.codegen.geometry import ceil_div
from opyard_service.devices.cuda.matmul import Gemm
from opyard_service.devices.cuda.memory import Module

WORKSPACE_BYTES = 32 * 2**20  # what NVIDIA advises for Hopper, the most of any GPU

_SINGLE, _DOUBLE = cublas.ComputeType.COMPUTE_32F, cublas.ComputeType.COMPUTE_64F
_TYPES = {
    "float16": (CudaDataType.CUDA_R_16F, _SINGLE),
    "bfloat16": (CudaDataType.CUDA_R_16BF, _SINGLE),
    "float32": (CudaDataType.CUDA_R_32F, _SINGLE),
    "float64": (CudaDataType.CUDA_R_64F, _DOUBLE),
    "complex64": (CudaDataType.CUDA_C_32F, _SINGLE),
    "complex128": (CudaDataType.CUDA_C_64F, _DOUBLE),
}
_ON_TENSOR_CORES = {
    "tf32": cublas.ComputeType.COMPUTE_32F_FAST_TF32,
    "bfloat16": cublas.ComputeType.COMPUTE_32F_FAST_16BF,
}
# Read as a real number, a complex one gives its real part. Each is aligned, as cuBLAS may assume.
_SCALES = {_SINGLE: np.array([1, 0], "complex64"), _DOUBLE: np.array([1, 0], "complex128")}
_ONE_AND_ZERO = {key: (x.ctypes.data, x[1:].ctypes.data) for key, x in _SCALES.items()}
_NARROW = """
struct Arguments { const float *sums; uint16_t *out; int64_t size; };
extern "C" __global__ void kernel(const Arguments a) {
  const int64_t i = blockIdx.x * (int64_t)blockDim.x + threadIdx.x;
  if (i < a.size) a.out[i] = to_DTYPE(round_DTYPE(a.sums[i]));
}
"""
_THREADS = 256


class Blas:
    def __init__(self, stream: int, workspace: int, load: Callable[[str], Module]) -> None:
        """With a workspace of ours, cuBLAS allocates nothing while a graph is recorded."""
        self._stream, self._load = stream, functools.cache(load)
        self._handle = cublas.create()
        cublas.set_stream(self._handle, stream)
        cublas.set_workspace(self._handle, workspace, WORKSPACE_BYTES)
        cublas.set_math_mode(self._handle, cublas.Math.DISALLOW_REDUCED_PRECISION_REDUCTION)

    def gemm(self, gemm: Gemm, left: int, right: int, out: int) -> None:
        """In column-major order, the transposed result is the transposed factors, swapped."""
        dtype, compute = _TYPES[gemm.dtype]
        result = CudaDataType.CUDA_R_32F if gemm.widens else dtype
        one, zero = _ONE_AND_ZERO[compute]
        of_left, of_right, of_out = gemm.batch.strides
        cublas.gemm_strided_batched_ex_64(
            self._handle,
            *(int(gemm.right.transposed), int(gemm.left.transposed), gemm.n, gemm.m, gemm.k),
            *(one, right, dtype, gemm.right.leading, of_right),
            *(left, dtype, gemm.left.leading, of_left),
            *(one if gemm.adds else zero, out, result, gemm.n, of_out or gemm.m * gemm.n),
            gemm.batch.extent,
            _ON_TENSOR_CORES.get(gemm.precision, compute),
            cublas.GemmAlgo.DEFAULT,
        )

    def narrow(self, dtype: str, sums: int, out: int, size: int) -> None:
        """Round the float32 result of a `Gemm` that widens."""
        kernel = self._load(PRELUDE + _NARROW.replace("DTYPE", dtype))
        kernel.launch(ceil_div(size, _THREADS), _THREADS, self._stream, [sums, out, size])
