"""Walking a graph: for a caller's own, for the body of an op, and for the graphs inside those."""

import abc
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from opyard._array.array import Array
from opyard._array.symbol import RECORDING, value_of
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

EVERY_OUTPUT = "*"
"""An output node may read `node/*`, and so give all of that node's outputs."""

Named: TypeAlias = dict[str, dict[str, Value]]
"""The values of each node, by output name."""
CallNode: TypeAlias = Callable[[Any, Node, list[Any], dict[str, Any]], Sequence[Value]]
"""Has a builder add a node's call, given its args and kwargs."""


class Deferred(abc.ABC):
    """What a `CallNode` may give for an output whose node it has not yet added."""

    @abc.abstractmethod
    def bound(self) -> Value:
        """Adds it, the first time."""


def bound_now(argument: Any) -> Any:
    if isinstance(argument, list):
        return list(map(bound_now, argument))
    return argument.bound() if isinstance(argument, Deferred) else argument


def replay(
    graph: Graph, builder: Any, sources: Sequence[Value], call: CallNode, attrs: Mapping[str, Any]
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

    def argument(given: Any) -> Any:
        if type(given) is Graph:
            return GraphCode(given, call, attrs)
        return given if type(given) in PLAIN else substitute(given, lookup)

    output_names = functools.cache(builder.snapshot.output_names)
    for node in graph.nodes:
        if node.op == OUTPUT:
            (ref,) = node.args
            outputs += values[ref.node].values() if ref.output == EVERY_OUTPUT else [lookup(ref)]
        elif node.op not in (INPUT, VARIABLE):
            kwargs = {name: argument(each) for name, each in node.kwargs.items()}
            made = call(builder, node, list(map(argument, node.args)), kwargs)
            names = output_names(node.op, len(made))
            values[node.name] = dict(zip(names, made, strict=False))
    return bound_now(outputs), values


@dataclass(frozen=True, eq=False, repr=False)
class GraphCode:
    """A graph inside a node, as array code. Its nodes are added as those around it are."""

    graph: Graph
    call: CallNode
    attrs: Mapping[str, Any]

    def __call__(self, *arrays: Array) -> list[Array]:
        if self.graph.variables:
            raise InvalidValue("A graph inside a node has no variables. Give them to it as inputs.")
        if len(arrays) != len(self.graph.inputs):
            raise InvalidValue(
                f"Its graph has {len(self.graph.inputs)} inputs, for {len(arrays)} operands."
            )
        builder: Any = RECORDING.get()
        outputs, _ = replay(self.graph, builder, list(map(value_of, arrays)), self.call, self.attrs)
        return [Array(builder, value) for value in outputs]
