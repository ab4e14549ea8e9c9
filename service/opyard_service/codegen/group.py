"""Nodes that run in one loop nest, and the rules for which may join.

A group grows backwards from its last node. Each axis of each value runs along one of the group's
loops, which the ops' own axis rules say. Some loops may form a row, for reductions and scans.
A group with no row may be the epilogue of a kernel, which feeds it that kernel's results in order.
Programs hold no groups, but the regions that are made of them.
"""

import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

from opyard._core.lengths import are_equal
from opyard._core.spec import Shape
from opyard_service.ir.program import Node, Program
from opyard_service.ir.rules import MIXED, AxisMapping, Gather, Map, Reduce, Scan, Update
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
        rule = last.call.loop
        shape = rule.part.shape if isinstance(rule, Update) else last.outputs[0].spec.shape
        self.extents = [length for length in shape if length != 1]
        self.tick = last.tick
        self.row: tuple[int, ...] | None = None
        """Its loops, once there is a reduction or a scan."""
        self._order: list[int] = []
        """The loops of that op's input. Another's must be alike, or one would be read slowly."""
        self.members: list[Member] = []
        """From last to first."""
        self.outputs: list[Value] = []
        self.head: Node | None = None
        """The node whose epilogue it is."""
        # How members read each value. None is as a table, which must be in memory.
        self._reads: dict[Value, frozenset[Loops | None]] = {}
        self._add(last, _in_order(shape), stored=True)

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
        nodes = dict.fromkeys(each.node for each in reversed(self.members))
        return Program(list(inputs), list(nodes), self.outputs)

    def follow(self, node: Node) -> bool:
        """Become the epilogue of the producer of an input, if each element is read just once."""
        (result,) = node.outputs
        is_whole = _agree([length for length in result.spec.shape if length != 1], self.extents)
        is_free = self.head is None and self.row is None and not self._has(Update)
        if is_free and is_whole and self._reads[result] == {in_order(result)}:
            self.head = node
        return self.head is node

    def absorb(self, node: Node, *, stored: bool) -> bool:
        """Add the producer of an input, if it fits. `stored` says that others read it too."""
        if self.head and (
            node.outputs[0] in self.head.inputs or isinstance(node.call.loop, Reduce | Scan)
        ):
            return False
        ways = self._reads[node.outputs[0]]
        if None in ways or (len(ways) > 1 and not is_generated(node.call)):
            return False
        if len(self.members) >= MAX_MEMBERS or len(self._reads) >= MAX_VALUES:
            return False
        every = sorted((each for each in ways if each is not None), key=str)
        if not all(self._fits(node.call, loops, stored) for loops in every):
            return False
        del self._reads[node.outputs[0]]
        for loops in every:
            self._add(node, loops, stored=stored)
        return True

    def _has(self, kind: type) -> bool:
        return any(isinstance(each.node.call.loop, kind) for each in self.members)

    def _fits(self, call: Call, loops: Loops, stored: bool) -> bool:
        rule, count = call.loop, len(self.extents)
        others = tuple(at for at in range(count) if at not in loops)
        if rule is None:
            return not stored and _only_relabels(call)
        if isinstance(rule, Update):
            return False
        if isinstance(rule, Reduce):
            if self.row is None and not others:
                return True
            lengths = [self.extents[at] for at in others]
            return _agree(lengths, _reduced(call, rule)) and self._takes(others, call, loops)
        # A scan takes one element at a time, so a costly op beside it would lose its vectors.
        if isinstance(rule, Scan):
            is_cheap = not any(_is_costly(each.node.call) for each in self.members)
            return is_cheap and not others and self._takes((loops[rule.axis],), call, loops)
        if not others:
            return not (_is_costly(call) and self._has(Scan))
        if stored:
            return others == self.row
        # What is broadcast is computed again for each element, unless the inner loop skips it.
        return (
            not _is_costly(call) or others == self.row or (self._order or [count - 1])[-1] in others
        )

    def _takes(self, row: tuple[Any, ...], call: Call, loops: Loops) -> bool:
        order = [at for at in _ways_of(call, loops, row)[0] if at is not None]
        if self.row is None:
            return order == sorted(order)
        return (row, order) == (self.row, self._order)

    def _add(self, node: Node, loops: Loops, *, stored: bool) -> None:
        call, rule, begins_the_row = node.call, node.call.loop, self.row is None
        if begins_the_row and isinstance(rule, Reduce):
            if all(at in loops for at in range(len(self.extents))):
                self.extents += _reduced(call, rule)
            self.row = tuple(at for at in range(len(self.extents)) if at not in loops)
        elif isinstance(rule, Scan):
            self.row = tuple(at for at in loops[rule.axis : rule.axis + 1] if at is not None)
        input_loops = _ways_of(call, loops, self.row or ())
        if begins_the_row and self.row is not None:
            self._order = [at for at in input_loops[0] if at is not None]
        for index, (value, ways) in enumerate(zip(node.reads, input_loops, strict=True)):
            is_table = isinstance(rule, Gather | Update) and index == 0
            self._reads[value] = _with(self._reads.get(value, _UNREAD), None if is_table else ways)
        self.members.append(Member(node, loops, input_loops))
        if stored:
            self.outputs.append(node.outputs[0])


# Every plan keeps its groups, and these let all of them share a few small objects.
@functools.lru_cache(maxsize=1024)
def _ways(
    units: tuple[bool, ...], mappings: tuple[Any, ...], loops: Loops, row: tuple[int, ...]
) -> Loops:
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
    return _in_order(value.spec.shape)


def _in_order(shape: Shape) -> Loops:
    counter = itertools.count()
    return tuple(None if length == 1 else next(counter) for length in shape)


def _reduced(call: Call, rule: Reduce) -> list[int]:
    return [call[0].shape[axis] for axis in rule.axes if call[0].shape[axis] != 1]


def _mappings(call: Call) -> Sequence[Sequence[AxisMapping]]:
    """To the axes that the op's loops run over."""
    if isinstance(rule := call.loop, Scan):
        return [range(call.out.ndim)]
    if isinstance(rule, Update):
        x, *others = call.given
        return [[MIXED] * x.ndim, *(range(rule.part.ndim - y.ndim, rule.part.ndim) for y in others)]
    assert call.axes is not None, "an op with scalar code needs an axis rule"
    return call.axes.inputs


def _ways_of(call: Call, loops: Loops, row: tuple[int, ...]) -> list[Loops]:
    """Of each input, given those of the result."""
    row = row if isinstance(call.loop, Reduce) else ()
    return [
        _ways(tuple([n == 1 for n in spec.shape]), tuple(mappings), loops, row)
        for spec, mappings in zip(call.given, _mappings(call), strict=True)
    ]


def is_generated(call: Call) -> bool:
    """It is made from a loop's index, which is cheaper to do for each reader than to load."""
    return isinstance(call.loop, Map) and call.loop.counts


def _is_costly(call: Call) -> bool:
    return isinstance(call.loop, Map) and call.loop.costly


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
