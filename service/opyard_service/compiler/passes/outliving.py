"""The small views of an array that are read after it is updated, as `old` is in
`old = x[i].copy(); x[i] = row; x[j] = old`. Copying those first spares a copy of the whole."""

from collections import defaultdict
from collections.abc import Sequence

from opyard._core.lengths import hint
from opyard_service.ir.program import Node, updated_input
from opyard_service.ir.value import Value


def outliving_views(nodes: Sequence[Node], outputs: Sequence[Value]) -> dict[int, list[Value]]:
    """By the position of the update. Either choice is right, so lengths count by their hints."""
    targets = {at: x.inputs[i] for at, x in enumerate(nodes) if (i := updated_input(x)) is not None}
    if not targets:
        return {}
    last_read = {value: at for at, node in enumerate(nodes) for value in node.reads}
    last_read |= dict.fromkeys(outputs, len(nodes))
    bases: dict[Value, Value] = {}
    views: defaultdict[Value, list[Value]] = defaultdict(list)
    found: dict[int, list[Value]] = {}
    for at, node in enumerate(nodes):
        if node.call.op.view:
            base = bases[node.outputs[0]] = bases.get(source := next(node.reads), source)
            views[base].append(node.outputs[0])
        elif (target := targets.get(at)) and last_read[base := bases.get(target, target)] <= at:
            later = [view for view in views.pop(base, ()) if last_read.get(view, 0) > at]
            if 2 * sum(hint(view.spec.size) for view in later) <= hint(base.spec.size):
                found[at] = later
    return found
