"""A matrix product as calls of cuBLAS, which reads matrices in column-major order."""

import itertools
import math
import operator
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from opyard._core.dtypes import HALVES, name_of
from opyard_service.codegen.geometry import Loop, batch_strides, coalesced, stacked
from opyard_service.ir.strides import contiguous_strides
from opyard_service.registry.declarations import Precision
from opyard_service.registry.launch import Launch, Queued, Site

WHEN = "(dtype in floats or dtype in complexes) and k > 0 and out.size > 0"

_MOST_TERMS = 32768  # of one call, since cuBLAS may sum them all in one float, which drifts
_MOST_CALLS = 8  # beyond which strided operands are copied, so that their batches are one loop


class Matrix(NamedTuple):
    """How cuBLAS reads the transpose of one of our matrices."""

    transposed: bool
    leading: int


class Gemm(NamedTuple):
    """`batch` products of an m × k by a k × n matrix. Its strides are of both, then the result."""

    dtype: str
    m: int
    k: int
    n: int
    left: Matrix
    right: Matrix
    batch: Loop
    precision: Precision
    widens: bool
    """The result is float32, although the factors have 16 bits."""
    adds: bool = False
    """The products are added to the result."""


def cublas(site: Site) -> Launch | None:
    return _launch(site, "exact")


def tf32(site: Site) -> Launch | None:
    return _launch(site, "tf32")


def cublas_bfloat16(site: Site) -> Launch | None:
    return _launch(site, "bfloat16")


def _launch(site: Site, precision: Precision) -> Launch | None:
    call = site.node.call
    (a, b), (of_a, of_b) = call.given, site.strides
    batch = call.out.shape[: call.out.ndim - (a.ndim > 1) - (b.ndim > 1)]
    m, k, n = (1, *a.shape)[-2], a.shape[-1], b.shape[-1] if b.ndim > 1 else 1
    of_out = [m * n * math.prod(batch[at + 1 :]) for at in range(len(batch))]
    strides = zip(*(batch_strides(each, len(batch)) for each in (of_a, of_b)), of_out, strict=True)
    loops = coalesced(map(Loop, batch, strides))

    row_stride, column_stride = (0, *of_a)[-2:]
    left = _matrix(m, k, row_stride, column_stride)
    tall_loops, height, tall_stride = stacked(loops, m, row_stride)
    if tall := _matrix(height, k, tall_stride, column_stride):
        loops, m, left = tall_loops, height, tall
    right = _matrix(k, n, *(of_b[-2:] if b.ndim > 1 else (*of_b, 0)))

    *outer, longest = sorted([Loop(1, (0, 0, 0)), *loops])
    is_strided = (of_a, of_b) != (contiguous_strides(a), contiguous_strides(b))
    if not (left and right) or min(longest.strides) < 0:
        return None
    if is_strided and math.prod(loop.extent for loop in outer) > _MOST_CALLS:
        return None
    dtype, size = name_of(a.dtype), call.out.size
    widens = dtype in HALVES and k > _MOST_TERMS
    whole = Gemm(dtype, m, k, n, left, right, longest, precision, widens)
    itemsizes = (a.dtype.itemsize, a.dtype.itemsize, 4 if widens else a.dtype.itemsize)

    def enqueue(gpu: Any, addresses: Sequence[int]) -> None:
        *factors, out, scratch = addresses
        starts = (*factors, scratch if widens else out)
        for gemm, offsets in _calls(whole, outer):
            moved = map(operator.mul, offsets, itemsizes)
            gpu.blas.gemm(gemm, *map(operator.add, starts, moved))
        if widens:
            gpu.blas.narrow(dtype, scratch, out, size)

    return Launch(Queued(enqueue), scratch=4 * size * widens)


def _calls(whole: Gemm, outer: Sequence[Loop]) -> Iterator[tuple[Gemm, list[int]]]:
    """Each with the elements at which its factors and its result start."""
    left, right = whole.left, whole.right
    along_k = (left.leading if left.transposed else 1, 1 if right.transposed else right.leading, 0)
    most = whole.k if whole.dtype in ("float64", "complex128") else _MOST_TERMS
    strides = list(zip(along_k, *(loop.strides for loop in outer), strict=True))
    for steps in itertools.product(range(0, whole.k, most), *(range(x.extent) for x in outer)):
        part = whole._replace(k=min(most, whole.k - steps[0]), adds=steps[0] > 0)
        yield part, [sum(map(operator.mul, steps, each)) for each in strides]


def _matrix(rows: int, columns: int, row_stride: int, column_stride: int) -> Matrix | None:
    """None if neither its rows nor its columns are runs of memory, in order and apart."""
    if (columns == 1 or column_stride == 1) and (rows == 1 or row_stride >= columns):
        return Matrix(False, row_stride if rows > 1 else columns)
    if (rows == 1 or row_stride == 1) and (columns == 1 or column_stride >= rows):
        return Matrix(True, column_stride if columns > 1 else rows)
    return None
