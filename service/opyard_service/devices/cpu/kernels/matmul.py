"""The packed matmul kernel: how a product is cut into tasks for `matmul.c`."""

import math

from opyard._core.lengths import Interval, deferred, most, same
from opyard._core.spec import Shape, Spec
from opyard_service.codegen.geometry import (
    Loop,
    batch_strides,
    ceil_div,
    coalesced,
    flattened,
    round_up,
    stacked,
)
from opyard_service.devices.cpu.kernels.factors import Dot, Factors
from opyard_service.devices.cpu.kernels.split_k import split_k_matmul, splits_k
from opyard_service.devices.cpu.kernels.tile import (
    PASSES_PER_CARRY,
    POSITIVE,
    ROW_PADDING,
    ROWS,
    TASKS_PER_THREAD,
    RegisterTile,
    even_part,
    tiled_launch,
    tiling_of,
    zero_points,
)
from opyard_service.devices.cpu.machine import Cores
from opyard_service.ir.strides import Strides
from opyard_service.registry.launch import ConstantBuffer, Launch, Native, Site

WHEN = "dtype in floats and n > 1 and k > 0 and out.size > 0"
OF_INTEGERS = "x2.ndim > 1 and k > 0 and out.size > 0 and has_plain_zero_points"

_MOST_ROWS = 96  # of a task, whose left operand and partial sums stay in the L2 cache
_MOST_SHARED_ROWS = 216
_LEAST_ROWS = 16
_MOST_COLUMNS = 384
_PAGE_BYTES = 4096
_DEPTH_BYTES = 3072  # of k in one pass, or half that for AVX-512's wide panels


def packed_matmul(site: Site, cores: Cores, dot: Dot | None = None) -> Launch:
    call, threads = site.node.call, cores.threads
    factors = Factors.of(call, dot) if dot else Factors.exact(call, cores.registers)
    if factors.x == factors.weight == factors.result and splits_k(call):
        return split_k_matmul(site, cores)
    (a, b), (a_strides, b_strides) = call.given[:2], site.strides[:2]
    depth = _DEPTH_BYTES // (2 if cores.registers.nbytes > 32 else 1)
    tiling = tiling_of(factors, cores.registers, "matmul.c", depth_bytes=depth)
    if b.shape[-1] <= tiling.lanes:
        tiling = tiling._replace(panel=tiling.lanes)
    batch = call.out.shape[: -2 if a.ndim > 1 else -1]
    packed, of_packed = _packed(b, b_strides, batch, factors, tiling, threads)
    of_a = batch_strides(a_strides, len(batch))
    loops = coalesced(map(Loop, batch, zip(of_a, of_packed, strict=True)))

    m, (k, n) = (1, *a.shape)[-2], b.shape[-2:]
    row_stride, column_stride = (0, *a_strides)[-2:]
    loops, m, row_stride = stacked(loops, m, row_stride)
    batches = math.prod(loop.extent for loop in loops)

    down, height, span = _block(
        batches, m, ceil_div(k, tiling.group * tiling.depth), n, tiling.panel, threads
    )
    is_plain = same(column_stride, 1) and factors.reads_x_as_stored
    pitch, has_epilogue = span + ROW_PADDING, call.epilogue is not None or factors.are_integers
    copies, copy_pitch, scratch = _scratch(
        k,
        row_stride,
        height,
        pitch,
        is_plain,
        has_epilogue,
        tiling.depth,
        tiling.itemsize,
        tiling.group,
    )

    product = (batches, m, k, n, row_stride, column_stride, down, height, span, copies, copy_pitch)
    return tiled_launch(
        site,
        tiling,
        "multiply",
        (*zero_points(site, -1), *product, pitch, scratch, len(loops), *flattened(loops)),
        muladds=batches * most(m, ROWS) * ceil_div(k, tiling.group) * round_up(n, tiling.panel),
        threads=threads,
        scratch=scratch,
        constant=packed,
    )


@deferred(Interval(0))
def _scratch(
    k: int,
    row_stride: int,
    height: int,
    pitch: int,
    is_plain: bool,
    has_epilogue: bool,
    depth: int,
    itemsize: int,
    group: int,
) -> tuple[int, int, int]:
    """Whether a thread copies its rows of the left operand, and that copy's pitch and bytes."""
    is_in_words = is_plain and k % group == row_stride % group == 0
    # Rows that lie whole pages apart would share a set of the cache.
    copies = int(not (is_in_words and row_stride // group * itemsize % _PAGE_BYTES))
    k = ceil_div(k, group)
    copy_pitch = round_up(min(k, depth), ROW_PADDING) * copies + ROW_PADDING
    nbytes = height * (copy_pitch + pitch * (k > depth or has_epilogue)) * itemsize
    return copies, copy_pitch, nbytes + height * pitch * 8 * (k > depth * PASSES_PER_CARRY)


@deferred(POSITIVE)
def _block(
    batches: int, m: int, passes: int, n: int, panel: int, threads: int
) -> tuple[int, int, int]:
    """How many tasks share the rows, and a task's most rows and columns."""
    down, span = _cuts(m, passes, n, panel, ceil_div(threads, batches))
    down = min(down, ceil_div(m, ROWS))
    return down, round_up(ceil_div(m, down), ROWS), span


def _cuts(m: int, passes: int, n: int, panel: int, sharers: int) -> tuple[int, int]:
    """Threads all read a few rows, so that each panel is fetched once. Of many they keep to their
    own, since the last step left those in their caches."""
    if m == 1 and passes > 1:  # it then reads the weights from end to end, as memory likes best
        return 1, panel
    down = ceil_div(m, _MOST_ROWS)
    if sharers > 1 and m <= min(n, _MOST_SHARED_ROWS) and ceil_div(n, panel) % sharers == 0:
        return 1, even_part(n, min(_MOST_COLUMNS, ceil_div(n, sharers)), panel)
    if down >= sharers:
        return round_up(down, sharers), even_part(n, _MOST_COLUMNS, panel)
    # One row's tasks are too short to be worth balancing.
    wanted = sharers * (TASKS_PER_THREAD if m > 1 else 1)
    span = even_part(n, min(_MOST_COLUMNS, ceil_div(n * down, wanted)), panel)
    return max(down, min(ceil_div(wanted, ceil_div(n, span)), m // _LEAST_ROWS)), span


def _packed(
    b: Spec, strides: Strides, batch: Shape, factors: Factors, tiling: RegisterTile, threads: int
) -> tuple[ConstantBuffer, list[int]]:
    """The right operand's distinct matrices in panels, and their stride on each batch axis."""
    (k, n), of_b = b.shape[-2:], batch_strides(strides, len(batch))
    distinct = [length if stride else 1 for length, stride in zip(batch, of_b, strict=True)]
    loops = coalesced(Loop(length, (s,)) for length, s in zip(distinct, of_b, strict=True))
    packing = (math.prod(distinct), k, n, *strides[-2:], len(loops), *flattened(loops))
    lines = ceil_div(k, tiling.group) + (factors.are_integers or factors.checks_for_tiny)
    matrix = lines * round_up(n, tiling.panel)
    words = math.prod(distinct) * matrix
    pack = Native(tiling.source, "pack", packing, words * tiling.group // 2, threads)
    of_packed = [matrix * math.prod(distinct[i + 1 :]) if s else 0 for i, s in enumerate(of_b)]
    layout = ("panels", factors.weight, factors.dot, factors.checks_for_tiny, packing)
    return ConstantBuffer(1, words * factors.weight_word_bytes, layout, pack), of_packed
