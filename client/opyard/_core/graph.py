"""A graph as it is sent and stored: calls of functions by name, with no specs and no data.

Nodes and references are shared, and never changed. Freezing them would slow every trace.
"""

import functools
import hashlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import msgpack

FORMAT_VERSION = 1

INPUT, VARIABLE, OUTPUT = "input", "variable", "output"
"""The interface ops: an argument, a resident array named by its id, and a result."""
PLAIN = frozenset({bool, int, float, str, type(None)})
"""The types of the arguments that hold nothing else, and go on the wire as they are."""


@dataclass(slots=True, unsafe_hash=True)
class Ref:
    """A value, written `node/output`."""

    node: str
    output: str = "out"

    def __str__(self) -> str:
        return f"{self.node}/{self.output}"


@dataclass(frozen=True, slots=True)
class AttributeRef:
    """An attribute of the op whose body the graph is."""

    name: str


@dataclass(slots=True)
class Node:
    """A call that is not yet bound to an overload.

    An argument is a `Ref`, an `AttributeRef`, a `Graph`, None, a string, a Python number (which is
    weakly typed), or a list of these.
    """

    name: str
    op: str
    args: Sequence[Any] = ()
    kwargs: Mapping[str, Any] = field(default_factory=dict)

    def refs(self) -> list[Ref]:
        return _refs_in([*self.args, *self.kwargs.values()], [])

    @property
    def regions(self) -> list["Graph"]:
        """The graphs among its arguments, such as a loop's body."""
        return [each for each in (*self.args, *self.kwargs.values()) if type(each) is Graph]

    def substituted(self, lookup: Callable[[Any], Any]) -> tuple[list[Any], dict[str, Any]]:
        """Its args and kwargs, with each reference in them replaced by `lookup(ref)`."""
        kwargs = {key: substitute(value, lookup) for key, value in self.kwargs.items()}
        return substitute(self.args, lookup), kwargs

    def with_regions(self, change: Callable[["Graph"], "Graph"]) -> "Node":
        def changed(value: Any) -> Any:
            return change(value) if type(value) is Graph else value

        kwargs = {key: changed(value) for key, value in self.kwargs.items()}
        return Node(self.name, self.op, list(map(changed, self.args)), kwargs)


@dataclass(frozen=True)
class Graph:
    """Nodes in dependency order. Arguments and results are in the order of their nodes."""

    nodes: tuple[Node, ...]
    assumes: Mapping[str, int] = field(default_factory=dict)
    """The version that each of these ops must have. The body of an op assumes none."""
    open_axes: Sequence[Sequence[int]] = ()
    """For each input, the axes whose lengths are known to vary from call to call."""

    @functools.cached_property
    def inputs(self) -> list[Node]:
        return [node for node in self.nodes if node.op == INPUT]

    @functools.cached_property
    def variables(self) -> list[Node]:
        return [node for node in self.nodes if node.op == VARIABLE]

    @functools.cached_property
    def variable_ids(self) -> list[str]:
        return [node.kwargs["id"] for node in self.variables]

    @functools.cached_property
    def outputs(self) -> list[Node]:
        return [node for node in self.nodes if node.op == OUTPUT]

    @functools.cached_property
    def calls(self) -> list[Node]:
        return [node for node in self.nodes if node.op not in (INPUT, VARIABLE, OUTPUT)]

    @functools.cached_property
    def op_names(self) -> frozenset[str]:
        """Of all that it calls or assumes, as it spells them."""
        return frozenset((*(node.op for node in self.all_calls()), *self.assumes))

    def all_calls(self) -> Iterator[Node]:
        """With those of the graphs inside it."""
        for node in self.calls:
            yield node
            for region in node.regions:
                yield from region.all_calls()

    @property
    def digest(self) -> str:
        """A hash that ignores node names, and tells 1, 1.0 and True apart, and 0.0 from -0.0."""
        return self._measured[0]

    @functools.cached_property
    def named_digest(self) -> str:
        """A hash that also tells node names apart, as the errors that quote them do."""
        inner = (region.named_digest for node in self.calls for region in node.regions)
        names = [self.digest, *(node.name for node in self.nodes), *inner]
        return hashlib.sha256(msgpack.packb(names)).hexdigest()

    def numbered(self) -> "Graph":
        """With each node named by its position."""
        names = {node.name: f"n{at}" for at, node in enumerate(self.nodes)}

        def renamed(ref: Ref | AttributeRef) -> Ref | AttributeRef:
            return Ref(names[ref.node], ref.output) if isinstance(ref, Ref) else ref

        nodes = (Node(names[x.name], x.op, *x.substituted(renamed)) for x in self.nodes)
        inner = (node.with_regions(Graph.numbered) for node in nodes)
        return Graph(tuple(inner), self.assumes, self.open_axes)

    @property
    def nbytes(self) -> int:
        """Its size when packed. One node may hold megabytes of literals."""
        return self._measured[1]

    @functools.cached_property
    def _measured(self) -> tuple[str, int]:
        position = {node.name: index for index, node in enumerate(self.nodes)}

        inner: list[int] = []

        def nameless(value: Ref | AttributeRef | Graph | complex) -> dict[str, Any]:
            if isinstance(value, Ref):
                return {"ref": (position[value.node], value.output)}
            if isinstance(value, AttributeRef):
                return {"attribute": value.name}
            if isinstance(value, Graph):
                inner.append(value.nbytes)
                return {"graph": value.digest}
            return {"complex": (value.real, value.imag)}

        calls = [(node.op, node.args, sorted(node.kwargs.items())) for node in self.nodes]
        assumed = [*sorted(self.assumes.items()), *self.open_axes]
        packed = msgpack.packb((FORMAT_VERSION, calls, *assumed), default=nameless)
        return hashlib.sha256(packed).hexdigest(), len(packed) + sum(inner)


_REFERENCES, _LISTS = (Ref, AttributeRef), (list, tuple)


def _refs_in(values: Sequence[Any], found: list[Ref]) -> list[Ref]:
    for value in values:
        if isinstance(value, Ref):
            found.append(value)
        elif isinstance(value, _LISTS):
            _refs_in(value, found)
    return found


def substitute(value: Any, lookup: Any) -> Any:
    """An argument with each reference in it replaced by `lookup(ref)`."""
    if isinstance(value, _REFERENCES):
        return lookup(value)
    if isinstance(value, _LISTS):
        items = list(value)
        for at, each in enumerate(value):
            if type(each) not in PLAIN:
                items[at] = lookup(each) if type(each) is Ref else substitute(each, lookup)
        return items
    return value
