"""One forward walk that binds overloads, infers, folds small constants and adapts imported ops."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from opyard._array.symbol import recording
from opyard._core.errors import Error, InvalidValue, Rejected
from opyard._core.graph import Graph, Node
from opyard._core.lengths import GUARDS, supposed_length
from opyard._core.spec import Spec
from opyard_service.compiler.passes.adapt import adapted
from opyard_service.compiler.passes.masks import under_masks
from opyard_service.ir.builder import Builder, Scope
from opyard_service.ir.polling import go_on
from opyard_service.ir.program import Fragment, Program
from opyard_service.ir.program import Node as BoundNode
from opyard_service.ir.replay import Named, replay
from opyard_service.ir.value import Value
from opyard_service.registry.selection import Selector
from opyard_service.registry.snapshot import Snapshot


def sources(graph: Graph, specs: Sequence[Spec]) -> list[Value]:
    """The graph's inputs and variables."""
    nodes = [*graph.inputs, *graph.variables]
    return [Value(f"{node.name}/out", spec) for node, spec in zip(nodes, specs, strict=True)]


def specialise(
    graph: Graph,
    inputs: Sequence[Value],
    selector: Selector,
    builder: Builder,
    *,
    defers: bool = False,
) -> tuple[Program, Named]:
    """The typed program, and the values of each of the graph's nodes. With `defers`, a selection
    by a mask gets a value only if it must be gathered."""
    _check_assumptions(graph, selector.snapshot)
    results = {node.args[0].node for node in graph.outputs}
    notes: list[str] = []
    variables = _Variables(inputs)
    named: Named = {}
    # A recipe traces its region again in later calls, when this planning's callers have gone.
    selector = replace(selector, poll=go_on)

    def bind(on: Builder, node: Node, args: list[Any], kwargs: dict[str, Any]) -> Sequence[Value]:
        # A result is computed by a kernel even if it is known, as the caller asked.
        scope = Scope(node.name, folding=node.name not in results, measures=True)
        doubts = GUARDS.get().doubts
        try:
            made = on.fragment(scope, on.call, node.op, args, kwargs)
            if last := made.last:
                variables.note(last, is_in_region=on.is_in_region)
                noted = notes if on is builder else []
                if target := adapted(last, "import", scope, on, selector, noted):
                    made = Fragment([*made.nodes[:-1], *target.nodes], target.outputs)
        except Error as error:
            if not (node.regions and "node" in error.context):
                error.context["node"] = node.name
            raise
        outputs = on.extend(made)
        is_sure = GUARDS.get().doubts == doubts or on.is_in_region
        return outputs if is_sure else list(map(_of_any_shape, outputs))

    ops = {node.op for node in graph.all_calls()} if defers else set()
    add = under_masks(bind, differentiates="gradient" in ops) if "nonzero" in ops else bind

    def call(on: Builder, node: Node, args: list[Any], kwargs: dict[str, Any]) -> Sequence[Value]:
        if variables.written and not on.is_in_region:
            args = variables.now(args)
            kwargs = {name: variables.now(each) for name, each in kwargs.items()}
        return add(on, node, args, kwargs)

    def walk() -> list[Value]:
        outputs, values = replay(graph, builder, inputs, call, {})
        named.update(values)
        return [*variables.now(outputs), *variables.written.values()]

    with recording(builder):
        nodes, outputs = builder.fragment(Scope(), walk)
    writes = [inputs.index(each) for each in variables.written]
    return Program(inputs, nodes, outputs, notes, writes), named


def _of_any_shape(value: Value) -> Value:
    """For a value whose shape was inferred from a guess at a length that depends on data."""
    spec = value.spec
    return Value(
        value.name, Spec([supposed_length() for _ in spec.shape], spec.dtype, weak=spec.weak)
    )


class _Variables:
    """A write is a new value, which takes the input's place for the nodes that come after it."""

    def __init__(self, inputs: Sequence[Value]) -> None:
        self._behind = {each: each for each in inputs}
        self.written: dict[Value, Value] = {}

    def now(self, argument: Any) -> Any:
        if isinstance(argument, list):
            return list(map(self.now, argument))
        return self.written.get(argument, argument) if isinstance(argument, Value) else argument

    def note(self, node: BoundNode, *, is_in_region: bool) -> None:
        for at, new in zip(node.call.op.mutable_inputs, node.outputs, strict=False):
            if is_in_region:
                raise InvalidValue("A loop or a branch cannot write to an array. Carry its value.")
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
