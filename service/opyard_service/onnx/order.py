"""Which of a graph's nodes have to run, and in what order."""

from collections.abc import Iterator

from opyard._core.errors import InvalidValue
from opyard._core.onnx import onnx


def needed_nodes(graph: onnx.GraphProto) -> list[onnx.NodeProto]:
    """Those that feed an output, each after those it reads, and otherwise in the file's order.

    Tools that edit a model leave dead nodes behind, and append new ones at the end.
    """
    nodes = list(graph.node)
    makers: dict[str, int] = {}
    for at, node in enumerate(nodes):
        for name in filter(None, node.output):
            if makers.setdefault(name, at) != at:
                raise InvalidValue(f"Two of the model's nodes produce {name[:100]!r}.")
    sources = [[makers[name] for name in _reads(node) if name in makers] for node in nodes]
    needed = _walk([makers[each.name] for each in graph.output if each.name in makers], sources)
    return [nodes[at] for at in _walk(sorted(needed), sources)]


def _walk(roots: list[int], sources: list[list[int]]) -> Iterator[int]:
    """Depth first, with no recursion, since a model is deeper than Python's stack."""
    seen: set[int] = set()
    stack = [(at, False) for at in reversed(roots)]
    while stack:
        at, is_ready = stack.pop()
        if is_ready:
            yield at
        elif at not in seen:
            seen.add(at)
            stack += [(at, True), *((source, False) for source in sources[at])]


def _reads(node: onnx.NodeProto) -> Iterator[str]:
    """Its inputs, and what its branches take from outside."""
    yield from node.input
    for graph in (each.g for each in node.attribute if each.HasField("g")):
        own = {each.name for given in (graph.input, graph.initializer) for each in given}
        own.update(name for inner in graph.node for name in inner.output)
        yield from (each.name for each in graph.output if each.name not in own)
        yield from (name for inner in graph.node for name in _reads(inner) if name not in own)
