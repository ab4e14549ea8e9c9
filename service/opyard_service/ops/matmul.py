"""The matrix product."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from opyard._array.array import Array
from opyard._array.symbol import xp
from opyard._core.dtypes import DType, kind_of, widened
from opyard._core.errors import InvalidValue
from opyard._core.spec import Shape, Spec, broadcast_shapes
from opyard._core.yielding import yielding
from opyard_service.ir.rules import MIXED, AxisMapping, AxisRule, Summed, broadcast_mappings
from opyard_service.ir.strides import is_contiguous
from opyard_service.ops.common import BUILTINS, cast, common_dtype, widened_bytes
from opyard_service.ops.lapack import FEW_RESULTS
from opyard_service.ops.reductions import accumulator
from opyard_service.registry.op import Call, Layout, Sample, sample

_SUMMED_AT_ONCE = 2**12
_MOST_UNROLLED = 4
_LONG_ROW = 8
_LONG_TABLE = 2**14
_FEW_COMPLEX_PRODUCTS = 2**12
"""NumPy would compute the others, so a loop that holds one returns to Python in each step."""


@BUILTINS.op(
    promote=common_dtype,
    non_contiguous=True,
    blas_work=lambda call: math.prod(call[0].shape[-2:]) * math.prod(call[1].shape[1:][-1:]),
    dimensions={
        "m": lambda call: call[0].shape[-2] if call[0].ndim > 1 else 1,
        "k": lambda call: call[0].shape[-1],
        "n": lambda call: call[1].shape[-1] if call[1].ndim > 1 else 1,
    },
)
def matmul(x1: Spec, x2: Spec) -> Spec:
    """The matrix product, batched over leading axes. 16-bit floats accumulate in float32."""
    if not (x1.ndim and x2.ndim):
        raise InvalidValue("A 0-d array has no matrix product. Use multiply.")
    inner = x2.shape[-2] if x2.ndim > 1 else x2.shape[0]
    if x1.shape[-1] != inner:
        raise InvalidValue(f"The summed axes differ in length: {x1.shape[-1]} and {inner}.")
    batch = broadcast_shapes(x1.shape[:-2], x2.shape[:-2])
    return Spec((*batch, *x1.shape[-2:-1], *(x2.shape[-1:] if x2.ndim > 1 else ())), x1.dtype)


@matmul.reference
def matmul_reference(xp: Any, x1: Any, x2: Any, *, out: Any) -> None:
    x1, x2 = (x.astype(widened(x.dtype), copy=False) for x in (x1, x2))
    at_once = getattr(xp, "SUMMED_AT_ONCE", _SUMMED_AT_ONCE)
    if not _sums_in_parts(x1, out, at_once):
        xp.matmul(x1, x2, out=out, casting="unsafe")
        return
    total = xp.zeros(out.shape, accumulator(x1.dtype))
    for start in yielding(range(0, x1.shape[-1], at_once)):
        part = slice(start, start + at_once)
        total += xp.matmul(x1[..., part], x2[..., part, :] if x2.ndim > 1 else x2[part])
    out[...] = total


def _sums_in_parts(x1: Any, out: Any, at_once: int) -> bool:
    """BLAS sums a long axis in one float32, and drifts. And for a small result of any dtype, NumPy
    holds Python's lock throughout."""
    return x1.shape[-1] > at_once and (kind_of(x1.dtype) in "fc" or out.size <= FEW_RESULTS)


@matmul.workspace
def matmul_workspace(call: Call, layout: Layout) -> int:
    """NumPy copies each matrix that BLAS cannot read, as it is or transposed."""
    out, itemsize = call.out, widened(call.out.dtype).itemsize
    if kind_of(out.dtype) not in "fc":
        return 0
    nbytes = widened_bytes(*call.given, out)
    for x, strides in zip(call.given, layout, strict=True):
        if x.ndim > 1 and min(x.shape[-2:]) > 1 and min(strides[-2:]) != 1:
            nbytes += itemsize * math.prod(x.shape[-2:])
    if _sums_in_parts(call[0], out, _SUMMED_AT_ONCE):
        nbytes += (itemsize + accumulator(out.dtype).itemsize) * out.size
    return nbytes


@matmul.decomposes
def matmul_by_loops(x1: Array, x2: Array) -> Any:
    return () if not x1.size or _suits_tiles(x1, x2) else multiplied_and_summed(x1, x2)


def multiplied_and_summed(x1: Array, x2: Array) -> Any:
    """The two fuse. They read each matrix where it lies, and pad nothing."""
    left, right = (cast(x, widened(x.dtype)) for x in (x1, x2))
    if x2.ndim == 1:
        total = _sum_of_products(left, right, -1)
    elif x1.ndim == 1:
        total = _sum_of_products(right, left[:, None], -2)
    elif x1.shape[-1] <= _MOST_UNROLLED:
        terms = (left[..., at, None] * right[..., None, at, :] for at in range(x1.shape[-1]))
        total = sum(terms, start=np.zeros((), left.dtype))
    else:  # the loops follow the first factor through memory
        first, second = left[..., None], right[..., None, :, :]
        first, second = (second, first) if x2.shape[-1] >= _LONG_ROW else (first, second)
        total = _sum_of_products(first, second, -2)
    return cast(total, x1.dtype)


def _suits_tiles(x1: Array, x2: Array) -> bool:
    """Whether the right operand is worth packing. A batch of one row keeps the kernel of any other
    batch, since the packed copy of a model's weight is cached."""
    if kind_of(x1.dtype) not in "fc" or min(x1.ndim, x2.ndim) == 1:
        return False
    m, (k, n) = x1.shape[-2], x2.shape[-2:]
    if kind_of(x1.dtype) == "c" and (k <= _MOST_UNROLLED or m * k * n <= _FEW_COMPLEX_PRODUCTS):
        return False
    is_read_once = math.prod(x2.shape[:-2]) > 1 and m == 1
    is_narrow = n <= _MOST_UNROLLED and not _MOST_UNROLLED < k < _LONG_TABLE
    return not (n == 1 or is_read_once or is_narrow)


def _sum_of_products(a: Any, b: Any, axis: int) -> Any:
    if kind_of(a.dtype) == "b":
        return xp.any(a & b, axis=axis)
    return xp.sum(a * b, axis=axis, dtype=a.dtype)


@matmul.axes
def matmul_axes(call: Call) -> AxisRule:
    x1, x2 = call.given
    batch = broadcast_shapes(x1.shape[:-2], x2.shape[:-2])
    of_x1, of_x2 = (broadcast_mappings(Spec(x.shape[:-2], x.dtype), batch) for x in (x1, x2))
    inner: AxisMapping = MIXED if kind_of(x1.dtype) == "b" else Summed()
    rows = (len(batch),) if x1.ndim > 1 else ()
    columns = (call.out.ndim - 1,) if x2.ndim > 1 else ()
    return AxisRule(((*of_x1, *rows, inner), (*of_x2, inner, *columns)), linear=((0,), (1,)))


@matmul.gradient
def matmul_gradient(g: Array, out: Array, x1: Array, x2: Array) -> Any:
    left, right = x1, x2
    if x2.ndim == 1:
        right, g = x2[:, None], g[..., None]
    if x1.ndim == 1:
        left, g = x1[None], g[..., None, :]
    of_x1 = _summed_products(g, right.mT, left.shape[:-2])
    of_x2 = _summed_products(left.mT, g, right.shape[:-2])
    return of_x1, of_x2[..., 0] if x2.ndim == 1 else of_x2


def _summed_products(a: Any, b: Any, batch: Shape) -> Any:
    """`a @ b`, summed down to the leading lengths `batch`. The axes to be summed join the inner
    one, so that a shared weight's gradient is never held once for each sample."""
    whole = broadcast_shapes(a.shape[:-2], b.shape[:-2])
    rank = len(whole)
    summed = [at for at, n in enumerate((1,) * (rank - len(batch)) + batch) if n != whole[at]]
    if not summed:
        return a @ b
    kept = [at for at in range(rank) if at not in summed]

    def merged(x: Any) -> Any:
        x = x[(None,) * (rank + 2 - x.ndim)].transpose([*kept, *summed, rank, rank + 1])
        inner = math.prod(x.shape[len(kept) : -1])
        return x.reshape(*x.shape[: len(kept)], inner, x.shape[-1])

    return xp.expand_dims(merged(a.mT).mT @ merged(b), summed)


@matmul.samples
def matmul_samples(dtype: DType) -> Iterator[Sample]:
    for first, second in (
        ((13, 21), (21, 35)),
        ((2, 1, 7, 5), (3, 5, 18)),
        ((3, 4, 9), (9, 70)),
        ((9,), (2, 9, 6)),
        ((4, 9), (9,)),
        ((9,), (9,)),
        ((4, 0), (0, 6)),
        ((0, 4), (4, 6)),
    ):
        yield sample(Spec(first, dtype), Spec(second, dtype))


@BUILTINS.op(
    internal=True, non_contiguous=True, blas_work=lambda call: call[0].size * call[0].shape[0]
)
def gram(x: Spec) -> Spec:
    """`x @ x.T` of a matrix."""
    return Spec((x.shape[0], x.shape[0]), x.dtype)


@gram.reference
def gram_reference(xp: Any, x: Any, *, out: Any) -> None:
    """NumPy sees that the two are one array, and calls BLAS's `syrk`."""
    x = x if x.flags.forc else x.copy()
    xp.matmul(x, x.T, out=out)


@gram.workspace
def gram_workspace(call: Call, layout: Layout) -> int:
    x, strides = call[0], layout[0]
    is_dense = is_contiguous(x, strides) or is_contiguous(
        Spec(x.shape[::-1], x.dtype), strides[::-1]
    )
    return 0 if is_dense else x.nbytes
