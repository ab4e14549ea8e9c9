"""Finding the small inputs and weights of a model whose values decide a shape or a branch.

Given those values, `infer` gives exact shapes. A shape that also depends on larger data is left
out, since only a run can find it.
"""

from collections.abc import Iterable, Iterator, Set

from opyard._core.graph import Graph, Node, Ref
from opyard_service.ir.imports import deciding_inputs, parameters_for
from opyard_service.registry.declarations import Import
from opyard_service.registry.snapshot import Snapshot


def static_sources(graph: Graph, large: Iterable[str], snapshot: Snapshot) -> set[str]:
    """The nodes from which shapes are computed. `large` names the large inputs and weights."""
    from_large = set(large)
    for node in graph.calls:
        if any(ref.node in from_large for ref, _ in _reads(node, snapshot)):
            from_large.add(node.name)
    needed: set[str] = set()
    for node in reversed(graph.calls):
        refs = [ref for ref, decides in _reads(node, snapshot) if decides or node.name in needed]
        refs += _needed_inside(node, from_large, snapshot)
        needed.update(ref.node for ref in refs if ref.node not in from_large)
    return needed


def _reads(node: Node, snapshot: Snapshot) -> Iterator[tuple[Ref, bool]]:
    """The inputs whose values it reads, each with whether it decides a shape."""
    foreign = snapshot.adaptations[node.op, None, None]
    assert isinstance(foreign, Import)
    deciding = deciding_inputs(foreign)
    for parameter, ref in zip(parameters_for(foreign, len(node.args)), node.args, strict=True):
        if ref and parameter.type != "Header":
            yield ref, parameter.name in deciding


def _needed_inside(node: Node, large: Set[str], snapshot: Snapshot) -> Iterator[Ref]:
    """The last inputs of a node's graph stand for the node's own last inputs."""
    for graph in (each for each in node.kwargs.values() if isinstance(each, Graph)):
        pairs = zip(reversed(graph.inputs), reversed(node.args), strict=False)
        small = {each.name: ref for each, ref in pairs if ref and ref.node not in large}
        others = (each.name for each in graph.inputs if each.name not in small)
        yield from map(small.__getitem__, small.keys() & static_sources(graph, others, snapshot))
