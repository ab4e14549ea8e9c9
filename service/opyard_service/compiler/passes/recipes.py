"""Make the program of a recipe fit to run inside a loop, in native code and in place."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from opyard._core.lengths import depends_on_data
from opyard_service.ir.builder import Builder, Scope
from opyard_service.ir.program import Fragment, Node, Program, needed_for
from opyard_service.ir.rewrite import rewrite, within_regions
from opyard_service.ir.rules import Reduce
from opyard_service.ir.value import Value
from opyard_service.ops.matmul import multiplied_and_summed
from opyard_service.registry.selection import Selector

_IDENTITIES = {"sum": 0, "any": 0, "prod": 1, "all": 1}
_SMALL_PRODUCT = 2**15  # multiplications


def without_empty_operands(program: Program, builder: Builder) -> Program:
    """Generated loops take no empty tensor, and `x[:i]` is one in a loop's first step."""

    def rule(node: Node) -> Fragment | None:
        call = node.call
        if not call.given or all(spec.size for spec in call.given) or call.is_empty:
            return None
        if call.op.name == "update_slice":
            return Fragment((), [next(node.reads)])
        loop = call.op.loop_rule(call) if call.op.loop_rule and len(call.given) == 1 else None
        kind = loop.kind if isinstance(loop, Reduce) else "sum" * (call.op.name == "matmul")
        if kind not in _IDENTITIES:
            return None
        number = builder.constant(np.array(_IDENTITIES[kind], call.out.dtype))
        arguments = number, call.out.shape
        return builder.fragment(Scope.of(node), builder.call, "broadcast_to", arguments, {})

    return within_regions(rewrite(program, rule), lambda x: without_empty_operands(x, builder))


def with_small_products_in_loops(program: Program, builder: Builder, selector: Selector) -> Program:
    """Python would arrange the tuned kernel for each size, which takes longer than these do."""

    def rule(node: Node) -> Fragment | None:
        call, choice = node.call, selector.at(node).choose(node.call)
        if not depends_on_data([spec.shape for spec in call.given]):
            return None
        if (
            call.op.name != "matmul"
            or choice.pinned
            or not (choice.kernel and choice.kernel.compiles)
        ):
            return None
        if (
            not choice.kernel.is_built_in
            or not 0 < call.out.size * call[0].shape[-1] <= _SMALL_PRODUCT
        ):
            return None
        made = builder.fragment(
            Scope.of(node), builder.trace, multiplied_and_summed, node.inputs, {}
        )
        return made.named_as(node)

    return within_regions(
        rewrite(program, rule), lambda x: with_small_products_in_loops(x, builder, selector)
    )


def ready_to_overwrite(program: Program, builder: Builder) -> Program:
    """Its outputs may take its inputs' memory. So none is a view of an input, and the measures come
    first: if one fails a guard, another plan starts from the same inputs."""
    measures = [at for at, node in enumerate(program.nodes) if node.is_measure]
    before = program.nodes[: max(measures, default=-1) + 1]
    checks = _checks_of_old_values(before)
    early = needed_for((), before, lambda node: node.is_measure or node in checks)
    nodes = list(dict.fromkeys([*early, *program.nodes]))
    borrowed: set[Value] = set(program.inputs)
    for node in nodes:
        if node.call.op.view and next(node.reads) in borrowed:
            borrowed.update(node.outputs)
    outputs = list(program.outputs)
    for at, value in enumerate(outputs):
        if value in borrowed:
            copy, (outputs[at],) = builder.fragment(Scope(), builder.call, "copy", [value], {})
            nodes += copy
    return replace(program, nodes=nodes, outputs=outputs)


def _checks_of_old_values(nodes: Sequence[Node]) -> set[Node]:
    """The nodes with effects that read nothing written in place. They may guard a measure."""
    written: set[Value | None] = set()
    for node in nodes:
        has_arrays = node.regions and any(each.spec.ndim for each in node.outputs)
        if node.call.op.updates or has_arrays or not written.isdisjoint(node.inputs):
            written.update(node.outputs)
    return {node for node in nodes if node.has_effect and written.isdisjoint(node.outputs)}
