"""Updates whose values come from the very elements that they replace, as in `a[1:-1] += b`. One
loop reads each element and then writes it, with no temporary."""

from opyard._core.lengths import same
from opyard_service.ir.program import Node, Program
from opyard_service.ir.rules import Map, Reduce, Scan, Update
from opyard_service.ir.strides import Strided


def replaced_part(update: Node) -> Strided | None:
    """If it is known before the call runs."""
    rule = update.call.loop
    return rule.part if isinstance(rule, Update) and not rule.axes else None


def is_own_part(view: Node | None, reader: Node, update: Node) -> bool:
    """Whether `reader` is elementwise, and `view` gives it just what `update` replaces."""
    part = replaced_part(update)
    if part is None or view is None or not isinstance(reader.call.loop, Map):
        return False
    target, take = next(update.reads), view.call.op.view
    assert take is not None
    is_of_target = next(view.reads) is target
    return is_of_target and same(take(Strided.dense(target.spec), **view.call.attrs), part)


def reads_before_writing(fused: Node, at: int, elements: Strided) -> bool:
    """Whether its input `at`, which is these elements of what it updates, may be that memory."""
    if not isinstance(body := fused.call.attrs.get("body"), Program):
        return False
    *earlier, update = body.nodes
    if not same(replaced_part(update), elements):
        return False
    following = {body.inputs[at]}
    for node in earlier:
        # A nest with rows has several sweeps, which may each read an element.
        if isinstance(rule := node.call.loop, Reduce | Scan):
            return False
        if not following.isdisjoint(node.reads):
            if not (isinstance(rule, Map) or _moves_nothing(node)):
                return False
            following.update(node.outputs)
    return True


def _moves_nothing(node: Node) -> bool:
    """As a broadcast to the shape that its input has."""
    call, whole = node.call, Strided.dense(node.call[0])
    return call.op.view is not None and same(call.op.view(whole, **call.attrs), whole)
