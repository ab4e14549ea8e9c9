"""What `patches.h` needs to be told, and the room that it needs."""

import itertools
from collections.abc import Sequence

from opyard._core.lengths import least, most
from opyard._core.spec import Spec
from opyard_service.codegen.geometry import LINE_BYTES, round_up
from opyard_service.ir.strides import Strides
from opyard_service.ops.windows import MAX_SPATIAL_AXES, Window

HEADERS = ("patches.h", "filters.h")

_SEGMENT_BYTES, _PIECE_BYTES = 40, 16


def params(x: Spec, strides: Strides, windows: Sequence[Window]) -> list[int]:
    """Its `Windows`."""
    axes = [(Window(1, 1), 0)] * (MAX_SPATIAL_AXES - len(windows))
    axes += zip(windows, strides[2:], strict=True)
    words: list[int] = []
    for w, step in axes:
        words += (w.length, w.size, w.stride, w.dilation, w.before, w.count, step)
    ends = [(length - 1) * step for length, step in zip(x.shape, strides, strict=True)]
    return [*words, *strides[:2], sum(least(e, 0) for e in ends), sum(most(e, 0) for e in ends)]


def scratch_ends(*sizes: int, span: int, taps: int) -> list[int]:
    """Where parts of these sizes end, and then the segments and the pieces of a task."""
    sizes += (span * _SEGMENT_BYTES, span * taps * _PIECE_BYTES)
    return list(itertools.accumulate(round_up(size, LINE_BYTES) for size in sizes))
