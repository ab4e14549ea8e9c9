"""The nodes of a traced function, or of a loop's body or a branch inside it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from opyard._core.graph import INPUT, AttributeRef, Graph, Node, Ref


@dataclass(eq=False)
class Region:
    """Its nodes may read the values of the regions around it."""

    what: str
    """Names it in errors."""
    nodes: list[Node] = field(default_factory=list)
    is_open: bool = True
    """Once it has been traced, its values can no longer be read."""
    pending: list[Node] = field(default_factory=list)
    """While it is closed, those that have no specs yet."""
    retaken: list[tuple[Any, Ref, int]] = field(default_factory=list)
    """The older views that were taken again in it, each with its value and its count before."""
    has_effect: bool = False
    """It may raise an error, so it must run even if it gives nothing."""

    def free_refs(self) -> list[Ref]:
        """What it reads from outside."""
        own = {node.name for node in self.nodes}
        return [ref for node in self.nodes for ref in node.refs() if ref.node not in own]


def closed(regions: Sequence[Region]) -> tuple[list[Ref], list[Graph]]:
    """All that the regions of one node read from outside, and their graphs. Each graph has an input
    for every one of those values, after its own inputs."""
    free = (ref for region in regions for ref in region.free_refs())
    inputs = {ref: Ref(f"{ref.node}.{ref.output}") for ref in free}

    def inside(ref: Ref | AttributeRef) -> Ref | AttributeRef:
        return inputs.get(ref, ref) if isinstance(ref, Ref) else ref

    def graph(nodes: Sequence[Node]) -> Graph:
        own = [node for node in nodes if node.op == INPUT]
        rest = (Node(x.name, x.op, *x.substituted(inside)) for x in nodes if x.op != INPUT)
        return Graph((*own, *(Node(ref.node, INPUT) for ref in inputs.values()), *rest))

    return list(inputs), [graph(region.nodes) for region in regions]
