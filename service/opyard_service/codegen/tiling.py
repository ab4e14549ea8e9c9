"""How a GPU's threads share a nest.

A group of threads works on a row. Each thread moves `width` neighbours at once, as a pack, and has
`depth` packs in flight. A nest with no reduction is one long row.
"""

from collections.abc import Sequence
from typing import NamedTuple

from opyard._core.dtypes import as_dtype
from opyard_service.codegen.geometry import Loop, ceil_div
from opyard_service.codegen.nest import Geometry, Load, Lookup, Nest
from opyard_service.registry.launch import VECTOR_BYTES

_WARP = 32
_BLOCK = 128  # threads, unless one group needs a block of its own
_LARGEST_GROUP = 512
_PACKS_IN_FLIGHT = 16  # for a thread, over all inputs; more would spill from its registers
_MOST_ELEMENTS = 32  # of a row that a thread keeps between sweeps
_BLOCKS_TO_FILL_A_GPU = 512


class Tiling(NamedTuple):
    nest: Nest
    """In which "uniform" is said of the whole of `span`."""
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

    @property
    def threads(self) -> int:
        return self.group if self.group > _WARP else _BLOCK

    @property
    def is_split(self) -> bool:
        """Partial folds then pass through scratch, from one launch to the next."""
        return self.nest.reduces and self.parts > 1


def tile(nest: Nest, geometry: Geometry, alignments: Sequence[int]) -> Tiling:
    """`alignments` has an entry for each of the node's inputs and outputs."""
    rows, span, count = geometry.rows, [*geometry.lines, geometry.inner], geometry.row_count
    length = geometry.row_length
    if not nest.reduces:
        rows, span, count, length = [], [*rows, *span], 1, count * length
        operands = (
            each._replace(access="strided") if any(loop.strides[at] for loop in span) else each
            for at, each in enumerate(nest.operands)
        )
        nest = nest._replace(operands=tuple(operands))

    width, vectors = _vectors(nest, [*rows, *span], alignments)
    loads = (each for each in nest.statements if isinstance(each, Load | Lookup))
    moving = sum(nest.operands[each.operand].access != "uniform" for each in loads)
    depth = _best_depth(nest, length // width, width)
    while depth > 1 and depth * moving > _PACKS_IN_FLIGHT:
        depth //= 2
    threads = ceil_div(length // width, depth)
    group = min(1 << (threads - 1).bit_length(), _LARGEST_GROUP) if nest.reduces else _BLOCK
    tiles = ceil_div(threads, group)
    parts = min(tiles, max(_BLOCKS_TO_FILL_A_GPU // count, 1)) if nest.reduces else tiles
    loops = nest.reduces and tiles > 1
    return Tiling(nest, rows, span, width, vectors, depth, group, parts, loops)


def _best_depth(nest: Nest, packs: int, width: int) -> int:
    """As measured on an H200. Threads that wait at barriers need more loads in flight, and a row
    that outgrows the largest group is read again for each sweep."""
    if not nest.reduces:
        return 2
    return 8 if packs > 4 * _LARGEST_GROUP and 8 * width <= _MOST_ELEMENTS else 4


def _vectors(
    nest: Nest, loops: list[Loop], alignments: Sequence[int]
) -> tuple[int, frozenset[int]]:
    *outer, inner = loops
    tables = {each.operand for each in nest.statements if isinstance(each, Lookup)}
    sizes = {
        at: as_dtype(each.dtype).itemsize
        for at, each in enumerate(nest.operands)
        if inner.strides[at] == 1 and at not in tables
    }
    width = VECTOR_BYTES // max(sizes.values(), default=VECTOR_BYTES)
    vectors = frozenset(
        at
        for at, size in sizes.items()
        if alignments[nest.operands[at].tensor] % (width * size) == 0
        and all(loop.strides[at] % width == 0 for loop in outer)
    )
    return (width, vectors) if vectors and inner.extent % width == 0 else (1, frozenset())
