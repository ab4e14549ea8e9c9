"""Applying an adaptation to one node, for the two passes that do."""

import dataclasses
from collections.abc import Sequence

from opyard._core.errors import InvalidCall
from opyard_service.ir.builder import Builder
from opyard_service.ir.program import Node
from opyard_service.ir.value import Value
from opyard_service.registry.declarations import Stage
from opyard_service.registry.selection import Selector


def adapted(
    node: Node, stage: Stage, builder: Builder, selector: Selector, notes: list[str]
) -> Sequence[Value] | None:
    """Add the node's target to `builder`, and give its outputs. None leaves the node as it is."""
    call, op = node.call, node.call.op
    adaptation = selector.snapshot.adaptation(
        op.name, selector.device, stage, dynamic=builder.is_dynamic
    )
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

    first = len(builder.nodes)
    try:
        outputs = builder.call(adaptation.target, list(inputs.values()), attrs)
    except InvalidCall as error:
        refusal: str | None = str(error)
    else:
        refusal = spec_mismatch(outputs, node)
        unsupported = (n.call for n in builder.nodes[first:] if not selector.choose(n.call).kernel)
        if not refusal and adaptation.needs_kernel and (orphan := next(unsupported, None)):
            refusal = f"no kernel supports {orphan}."
    if refusal:
        del builder.nodes[first:]
        notes.append(f"{call} was not adapted to {adaptation.target}: {refusal}")
        return None
    notes.append(f"{call} was adapted to {adaptation.target}.")
    if len(builder.nodes) == first or builder.nodes[-1].outputs != outputs:
        return outputs  # folded, or the work of an overload
    builder.nodes[-1] = dataclasses.replace(builder.nodes[-1], outputs=node.outputs)
    return node.outputs


def spec_mismatch(replacements: Sequence[Value], node: Node) -> str | None:
    """Why these values cannot stand for the node's outputs, if they cannot."""
    found, wanted = (
        [(v.spec.shape, v.spec.dtype) for v in vs] for vs in (replacements, node.outputs)
    )
    if found == wanted:
        return None
    given, declared = (", ".join(str(v.spec) for v in vs) for vs in (replacements, node.outputs))
    return f"it would give {given}, and the op gives {declared}."
