"""Merge duplicate nodes, and drop those that do nothing or that nothing reads."""

from collections.abc import Hashable, Iterable, Sequence

from opyard_service.ir.program import Node, Program
from opyard_service.ir.value import Value


def simplify(program: Program) -> Program:
    merged = _merge_duplicates(program)
    return merged.rebuilt(needed_for(merged.outputs, merged.nodes), {})


def _merge_duplicates(program: Program) -> Program:
    results = set(program.outputs)
    replacements: dict[Value, Value] = {}
    seen: dict[Hashable, Node] = {}
    kept: list[Node] = []
    for original in program.nodes:
        node, call = original.rewired(replacements), original.call
        # A result is the caller's own array, so it is not swapped for one of their inputs.
        if call.op.is_identity and call.op.is_identity(call) and results.isdisjoint(node.outputs):
            same: Sequence[Value] = list(node.reads)
        else:
            same = seen.setdefault((call, *node.inputs), node).outputs
        if same is node.outputs:
            kept.append(node)
        else:
            replacements.update(zip(node.outputs, same, strict=True))
    return program.rebuilt(kept, replacements)


def needed_for(values: Iterable[Value], nodes: Sequence[Node]) -> list[Node]:
    """Those of `nodes` from which the values are computed, in order."""
    needed: set[Value | None] = set(values)
    kept: list[Node] = []
    # Nodes are in dependency order, so a backward walk meets each reader before its producer.
    for node in reversed(nodes):
        if not needed.isdisjoint(node.outputs):
            needed.update(node.inputs)
            kept.append(node)
    return kept[::-1]
