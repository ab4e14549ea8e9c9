"""One forward walk that binds overloads, infers, folds small constants and adapts imported ops."""

from collections.abc import Sequence

from opyard._errors import Error, InvalidValue
from opyard._graph import INPUT, OUTPUT, VARIABLE, Graph, Ref, substitute
from opyard._spec import Spec
from opyard_service.compiler.adapt import adapted
from opyard_service.registry.builder import Builder
from opyard_service.registry.program import Program, Value
from opyard_service.registry.selection import Selector

EVERY_OUTPUT = "*"
"""An output node may read `node/*`, and so give all of that node's outputs."""


def specialise(
    graph: Graph, specs: Sequence[Spec], selector: Selector, builder: Builder | None = None
) -> tuple[Program, dict[str, dict[str, Value]]]:
    """The typed program, and the values of each of the graph's nodes by output name."""
    snapshot, builder = selector.snapshot, builder or Builder(selector.snapshot)
    sources = zip([*graph.inputs, *graph.variables], specs, strict=True)
    values = {node.name: {"out": Value(f"{node.name}/out", spec)} for node, spec in sources}
    inputs = [each["out"] for each in values.values()]
    results = {node.args[0].node for node in graph.outputs}
    outputs: list[Value] = []
    notes: list[str] = []

    def lookup(ref: Ref) -> Value:
        if ref.output not in values[ref.node]:
            raise InvalidValue(f"There is no {ref}. That node has {', '.join(values[ref.node])}.")
        return values[ref.node][ref.output]

    for node in graph.nodes:
        try:
            if node.op == OUTPUT:
                (ref,) = node.args
                outputs += (
                    values[ref.node].values() if ref.output == EVERY_OUTPUT else [lookup(ref)]
                )
            elif node.op not in (INPUT, VARIABLE):
                # A result is computed by a kernel even if it is known, as the caller asked.
                builder.origin, builder.folding = node.name, node.name not in results
                first = len(builder.nodes)
                kwargs = {name: substitute(each, lookup) for name, each in node.kwargs.items()}
                made = builder.call(node.op, substitute(node.args, lookup), kwargs)
                if len(builder.nodes) > first and builder.nodes[-1].outputs == made:
                    made = import_last(builder, selector, notes)
                names = snapshot.output_names(node.op, len(made))
                values[node.name] = dict(zip(names, made, strict=True))
        except Error as error:
            error.context.setdefault("node", node.name)
            raise
    return Program(inputs, builder.nodes, outputs, notes), values


def import_last(builder: Builder, selector: Selector, notes: list[str]) -> Sequence[Value]:
    """Apply the import adaptation of the builder's last node, if it has one. Gives its outputs."""
    node = builder.nodes.pop()
    if outputs := adapted(node, "import", builder, selector, notes):
        return outputs
    builder.nodes.append(node)
    return node.outputs
