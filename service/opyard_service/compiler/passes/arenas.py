"""Laying out temporaries in one allocation, so that those in use at once never overlap."""

import bisect
import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from opyard._core.lengths import hint, most, structure
from opyard_service.codegen.geometry import round_up

ALIGNMENT = 64


@dataclass(eq=False)
class Block:
    """Memory that is in use from one step through another."""

    nbytes: int
    first: int
    last: int
    on_host: bool
    slot: int | None = None
    """None until it is packed into an arena."""
    offset: int = 0


def pack(blocks: Sequence[Block]) -> int:
    """Set each block's offset, and give the arena's size."""
    for block in blocks:
        block.nbytes = round_up(block.nbytes, ALIGNMENT)
    known = _best_fit([each for each in blocks if type(each.nbytes) is int and each.nbytes])
    return _in_lanes([each for each in blocks if type(each.nbytes) is not int], known)


def _events(blocks: Sequence[Block]) -> Iterator[tuple[list[Block], list[Block]]]:
    """In the order of the steps, the blocks that begin, the largest first, and those that end."""
    born: defaultdict[int, list[Block]] = defaultdict(list)
    dying: defaultdict[int, list[Block]] = defaultdict(list)
    for block in blocks:
        born[block.first].append(block)
        dying[block.last].append(block)
    for at in sorted(born.keys() | dying.keys()):
        yield sorted(born[at], key=lambda each: -hint(each.nbytes)), dying[at]


def _best_fit(blocks: Sequence[Block]) -> int:
    arena = _Arena()
    for born, dying in _events(blocks):
        for block in born:
            block.offset = arena.take(block.nbytes)
        for block in dying:
            arena.release(block.offset, block.offset + block.nbytes)
    return arena.size


def _in_lanes(blocks: Sequence[Block], start: int) -> int:
    """For symbolic sizes, where a gap that fits one call would not fit the next. Blocks take turns
    in a lane, which is as large as the largest of them."""
    sizes: list[dict[object, int]] = []  # of each lane's blocks
    widths: list[int] = []  # by the hints
    free: list[tuple[int, int]] = []  # (width, lane), in order
    lanes: dict[Block, int] = {}
    for born, dying in _events(blocks):
        for block in born:
            if free:
                at = min(bisect.bisect(free, (hint(block.nbytes), -1)), len(free) - 1)
                lane = free.pop(at)[1]
            else:
                lane = len(sizes)
                sizes.append({})
                widths.append(0)
            sizes[lane][structure(block.nbytes)] = block.nbytes
            lanes[block], widths[lane] = lane, max(widths[lane], hint(block.nbytes))
        for block in dying:
            bisect.insort(free, (widths[lanes[block]], lanes[block]))
    offsets = list(itertools.accumulate((most(*x.values()) for x in sizes), initial=start))
    for block, lane in lanes.items():
        block.offset = offsets[lane]
    return offsets[-1]


class _Arena:
    """Memory that grows on demand. Its gaps never touch, and are found by either end or by size."""

    def __init__(self) -> None:
        self.size = 0
        self._end_of: dict[int, int] = {}
        self._start_of: dict[int, int] = {}
        self._by_size: list[tuple[int, int]] = []  # (bytes, start), in order

    def take(self, nbytes: int) -> int:
        at = bisect.bisect(self._by_size, (nbytes, -1))
        # With no gap large enough, the arena grows, from its last gap if that ends it.
        is_full = at == len(self._by_size)
        start = self._start_of.get(self.size, self.size) if is_full else self._by_size[at][1]
        self.release(start + nbytes, self._close(start))
        self.size = max(self.size, start + nbytes)
        return start

    def release(self, start: int, end: int) -> None:
        if start >= end:
            return
        if start in self._start_of:
            self._close(start := self._start_of[start])
        end = self._close(end)
        self._end_of[start], self._start_of[end] = end, start
        bisect.insort(self._by_size, (end - start, start))

    def _close(self, start: int) -> int:
        """Remove any gap that starts here, and give its end."""
        end = self._end_of.pop(start, start)
        if end > start:
            del self._start_of[end]
            del self._by_size[bisect.bisect_left(self._by_size, (end - start, start))]
        return end
