"""Nodes that run in one loop nest, and the rules for which may join.

A group grows backwards from its last node. Each axis of each value runs along one of the group's
loops, which the ops' own axis rules say. The last loops may form a row, which reductions fold.
A group with no row may be the epilogue of a kernel, which feeds it that kernel's results in order.
Programs hold no groups, but the regions that are made of them.
"""

import functools
import itertools
from typing import Any, NamedTuple, TypeAlias

from opyard._core.lengths import are_equal
from opyard_service.ir.program import Node, Program
from opyard_service.ir.rules import Gather, Map, Reduce
from opyard_service.ir.value import Value
from opyard_service.registry.op import Call

Loops: TypeAlias = tuple[int | None, ...]
"""For each axis of a value, its loop. An axis of length 1 has none."""

MAX_MEMBERS = 64
MAX_VALUES = 96
_UNREAD = frozenset[Loops | None]()


class Member(NamedTuple):
    node: Node
    loops: Loops
    input_loops: list[Loops]


class Group:
    def __init__(self, last: Node) -> None:
        shape = last.outputs[0].spec.shape
        self.extents = [length for length in shape if length != 1]
        self.tick = last.tick
        self.row_start: int | None = None
        """The first loop of the row, once there is a reduction."""
        self.members: list[Member] = []
        """From last to first."""
        self.outputs: list[Value] = []
        self.head: Node | None = None
        """The node whose epilogue it is."""
        # How members read each value. None is as a table, which must be in memory.
        self._reads: dict[Value, frozenset[Loops | None]] = {}
        self._add(last, in_order(last.outputs[0]), stored=True)

    @classmethod
    def of(cls, region: Program) -> "Group":
        """The one that a region was made of."""
        *earlier, last = region.nodes
        group = cls(last)
        for node in reversed(earlier):
            is_absorbed = group.absorb(node, stored=node.outputs[0] in region.outputs)
            assert is_absorbed, "a region with one loop nest comes from a group"
        return group

    def region(self) -> Program:
        """The result of its head, if it has one, is the first input."""
        inputs = dict.fromkeys([*(self.head.outputs if self.head else ()), *self._reads])
        return Program(list(inputs), [each.node for each in reversed(self.members)], self.outputs)

    def follow(self, node: Node) -> bool:
        """Become the epilogue of the producer of an input, if each element is read just once."""
        (result,) = node.outputs
        is_whole = _agree([length for length in result.spec.shape if length != 1], self.extents)
        is_free = self.head is None and self.row_start is None
        if is_free and is_whole and self._reads[result] == {in_order(result)}:
            self.head = node
        return self.head is node

    def absorb(self, node: Node, *, stored: bool) -> bool:
        """Add the producer of an input, if it fits. `stored` says that others read it too."""
        if self.head and (
            node.outputs[0] in self.head.inputs or isinstance(node.call.loop, Reduce)
        ):
            return False
        ways = self._reads[node.outputs[0]]
        if len(ways) > 1 or len(self.members) >= MAX_MEMBERS or len(self._reads) >= MAX_VALUES:
            return False
        (loops,) = ways
        if loops is None or not self._fits(node.call, set(loops) - {None}, stored):
            return False
        del self._reads[node.outputs[0]]
        self._add(node, loops, stored=stored)
        return True

    def _fits(self, call: Call, spanned: set[int | None], stored: bool) -> bool:
        rule, count = call.loop, len(self.extents)
        if rule is None:
            return not stored and _only_relabels(call)
        if isinstance(rule, Reduce):
            start = len(spanned)
            if spanned != set(range(start)) or self.row_start not in (None, start):
                return False
            begins_the_row = self.row_start is None and start == count
            return begins_the_row or _agree(self.extents[start:], _row(call, rule))
        if len(spanned) == count:
            return True
        if stored:
            return self.row_start is not None and spanned == set(range(self.row_start))
        # What is broadcast is computed again for each element, unless the inner loop skips it.
        return not (isinstance(rule, Map) and rule.costly) or count - 1 not in spanned

    def _add(self, node: Node, loops: Loops, *, stored: bool) -> None:
        call, rule = node.call, node.call.loop
        row = range(0)
        if isinstance(rule, Reduce):
            self.row_start = len(set(loops) - {None})
            self.extents[self.row_start :] = _row(call, rule)
            row = range(self.row_start, len(self.extents))
        assert call.axes is not None, "an op with scalar code needs an axis rule"
        input_loops = []
        for index, (value, mappings) in enumerate(zip(node.reads, call.axes.inputs, strict=True)):
            ways = _ways(tuple([n == 1 for n in value.spec.shape]), tuple(mappings), loops, row)
            is_table = isinstance(rule, Gather) and index == 0
            self._reads[value] = _with(self._reads.get(value, _UNREAD), None if is_table else ways)
            input_loops.append(ways)
        self.members.append(Member(node, loops, input_loops))
        if stored:
            self.outputs.append(node.outputs[0])


# Every plan keeps its groups, and these let all of them share a few small objects.
@functools.lru_cache(maxsize=1024)
def _ways(units: tuple[bool, ...], mappings: tuple[Any, ...], loops: Loops, row: range) -> Loops:
    """`units` says which axes have a length of 1."""
    folded = iter(row)
    return tuple(
        None if is_unit else loops[mapping] if type(mapping) is int else next(folded, None)
        for is_unit, mapping in zip(units, mappings, strict=True)
    )


@functools.lru_cache(maxsize=1024)
def _with(ways: frozenset[Loops | None], another: Loops | None) -> frozenset[Loops | None]:
    return ways | {another}


def in_order(value: Value) -> Loops:
    counter = itertools.count()
    return tuple(None if length == 1 else next(counter) for length in value.spec.shape)


def _row(call: Call, rule: Reduce) -> list[int]:
    x = call[0]
    return [length for length in x.shape[x.ndim - rule.count :] if length != 1]


def _only_relabels(call: Call) -> bool:
    """Whether a view keeps every axis whole, as a transpose does and a slice does not."""
    if call.op.view is None or call.axes is None:
        return False
    pairs = zip(call[0].shape, call.axes.inputs[0], strict=True)
    return all(
        n == 1 or (type(mapping) is int and _agree([call.out.shape[mapping]], [n]))
        for n, mapping in pairs
    )


def _agree(ours: list[int], theirs: list[int]) -> bool:
    """Lengths that only happen to be equal do not, or the plan would serve no other call."""
    return len(ours) == len(theirs) and all(map(are_equal, ours, theirs))
