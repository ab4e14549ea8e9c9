"""The tiled attention kernel: how it is cut into tasks for `attention.c` or `few_queries.c`."""

import math
import struct
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from opyard._core.dtypes import BOOL
from opyard._core.lengths import deferred, most, same
from opyard_service.codegen.geometry import (
    LINE_BYTES,
    Loop,
    batch_strides,
    ceil_div,
    coalesced,
    flattened,
    round_up,
)
from opyard_service.devices.cpu.kernels.factors import Dot, Factors
from opyard_service.devices.cpu.kernels.tile import (
    POSITIVE,
    TASKS_PER_THREAD,
    even_part,
    tiled_launch,
    tiling_of,
)
from opyard_service.devices.cpu.machine import Cores
from opyard_service.ir.strides import Strides
from opyard_service.ops.attention import Variant, scale_of
from opyard_service.registry.launch import Launch, Site
from opyard_service.registry.op import Call

_MOST_WIDTH = 512  # beyond which a panel of queries leaves the L1 cache

WHEN = f"0 < min(keys, width, out.size) and max(width, value_width) <= {_MOST_WIDTH}"

_PANEL = 32  # queries; a wider one would be mostly padding for a short sentence
_MOST_QUERIES = 384  # of a task, whose sums stay in the L2 cache
_KEYS = 128  # of a pass, whose scores stay in the L1 cache
_SPARE = 3  # rows that the last tile of a product may add
_SHORT_ROW = 64
_MULADDS_PER_SCORE = 24  # what its exponential costs
# In a panel, queries are the lanes of vectors, so fewer would leave most of them idle.
_FEWEST_QUERIES, _FEWEST_HEADS = 4, 16
_KEYS_OF_A_BLOCK = 64  # as in few_queries.c
_MULADDS_PER_READ = 4  # of a key's or a value's element, from memory


class _Batch(NamedTuple):
    loops: list[Loop]
    queries: int
    steps: list[Strides]
    """From row to row and from column to column, in q, k, v and the mask."""

    @property
    def size(self) -> int:
        return math.prod(loop.extent for loop in self.loops)


def tiled_attention(site: Site, cores: Cores, dot: Dot = Dot.FLOATS) -> Launch:
    """A few queries wait for memory and not for arithmetic, so `dot` is only for panels."""
    call = site.node.call
    *lengths, queries, _ = call.out.shape
    strides = [(0, 0, *each)[-max(len(each), 2) :] for each in site.strides[:4]]
    along = zip(*(batch_strides(each, len(lengths)) for each in strides), strict=True)
    batch = _Batch(coalesced(map(Loop, lengths, along)), queries, [each[-2:] for each in strides])
    if queries >= _FEWEST_QUERIES:
        return _in_panels(site, cores, batch, dot)
    if queries == 1 and not call.attrs["causal"]:
        batch = _with_heads_as_queries(batch)
    return (_in_panels if batch.queries >= _FEWEST_HEADS else _in_blocks)(site, cores, batch)


def _with_heads_as_queries(batch: _Batch) -> _Batch:
    """Heads that share their keys and values then read them once."""
    if not (batch.loops and same(batch.loops[-1].strides[1:3], (0, 0))):
        return batch
    (*loops, (heads, (to_query, _, _, to_mask))), (q, k, v, mask) = batch.loops, batch.steps
    return _Batch(loops, heads, [(to_query, q[1]), k, v, (to_mask, mask[1])])


def _in_panels(site: Site, cores: Cores, batch: _Batch, dot: Dot = Dot.FLOATS) -> Launch:
    call, threads = site.node.call, cores.threads
    value_width, (keys, width) = call.out.shape[-1], call[1].shape[-2:]
    files = "attention.h", "attention.c"
    tiling = tiling_of(Factors.of(call, dot), cores.registers, *files, widest_panel=_PANEL)
    span, in_a_pass = _blocks(batch.size, batch.queries, keys, tiling.panel, threads)
    block = round_up(in_a_pass + _SPARE, tiling.lanes)
    pitch, value_pitch = (_pitch(each, tiling.lanes) for each in (width, value_width))
    both, rows = pitch + value_pitch, most(pitch, value_pitch, block) + 2 * block
    scratch = block * both + tiling.panel * rows + value_pitch + span * (both + _SPARE + 2)
    own = span, in_a_pass, block, pitch, value_pitch, scratch * tiling.itemsize
    scores = batch.size * round_up(batch.queries, tiling.panel) * keys
    return tiled_launch(
        site,
        tiling,
        "attention",
        _params(call, batch, own),
        muladds=scores * (width + value_width + _MULADDS_PER_SCORE),
        threads=threads,
        scratch=scratch * tiling.itemsize,
    )


def _in_blocks(site: Site, cores: Cores, batch: _Batch) -> Launch:
    """Its parameters are plain arithmetic on the count of keys, so a loop computes them in C."""
    call, threads, queries = site.node.call, cores.threads, batch.queries
    value_width, (keys, width) = call.out.shape[-1], call[1].shape[-2:]
    tiling = tiling_of(Factors.of(call), cores.registers, "attention.h", "few_queries.c")
    blocks = ceil_div(keys, _KEYS_OF_A_BLOCK)
    pitch, value_pitch = (round_up(each, tiling.lanes) for each in (width, value_width))
    elements = _KEYS_OF_A_BLOCK * (1 + queries + most(pitch, value_pitch)) + queries * pitch
    scratch = round_up(elements * tiling.itemsize, LINE_BYTES)
    parts = batch.size * blocks * queries * (LINE_BYTES + value_pitch * tiling.itemsize)
    launch = tiled_launch(
        site,
        tiling,
        "attention",
        _params(call, batch, (blocks, pitch, value_pitch, scratch, threads * scratch)),
        muladds=batch.size * keys * (pitch + value_pitch) * (queries + _MULADDS_PER_READ),
        threads=threads,
        scratch=scratch,
    )
    return replace(launch, scratch=launch.scratch + parts)


def _params(call: Call, batch: _Batch, own: Sequence[int]) -> tuple[int, ...]:
    """Those of attention.h, a kernel's own, and the loops."""
    mask, variant, (keys, width) = call.inputs[3], call.variant or Variant(), call[1].shape[-2:]
    return (
        *(batch.size, batch.queries, keys, width, call.out.shape[-1]),
        *(step for each in batch.steps for step in each),
        0 if mask is None else 1 if mask.dtype == BOOL else 2,
        call.attrs["causal"],
        variant.zeros,
        *(_bits(scale_of(width, call.attrs["scale"])), _bits(variant.filler)),
        *own,
        *(len(batch.loops), *flattened(batch.loops)),
    )


@deferred(POSITIVE)
def _blocks(batches: int, queries: int, keys: int, panel: int, threads: int) -> tuple[int, int]:
    """The queries of a task, and the keys of a pass."""
    down = ceil_div(threads * TASKS_PER_THREAD, batches)
    span = even_part(queries, min(_MOST_QUERIES, ceil_div(queries, down)), panel)
    # With very many keys, longer passes keep the sum over the passes from drifting.
    return span, even_part(keys, max(_KEYS, math.isqrt(keys)))


@deferred(POSITIVE)
def _pitch(width: int, lanes: int) -> int:
    """Short rows lie end to end, to fit the L1 cache. Long ones would then share its sets."""
    return round_up(width + (width > _SHORT_ROW), lanes)


def _bits(number: float) -> int:
    bits: int = struct.unpack("q", struct.pack("d", number))[0]
    return bits
