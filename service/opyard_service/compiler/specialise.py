"""One forward walk that binds overloads, infers, folds small constants and adapts imported ops."""

from collections.abc import Sequence
from typing import Any

from opyard._errors import Error, Rejected
from opyard._graph import Graph, Node
from opyard._spec import Spec
from opyard_service.compiler.adapt import adapted
from opyard_service.registry.builder import Builder
from opyard_service.registry.program import Program, Value
from opyard_service.registry.replay import Named, replay
from opyard_service.registry.selection import Selector
from opyard_service.registry.snapshot import Snapshot


def specialise(
    graph: Graph, specs: Sequence[Spec], selector: Selector, builder: Builder
) -> tuple[Program, Named]:
    """The typed program, and the values of each of the graph's nodes."""
    _check_assumptions(graph, selector.snapshot)
    sources = zip([*graph.inputs, *graph.variables], specs, strict=True)
    inputs = [Value(f"{node.name}/out", spec) for node, spec in sources]
    results = {node.args[0].node for node in graph.outputs}
    notes: list[str] = []

    def call(node: Node, args: list[Any], kwargs: dict[str, Any]) -> Sequence[Value]:
        # A result is computed by a kernel even if it is known, as the caller asked.
        builder.origin, builder.folding = node.name, node.name not in results
        first = len(builder.nodes)
        try:
            made = builder.call(node.op, args, kwargs)
            is_new = len(builder.nodes) > first and builder.nodes[-1].outputs == made
            return import_last(builder, selector, notes) if is_new else made
        except Error as error:
            error.context["node"] = node.name
            raise

    outputs, values = replay(graph, selector.snapshot, inputs, call, {})
    return Program(inputs, builder.nodes, outputs, notes), values


def _check_assumptions(graph: Graph, snapshot: Snapshot) -> None:
    for name, version in graph.assumes.items():
        op = snapshot.ops.get(name)
        if op is None or op.version != version:
            now = f"is now {op.key}" if op else "does not exist"
            raise Rejected(
                f"The graph was made for version {version} of {name}, which {now}. "
                "Make it again, or call one version, as in name@1.",
                status=409,
                op=name,
            )


def import_last(builder: Builder, selector: Selector, notes: list[str]) -> Sequence[Value]:
    """Apply the import adaptation of the builder's last node, if it has one. Gives its outputs."""
    node = builder.nodes.pop()
    if outputs := adapted(node, "import", builder, selector, notes):
        return outputs
    builder.nodes.append(node)
    return node.outputs
