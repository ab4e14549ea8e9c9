"""The Winograd convolution kernel: how a convolution is cut into tasks for `winograd.c`.

Its rounding errors follow the largest input and weight in a window, and not each product's own
size. So a call must opt in to it.
"""

from dataclasses import replace

from opyard_service.codegen.geometry import ceil_div, round_up
from opyard_service.devices.cpu.kernels import patches
from opyard_service.devices.cpu.kernels.factors import Factors
from opyard_service.devices.cpu.kernels.tile import (
    ROW_PADDING,
    ROWS,
    even_part,
    tiled_launch,
    tiling_of,
)
from opyard_service.devices.cpu.machine import Cores
from opyard_service.ops.convolution import windows_of
from opyard_service.registry.launch import ConstantBuffer, Launch, Native, Site

# With fewer channels or a smaller image, the transforms cost what the products save.
WHEN = (
    "ndim == 4 and weight.shape[2] == weight.shape[3] == 3 and groups == spacing == 1 "
    "and 32 <= min(x.shape[1], out.shape[1]) and 6 <= min(out.shape[2], out.shape[3]) "
    "and x.size > 0"
)

_PLANES = 16
_CHANNELS = 8  # that patches.h packs at a time
_MOST_COLUMNS = 64
_BLOCK_ROWS = 4 * ROWS  # whose sums stay in the L2 cache


def winograd_conv(site: Site, cores: Cores) -> Launch:
    call, threads = site.node.call, cores.threads
    x, (rows, channels, *sizes) = call[0], call[1].shape
    of_x, of_weight, of_bias = site.strides[:3]
    tiling = tiling_of(Factors.of(call), cores.registers, *patches.HEADERS, "winograd.c")
    filters, elements = (rows, channels, *of_weight), round_up(rows, ROWS) * channels * _PLANES
    pack = Native(tiling.source, "pack", filters, 2 * elements, threads)

    windows = windows_of(x.shape[2:], tuple(sizes), call.attrs)
    squares = [replace(w, size=4, stride=2, after=w.after + w.count % 2) for w in windows]
    columns = x.shape[0] * squares[0].count * squares[1].count
    span = even_part(columns, _MOST_COLUMNS, tiling.panel)
    # A cut of the rows transforms the inputs again, so it is made only to occupy all threads.
    across = ceil_div(columns, span)
    down = ceil_div(threads, across) if across % threads == 0 or across > 4 * threads else threads
    height = round_up(ceil_div(rows, down), ROWS)

    planes = [each * span + ROW_PADDING for each in (channels, _BLOCK_ROWS)]
    parts = (_PLANES * planes[0], _PLANES * _CHANNELS * span, _PLANES * planes[1], 9 * span)
    ends = patches.scratch_ends(*(n * tiling.itemsize for n in parts), span=span, taps=_PLANES)
    reading = (*patches.params(x, of_x, squares), columns, *call.out.shape[2:])
    task = (len(of_bias), sum(of_bias), span, height, _BLOCK_ROWS, *planes, *ends)
    return tiled_launch(
        site,
        tiling,
        "convolve",
        (*filters, *reading, *task),
        muladds=elements * round_up(columns, tiling.lanes),
        threads=threads,
        scratch=ends[-1],
        constant=ConstantBuffer(1, elements * tiling.itemsize, ("winograd", filters), pack),
    )
