"""One forward walk that binds overloads, infers, folds small constants and adapts imported ops."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from opyard._array.symbol import recording
from opyard._core.errors import Error, InvalidValue, Rejected
from opyard._core.graph import Graph, Node
from opyard._core.spec import Spec
from opyard_service.compiler.passes.adapt import adapted
from opyard_service.ir.builder import Builder, LengthOf, Scope
from opyard_service.ir.program import Fragment, Program
from opyard_service.ir.program import Node as BoundNode
from opyard_service.ir.replay import Named, replay
from opyard_service.ir.value import Value
from opyard_service.registry.selection import Selector
from opyard_service.registry.snapshot import Snapshot


def sources(graph: Graph, specs: Sequence[Spec]) -> list[Value]:
    """The graph's inputs and variables, which the first of `specs` describe."""
    nodes = [*graph.inputs, *graph.variables]
    return [Value(f"{node.name}/out", spec) for node, spec in zip(nodes, specs, strict=False)]


@dataclass
class Progress:
    """What the walk has made so far, for whoever cuts it short."""

    nodes: list[BoundNode] = field(default_factory=list)
    values: dict[str, Sequence[Value]] = field(default_factory=dict)
    """By each of the graph's calls."""


def specialise(
    graph: Graph,
    inputs: Sequence[Value],
    selector: Selector,
    builder: Builder,
    length_of: LengthOf,
    progress: Progress,
) -> tuple[Program, Named]:
    """The typed program, and the values of each of the graph's nodes."""
    _check_assumptions(graph, selector.snapshot)
    results = {node.args[0].node for node in graph.outputs}
    notes: list[str] = []
    variables = _Variables(inputs)

    def call(node: Node, args: list[Any], kwargs: dict[str, Any]) -> Sequence[Value]:
        # A result is computed by a kernel even if it is known, as the caller asked.
        scope = Scope(node.name, folding=node.name not in results, length_of=length_of)
        try:
            if variables.written:
                args = variables.now(args)
                kwargs = {name: variables.now(each) for name, each in kwargs.items()}
            made = builder.fragment(scope, builder.call, node.op, args, kwargs)
            if last := made.last:
                variables.note(last)
                progress.nodes += made.nodes[:-1]
                target = adapted(last, "import", scope, builder, selector, notes)
                made = target or Fragment([last], last.outputs)
            progress.nodes += made.nodes
            progress.values[node.name] = made.outputs
            return made.outputs
        except Error as error:
            error.context["node"] = node.name
            raise

    with recording(builder):
        outputs, values = replay(graph, selector.snapshot, inputs, call, {})
    outputs = [*variables.now(outputs), *variables.written.values()]
    writes = [inputs.index(each) for each in variables.written]
    return Program(inputs, progress.nodes, outputs, notes, writes), values


class _Variables:
    """A write is a new value, which takes the input's place for the nodes that come after it."""

    def __init__(self, inputs: Sequence[Value]) -> None:
        self._behind = {each: each for each in inputs}
        self.written: dict[Value, Value] = {}

    def now(self, argument: Any) -> Any:
        if isinstance(argument, list):
            return list(map(self.now, argument))
        return self.written.get(argument, argument) if isinstance(argument, Value) else argument

    def note(self, node: BoundNode) -> None:
        for at, new in zip(node.call.op.mutable_inputs, node.outputs, strict=False):
            if (old := node.inputs[at]) is None or old not in self._behind:
                raise InvalidValue(f"{node.call.op.name} writes only to a resident array.")
            self._behind[new] = self._behind[old]
            self.written[self._behind[new]] = new


def _check_assumptions(graph: Graph, snapshot: Snapshot) -> None:
    for name, version in graph.assumes.items():
        op = snapshot.ops.get(name)
        if op is None or op.version != version:
            now = f"is now {op.key}" if op else "does not exist"
            raise Rejected(
                f"The graph was made for version {version} of {name}, which {now}. "
                "Make it again, or call one version, as in name@1.",
                status=409,
                op=name,
            )
