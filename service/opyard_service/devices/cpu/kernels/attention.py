"""The tiled attention kernel: how it is cut into tasks for `attention.c`."""

import math
import struct

from opyard._core.dtypes import BOOL, name_of
from opyard._core.lengths import deferred, most
from opyard_service.codegen.geometry import (
    Loop,
    batch_strides,
    ceil_div,
    coalesced,
    flattened,
    round_up,
)
from opyard_service.devices.cpu.kernels.tile import (
    POSITIVE,
    TASKS_PER_THREAD,
    even_part,
    tiled_launch,
    tiling_of,
)
from opyard_service.devices.cpu.machine import Cores
from opyard_service.ops.attention import Variant, scale_of
from opyard_service.registry.launch import Launch, Site

_MOST_WIDTH = 512  # beyond which a panel of queries leaves the L1 cache

# Queries are the lanes of vectors, so a very few would leave most of them idle.
WHEN = (
    f"queries >= 4 and 0 < min(keys, width, out.size) and max(width, value_width) <= {_MOST_WIDTH}"
)

_PANEL = 32  # queries; a wider one would be mostly padding for a short sentence
_MOST_QUERIES = 384  # of a task, whose sums stay in the L2 cache
_KEYS = 128  # of a pass, whose scores stay in the L1 cache
_SPARE = 3  # rows that the last tile of a product may add
_MULADDS_PER_SCORE = 24  # what its exponential costs


def tiled_attention(site: Site, cores: Cores) -> Launch:
    call, threads = site.node.call, cores.threads
    (*batch, queries, value_width), (keys, width) = call.out.shape, call[1].shape[-2:]
    tiling = tiling_of(name_of(call.out.dtype), cores.registers, "attention.c", widest_panel=_PANEL)
    strides = [(0, 0, *each)[-max(len(each), 2) :] for each in site.strides[:4]]
    along = zip(*(batch_strides(each, len(batch)) for each in strides), strict=True)
    loops, batches = coalesced(map(Loop, batch, along)), math.prod(batch)

    span, in_a_pass, unit = _blocks(batches, queries, keys, tiling.panel, threads)
    lengths = in_a_pass, width, value_width
    block, pitch, value_pitch = (round_up(each + _SPARE, tiling.lanes) for each in lengths)
    both, rows = pitch + value_pitch, most(pitch, value_pitch, block) + 2 * block
    scratch = block * both + tiling.panel * rows + value_pitch + span * (both + 2)

    mask, variant = call.inputs[3], call.variant or Variant()
    params = (
        *(batches, queries, keys, width, value_width),
        *(step for each in strides for step in each[-2:]),
        0 if mask is None else 1 if mask.dtype == BOOL else 2,
        call.attrs["causal"],
        variant.zeros,
        *(_bits(scale_of(width, call.attrs["scale"])), _bits(variant.filler), unit),
        *(span, lengths[0], block, pitch, value_pitch, scratch * tiling.itemsize),
        *(len(loops), *flattened(loops)),
    )
    scores = batches * round_up(queries, tiling.panel) * keys
    return tiled_launch(
        site,
        tiling,
        "attention",
        params,
        muladds=scores * (width + value_width + _MULADDS_PER_SCORE),
        threads=threads,
        scratch=scratch * tiling.itemsize,
    )


@deferred(POSITIVE)
def _blocks(
    batches: int, queries: int, keys: int, panel: int, threads: int
) -> tuple[int, int, int]:
    """The queries of a task, the keys of a pass, and the bits of the largest weight."""
    down = ceil_div(threads * TASKS_PER_THREAD, batches)
    span = even_part(queries, min(_MOST_QUERIES, ceil_div(queries, down)), panel)
    # With very many keys, longer passes keep the sum over the passes from drifting.
    in_a_pass = even_part(keys, max(_KEYS, math.isqrt(keys)))
    return span, in_a_pass, _bits(2.0 ** -keys.bit_length())


def _bits(number: float) -> int:
    bits: int = struct.unpack("q", struct.pack("d", number))[0]
    return bits
