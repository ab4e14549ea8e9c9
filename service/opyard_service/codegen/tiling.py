"""How a GPU's threads share a nest.

A group of threads works on a row. Each thread moves `width` neighbours at once, as a pack, and has
`depth` packs in flight. A nest with no rows is one long row. Where rows lie side by side, as
columns do, a group is one thread, so that neighbouring threads read neighbouring elements.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from opyard._core.dtypes import as_dtype
from opyard_service.codegen.geometry import Loop, ceil_div
from opyard_service.codegen.nest import INDEX, Geometry, Lookup, Nest
from opyard_service.registry.launch import VECTOR_BYTES

_WARP = 32
_BLOCK = 128  # threads, unless one group needs a block of its own
_LARGEST_GROUP = 512
_PACKS_IN_FLIGHT = 16  # for a thread, over all inputs; more would spill from its registers
_MOST_ELEMENTS = 32  # of a row that a thread keeps between sweeps
_BLOCKS_TO_FILL_A_GPU = 512
_THREADS_TO_FILL_A_GPU = 2**18
_FEWEST_ACROSS = 8
_DEPTH_ACROSS = 8


class Tiling(NamedTuple):
    nest: Nest
    """In which `per_row` is said of the whole of `span`."""
    rows: list[Loop]
    span: list[Loop]
    """The loops along a row. The last one counts elements, in whole packs."""
    width: int
    vectors: frozenset[int]
    """The operands whose packs are aligned runs of memory."""
    depth: int
    group: int
    parts: int
    """The groups that share one row."""
    loops: bool
    """A group needs several tiles for its part, so it cannot hold the row in registers."""

    is_across: bool = False
    """Neighbouring groups have neighbouring rows, and not parts of one."""

    @property
    def threads(self) -> int:
        return self.group if self.group > _WARP else _BLOCK

    @property
    def is_split(self) -> bool:
        """Partial folds then pass through scratch, from one launch to the next."""
        return self.nest.has_rows and self.parts > 1


def tile(nest: Nest, geometry: Geometry, alignments: Sequence[int]) -> Tiling:
    """`alignments` has an entry for each of the node's inputs and outputs."""
    once = [Loop(1, (0,) * len(nest.operands))]
    rows, span, count = geometry.parallel, geometry.row or once, geometry.row_count
    length = geometry.row_length
    if not nest.has_rows:
        rows, span, count, length = [], rows or once, 1, count
        operands = (
            each._replace(per_row=not any(loop.strides[at] for loop in span))
            for at, each in enumerate(nest.operands)
        )
        nest = nest._replace(operands=tuple(operands))

    moving = sum(not nest.operands[each].per_row for each in nest.reads())
    if _lies_across(geometry, rows, span):
        depth = _within_registers(_DEPTH_ACROSS, moving)
        # Each part reads what all the parts of its row have left.
        parts = min(_THREADS_TO_FILL_A_GPU // count, math.isqrt(length // depth))
        parts = 1 if nest.scans else max(parts, 1)
        return Tiling(nest, rows, span, 1, frozenset(), depth, 1, parts, True, is_across=True)
    width, vectors = _vectors(nest, [*rows, *span], geometry.starts, alignments)
    depth = (
        1 if nest.scans else _within_registers(_best_depth(nest, length // width, width), moving)
    )
    threads = ceil_div(length // width, depth)
    if not nest.has_rows:
        tiles = ceil_div(threads, _BLOCK)
        return Tiling(nest, rows, span, width, vectors, depth, _BLOCK, tiles, False)
    group = min(1 << (threads - 1).bit_length(), _LARGEST_GROUP)
    tiles = ceil_div(threads, group)
    parts = 1 if nest.scans else min(tiles, max(_BLOCKS_TO_FILL_A_GPU // count, 1))
    return Tiling(nest, rows, span, width, vectors, depth, group, parts, tiles > 1 or nest.scans)


def _lies_across(geometry: Geometry, rows: list[Loop], span: list[Loop]) -> bool:
    if not rows or rows[-1].extent < _FEWEST_ACROSS:
        return False
    across, along = (abs(loops[-1].strides[geometry.leading]) for loops in (rows, span))
    return 0 < across < along


def _within_registers(depth: int, moving: int) -> int:
    while depth > 1 and depth * moving > _PACKS_IN_FLIGHT:
        depth //= 2
    return depth


def _best_depth(nest: Nest, packs: int, width: int) -> int:
    """As measured on an H200. Threads that wait at barriers need more loads in flight, and a row
    that outgrows the largest group is read again for each sweep."""
    if not nest.has_rows:
        return 2
    return 8 if packs > 4 * _LARGEST_GROUP and 8 * width <= _MOST_ELEMENTS else 4


def _vectors(
    nest: Nest, loops: list[Loop], starts: Sequence[int], alignments: Sequence[int]
) -> tuple[int, frozenset[int]]:
    *outer, inner = loops
    tables = {each.operand for each in nest.statements if isinstance(each, Lookup)}
    tables |= {each.operand for each in nest.stores if each.offset is not None}
    sizes = {
        at: as_dtype(each.dtype).itemsize
        for at, each in enumerate(nest.operands)
        if inner.strides[at] == 1 and at not in tables and each.tensor != INDEX
    }
    width = VECTOR_BYTES // max(sizes.values(), default=VECTOR_BYTES)
    vectors = frozenset(
        at
        for at, size in sizes.items()
        if alignments[nest.operands[at].tensor] % (width * size) == 0
        and all(each % width == 0 for each in (starts[at], *(x.strides[at] for x in outer)))
    )
    return (width, vectors) if vectors and inner.extent % width == 0 else (1, frozenset())
