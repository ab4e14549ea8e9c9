"""The packed matmul kernel: how a product is cut into tasks for `matmul.c`."""

import functools
import math
from importlib import resources

from opyard._dtypes import name_of, widened
from opyard._spec import Spec
from opyard_service.codegen import scalars
from opyard_service.codegen.c import PRELUDE
from opyard_service.codegen.geometry import Loop, coalesced, flattened
from opyard_service.registry.launch import ConstantBuffer, Launch, Native, Site, Strides

# A panel is mostly padding below four columns, and BLAS has a routine for one.
WHEN = "dtype in floats and n >= 4 and k > 0 and out.size > 0"

_ROWS = 6  # of a tile, which is two or four vectors wide: that fills the registers
_DEPTH_BYTES = 1536  # of k in one pass: a panel's part then stays in the L1 cache
_PASSES_PER_CARRY = 32  # then partial sums move into doubles, so that a long k does not drift
_MOST_ROWS = 96  # of a task, whose left operand and partial sums stay in the L2 cache
_MOST_COLUMNS = 384
_TASKS_PER_THREAD = 4
_MULADDS_PER_NANOSECOND = 30


def packed_matmul(site: Site, *, vector_bytes: int, threads: int) -> Launch:
    call = site.node.call
    (a, b), real = call.given, widened(call.out.dtype)
    (a_row, a_column), (b_row, b_column) = (0, *site.strides[0])[-2:], site.strides[1][-2:]
    m, (k, n) = (1, *a.shape)[-2], b.shape[-2:]
    vectors = 4 if vector_bytes == 64 else 2
    panel, depth = vectors * vector_bytes // real.itemsize, _DEPTH_BYTES // real.itemsize
    source = _source(name_of(call.out.dtype), vector_bytes, vectors, depth)

    # Only the distinct matrices of the right operand are packed.
    batch = call.out.shape[: -2 if a.ndim > 1 else -1]
    of_a, of_b = (
        _batch_strides(x, s, len(batch)) for x, s in zip((a, b), site.strides, strict=True)
    )
    distinct = [length if stride else 1 for length, stride in zip(batch, of_b, strict=True)]
    matrix = k * _round_up(n, panel)
    of_packed = [matrix * math.prod(distinct[i + 1 :]) if of_b[i] else 0 for i in range(len(batch))]
    pack_loops = coalesced(Loop(length, (s,)) for length, s in zip(distinct, of_b, strict=True))
    pack_params = (
        math.prod(distinct),
        k,
        n,
        b_row,
        b_column,
        len(pack_loops),
        *flattened(pack_loops),
    )
    elements = math.prod(distinct) * matrix
    pack = Native(source, "pack", pack_params, work=elements / 2)

    loops = coalesced(map(Loop, batch, zip(of_a, of_packed, strict=True)))
    # Against one matrix, a batch of left operands that lie end to end is one tall operand.
    if loops and loops[-1].strides[1] == 0 and (m == 1 or loops[-1].strides[0] == m * a_row):
        extent, (stride, _) = loops.pop()
        m, a_row = m * extent, stride // m
    batches = math.prod(loop.extent for loop in loops)
    height = _even_part(m, _MOST_ROWS, _ROWS)
    wanted = -(-threads * _TASKS_PER_THREAD // (batches * -(-m // height)))
    span = _even_part(n, min(_MOST_COLUMNS, -(-n // wanted)), panel)
    scratch = height * (depth + 16 + span * (k > depth)) * real.itemsize
    scratch += height * span * 8 * (k > depth * _PASSES_PER_CARRY)
    params = (
        batches,
        m,
        k,
        n,
        a_row,
        a_column,
        height,
        span,
        scratch,
        len(loops),
        *flattened(loops),
    )
    work = batches * max(m, _ROWS) * matrix / _MULADDS_PER_NANOSECOND
    return Launch(
        Native(source, "multiply", params, work),
        scratch=threads * scratch,
        constant=ConstantBuffer(1, elements * real.itemsize, ("panels", pack_params), pack),
    )


def _batch_strides(spec: Spec, strides: Strides, rank: int) -> Strides:
    own = strides[: max(spec.ndim - 2, 0)]
    return (0,) * (rank - len(own)) + own


def _round_up(number: int, unit: int) -> int:
    return -(-number // unit) * unit


def _even_part(length: int, most: int, unit: int) -> int:
    """A multiple of `unit` that cuts `length` into nearly equal parts of about `most` or less."""
    return _round_up(-(-length // -(-length // most)), unit)


@functools.cache
def _source(dtype: str, vector_bytes: int, vectors: int, depth: int) -> str:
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
        f"enum {{ CARRY = DEPTH * {_PASSES_PER_CARRY} }};\n",
        resources.files(__package__).joinpath("matmul.c").read_text(),
    ]
    return "\n".join(lines)
