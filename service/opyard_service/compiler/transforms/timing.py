"""Give each value its time shape, and refuse a node whose inputs cannot be made to agree in it.

A value that has a `Cut` is produced once for each micro-batch, and any other once for the call.
`unpack` and `repeat` turn once into many times, but only for a value that is there before the first
micro-batch. What comes from `acc` is not: it is late.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from opyard._core.dtypes import kind_of
from opyard._core.errors import Rejected
from opyard_service.compiler.transforms.cuts import Cut, Cutter, Passage
from opyard_service.ir.program import Node, Program
from opyard_service.ir.value import Value


class Timing(NamedTuple):
    body: Sequence[tuple[Node, Passage]]
    """What runs for each micro-batch, in order."""
    cuts: Mapping[Value, Cut]
    """Of the values that are computed from the batch's rows."""


def timing_of(program: Program, batch: Sequence[Value], cutter: Cutter) -> Timing:
    walk = _Walk(batch, cutter)
    for node in program.nodes:
        walk.add(node)
    return Timing(list(_with_sources(program.nodes, walk.passages, cutter))[::-1], walk.cuts)


class _Walk:
    def __init__(self, batch: Sequence[Value], cutter: Cutter) -> None:
        self._cutter = cutter
        self.cuts = dict.fromkeys(batch, Cut(0))
        self.passages: dict[Node, Passage] = {}
        self._late: dict[Value, Node] = {}
        """With the node that makes each."""
        self._partials: set[Value] = set()
        """The late values that are sums of one part from each micro-batch."""
        self._labels = {x for x in batch if x is not batch[0] or kind_of(x.spec.dtype) in "biu"}
        """Labels, masks and what comes from them alone: values that are cheap to hold whole."""

    def add(self, node: Node) -> None:
        given = {at: self.cuts[v] for at, v in enumerate(node.inputs) if v and v in self.cuts}
        late = [value for value in node.reads if value in self._late]
        if given:
            self._make_early(late)
            self._add_with_rows(node, given)
        elif late:
            partials = [at for at, value in enumerate(node.inputs) if value in self._partials]
            in_time = self._partials.issuperset(late)
            self._add_late(node, self._cutter.of_partials(node.call, partials) if in_time else None)

    def _add_late(self, node: Node, passage: Passage | None) -> None:
        self._late.update(dict.fromkeys(node.outputs, node))
        if passage:
            self.passages[node] = passage
            # A sum's total is finished by itself, since its parts may cancel and swamp another's.
            if passage.combined_by == "add" and node.call.op.key != "sum":
                self._partials.update(node.outputs)

    def _add_with_rows(self, node: Node, given: Mapping[int, Cut]) -> None:
        passage = self._cutter.forwards(node.call, given)
        if passage is None:
            raise _refusal(node, "mixes the batch's rows" if node.call.axes else "has no axis rule")
        if passage.output is None:
            self._add_late(node, passage)
            return
        self.passages[node] = passage
        self.cuts.update(dict.fromkeys(node.outputs, passage.output))
        grows = all(value.spec.size < node.call.out.size for value in node.reads)
        if self._reads_only_labels(node) and not grows:
            self._labels.update(node.outputs)

    def _make_early(self, values: list[Value]) -> None:
        """Rows may depend on a count such as `mask.sum()`, which is then taken of the whole batch
        beforehand. That is how the gradient of a masked mean gets its scale."""
        while values:
            if (node := self._late.pop(values.pop(), None)) is None:
                continue
            if self.cuts.keys().isdisjoint(node.reads):
                values += node.reads
            elif node.call.out.size != 1 or not self._reads_only_labels(node):
                raise _refusal(node, "mixes the batch's rows, and rows then depend on its result")

    def _reads_only_labels(self, node: Node) -> bool:
        return all(value in self._labels or value.spec.size == 1 for value in node.reads)


def _with_sources(
    nodes: Sequence[Node], passages: Mapping[Node, Passage], cutter: Cutter
) -> Iterator[tuple[Node, Passage]]:
    """From last to first, the nodes that read rows, and those that make values which run beside
    the rows. So a broadcast or a random mask is made in pieces too, and never whole."""
    wanted: defaultdict[Value, dict[Cut, None]] = defaultdict(dict)
    for node in reversed(nodes):
        if node in passages:
            ways: list[Passage | None] = [passages[node]]
        else:
            cuts = dict.fromkeys(cut for value in node.outputs for cut in wanted.get(value, ()))
            ways = [cutter.backwards(node.call, cut) for cut in cuts]
        for way in filter(None, ways):
            yield node, way
            for at, cut in way.inputs.items():
                if value := node.inputs[at]:
                    wanted[value][cut] = None


def _refusal(node: Node, why: str) -> Rejected:
    where = f" in {node.label!r}" if node.label else ""
    return Rejected(
        f"The batch cannot be cut into micro-batches, because {node.call}{where} {why}.",
        node=node.origin or "",
    )
