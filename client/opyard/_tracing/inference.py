"""Asking the server for the specs of a trace's new nodes."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

import msgpack

from opyard._client.calls import Caller
from opyard._core.cache import Cache
from opyard._core.errors import Error
from opyard._core.graph import INPUT, Graph, Node, Ref
from opyard._core.lengths import symbols_in
from opyard._core.spec import Spec
from opyard._core.wire.graphs import encode_graph
from opyard._core.wire.lengths import adopt_guards, decode_length, encode_length
from opyard._core.wire.tensors import encode_spec
from opyard._tracing.length_nodes import LengthNodes
from opyard._tracing.lengths import Lengths

Answers: TypeAlias = Cache[bytes, dict[str, Any]]
"""The server's replies, by question. A model's layers ask the same ones."""


class Inference:
    def __init__(
        self, caller: Caller, answers: Answers, lengths: Lengths, length_nodes: LengthNodes
    ) -> None:
        self._caller, self._answers = caller, answers
        self._lengths, self._length_nodes = lengths, length_nodes
        self.specs: dict[Ref, Spec] = {}
        self.pending: list[Node] = []
        """The nodes whose outputs have no specs yet."""

    def ask(self, pinned: Callable[[str], str]) -> dict[str, list[str]]:
        """About the pending nodes alone, with what they read from older ones as inputs. Gives the
        names of their outputs. `pinned` gives an op's name with its version."""
        question = _Question(self.pending, pinned)
        body = {"graph": encode_graph(question.graph), "args": list(map(self._arg, question.known))}
        if self._lengths.named and (hints := self._hints(question.known)):
            body["symbols"] = hints
        if (reply := self._answers.get(key := msgpack.packb(body))) is None:
            try:
                reply = self._caller.request("POST /v1/infer", body)
            except Error as error:
                self._lengths.fix_all()  # the function may catch it, and other lengths may be fine
                if (alias := error.context.get("node")) in question.names:
                    error.detail = error.detail.replace(repr(alias), repr(question.names[alias]), 1)
                    error.context["node"] = question.names[alias]
                raise
            self._answers.put(key, reply, weight=len(question.names))
        adopt_guards(reply.get("guards", ()), self._lengths.named)
        found = {node.name: reply["nodes"][question.aliases[node.name]] for node in self.pending}
        self.pending = []
        for name, outputs in found.items():
            for each in outputs:
                shape = [n if type(n) is int else self._length(n) for n in each["shape"]]
                spec = Spec(shape, each["dtype"], weak=each.get("weak", False))
                self.define(Ref(name, each["name"]), spec)
        return {name: [each["name"] for each in outputs] for name, outputs in found.items()}

    def define(self, ref: Ref, spec: Spec) -> None:
        """Each length in it that depends on data must be a new symbol, which is read from `ref`."""
        self.specs[ref] = spec
        if type(spec.size) is not int or not spec.size:
            self._length_nodes.note_source(ref, spec.shape)

    def _arg(self, ref: Ref) -> dict[str, Any]:
        if (length := self._length_nodes.known.get(ref)) is not None:
            return {"length": encode_length(length)}
        return encode_spec(self.specs[ref], encode_length)

    def _hints(self, refs: Iterable[Ref]) -> dict[str, int]:
        """Of the symbols that these values have."""
        known = self._length_nodes.known
        used = symbols_in([known.get(ref, self.specs[ref].shape) for ref in refs])
        return dict(sorted((x.name, self._lengths.hints[x]) for x in used if not x.from_data))

    def _length(self, written: Any) -> int:
        lengths = self._lengths
        return lengths.unknown() if written is None else decode_length(written, lengths.named)


class _Question:
    """A graph of some nodes, which are named by their positions, as are those of their regions."""

    def __init__(self, nodes: Sequence[Node], pinned: Callable[[str], str]) -> None:
        self._pinned = pinned
        self.aliases: dict[str, str] = {}
        self.names: dict[str, str] = {}
        """The reverse."""
        self.known: dict[Ref, Ref] = {}
        """The older values that they read, and the inputs that stand for those."""
        renamed = self._renamed(nodes, self.aliases)
        self.graph = Graph((*(Node(ref.node, INPUT) for ref in self.known.values()), *renamed))

    def _renamed(self, nodes: Sequence[Node], aliases: dict[str, str]) -> list[Node]:
        def lookup(ref: Ref) -> Ref:
            if ref.node in aliases:
                return Ref(aliases[ref.node], ref.output)
            return self.known.setdefault(ref, Ref(f"k{len(self.known)}"))

        renamed = []
        for node in nodes:
            aliases[node.name] = alias = f"p{len(self.names)}"
            self.names[alias] = node.name
            new = Node(alias, self._pinned(node.op), *node.substituted(lookup))
            renamed.append(new.with_regions(self._region) if new.regions else new)
        return renamed

    def _region(self, graph: Graph) -> Graph:
        return Graph(tuple(self._renamed(graph.nodes, {})))
