"""The packed matmul kernel: how a product is cut into tasks for `matmul.c`."""

import functools
import math
from importlib import resources
from typing import NamedTuple

from opyard._dtypes import as_dtype, name_of, widened
from opyard._spec import Shape, Spec
from opyard_service.codegen import scalars
from opyard_service.codegen.c import PRELUDE
from opyard_service.codegen.geometry import (
    Loop,
    batch_strides,
    ceil_div,
    coalesced,
    flattened,
    round_up,
    stacked,
)
from opyard_service.registry.launch import ConstantBuffer, Launch, Native, Site, Strides

# A panel is mostly padding below four columns, and BLAS has a routine for one.
WHEN = "dtype in floats and n >= 4 and k > 0 and out.size > 0"

_ROWS = 6  # of a tile, which is two or four vectors wide: that fills the registers
_DEPTH_BYTES = 1536  # of k in one pass: a panel's part then stays in the L1 cache
_PASSES_PER_CARRY = 32  # then partial sums move into doubles, so that a long k does not drift
_ROW_PADDING = 16  # elements between copied rows, so that they fall in different cache sets
_MOST_ROWS = 96  # of a task, whose left operand and partial sums stay in the L2 cache
_MOST_COLUMNS = 384
_TASKS_PER_THREAD = 4
_MULADDS_PER_NANOSECOND = 30


class _Tiling(NamedTuple):
    source: str
    panel: int
    """The columns of a tile."""
    depth: int
    """How much of k one pass takes."""
    itemsize: int


def packed_matmul(site: Site, *, vector_bytes: int, threads: int) -> Launch:
    call = site.node.call
    (a, b), (a_strides, b_strides) = call.given, site.strides
    tiling = _tiling(name_of(call.out.dtype), vector_bytes)
    batch = call.out.shape[: -2 if a.ndim > 1 else -1]
    packed, of_packed = _packed(b, b_strides, batch, tiling, threads)
    of_a = batch_strides(a_strides, len(batch))
    loops = coalesced(map(Loop, batch, zip(of_a, of_packed, strict=True)))

    m, (k, n) = (1, *a.shape)[-2], b.shape[-2:]
    row_stride, column_stride = (0, *a_strides)[-2:]
    loops, m, row_stride = stacked(loops, m, row_stride)
    batches = math.prod(loop.extent for loop in loops)

    height = _even_part(m, _MOST_ROWS, _ROWS)
    wanted = ceil_div(threads * _TASKS_PER_THREAD, batches * ceil_div(m, height))
    span = _even_part(n, min(_MOST_COLUMNS, ceil_div(n, wanted)), tiling.panel)
    scratch = height * (tiling.depth + _ROW_PADDING + span * (k > tiling.depth)) * tiling.itemsize
    scratch += height * span * 8 * (k > tiling.depth * _PASSES_PER_CARRY)

    product = (batches, m, k, n, row_stride, column_stride, height, span, scratch, len(loops))
    work = batches * max(m, _ROWS) * k * round_up(n, tiling.panel) / _MULADDS_PER_NANOSECOND
    multiply = Native(tiling.source, "multiply", (*product, *flattened(loops)), work, threads)
    return Launch(multiply, scratch=threads * scratch, constant=packed)


def _packed(
    b: Spec, strides: Strides, batch: Shape, tiling: _Tiling, threads: int
) -> tuple[ConstantBuffer, list[int]]:
    """The right operand's distinct matrices in panels, and their stride on each batch axis."""
    (k, n), of_b = b.shape[-2:], batch_strides(strides, len(batch))
    distinct = [length if stride else 1 for length, stride in zip(batch, of_b, strict=True)]
    loops = coalesced(Loop(length, (s,)) for length, s in zip(distinct, of_b, strict=True))
    packing = (math.prod(distinct), k, n, *strides[-2:], len(loops), *flattened(loops))
    matrix = k * round_up(n, tiling.panel)
    elements = math.prod(distinct) * matrix
    pack = Native(tiling.source, "pack", packing, elements / 2, threads)
    of_packed = [matrix * math.prod(distinct[i + 1 :]) if s else 0 for i, s in enumerate(of_b)]
    return ConstantBuffer(1, elements * tiling.itemsize, ("panels", packing), pack), of_packed


def _even_part(length: int, most: int, unit: int) -> int:
    """A multiple of `unit` that cuts `length` into nearly equal parts of about `most` or less."""
    return round_up(ceil_div(length, ceil_div(length, most)), unit)


@functools.cache
def _tiling(dtype: str, vector_bytes: int) -> _Tiling:
    itemsize = widened(as_dtype(dtype)).itemsize
    vectors, depth = 4 if vector_bytes == 64 else 2, _DEPTH_BYTES // itemsize
    lines = [
        # Here alone a multiply and an add may fuse, which no result's exactness depends on.
        '#pragma GCC optimize("fp-contract=fast")',
        "#pragma STDC FP_CONTRACT ON",
        PRELUDE,
        f"typedef {scalars.stored_type(dtype)} stored;",
        f"typedef {scalars.value_type(dtype)} real;",
        f"#define LOAD(x) {scalars.loaded(dtype, '(x)')}",
        f"#define STORE(x) {scalars.stored(dtype, '(x)')}",
        f"#define VECTOR_BYTES {vector_bytes}",
        f"enum {{ VECTORS = {vectors}, ROWS = {_ROWS}, DEPTH = {depth} }};",
        f"enum {{ CARRY = DEPTH * {_PASSES_PER_CARRY}, PITCH = DEPTH + {_ROW_PADDING} }};\n",
        resources.files(__package__).joinpath("matmul.c").read_text(),
    ]
    return _Tiling("\n".join(lines), vectors * vector_bytes // itemsize, depth, itemsize)
