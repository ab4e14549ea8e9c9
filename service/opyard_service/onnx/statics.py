"""Finding the inputs of a model whose values decide a shape or a branch."""

from collections.abc import Iterator, Mapping

from opyard._core.graph import Graph, Node, Ref
from opyard_service.ir.imports import constant_inputs, parameters_for
from opyard_service.registry.declarations import Import
from opyard_service.registry.snapshot import Snapshot


def static_sources(
    graph: Graph, snapshot: Snapshot, outputs: Mapping[int, str] | None = None
) -> dict[str, str]:
    """The nodes whose values planning needs, each with a reason. `outputs` are needed already."""
    needed: dict[str, dict[str, str]] = {}

    def need(ref: Ref, reason: str) -> None:
        needed.setdefault(ref.node, {}).setdefault(ref.output, reason)

    for at, reason in (outputs or {}).items():
        need(graph.outputs[at].args[0], reason)
    for node in reversed(graph.calls):
        for ref, reason in _needs(node, needed.get(node.name, {}), snapshot):
            need(ref, reason)
    return {name: next(iter(reasons.values())) for name, reasons in needed.items()}


def _needs(node: Node, own: Mapping[str, str], snapshot: Snapshot) -> Iterator[tuple[Ref, str]]:
    """`own` has the reason for each of the node's outputs that is needed."""
    foreign = snapshot.adaptations[node.op, None, None]
    assert isinstance(foreign, Import)
    branches = [each for each in node.kwargs.values() if isinstance(each, Graph)]
    for parameter, ref in zip(parameters_for(foreign, len(node.args)), node.args, strict=True):
        if ref and parameter.name in constant_inputs(foreign):
            yield ref, f"{node.op.removeprefix('onnx.')}: its {parameter.name}"
        elif ref and own and parameter.type != "Header" and not branches:
            yield ref, next(iter(own.values()))
    positions = {int(output.partition("_")[2] or 0): reason for output, reason in own.items()}
    for branch in branches:
        inner = static_sources(branch, snapshot, positions)
        captured = zip(node.args[1:], branch.inputs, strict=True)
        yield from ((ref, inner[each.name]) for ref, each in captured if each.name in inner)
