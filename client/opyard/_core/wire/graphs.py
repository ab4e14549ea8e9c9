"""Graphs to and from the wire."""

import functools
import graphlib
import heapq
import re
import reprlib
from typing import Any, TypeAlias

import msgpack

from opyard._core.cache import Cache
from opyard._core.errors import Error, InvalidType, InvalidValue, within
from opyard._core.graph import (
    FORMAT_VERSION,
    INPUT,
    OUTPUT,
    PLAIN,
    VARIABLE,
    AttributeRef,
    Graph,
    Node,
    Ref,
)
from opyard._core.limits import LIMITS, Limits, exceeded, set_by
from opyard._core.wire.literals import checked_text, decode_literal, encode_complex, require_keys

_NAME = re.compile(r"[\w.:-]+")
_HINTED = re.compile(r"(?P<output>\w+)(?::(?P<sbp>[^|]{1,8})|\|disable-boxing)")
_LONGEST_KNOWN = 1024

KnownNodes: TypeAlias = Cache[bytes, list[Node]]
"""Decoded ones, by their bytes. The traces of a function for many shapes share most of theirs."""


def encode_graph(graph: Graph) -> dict[str, Any]:
    nodes = [
        {
            "name": node.name,
            "op": node.op,
            "args": _encode(node.args),
            "kwargs": {key: _encode(value) for key, value in node.kwargs.items()},
        }
        for node in graph.nodes
    ]
    return {"version": FORMAT_VERSION, "nodes": nodes}


def _encode(value: Any) -> Any:
    if type(value) in PLAIN:
        return value
    if isinstance(value, Ref):
        return {"ref": f"{value.node}/{value.output}"}
    if isinstance(value, list | tuple):
        return list(map(_encode, value))  # a comprehension would take twice the stack
    if isinstance(value, AttributeRef):
        return {"attribute": value.name}
    if isinstance(value, Graph):
        return {"graph": encode_graph(value)}
    return encode_complex(value) if isinstance(value, complex) else value


def decode_graph(
    document: Any, limits: Limits = LIMITS, depth: int = 0, *, known: KnownNodes | None = None
) -> Graph:
    """Check a graph's structure, and put its nodes in dependency order."""
    require_keys("A graph", document, {"nodes"}, {"version"})
    version = document.get("version", FORMAT_VERSION)
    if not isinstance(version, int | float) or version != FORMAT_VERSION:
        raise InvalidValue(
            f"The graph has format version {reprlib.repr(version)}, "
            f"and this server reads version {FORMAT_VERSION}."
        )
    if not isinstance(document["nodes"], list):
        raise InvalidType("A graph's nodes must be a list.")
    if len(document["nodes"]) > limits.graph_nodes:
        raise exceeded("graph_nodes", f"A graph has at most {limits.graph_nodes:,} nodes.")
    if depth > limits.graph_nesting:
        raise exceeded("graph_nesting", f"Graphs nest at most {limits.graph_nesting} deep.")
    nodes: list[Node] = []
    known, packer = Cache(0) if known is None else known, msgpack.Packer(strict_types=True)
    for entry in document["nodes"]:
        key = _packed(entry, packer)
        if (decoded := known.get(key)) is None:
            decoded = _without_hints(_decode_node(entry, limits, depth))
            if 0 < len(key) <= _LONGEST_KNOWN:
                known.put(key, decoded, weight=len(key))
        nodes += decoded
    graph = Graph(_in_order(nodes))
    inner = sum(len(region.nodes) for node in graph.all_calls() for region in node.regions)
    if len(nodes) + inner > limits.graph_nodes:
        detail = f"A graph has at most {limits.graph_nodes:,} nodes, with those of its regions."
        raise exceeded("graph_nodes", detail)
    return graph


def decode_region(value: dict[Any, Any]) -> Graph:
    """An attribute of a single call."""
    require_keys("A graph attribute", value, {"graph"}, set())
    return decode_graph(value["graph"], depth=1)


def _packed(entry: Any, packer: msgpack.Packer) -> bytes:
    """Empty for what no valid node holds."""
    try:
        packed: bytes = packer.pack(entry)
    except (TypeError, ValueError, OverflowError):
        return b""
    return packed


def _without_hints(node: Node) -> list[Node]:
    """A hint on a reference becomes a node of its own, just before its reader."""
    hints: list[Node] = []

    def plain(ref: Ref | AttributeRef) -> Ref | AttributeRef:
        if not (isinstance(ref, Ref) and (match := _HINTED.fullmatch(ref.output))):
            return ref
        name, given = f"{node.name[-100:]}:hint{len(hints)}", Ref(ref.node, match["output"])
        hints.append(Node(name, "to_sbp", [given], {"sbp": match["sbp"], "fixed": True}))
        return Ref(name)

    if not any(_HINTED.fullmatch(ref.output) for ref in node.refs()):
        return [node]
    args, kwargs = node.substituted(plain)
    return [*hints, Node(node.name, node.op, args, kwargs)]


def _decode_reference(
    limits: Limits, depth: int, value: dict[Any, Any]
) -> Ref | AttributeRef | Graph:
    match list(value.items()):
        case [("ref", str(text))] if text.count("/") == 1:
            return Ref(*checked_text(text).split("/"))
        case [("attribute", str(name))]:
            return AttributeRef(checked_text(name))
        case [("graph", graph)]:
            return decode_graph(graph, limits, depth + 1)
    raise InvalidValue(f'{reprlib.repr(value)} is not a reference like {{"ref": "node/out"}}.')


def _decode_node(entry: Any, limits: Limits, depth: int) -> Node:
    require_keys("A node", entry, {"name", "op"}, {"args", "kwargs"})
    name, op = entry["name"], entry["op"]
    args, kwargs = entry.get("args", []), entry.get("kwargs", {})
    if not (isinstance(name, str) and _NAME.fullmatch(name)):
        raise InvalidValue(f"{reprlib.repr(name)} cannot name a node. Use letters, digits and _.:-")
    if len(name) > limits.node_name_length:
        raise InvalidValue(
            f"{reprlib.repr(name)} cannot name a node, since it has over "
            f"{limits.node_name_length} characters. {set_by('node_name_length')}"
        )
    reference = functools.partial(_decode_reference, limits, depth)
    try:
        if not (isinstance(op, str) and isinstance(args, list) and isinstance(kwargs, dict)):
            raise InvalidType("op must be a string, args a list and kwargs an object.")
        named = {
            checked_text(str(key)): decode_literal(value, reference, limits)
            for key, value in kwargs.items()
        }
        node = Node(name, checked_text(op), decode_literal(args, reference, limits), named)
        if op in (INPUT, VARIABLE, OUTPUT):
            _check_interface(node)
    except Error as error:
        raise within(f"Node {name!r}", error) from None
    return node


def _check_interface(node: Node) -> None:
    given = ([type(each) for each in node.args], {k: type(v) for k, v in node.kwargs.items()})
    if node.op == INPUT and given != ([], {}):
        raise InvalidValue("An input takes no arguments.")
    if node.op == VARIABLE and given != ([], {"id": str}):
        raise InvalidValue('A variable takes only "kwargs": {"id": the id of a resident tensor}.')
    if node.op == OUTPUT and given != ([Ref], {}):
        raise InvalidValue('An output takes only "args": [one reference].')


def _in_order(nodes: list[Node]) -> tuple[Node, ...]:
    """Sort by dependency, otherwise as given. Outputs go last, so that they keep their order."""
    position: dict[str, int] = {}
    for index, node in enumerate(nodes):
        if position.setdefault(node.name, index) != index:
            raise InvalidValue(f"Two nodes are named {node.name!r}.")
    producers = {name: index for name, index in position.items() if nodes[index].op != OUTPUT}
    reads = [[_producer(ref, node, producers) for ref in node.refs()] for node in nodes]
    if any(source >= index for index, sources in enumerate(reads) for source in sources):
        ordered = _sorted(nodes, reads)
    else:
        ordered = nodes
    return (*(n for n in ordered if n.op != OUTPUT), *(n for n in nodes if n.op == OUTPUT))


def _producer(ref: Ref, reader: Node, producers: dict[str, int]) -> int:
    if ref.node not in producers:
        raise InvalidValue(f"Node {reader.name!r} reads {ref}, which no node produces.")
    return producers[ref.node]


def _sorted(nodes: list[Node], reads: list[list[int]]) -> list[Node]:
    sorter = graphlib.TopologicalSorter(dict(enumerate(reads)))
    try:
        sorter.prepare()
    except graphlib.CycleError as error:
        cycle = " -> ".join(nodes[index].name for index in error.args[1][:20])
        raise InvalidValue(f"The graph has a cycle: {cycle}.") from None
    ready: list[int] = []
    ordered: list[Node] = []
    while sorter.is_active():
        for index in sorter.get_ready():
            heapq.heappush(ready, index)
        sorter.done(index := heapq.heappop(ready))
        ordered.append(nodes[index])
    return ordered
