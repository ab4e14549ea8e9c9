"""Applying an adaptation to one node, for the two passes that do."""

from opyard._core.errors import InvalidCall
from opyard._core.lengths import depends_on_data
from opyard_service.ir.builder import Builder, Scope
from opyard_service.ir.program import Fragment, Node
from opyard_service.registry.declarations import Stage
from opyard_service.registry.selection import Selector


def adapted(
    node: Node, stage: Stage, scope: Scope, builder: Builder, selector: Selector, notes: list[str]
) -> Fragment | None:
    """The call of the node's target. None leaves the node as it is."""
    call, op = node.call, node.call.op
    dynamic = depends_on_data([each.spec.size for each in node.reads])
    adaptation = selector.snapshot.adaptation(op.name, selector.device, stage, dynamic=dynamic)
    if adaptation is None or adaptation.condition.first_unmet(selector.facts(call)):
        return None
    names = (each.name for each in op.schema.inputs)
    inputs = dict(zip(names, op.arrange(node.inputs), strict=True))
    attrs = dict(call.attrs)
    for name, attribute in adaptation.constants.items():
        constant = getattr(inputs.pop(name), "constant", None)
        if constant is None:
            notes.append(f"{call} was not adapted to {adaptation.target}: {name} is not constant.")
            return None
        if attribute is not None:
            attrs[attribute] = constant.tolist()

    try:
        made = builder.fragment(scope, builder.call, adaptation.target, [*inputs.values()], attrs)
    except InvalidCall as error:
        refusal: str | None = str(error)
    else:
        refusal = made.mismatch(node)
        unsupported = (each.call for each in made.nodes if not selector.choose(each.call).kernel)
        if not refusal and adaptation.needs_kernel and (orphan := next(unsupported, None)):
            refusal = f"no kernel supports {orphan}."
    if refusal:
        notes.append(f"{call} was not adapted to {adaptation.target}: {refusal}")
        return None
    notes.append(f"{call} was adapted to {adaptation.target}.")
    return made.named_as(node)
