"""The packed convolution kernel: how a convolution is cut into tasks for `conv.c`."""

import itertools
import math
from typing import NamedTuple

from opyard._core.lengths import deferred, same
from opyard._core.spec import Spec
from opyard_service.codegen.geometry import ceil_div, round_up
from opyard_service.devices.cpu.kernels import patches
from opyard_service.devices.cpu.kernels.factors import Dot, Factors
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
from opyard_service.ir.strides import contiguous_strides
from opyard_service.ops.convolution import windows_of
from opyard_service.ops.windows import MAX_SPATIAL_AXES
from opyard_service.registry.launch import ConstantBuffer, Launch, Native, Site

WHEN = "x.size > 0 and out.size > 0"

# Of a task, whose patches and partial sums stay in the L2 cache. Cores with wide panels have more.
_MOST_COLUMNS, _MOST_PANELS = 128, 4
_MOST_ROWS = 516
_FEWEST_ROWS = 96  # that repay the packing of their patches
_SMALL_GROUPS_BYTES = 32_768  # of patches that are read once, and so should stay in the L1 cache


class _Filters(NamedTuple):
    """Rows are output channels. They and the channels of words are counted in one group."""

    groups: int
    rows: int
    channels: int
    taps: int
    pass_channels: int
    pass_taps: int

    @property
    def passes(self) -> int:
        return ceil_div(self.channels, self.pass_channels) * ceil_div(self.taps, self.pass_taps)


class _Task(NamedTuple):
    span: int
    height: int
    groups: int
    pass_groups: int


def packed_conv(site: Site, cores: Cores, dot: Dot | None = None) -> Launch | None:
    call, threads = site.node.call, cores.threads
    x, weight, (of_x, of_weight) = call[0], call[1], site.strides[:2]
    factors = Factors.of(call, dot) if dot else Factors.exact(call, cores.registers)
    tiling = tiling_of(factors, cores.registers, *patches.HEADERS, "conv.c")
    groups, inputs, taps = call.attrs["groups"], weight.shape[1], math.prod(weight.shape[2:])
    channels = ceil_div(inputs, tiling.group)
    pass_taps = even_part(taps, tiling.depth)
    pass_channels = even_part(channels, tiling.depth // taps or 1)
    filters = _Filters(groups, weight.shape[0] // groups, channels, taps, pass_channels, pass_taps)

    windows = windows_of(x.shape[2:], weight.shape[2:], call.attrs)
    packing = [*filters, inputs, *of_weight[:2], *(1, 0) * (MAX_SPATIAL_AXES - len(windows))]
    packing += itertools.chain(*zip(weight.shape[2:], of_weight[2:], strict=True))
    words = groups * round_up(filters.rows, ROWS) * channels * taps
    pack = Native(tiling.source, "pack", tuple(packing), words * tiling.group, threads)
    layout = ("filters", factors.dot, groups, weight.shape, of_weight)
    # The sums of integer filters follow them, and halves are read in whole vectors.
    spare = weight.shape[0] if factors.are_integers else tiling.lanes
    nbytes = (words + spare) * factors.weight_word_bytes

    positions = math.prod(w.count for w in windows)
    columns = x.shape[0] * positions
    task = _task(filters, columns, tiling, threads)
    pitch = task.span + ROW_PADDING
    *places, scratch = _scratch(filters, task, pitch, tiling)
    planes = (x.shape[0], math.prod(x.shape[2:]), *of_x[:2], threads * scratch)
    if tiling.group > 1:  # the patches come from a copy of x in words
        if not same(of_x[2:], contiguous_strides(x)[2:]):
            return None
        x = Spec((x.shape[0], groups * channels, *x.shape[2:]), "int32")
        of_x = contiguous_strides(x)
    of_bias = () if factors.are_integers else site.strides[2]
    reading = (*patches.params(x, of_x, windows), columns, positions, len(of_bias), sum(of_bias))
    return tiled_launch(
        site,
        tiling,
        "convolve",
        (*zero_points(site, 0), *planes, *packing, *reading, *task, pitch, scratch, *places),
        muladds=words * round_up(columns, tiling.lanes),
        threads=threads,
        scratch=scratch,
        shared_scratch=x.nbytes if tiling.group > 1 else 0,
        constant=ConstantBuffer(1, nbytes, layout, pack),
    )


@deferred(POSITIVE)
def _task(filters: _Filters, columns: int, tiling: RegisterTile, threads: int) -> _Task:
    """Groups share nothing, so they are cut first. A cut of the rows packs the patches again, and
    a cut of the columns reads the filters again."""
    groups, rows = filters.groups, filters.rows
    is_small = groups > 1 and rows <= ROWS and filters.passes == 1
    widest = _MOST_COLUMNS if is_small else max(_MOST_COLUMNS, _MOST_PANELS * tiling.panel)
    span = even_part(columns, widest, tiling.panel)
    wanted = threads * TASKS_PER_THREAD if threads > 1 else 1
    task_groups = even_part(groups, ceil_div(groups, ceil_div(wanted, ceil_div(columns, span))))
    wanted = ceil_div(wanted, ceil_div(groups, task_groups))

    down = ceil_div(rows, _MOST_ROWS) if filters.passes > 1 else 1
    down = max(down, min(ceil_div(wanted, ceil_div(columns, span)), rows // _FEWEST_ROWS))
    across = max(ceil_div(columns, span), ceil_div(wanted, down))
    span = round_up(ceil_div(columns, across), tiling.panel)
    if (others := ceil_div(columns, span) * ceil_div(groups, task_groups)) * down < wanted:
        down = round_up(down, ceil_div(threads, others))

    of_a_group = filters.channels * filters.taps * span * tiling.itemsize
    pass_groups = min(_SMALL_GROUPS_BYTES // of_a_group or 1, task_groups) if is_small else 1
    return _Task(span, round_up(ceil_div(rows, down), ROWS), task_groups, pass_groups)


def _scratch(filters: _Filters, task: _Task, pitch: int, tiling: RegisterTile) -> list[int]:
    """Where a thread's patches, sums, segments and pieces each end."""
    depth = task.pass_groups * filters.pass_channels * filters.pass_taps
    sums = (task.height if filters.passes > 1 else ROWS) * pitch
    return patches.scratch_ends(
        depth * task.span * tiling.itemsize,
        sums * (tiling.itemsize + 8 * (filters.passes > PASSES_PER_CARRY)),
        span=task.span,
        taps=filters.pass_taps,
    )
