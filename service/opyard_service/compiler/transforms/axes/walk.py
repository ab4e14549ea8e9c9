"""Follow a batch's rows through a program, and through the regions of its loops and branches."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence

from opyard_service.compiler.transforms.axes.passages import (
    ADDEND,
    Batch,
    Cut,
    Part,
    Parts,
    Passage,
    Share,
)
from opyard_service.ir.program import Node, Program
from opyard_service.ir.value import Value
from opyard_service.ops.control import while_loop
from opyard_service.ops.lengths import replanned

_MOST_WALKED = 200_000
"""A region is walked again whenever the rows reach more of its state, and so are those in it."""


class Blocked(Exception):
    """The rows do not pass through a node. With no `why`, it mixes them."""

    def __init__(self, node: Node, given: Parts, why: str | None = None) -> None:
        self.node, self.given, self.why = node, given, why
        self.holders: list[Node] = []
        """The loops and branches that it is in, from the innermost."""


class Walk:
    """Goes forwards from some values' parts, and then backwards from the parts that are wanted."""

    def __init__(self, batch: Batch, given: Mapping[Value, Part]) -> None:
        self.batch = batch
        self.parts = dict(given)
        """Of each value that the pieces compute. One that they all compute alike, as the count of a
        loop's steps, has None."""
        self.passages: dict[Node, list[Passage]] = {}
        self.wanted: defaultdict[Value, dict[Part, None]] = defaultdict(dict)
        """The parts of each value that are read."""

    @classmethod
    def of(cls, batch: Batch, program: Program, inputs: Parts, outputs: Parts = ()) -> "Walk":
        """Given these parts of its inputs, for these parts of its outputs."""
        walk = cls(batch, {v: part for v, part in zip(program.inputs, inputs, strict=True) if part})
        for node in program.nodes:
            walk.add(node)
        walk.add_sources(program.nodes, zip(program.outputs, outputs, strict=False))
        return walk

    def parts_of(self, values: Iterable[Value | None]) -> Parts:
        return tuple(self.parts.get(value) if value else None for value in values)

    def add(self, node: Node) -> None:
        if not self.parts.keys().isdisjoint(node.inputs):
            passage = through(self.batch, node, self.parts_of(node.inputs))
            self.passages[node] = [passage]
            self.parts.update(zip(node.outputs, passage.outputs, strict=True))

    def add_sources(self, nodes: Sequence[Node], wanted: Iterable[tuple[Value, Part]] = ()) -> None:
        """Add the nodes that make values which run beside the rows. So a broadcast or a random mask
        is made in pieces too, and never whole."""
        self._want(wanted)
        for node in reversed(nodes):
            if node not in self.passages:
                parts = dict.fromkeys(x for v in node.outputs for x in self.wanted.get(v, ()))
                ways = [self._backwards(node, part) for part in parts]
                self.passages[node] = list(filter(None, ways))
                if not all(ways):
                    self._want((value, None) for value in node.inputs)
            for passage in self.passages[node]:
                self._want(zip(node.inputs, passage.inputs, strict=True))

    def _backwards(self, node: Node, part: Part) -> Passage | None:
        return self.batch.backwards(node.call, part) if isinstance(part, Cut) else None

    def _want(self, parts: Iterable[tuple[Value | None, Part]]) -> None:
        for value, part in parts:
            if value:
                self.wanted[value][part] = None


def through(batch: Batch, node: Node, given: Parts) -> Passage:
    """The passage that takes these parts of the node's inputs."""
    call = node.call
    if (key := (call, node.on_host, given)) not in batch.passages:
        if call.op.region_rule and any(given):
            batch.passages[key] = _through_regions(batch, node, given)
        elif (passage := batch.forwards(call, given)) is None:
            raise Blocked(node, given, None if call.axes else "has no axis rule")
        elif objection := batch.objection(node, given, passage):
            raise Blocked(node, given, objection)
        else:
            batch.passages[key] = passage
    return batch.passages[key]


def in_regions(node: Node, passage: Passage) -> Iterator[tuple[str, Program, Passage]]:
    """Each region, with the parts of its own inputs and outputs. A branch's flag is not one of
    those inputs, and a loop's condition gives only a flag."""
    for name, region in node.regions.items():
        inputs = passage.inputs[len(passage.inputs) - len(region.inputs) :]
        yield name, region, Passage(inputs, (None,) if name == "condition" else passage.outputs)


def _through_regions(batch: Batch, node: Node, given: Parts) -> Passage:
    """Its regions are walked until the parts of their inputs and outputs have settled. Every piece
    must take the same steps, so no flag may depend on the rows."""
    is_loop, count = node.call.op is while_loop, len(node.call.outputs)
    if given[0] and not is_loop:
        raise Blocked(node, given, "has a flag that depends on the batch's rows")

    def joined(*alternatives: Parts) -> Parts:
        found = [{*parts} - {None} for parts in zip(*alternatives, strict=True)]
        if any(len(x) > 1 or any(type(y) is Share and y != ADDEND for y in x) for x in found):
            raise Blocked(node, given)
        return tuple(next(iter(parts), None) for parts in found)

    passage = Passage(given, given[:count] if is_loop else (None,) * count)
    while True:
        outputs, wanted = passage.outputs, [set[Part]() for _ in given]
        for name, region, own in in_regions(node, passage):
            walk = _walked(batch, node, name, region, own)
            if name != "condition":
                outputs = joined(outputs, walk.parts_of(region.outputs))
            for parts, value in zip(wanted[::-1], region.inputs[::-1], strict=False):
                parts.update(walk.wanted[value])
        # An operand that is only read beside the rows is cut once, outside.
        beside = (x.pop() if len(x) == 1 and ADDEND not in x else None for x in wanted)
        inputs = tuple(old or new for old, new in zip(passage.inputs, beside, strict=True))
        if is_loop:
            outputs = joined(outputs, inputs[:count])
            inputs = outputs + inputs[count:]
        if passage == (passage := Passage(inputs, outputs)):
            return passage


def _walked(batch: Batch, node: Node, name: str, region: Program, own: Passage) -> Walk:
    by_rows = Blocked(node, (), "has a condition that depends on the batch's rows")
    batch.walked += len(region.inputs) + len(region.nodes)
    if batch.walked > _MOST_WALKED:
        raise Blocked(node, (), "has regions that are too large to follow the rows through")
    try:
        walk = Walk.of(batch, region, *own)
    except Blocked as blocked:
        if blocked.node.call.op is replanned:
            raise Blocked(node, (), "has shapes that depend on its own data") from None
        blocked.holders.append(node)
        raise by_rows if name == "condition" else blocked from None
    if name == "condition" and any(walk.parts_of(region.outputs)):
        raise by_rows
    return walk
