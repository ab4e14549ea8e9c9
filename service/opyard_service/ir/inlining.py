"""Adding the calls of a registered op's body, or a model's, to a program."""

from collections.abc import Mapping, Sequence
from typing import Any

from opyard._core.errors import Error, within
from opyard._core.graph import Node
from opyard_service.ir.bodies import StoredGraph
from opyard_service.ir.builder import Builder
from opyard_service.ir.replay import replay
from opyard_service.ir.value import Value


def inline(
    builder: Builder, stored: StoredGraph, inputs: Sequence[Value], attrs: Mapping[str, Any]
) -> list[Value]:
    """Gives its results."""
    graph, outer, earlier = stored.graph, builder.scope, builder.streams.count
    results = {node.args[0].node for node in graph.outputs}

    def call(on: Builder, node: Node, args: Any, kwargs: Any) -> Sequence[Value]:
        scope, streams = outer._replace(folding=node.name not in results), on.streams
        named = {name: _as_number(each) for name, each in kwargs.items()}
        if stored.counts_streams:
            return on.within(scope, on.call, node.op, _as_number(args), named)
        most, streams.count = streams.count, earlier
        outputs = on.within(scope, on.call, node.op, _as_number(args), named)
        if streams.count is earlier:
            streams.count = most
        else:
            streams.reach(most)
        return outputs

    def by_name(on: Builder, node: Node, args: Any, kwargs: Any) -> Sequence[Value]:
        scope = outer._replace(folding=True, label=node.name)
        try:
            return on.within(scope, on.call, node.op, args, kwargs)
        except Error as error:
            raise within(f"Its node {node.name!r} ({node.op})", error) from None

    sources = [*inputs, *builder.admit(stored)]
    return replay(graph, builder, sources, by_name if stored.is_model else call, attrs)[0]


def _as_number(argument: Any) -> Any:
    """What is computed from attributes alone, as `axis + 1` is, may be an attribute again."""
    if isinstance(argument, list):
        return list(map(_as_number, argument))
    if isinstance(argument, Value) and argument.spec.weak and not argument.spec.shape:
        return argument if argument.constant is None else argument.constant.item()
    return argument
