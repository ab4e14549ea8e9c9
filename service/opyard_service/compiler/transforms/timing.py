"""Give each value its time shape, and refuse a node whose inputs cannot be made to agree in it.

A value that has a part is produced once for each micro-batch, and any other once for the call.
`unpack` and `repeat` turn once into many times, but only for a value that is there before the first
micro-batch. What comes from `acc` is not: it is late.
"""

from collections.abc import Sequence

from opyard._core.dtypes import kind_of
from opyard._core.lengths import hint, same
from opyard_service.compiler.transforms.axes.passages import ADDEND, Batch, Cut, Passage, Share
from opyard_service.compiler.transforms.axes.walk import Blocked, Walk
from opyard_service.ir.program import Node
from opyard_service.ir.value import Value


class Timing(Walk):
    """A walk in which the pieces' shares of a value are combined after the last piece."""

    def __init__(self, batch: Batch, inputs: Sequence[Value]) -> None:
        super().__init__(batch, dict.fromkeys(inputs, Cut(0)))
        self.totals: dict[Value, Share] = {}
        """The values that `acc` makes."""
        self._late: dict[Value, Node] = {}
        """With the node that makes each."""
        self._sums: set[Value] = set()
        """The late values that are sums of one addend from each micro-batch."""
        self._labels = {x for x in inputs if x is not inputs[0] or kind_of(x.spec.dtype) in "biu"}
        """Labels, masks and what comes from them alone: values that are cheap to hold whole."""

    def add(self, node: Node) -> None:
        late = [value for value in node.reads if value in self._late]
        if late and not self._has_rows(node):
            self._add_late(node, late)
            return
        self._make_early(late)
        super().add(node)
        grows = all(hint(value.spec.size) < _most_made(node) for value in node.reads)
        for value, part in zip(node.outputs, self.parts_of(node.outputs), strict=True):
            if isinstance(part, Share):
                del self.parts[value]
                self._late[value], self.totals[value] = node, part
                # A sum's total is finished by itself: its parts may cancel and swamp another's.
                if part == ADDEND and node.call.op.key != "sum":
                    self._sums.add(value)
            elif part and self._reads_only_labels(node) and not grows:
                self._labels.add(value)

    def _add_late(self, node: Node, late: Sequence[Value]) -> None:
        """Addends are added within each piece. So a weight that is used many times, as in a
        recurrent network, has one total and not one for each use."""
        call = node.call
        self._late.update(dict.fromkeys(node.outputs, node))
        adds = call.op.key == "add" and same(call[0].shape, call[1].shape)
        if self._sums.issuperset(late) and (adds or call.op.view):
            self.passages[node] = [Passage((ADDEND,) * len(call.inputs), (ADDEND,))]
            self._sums.update(node.outputs)
            if sum(value in self._sums for value in node.inputs) > 1:
                self.totals[node.outputs[0]] = ADDEND  # any other is computed again from a total

    def _make_early(self, values: list[Value]) -> None:
        """Rows may depend on a count such as `mask.sum()`, which is then taken of the whole batch
        beforehand. That is how the gradient of a masked mean gets its scale."""
        while values:
            if (node := self._late.pop(values.pop(), None)) is None:
                continue
            if not self._has_rows(node):
                values += node.reads
            elif _most_made(node) != 1 or not self._reads_only_labels(node):
                why = "mixes the batch's rows, and rows then depend on its result"
                raise Blocked(node, (), why)

    def _has_rows(self, node: Node) -> bool:
        return any(self.parts_of(node.inputs))

    def _reads_only_labels(self, node: Node) -> bool:
        return all(value in self._labels or value.spec.size == 1 for value in node.reads)


def _most_made(node: Node) -> int:
    return max(hint(spec.size) for spec in node.call.outputs)
