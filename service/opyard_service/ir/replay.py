"""Walking a graph: for a caller's own, and for the body of an op."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

from opyard._core.errors import InvalidValue
from opyard._core.graph import (
    INPUT,
    OUTPUT,
    PLAIN,
    VARIABLE,
    AttributeRef,
    Graph,
    Node,
    Ref,
    substitute,
)
from opyard_service.ir.value import Value
from opyard_service.registry.snapshot import Snapshot

EVERY_OUTPUT = "*"
"""An output node may read `node/*`, and so give all of that node's outputs."""

Named: TypeAlias = dict[str, dict[str, Value]]
"""The values of each node, by output name."""


def replay(
    graph: Graph,
    snapshot: Snapshot,
    sources: Sequence[Value],
    call: Callable[[Node, list[Any], dict[str, Any]], Sequence[Value]],
    attrs: Mapping[str, Any],
) -> tuple[list[Value], Named]:
    """Give `call` each node with its arguments. `sources` are the inputs, then the variables."""
    pairs = zip([*graph.inputs, *graph.variables], sources, strict=True)
    values: Named = {node.name: {"out": value} for node, value in pairs}
    outputs: list[Value] = []

    def lookup(ref: Ref | AttributeRef) -> Any:
        if isinstance(ref, Ref):
            if (value := values[ref.node].get(ref.output)) is None:
                known = ", ".join(values[ref.node])
                raise InvalidValue(f"There is no {ref}. That node has {known}.", node=node.name)
            return value
        if ref.name not in attrs:
            raise InvalidValue(f"There is no attribute {ref.name[:100]!r} here.", node=node.name)
        return attrs[ref.name]

    output_names = functools.cache(snapshot.output_names)
    for node in graph.nodes:
        if node.op == OUTPUT:
            (ref,) = node.args
            outputs += values[ref.node].values() if ref.output == EVERY_OUTPUT else [lookup(ref)]
        elif node.op not in (INPUT, VARIABLE):
            kwargs = dict(node.kwargs)
            for name, each in kwargs.items():
                if type(each) not in PLAIN:
                    kwargs[name] = substitute(each, lookup)
            made = call(node, substitute(node.args, lookup), kwargs)
            names = output_names(node.op, len(made))
            values[node.name] = dict(zip(names, made, strict=False))
    return outputs, values
